"""An episode's samples as counts, which add up over any number of episodes in the same memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from vlachunk.control.report import RunReport, Tick
from vlachunk.types import Chunk

type Tallies = dict[str, Counter[str]]

PERCENTILES = (50, 90, 95, 99)


class TickTally:
    """Follows one run. Times are counted in ms, to three significant digits."""

    def __init__(self, prices: Callable[[Chunk], float] | None = None) -> None:
        """`prices` gives a chunk's compute in seconds."""
        self._prices, self._work = prices, Counter[str]()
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
        totals |= {
            name: getattr(report, name)
            for name in (
                "drafted",
                "accepted",
                "overruns",
                "limited_ticks",
                "drafted_ticks",
                "audits",
                "refusals",
            )
        }
        return {
            "first_action_ms": _histogram(self._first_s),
            "latency_ms": _histogram(report.chunk_s),
            "observation_age_ms": _histogram(report.observation_age_s),
            "reached": self._reached,
            "kept": self._kept,
            "totals": Counter(totals | self._work),
        }

    def _count_newest(self) -> None:
        """By step: the draft's tokens that were judged with all before them kept, and those kept in turn."""
        for chunk in self._chunks.values():
            if chunk.drafted:
                self._work["drafted_chunks"] += 1
            if self._prices:
                self._work["compute_us"] += round(1e6 * self._prices(chunk))
            if not (chunk.tokens and chunk.rounds):
                continue
            joints = np.shape(chunk.actions)[1]
            position = len(chunk.tokens) - sum(each.accepted + 1 for each in chunk.rounds)
            for each in chunk.rounds:
                judged = range(position, position + min(each.accepted + 1, each.drafted))
                steps = [str(place // joints) for place in judged]
                self._reached.update(steps)
                self._kept.update(steps[: each.accepted])
                position += each.accepted + 1
        self._chunks.clear()


def _histogram(seconds: Iterable[float]) -> Counter[str]:
    return Counter(f"{round(each * 1000, 6):.3g}" for each in seconds)


def percentiles(histogram: Mapping[str, int]) -> dict[str, Any]:
    """The mean and `PERCENTILES`, each None if there are no samples."""
    names = ["mean", *(f"p{each}" for each in PERCENTILES)]
    if not histogram:
        return dict.fromkeys(names)
    values, counts = np.array(sorted((float(value), count) for value, count in histogram.items())).T
    ranked = np.percentile(values, PERCENTILES, weights=counts, method="inverted_cdf")
    return dict(
        zip(names, [round(float(np.average(values, weights=counts)), 3), *ranked.tolist()], strict=True)
    )
