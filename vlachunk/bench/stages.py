"""Ways to run one policy, timed end to end in one run, and then stage by stage."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from vlachunk.bench.timer import time_calls
from vlachunk.files import Json
from vlachunk.models.devices import synchronize
from vlachunk.tables import format_number, format_table
from vlachunk.types import Chunk, Observation, Query

type Predict = Callable[[Observation, str], Chunk]
type TimedStages = Mapping[str, tuple[object, str]]
"""For each stage's name, the object and the attribute that is called for it."""


@dataclass(frozen=True)
class BenchMode:
    label: str
    predict: Predict
    stages: TimedStages = field(default_factory=dict)
    is_baseline: bool = False
    # Then its actions are not compared, and a call may be many requests: its chunk's `passes` exact ones, and
    # its `drafts` drafted ones.
    is_lossy: bool = False


def benchmark_stages(
    modes: Sequence[BenchMode],
    requests: Sequence[Query],
    seed: int,
    device: torch.device,
    played_rows: int,
    budget_s: float = math.inf,
) -> list[Json]:
    """Return a row for each mode. Speed-ups are over the fastest baseline, and differences from the first.

    A robot executes `played_rows` of each chunk. Requests that do not fit in `budget_s` are left out.
    """

    def from_the_same_noise(predict: Predict, observation: Observation, task: str) -> Chunk:
        torch.manual_seed(seed)
        return predict(observation, task)

    seeded = {mode.label: partial(from_the_same_noise, mode.predict) for mode in modes}
    warm_ups = 1 if device.type == "cpu" else 3
    timings = time_calls(seeded, requests, seed, warm_ups, budget_s)
    times_ms = {label: np.array(timing.ms) for label, timing in timings.items()}
    reference = np.stack([chunk.actions for chunk in timings[modes[0].label].results])
    baseline_ms = min((times_ms[mode.label] for mode in modes if mode.is_baseline), key=np.median)
    rows = []
    for mode in modes:
        ms = times_ms[mode.label]
        chunks = timings[mode.label].results
        if mode.is_lossy:
            row = _lossy_figures(ms, baseline_ms, chunks)
        else:
            row = _figures(ms, baseline_ms, chunks, reference)
        row["stage_ms"] = _stage_ms(mode, requests[:warm_ups], device) if mode.stages else {}
        row |= {"ms_per_action": row["ms_per_chunk"] / played_rows, "actions_per_chunk": played_rows}
        rows.append({"mode": mode.label, **row, "largest_action": float(np.abs(reference).max())})
    return rows


def _figures(ms: np.ndarray, baseline_ms: np.ndarray, chunks: Sequence[Chunk], reference: np.ndarray) -> Json:
    made = np.stack([chunk.actions for chunk in chunks])
    return {
        "chunks": len(chunks),
        "ms_per_chunk": float(np.median(ms)),
        "speed_up": float(np.median(baseline_ms / ms)),
        "passes_per_chunk": float(np.mean([chunk.passes for chunk in chunks])),
        "largest_difference": float(np.abs(made - reference[:, : made.shape[1]]).max()),
    }


def _lossy_figures(ms: np.ndarray, baseline_ms: np.ndarray, calls: Sequence[Chunk]) -> Json:
    """Return means, as a median would hide the audits and the refusals."""
    count = sum(call.passes + call.drafts for call in calls)
    return {
        "chunks": count,
        "ms_per_chunk": float(ms.sum() / count),
        "speed_up": float(baseline_ms.mean() * count / ms.sum()),
        "drafted_share": sum(call.drafts for call in calls) / count,
        "largest_difference": None,
    }


def format_stage_rows(rows: list[Json]) -> str:
    stages = sorted(dict.fromkeys(stage for row in rows for stage in row["stage_ms"]), key="other".__eq__)
    cells = []
    for row in rows:
        times = f"{row['ms_per_chunk']:.1f}", f"{row['ms_per_action']:.1f}", f"{row['speed_up']:.2f}x"
        by_stage = [format_number(row["stage_ms"].get(stage)) for stage in stages]
        apart = "-" if row["largest_difference"] is None else f"{row['largest_difference']:.2g}"
        cells.append([row["mode"], *times, *by_stage, apart])
    header = ["mode", "ms/chunk", "ms/action", "speed-up", *stages, "largest difference"]
    notes = [
        f"\n{row['mode']}: the mean of {row['chunks']} chunks, with audits and refusals counted. "
        f"{row['drafted_share']:.0%} were drafted."
        for row in rows
        if "drafted_share" in row
    ]
    return (
        f"{format_table(header, cells)}\n"
        f"Medians of {rows[0]['chunks']} chunks. Stages are in ms, from a separate run. Differences are from "
        f"the first row, whose largest action is {rows[0]['largest_action']:.3g}. "
        f"A robot executes {rows[0]['actions_per_chunk']} actions of each chunk.{''.join(notes)}"
    )


def _stage_ms(mode: BenchMode, requests: Sequence[Query], device: torch.device) -> dict[str, float]:
    """Time each stage in a separate run, as each must wait for the device here."""
    spent_ms: dict[str, float] = dict.fromkeys([*mode.stages, "other"], 0.0)

    @contextmanager
    def counted(stage: str) -> Iterator[None]:
        synchronize(device)
        started_s = time.perf_counter()
        before_ms = sum(spent_ms.values())
        yield
        synchronize(device)
        inner_ms = sum(spent_ms.values()) - before_ms
        spent_ms[stage] += (time.perf_counter() - started_s) * 1000 - inner_ms

    with ExitStack() as patches:
        for stage, (owner, name) in mode.stages.items():
            patches.enter_context(patch.object(owner, name, counted(stage)(getattr(owner, name))))
        calls = [counted("other")(mode.predict)(*request) for request in requests]
    count = sum(call.passes + call.drafts if mode.is_lossy else 1 for call in calls)
    return {stage: ms / count for stage, ms in spent_ms.items()}


def engine_stages(engine: object) -> TimedStages:
    return {"encode": (engine, "encode"), "prefill": (engine, "prefill"), "steps": (engine, "integrate")}


def with_tf32(predict: Predict, device: torch.device) -> Predict:
    """Wrap `predict` to use TF32 matmuls on CUDA, as LeRobot's commands do."""

    def in_tf32(observation: Observation, task: str) -> Chunk:
        matmul = torch.backends.cuda.matmul
        before = matmul.fp32_precision
        matmul.fp32_precision = "tf32"
        try:
            return predict(observation, task)
        finally:
            matmul.fp32_precision = before

    return in_tf32 if device.type == "cuda" else predict


def lerobot_stages(policy: Any) -> TimedStages:
    names = {"encode": "embed_prefix", "prefill": "sample_actions", "steps": "denoise_step"}
    return {stage: (policy.model, name) for stage, name in names.items()}
