"""Random or recorded requests, and the bundled policy, for a machine with only torch and transformers."""

import json
from collections.abc import Mapping
from itertools import cycle, islice
from types import SimpleNamespace
from typing import Any

import numpy as np
from safetensors.torch import load_file

from vlachunk.errors import InputError
from vlachunk.files import Fields, bundled
from vlachunk.policies.native.model import Checkpoint, CheckpointDraft
from vlachunk.policies.native.tokenizer import JointLayout
from vlachunk.sim import DEFAULT_POLICY
from vlachunk.spec import Shape
from vlachunk.types import Query

_TASK = "Pick up the red cup and put it in the box."
_MAX_BYTES = 4 * 2**30


def random_requests(cameras: Mapping[str, Shape], state: np.ndarray, count: int, seed: int) -> list[Query]:
    """Return requests whose frames are noise, which costs as much to encode as a real scene."""
    require_room(count, cameras)
    rng = np.random.default_rng(seed)
    frames = (
        {name: rng.integers(256, size=shape, dtype=np.uint8) for name, shape in cameras.items()}
        for _ in range(count)
    )
    return [({"pixels": pixels, "agent_pos": state}, _TASK) for pixels in frames]


def require_room(count: int, cameras: Mapping[str, Shape]) -> None:
    if count * sum(map(np.prod, cameras.values())) > _MAX_BYTES:
        raise InputError(f"{count} such frames are over the limit of 4 GiB. Lower --observations.")


class _Unchecked(SimpleNamespace, JointLayout):
    """The stored settings, without validation, which would need pydantic."""


def bundled_checkpoint() -> Checkpoint:
    folder = bundled("policies", DEFAULT_POLICY)
    paths = folder / "config.json", folder / "draft" / "config.json"
    settings, draft = (json.loads(path.read_bytes())["settings"] for path in paths)
    later_settings: Fields = {"difference_joints": (), "image_size": None, "backbone": None}
    settings["architecture"] = SimpleNamespace(**later_settings | settings["architecture"])
    settings["cameras"] = {name: tuple(shape) for name, shape in settings["cameras"].items()}
    config: Any = _Unchecked(**{"state_names": None, "backbone": None} | settings)
    draft_config: Any = SimpleNamespace(**draft)
    weights, draft_weights = (
        load_file(source / "model.safetensors") for source in (folder, folder / "draft")
    )
    return Checkpoint(config, weights, CheckpointDraft(draft_config, draft_weights))


def recorded_requests(count: int) -> list[Query]:
    """Return the first 100 requests that `bench` records with seed 0, repeated as needed."""
    with np.load(bundled("configs", "bench", f"{DEFAULT_POLICY}_frames.npz"), allow_pickle=False) as file:
        cameras = dict(file)
    states = cameras.pop("agent_pos")
    tasks = cameras.pop("task")
    pixels = [{name: frames[row] for name, frames in cameras.items()} for row in range(len(states))]
    rows = islice(cycle(range(len(states))), count)
    return [({"pixels": pixels[row], "agent_pos": states[row]}, str(tasks[row])) for row in rows]
