"""The gentle way back to the start pose, since an arm drops when it is disconnected."""

import math
from collections.abc import Iterator

import numpy as np

from vlachunk.control.limits import Limits

_LEAST_S = 2.0
_SHARE_OF_STEP_LIMIT = 0.5
_EASED_PEAK_SPEED = math.pi / 2  # against an even one


def way_home(origin: np.ndarray, home: np.ndarray, limits: Limits, fps: float) -> Iterator[np.ndarray]:
    """A command [joints] for each tick. Differences are zero, and a joint that is not measured stays."""
    origin = limits.resting(origin)
    way = np.nan_to_num(limits.resting(home) - origin)
    if not way.any():
        return
    least_ticks = np.divide(np.abs(way), limits.max_step, where=way != 0, out=np.zeros_like(way)).max()
    ticks = math.ceil(max(_LEAST_S * fps, least_ticks * _EASED_PEAK_SPEED / _SHARE_OF_STEP_LIMIT))
    for tick in range(1, ticks + 1):
        yield origin + way * (1 - math.cos(math.pi * tick / ticks)) / 2
