"""The one timer. What is compared takes turns, so that all of it meets the same drift of the machine."""

import math
import os
import platform
import random
import re
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, starmap, takewhile
from pathlib import Path

import torch

from vlachunk.files import Fields
from vlachunk.models.kernels.library import cpu_description


@dataclass
class Timings[Result]:
    """The result and the time of each turn."""

    results: list[Result] = field(default_factory=list)
    ms: list[float] = field(default_factory=list)


def interleave[Key, Result](
    runs: Mapping[Key, Iterator[Result]],
    order: random.Random,
    size: Callable[[Result], int] = lambda _: 1,
    on_turn: Callable[[], object] = lambda: None,
) -> dict[Key, Timings[Result]]:
    """Time each `next` of the runs. The run with the least total `size` goes next, and ties are random."""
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
    modes: Mapping[str, Callable[..., Result]],
    calls: Sequence[tuple[object, ...]],
    seed: int,
    warm_ups: int = 3,
    budget_s: float = math.inf,
) -> dict[str, Timings[Result]]:
    """Time each mode on each of `calls`, which are its arguments, or on as many as fit in `budget_s`."""
    from tqdm import tqdm

    # The last calls warm up, so that none of the timed ones follows itself.
    started_s = time.perf_counter()
    for mode in modes.values():
        list(starmap(mode, calls[-warm_ups:]))
    turn_s = (time.perf_counter() - started_s) / min(warm_ups, len(calls))
    if turn_s * len(calls) > budget_s:
        calls = calls[: max(1, int(budget_s / turn_s))]
    with tqdm(desc="timing", total=len(modes) * len(calls), unit="call", leave=False) as bar:
        runs = {name: starmap(mode, calls) for name, mode in modes.items()}
        return interleave(runs, random.Random(seed), on_turn=bar.update)


def median_ms[Key](
    work: Mapping[Key, Callable[[], object]], min_calls: int, seconds: float = 0.0
) -> dict[Key, float]:
    """Return each median over `min_calls` calls, and as many more as fit in `seconds`, after a warm-up."""
    stop_s = time.perf_counter() + seconds

    def repeated(call: Callable[[], object]) -> Iterator[object]:
        turns = takewhile(lambda turn: turn <= min_calls or time.perf_counter() < stop_s, count())
        return (call() for _ in turns)

    timings = interleave({key: repeated(call) for key, call in work.items()}, random.Random(0))
    return {key: statistics.median(timing.ms[1:]) for key, timing in timings.items()}


def large_observations(options: Namespace, device: torch.device) -> int:
    """Return how many observations to time, for a policy whose chunk may take seconds on a CPU."""
    return options.observations or (5 if device.type == "cpu" else 30)


def describe_machine(device: torch.device) -> Fields:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu": cpu_description().get("model name") or platform.processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


def begin_results(kind: str, device: torch.device, settings: Fields) -> Fields:
    """Print the machine, and return the header of a benchmark's file."""
    machine = describe_machine(device)
    print(", ".join(f"{name}: {value}" for name, value in machine.items()), end="\n\n")
    return {"format": kind, "format_version": 1, "machine": machine, "settings": settings}


def peak_memory_bytes() -> int | None:
    """Return this process's largest resident size so far, or None if the system does not say."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None
