"""Comparisons of success, smoothness, and counts that add up in constant memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from vlachunk.control.trace import RunReport, Tick
from vlachunk.files import Fields
from vlachunk.intervals import mcnemar_p, paired_interval, wilson_interval
from vlachunk.spec import is_gripper
from vlachunk.types import Chunk

type Tallies = dict[str, Counter[str]]

PERCENTILES = (50, 90, 95, 99)
_TOTALS = ("drafted", "accepted", "overruns", "limited_ticks", "drafted_ticks", "audits", "refusals")


class PairedComparison(TypedDict):
    pairs: int
    gained: int
    lost: int
    difference: float | None  # in the success rate
    interval: list[float] | None
    p_value: float


def compare_pairs(pairs: Sequence[tuple[bool, bool]]) -> PairedComparison:
    """Compare paired episodes, each given as the baseline's success and the other's."""
    gained = sum(other > baseline for baseline, other in pairs)
    lost = sum(other < baseline for baseline, other in pairs)
    return {
        "pairs": len(pairs),
        "gained": gained,
        "lost": lost,
        "difference": (gained - lost) / len(pairs) if pairs else None,
        "interval": paired_interval(gained, lost, len(pairs)) if pairs else None,
        "p_value": mcnemar_p(gained, lost),
    }


class Fall(NamedTuple):
    """Where success falls below a level as the latency rises. Each value is None if the data has none."""

    measured_ms: float | None  # the last latency before the measured success is below the level
    above_ms: float | None  # the last of those whose whole interval is above it
    below_ms: float | None  # the first whose whole interval is below it
    crossing_ms: float | None  # interpolated, and only if the intervals show both sides


def first_fall(curve: Sequence[tuple[float, int, int]], level: float) -> Fall:
    """Find the fall in a curve of (latency, successes, episodes), ordered by latency."""
    latencies = [latency for latency, _, _ in curve]
    rates = [successes / episodes for _, successes, episodes in curve]
    lows, highs = zip(*(wilson_interval(*point[1:]) for point in curve), strict=True)
    fallen = next((index for index, rate in enumerate(rates) if rate < level), len(curve))
    above = max((latencies[index] for index in range(fallen) if lows[index] >= level), default=None)
    below = min((latencies[index] for index, high in enumerate(highs) if high < level), default=None)
    crossing = None
    if above is not None and below is not None:
        around = [fallen, fallen - 1]
        crossing = float(np.interp(level, np.take(rates, around), np.take(latencies, around)))
    return Fall(latencies[fallen - 1] if fallen else None, above, below, crossing)


def roughness(actions: np.ndarray, names: Sequence[str], is_delta: Sequence[bool]) -> float | None:
    """Return the RMS change in the joints' motion from one step to the next, for actions [steps, joints].

    It is in the actions' own units, and zero for steady motion. Grippers jump by design, and are left out.
    """
    counted = np.array([not is_gripper(name) for name in names])
    if len(actions) < 3 or not counted.any():
        return None
    actions = actions.astype(np.float64)
    motion = np.where(is_delta, actions[1:], np.diff(actions, axis=0))
    return float(np.sqrt(np.mean(np.diff(motion[:, counted], axis=0) ** 2)))


class TickTally:
    """The counts of one run. Times are counted in ms, to three significant digits."""

    def __init__(self, prices: Callable[[Chunk], float] | None = None) -> None:
        """Start counting. `prices` gives a chunk's compute in seconds."""
        self._prices = prices
        self._work = Counter[str]()
        self._first_s: list[float] = []
        self._chunks: dict[int, Chunk] = {}  # the newest request's, as far as it has got
        self._reached: Counter[str] = Counter()
        self._kept: Counter[str] = Counter()

    def add(self, tick: Tick) -> None:
        for delivery in tick.deliveries:
            if delivery.id not in self._chunks:
                self._count_newest()
                self._first_s.append(delivery.inference_s)
            self._chunks[delivery.id] = delivery.chunk

    def finish(self, report: RunReport) -> Tallies:
        self._count_newest()
        totals = {"chunks": len(report.chunk_s), "passes": int(sum(report.chunk_passes))}
        totals |= {name: report.counts[name] for name in _TOTALS}
        return {
            "first_action_ms": _histogram(self._first_s),
            "latency_ms": _histogram(report.chunk_s),
            "observation_age_ms": _histogram(report.observation_age_s),
            "reached": self._reached,
            "kept": self._kept,
            "totals": Counter(totals | self._work),
        }

    def _count_newest(self) -> None:
        """Count, for each step, the draft's tokens that were verified and those that were accepted."""
        for chunk in self._chunks.values():
            if chunk.drafted:
                self._work["drafted_chunks"] += 1
            if self._prices:
                self._work["compute_us"] += round(1e6 * self._prices(chunk))
            if not (chunk.tokens and chunk.rounds):
                continue
            joints = np.shape(chunk.actions)[1]
            position = len(chunk.tokens) - sum(verified.accepted + 1 for verified in chunk.rounds)
            for verified in chunk.rounds:
                judged = range(position, position + min(verified.accepted + 1, verified.drafted))
                steps = [str(place // joints) for place in judged]
                self._reached.update(steps)
                self._kept.update(steps[: verified.accepted])
                position += verified.accepted + 1
        self._chunks.clear()


def _histogram(seconds: Iterable[float]) -> Counter[str]:
    return Counter(f"{round(time_s * 1000, 6):.3g}" for time_s in seconds)


def percentiles(histogram: Mapping[str, int]) -> Fields:
    """Return the mean and `PERCENTILES`, which are None if there are no samples."""
    names = ["mean", *(f"p{rank}" for rank in PERCENTILES)]
    if not histogram:
        return dict.fromkeys(names)
    values, counts = np.array(sorted((float(value), count) for value, count in histogram.items())).T
    ranked = np.percentile(values, PERCENTILES, weights=counts, method="inverted_cdf")
    mean = round(float(np.average(values, weights=counts)), 3)
    return dict(zip(names, [mean, *ranked.tolist()], strict=True))
