"""Kernels for x86 CPUs that multiply 16-bit integers. `int16.h` says how values are rounded.

Their C source is compiled on the user's machine, once.
"""

import ctypes
import hashlib
import math
import mmap
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from vlachunk.errors import VlachunkError
from vlachunk.files import remembered
from vlachunk.models.kernels.operators import Activated, Activation, Kernels, LayerWeights, Norm, Rotation
from vlachunk.models.linear import Linear

_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
INSTRUCTION_SETS = {
    "AVX2": _AVX2,
    "AVX2 VNNI": (*_AVX2, "avx_vnni"),
    "AVX-512": _AVX512,
    "AVX-512 VNNI": (*_AVX512, "avx512_vnni"),
}
"""The CPU flags that each needs, as Linux spells them."""

# The kernels share torch's threads, as torch has already loaded OpenMP's library.
_OPTIONS = ("-O3", "-shared", "-fPIC", "-fopenmp", "-fno-math-errno", "-ffp-contract=fast", "-Wl,-Bsymbolic")
_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_COMPILER_LIMIT_S = 120

_POINTER = ctypes.c_void_p
_SIZE = ctypes.c_int64
_ARGUMENTS = {
    "panel_columns": (),
    "packed_bytes": (_SIZE, _SIZE),
    "memory_bytes": (_SIZE, _SIZE),
    "pack": (_POINTER, *[_SIZE] * 3, _POINTER, _SIZE),
    "round_rows": (_POINTER, _SIZE, _SIZE, ctypes.c_double, _SIZE, *[_POINTER, _SIZE] * 3),
    "product": (_POINTER, _SIZE, _POINTER, _POINTER, *[_SIZE] * 5, *[_POINTER, _SIZE] * 2),
    "rotate": (*[_POINTER] * 3, *[_SIZE] * 5, *[_POINTER] * 3, _SIZE),
    "attend": (*[_POINTER] * 4, *[_SIZE] * 5, _POINTER, _POINTER, _SIZE),
}
# As in the C source. An operand is int16 [blocks, rows, _ROW_BLOCK]: a block's values, and then its scale.
_BLOCK = 256
_ROW_BLOCK = 288
_ACTIVATIONS = {"silu": 1, "gelu_pytorch_tanh": 2}
_HUGE_PAGE_BYTES = 2**21


class NoKernelsError(VlachunkError):
    """Why this machine cannot run the int16 kernels."""


@cache
def cpu_description() -> dict[str, str]:
    """Its `model name` and `flags`, where the system gives them."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    return dict(re.findall(r"^(model name|flags)\s*: (.*)", text, re.MULTILINE))


def instruction_sets() -> list[str]:
    """Those that this CPU has."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise NoKernelsError(
            f"they are for Linux on x86-64, and this is {sys.platform} on {platform.machine()}"
        )
    flags = set(cpu_description().get("flags", "").split())
    found = [name for name, needed in INSTRUCTION_SETS.items() if flags.issuperset(needed)]
    if not found:
        raise NoKernelsError("this CPU has no AVX2")
    return found


@cache
def source_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()


@cache
def load_library(instruction_set: str) -> ctypes.CDLL:
    key = source_digest(), _OPTIONS, INSTRUCTION_SETS[instruction_set], platform.libc_ver()
    code = remembered("kernels", key, lambda: compile_library(instruction_set))
    try:
        # A private copy, so that what runs is what was verified.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernels.so")
            path.write_bytes(code)
            library = ctypes.CDLL(str(path))
    except OSError as error:
        raise NoKernelsError(f"their library did not load from TMPDIR ({error})") from error
    for name, arguments in _ARGUMENTS.items():
        function = getattr(library, name)
        function.argtypes = arguments
        function.restype = _SIZE
    return library


def compile_library(instruction_set: str) -> bytes:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    targets = [f"-m{flag.replace('_', '')}" for flag in INSTRUCTION_SETS[instruction_set]]
    sources = [str(path) for path in _SOURCES if path.suffix == ".c"]
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernels.so")
            command = [*compiler, *_OPTIONS, *targets, *sources, "-o", str(library), "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=_COMPILER_LIMIT_S)
            return library.read_bytes()
    except FileNotFoundError as error:
        raise NoKernelsError(
            f"they need a C compiler, and `{compiler[0]}` was not found. Install gcc"
        ) from error
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line), f"exit status {error.returncode}")
        raise NoKernelsError(f"`{compiler[0]}` could not compile them ({cause.strip()})") from error
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoKernelsError(f"`{compiler[0]}` could not compile them ({error})") from error


class _Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3))


class _Buffers(threading.local):
    """One for each use, as a fresh allocation would fault its pages in at every call."""

    def __init__(self) -> None:
        self._storages: dict[str, Tensor] = {}
        self._views: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def take(self, use: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (view := self._views.get((use, shape))) is not None:
            return view
        count = math.prod(shape)
        with torch.inference_mode(False):
            if use not in self._storages or len(self._storages[use]) < count:
                self._storages[use] = _allocate(max(count, 1) * dtype.itemsize).view(dtype)
                self._views.clear()
            view = self._views[use, shape] = self._storages[use][:count].view(shape)
        return view


class Int16Kernels(Kernels):
    def __init__(self, instruction_set: str) -> None:
        super().__init__(torch.float32)
        self.precision = "int16"
        self.name = f"int16 ({instruction_set})"
        self.library = load_library(instruction_set)
        self._buffers = _Buffers()

    def linear(self, weights: LayerWeights) -> "Int16Linear":
        return Int16Linear(self, *weights.joined())

    def activated(self, weights: LayerWeights, activation: Activation) -> Activated:
        is_gated = len(weights.matrices) == 2
        hidden = len(weights.matrices[0])
        if is_gated:
            lanes = self.library.panel_columns() // 2
            bias = None if weights.biases is None else _interleaved(lanes, *weights.biases)
            linear = Int16Linear(self, _interleaved(lanes, *weights.matrices), bias)
        else:
            linear = self.linear(weights)

        def activated(x: Tensor) -> Tensor:
            operand = linear.operand(x)
            out = self._operand_buffer("activated", operand.shape[1], hidden)
            return linear.multiply(operand, out, activation=_ACTIVATIONS[activation], is_gated=is_gated)

        return activated

    def norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        """With no norm, it only rounds."""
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
        assert isinstance(linear, Int16Linear)
        linear.multiply(linear.operand(operand), x, adds=True, gate=before.gate)
        return self.norm(x, after)

    def project(self, linear: Linear, operand: Tensor) -> Tensor:
        assert isinstance(linear, Int16Linear)
        operand = linear.operand(operand)
        out = self._buffers.take("projected", (operand.shape[1], linear.columns), torch.float32)
        return linear.multiply(operand, out)

    def rotate(self, projected: Tensor, rotation: Rotation, memory: Tensor | None) -> Tensor:
        batch, rows, heads, size = projected.shape
        key_heads = 0 if memory is None else memory.shape[2]
        keys, values = (None, None) if memory is None else memory.unbind()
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
        if size > _BLOCK:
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
            self._buffers.take("memory", (memory_bytes,), torch.uint8).data_ptr(),
            out.data_ptr(),
            torch.get_num_threads(),
        )
        return out

    def _operand_buffer(self, use: str, rows: int, width: int) -> Tensor:
        return self._buffers.take(use, (math.ceil(width / _BLOCK), rows, _ROW_BLOCK), torch.int16)


class Int16Linear(Linear):
    def __init__(self, kernels: Int16Kernels, weight: Tensor, bias: Tensor | None) -> None:
        assert weight.is_cpu
        library = kernels.library
        self._kernels = kernels
        self.columns, self.depth = weight.shape
        is_bfloat16 = weight.dtype == torch.bfloat16
        weight = (weight if is_bfloat16 else weight.float()).contiguous()
        self._packed = _allocate(library.packed_bytes(self.columns, self.depth))
        threads = torch.get_num_threads()
        packed = self._packed.data_ptr()
        library.pack(weight.data_ptr(), is_bfloat16, self.columns, self.depth, packed, threads)
        self._bias = weight.new_zeros(self.columns + library.panel_columns(), dtype=torch.float32)
        if bias is not None:
            self._bias[: self.columns] = bias

    def __call__(self, x: Tensor) -> Tensor:
        operand = self.operand(x)
        return self.multiply(operand, self._bias.new_empty(operand.shape[1], self.columns))

    def operand(self, x: Tensor) -> Tensor:
        """`x` itself if it is one, and otherwise rounded from float32 [rows, depth]."""
        if x.dtype == torch.int16:
            assert len(x) == math.ceil(self.depth / _BLOCK)
            return x
        assert x.shape[1] == self.depth
        return self._kernels.norm(x.contiguous(), None)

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
        """`product` in `linear.c`."""
        rows = operand.shape[1]
        if not activation:
            _require_rows(out, rows, self.columns)
        self._kernels.library.product(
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


def _allocate(count: int) -> Tensor:
    """So many bytes, in huge pages where the system has them, as weights are read faster from those."""
    if count < _HUGE_PAGE_BYTES:
        return torch.empty(count, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, count, mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def _interleaved(lanes: int, gates: Tensor, values: Tensor) -> Tensor:
    """The rows of both, `lanes` at a time and in turns, with zeros to fill the last turn."""
    both = gates, values
    if missing := -len(gates) % lanes:
        zeros = gates.new_zeros(missing, *gates.shape[1:])
        both = torch.cat([gates, zeros]), torch.cat([values, zeros])
    return torch.stack([each.unflatten(0, (-1, lanes)) for each in both], dim=1).flatten(0, 2)


# C trusts its pointers, so these three check each tensor that is handed to it.


def _require_rows(x: Tensor, rows: int, width: int) -> None:
    assert x.dtype == torch.float32 and x.is_cpu and x.is_contiguous() and x.numel() == rows * width


def _by_row(x: Tensor | None, rows: int, width: int) -> tuple[int | None, int]:
    """The address and the rows' stride, of [width] or [rows, width]."""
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
