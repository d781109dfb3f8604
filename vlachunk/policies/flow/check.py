"""The check of a drafted chunk: add noise to it, and ask the expert where that would end."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.policies.flow.engine import FlowNetwork, Reading

LEVEL_STEPS = 20  # a level of noise is a multiple of 1 / this
LEAST_ROWS = 4  # fewer would not last until the next request
GRIPPER_CHANGE = 0.5  # standard deviations


@dataclass(frozen=True)
class Check:
    network: FlowNetwork
    steps: Tensor  # int64 [levels]
    noise: Tensor  # [levels, rows, action size]
    scale: Tensor  # [joints]: each one's standard deviation

    @staticmethod
    def at(network: FlowNetwork, levels: Sequence[float], rows: int, size: int, scale: Tensor) -> "Check":
        """Its noise is fixed, so a verdict repeats, and torch's generator is left to exact chunks."""
        steps = torch.tensor([round((1 - each) * LEVEL_STEPS) for each in levels])
        noise = torch.randn(rows, size, generator=torch.Generator().manual_seed(0)).expand(
            len(levels), -1, -1
        )
        return Check(network, steps.to(scale.device), noise.to(scale.device), scale)

    def __call__(self, reading: Reading, state: Tensor, actions: Tensor) -> Tensor:
        """How far the expert would move each of the actions [rows, joints]: [levels, rows, joints].

        That is in standard deviations, and under an old reading with the present state, [1, state size].
        """
        joints, level = actions.shape[1], 1 - self.steps[:, None, None] / LEVEL_STEPS
        noisy = torch.lerp(pad(actions, (0, self.noise.shape[2] - joints)), self.noise, level)
        context = self.network.restated(reading, state)
        ending = noisy - level * self.network.expert.velocities(context, noisy, self.steps, LEVEL_STEPS)
        return (ending[..., :joints] - actions) / self.scale


def distances(moves: Tensor) -> Tensor:
    """From a check's [..., levels, rows, joints] to each row's [..., rows]."""
    return moves.mean(-3).abs().amax(-1)


def steady_rows(actions: Tensor, first_action: Tensor, scale: Tensor, grippers: Sequence[int]) -> Tensor:
    """Of actions [..., rows, joints], how many come before a gripper leaves where an exact chunk began."""
    changes = ((actions - first_action) / scale)[..., list(grippers)].abs()
    return _leading((changes <= GRIPPER_CHANGE).all(-1))


def accepted_rows(distance: Tensor, threshold: float, steady: Tensor) -> Tensor:
    """From distances [..., rows]: how many leading rows are near and steady, or 0 if too few are."""
    rows = torch.minimum(_leading(distance <= threshold), steady)
    return rows * (rows >= min(LEAST_ROWS, distance.shape[-1]))


def _leading(is_good: Tensor) -> Tensor:
    return is_good.cumprod(-1).sum(-1)
