"""What each part of a policy's inference costs on this machine, as a cost profile for `eval`."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from vlachunk.models.devices import synchronize
from vlachunk.policies.native.model import VlaModel
from vlachunk.speculation.costs import time_pass_s

_LEAST_SWEEPS, _MOST_SWEEPS, _MOST_S = 5, 31, 10.0


@torch.inference_mode()
def measure_policy_cost(model: VlaModel) -> dict[str, Any]:
    """Median ms, interleaved, each until its result is on the host. Encoding includes the context."""
    config = model.config
    images = {name: np.full(shape, 128, np.uint8) for name, shape in config.cameras.items()}
    encode = partial(model.encode, images, np.zeros(len(config.state), np.float32), config.instructions[0])
    encoded = encode()
    most = len(encoded.prompt) - 1 + config.chunk_tokens
    counts = [*(2**power for power in range((most - 1).bit_length())), most]

    def encode_with_context() -> None:
        with model.lend(encode()):
            synchronize(encoded.features.device)

    sweeps: list[list[float]] = []
    stop_s = time.perf_counter() + _MOST_S
    while len(sweeps) < _LEAST_SWEEPS or (len(sweeps) < _MOST_SWEEPS and time.perf_counter() < stop_s):
        encode_s = _time_s(encode_with_context)
        draft_s = _time_s(lambda: model.draft and model.draft.guess(encoded.features).tolist())
        with model.lend(encoded) as target:
            sweeps.append([encode_s, draft_s, *(time_pass_s(target, count) for count in counts)])
    encode_ms, draft_ms, *ms = (1000 * statistics.median(each) for each in zip(*sweeps, strict=True))
    return {"decoder": "policy", "tokens": counts, "ms": ms, "encode_ms": encode_ms, "draft_ms": draft_ms}


def _time_s(work: Callable[[], object]) -> float:
    started_s = time.perf_counter()
    work()
    return time.perf_counter() - started_s
