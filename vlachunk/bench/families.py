"""How `bench` times each family of policy, and on which requests."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import groupby

import numpy as np
import torch
from tqdm import tqdm

from vlachunk.bench.inputs import random_requests, require_room
from vlachunk.bench.int8_cost import format_int8_cost, measure_int8_cost
from vlachunk.bench.native import OBSERVATIONS, measure_actions
from vlachunk.bench.stages import BenchMode, benchmark_stages, format_stage_rows
from vlachunk.bench.timer import large_observations
from vlachunk.files import Fields
from vlachunk.models.devices import resolve_dtype
from vlachunk.policies.loading import LoadedPolicy
from vlachunk.policies.native.checkpoint import load_checkpoint
from vlachunk.policies.native.config import PolicyConfig
from vlachunk.policies.native.model import VlaModel
from vlachunk.policies.native.policy import VlaPolicy
from vlachunk.policies.options import Options
from vlachunk.sim import DEFAULT_SCENE
from vlachunk.sim.env import Simulation
from vlachunk.sim.scenes import expand_for_one_robot, find_scene
from vlachunk.spec import PolicySpec
from vlachunk.training.dataset import Dataset
from vlachunk.training.distill_tokens import dataset_requests, scene_requests
from vlachunk.types import Query

_MAX_FRAMES_APART = 4  # as the executor's requests are
_BUDGET_S = 180  # for timing a slow policy, unless the number of observations is given


def choose_measure(options: Namespace) -> tuple[Callable[[Namespace, torch.device], Iterator[Fields]], bool]:
    """Return how to time the policy, and whether it decodes tokens, which are timed on one thread."""
    policy = LoadedPolicy(options.policy, Options(trust_remote_code=options.trust_remote_code))
    measure = _MEASURES.get(policy.family.name, _measure_stages)
    return partial(measure, policy), measure in (_measure_native, _measure_tokens)


def _measure_native(policy: LoadedPolicy, options: Namespace, device: torch.device) -> Iterator[Fields]:
    checkpoint = load_checkpoint(policy.folder)
    config = checkpoint.config
    count = options.observations or OBSERVATIONS
    model = VlaModel(checkpoint, device, resolve_dtype(options.dtype or "float32"), options.fixed_shapes)
    if not options.dataset:
        played = scene_requests(VlaPolicy(model), expand_for_one_robot(options.env), options.seed, count)
        requests = list(tqdm(played, "recording", count, unit="observation", leave=False))
        yield measure_actions(checkpoint, device, model, requests, options)[0]
        return
    dataset = Dataset(options.source, config.architecture.chunk_steps)
    dataset.require_layout(config)
    results, actions = measure_actions(checkpoint, device, model, from_dataset(dataset, count), options)
    error = action_error(dataset, config, actions)
    print(
        f"Mean error against the dataset's actions: {error['policy']:.3g}. Standing still has "
        f"{error['standing_still']:.3g}. A policy that does no better is easy to draft for.\n"
    )
    yield results | {"action_error": error}


def _measure_tokens(policy: LoadedPolicy, options: Namespace, device: torch.device) -> Iterator[Fields]:
    from vlachunk.bench.lerobot import benchmark_tokens, format_token_rows

    requests = requests_for(policy.spec, options, options.observations or OBSERVATIONS)
    rows = benchmark_tokens(policy.folder, loading_options(options, device), requests, options.seed)
    print(format_token_rows(rows), end="\n\n")
    yield {"token_policy": rows}


def _measure_stages(policy: LoadedPolicy, options: Namespace, device: torch.device) -> Iterator[Fields]:
    from vlachunk.bench.lerobot import compare_modes, int8_mode

    requests = requests_for(policy.spec, options, large_observations(options, device))
    loading = loading_options(options, device)
    compared = compare_modes(policy.folder, loading)
    budget_s = math.inf if options.observations else _BUDGET_S
    exact = next((mode for mode in compared.modes if mode.label.startswith("exact")), None)
    int8 = int8_mode(policy.folder, loading) if exact and "int8" in policy.family.dtypes else None
    modes = [*compared.modes, int8] if int8 else compared.modes
    rows = benchmark_stages(modes, requests, options.seed, device, policy.spec.replan_ticks, budget_s)
    print(f"\n{format_stage_rows(rows)}\n")
    yield {"lerobot_policy": rows}
    if exact and int8:
        cost = measure_int8_cost(exact.predict, int8.predict, policy.spec, requests, options.seed)
        print(format_int8_cost(cost), end="\n\n")
        yield {"int8_cost": cost}
    if compared.profile:
        yield {"policy_cost": compared.profile(requests[0])}


def _measure_exported(policy: LoadedPolicy, options: Namespace, device: torch.device) -> Iterator[Fields]:
    requests = requests_for(policy.spec, options, large_observations(options, device))
    model = LoadedPolicy(policy.folder, Options(device=options.device)).load_model()
    modes = [BenchMode(f"exact, {model.backend_names}", model.session().predict, is_baseline=True)]
    rows = benchmark_stages(modes, requests, options.seed, torch.device("cpu"), policy.spec.replan_ticks)
    print(f"\n{format_stage_rows(rows)}\n")
    yield {"lerobot_policy": rows}


# Any other family is timed by stages.
_MEASURES = {"native": _measure_native, "tokens": _measure_tokens, "exported": _measure_exported}


def loading_options(options: Namespace, device: torch.device) -> Options:
    return Options(device=str(device), dtype=options.dtype, trust_remote_code=options.trust_remote_code)


def requests_for(spec: PolicySpec, options: Namespace, count: int) -> list[Query]:
    if options.dataset:
        return from_dataset(Dataset(options.source), count)
    if options.env != [DEFAULT_SCENE]:
        return from_first_frames(spec, options.env, options.seed, count)
    print("Timing on random frames. Give --dataset or --env for real ones.")
    dummy_batch = spec.dummy_observation()
    requests = random_requests(spec.cameras, dummy_batch["agent_pos"], count, options.seed)
    return [(dummy_batch | observation, task) for observation, task in requests]


def from_first_frames(spec: PolicySpec, envs: Sequence[str], seed: int, count: int) -> list[Query]:
    """Return the first frames of `count` episodes, for a policy that is too slow to play them."""
    require_room(count, spec.cameras)
    scenes = expand_for_one_robot(envs)
    requests = []
    for name, places in groupby(range(count), lambda at: scenes[at * len(scenes) // count]):
        with find_scene(name).make() as env:
            simulation = Simulation(env, list(spec.cameras))
            for place in places:
                simulation.reset(seed + place)
                requests.append((deepcopy(simulation.observe()), simulation.instruction or ""))
    return requests


def from_dataset(dataset: Dataset, count: int) -> list[Query]:
    frames = _frames(dataset, count)
    require_room(len(frames), dataset.cameras)
    return list(dataset_requests(dataset, frames))


def action_error(dataset: Dataset, config: PolicyConfig, actions: np.ndarray) -> Fields:
    """Return the mean absolute errors of actions [n, steps, joints], in the dataset's units."""
    numbers = [dataset.numbers(range(frame, frame + 1)) for frame in _frames(dataset, len(actions))]
    wanted = np.concatenate([values.chunks for values in numbers])
    still = np.stack([config.resting_pose(values.states[0]) for values in numbers])[:, None]
    errors = {"policy": np.abs(actions - wanted), "standing_still": np.abs(still - wanted)}
    return {
        **{name: float(error.mean()) for name, error in errors.items()},
        "by_joint": {
            joint: {name: float(error[..., index].mean()) for name, error in errors.items()}
            for index, joint in enumerate(config.joints)
        },
    }


def _frames(dataset: Dataset, count: int) -> range:
    return range(0, dataset.count, max(1, min(_MAX_FRAMES_APART, dataset.count // count)))[:count]
