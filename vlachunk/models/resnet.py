"""The convolutional part of a ResNet, on any backend."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from vlachunk.models.kernels.backend import Backend, Convolution, ConvolutionWeights, GroupNorm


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
        x = self.backend.max_pool(self.stem(images.movedim(1, 3).to(self.backend.dtype)))
        for block in self.blocks:
            x = block(x)
        return x
