"""The audit of a drafted chunk: add noise to it, and ask the expert where that would end.

The expert sees the frame that the draft saw. It leaves alone any chunk that it might have given itself, and
pulls a wrong one away.
"""

from collections.abc import Sequence
from itertools import repeat

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.policies.flow.engine import FlowEngine, FlowRequest
from vlachunk.policies.flow.expert import Context
from vlachunk.speculation.acceptance import accepted_prefix

LEVEL_STEPS = 20  # a level of noise is a multiple of 1 / this
LEAST_ROWS = 4  # fewer would not last until the next request
_WINDOW_ROWS = 32
_SPIKE = 5.0
_SLOW = 0.25  # standard deviations: a move of this size may be off by twice as much as one at rest


class Auditor:
    """Sessions share it. Call it only while its engine is `running`."""

    def __init__(
        self, engine: FlowEngine, levels: Sequence[float], shape: tuple[int, int], scale: Tensor
    ) -> None:
        """`shape` is the expert's rows and action size, and `scale` each joint's standard deviation."""
        self.engine = engine
        self.scale = scale.cpu()
        steps = torch.tensor([round((1 - each) * LEVEL_STEPS) for each in levels])
        self.steps = steps.to(engine.device)
        # It is fixed, so that a verdict repeats, and torch's generator is left to exact chunks.
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        self.noise = noise.repeat(len(levels), 1, 1).to(engine.device)
        self.denoise = engine.stage(self._endings)
        engine.rehearse(self._rehearse)

    @property
    def scored_rows(self) -> int:
        """In its one pass, over all levels of noise."""
        return self.noise.shape[:2].numel()

    def moves(self, context: Context, actions: Tensor) -> Tensor:
        """How far the expert would move the actions [rows, joints], in deviations: [levels, rows, joints]."""
        endings = self.denoise(context, self.engine.upload(actions))
        return (endings.cpu() - actions) / self.scale

    def _endings(self, context: Context, actions: Tensor) -> Tensor:
        joints = actions.shape[1]
        level = 1 - self.steps[:, None, None] / LEVEL_STEPS
        noisy = torch.lerp(pad(actions, (0, self.noise.shape[2] - joints)), self.noise, level)
        velocities = self.engine.network.expert.velocities(context, noisy, self.steps, LEVEL_STEPS)
        return (noisy - level * velocities)[..., :joints]

    def _rehearse(self, request: FlowRequest, context: Context) -> None:
        if len(request.words) == 1:
            self.denoise(context, self.engine.upload(torch.zeros(self.noise.shape[1], len(self.scale))))


def distances(moves: Tensor, actions: Tensor, speeds: Sequence[int]) -> Tensor:
    """From an audit's [..., levels, rows, joints] to each row's [..., rows], which is its worst joint's.

    It is the mean over the rows ahead, so that a turn taken one row early is no fault, while a small, steady
    drift is. No single row may be off by more than a few times that. The joints in `speeds` are velocities
    or differences, whose slow moves must be the most precise. `actions` are in standard deviations.
    """
    sizes = moves.mean(-3).abs()
    sizes[..., list(speeds)] /= 1 + actions[..., list(speeds)].abs() / _SLOW
    ahead = pad(sizes, (0, 0, 0, _WINDOW_ROWS - 1), value=torch.nan).unfold(-2, _WINDOW_ROWS, 1).nanmean(-1)
    return torch.maximum(ahead, sizes / _SPIKE).amax(-1)


def accepted_rows(distance: Tensor, threshold: float) -> int:
    """From each row's distance: how many leading rows are near, or 0 if too few are, which is a refusal."""
    rows = accepted_prefix(distance.tolist(), repeat(threshold))
    return rows if rows >= min(LEAST_ROWS, len(distance)) else 0
