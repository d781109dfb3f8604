"""LeRobot's modules in float32 for a while, without a second copy of their weights."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from vlachunk.models.devices import float32_convolutions


@contextmanager
def in_float32(root: nn.Module) -> Iterator[None]:
    """Each layer's weights are widened only while it runs."""
    stored = {each: each.data for each in root.parameters() if each.dtype in (torch.bfloat16, torch.float16)}
    # Buffers are reused. With a new one for each call, glibc's heap grew by 4 GB over one SmolVLA chunk.
    spare: defaultdict[tuple[torch.Size, torch.device], list[Tensor]] = defaultdict(list)
    lent: dict[nn.Parameter, Tensor] = {}
    # LeRobot casts a layer's input to its weight's precision, so that must read float32 in between too.
    hollows = {each: each.new_empty((), dtype=torch.float32).expand(each.shape) for each in stored}

    def widen(module: nn.Module, *_: object) -> None:
        for each in stored.keys() & module.parameters(recurse=False):
            free = spare[each.shape, each.device]
            buffer = free.pop() if free else torch.empty_like(stored[each], dtype=torch.float32)
            each.data = lent[each] = buffer.copy_(stored[each])

    def hollow(module: nn.Module, *_: object) -> None:
        for each in stored.keys() & module.parameters(recurse=False):
            each.data = hollows[each]
            if each in lent:
                spare[each.shape, each.device].append(lent.pop(each))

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
