"""The one timer. What is compared takes turns, so that all of it meets the same drift of the machine."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, starmap, takewhile
from typing import Any


@dataclass
class Timings[Result]:
    """For each turn."""

    results: list[Result] = field(default_factory=list)
    ms: list[float] = field(default_factory=list)


def interleave[Key, Result](
    runs: Mapping[Key, Iterator[Result]],
    order: random.Random,
    size: Callable[[Result], int] = lambda _: 1,
    on_turn: Callable[[], object] = bool,
) -> dict[Key, Timings[Result]]:
    """A turn is one `next`. It goes to the run whose results so far have the least `size`; ties are drawn."""
    timings: dict[Key, Timings[Result]] = {key: Timings() for key in runs}
    done = dict.fromkeys(runs, 0)
    while done:
        key = min(order.sample(list(done), len(done)), key=done.__getitem__)
        started_s = time.perf_counter()
        try:
            result = next(runs[key])
        except StopIteration:
            del done[key]
            continue
        timings[key].ms.append((time.perf_counter() - started_s) * 1000)
        timings[key].results.append(result)
        done[key] += size(result)
        on_turn()
    return timings


def time_calls[Result](
    modes: Mapping[str, Callable[..., Result]], calls: Sequence[tuple[Any, ...]], seed: int, warm_ups: int = 3
) -> dict[str, Timings[Result]]:
    """Each mode on each of `calls`, which are its arguments."""
    from tqdm import tqdm

    # The last calls warm up, so that none of the timed ones follows itself.
    for mode in modes.values():
        list(starmap(mode, calls[-warm_ups:]))
    with tqdm(desc="timing", total=len(modes) * len(calls), unit="call", leave=False) as bar:
        runs = {name: starmap(mode, calls) for name, mode in modes.items()}
        return interleave(runs, random.Random(seed), on_turn=bar.update)


def median_ms[Key](
    work: Mapping[Key, Callable[[], object]], least: int, seconds: float = 0.0
) -> dict[Key, float]:
    """Over `least` calls of each, and as many more as fit in `seconds`, after one that warms up."""
    stop_s = time.perf_counter() + seconds

    def repeated(call: Callable[[], object]) -> Iterator[object]:
        return (
            call() for _ in takewhile(lambda turn: turn <= least or time.perf_counter() < stop_s, count())
        )

    timings = interleave({key: repeated(call) for key, call in work.items()}, random.Random(0))
    return {key: statistics.median(each.ms[1:]) for key, each in timings.items()}
