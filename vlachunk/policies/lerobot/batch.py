"""LeRobot's batch of tensors as our observations."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlachunk.errors import InputError
from vlachunk.types import IMAGE_PREFIX, STATE, Observation


def split_batch(batch: dict[str, Any]) -> Iterator[tuple[Observation, str]]:
    """Each row's observation and instruction."""
    if STATE not in batch:
        raise InputError(f"The batch lacks {STATE!r}; it has {list(batch)}.")
    states, tasks = batch[STATE].float().cpu().numpy(), batch.get("task") or ""
    cameras = {
        key.removeprefix(IMAGE_PREFIX): _frames(key, images)
        for key, images in batch.items()
        if key.startswith(IMAGE_PREFIX) and images.ndim == 4
    }
    for row, state in enumerate(states):
        observation = {"pixels": {name: frames[row] for name, frames in cameras.items()}, "agent_pos": state}
        yield observation, tasks if isinstance(tasks, str) else tasks[row]


def _frames(key: str, images: Tensor) -> np.ndarray:
    """From [batch, 3, H, W] back to the camera's own bytes, [batch, H, W, 3]."""
    if images.dtype != torch.uint8:
        if not ((images >= 0) & (images <= 1)).all():
            raise InputError(f"{key} must be uint8, or floats from 0 to 1, but reaches {images.max():g}.")
        images = (images.float() * 255).round().to(torch.uint8)
    return images.permute(0, 2, 3, 1).cpu().numpy()
