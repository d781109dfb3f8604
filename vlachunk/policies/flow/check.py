"""The check of a drafted chunk: add noise to it, and ask the expert where that would end.

The expert has only an old reading, so the chunk needs an anchor in it. With "state", the expert is told the
present joints, and takes the draft as a new chunk. With "plan", the reading stays as it was, and the draft
takes the place of the rest of that reading's own chunk.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.models.devices import upload
from vlachunk.policies.flow.engine import FlowNetwork, Reading

LEVEL_STEPS = 20  # a level of noise is a multiple of 1 / this
LEAST_ROWS = 4  # fewer would not last until the next request
GRIPPER_CHANGE = 0.5  # standard deviations
_PULL = 0.02  # standard deviations, for each row between a place in the plan and the expected one
_MATCHED_ROWS, _WINDOW_ROWS, _SPIKE = 16, 32, 5.0
_SLOW = 0.25  # standard deviations: a move of this size may be off by twice as much as one at rest

type Anchor = Literal["state", "plan"]
type Judge = Callable[[Reading, Tensor | None, Tensor], Tensor]
"""A `Check`, or a graph of one."""


class Memory(NamedTuple):
    """What an exact chunk leaves."""

    reading: Reading
    gist: Tensor
    chunk: Tensor  # [rows, joints], on the host
    expected_row: int | None = None  # of that chunk, for the next request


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
        noise = torch.randn(rows, size, generator=torch.Generator().manual_seed(0)).repeat(len(levels), 1, 1)
        return Check(network, steps.to(scale.device), noise.to(scale.device), scale)

    def __call__(self, reading: Reading, state: Tensor | None, actions: Tensor) -> Tensor:
        """How far the expert would move each of the actions [rows, joints]: [levels, rows, joints].

        That is in standard deviations. A `state`, [1, state size], takes the place of the reading's own.
        """
        joints, level = actions.shape[1], 1 - self.steps[:, None, None] / LEVEL_STEPS
        noisy = torch.lerp(pad(actions, (0, self.noise.shape[2] - joints)), self.noise, level)
        context = reading.context if state is None else self.network.restated(reading, state)
        ending = noisy - level * self.network.expert.velocities(context, noisy, self.steps, LEVEL_STEPS)
        return (ending[..., :joints] - actions) / self.scale


def anchored_moves(
    judge: Judge, anchor: Anchor, memory: Memory, state: Tensor, actions: Tensor, scale: Tensor
) -> tuple[Tensor, int]:
    """A check's result, and the row of the old chunk at which the actions begin. All are on the host.

    Rows past the old chunk's end cannot be judged as part of it, and are NaN.
    """
    device = memory.gist.device
    if anchor == "state":
        return judge(memory.reading, upload(state.float(), device), upload(actions, device)).cpu(), 0
    start = _place_in(memory.chunk / scale, actions / scale, memory.expected_row)
    spliced = torch.cat([memory.chunk[:start], actions[: len(actions) - start]])
    moves = judge(memory.reading, None, upload(spliced, device)).cpu()
    return pad(moves[:, start:], (0, 0, 0, start), value=torch.nan), start


def distances(moves: Tensor, actions: Tensor, speeds: Sequence[int]) -> Tensor:
    """From a check's [..., levels, rows, joints] to each row's [..., rows], which is its worst joint's.

    It is the mean over the rows ahead, so that a turn taken one row early is no fault, while a small, steady
    drift is. No single row may be off by more than a few times that. The joints in `speeds` are velocities
    or differences, whose slow moves must be the most precise. `actions` are in standard deviations.
    """
    sizes = moves.mean(-3).abs()
    sizes[..., list(speeds)] /= 1 + actions[..., list(speeds)].abs() / _SLOW
    ahead = pad(sizes, (0, 0, 0, _WINDOW_ROWS - 1), value=torch.nan).unfold(-2, _WINDOW_ROWS, 1).nanmean(-1)
    return torch.maximum(ahead, sizes / _SPIKE).amax(-1)


def steady_rows(actions: Tensor, first_action: Tensor, scale: Tensor, grippers: Sequence[int]) -> Tensor:
    """Of actions [..., rows, joints], how many come before a gripper leaves where an exact chunk began."""
    changes = ((actions - first_action) / scale)[..., list(grippers)].abs()
    return _leading((changes <= GRIPPER_CHANGE).all(-1))


def accepted_rows(distance: Tensor, threshold: float, steady: Tensor) -> Tensor:
    """From distances [..., rows]: how many leading rows are near and steady, or 0 if too few are."""
    rows = torch.minimum(_leading(distance <= threshold), steady)
    return rows * (rows >= min(LEAST_ROWS, distance.shape[-1]))


def _place_in(chunk: Tensor, actions: Tensor, expected: int | None) -> int:
    """A policy is not told how many ticks have passed, so take the row from which the two agree best.

    Without the pull to where it is expected, a wrong draft could pick whichever row suits it.
    """
    starts = torch.arange(max(1, len(chunk) - LEAST_ROWS + 1))
    plan, first = (pad(each, (0, 0, 0, _MATCHED_ROWS), value=torch.nan) for each in (chunk, actions))
    apart = (plan.unfold(0, _MATCHED_ROWS, 1)[starts] - first[:_MATCHED_ROWS].T).abs().nanmean((1, 2))
    return int((apart + (0 if expected is None else _PULL * (starts - expected).abs())).argmin())


def _leading(is_good: Tensor) -> Tensor:
    return is_good.cumprod(-1).sum(-1)
