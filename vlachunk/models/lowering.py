"""Runs the linear and convolution layers of any `nn.Module` on one of our backends.

The module is not changed. Its own code runs, and its calls to `torch.nn.functional` are answered here.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vlachunk.models.kernels.backend import Backend, ConvolutionWeights, LayerWeights

# Below both of these, a layer takes less time than it takes to hand it over.
_MIN_WEIGHTS = 2**16
_MIN_MULTIPLICATIONS = 2**22

type Layer = Callable[[Tensor], Tensor]
type Sizes = int | Sequence[int]


class _Converted(NamedTuple):
    layer: Layer
    storage: int  # the address of its weight's
    digest: bytes  # of its weight and bias, if changes are followed


class LoweredModule:
    """Holds the converted copies of a module's weights. Each is made when its layer first runs."""

    def __init__(self, module: nn.Module, backend: Backend, follows_changes: bool = False) -> None:
        """Take a CPU's `backend`. If it `follows_changes`, each inference reads every weight that it uses."""
        self.module = module
        self.backend = backend
        self.follows_changes = follows_changes
        self.converted: dict[Hashable, _Converted] = {}
        self._storages: set[int] = set()

    def __deepcopy__(self, memo: object) -> "LoweredModule":
        """Return this same object, since copies of a module that share its parameters can share it too."""
        return self

    def running(self) -> TorchFunctionMode:
        """Return a context for one inference, in which this thread runs the layers on the backend."""
        return _Interception(self)

    def parameter_storages(self) -> set[int]:
        """Return the addresses of its parameters' storages, and drop the conversions of any that are gone.

        A weight may be a view of a parameter. One that is computed at each call is left to torch.
        """
        if self.follows_changes or not self._storages:
            ordinary = (weight for weight in self.module.parameters() if type(weight) is nn.Parameter)
            self._storages = {_storage(weight) for weight in ordinary if weight.layout == torch.strided}
            self.converted = {
                key: kept for key, kept in self.converted.items() if kept.storage in self._storages
            }
        return self._storages


class _Interception(TorchFunctionMode):
    def __init__(self, lowered: LoweredModule) -> None:
        super().__init__()
        self._lowered = lowered
        self._backend = lowered.backend
        self._layers: dict[Hashable, Layer] = {}  # those that are known to be up to date

    def __torch_function__(
        self, function: Callable[..., object], types: object, arguments: tuple = (), named: dict | None = None
    ) -> object:
        named = named or {}
        if (replacement := _REPLACEMENTS.get(function)) is not None:
            result = replacement(self, *arguments, **named)
            if result is not None:
                return result
        elif function is functional.multi_head_attention_forward and _redispatch is not None:
            with self:  # which is otherwise off inside a function that it has seen
                return _redispatch(function, types, arguments, named)
        return function(*arguments, **named)

    # Each of these has the signature of torch's function, and returns None to leave the call to torch.

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if weight.ndim != 2 or input.shape[-1:] != weight.shape[1:] or not self._takes(input, weight, bias):
            return None
        rows = input.numel() // weight.shape[1]
        if not _is_large(weight, rows):
            return None

        def convert() -> Layer:
            return self._backend.linear(LayerWeights([weight], None if bias is None else [bias], rows))

        out = self._layer(weight, bias, (), convert)(input.reshape(rows, -1).float())
        return out.view(*input.shape[:-1], -1).to(input.dtype)

    def convolution(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor | None:
        is_usual = groups == 1 and input.ndim == weight.ndim and input.shape[1] == weight.shape[1]
        if not is_usual or isinstance(padding, str) or not self._takes(input, weight, bias):
            return None
        is_1d = weight.ndim == 3
        settings = _pair(stride, is_1d, 1), _pair(padding, is_1d, 0), _pair(dilation, is_1d, 1)
        pixels = input[:, 0].numel() // (settings[0][0] * settings[0][1])
        if not _is_large(weight, pixels):
            return None

        def convert() -> Layer:
            filters = weight[:, :, None] if is_1d else weight
            return self._backend.convolution(ConvolutionWeights(filters, bias, pixels, *settings))

        image = input[:, :, None] if is_1d else input
        out = self._layer(weight, bias, settings, convert)(image.movedim(1, 3).float()).movedim(3, 1)
        # The module's code may rely on the memory layout that torch gives, which is the input's.
        is_channels_last = not is_1d and input.stride(1) == 1 and input.shape[1] > 1
        out = out if is_channels_last else out.contiguous()
        return (out[:, :, 0] if is_1d else out).to(input.dtype)

    def _takes(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        # Weights in 16 bits stay on torch unless the backend rounds too, as a float32 copy would be slower.
        dtypes = (torch.float32, torch.bfloat16) if self._backend.precision == "int16" else (torch.float32,)
        return (
            type(x) is Tensor
            and type(weight) in (nn.Parameter, Tensor)
            and x.is_cpu
            and x.numel() > 0
            and x.layout == weight.layout == torch.strided
            and x.dtype == weight.dtype
            and x.dtype in dtypes
            and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
            and _storage(weight) in self._parameter_storages
            and (bias is None or _storage(bias) in self._parameter_storages)
        )

    @cached_property
    def _parameter_storages(self) -> set[int]:
        return self._lowered.parameter_storages()

    def _layer(
        self, weight: Tensor, bias: Tensor | None, settings: Hashable, convert: Callable[[], Layer]
    ) -> Layer:
        bias_address = None if bias is None else bias.data_ptr()
        key = weight.data_ptr(), weight.shape, weight.stride(), bias_address, settings
        if key not in self._layers:
            lowered = self._lowered
            digest = _digest(weight, bias) if lowered.follows_changes else b""
            if key not in lowered.converted or lowered.converted[key].digest != digest:
                lowered.converted[key] = _Converted(convert(), _storage(weight), digest)
            self._layers[key] = lowered.converted[key].layer
        return self._layers[key]


_REPLACEMENTS: dict[object, Callable[..., Tensor | None]] = {
    functional.linear: _Interception.linear,
    functional.conv1d: _Interception.convolution,
    functional.conv2d: _Interception.convolution,
}
_redispatch = getattr(torch.overrides, "redispatch_function", None)  # which older releases of torch lack


def _is_large(weight: Tensor, rows: int) -> bool:
    return weight.numel() >= _MIN_WEIGHTS or rows * weight.numel() >= _MIN_MULTIPLICATIONS


def _pair(sizes: Sizes, is_1d: bool, neutral: int) -> tuple[int, int]:
    listed = [sizes] if isinstance(sizes, int) else sizes
    return neutral if is_1d else listed[0], listed[-1]


def _storage(values: Tensor) -> int:
    return values.untyped_storage().data_ptr()


def _digest(*tensors: Tensor | None) -> bytes:
    digest = xxhash.xxh3_128()
    for values in tensors:
        if values is not None:
            digest.update(values.detach().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.digest()
