"""Where a model runs, and in what precision."""

import re
from pathlib import Path

import torch

from vlachunk.errors import InputError, require_choice

DTYPES = {"float32": torch.float32, "float64": torch.float64, "bfloat16": torch.bfloat16}


def resolve_device(name: str | torch.device | None) -> torch.device:
    """The named device if it is present; for None, the best that is."""
    present = []
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        present.append("mps")
    present.append("cpu")
    if name is not None and str(name) not in present:
        raise InputError(f"The device {str(name)!r} is not present. Valid choices: {', '.join(present)}.")
    return torch.device(present[0] if name is None else name)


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
    """From the host. Through pinned memory, the host need not wait for a copy to CUDA."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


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
