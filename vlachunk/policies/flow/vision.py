"""A SigLIP tower: camera frames to the tokens that the language model reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate, layer_norm, pad, scaled_dot_product_attention

from vlachunk.models.linear import Linear


class LayerNorm(NamedTuple):
    eps: float
    gain: Tensor
    shift: Tensor

    def __call__(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return layer_norm(x, x.shape[-1:], self.gain, self.shift, self.eps).to(dtype)


class VisionLayer(NamedTuple):
    attention_norm: LayerNorm
    project: Linear
    attention_out: Linear
    mlp_norm: LayerNorm
    up: Linear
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
    norm: LayerNorm
    merge: int  # patches a side that become one token
    connector: Linear
    scale: float
    dtype: torch.dtype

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
        (count, _, height, width), side, dtype = images.shape, self.patch, self.dtype
        # A product and not a convolution, which CUDA would round to TF32.
        patches = images.to(dtype).unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5)
        places = self.places(height, width)
        x = (self.embed(patches.reshape(count * len(places), -1)).unflatten(0, (count, -1)) + places).flatten(
            0, 1
        )
        for layer in self.layers:
            heads = layer.project(layer.attention_norm(x, dtype)).view(count, len(places), 3, self.heads, -1)
            mixed = scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
            x += layer.attention_out(mixed.transpose(1, 2).reshape(x.shape))
            x += layer.down(layer.up.then_gelu(layer.mlp_norm(x, dtype)))
        across = int(len(places) ** 0.5) // self.merge
        merged = self.norm(x, dtype).view(count, across, self.merge, across, -1).transpose(2, 3)
        return (
            self.connector(merged.reshape(count * across**2, -1)).float().view(count, across**2, -1)
            * self.scale
        )
