"""Named tensors, and the modules that hold them."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vlachunk.errors import CheckpointError

type Weights = dict[str, Tensor]


def blank[Module: nn.Module](build: Callable[..., Module], *arguments: object) -> Module:
    """Build a module to load weights into, without drawing on the caller's random numbers."""
    with torch.random.fork_rng(devices=[]):
        return build(*arguments)


def outline[Module: nn.Module](build: Callable[..., Module], *arguments: object) -> Module:
    """Build a module whose weights take no memory, as they are never filled, to check a config's sizes by.

    The meta device would do that too, but its first use imports torch's compiler, which takes seconds.
    """
    try:
        with _Unfilled():
            return blank(build, *arguments)
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        raise CheckpointError(
            "The settings ask for more weights than this machine's memory can hold."
        ) from error


class _Unfilled(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), settings: Any = None) -> Any:
        if getattr(function, "__name__", "").endswith(("uniform_", "normal_", "zero_", "fill_")):
            return arguments[0] if arguments else settings["tensor"]
        return function(*arguments, **settings or {})


def shapes_of(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in module.state_dict().items()}


def digest(weights: Weights) -> str:
    """Over names and values, not the file's bytes, so that it outlasts changes to safetensors' layout."""
    total = hashlib.sha256()
    for name in sorted(weights):
        total.update(name.encode())
        total.update(weights[name].cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return total.hexdigest()
