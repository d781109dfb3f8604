"""Several ways to answer the same requests, timed in one run."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import product

import numpy as np
from tqdm import tqdm

from vlachunk.types import Chunk, Observation


def time_interleaved(
    modes: Mapping[str, Callable[[Observation, str], Chunk]],
    requests: Sequence[tuple[Observation, str]],
    rng: np.random.Generator,
    warm_ups: int = 3,
) -> tuple[dict[str, list[Chunk]], dict[str, np.ndarray]]:
    """Each mode's chunks, and their times in ms. The modes take each request in a new order."""
    # The last requests warm up, so that none of the timed ones follows itself.
    for predict, request in product(modes.values(), requests[-warm_ups:]):
        predict(*request)
    chunks: dict[str, list[Chunk]] = {mode: [] for mode in modes}
    times_ms = {mode: np.zeros(len(requests)) for mode in modes}
    for index, request in enumerate(tqdm(requests, "timing", unit="observation", leave=False)):
        for mode in rng.permutation(list(modes)):
            started_s = time.perf_counter()
            chunk = modes[mode](*request)
            times_ms[mode][index] = (time.perf_counter() - started_s) * 1000
            chunks[mode].append(chunk)
    return chunks, times_ms
