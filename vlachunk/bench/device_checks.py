"""Whether fixed-shape rounds are right on this device, and how fast its memory is. It needs only torch."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from vlachunk.models.devices import logits_agree, synchronize
from vlachunk.models.fixed import FixedShapeTarget
from vlachunk.models.target import LlamaTarget

_BANDWIDTH_BYTES, _BANDWIDTH_TRIES = 2**30, 10
_KEPT_TOKENS = 2


def check_fixed_shapes(fixed: FixedShapeTarget) -> dict[str, Any]:
    """Every shape, each after a rollback, against the ordinary pass."""
    model, generator = fixed.model, torch.Generator().manual_seed(0)
    ordinary = LlamaTarget(model, 1, fixed.capacity)
    agreements: list[bool] = []
    for count in reversed(fixed.counts):
        kept = _KEPT_TOKENS if agreements else 0
        tokens = torch.randint(
            model.shape.vocab_size, (min(count, fixed.capacity - kept),), generator=generator
        )
        logits = []
        for target in (fixed, ordinary):
            target.rollback(0, kept)
            logits.append(target.score([0], [tokens.tolist()], [len(tokens)])[0][0])
        agreements.append(logits_agree(logits[0], logits[1], model.embeddings.dtype))
    checks: dict[str, Any] = {"same_logits": all(agreements)}
    if model.embeddings.is_cuda:
        fixed.rollback(0, 0)
        checks["waits_a_round"] = count_host_waits(lambda: fixed.judge([0] * 8, [0] * 7))
    return checks


def count_host_waits(work: Callable[[], object]) -> int:
    """The times that the host waits for CUDA, as far as torch can tell."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, from the quickest sum over far more memory than any cache holds."""
    values, times_s = torch.ones(_BANDWIDTH_BYTES // 4, device=device), []
    for _ in range(_BANDWIDTH_TRIES):
        synchronize(device)
        started_s = time.perf_counter()
        for _ in range(_BANDWIDTH_TRIES):
            values.sum()
        synchronize(device)
        times_s.append((time.perf_counter() - started_s) / _BANDWIDTH_TRIES)
    return _BANDWIDTH_BYTES / min(times_s)


def describe_checks(cost: dict[str, Any]) -> str:
    """For one decoder's entry in bench.json. Empty if it had no checks."""
    facts = []
    if "same_logits" in cost:
        facts.append(f"fixed shapes give {'the same' if cost['same_logits'] else 'OTHER'} logits")
    if "waits_a_round" in cost:
        facts.append(f"host waits a round: {cost['waits_a_round']}")
    if "weights_ms" in cost:
        ratio, speed = cost["ms"][0] / cost["weights_ms"], cost["bandwidth_gb_s"]
        facts.append(f"1 token takes {ratio:.2f}x the time to read the weights at {speed:.0f} GB/s")
    return f"{cost['decoder']} in {cost['dtype']}: {'; '.join(facts)}." if facts else ""
