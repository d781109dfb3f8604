"""The VLA's layers ahead of its decoder, and the draft policy that shares them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import relu, silu

from vlachunk.models.llama import LlamaShape
from vlachunk.policies.weights import Residual

if TYPE_CHECKING:
    from vlachunk.policies.native.config import PolicyConfig

PROMPT_TOKENS = 4
_TASK_SIZE = 32
_KEYPOINTS = 16
_TRUNK_BLOCKS = 4
_DRAFT_BLOCKS = 2
_DRAFT_BASIS = 8


def decoder_shape(config: "PolicyConfig") -> LlamaShape:
    size: Any = config.architecture
    if config.backbone:
        return LlamaShape(size.bins, **config.backbone.text.model_dump())
    sizes = size.bins, size.hidden_size, size.intermediate_size, size.layers
    return LlamaShape(*sizes, size.heads, size.heads)


class CameraEncoder(nn.Module):
    """A small CNN, modulated by the instruction, read out as keypoints and pooled channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, channels // 2, 4, stride=2, padding=1)
        self.down = nn.Conv2d(channels // 2, channels, 3, stride=2, padding=1)
        self.mix = nn.Conv2d(channels, channels, 3, padding=1)
        self.heat = nn.Conv2d(channels, _KEYPOINTS, 1)
        self.film = nn.Linear(_TASK_SIZE, 2 * channels)
        self.output_size = 3 * _KEYPOINTS + channels
        for conv in (self.stem, self.down, self.mix, self.heat):
            nn.init.kaiming_normal_(conv.weight)

    def forward(self, image: Tensor, task: Tensor, fast: bool) -> Tensor:
        """Encode uint8 [B, H, W, 3] and [B, task] as [B, output_size]. `fast` convolves in bfloat16."""
        x = image.permute(0, 3, 1, 2).to(task.dtype) / 64 - 2
        with torch.autocast(x.device.type, torch.bfloat16, enabled=fast):
            scale, shift = self.film(task)[:, :, None, None].chunk(2, dim=1)
            x = relu(torch.addcmul(shift, self.down(relu(self.stem(x))), 1 + scale))
            x = relu(self.mix(x))
            heat = self.heat(x)
            pooled = x.mean((2, 3))
        axes = [torch.linspace(-2, 2, size, dtype=task.dtype, device=x.device) for size in heat.shape[2:]]
        heat = heat.flatten(2).to(task.dtype).contiguous()
        points = heat.softmax(-1) @ torch.cartesian_prod(*axes)
        return torch.cat([points.flatten(1), (heat.amax(-1) / 10).tanh(), pooled.to(task.dtype)], dim=1)


class TokenReader(nn.Module):
    """Reads a backbone's image tokens, modulated by the instruction, in place of a `CameraEncoder`."""

    mean: Tensor
    std: Tensor

    def __init__(self, tokens: int, width: int, channels: int) -> None:
        super().__init__()
        # A fixed camera's frames differ by little, next to what they share.
        self.register_buffer("mean", torch.zeros(tokens, width))
        self.register_buffer("std", torch.ones(tokens, 1))
        self.inner = nn.Linear(width, channels)
        self.film = nn.Linear(_TASK_SIZE, 2 * channels)
        self.output_size = tokens * channels

    def forward(self, view: Tensor, task: Tensor, fast: bool) -> Tensor:
        """Encode [B, tokens, width] and [B, task] as [B, output_size]."""
        scale, shift = self.film(task)[:, None].chunk(2, dim=-1)
        return silu(torch.addcmul(shift, self.inner((view - self.mean) / self.std), 1 + scale)).flatten(1)


class ObservationEncoder(nn.Module):
    """Encodes the pixels, the joint state and a sentence embedding as one feature vector."""

    state_mean: Tensor
    state_std: Tensor
    text_mean: Tensor
    text_std: Tensor

    def __init__(self, config: "PolicyConfig") -> None:
        super().__init__()
        size = config.architecture
        state = len(config.state)
        for name, length in (("state", state), ("text", config.text_size)):
            self.register_buffer(f"{name}_mean", torch.zeros(length))
            self.register_buffer(f"{name}_std", torch.ones(length))
        self.camera_names = list(config.cameras)
        cameras: list[CameraEncoder | TokenReader] = [
            TokenReader(config.image_tokens, config.backbone.text.hidden_size, size.channels)
            if config.backbone
            else CameraEncoder(size.channels)
            for _ in config.cameras
        ]
        self.cameras = nn.ModuleList(cameras)
        self.task = nn.Linear(config.text_size, _TASK_SIZE)
        self.trunk = nn.Sequential(
            nn.Linear(sum(camera.output_size for camera in cameras) + state + _TASK_SIZE, size.trunk_size),
            *(Residual(size.trunk_size) for _ in range(_TRUNK_BLOCKS)),
            nn.Linear(size.trunk_size, size.feature_size),
            nn.LayerNorm(size.feature_size),
        )

    @property
    def state_weights(self) -> Tensor:
        """The first layer's columns that read the state."""
        return self.trunk.get_parameter("0.weight")[:, -len(self.state_mean) - _TASK_SIZE : -_TASK_SIZE]

    def forward(
        self, images: Mapping[str, Tensor], state: Tensor, text: Tensor, fast: bool = False
    ) -> Tensor:
        """Encode the views by camera, [B, state] and [B, text_size] as [B, feature_size].

        A view is uint8 [B, H, W, 3], or a backbone's image tokens.
        """
        # Saturation makes different wordings of one goal land on the same code.
        task = self.task((text - self.text_mean) / self.text_std).tanh()
        readers = zip(self.camera_names, self.cameras, strict=True)
        views = [camera(images[name], task, fast) for name, camera in readers]
        return self.trunk(torch.cat([*views, (state - self.state_mean) / self.state_std, task], dim=1))


class ContextProjection(nn.Module):
    """The observation as the decoder sees it: a prefix, then a term added at each action token's position.

    Seeing the observation everywhere lets the decoder lean less on its own last tokens, so that its
    predictions after a wrong draft token are still worth recycling.
    """

    def __init__(self, config: "PolicyConfig") -> None:
        super().__init__()
        size = config.architecture
        width = decoder_shape(config).hidden_size
        self._parts = [PROMPT_TOKENS - 1, size.chunk_steps, len(config.joints)]
        self.project = nn.Linear(size.feature_size, sum(self._parts) * width)
        self.slots = nn.Parameter(0.5 * torch.randn(config.chunk_tokens, width))

    def forward(self, features: Tensor) -> Tensor:
        """Project [B, feature_size] to [B, PROMPT_TOKENS - 1 + chunk_tokens, hidden_size]."""
        projected = self.project(features).unflatten(1, (sum(self._parts), -1))
        prefix, steps, joints = projected.split(self._parts, 1)
        return torch.cat([prefix, (steps[:, :, None] + joints[:, None]).flatten(1, 2) + self.slots], dim=1)


class NativeDraftNetwork(nn.Module):
    """Guesses a whole chunk's tokens from the encoded observation, in one pass.

    Offsets are regressed, since a near miss is useful. Absolute joints are classified, since a gripper
    jumps between values and is only ever accepted exactly.
    """

    basis: Tensor
    is_absolute: Tensor

    def __init__(self, config: "PolicyConfig", hidden_size: int) -> None:
        super().__init__()
        size = config.architecture
        self.bins = size.bins
        self.register_buffer("basis", bin_basis(size.bins, _DRAFT_BASIS), persistent=False)
        is_absolute = torch.tensor(config.is_absolute * size.chunk_steps)
        self.register_buffer("is_absolute", is_absolute, persistent=False)
        blocks = (Residual(hidden_size) for _ in range(_DRAFT_BLOCKS))
        self.trunk = nn.Sequential(nn.Linear(size.feature_size, hidden_size), *blocks)
        self.head = nn.Linear(hidden_size, config.chunk_tokens + int(self.is_absolute.sum()) * _DRAFT_BASIS)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens' places in bins [B, chunk_tokens], and absolute joints' logits [B, n, bins]."""
        output = self.head(self.trunk(features))
        count = len(self.is_absolute)
        weights = output[:, count:].unflatten(1, (-1, _DRAFT_BASIS))
        return (output[:, :count] / 8 + 0.5) * (self.bins - 1), weights @ self.basis.T

    def guess(self, features: Tensor) -> Tensor:
        """Return the guessed tokens, int64 [B, chunk_tokens]."""
        places, logits = self(features)
        offsets = places.round().clamp(0, self.bins - 1).long()
        return offsets.masked_scatter(self.is_absolute, logits.argmax(-1))


def bin_basis(bins: int, size: int) -> Tensor:
    """Return cosines of rising frequency over the bins, [bins, size], which make neighbouring bins alike."""
    order = torch.arange(size)
    return torch.cos(torch.pi * torch.linspace(0, 1, bins)[:, None] * (order + 1)) / (1 + order / 4).sqrt()
