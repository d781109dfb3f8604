"""What each part of a policy's inference costs on this machine, as a cost profile for `eval`."""

from functools import partial
from typing import Any

import numpy as np
import torch

from vlachunk.bench.timer import median_ms
from vlachunk.models.devices import synchronize
from vlachunk.policies.native.model import VlaModel
from vlachunk.speculation.costs import time_pass_s

_LEAST_CALLS, _SECONDS = 5, 0.5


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

    parts = {
        "encode_ms": encode_with_context,
        "draft_ms": lambda: model.draft and model.draft.guess(encoded.features).tolist(),
    }
    with model.lend(encoded) as target:
        ms = median_ms(
            {count: partial(time_pass_s, target, count) for count in counts}, _LEAST_CALLS, _SECONDS
        )
    # Apart from the passes, since encoding borrows the target that they hold.
    return {
        "decoder": "policy",
        "tokens": counts,
        "ms": list(ms.values()),
        **median_ms(parts, _LEAST_CALLS, _SECONDS),
    }
