"""LeRobot's modules in float32 for a while, without a second copy of their weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from vlachunk.models.devices import float32_convolutions


@contextmanager
def in_float32(root: nn.Module) -> Iterator[None]:
    """Each layer's weights are widened only while it runs."""
    stored = {each: each.data for each in root.parameters() if each.dtype in (torch.bfloat16, torch.float16)}

    def widen(module: nn.Module, *_: object) -> None:
        for each in stored.keys() & module.parameters(recurse=False):
            each.data = stored[each].float()

    def hollow(module: nn.Module, *_: object) -> None:
        # LeRobot casts a layer's input to its weight's precision, so that must read float32 in between too.
        for each in stored.keys() & module.parameters(recurse=False):
            each.data = torch.empty((), device=each.device).expand(each.shape)

    hooks = []
    try:
        for module in root.modules():
            hollow(module)
            hooks += [module.register_forward_pre_hook(widen), module.register_forward_hook(hollow)]
        with float32_convolutions():
            yield
    finally:
        for hook in hooks:
            hook.remove()
        for each, data in stored.items():
            each.data = data
