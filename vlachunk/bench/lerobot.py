"""The ways to run a LeRobot checkpoint that `bench` compares, beside LeRobot's own code."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from vlachunk.bench.flow import measure_profile, relaxed_mode
from vlachunk.bench.stages import BenchMode, Predict, engine_stages, lerobot_stages, with_tf32
from vlachunk.bench.timer import median_ms, time_calls
from vlachunk.errors import ChunkError
from vlachunk.files import Json
from vlachunk.models.devices import free_memory_bytes, has_fast_bfloat16
from vlachunk.models.kernels.choice import describe_why_no_int8
from vlachunk.policies.flow.engine import FlowRequest
from vlachunk.policies.folders import DRAFT_FOLDER
from vlachunk.policies.lerobot.flow import ExactFlow
from vlachunk.policies.lerobot.model import LeRobotModel, LeRobotSession
from vlachunk.policies.lerobot.tokens import LeRobotTokens, TokenModel
from vlachunk.policies.loading import LoadedPolicy
from vlachunk.policies.options import Options
from vlachunk.policies.relaxed import RelaxedModel
from vlachunk.policies.tokens.drafts import load_token_draft
from vlachunk.policies.tokens.writers import TokenPolicy
from vlachunk.tables import format_number, format_table
from vlachunk.types import Chunk, Observation, Query

_MIN_CALLS = 20
_WINDOWS = (1, 2, 4, 8)  # of steps in one pass
_LABELS = {
    "lerobot": "LeRobot's own",
    "plain": "plain",
    "exact_untrained": "exact, no trained draft",
    "exact": "exact, trained draft",
}


class Comparison(NamedTuple):
    modes: list[BenchMode]
    profile: Callable[[Query], Json] | None = None  # measures the cost of each stage


def int8_mode(folder: Path, options: Options) -> BenchMode | None:
    """Return the policy in int8, or say in one line why it has nothing to gain here."""
    if why := describe_why_no_int8(torch.device(options.device or "cpu")):
        print(f"int8 is not timed, as {why}.")
        return None
    model = _load(folder, replace(options, dtype="int8"))
    stages = engine_stages(model.engine) if isinstance(model, ExactFlow) else {}
    return (
        BenchMode(model.backend_names, LeRobotSession(model).predict, stages) if model.backend_names else None
    )


def continuous_modes(folder: Path, options: Options) -> Comparison:
    """Compare LeRobot's code with our faster path and with the draft, where the policy has them."""
    exact, relaxed = _load_with_draft(folder, options)
    device = torch.device(options.device or "cpu")
    plain = _load(folder, replace(options, decoding="plain", dtype=None)) if exact.backend_names else exact
    modes = [BenchMode("LeRobot", with_tf32(plain.session().predict, device), is_baseline=True)]
    if exact.backend_names:
        modes.append(BenchMode(f"exact, {exact.backend_names}", LeRobotSession(exact).predict))
    if relaxed is None:
        return Comparison(modes)
    modes.append(relaxed_mode(relaxed.session().predict, {}, relaxed.drafted.refresh))
    return Comparison(modes, partial(_staged_profile, relaxed))


def _staged_profile(relaxed: RelaxedModel, query: Query) -> Json:
    """Return median times in ms, interleaved. Encoding is all before the first step, processors included."""
    model = relaxed.exact
    assert isinstance(model, LeRobotModel)
    stages = model.target.stages
    layout = model.target.layout
    batch = model.batch(*query)
    parts: dict[object, Callable[[], object]] = {
        "encode": lambda: stages.encode(model.batch(*query)),
        "draft": partial(relaxed.drafted.guess, batch),
    }
    context = stages.encode(batch)

    def denoise(window: int) -> torch.Tensor:
        return stages.denoise(
            context, torch.zeros(window, layout.rows, layout.size), torch.ones(window)
        ).cpu()

    windows = _WINDOWS if layout.schedule else ()
    for window in windows:
        parts[window] = partial(denoise, window)
    ms = median_ms(parts, _MIN_CALLS)
    if not windows:  # all of its work counts as its one pass
        return {
            "decoder": "policy",
            "tokens": [1],
            "ms": [ms["encode"]],
            "encode_ms": 0.0,
            "draft_ms": ms["draft"],
        }
    by_rows = {1: ms[1]} | {window * layout.rows: ms[window] for window in windows}
    passes = {"tokens": list(by_rows), "ms": list(by_rows.values())}
    return {"decoder": "policy", **passes, "encode_ms": ms["encode"], "draft_ms": ms["draft"]}


def flow_modes(folder: Path, options: Options) -> Comparison:
    """Compare LeRobot's code, in each precision that could be its fastest, with our engine."""
    exact, relaxed = _load_with_draft(folder, options)
    device = torch.device(options.device or "cpu")
    plain = replace(options, decoding="plain")
    baselines = []
    if has_fast_bfloat16(device):
        baselines.append(_load(folder, plain))
    else:
        print("This device is slow in bfloat16, so LeRobot is timed in float32.")
    if not baselines or (_precision(baselines[0]) != "float32" and _fits_in_float32(baselines[0], device)):
        baselines.insert(0, _load(folder, replace(plain, dtype="float32")))
    modes = []
    for baseline in baselines:
        predict = with_tf32(baseline.session().predict, device)
        label = f"LeRobot, {_precision(baseline)}"
        modes.append(BenchMode(label, predict, lerobot_stages(baseline.policy), is_baseline=True))
    if isinstance(exact, ExactFlow):
        session = LeRobotSession(exact)
        stages = engine_stages(exact.engine)
        modes.append(BenchMode(f"exact, {exact.backend_names}", session.predict, stages))
        if exact.engine.streams:
            first = BenchMode("exact, to its first rows", lambda *asked: next(session.stream(*asked)), stages)
            modes.append(first)
    if relaxed is None or not isinstance(exact, ExactFlow):
        return Comparison(modes)

    drafted = relaxed.drafted

    def prepare(observation: Observation, task: str) -> FlowRequest:
        return exact.adapter.request(exact.batch(observation, task))

    def guess(observation: Observation, task: str) -> np.ndarray:
        return drafted.guess(exact.batch(observation, task))

    stages = {**stages, "audit": (drafted.auditor, "residuals")}
    modes.append(relaxed_mode(relaxed.session().predict, stages, drafted.refresh))
    return Comparison(modes, partial(measure_profile, "policy", guess, exact.engine, prepare))


def _load(folder: Path, options: Options) -> LeRobotModel:
    model = LoadedPolicy(folder, options).load_model()
    assert isinstance(model, LeRobotModel)
    return model


def _load_with_draft(folder: Path, options: Options) -> tuple[LeRobotModel, RelaxedModel | None]:
    decoding = "relaxed" if (folder / DRAFT_FOLDER).exists() else options.decoding
    model = LoadedPolicy(folder, replace(options, decoding=decoding)).load_model()
    if isinstance(model, RelaxedModel):
        assert isinstance(model.exact, LeRobotModel)
        return model.exact, model
    assert isinstance(model, LeRobotModel)
    return model, None


def _fits_in_float32(model: LeRobotModel, device: torch.device) -> bool:
    free = free_memory_bytes(device)
    return free is None or free > 6 * sum(weight.numel() for weight in model.policy.parameters())


def _precision(model: LeRobotModel) -> str:
    is_narrow = any(weight.dtype == torch.bfloat16 for weight in model.policy.parameters())
    return "bfloat16" if is_narrow else "float32"


def benchmark_tokens(folder: Path, options: Options, requests: Sequence[Query], seed: int) -> list[Json]:
    """Return a row for each mode. Times are end to end, and include the chunks that did not decode."""
    loaded = _load(folder, options)
    assert isinstance(loaded, TokenModel)
    model = LeRobotTokens(loaded)
    policies = {"plain": TokenPolicy(model, "plain"), "exact_untrained": TokenPolicy(model)}
    model.draft = load_token_draft(folder)
    if model.draft:
        policies["exact"] = TokenPolicy(model)
    modes = {"lerobot": model.lerobot_chunk, **{name: policy.predict for name, policy in policies.items()}}
    forgiving = {name: partial(_predict_or_partial_chunk, predict) for name, predict in modes.items()}
    timings = time_calls(forgiving, requests, seed)
    chunks = {mode: timing.results for mode, timing in timings.items()}
    times_ms = {mode: np.array(timing.ms) for mode, timing in timings.items()}
    return [
        {
            "mode": mode,
            "chunks": len(requests),
            "ms_per_chunk": float(times_ms[mode].mean()),
            "speed_up": float(times_ms["plain"].mean() / times_ms[mode].mean()),
            "passes_per_chunk": float(np.mean([chunk.passes for chunk in made]))
            if mode in policies
            else None,
            "decoded": sum(chunk.actions.size > 0 for chunk in made),
            "same_as_lerobot": sum(
                ours.actions.size > 0 and np.array_equal(ours.actions, theirs.actions)
                for ours, theirs in zip(made, chunks["lerobot"], strict=True)
            ),
        }
        for mode, made in chunks.items()
    ]


def format_token_rows(rows: list[Json]) -> str:
    cells = []
    for row in rows:
        times = f"{row['ms_per_chunk']:.1f}", f"{row['speed_up']:.2f}x"
        counts = f"{row['decoded']}/{row['chunks']}", f"{row['same_as_lerobot']}/{row['decoded']}"
        cells.append([_LABELS[row["mode"]], *times, format_number(row["passes_per_chunk"], 2), *counts])
    return format_table(["mode", "ms/chunk", "speed-up", "passes", "decoded", "same as LeRobot"], cells)


def _predict_or_partial_chunk(predict: Predict, observation: Observation, task: str) -> Chunk:
    try:
        return predict(observation, task)
    except ChunkError as error:
        return error.spent or Chunk(np.empty((0, 0), np.float32))
