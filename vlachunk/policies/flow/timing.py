"""How the expert learns the time of a step. The times are known beforehand, so their part is a table."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from vlachunk.models.kernels.operators import Norm
from vlachunk.models.linear import Linear

type Periods = tuple[float, float]
"""The shortest and the longest of the sinusoids that encode a time."""


class TimeInInput:
    """SmolVLA and pi0: a two-layer network mixes each action with the time."""

    def __init__(
        self, action_in: Linear, mix_in: Linear, mix_out: Linear, periods: Periods, norms: Sequence[Norm]
    ) -> None:
        self._action_in, self._mix_in, self._mix_out = action_in, mix_in, mix_out
        self._periods, self.norms = periods, norms
        self._tables: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(
        self, actions: Tensor, step: int | Tensor, steps: int, held: Tensor | None
    ) -> tuple[Tensor, Sequence[Norm]]:
        """For actions [n, action size], the expert's input [n, width] and its norms. `step` may be [n]."""
        if steps not in self._tables:
            self._tables[steps] = self._folded(actions, steps)
        matrix, by_step = self._tables[steps]
        return self._mix_out(silu(torch.addmm(by_step[step], actions, matrix))), self.norms

    def _folded(self, like: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Up to the activation all is linear, so it is one small matrix, and a bias for each step."""
        size = like.shape[1]
        embedded = self._action_in(torch.eye(size + 1, size).to(like.device))  # the last row is zero's
        times = _sinusoids(steps, embedded.shape[1], self._periods).to(like.device)
        mixed = self._mix_in(torch.cat([embedded, torch.zeros_like(embedded)], dim=1))
        by_step = self._mix_in(torch.cat([embedded[-1:].expand_as(times), times], dim=1))
        return mixed[:-1] - mixed[-1], by_step


class TimeInNorms:
    """pi0.5: the time sets each norm's gain, shift and gate."""

    def __init__(
        self,
        action_in: Linear,
        time_in: Linear,
        time_out: Linear,
        periods: Periods,
        modulations: Sequence[Linear],
        eps: float,
    ) -> None:
        self._action_in, self._time_in, self._time_out = action_in, time_in, time_out
        self._periods, self._modulations, self._eps = periods, modulations, eps
        self._tables: dict[int, Tensor] = {}

    def __call__(
        self, actions: Tensor, step: int | Tensor, steps: int, held: Tensor | None
    ) -> tuple[Tensor, Sequence[Norm]]:
        """As `TimeInInput`'s. Rows that are `held`, bool [batch, rows], have a clean action's time."""
        x = self._action_in(actions)
        if steps not in self._tables:
            times = _sinusoids(steps, x.shape[1], self._periods).to(x.device)
            condition = silu(self._time_out(silu(self._time_in(times))))
            table = torch.stack([each(condition) for each in self._modulations], dim=1).unflatten(2, (3, -1))
            table[:, :, 0] += 1
            self._tables[steps] = table
        now, clean = self._tables[steps][step], self._tables[steps][-1]
        if isinstance(step, Tensor):
            now = now.movedim(0, 2)
        elif held is not None:
            now = torch.where(held.reshape(-1, 1), clean[:, :, None], now[:, :, None])
        return x, [Norm(self._eps, gain, shift, gate) for gain, shift, gate in now]


def _sinusoids(steps: int, width: int, periods: Periods) -> Tensor:
    """[steps + 1, width], for each step's time from 1 down, and then for 0."""
    times = torch.tensor([1 + step * (-1 / steps) for step in range(steps)] + [0], dtype=torch.float32)
    shortest, longest = periods
    period = shortest * (longest / shortest) ** torch.linspace(0, 1, width // 2, dtype=torch.float64)
    angles = times[:, None] * (2 * torch.pi / period)
    return torch.cat([angles.sin(), angles.cos()], dim=1).float()
