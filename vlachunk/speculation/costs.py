"""What a pass costs, against the tokens that it reads."""

import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from vlachunk.speculation.protocols import Target

# Kernels work on a few tokens at a time, so the cost rises in steps, which small counts must find.
_COUNTS = (1, 2, 3, 4, 6, 7, 8, 12, 16, 24, 32, 48, 72, 128, 256)
MOST_MEASURED_TOKENS = _COUNTS[-1]
_COMPUTE_BOUND_RATIO = 3.0  # against one token; from here on the curve is taken to be a line
_MIN_SWEEPS, _MAX_SWEEPS = 2, 7
_MEASURING_S = 2.0


@dataclass(frozen=True)
class CostCurve:
    """Straight lines between known costs, and on past the last."""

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


def time_pass_s(
    target: Target, count: int, cached: int = 0, now_s: Callable[[], float] = time.perf_counter
) -> float:
    """A pass over `count` tokens of row 0, from their ids to the chosen tokens on the host."""
    target.rollback(0, cached)
    started_s = now_s()
    if hasattr(target, "judge"):
        target.judge([0] * count, [0] * (count - 1))
    else:
        target.score([0], [[0] * count], [count])[0][0].argmax(-1).tolist()
    return now_s() - started_s


def measure_costs(
    target: Target, most_tokens: int, pads: bool = False, now_s: Callable[[], float] = time.perf_counter
) -> CostCurve:
    """Time passes of rising length, until they are compute-bound. `target` must hold `most_tokens`."""
    stop_s = now_s() + _MEASURING_S
    time_pass_s(target, 1, now_s=now_s)  # warms up
    least_s: dict[int, float] = {}
    for sweep in range(_MAX_SWEEPS):
        if sweep >= _MIN_SWEEPS and now_s() > stop_s:
            break
        for count in [count for count in _COUNTS if count <= most_tokens]:
            seconds = time_pass_s(target, count, now_s=now_s)
            least_s[count] = min(seconds, least_s.get(count, seconds))
            if count >= 16 and least_s[count] > _COMPUTE_BOUND_RATIO * least_s[1]:
                break
    # Noise only adds time, and a pass costs no more than a longer one does.
    falling = list(accumulate(reversed(least_s.values()), min))
    return CostCurve(tuple(least_s), tuple(reversed(falling)), pads)
