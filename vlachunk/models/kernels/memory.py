"""Memory for the C kernels' weights and results, in huge pages where the system has them."""

import math
import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2**21
_MIN_REUSED_BYTES = 2**19  # malloc reuses smaller blocks by itself
_MAX_REUSED_BYTES = 2**26  # so that one large batch does not hold its memory for good

_unused: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # by size


def allocate(count: int) -> Tensor:
    """Return uint8 [count]. Weights are read faster from huge pages."""
    if count < _HUGE_PAGE_BYTES:
        return torch.empty(count, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(_map_pages(count), dtype=torch.uint8)


def temporary(*shape: int) -> Tensor:
    """Return an empty float32 tensor, whose memory is used again once it is freed.

    malloc gives large blocks back to the system, and their pages would then fault in at every call.
    """
    count = math.prod(shape)
    if not _MIN_REUSED_BYTES <= 4 * count <= _MAX_REUSED_BYTES:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    size = max(_HUGE_PAGE_BYTES, 1 << (4 * count - 1).bit_length())
    try:
        pages = _unused[size].pop()
    except IndexError:
        pages = _map_pages(size)
    view = memoryview(pages)  # which lives as long as the tensor's storage
    weakref.finalize(view, _unused[size].append, pages)
    return torch.frombuffer(view, dtype=torch.float32, count=count).view(shape)


def _map_pages(count: int) -> mmap.mmap:
    pages = mmap.mmap(-1, count, mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
