"""The ways to run a LeRobot checkpoint that `bench` compares."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vlachunk.bench.stages import Mode, engine_stages, lerobot_stages
from vlachunk.models.devices import free_memory_bytes, has_fast_bfloat16
from vlachunk.policies.families import find_family
from vlachunk.policies.lerobot.flow import ExactFlow
from vlachunk.policies.session import Options


def modes_as_it_is(folder: Path, options: Options) -> list[Mode]:
    model = _load(folder, options)
    stages = {"prepare": (model, "batch"), "model": (model.policy, "predict_action_chunk")}
    print(f"vlachunk has no faster path for {model.config.type}, and runs LeRobot's own code.")
    return [Mode("LeRobot", model.session().predict, stages, is_baseline=True)]


def flow_modes(folder: Path, options: Options) -> list[Mode]:
    """LeRobot's code in each precision that could be its faster one, float32 first, and then the engine."""
    exact, device = _load(folder, options), torch.device(options.device or "cpu")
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
            each.session().predict,
            lerobot_stages(each.policy),
            is_baseline=True,
        )
        for each in baselines
    ]
    if isinstance(exact, ExactFlow):
        session, stages = exact.session(), engine_stages(exact.engine)
        modes.append(Mode(f"exact, {_name(exact.engine.network.dtypes)}", session.predict, stages))
        if exact.engine.streams:
            modes.append(
                Mode("exact, to its first rows", lambda *request: next(session.stream(*request)), stages)
            )
    return modes


def _load(folder: Path, options: Options) -> Any:
    kind, family = find_family(folder)
    return family.load(folder, family.settle(kind, options))


def _fits_in_float32(model: Any, device: torch.device) -> bool:
    free = free_memory_bytes(device)
    return free is None or free > 6 * sum(each.numel() for each in model.policy.parameters())


def _precision(model: Any) -> str:
    return _name({each.dtype for each in model.policy.parameters()})


def _name(dtypes: set[torch.dtype]) -> str:
    return "bfloat16" if torch.bfloat16 in dtypes else "float32"
