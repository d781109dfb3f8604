"""A SigLIP tower: camera frames to the tokens that the language model reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from vlachunk.models.kernels.operators import Activated, Kernels, Norm
from vlachunk.models.linear import Linear


class VisionLayer(NamedTuple):
    attention_norm: Norm
    project: Linear
    attention_out: Linear
    mlp_norm: Norm
    up: Activated
    down: Linear


@dataclass(frozen=True)
class Letterbox:
    """Fits a frame to the tower without distorting it, and fills the rest with black."""

    size: tuple[int, int] | None  # height and width; None leaves frames as they are
    centred: bool  # as pi0 does, which also clips. SmolVLA fills the top and the left

    def __call__(self, frames: Tensor) -> Tensor:
        """[batch, 3, H, W], as uint8 or from 0 to 1, to float32 from -1 to 1."""
        frames = frames.float() / 255 if frames.dtype == torch.uint8 else frames.float()
        height, width = frames.shape[2:]
        if self.size and self.size != (height, width):
            shrink = max(width / self.size[1], height / self.size[0])
            frames = interpolate(frames, (int(height / shrink), int(width / shrink)), mode="bilinear")
            rows, columns = self.size[0] - frames.shape[2], self.size[1] - frames.shape[3]
            top, left = (rows // 2, columns // 2) if self.centred else (rows, columns)
            frames = pad(
                frames.clamp(0, 1) if self.centred else frames, (left, columns - left, top, rows - top)
            )
        return frames * 2 - 1


@dataclass(frozen=True)
class VisionTower:
    letterbox: Letterbox
    patch: int  # pixels a side
    embed: Linear
    places: Callable[[int, int], Tensor]  # for an image's height and width, [patches, width] to add
    layers: Sequence[VisionLayer]
    heads: int
    norm: Norm
    merge: int  # patches a side that become one token
    connector: Linear
    scale: float
    kernels: Kernels

    def tokens(self, image: Tensor) -> int:
        return (image.shape[-2] // self.patch) * (image.shape[-1] // self.patch) // self.merge**2

    def __call__(self, images: Sequence[Tensor]) -> Tensor:
        """Each camera's [batch, 3, H, W], to float32 [batch, all their tokens, width]."""
        if images[0].is_cpu:  # one image at a time stays in the caches
            seen = [torch.cat([self._see(one) for one in camera.split(1)]) for camera in images]
        elif len({each.shape for each in images}) > 1:
            seen = list(map(self._see, images))
        else:
            seen = list(self._see(torch.cat(list(images))).chunk(len(images)))
        return torch.cat(seen, dim=1)

    def _see(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        side = self.patch
        dtype = self.kernels.dtype
        # A product and not a convolution, which CUDA would round to TF32.
        patches = images.to(dtype).unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5)
        places = self.places(height, width)
        embedded = self.embed(patches.reshape(count * len(places), -1))
        x = (embedded.unflatten(0, (count, -1)) + places).flatten(0, 1)
        self._transform(x, count)
        across = int(len(places) ** 0.5) // self.merge
        merged = self.norm(x).to(dtype).view(count, across, self.merge, across, -1).transpose(2, 3)
        tokens = self.connector(merged.reshape(count * across**2, -1))
        return tokens.float().view(count, across**2, -1) * self.scale

    def _transform(self, x: Tensor, count: int) -> None:
        """Runs the layers on the patches of `count` images, [count * patches, width], in place."""
        kernels = self.kernels
        norms = [*(layer.attention_norm for layer in self.layers), self.norm]
        normed = kernels.norm(x, norms[0])
        for layer, following in zip(self.layers, norms[1:], strict=True):
            projected = kernels.project(layer.project, normed).view(count, len(x) // count, 3, self.heads, -1)
            queries, keys, values = projected.permute(2, 0, 3, 1, 4)
            mixed = kernels.attend(queries, keys, values, None).reshape(x.shape)
            normed = kernels.add_and_norm(x, layer.attention_out, mixed, layer.attention_norm, layer.mlp_norm)
            normed = kernels.add_and_norm(x, layer.down, layer.up(normed), layer.mlp_norm, following)
