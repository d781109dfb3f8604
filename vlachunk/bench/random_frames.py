"""Requests for a benchmark that has no scene or dataset to take them from."""

from collections.abc import Mapping

import numpy as np

from vlachunk.errors import InputError
from vlachunk.spec import Shape
from vlachunk.types import Query

_TASK = "Pick up the red cup and put it in the box."
_MOST_BYTES = 4 * 2**30


def random_requests(cameras: Mapping[str, Shape], state: np.ndarray, count: int, seed: int) -> list[Query]:
    """Noise for frames, which costs as much to see as a scene."""
    require_room(count, cameras)
    rng = np.random.default_rng(seed)
    frames = (
        {name: rng.integers(256, size=shape, dtype=np.uint8) for name, shape in cameras.items()}
        for _ in range(count)
    )
    return [({"pixels": pixels, "agent_pos": state}, _TASK) for pixels in frames]


def require_room(count: int, cameras: Mapping[str, Shape]) -> None:
    if count * sum(map(np.prod, cameras.values())) > _MOST_BYTES:
        raise InputError(f"{count} such frames are over the limit of 4 GiB. Lower --observations.")
