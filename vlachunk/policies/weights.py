"""Named tensors, and the modules that hold them."""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

type Weights = dict[str, Tensor]


def blank[Module: nn.Module](build: Callable[..., Module], *arguments: object) -> Module:
    """Build a module to load weights into, without drawing on the caller's random numbers."""
    with torch.random.fork_rng(devices=[]):
        return build(*arguments)


def shapes_of(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in module.state_dict().items()}


def digest(weights: Weights) -> str:
    """Over names and values, not the file's bytes, so that it outlasts changes to safetensors' layout."""
    total = hashlib.sha256()
    for name in sorted(weights):
        total.update(name.encode())
        total.update(weights[name].cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return total.hexdigest()
