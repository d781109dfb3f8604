"""The operations that a transformer layer is made of, as torch's own operators. Other kernels override them.

The residual stream is always float32. An *operand* is a product's input, in whichever form the kernels
want it, and lasts until the same method is called again.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, rms_norm, scaled_dot_product_attention, silu

from vlachunk.models.linear import Joined, Linear, Stored, linear_for_rows

type Activation = Literal["silu", "gelu_pytorch_tanh"]
type Activated = Callable[[Tensor], Tensor]
"""The first half of an MLP, from one operand to the next."""


class Norm(NamedTuple):
    """A root-mean-square norm. Each tensor is float32 [width], or [rows, width] where rows differ."""

    eps: float
    gain: Tensor
    shift: Tensor | None = None
    gate: Tensor | None = None  # scales what the block after this norm adds
    is_centred: bool = False  # which makes it a layer norm

    def __call__(self, x: Tensor) -> Tensor:
        width = x.shape[-1:]
        if self.is_centred:
            return layer_norm(x, width, self.gain, self.shift, self.eps)
        if self.shift is None:
            return rms_norm(x, width, self.gain, self.eps)
        return torch.addcmul(self.shift, rms_norm(x, width, None, self.eps), self.gain)


class Rotation(NamedTuple):
    """Rotary embeddings, each float32 [batch, rows, 1, head size]. The first half of `sin` is negated."""

    cos: Tensor
    sin: Tensor

    @staticmethod
    def at(positions: Tensor, frequencies: Tensor) -> "Rotation":
        """For positions [batch, rows], and frequencies [head size / 2] in radians a position."""
        angles = positions[..., None, None] * frequencies
        cos = angles.cos()
        sin = angles.sin()
        return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    def __call__(self, x: Tensor) -> Tensor:
        """[batch, rows, heads, head size]"""
        swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
        return torch.addcmul(x * self.cos, swapped, self.sin).to(x.dtype)


class LayerWeights(NamedTuple):
    """Of products whose outputs go side by side. The tensors may have any precision."""

    matrices: Sequence[Tensor]  # each [out, in]
    biases: Sequence[Tensor] | None
    rows: int  # in a usual input
    shares: bool = False  # whether to spare the memory of a copy, where the kernels can

    def joined(self) -> tuple[Tensor, Tensor | None]:
        matrix = torch.cat(list(self.matrices)) if len(self.matrices) > 1 else self.matrices[0]
        return matrix, None if self.biases is None else torch.cat(list(self.biases))


class Kernels:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # of projections, keys and values
        self.precision = str(dtype).removeprefix("torch.")  # of the products' factors
        self.name = self.precision

    def linear(self, weights: LayerWeights) -> Linear:
        """It takes an operand, or a tensor in `dtype`."""
        if not weights.shares:
            return linear_for_rows(*weights.joined(), self.dtype, weights.rows)
        biases: Sequence[Tensor | None] = weights.biases or [None] * len(weights.matrices)
        parts = [Stored(*pair) for pair in zip(weights.matrices, biases, strict=True)]
        return Joined(parts) if len(parts) > 1 else parts[0]

    def activated(self, weights: LayerWeights, activation: Activation) -> Activated:
        """Of two matrices, the first is a gate: its activation scales the second's output."""
        linear = self.linear(weights)
        if len(weights.matrices) == 2:
            return lambda x: self.gate(linear(x), activation)
        return linear.then_gelu if activation == "gelu_pytorch_tanh" else lambda x: silu(linear(x))

    def gate(self, both: Tensor, activation: Activation) -> Tensor:
        """From [rows, 2 * hidden], which is gates and then values, to [rows, hidden]."""
        gates, values = both.chunk(2, dim=-1)
        return (silu(gates) if activation == "silu" else gelu(gates, approximate="tanh")).mul_(values)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """The operand for x [rows, width]."""
        return norm(x).to(self.dtype)

    def add_and_norm(self, x: Tensor, linear: Linear, operand: Tensor, before: Norm, after: Norm) -> Tensor:
        """Adds a product to x in place, through the gate of the norm `before` it. Gives the next operand."""
        update = linear(operand)
        if before.gate is None:
            x.add_(update)
        else:
            x.addcmul_(update, before.gate)
        return self.norm(x, after)

    def project(self, linear: Linear, operand: Tensor) -> Tensor:
        """A product that need only last until the next one."""
        return linear(operand)

    def rotate(self, projected: Tensor, rotation: Rotation, memory: Tensor | None) -> Tensor:
        """The queries of `projected`, [batch, rows, heads, head size].

        If there is a `memory`, [2, batch, key heads, rows, head size], the last heads are keys and then
        values, and are written to it.
        """
        if memory is None:
            return rotation(projected)
        key_heads = memory.shape[2]
        turned = rotation(projected[:, :, :-key_heads])
        memory[0].copy_(turned[:, :, -key_heads:].transpose(1, 2))
        memory[1].copy_(projected[:, :, -key_heads:].transpose(1, 2))
        return turned[:, :, :-key_heads]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        """From three of [batch, heads, tokens, head size], to [batch, tokens, heads, head size].

        `bias` is added to the scores, and is [batch, 1, queries or 1, keys].
        """
        return scaled_dot_product_attention(queries, keys, values, bias).transpose(1, 2)
