"""Memory and the time of a token, on a long text."""

from dataclasses import replace
from itertools import chain, cycle, islice
from typing import Any

import torch

from vlachunk.bench.machine import peak_memory_bytes
from vlachunk.bench.text.models import ModelPair

_LONG_TOKENS = 2000
_NEW_TOKENS = 24


def benchmark_length(pair: ModelPair, dtype: torch.dtype) -> dict[str, Any]:
    """Run it before anything else is loaded, as the peak is the whole process's."""
    pair = replace(pair, max_new_tokens=_NEW_TOKENS)
    long = min(_LONG_TOKENS, (pair.target.context or 2 * _LONG_TOKENS) - _NEW_TOKENS)
    text = list(islice(cycle(chain(*pair.prompts("prose and code"))), long))
    list(pair.run([text], pair.draft, depth=2))
    peak, models = peak_memory_bytes(), (pair.target, pair.draft)

    lengths = (long // 10, long)
    targets = {length: pair.target.target(1, length + _NEW_TOKENS) for length in lengths}
    for length, target in targets.items():
        target.score([0], [text[:length]], [1])
    timed = pair.interleave(
        {
            str(length): (
                (0, target.score([0], [[token]], [1])[0][0].argmax(-1).tolist())
                for target in [targets[length]]
                for token in text[:_NEW_TOKENS]
            )
            for length in lengths
        }
    )
    return {
        "peak_bytes": peak,
        "weight_bytes": sum(model.parameters for model in models) * dtype.itemsize,
        "cache_bytes": sum(model.cache_bytes for model in models) * (long + _NEW_TOKENS),
        "lengths": list(lengths),
        "ms_per_token": [1000 * each.seconds / each.tokens for each in timed.values()],
    }


def format_length(result: dict[str, Any]) -> str:
    (short, long), (short_ms, long_ms) = result["lengths"], result["ms_per_token"]
    lines = [
        f"A token takes {short_ms:.1f} ms after {short}, and {long_ms:.1f} ms after {long}: "
        f"{long_ms / short_ms:.2f}x."
    ]
    if peak := result["peak_bytes"]:
        weights, cache = result["weight_bytes"], result["cache_bytes"]
        lines.append(
            f"Peak resident memory is {peak / 1e9:.2f} GB, {peak / (weights + cache):.2f}x both models' "
            f"weights in this dtype ({weights / 1e9:.2f} GB) and caches ({cache / 1e9:.2f} GB)."
        )
    return "\n".join(lines)
