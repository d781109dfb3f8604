"""What a pass costs, by the number of its tokens or steps."""

import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

# Kernels work on a few tokens at a time, so the cost rises in steps, which small counts must find.
_COUNTS = (1, 2, 3, 4, 6, 7, 8, 12, 16, 24, 32, 48, 72, 128, 256)
MAX_MEASURED_TOKENS = _COUNTS[-1]
_COMPUTE_BOUND_RATIO = 3.0  # against one token; from here on the curve is taken to be a line
_MIN_SWEEPS = 2
_MAX_SWEEPS = 7
_MEASURING_S = 2.0


@dataclass(frozen=True)
class CostCurve:
    """The cost of a pass, interpolated and extrapolated linearly from measured points."""

    tokens: tuple[int, ...]  # rising from 1
    seconds: tuple[float, ...]
    pads: bool = False  # whether every row of a pass costs as much as the longest

    def __call__(self, count: int) -> float:
        index = bisect_left(self.tokens, count)
        if index == len(self.tokens):
            return self.seconds[-1] + (count - self.tokens[-1]) * self.token_s
        if self.tokens[index] == count:
            return self.seconds[index]
        return self.seconds[index] - (self.tokens[index] - count) * self._slope(index - 1, index)

    @property
    def token_s(self) -> float:
        """What one more token adds to a long pass. It is taken over a wide stretch, to span the steps."""
        return self._slope(max(0, bisect_left(self.tokens, self.tokens[-1] // 2) - 1), -1)

    def _slope(self, first: int, last: int) -> float:
        span = self.tokens[last] - self.tokens[first]
        return (self.seconds[last] - self.seconds[first]) / span if span else self.seconds[0]


def measure_curve(
    time_s: Callable[[int], float],
    max_count: int,
    min_count: int,
    now_s: Callable[[], float] = time.perf_counter,
) -> CostCurve:
    """Time passes over rising counts of tokens or steps, up to `min_count` and then until compute-bound."""
    stop_s = now_s() + _MEASURING_S
    time_s(1)  # warms up
    min_s: dict[int, float] = {}
    for sweep in range(_MAX_SWEEPS):
        if sweep >= _MIN_SWEEPS and now_s() > stop_s:
            break
        for count in [count for count in _COUNTS if count <= max_count]:
            seconds = time_s(count)
            min_s[count] = min(seconds, min_s.get(count, seconds))
            if count >= min_count and min_s[count] > _COMPUTE_BOUND_RATIO * min_s[1]:
                break
    # Noise only adds time, and a pass costs no more than a longer one does.
    falling = list(accumulate(reversed(min_s.values()), min))
    return CostCurve(tuple(min_s), tuple(reversed(falling)))
