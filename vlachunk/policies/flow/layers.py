"""The parts of a transformer. The residual stream stays in float32, whatever the matrices' precision."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, scaled_dot_product_attention

from vlachunk.models.linear import Linear

_BIAS_ALIGNMENT = 16  # of its rows, or CUDA's fused attention copies it at every call


class Norm(NamedTuple):
    """A root-mean-square norm. Each tensor is [width], or [batch * rows, width] where rows differ."""

    eps: float
    gain: Tensor
    shift: Tensor | None = None
    gate: Tensor | None = None  # scales what the block after this norm adds

    def __call__(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if self.shift is None:
            return rms_norm(x, x.shape[-1:], self.gain, self.eps).to(dtype)
        return torch.addcmul(self.shift, rms_norm(x, x.shape[-1:], None, self.eps), self.gain).to(dtype)

    def add(self, residual: Tensor, update: Tensor) -> Tensor:
        return residual + update if self.gate is None else torch.addcmul(residual, update, self.gate)


class Rotation(NamedTuple):
    """Rotary embeddings, each [batch, rows, 1, head size]. The first half of `sin` is negated."""

    cos: Tensor
    sin: Tensor

    @staticmethod
    def at(positions: Tensor, frequencies: Tensor) -> "Rotation":
        """For positions [batch, rows], and frequencies [head size / 2] in radians a position."""
        angles = positions[..., None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    def __call__(self, x: Tensor) -> Tensor:
        """[batch, rows, heads, head size]"""
        swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
        return torch.addcmul(x * self.cos, swapped, self.sin).to(x.dtype)


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int

    def split(self, projected: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """From [batch * rows, heads * size], which holds queries, then keys and values, or one of those.

        The queries are [batch, rows, heads, size]. Keys and values are [2, batch, heads, rows, size].
        """
        heads = projected.view(*rotation.cos.shape[:2], -1, self.size)
        turned, values = rotation(heads[:, :, : -self.keys]), heads[:, :, -self.keys :]
        queries, keys = turned[:, :, : -self.keys], turned[:, :, -self.keys :]
        return queries, torch.stack([keys.transpose(1, 2), values.transpose(1, 2)])

    def bias(self, visible: Tensor, dtype: torch.dtype) -> Tensor:
        """What `attend` adds to its scores, from bool [batch, rows or 1, keys]."""
        batch, rows, count = visible.shape
        group = self.queries // self.keys if rows > 1 else 1
        padded = -(-count // _BIAS_ALIGNMENT) * _BIAS_ALIGNMENT
        bias = visible.new_zeros((batch, rows, group, padded), dtype=dtype)
        bias[..., :count].masked_fill_(~visible[:, :, None], torch.finfo(dtype).min / 2)
        return bias.view(batch, 1, rows * group, padded)[..., :count]

    def attend(self, queries: Tensor, memory: Tensor, bias: Tensor) -> Tensor:
        """[batch * rows, heads * size]. Queries that share a key head go as its rows, so no key is copied."""
        batch, rows = queries.shape[:2]
        grouped = queries.unflatten(2, (self.keys, -1)).transpose(1, 2).flatten(2, 3)
        mixed = scaled_dot_product_attention(grouped, memory[0], memory[1], bias)
        return mixed.unflatten(2, (rows, -1)).transpose(1, 2).reshape(batch * rows, -1)


@dataclass(frozen=True)
class Block:
    """The matrices of one decoder layer."""

    project: Linear  # to queries, keys and values
    attention_out: Linear
    gate_up: Linear
    down: Linear
    activation: Callable[[Tensor], Tensor]

    def finish(self, x: Tensor, attended: Tensor, first: Norm, second: Norm) -> Tensor:
        """All that follows attention, for x [n, width]. `first` is the norm that came before it."""
        x = first.add(x, self.attention_out(attended))
        gate, up = self.gate_up(second(x, attended.dtype)).chunk(2, dim=-1)
        return second.add(x, self.down(self.activation(gate).mul_(up)))


def tanh_gelu(x: Tensor) -> Tensor:
    return gelu(x, approximate="tanh")


def rotary_frequencies(head_size: int) -> Tensor:
    """[head size / 2], at the usual base of 10,000."""
    return 1 / 10_000 ** (2 / head_size * torch.arange(head_size // 2))
