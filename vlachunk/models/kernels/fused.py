"""Kernels for CUDA: torch's matmuls and attention, with all between them fused by Triton.

That leaves nine launches in a decoder layer. The tests run this source in Triton's interpreter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlachunk.models.kernels.backend import Activation, Backend, Norm, Rotation
from vlachunk.models.linear import Linear

_GATE_BLOCK = 1024


class TritonBackend(Backend):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.name = f"{self.precision} (Triton)"

    def gate(self, both: Tensor, activation: Activation) -> Tensor:
        rows = len(both)
        hidden = both.shape[1] // 2
        out = both.new_empty(rows, hidden)
        grid = rows, triton.cdiv(hidden, _GATE_BLOCK)
        with torch.cuda.device_of(out):
            gate_kernel[grid](both.contiguous(), out, hidden, activation == "silu", _GATE_BLOCK)
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._add_and_norm(x, None, None, norm)

    def add_and_norm(self, x: Tensor, linear: Linear, operand: Tensor, before: Norm, after: Norm) -> Tensor:
        return self._add_and_norm(x, linear(operand).contiguous(), before.gate, after)

    def rotate(self, projected: Tensor, rotation: Rotation, kv_cache: Tensor | None) -> Tensor:
        batch, rows, heads, size = projected.shape
        key_heads = 0 if kv_cache is None else kv_cache.shape[2]
        queries = projected.new_empty(batch, rows, heads - 2 * key_heads, size)
        with torch.cuda.device_of(projected):
            rotate_kernel[batch * rows, heads](
                projected.contiguous(),
                rotation.cos.contiguous(),
                rotation.sin.contiguous(),
                queries,
                queries if kv_cache is None else kv_cache,
                *((0, 0, 0, 0) if kv_cache is None else kv_cache.stride()[:4]),
                rows,
                queries.shape[2],
                key_heads,
                size,
                triton.next_power_of_2(size),
            )
        return queries

    def _add_and_norm(self, x: Tensor, update: Tensor | None, gate: Tensor | None, norm: Norm) -> Tensor:
        assert x.is_contiguous()
        rows, width = x.shape
        out = torch.empty_like(x, dtype=self.dtype)
        with torch.cuda.device_of(x):
            norm_kernel[(rows,)](
                x,
                update,
                *_by_row(gate),
                *_by_row(norm.gain),
                *_by_row(norm.shift),
                out,
                norm.eps,
                width,
                norm.is_centred,
                triton.next_power_of_2(width),
            )
        return out


def _by_row(values: Tensor | None) -> tuple[Tensor | None, int]:
    """Return the values and the stride of their rows, which is 0 if all rows share them."""
    return values, values.stride(0) if values is not None and values.ndim == 2 else 0


# Triton reads an argument's annotation as its type on the device, so only constants have one.
# mypy: disable-error-code="no-untyped-def"


@triton.jit
def norm_kernel(
    x,
    update,
    gate,
    gate_stride,
    gain,
    gain_stride,
    shift,
    shift_stride,
    out,
    eps,
    width: tl.constexpr,
    is_centred: tl.constexpr,
    block: tl.constexpr,
):
    """Compute x += gate * update and out = norm(x) for one row. `update`, `gate` and `shift` may be None."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, block)
    is_column = columns < width
    offsets = row * width + columns
    values = tl.load(x + offsets, is_column, 0.0)
    if update is not None:
        added = tl.load(update + offsets, is_column, 0.0).to(tl.float32)
        if gate is not None:
            added *= tl.load(gate + row * gate_stride + columns, is_column, 0.0)
        values += added
        tl.store(x + offsets, values, is_column)
    if is_centred:
        values = tl.where(is_column, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps)
    values *= tl.load(gain + row * gain_stride + columns, is_column, 0.0)
    if shift is not None:
        values += tl.load(shift + row * shift_stride + columns, is_column, 0.0)
    tl.store(out + offsets, values, is_column)


# Unspecialised, so that a new prompt or number of rows needs no new compilation.
@triton.jit(do_not_specialize=["part_stride", "batch_stride", "head_stride", "token_stride", "rows"])
def rotate_kernel(
    projected,
    cos,
    sin,
    queries,
    kv_cache,
    part_stride,
    batch_stride,
    head_stride,
    token_stride,
    rows,
    query_heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
):
    """Rotate one head of one row. Keys and values are written to `kv_cache`."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    columns = tl.arange(0, block)
    is_column = columns < size
    source = projected + (row * (query_heads + 2 * key_heads) + head) * size
    values = tl.load(source + columns, is_column).to(tl.float32)
    if head < query_heads + key_heads:
        swapped = tl.load(source + (columns + size // 2) % size, is_column).to(tl.float32)
        angles = row * size + columns
        values = values * tl.load(cos + angles, is_column) + swapped * tl.load(sin + angles, is_column)
    if head < query_heads:
        tl.store(queries + (row * query_heads + head) * size + columns, values, is_column)
    else:
        part = (head >= query_heads + key_heads).to(tl.int64)
        key_head = head - query_heads - part * key_heads
        token = row // rows * batch_stride + row % rows * token_stride
        tl.store(kv_cache + part * part_stride + key_head * head_stride + token + columns, values, is_column)


@triton.jit
def gate_kernel(both, out, hidden: tl.constexpr, is_silu: tl.constexpr, block: tl.constexpr):
    """Gate part of one row. SiLU and GELU's tanh form are both x * sigmoid(z)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    is_column = columns < hidden
    gates = tl.load(both + row * 2 * hidden + columns, is_column).to(tl.float32)
    values = tl.load(both + (row * 2 + 1) * hidden + columns, is_column).to(tl.float32)
    z = gates if is_silu else 1.5957691216057308 * gates * (1 + 0.044715 * gates * gates)
    tl.store(out + row * hidden + columns, gates * tl.sigmoid(z) * values, is_column)
