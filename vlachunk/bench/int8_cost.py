"""What int8 changes in a checkpoint's actions, beside what a camera's noise changes."""

from collections.abc import Sequence

import numpy as np
import torch

from vlachunk.bench.stages import Predict
from vlachunk.files import Fields
from vlachunk.observations import as_bytes, numbered_joints, read_inputs, scene_observation
from vlachunk.spec import PolicySpec, joint_name
from vlachunk.tables import format_rows
from vlachunk.types import Query, SceneObservation

_MAX_REQUESTS = 8


def with_camera_noise(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a uint8 image with normal noise added, whose standard deviation is one grey level."""
    return (image + rng.standard_normal(image.shape)).round().clip(0, 255).astype(np.uint8)


def measure_int8_cost(
    exact: Predict, int8: Predict, spec: PolicySpec, requests: Sequence[Query], seed: int
) -> list[Fields]:
    """Return, for each joint, the root mean square change in its actions, in its own units."""
    rng = np.random.default_rng(seed)

    def actions(predict: Predict, observation: SceneObservation, task: str) -> np.ndarray:
        torch.manual_seed(seed)
        return predict(observation, task).actions

    by_int8 = []
    by_noise = []
    for observation, task in requests[:_MAX_REQUESTS]:
        images, state = read_inputs(observation, spec)
        pixels = {name: as_bytes(image) for name, image in images.items()}
        clean = scene_observation(pixels, state, observation)
        noisy: SceneObservation = clean | {
            "pixels": {name: with_camera_noise(image, rng) for name, image in pixels.items()}
        }
        expected = actions(exact, clean, task)
        by_int8.append(actions(int8, clean, task) - expected)
        by_noise.append(actions(exact, noisy, task) - expected)
    names = map(joint_name, spec.action_keys or numbered_joints(spec.action_size))
    changes = (np.sqrt(np.square(np.concatenate(found)).mean(0)).tolist() for found in (by_int8, by_noise))
    return [
        {"joint": name, "int8": rounding, "camera_noise": noise}
        for name, rounding, noise in zip(names, *changes, strict=True)
    ]


def format_int8_cost(rows: Sequence[Fields]) -> str:
    columns = {
        "change in the actions": "{joint}",
        "from int8 (lossy)": "{int8:.2g}",
        "from one grey level of camera noise": "{camera_noise:.2g}",
    }
    return (
        f"{format_rows(rows, columns)}\n"
        "Each is a root mean square, in the joint's own units. Only real frames, from --dataset, show what "
        "a robot would see."
    )
