"""A flow policy's draft: a small network from fresh frames to the chunk that the policy would give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from vlachunk.models.residual import Residual
from vlachunk.policies.flow.backbone import HIDDEN
from vlachunk.policies.flow.engine import FlowNetwork, Reading

VIEW_PIXELS = 96  # a side
_CHANNELS, _BLOCKS = 32, 4
_VIEW_GAIN = 1 / 32  # for what differs from the mean view, in levels of 255
_MOST_DEVIATIONS = 10.0


@dataclass(frozen=True)
class DraftSize:
    cameras: int
    state: int
    words: int  # the width of the policy's embeddings
    gist: int
    rows: int
    joints: int
    hidden: int


class Glimpse(NamedTuple):
    """All that the draft sees of a request."""

    views: Tensor  # uint8 [batch, cameras, VIEW_PIXELS, VIEW_PIXELS, 3]
    state: Tensor  # [batch, state], as the policy's processors scale it
    words: Tensor  # [batch, width]: the mean of the instruction's embeddings


def views_of(cameras: Sequence[Tensor]) -> Tensor:
    """From each camera's [batch, 3, H, W], as uint8 or from 0 to 1, to a `Glimpse`'s."""
    views = []
    for frames in cameras:
        if frames.dtype != torch.uint8 or not frames.is_cpu:  # only the CPU resizes bytes
            frames = frames.float() * (1 if frames.dtype == torch.uint8 else 255)
        small = interpolate(frames, (VIEW_PIXELS, VIEW_PIXELS), mode="bilinear", antialias=True)
        views.append(small.round().to(torch.uint8).permute(0, 2, 3, 1))
    return torch.stack(views, dim=1)


def mean_words(network: FlowNetwork, words: Tensor, is_word: Tensor) -> Tensor:
    embedded = torch.embedding(network.backbone.embeddings, words).float() * is_word[..., None]
    return embedded.sum(1) / is_word.sum(1, keepdim=True).clamp(min=1)


def gist_of(reading: Reading, state: Tensor) -> Tensor:
    """What a full chunk leaves, [batch, gist]: its state, and the last layer's mean and last values."""
    values = reading.memories[-1][1].transpose(1, 2).flatten(2).float()
    is_real = (reading.prompt.positions != HIDDEN)[..., None]
    is_last = reading.prompt.positions == reading.prompt.positions.amax(1, keepdim=True)
    mean, last = (values * is_real).sum(1) / is_real.sum(1), (values * is_last[..., None]).sum(1)
    return torch.cat([state, mean, last], dim=1)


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
        return ((values - self.mean) / self.std).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)


class FlowDraft(nn.Module):
    mean_views: Tensor

    def __init__(self, size: DraftSize) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("mean_views", torch.zeros(size.cameras, VIEW_PIXELS, VIEW_PIXELS, 3))
        self.state, self.words, self.gist, self.actions = map(
            Standardised, (size.state, size.words, size.gist, size.joints)
        )
        self.eyes = nn.ModuleList(_eye(size.hidden) for _ in range(size.cameras))
        self.read_state, self.read_words, self.read_gist = (
            nn.Linear(each, size.hidden) for each in (size.state, size.words, size.gist)
        )
        self.trunk = nn.Sequential(*(Residual(size.hidden) for _ in range(_BLOCKS)))
        self.head = nn.Linear(size.hidden, size.rows * size.joints)

    def forward(self, glimpse: Glimpse, gist: Tensor, has_gist: Tensor) -> Tensor:
        """Actions [batch, rows, joints] in the policy's own units. `has_gist` is 0 or 1, [batch, 1]."""
        views = ((glimpse.views - self.mean_views) * _VIEW_GAIN).permute(1, 0, 4, 2, 3)
        x = self.read_state(self.state(glimpse.state)) + self.read_words(self.words(glimpse.words))
        x = x + has_gist * self.read_gist(self.gist(gist))
        for eye, view in zip(self.eyes, views, strict=True):
            x = x + eye(view)
        scaled = self.head(self.trunk(x)).unflatten(1, (self.size.rows, -1))
        return torch.addcmul(self.actions.mean, scaled, self.actions.std)


def _eye(hidden: int) -> nn.Module:
    convolutions = [
        nn.Conv2d(3, _CHANNELS // 2, 4, stride=4),
        nn.Conv2d(_CHANNELS // 2, _CHANNELS, 3, stride=2, padding=1),
        nn.Conv2d(_CHANNELS, _CHANNELS, 3, stride=2, padding=1),
    ]
    for each in convolutions:
        nn.init.kaiming_normal_(each.weight)
    layers = [layer for each in convolutions for layer in (each, nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(_CHANNELS * (VIEW_PIXELS // 16) ** 2, hidden))
