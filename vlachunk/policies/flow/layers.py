"""The parts of a decoder layer, which the language model and the expert share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlachunk.models.kernels.operators import Activated, Kernels, Norm, Rotation
from vlachunk.models.linear import Linear

_BIAS_ALIGNMENT = 16  # of its rows, or CUDA's fused attention copies it at every call


@dataclass(frozen=True)
class Heads:
    """Query head `i` reads key head `i % keys`.

    In that order, the queries that share a key head are its rows as they lie, so attention copies nothing.
    """

    queries: int
    keys: int
    size: int

    def reordered(self, weight: Tensor, dim: int) -> Tensor:
        """From the usual order, in which neighbours share a key head. `dim` is [queries * size]."""
        by_key_head = weight.unflatten(dim, (self.keys, -1, self.size))
        return by_key_head.transpose(dim, dim + 1).flatten(dim, dim + 2)

    def bias(self, visible: Tensor, dtype: torch.dtype) -> Tensor:
        """What attention adds to its scores, from bool [batch, rows or 1, keys]."""
        batch, rows, count = visible.shape
        group = self.queries // self.keys if rows > 1 else 1
        padded = -(-count // _BIAS_ALIGNMENT) * _BIAS_ALIGNMENT
        bias = visible.new_zeros((batch, rows, group, padded), dtype=dtype)
        bias[..., :count].masked_fill_(~visible[:, :, None], torch.finfo(dtype).min / 2)
        return bias.view(batch, 1, rows * group, padded)[..., :count]


@dataclass(frozen=True)
class Block:
    """One decoder layer."""

    kernels: Kernels
    heads: Heads
    project: Linear  # to queries, and then keys and values if it has its own
    attention_out: Linear
    gate_up: Activated
    down: Linear

    def __call__(
        self,
        x: Tensor,
        normed: Tensor,
        norms: Sequence[Norm],
        rotation: Rotation,
        memory: Tensor,
        bias: Tensor,
    ) -> Tensor:
        """Adds to x [batch * rows, width] in place, and gives the next layer's `normed`.

        `norms` are its own two and the next layer's first. `memory` is the keys and values to attend to,
        [2, batch, heads, tokens, head size]. If it has its own, it writes them over the last tokens.
        """
        kernels = self.kernels
        heads = self.heads
        first, second, following = norms
        batch, rows = rotation.cos.shape[:2]
        projected = kernels.project(self.project, normed).view(batch, rows, -1, heads.size)
        own = memory[:, :, :, -rows:] if projected.shape[2] > heads.queries else None
        queries = kernels.rotate(projected, rotation, own).reshape(batch, -1, heads.keys, heads.size)
        attended = kernels.attend(queries.transpose(1, 2), memory[0], memory[1], bias)
        normed = kernels.add_and_norm(x, self.attention_out, attended.reshape(len(x), -1), first, second)
        return kernels.add_and_norm(x, self.down, self.gate_up(normed), second, following)


def rotary_frequencies(head_size: int) -> Tensor:
    """[head size / 2], at the usual base of 10,000."""
    return 1 / 10_000 ** (2 / head_size * torch.arange(head_size // 2))
