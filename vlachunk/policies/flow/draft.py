"""A draft for continuous actions, as it is trained and stored, and its audit. `control/draft.py` runs it.

The audit fades a drafted chunk as noise would, and asks the expert where that would end. The expert sees the
frame that the draft saw. It leaves alone any chunk that it might have given itself, and pulls a wrong one
away. Calibration says whether to add the noise itself, part of which stays in the answer and blurs it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vlachunk.control.draft import BLOCKS, CONVOLUTIONS, MOST_DEVIATIONS, VIEW_GAIN, VIEW_PIXELS
from vlachunk.policies.stages import ChunkLayout, Denoiser, predict_actions
from vlachunk.policies.weights import Residual
from vlachunk.speculation.acceptance import accepted_prefix

_CHANNELS = (3, 16, 32, 32)
LEAST_ROWS = 4  # fewer would not last until the next request
_WINDOW_ROWS = 32
_SPIKE = 5.0
_SLOW = 0.25  # standard deviations: a move of this size may be off by twice as much as one at rest


@dataclass(frozen=True)
class DraftSize:
    cameras: int
    state: int
    words: int  # the width of the policy's embeddings
    rows: int
    joints: int
    hidden: int


class Standardised(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def fit(self, values: Tensor) -> None:
        """A value that hardly varies in training must not be blown up when it does."""
        std = values.std(0, correction=0)
        self.mean.copy_(values.mean(0))
        self.std.copy_(std.clamp(min=max(1e-3, 0.1 * float(values.square().mean().sqrt()))))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.std).clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)


class FlowDraftNetwork(nn.Module):
    mean_views: Tensor
    skip: Tensor  # [state, joints], as an arm's targets lie near its pose

    def __init__(self, size: DraftSize) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("mean_views", torch.zeros(size.cameras, VIEW_PIXELS, VIEW_PIXELS, 3))
        self.register_buffer("skip", torch.zeros(size.state, size.joints))
        self.state = Standardised(size.state)
        self.words = Standardised(size.words)
        self.actions = Standardised(size.joints)
        self.eyes = nn.ModuleList(_eye(size.hidden) for _ in range(size.cameras))
        self.read_state = nn.Linear(size.state, size.hidden)
        self.read_words = nn.Linear(size.words, size.hidden)
        self.trunk = nn.Sequential(*(Residual(size.hidden) for _ in range(BLOCKS)))
        self.head = nn.Linear(size.hidden, size.rows * size.joints)

    def forward(self, views: Tensor, state: Tensor, words: Tensor) -> Tensor:
        """As `run_draft`, for a batch."""
        state = self.state(state)
        x = self.read_state(state) + self.read_words(self.words(words))
        views = (views - self.mean_views).mul_(VIEW_GAIN).permute(1, 0, 4, 2, 3)
        for eye, view in zip(self.eyes, views, strict=True):
            x = x + eye(view)
        scaled = self.head(self.trunk(x)).unflatten(1, (self.size.rows, -1))
        return torch.addcmul(self.actions.mean, scaled + (state @ self.skip)[:, None], self.actions.std)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: each.cpu().numpy().copy() for name, each in self.state_dict().items()}


def _eye(hidden: int) -> nn.Module:
    layers: list[nn.Module] = []
    side = VIEW_PIXELS
    for layer, (size, stride, padding) in enumerate(CONVOLUTIONS):
        convolution = nn.Conv2d(_CHANNELS[layer], _CHANNELS[layer + 1], size, stride, padding)
        nn.init.kaiming_normal_(convolution.weight)
        layers += [convolution, nn.ReLU()]
        side //= stride
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(_CHANNELS[-1] * side**2, hidden))


def audit_noise(shape: Sequence[int]) -> Tensor:
    """It is fixed, so that a verdict repeats, and torch's generator is left to exact chunks."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


class Auditor[Context]:
    """Audits the drafts of one policy. Sessions share it."""

    def __init__(
        self,
        denoiser: Denoiser[Context],
        layout: ChunkLayout,
        levels: Sequence[float],
        noise: float,
        scale: Tensor,
    ) -> None:
        """It adds `noise` times the noise that each level stands for. `scale` is each joint's deviation."""
        self._denoiser = denoiser
        self.levels = list(levels)
        self.scale = scale.cpu()
        self.noise = noise * audit_noise((layout.rows, layout.size))
        self._schedule = layout.schedule

    @property
    def scored_rows(self) -> int:
        """The number of rows in the pass that an audit adds, or 0 if it adds none."""
        return len(self.levels) * len(self.noise) if self._schedule else 0

    def moves(self, context: Context, actions: Tensor) -> Tensor:
        """Return how far the policy would move the actions [rows, joints].

        The result is [levels, rows, joints], in standard deviations.
        """
        joints = actions.shape[1]
        if self._schedule:
            padded = pad(actions, (0, self.noise.shape[1] - joints))
            noisy = torch.stack([padded.lerp(self.noise, level) for level in self.levels])
            predicted = predict_actions(self._denoiser, self._schedule, context, noisy, self.levels)
        else:
            assert isinstance(context, Tensor)
            predicted = context.float().cpu().expand(len(self.levels), -1, -1)
        return (predicted[..., :joints] - actions) / self.scale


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
