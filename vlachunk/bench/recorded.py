"""The bundled policy and frames of its scene, for a machine that has only torch and transformers."""

import json
from itertools import cycle, islice
from types import SimpleNamespace
from typing import Any

import numpy as np
from safetensors.torch import load_file

from vlachunk.files import bundled
from vlachunk.policies.native.layout import Layout
from vlachunk.policies.native.weights import Checkpoint, Draft
from vlachunk.sim.scenes import DEFAULT_POLICY
from vlachunk.types import Query


class _Unchecked(SimpleNamespace, Layout):
    """Settings as stored. Checking them would need pydantic, and the tests have done so."""


def bundled_checkpoint() -> Checkpoint:
    folder = bundled("policies", DEFAULT_POLICY)
    settings, draft = (
        json.loads((each / "config.json").read_bytes())["settings"] for each in (folder, folder / "draft")
    )
    later_settings: dict[str, Any] = {"difference_joints": (), "image_size": None, "backbone": None}
    settings["architecture"] = SimpleNamespace(**later_settings | settings["architecture"])
    settings["cameras"] = {name: tuple(shape) for name, shape in settings["cameras"].items()}
    config: Any = _Unchecked(**{"state_names": None, "backbone": None} | settings)
    draft_config: Any = SimpleNamespace(**draft)
    weights, draft_weights = (load_file(each / "model.safetensors") for each in (folder, folder / "draft"))
    return Checkpoint(config, weights, Draft(draft_config, draft_weights))


def recorded_requests(count: int) -> list[Query]:
    """The first 100 that `bench` records with seed 0, and then the same again."""
    with np.load(bundled("configs", "bench", f"{DEFAULT_POLICY}_frames.npz"), allow_pickle=False) as file:
        cameras = dict(file)
    states, tasks = cameras.pop("agent_pos"), cameras.pop("task")
    return [
        (
            {"pixels": {name: each[row] for name, each in cameras.items()}, "agent_pos": states[row]},
            str(tasks[row]),
        )
        for row in islice(cycle(range(len(states))), count)
    ]
