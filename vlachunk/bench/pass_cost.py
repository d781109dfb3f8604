"""The cost of a pass against its tokens, on random weights. It needs torch and nothing else."""

import math
import time
import warnings
import zlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vlachunk.bench.timer import median_ms
from vlachunk.errors import InputError, require_choice
from vlachunk.files import Json
from vlachunk.models.devices import free_memory_bytes, logits_agree, synchronize
from vlachunk.models.llama import Llama, LlamaShape
from vlachunk.models.target import FixedShapeTarget, LlamaTarget
from vlachunk.sim import DEFAULT_POLICY
from vlachunk.speculation.depth import time_pass_s
from vlachunk.tables import format_table

# A name: the decoder's shape, and the tokens already in its cache.
DECODERS = {
    DEFAULT_POLICY: (LlamaShape(255, 128, 384, 4, 4, 4), 4),
    "0.5b": (LlamaShape(32000, 1024, 4864, 24, 16, 4), 256),
    "3b": (LlamaShape(32000, 3072, 8192, 28, 24, 8), 256),
    "7b": (LlamaShape(32000, 4096, 14336, 32, 32, 8), 256),
}
TOKEN_COUNTS = (1, 2, 4, 8, 16, 32, 48, 72)
_MIN_REPEATS = 3
_MEMORY_MARGIN = 1.2
_BANDWIDTH_BYTES = 2**30
_BANDWIDTH_TRIES = 10
_KEPT_TOKENS = 2


class TooLargeError(InputError):
    """A decoder does not fit the device's free memory."""


def measure_pass_cost(
    name: str, device: torch.device, dtype: torch.dtype, seconds: float = 2.0, fixed_shapes: bool = False
) -> Json:
    """Return the median ms for each token count, from token ids to the chosen tokens on the host."""
    require_choice("decoder", name, DECODERS)
    shape, cached = DECODERS[name]
    parameters = sum(map(math.prod, shape.weight_shapes().values()))
    needed = parameters * dtype.itemsize * _MEMORY_MARGIN
    free = free_memory_bytes(device)
    if free is not None and needed > free:
        raise TooLargeError(
            f"The {name} decoder needs {needed / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free."
            + (" Try --dtype bfloat16." if dtype != torch.bfloat16 else "")
        )
    bytes_per_s = read_bandwidth(device) if device.type == "cuda" else None
    model = random_decoder(shape, device, dtype)
    capacity = cached + max(TOKEN_COUNTS)
    target = FixedShapeTarget(model, capacity) if fixed_shapes else LlamaTarget(model, 1, capacity)
    checks = check_fixed_shapes(target) if isinstance(target, FixedShapeTarget) else {}
    target.rollback(0, 0)
    target.score([0], [[0] * cached], [1])
    synchronize(device)
    if bytes_per_s:
        # A pass reads one row of the embeddings, and all of a head that is in float32 at least.
        table = shape.vocab_size * shape.hidden_size
        read_bytes = (parameters - 2 * table) * dtype.itemsize + table * max(4, dtype.itemsize)
        checks |= {"bandwidth_gb_s": bytes_per_s / 1e9, "weights_ms": 1000 * read_bytes / bytes_per_s}

    passes = {count: partial(time_pass_s, target, count, cached) for count in TOKEN_COUNTS}
    return {
        "decoder": name,
        "weights": "random",
        "parameters": parameters,
        "dtype": str(dtype).removeprefix("torch."),
        "cached_tokens": cached,
        **checks,
        "tokens": list(TOKEN_COUNTS),
        "ms": list(median_ms(passes, _MIN_REPEATS, seconds).values()),
    }


def random_decoder(shape: LlamaShape, device: torch.device, dtype: torch.dtype) -> Llama:
    shapes = shape.weight_shapes()

    def weight(name: str) -> Tensor:
        if len(shapes[name]) == 1:
            return torch.ones(shapes[name])
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shapes[name], device=device).uniform_(-0.03, 0.03, generator=generator)

    return Llama(shape, weight, device, dtype)


def format_pass_costs(costs: list[Json]) -> str:
    rows = []
    for cost in costs:
        rows.append([f"{cost['decoder']}, ms", *(f"{ms:.2f}" for ms in cost["ms"])])
        rows.append(["  against 1 token", *(f"{ms / cost['ms'][0]:.2f}x" for ms in cost["ms"])])
    weights = f" ({costs[0]['weights']} weights)" if "weights" in costs[0] else ""
    table = format_table([f"tokens in a pass{weights}", *map(str, costs[0]["tokens"])], rows)
    return "\n".join([table, *filter(None, map(describe_checks, costs))])


def check_fixed_shapes(fixed: FixedShapeTarget) -> Json:
    """Compare every fixed shape, each after a rollback, with the ordinary pass."""
    model = fixed.model
    generator = torch.Generator().manual_seed(0)
    ordinary = LlamaTarget(model, 1, fixed.capacity)
    agreements: list[bool] = []
    for count in reversed(fixed.counts):
        kept = _KEPT_TOKENS if agreements else 0
        length = min(count, fixed.capacity - kept)
        tokens = torch.randint(model.shape.vocab_size, (length,), generator=generator)
        logits = []
        for target in (fixed, ordinary):
            target.rollback(0, kept)
            logits.append(target.score([0], [tokens.tolist()], [len(tokens)])[0][0])
        agreements.append(logits_agree(logits[0], logits[1], model.embeddings.dtype))
    checks: Json = {"same_logits": all(agreements)}
    if model.embeddings.is_cuda:
        fixed.rollback(0, 0)
        checks["waits_a_round"] = count_host_waits(lambda: fixed.judge([0] * 8, [0] * 7))
    return checks


def count_host_waits(work: Callable[[], object]) -> int:
    """Return how often the host waits for CUDA, as far as torch can tell."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def read_bandwidth(device: torch.device) -> float:
    """Return the bytes a second of the quickest sum over far more memory than any cache holds."""
    values = torch.ones(_BANDWIDTH_BYTES // 4, device=device)
    times_s = []
    for _ in range(_BANDWIDTH_TRIES):
        synchronize(device)
        started_s = time.perf_counter()
        for _ in range(_BANDWIDTH_TRIES):
            values.sum()
        synchronize(device)
        times_s.append((time.perf_counter() - started_s) / _BANDWIDTH_TRIES)
    return _BANDWIDTH_BYTES / min(times_s)


def describe_checks(cost: Json) -> str:
    """Describe the checks in one decoder's entry of bench.json. The text is empty if it had none."""
    facts = []
    if "same_logits" in cost:
        facts.append(f"fixed shapes give {'the same' if cost['same_logits'] else 'OTHER'} logits")
    if "waits_a_round" in cost:
        facts.append(f"host waits a round: {cost['waits_a_round']}")
    if "weights_ms" in cost:
        ratio = cost["ms"][0] / cost["weights_ms"]
        speed = cost["bandwidth_gb_s"]
        facts.append(f"1 token takes {ratio:.2f}x the time to read the weights at {speed:.0f} GB/s")
    return f"{cost['decoder']} in {cost['dtype']}: {'; '.join(facts)}." if facts else ""
