"""The float32 backend for x86 CPUs: torch's matmul, with our own convolutions, group norm and pooling."""

import ctypes
import math
import os
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.models.kernels.backend import Activation, Backend, Convolution, ConvolutionWeights, GroupNorm
from vlachunk.models.kernels.library import ACTIVATION_CODES, BLOCK, load_library
from vlachunk.models.kernels.memory import allocate, temporary

# Winograd's filters are larger, so with few pixels it takes longer to read them than it saves.
_MIN_WINOGRAD_PIXELS = 200
_MIN_WINOGRAD_ROWS = 8  # of a sequence, for each core with AVX2, as all cores share the memory's bandwidth
_WINOGRAD_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)  # as in convolution.h
_FILTERS_AT_ONCE = 8  # whose float64 copies stay in the cache


class X86Backend(Backend):
    def __init__(self, instruction_set: str, precision: str = "float32") -> None:
        super().__init__(torch.float32)
        self.precision = precision
        self.name = f"{precision} ({instruction_set})"
        # By the machine's cores, as the number of threads must not change a result.
        cores = len(os.sched_getaffinity(0))
        self._min_winograd_rows: float = _MIN_WINOGRAD_ROWS * cores * (1 if instruction_set == "AVX2" else 2)
        self.library = load_library(instruction_set, precision == "int8")
        self.panel_columns: int = self.library.panel_columns()

    def pack(self, matrix: Tensor) -> Tensor:
        """Lay out a matrix [out, in] as this backend's kernels read it."""
        padded = pad(matrix, (0, 0, 0, -len(matrix) % self.panel_columns))
        panels = padded.unflatten(0, (-1, self.panel_columns))
        return allocate(4 * panels.numel()).view(torch.float32).view(panels.mT.shape).copy_(panels.mT)

    def padded_bias(self, bias: Tensor | None, columns: int) -> Tensor:
        """Return a float32 copy that fills the last panel."""
        padded = torch.zeros(columns + self.panel_columns, dtype=torch.float32, device="cpu")
        if bias is not None:
            padded[:columns] = bias
        return padded

    def convolution(self, weights: ConvolutionWeights, has_relu: bool = False) -> Convolution:
        outputs, inputs, *kernel = weights.filters.shape
        is_centred = kernel == [2 * side + 1 for side in weights.padding]
        keeps_size = is_centred and weights.stride == weights.dilation == (1, 1)
        fills_panels = outputs % self.panel_columns == inputs % self.panel_columns == 0
        if keeps_size and kernel == [3, 3] and fills_panels and weights.pixels >= _MIN_WINOGRAD_PIXELS:
            return Winograd2d(self, weights, has_relu)
        if (
            keeps_size
            and kernel == [1, 5]
            and inputs % BLOCK == 0
            and weights.pixels >= self._min_winograd_rows
        ):
            return Winograd1d(self, weights, has_relu)
        return DirectConvolution(self, weights, has_relu)

    def group_norm(
        self,
        x: Tensor,
        norm: GroupNorm,
        activation: Activation | None,
        residual: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        batch, height, width, channels = shape = x.shape
        if not self._fills_vectors(x) or activation not in ACTIVATION_CODES:
            return super().group_norm(x, norm, activation, residual, scale, shift)
        assert channels % norm.groups == 0
        x = x.contiguous()
        is_per_pixel = shift is not None and shift.shape[1:3] != (1, 1)
        if is_per_pixel:
            shift_arguments = _address(shift, shape), height * width * channels, channels
        else:
            shift_arguments = *_per_image(shift, batch, channels), 0
        scratch = temporary(batch, 2, channels)
        out = temporary(*shape)
        self.library.group_norm(
            _address(x, shape),
            batch,
            height * width,
            channels,
            norm.groups,
            norm.eps,
            _address(norm.gain, (channels,)),
            _address(norm.bias, (channels,)),
            _address(residual, shape),
            ACTIVATION_CODES[activation],
            *_per_image(scale, batch, channels),
            *shift_arguments,
            scratch.data_ptr(),
            out.data_ptr(),
            torch.get_num_threads(),
        )
        return out

    def max_pool(self, x: Tensor) -> Tensor:
        if not self._fills_vectors(x):
            return super().max_pool(x)
        batch, height, width, channels = x.shape
        x = x.contiguous()
        out = temporary(batch, (height + 1) // 2, (width + 1) // 2, channels)
        self.library.max_pool(_address(x, x.shape), *x.shape, out.data_ptr(), torch.get_num_threads())
        return out

    def _fills_vectors(self, image: Tensor) -> bool:
        return image.numel() > 0 and image.shape[3] % (self.panel_columns // 2) == 0


class DirectConvolution:
    """Runs `convolve` of convolution.c, in its backend's precision."""

    kernel = "convolve"

    def __init__(self, backend: X86Backend, weights: ConvolutionWeights, has_relu: bool) -> None:
        self._backend = backend
        self._kernel = getattr(backend.library, self.kernel)
        self._has_relu = has_relu
        self._outputs, self._inputs, *kernel = weights.filters.shape
        self._settings = *kernel, *weights.stride, *weights.padding, *weights.dilation
        self._packed = self._pack(weights)
        self._bias = backend.padded_bias(weights.bias, self._outputs)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        geometry = _geometry(x.shape, self._outputs, self._settings)
        x = x.contiguous()
        residual = None if residual is None else residual.contiguous()
        out = temporary(len(x), *geometry[4:7])
        self._run(_address(x, (*x.shape[:3], self._inputs)), geometry, _address(residual, out.shape), out)
        return out

    def _pack(self, weights: ConvolutionWeights) -> Tensor:
        return self._backend.pack(weights.matrix())

    def _run(self, x: int | None, geometry: ctypes.Array, residual: int | None, out: Tensor) -> None:
        self._kernel(
            x,
            geometry,
            self._packed.data_ptr(),
            self._backend.precision != "float32",
            self._bias.data_ptr(),
            residual,
            ACTIVATION_CODES["relu" if self._has_relu else None],
            out.data_ptr(),
            torch.get_num_threads(),
        )


class Winograd1d(DirectConvolution):
    """Runs winograd_1d.c, in its backend's precision."""

    kernel = "winograd_1d"

    def _pack(self, weights: ConvolutionWeights) -> Tensor:
        blocks = weights.filters[:, :, 0].unflatten(1, (-1, BLOCK))
        points = blocks.new_empty(*blocks.shape[:2], 6, BLOCK, dtype=torch.float32)
        for filters, out in zip(blocks.split(_FILTERS_AT_ONCE), points.split(_FILTERS_AT_ONCE), strict=True):
            out.copy_((filters.double() @ _winograd_transform(5).T).mT)
        return self._backend.pack(points.flatten(1))


class Winograd2d(DirectConvolution):
    """Runs winograd_2d.c, which is in float32 for every backend."""

    kernel = "winograd_2d"

    def _pack(self, weights: ConvolutionWeights) -> Tensor:
        panels = weights.filters.float().unflatten(0, (-1, self._backend.panel_columns))
        taps = panels.permute(0, 3, 4, 2, 1).flatten(3).flatten(1, 2)  # [panels, 9, in * columns]
        packed = allocate(4 * 4 * taps.numel()).view(torch.float32).view(len(taps), 36, -1)
        transform = torch.kron(_winograd_transform(3), _winograd_transform(3))
        for panel, out in zip(taps, packed, strict=True):
            out.copy_(transform @ panel.double())
        return packed

    def _run(self, x: int | None, geometry: ctypes.Array, residual: int | None, out: Tensor) -> None:
        library = self._backend.library
        threads = torch.get_num_threads()
        scratch = temporary(library.winograd_scratch_floats(geometry, threads))
        weights = self._packed.data_ptr(), self._bias.data_ptr()
        self._kernel(
            x, geometry, *weights, residual, self._has_relu, scratch.data_ptr(), out.data_ptr(), threads
        )


@cache
def _winograd_transform(taps: int) -> Tensor:
    """Return [6, taps], which takes a filter to the six points. No setting of torch rounds float64."""
    rows = []
    for point in _WINOGRAD_POINTS:
        divisor = math.prod(point - other for other in _WINOGRAD_POINTS if other != point)
        rows.append([point**power / divisor for power in range(taps)])
    at_infinity = [0] * (taps - 1) + [1]
    return torch.tensor([*rows, at_infinity], dtype=torch.float64, device="cpu")


@cache
def _geometry(shape: torch.Size, outputs: int, settings: tuple[int, ...]) -> ctypes.Array:
    """Return the `Geometry` of convolution.h. `settings` are its last eight values."""
    sides = []
    for axis in range(2):
        kernel, stride, padding, dilation = settings[axis::2]
        sides.append((shape[1 + axis] + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1)
    if min(sides) < 1:
        raise RuntimeError(
            f"An image of {shape[1]}x{shape[2]} pixels is smaller than the convolution's kernel."
        )
    values = *shape, *sides, outputs, *settings
    return (ctypes.c_int64 * len(values))(*values)


# C trusts its pointers, so these two check each tensor that is handed to it.


def _address(x: Tensor | None, shape: tuple[int, ...]) -> int | None:
    if x is None:
        return None
    assert x.dtype == torch.float32 and x.is_cpu and x.is_contiguous() and x.shape == shape
    return x.data_ptr()


def _per_image(x: Tensor | None, batch: int, channels: int) -> tuple[int | None, int]:
    """Return the address of [batch, 1, 1, channels], and the stride from one image to the next."""
    if x is None:
        return None, 0
    assert x.dtype == torch.float32 and x.is_cpu and x.shape == (batch, 1, 1, channels) and x.stride(3) == 1
    return x.data_ptr(), x.stride(0)
