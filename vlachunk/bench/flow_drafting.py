"""What a flow policy costs with a draft, audits and refusals counted, and each stage's cost as a profile."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from vlachunk.bench.stages import Mode, Predict, engine_stages
from vlachunk.bench.timer import median_ms
from vlachunk.control.draft import run_draft, views_of
from vlachunk.models.devices import synchronize
from vlachunk.policies.draft_network import DraftNetwork, DraftSize
from vlachunk.policies.flow.audit import Auditor
from vlachunk.policies.flow.engine import FlowEngine, FlowRequest
from vlachunk.policies.flow.expert import Context
from vlachunk.speculation.licence import DEFAULT_REFRESH
from vlachunk.types import Chunk, Observation, Query

_HIDDEN = 256
_LEVELS = (0.3, 0.5)  # the most that `distill` chooses
_LEAST_CALLS = 3

type Prepare = Callable[[Observation, str], FlowRequest]
type Guess = Callable[[Observation, str], np.ndarray]


def relaxed_mode(predict: Predict, auditor: Auditor, refresh: int) -> Mode:
    """Each call takes a request that runs the policy, and then the drafted ones that its verdict allows."""

    def until_the_next_audit(observation: Observation, task: str) -> Chunk:
        chunks = [predict(observation, task)]
        if chunks[-1].verdict == "passed":
            chunks += [predict(observation, task) for _ in range(refresh)]
        return _as_one(chunks)

    stages = {**engine_stages(auditor.engine), "audit": (auditor, "denoise")}
    return Mode("relaxed (lossy)", until_the_next_audit, stages, is_lossy=True)


def untrained_draft(engine: FlowEngine, cameras: int, rows: int, joints: int) -> tuple[Guess, Auditor]:
    """They cost the most that trained ones can. The state has as many values as there are joints."""
    words = np.zeros(engine.network.backbone.embeddings.shape[1], np.float32)
    weights = DraftNetwork(DraftSize(cameras, joints, len(words), rows, joints, _HIDDEN)).arrays()

    def guess(observation: Observation, task: str) -> np.ndarray:
        return run_draft(
            weights, views_of(list(observation["pixels"].values())), observation["agent_pos"], words
        )

    return guess, Auditor(engine, _LEVELS, (rows, joints), torch.ones(joints))


def best_case_mode(guess: Guess, auditor: Auditor, prepare: Prepare) -> Mode:
    """For a draft that is not trained, and so has no verdicts worth counting."""

    def audit_and_drive(observation: Observation, task: str) -> Chunk:
        def audit(context: Context) -> bool:
            auditor.moves(context, torch.from_numpy(guess(observation, task)))
            return False

        list(auditor.engine.sample(prepare(observation, task), needs_steps=audit))
        guesses = [guess(observation, task) for _ in range(DEFAULT_REFRESH)]
        return Chunk(guesses[-1], passes=0, drafts=1 + DEFAULT_REFRESH)

    stages = {**engine_stages(auditor.engine), "audit": (auditor, "denoise")}
    return Mode("relaxed (lossy), if every audit passed", audit_and_drive, stages, is_lossy=True)


def measure_profile(
    name: str, guess: Guess, engine: FlowEngine, prepare: Prepare, query: Query
) -> dict[str, Any]:
    """Median ms, interleaved. Encoding and the prefill are for each camera. The draft starts from frames."""
    with engine.running():
        images, prompt, rows = engine.inputs(prepare(*query))
        tokens = engine.encode(images).clone()
        context = engine.network.prefill(tokens, prompt)
    _, count, steps = rows.pull.shape
    counts = [*(2**power for power in range(count.bit_length()) if 2**power < count), count]
    twice = rows.noise.expand(2, -1, -1), torch.zeros(2, dtype=torch.long, device=engine.device), steps

    def timed(function: Callable[..., object], *arguments: object) -> None:
        with engine.running():
            function(*arguments)
            synchronize(engine.device)

    parts: dict[Any, Callable[[], object]] = {
        "encode_ms": partial(timed, engine.encode, images),
        "prefill_ms": partial(timed, engine.prefill, tokens, prompt),
        "draft_ms": partial(guess, *query),
        **{each: partial(timed, engine.integrate, context, rows.part(0, each), [], 0) for each in counts},
        2 * count: partial(timed, engine.stage(engine.network.expert.velocities), context, *twice),
    }
    ms = median_ms(parts, _LEAST_CALLS)
    return {
        "decoder": name,
        "tokens": [*counts, 2 * count],
        "ms": [*(ms[each] / steps for each in counts), ms[2 * count]],
        **{key: ms[key] / len(images) for key in ("encode_ms", "prefill_ms")},
        "draft_ms": ms["draft_ms"],
    }


def _as_one(chunks: list[Chunk]) -> Chunk:
    """As a lossy `Mode` reports them."""
    drafted = sum(each.drafted for each in chunks)
    return replace(chunks[-1], passes=len(chunks) - drafted, drafts=drafted)
