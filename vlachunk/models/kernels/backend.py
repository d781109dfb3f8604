"""The operations that our networks are made of, on torch's own operators. Other backends override them.

A transformer's residual stream is always float32. An *operand* is a matmul's input, in whichever form the
backend wants it, and lasts until the same method is called again. An image is [batch, height, width,
channels] in the backend's `dtype`, and a sequence is an image of height 1.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import gelu, layer_norm, rms_norm, scaled_dot_product_attention, silu

from vlachunk.models.linear import KERNELS, Joined, Linear, Stored, make_linear

type Activation = Literal["silu", "gelu_pytorch_tanh", "gelu", "relu", "mish"]
type Activated = Callable[[Tensor], Tensor]
"""The first half of an MLP, from one operand to the next."""
type Pair = tuple[int, int]
"""A value for the height, and one for the width."""

ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": silu,
    "gelu_pytorch_tanh": partial(gelu, approximate="tanh"),
    "gelu": gelu,
    "relu": torch.relu_,
    "mish": functional.mish,
}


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
        """Build the rotation for positions [batch, rows] and frequencies [head size / 2], in radians a
        position.
        """
        angles = positions[..., None, None] * frequencies
        cos = angles.cos()
        sin = angles.sin()
        return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate x [batch, rows, heads, head size]."""
        swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
        return torch.addcmul(x * self.cos, swapped, self.sin).to(x.dtype)


class LayerWeights(NamedTuple):
    """The weights of matmuls whose outputs are concatenated. The tensors may have any precision."""

    matrices: Sequence[Tensor]  # each [out, in]
    biases: Sequence[Tensor] | None
    rows: int  # in a usual input
    shares: bool = False  # whether to spare the memory of a copy, where the backend can
    gain: Tensor | None = None  # [in]: a norm's, which scales the input

    def joined(self) -> tuple[Tensor, Tensor | None]:
        matrix = torch.cat(list(self.matrices)) if len(self.matrices) > 1 else self.matrices[0]
        return matrix, None if self.biases is None else torch.cat(list(self.biases))


class ConvolutionWeights(NamedTuple):
    """A convolution with zero padding and one group. The tensors may have any precision."""

    filters: Tensor  # [out, in, height, width]
    bias: Tensor | None
    pixels: int  # in a usual output, over the whole batch
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def matrix(self) -> Tensor:
        """Return the filters as [out, height * width * in], which is the order of an image's values."""
        return self.filters.permute(0, 2, 3, 1).flatten(1)


class Convolution(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return activation(convolution(x) + bias + residual), as a new image."""
        ...


class GroupNorm(NamedTuple):
    groups: int
    eps: float
    gain: Tensor  # float32 [channels], like the next
    bias: Tensor


class Backend:
    def __init__(self, dtype: torch.dtype, fastest_kernel: str = KERNELS[0]) -> None:
        """Compute in `dtype`. `fastest_kernel` is the first of `KERNELS` that a matmul on a CPU may use."""
        self._fastest_kernel = fastest_kernel
        self.dtype = dtype  # of projections, keys, values and images
        self.precision = str(dtype).removeprefix("torch.")  # of the products' factors
        self.name = self.precision

    @property
    def precise(self) -> "Backend":
        """The backend for a layer that is sensitive to rounding. Give that layer floats, and no operand."""
        return self

    def linear(self, weights: LayerWeights) -> Linear:
        """Return a linear layer, which takes an operand or a tensor in `dtype`."""
        if not weights.shares:
            matrix, bias = weights.joined()
            return make_linear(matrix, weights.gain, bias, self.dtype, weights.rows, self._fastest_kernel)
        assert weights.gain is None
        biases: Sequence[Tensor | None] = weights.biases or [None] * len(weights.matrices)
        parts = [Stored(*pair) for pair in zip(weights.matrices, biases, strict=True)]
        return Joined(parts) if len(parts) > 1 else parts[0]

    def activated(self, weights: LayerWeights, activation: Activation) -> Activated:
        """Return a linear layer with an activation. With two matrices, the first gates the second."""
        linear = self.linear(weights)
        if len(weights.matrices) == 2:
            return lambda x: self.gate(linear(x), activation)
        if activation == "gelu_pytorch_tanh":
            return linear.then_gelu
        return lambda x: ACTIVATIONS[activation](linear(x))

    def gate(self, both: Tensor, activation: Activation) -> Tensor:
        """Gate [rows, 2 * hidden], which holds the gates and then the values, to [rows, hidden]."""
        gates, values = both.chunk(2, dim=-1)
        return ACTIVATIONS[activation](gates).mul_(values)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Normalise x [rows, width], and return it as an operand."""
        return norm(x).to(self.dtype)

    def add_and_norm(self, x: Tensor, linear: Linear, operand: Tensor, before: Norm, after: Norm) -> Tensor:
        """Add a matmul to x in place, through the gate of the norm `before` it. Return the next operand."""
        update = linear(operand)
        if before.gate is None:
            x.add_(update)
        else:
            x.addcmul_(update, before.gate)
        return self.norm(x, after)

    def project(self, linear: Linear, operand: Tensor) -> Tensor:
        """Run a matmul whose result need only last until the next one."""
        return linear(operand)

    def rotate(self, projected: Tensor, rotation: Rotation, kv_cache: Tensor | None) -> Tensor:
        """Rotate `projected` [batch, rows, heads, head size], and return its queries.

        If there is a `kv_cache`, [2, batch, key heads, rows, head size], the last heads are keys and then
        values, and are written to it.
        """
        if kv_cache is None:
            return rotation(projected)
        key_heads = kv_cache.shape[2]
        turned = rotation(projected[:, :, :-key_heads])
        kv_cache[0].copy_(turned[:, :, -key_heads:].transpose(1, 2))
        kv_cache[1].copy_(projected[:, :, -key_heads:].transpose(1, 2))
        return turned[:, :, :-key_heads]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        """Attend over inputs [batch, heads, tokens, head size], and return [batch, tokens, heads, head size].

        `bias` is added to the scores, and is [batch, 1, queries or 1, keys].
        """
        return scaled_dot_product_attention(queries, keys, values, bias).transpose(1, 2)

    def convolution(self, weights: ConvolutionWeights, has_relu: bool = False) -> Convolution:
        # At each call, torch's CPU convolution copies its filters into another layout. Where they are larger
        # than the patches that they multiply, it is cheaper to copy those.
        has_few_pixels = weights.filters.is_cpu and weights.pixels < len(weights.filters)
        convolve = self._by_matmul(weights) if has_few_pixels else self._by_conv2d(weights)

        def convolution(x: Tensor, residual: Tensor | None = None) -> Tensor:
            out = convolve(x) if residual is None else convolve(x).add_(residual)
            return out.relu_() if has_relu else out

        return convolution

    def group_norm(
        self,
        x: Tensor,
        norm: GroupNorm,
        activation: Activation | None,
        residual: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        """Return activation(norm(x) + residual) * scale + shift, for an image x.

        `scale` is [batch, 1, 1, channels]. `shift` has that shape too, or the image's.
        """
        normed = functional.group_norm(x.float().movedim(3, 1), norm.groups, norm.gain, norm.bias, norm.eps)
        out = normed.movedim(1, 3)
        out = ACTIVATIONS[activation](out if residual is None else out.add_(residual))
        out = out if scale is None else out.mul_(scale)
        return (out if shift is None else out.add_(shift)).to(self.dtype)

    def max_pool(self, x: Tensor) -> Tensor:
        """Pool an image as a ResNet does: over 3x3 pixels, with a stride of 2 and a padding of 1."""
        return functional.max_pool2d(x.movedim(3, 1), 3, 2, 1).movedim(1, 3)

    def _by_conv2d(self, weights: ConvolutionWeights) -> Callable[[Tensor], Tensor]:
        filters = weights.filters.to(self.dtype, memory_format=torch.channels_last)
        bias = None if weights.bias is None else weights.bias.to(self.dtype)
        settings = weights.stride, weights.padding, weights.dilation
        return lambda x: functional.conv2d(x.movedim(3, 1), filters, bias, *settings).movedim(1, 3)

    def _by_matmul(self, weights: ConvolutionWeights) -> Callable[[Tensor], Tensor]:
        biases = None if weights.bias is None else [weights.bias]
        linear = self.linear(LayerWeights([weights.matrix()], biases, weights.pixels))
        axes = list(zip((1, 2), weights.filters.shape[2:], weights.stride, weights.dilation, strict=True))
        above, beside = weights.padding

        def convolve(x: Tensor) -> Tensor:
            patches = functional.pad(x, (0, 0, beside, beside, above, above))
            for axis, size, stride, dilation in axes:
                patches = patches.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
            rows = patches.movedim(3, 5).flatten(3).flatten(0, 2).contiguous()
            return linear(rows).unflatten(0, patches.shape[:3])

        return convolve


def backend_names(backends: Iterable[Backend]) -> str:
    return " and ".join(dict.fromkeys(backend.name for backend in backends))
