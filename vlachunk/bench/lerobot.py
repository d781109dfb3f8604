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
from vlachunk.files import Fields
from vlachunk.models.devices import free_memory_bytes, has_fast_bfloat16
from vlachunk.models.kernels.choice import describe_why_no_int8
from vlachunk.policies.flow.engine import FlowRequest
from vlachunk.policies.folders import DRAFT_FOLDER
from vlachunk.policies.lerobot.flow import ExactFlow, FlowAdapter
from vlachunk.policies.lerobot.model import LeRobotModel, LeRobotSession
from vlachunk.policies.lerobot.tokens import LeRobotTokens, TokenModel
from vlachunk.policies.loading import LoadedPolicy
from vlachunk.policies.options import Options
from vlachunk.policies.relaxed import RelaxedModel
from vlachunk.policies.tokens.drafts import load_token_draft
from vlachunk.policies.tokens.writers import TokenPolicy
from vlachunk.tables import format_rows
from vlachunk.types import Chunk, Query, SceneObservation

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
    profile: Callable[[Query], Fields] | None = None  # measures the cost of each stage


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


def compare_modes(folder: Path, options: Options) -> Comparison:
    """Compare LeRobot's code with our faster path and with the draft, where the policy has them."""
    exact, relaxed = _load_with_draft(folder, options)
    stages = engine_stages(exact.engine) if isinstance(exact, ExactFlow) else {}
    modes = _baselines(folder, options, exact)
    session = LeRobotSession(exact)
    if exact.backend_names:
        modes.append(BenchMode(f"exact, {exact.backend_names}", session.predict, stages))
    if isinstance(exact, ExactFlow) and exact.engine.streams:
        first = BenchMode("exact, to its first rows", lambda *query: next(session.stream(*query)), stages)
        modes.append(first)
    if relaxed is None:
        return Comparison(modes)
    stages = {**stages, "audit": (relaxed.drafted.auditor, "residuals")} if stages else {}
    modes.append(relaxed_mode(relaxed.session().predict, stages, relaxed.drafted.refresh))
    if not isinstance(exact, ExactFlow):
        return Comparison(modes, partial(_staged_profile, relaxed))

    def prepare(observation: SceneObservation, task: str) -> FlowRequest:
        return exact.adapter.request(exact.batch(observation, task))

    def guess(observation: SceneObservation, task: str) -> np.ndarray:
        return relaxed.drafted.guess(exact.batch(observation, task))

    return Comparison(modes, partial(measure_profile, "policy", guess, exact.engine, prepare))


def _baselines(folder: Path, options: Options, exact: LeRobotModel) -> list[BenchMode]:
    """Return LeRobot's own code. A flow policy runs it in each precision that could be its fastest."""
    device = torch.device(options.device or "cpu")
    plain = replace(options, decoding="plain")
    if not isinstance(getattr(exact, "adapter", None), FlowAdapter):
        model = _load(folder, replace(plain, dtype=None)) if exact.backend_names else exact
        return [BenchMode("LeRobot", with_tf32(model.session().predict, device), is_baseline=True)]
    models = [_load(folder, plain)] if has_fast_bfloat16(device) else []
    if not models:
        print("This device is slow in bfloat16, so LeRobot is timed in float32.")
    if not models or (_precision(models[0]) != "float32" and _fits_in_float32(models[0], device)):
        models.insert(0, _load(folder, replace(plain, dtype="float32")))
    modes = []
    for model in models:
        predict = with_tf32(model.session().predict, device)
        label = f"LeRobot, {_precision(model)}"
        modes.append(BenchMode(label, predict, lerobot_stages(model.policy), is_baseline=True))
    return modes


def _staged_profile(relaxed: RelaxedModel, query: Query) -> Fields:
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
    if windows:
        by_rows = {1: ms[1]} | {window * layout.rows: ms[window] for window in windows}
    else:  # all of its work counts as its one pass
        by_rows = {1: ms["encode"]}
    passes = {"tokens": list(by_rows), "ms": list(by_rows.values())}
    return {
        "decoder": "policy",
        **passes,
        "encode_ms": ms["encode"] if windows else 0.0,
        "draft_ms": ms["draft"],
    }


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


def benchmark_tokens(folder: Path, options: Options, requests: Sequence[Query], seed: int) -> list[Fields]:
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


def format_token_rows(rows: list[Fields]) -> str:
    columns = {
        "mode": "{label}",
        "ms/chunk": "{ms_per_chunk:.1f}",
        "speed-up": "{speed_up:.2f}x",
        "passes": "{passes_per_chunk:.2f}",
        "decoded": "{decoded}/{chunks}",
        "same as LeRobot": "{same_as_lerobot}/{decoded}",
    }
    return format_rows([row | {"label": _LABELS[str(row["mode"])]} for row in rows], columns)


def _predict_or_partial_chunk(predict: Predict, observation: SceneObservation, task: str) -> Chunk:
    try:
        return predict(observation, task)
    except ChunkError as error:
        return error.spent or Chunk(np.empty((0, 0), np.float32))
