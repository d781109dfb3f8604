"""Linear layers whose cost grows as little with the number of tokens as the CPU allows.

Every kernel computes in the model's own precision. They differ only in how the weights lie in memory.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from vlachunk.models.devices import has_fast_bfloat16

KERNELS = ("half", "packed", "dense")
"""Fastest first. Each falls back to the next where it cannot run, or cannot hold the weights."""

_MIN_PACKED_WEIGHTS = 2**18  # a smaller matrix stays in the CPU's caches, where the call's overhead decides
TOKEN_ROWS = 8  # in a usual pass of a decoder that writes tokens
_COMPUTE_BOUND_ROWS = 200  # from here on, reading the weights is a small part of a matmul
_HALF_MAX_EXPONENT = 15
_HALF_UNDERFLOW = 2.0**-25  # half of float16's smallest step, and 2^-39 of the largest weight at most


class Linear:
    """A layer that computes `(x * gain) @ weight.T + bias`, from [n, in] to [n, out]."""

    def __call__(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return self(x).add_(residual)

    def then_gelu(self, x: Tensor) -> Tensor:
        return torch.ops.aten.gelu_(self(x), approximate="tanh")


class Dense(Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._matrix = weight.T.contiguous()
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return torch.mm(x, self._matrix) if self._bias is None else torch.addmm(self._bias, x, self._matrix)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return torch.addmm(residual, x, self._matrix) if self._bias is None else super().add_to(residual, x)


class Packed(Linear):
    """A layer in oneDNN's blocked layout, so that a pass over several tokens need not repack the weights."""

    def __init__(
        self, weight: Tensor, gain: Tensor | None, bias: Tensor | None, rows: int = TOKEN_ROWS
    ) -> None:
        self._matrix = torch.ops.mkldnn._reorder_linear_weight(_fold(weight, gain).contiguous(), rows)
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return _by_onednn(x, self._matrix, self._bias, gelu=False)

    def then_gelu(self, x: Tensor) -> Tensor:
        return _by_onednn(x, self._matrix, self._bias, gelu=True)


class Half(Linear):
    """A layer in FBGEMM's layout, with two bytes a weight, which are widened to float32 in registers.

    Only for weights that `fits`, as those published in bfloat16 or float16 do.
    """

    def __init__(self, weight: Tensor, gain: Tensor | None, bias: Tensor | None) -> None:
        scale = _half_scale(weight)
        self._matrix = torch.ops.quantized.linear_prepack_fp16((weight * scale).contiguous(), bias)
        self._gain = (torch.ones(()) if gain is None else gain) / scale
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.op

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x * self._gain, self._matrix)

    @staticmethod
    def fits(weight: Tensor) -> bool:
        scale = _half_scale(weight)
        parts = (rows * scale for rows in weight.split(256))
        return all((part.half().float() - part).abs_().max() <= _HALF_UNDERFLOW for part in parts)


class Stored(Linear):
    """A layer that shares its weight with torch's own. It computes in its input's precision."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias
        self._by_onednn = packs(weight, torch.float32) and _works(Packed)

    def __call__(self, x: Tensor) -> Tensor:
        if self._suits_onednn(x):  # MKL is slower on AMD's CPUs
            return _by_onednn(x, *self._like(x), gelu=False)
        return torch.nn.functional.linear(x, *self._like(x))

    def then_gelu(self, x: Tensor) -> Tensor:
        if self._suits_onednn(x):
            return _by_onednn(x, *self._like(x), gelu=True)
        return super().then_gelu(x)

    def _suits_onednn(self, x: Tensor) -> bool:
        return self._by_onednn and x.dtype == torch.float32 and not torch.compiler.is_exporting()

    def _like(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._weight.to(x.dtype), None if self._bias is None else self._bias.to(x.dtype)


class Joined(Linear):
    """Several layers, whose outputs are concatenated."""

    def __init__(self, parts: Sequence[Linear]) -> None:
        self._parts = parts

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self._parts], dim=-1)


def make_linear(
    weight: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    rows: int = TOKEN_ROWS,
    kernel: str = KERNELS[0],
) -> Linear:
    """Return the first kernel from `kernel` on that suits inputs of about so many rows, in `dtype`."""
    bias = None if bias is None else bias.to(dtype)
    is_memory_bound = rows < _COMPUTE_BOUND_ROWS
    if kernel == "half" and is_memory_bound and packs(weight, dtype) and _works(Half):
        weight = weight.to(dtype)
        if Half.fits(weight):
            return Half(weight, gain, bias)
    weight = _fold(weight, gain).to(dtype)
    has_few_rows = rows <= TOKEN_ROWS
    packs_bfloat16 = dtype == torch.bfloat16 and not has_few_rows and has_fast_bfloat16(weight.device)
    if kernel != "dense" and packs(weight, torch.float32 if packs_bfloat16 else dtype) and _works(Packed):
        return Packed(weight, None, bias, rows)
    return Dense(weight, bias) if has_few_rows else Stored(weight, bias)


def packs(weight: Tensor, dtype: torch.dtype) -> bool:
    return weight.device.type == "cpu" and dtype == torch.float32 and weight.numel() >= _MIN_PACKED_WEIGHTS


@cache
def _works(kind: type[Half | Packed]) -> bool:
    """Return whether a kernel works. Its operators are private to torch, and absent from some builds."""
    weight = torch.arange(-256.0, 256).view(16, 32)
    x = torch.arange(64.0).view(2, 32) + 2**-3
    try:
        return torch.equal(kind(weight, None, None)(x), x @ weight.T)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _by_onednn(x: Tensor, matrix: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    """Run a linear layer on oneDNN, whose fused GELU is nearly free, unlike torch's on some CPUs."""
    activation, algorithm = ("gelu", "tanh") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(x, matrix, bias, activation, [], algorithm)


def _fold(weight: Tensor, gain: Tensor | None) -> Tensor:
    return weight if gain is None else weight * gain


def _half_scale(weight: Tensor) -> float:
    """Return the power of two that lifts the weights to the top of float16's range, to avoid underflow."""
    lowest, highest = weight.aminmax()
    return 2.0 ** (_HALF_MAX_EXPONENT - math.frexp(max(-lowest.item(), highest.item()))[1])
