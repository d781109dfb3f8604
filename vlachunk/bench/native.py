"""Every way to decode a chunk, timed end to end on the same observations in one interleaved run."""

import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from vlachunk.bench.inputs import bundled_checkpoint, recorded_requests
from vlachunk.bench.timer import median_ms, time_calls
from vlachunk.files import Fields, Json
from vlachunk.models.devices import resolve_dtype, synchronize
from vlachunk.policies.native.model import Checkpoint, Embedded, Encoded, VlaModel, read_observation
from vlachunk.policies.native.policy import VlaPolicy
from vlachunk.speculation.depth import time_pass_s
from vlachunk.tables import format_rows
from vlachunk.types import LOSSY_DECODINGS, Chunk, Query, SceneObservation

_LABELS = {
    "plain": "plain",
    "plain_unfixed": "plain, without fixed shapes",
    "exact": "exact, trained draft",
    "exact_recycling": "exact, recycling only",
    "exact_random": "exact, random draft",
    "relaxed": "relaxed (lossy)",
    "draft": "draft alone (lossy)",
}
_MIN_CALLS = 5
_SECONDS = 0.5
OBSERVATIONS = 200


def measure_bundled(options: Namespace, device: torch.device) -> Iterator[Fields]:
    """Time the bundled policy on recorded frames, for a machine that cannot run the scene."""
    checkpoint = bundled_checkpoint()
    model = VlaModel(checkpoint, device, resolve_dtype(options.dtype or "float32"), options.fixed_shapes)
    requests = recorded_requests(options.observations or OBSERVATIONS)
    yield measure_actions(checkpoint, device, model, requests, options)[0]


def measure_actions(
    checkpoint: Checkpoint,
    device: torch.device,
    model: VlaModel,
    requests: Sequence[Query],
    options: Namespace,
) -> tuple[Fields, np.ndarray]:
    """Print the table. Return its part of bench.json, and the actions [requests, steps, joints]."""
    unfixed = None
    if options.fixed_shapes:
        unfixed = VlaModel(checkpoint, device, resolve_dtype(options.dtype or "float32"), fixed_shapes=False)
    rows, actions = benchmark_actions(model, requests, options.seed, options.tolerance, unfixed)
    results: Fields = {"actions": rows, "policy_cost": measure_policy_cost(model)}
    print(format_action_rows(rows), end="\n\n")
    return results, actions


def benchmark_actions(
    model: VlaModel,
    requests: Sequence[Query],
    seed: int,
    tolerance: int | None = None,
    unfixed: VlaModel | None = None,
) -> tuple[list[Fields], np.ndarray]:
    """Return a row for each mode, and plain decoding's actions. `unfixed` checks fixed shapes.

    Times cover the checks, encoding, draft and every pass of a whole chunk. Decoding is all but encoding.
    """
    rng = np.random.default_rng(seed)
    count = len(requests)
    policies = _policies(model, rng, tolerance)
    if unfixed:
        policies["plain_unfixed"] = VlaPolicy(unfixed, "plain")
    encodings = {mode: _TimedEncoding(policy) for mode, policy in policies.items()}
    timings = time_calls({mode: policy.predict for mode, policy in policies.items()}, requests, seed)
    chunks = {mode: timing.results for mode, timing in timings.items()}
    times_ms = {mode: np.array(timing.ms) for mode, timing in timings.items()}
    decoding_ms = {mode: np.mean(times_ms[mode] - encodings[mode].ms[-count:]) for mode in policies}

    plain_tokens = np.array([chunk.tokens for chunk in chunks["plain"]])
    rows = []
    for mode, policy in policies.items():
        passes = np.array([chunk.passes for chunk in chunks[mode]])
        bins_off = np.abs(np.array([chunk.tokens for chunk in chunks[mode]]) - plain_tokens).max(axis=1)
        lossy = policy.decoding in LOSSY_DECODINGS
        differing = [] if lossy else np.flatnonzero(bins_off).tolist()
        rows.append(
            {
                "mode": mode,
                "lossy": lossy,
                "chunks": count,
                "ms_per_chunk": float(np.mean(times_ms[mode])),
                "ms_p95": float(np.percentile(times_ms[mode], 95)),
                "speed_up": float(np.mean(times_ms["plain"]) / np.mean(times_ms[mode])),
                "decoding_ms": float(decoding_ms[mode]),
                "decoding_speed_up": float(decoding_ms["plain"] / decoding_ms[mode]),
                "passes_per_chunk": float(passes.mean()),
                "one_pass_share": float((passes == 1).mean()),
                "same_as_plain": int((bins_off == 0).sum()),
                "farthest_bins_median": float(np.median(bins_off)),
                "farthest_bins": int(bins_off.max()),
                "differences": [
                    {
                        "observation": i,
                        **first_difference(model, *requests[i], chunks["plain"][i], chunks[mode][i]),
                    }
                    for i in differing
                ],
            }
        )
    return rows, np.stack([chunk.actions for chunk in chunks["plain"]])


class _TimedEncoding:
    """A wrapper for a policy's model, which times its encoding."""

    def __init__(self, policy: Any) -> None:
        self.ms: list[float] = []
        self._started_s = 0.0
        self._model = policy.model
        policy.model = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def embed(self, *inputs: object) -> Embedded:
        self._started_s = time.perf_counter()
        return self._model.embed(*inputs)

    def encode_all(self, rows: Sequence[Embedded]) -> list[Encoded]:
        encoded = self._model.encode_all(rows)
        synchronize(encoded[0].features.device)
        self.ms.append((time.perf_counter() - self._started_s) * 1000)
        return encoded


def first_difference(
    model: VlaModel, observation: SceneObservation, task: str, plain: Chunk, other: Chunk
) -> Fields:
    """Return where two chunks first differ, and the gap between the target's logits for those tokens."""
    position = int(np.flatnonzero(np.array(plain.tokens) != other.tokens)[0])
    encoded = model.encode(*read_observation(observation, model.config), task)
    logits = model.target(encoded).score([0], [[*encoded.prompt, *plain.tokens[:position]]], [1])[0][0][0]
    gap = logits[plain.tokens[position]] - logits[other.tokens[position]]
    return {"position": position, "logit_gap": abs(gap.item())}


def format_action_rows(rows: list[Json]) -> str:
    columns = {
        "mode": "{label}",
        "ms/chunk": "{ms_per_chunk:.1f}",
        "p95": "{ms_p95:.1f}",
        "speed-up": "{speed_up:.2f}x",
        "of decoding": "{decoding_speed_up:.2f}x",
        "passes": "{passes_per_chunk:.2f}",
        "in one pass": "{one_pass_share:.1%}",
        "same as plain": "{same_as_plain}/{chunks}",
        "farthest bins": "{farthest_bins}",
    }
    table = format_rows([row | {"label": _LABELS[row["mode"]]} for row in rows], columns)
    notes = [
        f"{_LABELS[row['mode']]}: {len(gaps)} differ from plain, at logit gaps up to {max(gaps):.1e}."
        for row in rows
        if (gaps := [difference["logit_gap"] for difference in row["differences"]])
    ]
    return "\n".join([table, *notes])


def _policies(model: VlaModel, rng: np.random.Generator, tolerance: int | None) -> dict[str, VlaPolicy]:
    plain = VlaPolicy(model, "plain")
    config = model.config

    def random_tokens(*_: object) -> list[int]:
        return rng.integers(config.architecture.bins, size=config.chunk_tokens).tolist()

    policies = {
        "plain": plain,
        "exact": VlaPolicy(model) if model.draft else None,
        "exact_recycling": VlaPolicy(model, first_guess=plain.stand_still),
        "exact_random": VlaPolicy(model, first_guess=random_tokens),
        "relaxed": VlaPolicy(model, "relaxed", tolerance),
        "draft": VlaPolicy(model, "draft") if model.draft else None,
    }
    return {mode: policy for mode, policy in policies.items() if policy}


@torch.inference_mode()
def measure_policy_cost(model: VlaModel) -> Fields:
    """Return each stage's median ms until its result is on the host. Encoding includes the context."""
    config = model.config
    images = {name: np.full(shape, 128, np.uint8) for name, shape in config.cameras.items()}
    encode = partial(model.encode, images, np.zeros(len(config.state), np.float32), config.instructions[0])
    encoded = encode()
    limit = len(encoded.prompt) - 1 + config.chunk_tokens
    counts = [*(2**power for power in range((limit - 1).bit_length())), limit]

    def encode_with_context() -> None:
        with model.borrow_target(encode()):
            synchronize(encoded.features.device)

    parts = {
        "encode_ms": encode_with_context,
        "draft_ms": lambda: model.draft and model.draft.guess(encoded.features).tolist(),
    }
    with model.borrow_target(encoded) as target:
        passes = {count: partial(time_pass_s, target, count) for count in counts}
        ms = median_ms(passes, _MIN_CALLS, _SECONDS)
    # Apart from the passes, since encoding borrows the target that they hold.
    costs: Fields = {"decoder": "policy", "tokens": counts, "ms": list(ms.values())}
    return costs | median_ms(parts, _MIN_CALLS, _SECONDS)
