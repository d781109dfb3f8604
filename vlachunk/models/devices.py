"""Where a model runs, and in what precision. On CUDA, launches are recorded once and replayed as a graph."""

import ctypes
import gc
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from vlachunk.errors import InputError, logger, require_choice

DTYPES = {"float32": torch.float32, "float64": torch.float64, "bfloat16": torch.bfloat16}
_FIRST_WITH_BFLOAT16 = 8  # of NVIDIA's compute capabilities
_FIRST_WITH_SAFE_CAPTURE = "2.15"  # of torch's releases
_WARM_UP_CALLS = 2
_MAX_GRAPHS = 32  # of one function; past that, all of them are dropped


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Return the named device if it is present and works. For None, return the best one that does."""
    present = []
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        present.append("mps")
    present.append("cpu")
    if name is not None and str(name) not in present:
        raise InputError(f"The device {str(name)!r} is not present. Valid choices: {', '.join(present)}.")
    device = torch.device(present[0] if name is None else name)
    if not (failure := _failure_on(device)):
        return device
    if name is not None:
        raise InputError(f"This build of torch cannot run on {device}: {failure}")
    logger.warning(f"Using the CPU, as torch cannot run on {device}: {failure}")
    return torch.device("cpu")


def resolve_device_and_dtype(
    device: str | torch.device | None, dtype: str | torch.dtype
) -> tuple[torch.device, torch.dtype]:
    """Return a device and a precision that go together."""
    place = resolve_device(device)
    precision = resolve_dtype(dtype)
    if place.type != "mps" or precision != torch.float64:
        return place, precision
    if device is not None:
        raise InputError("The device mps has no float64. Use float32, or the device cpu.")
    return torch.device("cpu"), precision


@cache
def _failure_on(device: torch.device) -> str | None:
    """Return why torch cannot run on a device, or None. It calls a GPU available even without kernels."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _FIRST_WITH_BFLOAT16
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def allows_tf32_matmuls() -> bool:
    """Return whether torch may run float32 matmuls in TF32 or less, as LeRobot's commands allow."""
    settings = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return any(setting.fp32_precision in ("tf32", "bf16") for setting in settings)


def float32_convolutions() -> AbstractContextManager[None]:
    """Return a context in which CUDA does not round float32 convolutions to TF32."""
    return _fp32_precision(torch.backends.cudnn.conv, "ieee")  # type: ignore[attr-defined]


@contextmanager
def cuda_precision(device: torch.device, allows_tf32: bool) -> Iterator[None]:
    """Run CUDA's float32 matmuls and convolutions in TF32, as LeRobot's commands do, or else in float32.

    torch has only settings for the whole process, so they are put back as the block ends.
    """
    precision = "tf32" if allows_tf32 else "ieee"
    operations = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for operation in operations if device.type == "cuda" else ():
            stack.enter_context(_fp32_precision(operation, precision))
        yield


@contextmanager
def _fp32_precision(operation: Any, precision: str) -> Iterator[None]:
    before = operation.fp32_precision
    operation.fp32_precision = precision
    try:
        yield
    finally:
        operation.fp32_precision = before


def resolve_dtype(name: str | torch.dtype) -> torch.dtype:
    name = str(name).removeprefix("torch.")
    require_choice("dtype", name, DTYPES)
    return DTYPES[name]


def logits_agree(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """Return whether logits agree within the rounding of `dtype`, and rule out the same tokens."""
    if logits.shape != expected.shape or not torch.equal(logits.isneginf(), expected.isneginf()):
        return False
    allowed = ~expected.isneginf()
    tolerance = 0.1 if dtype.itemsize == 2 else 1e-4
    return bool((logits - expected)[allowed].abs().max() <= tolerance * expected[allowed].abs().max())


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to a device. For CUDA it goes through pinned memory, so that the host need not wait."""
    if values.is_cpu and device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def free_memory_bytes(device: torch.device) -> int | None:
    """Return the device's free memory, or None if the system does not report it."""
    if device.type == "cuda":
        held_idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held_idle
    memory_info = Path("/proc/meminfo")
    found = re.search(r"MemAvailable:\s*(\d+)", memory_info.read_text()) if memory_info.exists() else None
    return int(found[1]) * 1024 if found else None


def release_memory(device: torch.device) -> None:
    """Free unreachable tensors, and hand their memory back."""
    gc.collect()
    return_freed_memory(device)


def return_freed_memory(device: torch.device) -> None:
    """Hand back to the system what freed tensors held, which the allocator would keep for itself."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Pool:
    """Memory that graphs share. They only do so if they are captured on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)


def capture[Result](work: Callable[[], Result], device: torch.device, pool: Pool) -> Callable[[], Result]:
    """Capture `work` as a CUDA graph. A replay's result lasts until the next replay in the same `pool`."""
    if torch.__version__ < _FIRST_WITH_SAFE_CAPTURE:
        raise RuntimeError(
            f"torch has faults in capturing them before {_FIRST_WITH_SAFE_CAPTURE}. Upgrade it"
        )
    with torch.cuda.device(device):
        current = torch.cuda.current_stream()
        graph = torch.cuda.CUDAGraph()
        pool.stream.wait_stream(current)
        try:
            # Also around the capture, which leaves its own stream current if it fails.
            with torch.cuda.stream(pool.stream):
                for _ in range(_WARM_UP_CALLS):  # kernels are compiled here, as a capture cannot do it
                    work()
                with torch.cuda.graph(graph, pool.handle, pool.stream, capture_error_mode="thread_local"):
                    result = work()
        finally:
            current.wait_stream(pool.stream)

    def replay() -> Result:
        graph.replay()
        return result

    return replay


def warn_of_ordinary_passes(error: Exception) -> None:
    cause = str(error).strip().partition("\n")[0]
    logger.warning(f"A CUDA graph was not captured, so ordinary passes run: {cause}")


class Graphs:
    """Functions on one device, which all return to ordinary passes if one cannot be captured."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.failed = False

    def of[**Given, Result](self, function: Callable[Given, Result]) -> Callable[Given, Result]:
        """Wrap a function with one graph for each set of shapes. Its result lasts until its next call."""
        graphs: dict[Any, tuple[list[Tensor], Callable[[], Result]]] = {}
        pool = Pool(self.device)

        def replayed(*arguments: Given.args, **named: Given.kwargs) -> Result:
            nonlocal pool
            if self.failed:
                return function(*arguments, **named)
            leaves, layout = tree_flatten((arguments, named))
            key = layout, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
            if (found := graphs.get(key)) is None:
                if len(graphs) >= _MAX_GRAPHS:
                    # Destroying one graph can free memory that the others in its pool still use.
                    graphs.clear()
                    pool = Pool(self.device)
                fixed = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
                in_order, by_name = tree_unflatten(fixed, layout)
                try:
                    replay = capture(lambda: function(*in_order, **by_name), self.device, pool)
                    found = _tensors(fixed), replay
                except RuntimeError as error:
                    self.failed = True
                    warn_of_ordinary_passes(error)
                    return function(*arguments, **named)
            inputs, replay = graphs[key] = found
            torch._foreach_copy_(inputs, _tensors(leaves))
            return replay()

        return replayed


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
