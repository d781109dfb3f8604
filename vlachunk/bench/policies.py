"""The benchmark of a policy's chunks. Each family of policies names its `PolicyBench` here.

Imports are late, since the bundled policy must be timed where only torch and transformers are installed.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import torch

from vlachunk.errors import InputError
from vlachunk.sim.scenes import DEFAULT_POLICY, DEFAULT_SCENE

if TYPE_CHECKING:
    from vlachunk.policies.native.weights import Checkpoint
    from vlachunk.policies.session import Options
    from vlachunk.types import Query

NEEDS = ("numpy", "safetensors", "tqdm")  # which come with transformers
_SCENES_NEED = ("gymnasium", "mujoco", "pydantic")
_OBSERVATIONS = 200

type Measure = Callable[[Namespace, torch.device], Iterator[dict[str, Any]]]
"""Prints its table, and yields its part of bench.json as that grows."""


@dataclass(frozen=True)
class PolicyBench:
    measure: Callable[[Path, Namespace, torch.device], Iterator[dict[str, Any]]]
    decodes_tokens: bool  # such a policy is timed on one thread, and beside the cost of a pass


def choose(options: Namespace) -> tuple[Measure, bool]:
    """How to time --policy, and whether it decodes tokens."""
    from vlachunk.bench import recorded

    if missing := ", ".join(name for name in _SCENES_NEED if not find_spec(name)):
        if options.policy != DEFAULT_POLICY or options.dataset:
            raise InputError(f"Without {missing}, only the policy {DEFAULT_POLICY} can be timed.")
        print(f"Using recorded frames, as these are not installed: {missing}.\n")
        return partial(_measure_ours, recorded.bundled_checkpoint(), is_recorded=True), True

    from vlachunk.policies.families import find_family
    from vlachunk.policies.finding import find_policy

    folder = find_policy(options.policy, None, options.trust_remote_code)
    bench = resolve_name(find_family(folder)[1].bench)
    return partial(bench.measure, folder), bench.decodes_tokens


def large_observations(options: Namespace, device: torch.device) -> int:
    """How many to time of a policy whose chunk may take seconds on a CPU."""
    return options.observations or (5 if device.type == "cpu" else 30)


def _measure_native(folder: Path, options: Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    from vlachunk.policies.native.checkpoint import load_checkpoint

    return _measure_ours(load_checkpoint(folder), options, device, is_recorded=False)


def _measure_tokens(folder: Path, options: Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    from vlachunk.bench.tokens import benchmark_tokens, format_token_rows
    from vlachunk.policies.families import find_family

    requests = requests_for(folder, options, options.observations or _OBSERVATIONS)
    kind, family = find_family(folder)
    model = family.load(folder, family.settle(kind, _loading(options, device)))
    rows = benchmark_tokens(model, folder, requests, options.seed)
    print(format_token_rows(rows), end="\n\n")
    yield {"token_policy": rows}


def _measure_stages(
    modes: str, folder: Path, options: Namespace, device: torch.device
) -> Iterator[dict[str, Any]]:
    from vlachunk.bench.stages import benchmark_stages, format_stage_rows

    requests = requests_for(folder, options, large_observations(options, device))
    compared = resolve_name(modes)(folder, _loading(options, device))
    rows = benchmark_stages(compared.modes, requests, options.seed, device)
    print(f"\n{format_stage_rows(rows)}\n")
    yield {"lerobot_policy": rows}
    if compared.profile:
        yield {"policy_cost": compared.profile(requests[0])}


def _loading(options: Namespace, device: torch.device) -> "Options":
    from vlachunk.policies.session import Options

    return Options(device=str(device), dtype=options.dtype, trust_remote_code=options.trust_remote_code)


def requests_for(folder: Path, options: Namespace, count: int) -> list["Query"]:
    from vlachunk.bench.random_frames import random_requests
    from vlachunk.policies.families import find_family

    if options.dataset:
        from vlachunk.bench.requests import from_dataset
        from vlachunk.training.dataset import Dataset

        return from_dataset(Dataset(options.source), count)
    spec = find_family(folder)[1].describe(folder)
    if options.env != [DEFAULT_SCENE]:
        from vlachunk.bench.requests import from_first_frames

        return from_first_frames(spec, options.env, options.seed, count)
    print("Timing on random frames. Give --dataset or --env for real ones.")
    return random_requests(spec.cameras, spec.stand_in_observation()["agent_pos"], count, options.seed)


def _measure_ours(
    checkpoint: "Checkpoint", options: Namespace, device: torch.device, is_recorded: bool
) -> Iterator[dict[str, Any]]:
    from vlachunk.bench.actions import benchmark_actions, format_action_rows
    from vlachunk.bench.policy_cost import measure_policy_cost
    from vlachunk.bench.recorded import recorded_requests
    from vlachunk.models.devices import resolve_dtype
    from vlachunk.policies.native.model import VlaModel
    from vlachunk.policies.native.vla import VlaPolicy

    config, dataset = checkpoint.config, None
    count, dtype = options.observations or _OBSERVATIONS, resolve_dtype(options.dtype or "float32")
    model = VlaModel(checkpoint, device, dtype, options.fixed_shapes)
    if is_recorded:
        requests = recorded_requests(count)
    else:
        from vlachunk.bench import requests as bench_requests

        if options.dataset:
            from vlachunk.training.dataset import Dataset

            dataset = Dataset(options.source, config.architecture.chunk_steps)
            dataset.require_layout(config)
            requests = bench_requests.from_dataset(dataset, count)
        else:
            policy = VlaPolicy(model)
            requests = bench_requests.from_scenes(policy, options.env, options.seed, count)
    unfixed = VlaModel(checkpoint, device, dtype, fixed_shapes=False) if options.fixed_shapes else None
    rows, actions = benchmark_actions(model, requests, options.seed, options.tolerance, unfixed)
    results = {"actions": rows, "policy_cost": measure_policy_cost(model)}
    print(format_action_rows(rows), end="\n\n")
    if dataset:
        error = results["action_error"] = bench_requests.action_error(dataset, config, actions)
        print(
            f"Mean error against the dataset's actions: {error['policy']:.3g}. Standing still has "
            f"{error['standing_still']:.3g}. A policy that does no better is easy to draft for.\n"
        )
    yield results


NATIVE = PolicyBench(_measure_native, decodes_tokens=True)
TOKENS = PolicyBench(_measure_tokens, decodes_tokens=True)
FLOW = PolicyBench(partial(_measure_stages, "vlachunk.bench.lerobot_modes:flow_modes"), False)
AS_IT_IS = PolicyBench(partial(_measure_stages, "vlachunk.bench.lerobot_modes:modes_as_it_is"), False)
