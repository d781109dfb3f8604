"""Every way to decode a chunk, timed end to end on the same observations in one interleaved run."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from vlachunk.adapters.gym_robot import step
from vlachunk.evaluation.tables import format_table
from vlachunk.policy.model import PROMPT, VlaModel
from vlachunk.policy.observations import read_observation
from vlachunk.policy.vla import VlaPolicy
from vlachunk.sim import catalog
from vlachunk.types import LOSSY_DECODINGS, Chunk, Observation

_TICKS_A_CHUNK = 4
_WARM_UP_CHUNKS = 3
_LABELS = {
    "plain": "plain",
    "exact": "exact, trained draft",
    "exact_recycling": "exact, recycling only",
    "exact_random": "exact, random draft",
    "relaxed": "relaxed (lossy)",
    "draft": "draft alone (lossy)",
}


def benchmark_actions(
    model: VlaModel,
    count: int,
    seed: int,
    tolerance: int | None = None,
    envs: Sequence[str] = (catalog.CONVEYOR,),
) -> list[dict[str, Any]]:
    """A row for each mode. Times cover the checks, encoding, draft and every pass of a whole chunk."""
    rng = np.random.default_rng(seed)
    policies = _policies(model, rng, tolerance)
    catalog.require_bundled(scenes := catalog.expand(envs))
    recorded = itertools.chain.from_iterable(
        _on_policy_observations(VlaPolicy(model), scene, seed, len(range(index, count, len(scenes))))
        for index, scene in enumerate(scenes)
    )
    requests = list(tqdm(recorded, "recording", count, unit="observation", leave=False))
    for policy, request in itertools.product(policies.values(), requests[:_WARM_UP_CHUNKS]):
        policy.predict(*request)

    chunks: dict[str, list[Chunk]] = {mode: [] for mode in policies}
    times_ms: dict[str, list[float]] = {mode: [] for mode in policies}
    for request in tqdm(requests, "timing", unit="observation", leave=False):
        for mode in rng.permutation(list(policies)):
            started_s = time.perf_counter()
            chunk = policies[mode].predict(*request)
            times_ms[mode].append((time.perf_counter() - started_s) * 1000)
            chunks[mode].append(chunk)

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
    return rows


def first_difference(
    model: VlaModel, observation: Observation, task: str, plain: Chunk, other: Chunk
) -> dict[str, Any]:
    """Where two chunks part, and how far apart the target's logits for their two tokens are there."""
    position = int(np.flatnonzero(np.array(plain.tokens) != other.tokens)[0])
    target = model.target(model.encode(*read_observation(observation, model.config), task))
    logits = target.score([0], [[*PROMPT, *plain.tokens[:position]]], [1])[0][0][0]
    gap = logits[plain.tokens[position]] - logits[other.tokens[position]]
    return {"position": position, "logit_gap": abs(gap.item())}


def format_action_rows(rows: list[dict[str, Any]]) -> str:
    header = [
        "mode",
        "ms/chunk",
        "p95",
        "speed-up",
        "passes",
        "in one pass",
        "same as plain",
        "farthest bins",
    ]
    cells = [
        [
            _LABELS[row["mode"]],
            f"{row['ms_per_chunk']:.1f}",
            f"{row['ms_p95']:.1f}",
            f"{row['speed_up']:.2f}x",
            f"{row['passes_per_chunk']:.2f}",
            f"{row['one_pass_share']:.1%}",
            f"{row['same_as_plain']}/{row['chunks']}",
            str(row["farthest_bins"]),
        ]
        for row in rows
    ]
    notes = [
        f"{_LABELS[row['mode']]}: {len(gaps)} differ from plain, at logit gaps up to {max(gaps):.1e}."
        for row in rows
        if (gaps := [difference["logit_gap"] for difference in row["differences"]])
    ]
    return "\n".join([format_table(header, cells), *notes])


def _policies(model: VlaModel, rng: np.random.Generator, tolerance: int | None) -> dict[str, VlaPolicy]:
    plain, config = VlaPolicy(model, "plain"), model.config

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


def _on_policy_observations(
    policy: VlaPolicy, scene: str, seed: int, count: int
) -> Iterator[tuple[Observation, str]]:
    env: Any
    with catalog.make(scene) as env:
        seeds, is_over = itertools.count(seed), True
        for _ in range(count):
            if is_over:
                env.reset(seed=next(seeds))
            request = env.observe(), env.task_description
            yield request
            actions = policy.predict(*request).actions[:_TICKS_A_CHUNK]
            is_over = any(step(env, action)[2] for action in actions)
