"""Ways to run one policy, timed end to end in one run, and then stage by stage."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypedDict
from unittest.mock import patch

import numpy as np
import torch

from vlachunk.bench.timer import time_calls
from vlachunk.models.devices import cuda_precision, synchronize
from vlachunk.tables import format_rows
from vlachunk.types import Chunk, Query, SceneObservation

type Predict = Callable[[SceneObservation, str], Chunk]
type TimedStages = Mapping[str, tuple[object, str]]
"""For each stage's name, the object and the attribute that is called for it."""


class StageRow(TypedDict, total=False):
    """One mode's row of bench.json."""

    mode: str
    chunks: int
    ms_per_chunk: float
    speed_up: float
    passes_per_chunk: float
    drafted_share: float  # of a lossy mode's chunks
    largest_difference: float | None  # None for a lossy mode
    largest_action: float
    stage_ms: dict[str, float]
    ms_per_action: float
    actions_per_chunk: int
    fault: str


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
) -> list[StageRow]:
    """Return a row for each mode. Speed-ups are over the fastest baseline, and differences from the first.

    A robot executes `played_rows` of each chunk. Requests that do not fit in `budget_s` are left out.
    """

    def from_the_same_noise(predict: Predict, observation: SceneObservation, task: str) -> Chunk:
        torch.manual_seed(seed)
        return predict(observation, task)

    seeded = {mode.label: partial(from_the_same_noise, mode.predict) for mode in modes}
    warm_ups = 1 if device.type == "cpu" else 3
    timings = time_calls(seeded, requests, seed, warm_ups, budget_s)
    times_ms = {label: np.array(timing.ms) for label, timing in timings.items()}
    reference = np.stack([chunk.actions for chunk in timings[modes[0].label].results])
    baseline_ms = min((times_ms[mode.label] for mode in modes if mode.is_baseline), key=np.median)
    rows: list[StageRow] = []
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


def _figures(
    ms: np.ndarray, baseline_ms: np.ndarray, chunks: Sequence[Chunk], reference: np.ndarray
) -> StageRow:
    made = np.stack([chunk.actions for chunk in chunks])
    return {
        "chunks": len(chunks),
        "ms_per_chunk": float(np.median(ms)),
        "speed_up": float(np.median(baseline_ms / ms)),
        "passes_per_chunk": float(np.mean([chunk.passes for chunk in chunks])),
        "largest_difference": float(np.abs(made - reference[:, : made.shape[1]]).max()),
    }


def _lossy_figures(ms: np.ndarray, baseline_ms: np.ndarray, calls: Sequence[Chunk]) -> StageRow:
    """Return means, as a median would hide the audits and the refusals."""
    count = sum(call.passes + call.drafts for call in calls)
    return {
        "chunks": count,
        "ms_per_chunk": float(ms.sum() / count),
        "speed_up": float(baseline_ms.mean() * count / ms.sum()),
        "drafted_share": sum(call.drafts for call in calls) / count,
        "largest_difference": None,
    }


def format_stage_rows(rows: list[StageRow]) -> str:
    stages = sorted(dict.fromkeys(stage for row in rows for stage in row["stage_ms"]), key="other".__eq__)
    columns = {
        "mode": "{mode}",
        "ms/chunk": "{ms_per_chunk:.1f}",
        "ms/action": "{ms_per_action:.1f}",
        "speed-up": "{speed_up:.2f}x",
        **{stage: f"{{{stage}:.1f}}" for stage in stages},
        "largest difference": "{largest_difference:.2g}",
    }
    table = format_rows([{**dict.fromkeys(stages), **row["stage_ms"], **row} for row in rows], columns)
    notes = [
        f"\n{row['mode']}: the mean of {row['chunks']} chunks, with audits and refusals counted. "
        f"{row['drafted_share']:.0%} were drafted."
        for row in rows
        if "drafted_share" in row
    ]
    return (
        f"{table}\n"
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
    """Wrap `predict` to use TF32 on CUDA, as LeRobot's commands do."""
    return cuda_precision(device, allows_tf32=True)(predict)


def lerobot_stages(policy: torch.nn.Module) -> TimedStages:
    names = {"encode": "embed_prefix", "prefill": "sample_actions", "steps": "denoise_step"}
    return {stage: (policy.model, name) for stage, name in names.items()}
