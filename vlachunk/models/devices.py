"""Where a model runs, and in what precision."""

import gc
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from vlachunk.errors import InputError, require_choice

DTYPES = {"float32": torch.float32, "float64": torch.float64, "bfloat16": torch.bfloat16}
_FIRST_WITH_BFLOAT16 = 8  # of NVIDIA's compute capabilities


def resolve_device(name: str | torch.device | None) -> torch.device:
    """The named device if it is present and works; for None, the best that does."""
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
    logging.getLogger("vlachunk").warning(f"Using the CPU, as torch cannot run on {device}: {failure}")
    return torch.device("cpu")


def resolve_place(
    device: str | torch.device | None, dtype: str | torch.dtype
) -> tuple[torch.device, torch.dtype]:
    """A device and a precision that go together."""
    place, precision = resolve_device(device), resolve_dtype(dtype)
    if place.type != "mps" or precision != torch.float64:
        return place, precision
    if device is not None:
        raise InputError("The device mps has no float64. Use float32, or the device cpu.")
    return torch.device("cpu"), precision


@cache
def _failure_on(device: torch.device) -> str | None:
    """torch reports a GPU as available even if it has no kernels for it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _FIRST_WITH_BFLOAT16
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def rounds_float32_products() -> bool:
    """Whether torch is allowed TF32 or less in their place, as LeRobot's commands allow it."""
    settings = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return any(each.fp32_precision in ("tf32", "bf16") for each in settings)


@contextmanager
def float32_convolutions() -> Iterator[None]:
    """By default, CUDA rounds a float32 convolution's inputs to TF32, which has ten bits."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


def resolve_dtype(name: str | torch.dtype) -> torch.dtype:
    name = str(name).removeprefix("torch.")
    require_choice("dtype", name, DTYPES)
    return DTYPES[name]


def logits_agree(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """To within the rounding of a model in `dtype`. A token that is ruled out must be so in both."""
    if logits.shape != expected.shape or not torch.equal(logits.isneginf(), expected.isneginf()):
        return False
    allowed, tolerance = ~expected.isneginf(), 0.1 if dtype.itemsize == 2 else 1e-4
    return bool((logits - expected)[allowed].abs().max() <= tolerance * expected[allowed].abs().max())


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Through pinned memory, the host need not wait for a copy to CUDA."""
    if values.is_cpu and device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def free_memory_bytes(device: torch.device) -> int | None:
    """None where the system does not say."""
    if device.type == "cuda":
        held_idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held_idle
    memory_info = Path("/proc/meminfo")
    found = re.search(r"MemAvailable:\s*(\d+)", memory_info.read_text()) if memory_info.exists() else None
    return int(found[1]) * 1024 if found else None


def release_memory(device: torch.device) -> None:
    """Hand back what freed tensors held, so that other processes can use it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
