"""The cost of a pass against its tokens, on random weights. It needs torch and nothing else."""

import math
import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vlachunk.bench.device_checks import check_fixed_shapes, describe_checks, read_bandwidth
from vlachunk.bench.timer import median_ms
from vlachunk.errors import InputError, require_choice
from vlachunk.models.devices import free_memory_bytes, synchronize
from vlachunk.models.fixed import FixedShapeTarget
from vlachunk.models.llama import Llama, LlamaShape
from vlachunk.models.target import LlamaTarget
from vlachunk.sim.scenes import DEFAULT_POLICY
from vlachunk.speculation.costs import time_pass_s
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


class TooLargeError(InputError):
    """A decoder does not fit the device's free memory."""


def measure_pass_cost(
    name: str, device: torch.device, dtype: torch.dtype, seconds: float = 2.0, fixed_shapes: bool = False
) -> dict[str, Any]:
    """Median ms for each token count, interleaved, from token ids to the chosen tokens on the host."""
    require_choice("decoder", name, DECODERS)
    shape, cached = DECODERS[name]
    parameters = sum(map(math.prod, shape.weight_shapes().values()))
    needed, free = parameters * dtype.itemsize * _MEMORY_MARGIN, free_memory_bytes(device)
    if free is not None and needed > free:
        raise TooLargeError(
            f"The {name} decoder needs {needed / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free."
            + (" Try --dtype bfloat16." if dtype != torch.bfloat16 else "")
        )
    bytes_per_s = read_bandwidth(device) if device.type == "cuda" else None
    model, capacity = random_decoder(shape, device, dtype), cached + max(TOKEN_COUNTS)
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


def format_pass_costs(costs: list[dict[str, Any]]) -> str:
    rows = []
    for cost in costs:
        rows.append([f"{cost['decoder']}, ms", *(f"{ms:.2f}" for ms in cost["ms"])])
        rows.append(["  against 1 token", *(f"{ms / cost['ms'][0]:.2f}x" for ms in cost["ms"])])
    weights = f" ({costs[0]['weights']} weights)" if "weights" in costs[0] else ""
    table = format_table([f"tokens in a pass{weights}", *map(str, costs[0]["tokens"])], rows)
    return "\n".join([table, *filter(None, map(describe_checks, costs))])
