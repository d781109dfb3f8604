"""A draft for continuous actions, as it is trained and stored. `control/draft.py` runs it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from vlachunk.control.draft import BLOCKS, CONVOLUTIONS, MAX_DEVIATIONS, VIEW_GAIN, VIEW_PIXELS
from vlachunk.policies.audit import Auditor
from vlachunk.policies.layout import ChunkLayout, as_array
from vlachunk.policies.stages import Denoiser, on_host
from vlachunk.policies.weights import Residual

_CHANNELS = (3, 16, 32, 32)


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
        """Fit the statistics. The deviation has a floor, so a nearly constant value is not amplified."""
        std = values.std(0, correction=0)
        self.mean.copy_(values.mean(0))
        self.std.copy_(std.clamp(min=max(1e-3, 0.1 * float(values.square().mean().sqrt()))))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.std).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)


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
        self.eyes = nn.ModuleList(_view_encoder(size.hidden) for _ in range(size.cameras))
        self.read_state = nn.Linear(size.state, size.hidden)
        self.read_words = nn.Linear(size.words, size.hidden)
        self.trunk = nn.Sequential(*(Residual(size.hidden) for _ in range(BLOCKS)))
        self.head = nn.Linear(size.hidden, size.rows * size.joints)

    def forward(self, views: Tensor, state: Tensor, words: Tensor) -> Tensor:
        """Compute what `run_draft` does, for a batch."""
        state = self.state(state)
        x = self.read_state(state) + self.read_words(self.words(words))
        views = (views - self.mean_views).mul_(VIEW_GAIN).permute(1, 0, 4, 2, 3)
        for eye, view in zip(self.eyes, views, strict=True):
            x = x + eye(view)
        scaled = self.head(self.trunk(x)).unflatten(1, (self.size.rows, -1))
        return torch.addcmul(self.actions.mean, scaled + (state @ self.skip)[:, None], self.actions.std)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}


def _view_encoder(hidden: int) -> nn.Module:
    layers: list[nn.Module] = []
    side = VIEW_PIXELS
    for layer, (size, stride, padding) in enumerate(CONVOLUTIONS):
        convolution = nn.Conv2d(_CHANNELS[layer], _CHANNELS[layer + 1], size, stride, padding)
        nn.init.kaiming_normal_(convolution.weight)
        layers += [convolution, nn.ReLU()]
        side //= stride
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(_CHANNELS[-1] * side**2, hidden))


def audit_noise(shape: Sequence[int]) -> Tensor:
    """Return fixed noise, so that a verdict repeats and torch's generator is left to exact chunks."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def make_auditor[Context](
    denoiser: Denoiser[Context], layout: ChunkLayout, levels: Sequence[float], noise: float, scale: Tensor
) -> Auditor[Context]:
    """Return an auditor that adds `noise` times the noise that each level stands for."""
    added = noise * audit_noise((layout.rows, layout.size))
    return Auditor(on_host(denoiser), layout.schedule, list(levels), as_array(added), as_array(scale))
