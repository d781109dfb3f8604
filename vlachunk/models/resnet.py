"""The convolutional part of a ResNet, on any backend."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlachunk.models.kernels.backend import Backend, Convolution, ConvolutionWeights, GroupNorm

_PIXELS_AT_ONCE = 2**19


def normed_convolution(
    backend: Backend, weights: ConvolutionWeights, norm: GroupNorm | None, has_relu: bool
) -> Convolution:
    """Return relu(norm(convolution(x)) + residual). A batch norm is already folded into the weights."""
    if norm is None:
        return backend.convolution(weights, has_relu)
    convolve = backend.convolution(weights)

    def convolution(x: Tensor, residual: Tensor | None = None) -> Tensor:
        return backend.group_norm(convolve(x), norm, "relu" if has_relu else None, residual)

    return convolution


@dataclass(frozen=True)
class ResidualBlock:
    layers: Sequence[Convolution]
    shortcut: Convolution | None  # where the block changes the image's shape

    def __call__(self, x: Tensor) -> Tensor:
        residual = self.shortcut(x) if self.shortcut else x
        for layer in self.layers[:-1]:
            x = layer(x)
        return self.layers[-1](x, residual)


@dataclass(frozen=True)
class ResNet:
    backend: Backend
    stem: Convolution
    blocks: Sequence[ResidualBlock]

    def __call__(self, images: Tensor) -> Tensor:
        """Turn images [batch, 3, H, W] into features [batch, H / 32, W / 32, channels]."""
        # The first blocks have large images and few weights, so on a CPU they take the batch in parts.
        count = max(1, _PIXELS_AT_ONCE // images[0, 0].numel()) if images.is_cpu else len(images)
        x = torch.cat([self._first_half(part) for part in images.split(count)])
        for block in self.blocks[len(self.blocks) // 2 :]:
            x = block(x)
        return x

    def _first_half(self, images: Tensor) -> Tensor:
        x = self.backend.max_pool(self.stem(images.movedim(1, 3).to(self.backend.dtype)))
        for block in self.blocks[: len(self.blocks) // 2]:
            x = block(x)
        return x
