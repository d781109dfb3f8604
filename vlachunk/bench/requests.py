"""What a benchmark asks a policy about: its own episodes, or a dataset's frames."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import groupby
from typing import Any

import numpy as np
from tqdm import tqdm

from vlachunk.bench.random_frames import require_room
from vlachunk.policies.native.config import PolicyConfig
from vlachunk.policies.native.vla import VlaPolicy
from vlachunk.sim.scenes import expand_for_one_robot, find_scene
from vlachunk.sim.simulation import Simulation
from vlachunk.spec import PolicySpec
from vlachunk.training.dataset import Dataset
from vlachunk.training.held_out import dataset_requests, scene_requests
from vlachunk.types import Query

_MOST_FRAMES_APART = 4  # as the executor's requests are


def from_scenes(policy: VlaPolicy, envs: Sequence[str], seed: int, count: int) -> list[Query]:
    recorded = scene_requests(policy, expand_for_one_robot(envs), seed, count)
    return list(tqdm(recorded, "recording", count, unit="observation", leave=False))


def from_first_frames(spec: PolicySpec, envs: Sequence[str], seed: int, count: int) -> list[Query]:
    """The first frames of as many episodes, for a policy that is too slow to play them."""
    require_room(count, spec.cameras)
    scenes, requests = expand_for_one_robot(envs), []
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


def action_error(dataset: Dataset, config: PolicyConfig, actions: np.ndarray) -> dict[str, Any]:
    """Mean absolute errors in the dataset's units, of actions [n, steps, joints] for `from_dataset`."""
    numbers = [dataset.numbers(range(frame, frame + 1)) for frame in _frames(dataset, len(actions))]
    wanted = np.concatenate([each.chunks for each in numbers])
    still = np.stack([config.resting_pose(each.states[0]) for each in numbers])[:, None]
    errors = {"policy": np.abs(actions - wanted), "standing_still": np.abs(still - wanted)}
    return {
        **{name: float(each.mean()) for name, each in errors.items()},
        "by_joint": {
            joint: {name: float(each[..., index].mean()) for name, each in errors.items()}
            for index, joint in enumerate(config.joints)
        },
    }


def _frames(dataset: Dataset, count: int) -> range:
    return range(0, dataset.count, max(1, min(_MOST_FRAMES_APART, dataset.count // count)))[:count]
