"""The ways to run a LeRobot checkpoint that `bench` compares."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vlachunk.bench.flow_drafting import measure_profile, relaxed_mode
from vlachunk.bench.stages import Mode, engine_stages, lerobot_stages, with_tf32
from vlachunk.models.devices import free_memory_bytes, has_fast_bfloat16
from vlachunk.policies.families import find_family
from vlachunk.policies.flow.engine import FlowRequest
from vlachunk.policies.lerobot.flow import ExactFlow, FlowSession
from vlachunk.policies.lerobot.relaxed import RelaxedFlow
from vlachunk.policies.parts import DRAFT_FOLDER
from vlachunk.policies.session import Options
from vlachunk.types import Observation, Query


class Comparison(NamedTuple):
    modes: list[Mode]
    profile: Callable[[Query], dict[str, Any]] | None = None  # measures the cost of each stage


def modes_as_it_is(folder: Path, options: Options) -> Comparison:
    model = _load(folder, options)
    stages = {"prepare": (model, "batch"), "model": (model.policy, "predict_action_chunk")}
    print(f"vlachunk has no faster path for {model.config.type}, and runs LeRobot's own code.")
    return Comparison([Mode("LeRobot", model.session().predict, stages, is_baseline=True)])


def flow_modes(folder: Path, options: Options) -> Comparison:
    """LeRobot's code in each precision that could be its faster one, float32 first, and then the engine."""
    drafting = replace(options, decoding="relaxed")
    exact = _load(folder, drafting if (folder / DRAFT_FOLDER).exists() else options)
    device = torch.device(options.device or "cpu")
    plain, baselines = replace(options, decoding="plain"), []
    if has_fast_bfloat16(device):
        baselines.append(_load(folder, plain))
    else:
        print("This device is slow in bfloat16, so LeRobot is timed in float32.")
    if not baselines or (_precision(baselines[0]) != "float32" and _fits_in_float32(baselines[0], device)):
        baselines.insert(0, _load(folder, replace(plain, dtype="float32")))
    modes = [
        Mode(
            f"LeRobot, {_precision(each)}",
            with_tf32(each.session().predict, device),
            lerobot_stages(each.policy),
            is_baseline=True,
        )
        for each in baselines
    ]
    if isinstance(exact, ExactFlow):
        session, stages = FlowSession(exact), engine_stages(exact.engine)
        modes.append(Mode(f"exact, {exact.engine.network.kernel_names}", session.predict, stages))
        if exact.engine.streams:
            modes.append(
                Mode("exact, to its first rows", lambda *request: next(session.stream(*request)), stages)
            )
    if not isinstance(exact, RelaxedFlow):
        return Comparison(modes)

    drafted = exact.drafted

    def prepare(observation: Observation, task: str) -> FlowRequest:
        return exact.layout.request(exact.batch(observation, task))

    def guess(observation: Observation, task: str) -> np.ndarray:
        return drafted.guess(exact.batch(observation, task))

    modes.append(relaxed_mode(exact.session().predict, drafted.auditor, drafted.refresh))
    return Comparison(modes, partial(measure_profile, "policy", guess, exact.engine, prepare))


def _load(folder: Path, options: Options) -> Any:
    kind, family = find_family(folder)
    return family.load(folder, family.settle(kind, options))


def _fits_in_float32(model: Any, device: torch.device) -> bool:
    free = free_memory_bytes(device)
    return free is None or free > 6 * sum(each.numel() for each in model.policy.parameters())


def _precision(model: Any) -> str:
    is_narrow = any(each.dtype == torch.bfloat16 for each in model.policy.parameters())
    return "bfloat16" if is_narrow else "float32"
