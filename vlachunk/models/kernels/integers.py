"""The backends that multiply integers on x86 CPUs. `integers.h` says how values are rounded."""

import ctypes
import math
import threading

import torch
from torch import Tensor

from vlachunk.models.kernels.backend import (
    Activated,
    Activation,
    Convolution,
    ConvolutionWeights,
    LayerWeights,
    Norm,
    Rotation,
)
from vlachunk.models.kernels.library import ACTIVATION_CODES, BLOCK
from vlachunk.models.kernels.memory import allocate, temporary
from vlachunk.models.kernels.x86 import X86Backend
from vlachunk.models.linear import Linear

# With fewer outputs than this, rounding a convolution's patches to int8 takes longer than it saves.
_MIN_INT8_FILTERS = 256


class _Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3))


class _Buffers(threading.local):
    """A reusable buffer for each purpose, since a fresh allocation would fault its pages in at every call."""

    def __init__(self) -> None:
        self._storages: dict[str, Tensor] = {}
        self._views: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def take(self, use: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (view := self._views.get((use, shape))) is not None:
            return view
        count = math.prod(shape)
        with torch.inference_mode(False):
            if use not in self._storages or len(self._storages[use]) < count:
                self._storages[use] = allocate(max(count, 1) * dtype.itemsize).view(dtype)
                self._views.clear()
            view = self._views[use, shape] = self._storages[use][:count].view(shape)
        return view


class IntegerBackend(X86Backend):
    """A backend that multiplies integers. An operand is uint8 [blocks, rows, bytes of a `RowBlock`]."""

    def __init__(self, instruction_set: str, precision: str) -> None:
        super().__init__(instruction_set, precision)
        self.row_block_bytes: int = self.library.row_block_bytes()
        self._buffers = _Buffers()

    def linear(self, weights: LayerWeights) -> "IntegerLinear":
        matrix, bias = weights.joined()
        return IntegerLinear(self, matrix if weights.gain is None else matrix * weights.gain, bias)

    def pack(self, matrix: Tensor) -> Tensor:
        assert matrix.is_cpu
        is_bfloat16 = matrix.dtype == torch.bfloat16
        matrix = (matrix if is_bfloat16 else matrix.float()).contiguous()
        packed = allocate(self.library.packed_bytes(*matrix.shape))
        threads = torch.get_num_threads()
        self.library.pack(matrix.data_ptr(), is_bfloat16, *matrix.shape, packed.data_ptr(), threads)
        return packed

    def activated(self, weights: LayerWeights, activation: Activation) -> Activated:
        if activation not in ACTIVATION_CODES:
            return super().activated(weights, activation)
        is_gated = len(weights.matrices) == 2
        hidden = len(weights.matrices[0])
        if is_gated:
            lanes = self.panel_columns // 2
            bias = None if weights.biases is None else _interleaved(lanes, *weights.biases)
            linear = IntegerLinear(self, _interleaved(lanes, *weights.matrices), bias)
        else:
            linear = self.linear(weights)

        def activated(x: Tensor) -> Tensor:
            operand = linear.operand(x)
            out = self._operand_buffer("activated", operand.shape[1], hidden)
            return linear.multiply(operand, out, activation=ACTIVATION_CODES[activation], is_gated=is_gated)

        return activated

    def norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        """Normalise x [rows, width] if there is a norm, and round it to an operand."""
        rows, width = x.shape
        _require_rows(x, rows, width)
        out = self._operand_buffer("normed" if norm else "rounded", rows, width)
        self.library.round_rows(
            x.data_ptr(),
            rows,
            width,
            norm.eps if norm else 1.0,
            bool(norm and norm.is_centred),
            *_by_row(norm.gain if norm else None, rows, width),
            *_by_row(norm.shift if norm else None, rows, width),
            out.data_ptr(),
            torch.get_num_threads(),
        )
        return out

    def add_and_norm(self, x: Tensor, linear: Linear, operand: Tensor, before: Norm, after: Norm) -> Tensor:
        assert isinstance(linear, IntegerLinear)
        linear.multiply(linear.operand(operand), x, adds=True, gate=before.gate)
        return self.norm(x, after)

    def project(self, linear: Linear, operand: Tensor) -> Tensor:
        assert isinstance(linear, IntegerLinear)
        operand = linear.operand(operand)
        out = self._buffers.take("projected", (operand.shape[1], linear.columns), torch.float32)
        return linear.multiply(operand, out)

    def rotate(self, projected: Tensor, rotation: Rotation, kv_cache: Tensor | None) -> Tensor:
        batch, rows, heads, size = projected.shape
        key_heads = 0 if kv_cache is None else kv_cache.shape[2]
        keys, values = (None, None) if kv_cache is None else kv_cache.unbind()
        _require_rows(projected, batch * rows, heads * size)
        _require_rows(rotation.cos, batch * rows, size)
        _require_rows(rotation.sin, batch * rows, size)
        queries = self._buffers.take("queries", (batch, rows, heads - 2 * key_heads, size), torch.float32)
        self.library.rotate(
            projected.data_ptr(),
            rotation.cos.data_ptr(),
            rotation.sin.data_ptr(),
            batch,
            rows,
            queries.shape[2],
            key_heads,
            size,
            queries.data_ptr(),
            _heads(keys, (batch, key_heads, rows, size)),
            _heads(values, (batch, key_heads, rows, size)),
            torch.get_num_threads(),
        )
        return queries

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        batch, heads, rows, size = queries.shape
        tokens = keys.shape[2]
        if size > BLOCK:
            return super().attend(queries, keys, values, bias)
        memory_bytes = batch * heads * self.library.memory_bytes(tokens, size)
        out = self._buffers.take("attended", (batch, rows, heads, size), torch.float32)
        bias_shape = batch, 1, rows, tokens
        self.library.attend(
            _heads(queries, (batch, heads, rows, size)),
            _heads(keys, (batch, heads, tokens, size)),
            _heads(values, (batch, heads, tokens, size)),
            _heads(None if bias is None else bias.expand(bias_shape), bias_shape),
            batch,
            heads,
            rows,
            tokens,
            size,
            self._buffers.take("kv_cache", (memory_bytes,), torch.uint8).data_ptr(),
            out.data_ptr(),
            torch.get_num_threads(),
        )
        return out

    def _operand_buffer(self, use: str, rows: int, width: int) -> Tensor:
        return self._buffers.take(use, (math.ceil(width / BLOCK), rows, self.row_block_bytes), torch.uint8)


class Int16Backend(IntegerBackend):
    def __init__(self, instruction_set: str) -> None:
        super().__init__(instruction_set, "int16")


class Int8Backend(IntegerBackend):
    """The lossy backend. It is faster only with VNNI. Attention and narrow convolutions stay in int16."""

    def __init__(self, instruction_set: str) -> None:
        super().__init__(instruction_set, "int8")
        self.name = f"int8 (lossy, {instruction_set})"
        self._int16 = Int16Backend(instruction_set)
        self._min_winograd_rows = math.inf  # it would more than double a layer's error

    @property
    def precise(self) -> Int16Backend:
        return self._int16

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        return self._int16.attend(queries, keys, values, bias)

    def convolution(self, weights: ConvolutionWeights, has_relu: bool = False) -> Convolution:
        if len(weights.filters) < _MIN_INT8_FILTERS:
            return self._int16.convolution(weights, has_relu)
        return super().convolution(weights, has_relu)


class IntegerLinear(Linear):
    def __init__(self, backend: IntegerBackend, weight: Tensor, bias: Tensor | None) -> None:
        self._backend = backend
        self.columns, self.depth = weight.shape
        self._packed = backend.pack(weight)
        self._bias = backend.padded_bias(bias, self.columns)

    def __call__(self, x: Tensor) -> Tensor:
        operand = self.operand(x)
        return self.multiply(operand, temporary(operand.shape[1], self.columns))

    def operand(self, x: Tensor) -> Tensor:
        """Return `x` if it is an operand, and otherwise round it from float32 [rows, depth]."""
        if x.dtype == torch.uint8:
            assert x.shape[::2] == (math.ceil(self.depth / BLOCK), self._backend.row_block_bytes)
            return x
        assert x.shape[1] == self.depth
        return self._backend.norm(x.contiguous(), None)

    def multiply(
        self,
        operand: Tensor,
        out: Tensor,
        *,
        activation: int = 0,
        is_gated: bool = False,
        adds: bool = False,
        gate: Tensor | None = None,
    ) -> Tensor:
        """Run `matmul` of linear.c, and return `out`."""
        rows = operand.shape[1]
        if not activation:
            _require_rows(out, rows, self.columns)
        self._backend.library.matmul(
            operand.data_ptr(),
            rows,
            self._packed.data_ptr(),
            self._bias.data_ptr(),
            self.columns,
            self.depth,
            activation,
            is_gated,
            adds,
            *_by_row(gate, rows, self.columns),
            out.data_ptr(),
            torch.get_num_threads(),
        )
        return out


def _interleaved(lanes: int, gates: Tensor, values: Tensor) -> Tensor:
    """Interleave the rows of two matrices, `lanes` at a time, with zeros to fill the last group."""
    both = gates, values
    if missing := -len(gates) % lanes:
        zeros = gates.new_zeros(missing, *gates.shape[1:])
        both = torch.cat([gates, zeros]), torch.cat([values, zeros])
    return torch.stack([part.unflatten(0, (-1, lanes)) for part in both], dim=1).flatten(0, 2)


# C trusts its pointers, so these three check each tensor that is handed to it.


def _require_rows(x: Tensor, rows: int, width: int) -> None:
    assert x.dtype == torch.float32 and x.is_cpu and x.is_contiguous() and x.numel() == rows * width


def _by_row(x: Tensor | None, rows: int, width: int) -> tuple[int | None, int]:
    """Return the address and the row stride of a tensor [width] or [rows, width]."""
    if x is None:
        return None, 0
    assert (
        x.dtype == torch.float32 and x.is_cpu and x.shape in ((width,), (rows, width)) and x.stride(-1) == 1
    )
    return x.data_ptr(), x.stride(0) if x.ndim == 2 else 0


def _heads(x: Tensor | None, shape: tuple[int, int, int, int]) -> object:
    if x is None:
        return ctypes.byref(_Heads())
    assert x.dtype == torch.float32 and x.is_cpu and x.shape == shape and (x.stride(3) == 1 or shape[3] == 1)
    return ctypes.byref(_Heads(x.data_ptr(), x.stride()[:3]))
