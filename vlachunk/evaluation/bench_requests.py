"""What a benchmark asks a policy about: its own episodes, or a dataset's frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from vlachunk.evaluation.random_frames import require_room
from vlachunk.policies.native.config import PolicyConfig
from vlachunk.sim import catalog
from vlachunk.training.dataset import Dataset
from vlachunk.training.held_out import Request, dataset_requests, scene_requests
from vlachunk.types import Policy

_MOST_FRAMES_APART = 4  # as the executor's requests are


def from_scenes(policy: Policy, envs: Sequence[str], seed: int, count: int) -> list[Request]:
    catalog.require_bundled(scenes := catalog.expand(envs))
    recorded = scene_requests(policy, scenes, seed, count)
    return list(tqdm(recorded, "recording", count, unit="observation", leave=False))


def from_dataset(dataset: Dataset, count: int) -> list[Request]:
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
