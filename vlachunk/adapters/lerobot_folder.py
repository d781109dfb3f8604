"""What a LeRobot policy's folder says of itself, read without LeRobot or torch."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from vlachunk.errors import CheckpointError
from vlachunk.policy.config import CONFIG_FILE, read_json
from vlachunk.types import ACTION, IMAGE_PREFIX, STATE, Training, with_margin

TOKEN_KINDS = ("pi0_fast", "nat_vla")  # those that the speculative core can decode
_STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}
_SCALING_STEPS = ("normalizer_processor", "unnormalizer_processor")
_RESIZING_SETTINGS = ("resize_imgs_with_padding", "image_resolution")

type _Statistics = dict[str, np.ndarray]  # by "feature.statistic"


@dataclass(frozen=True)
class LeRobotFolder:
    kind: str
    cameras: dict[str, tuple[int, int, int]]  # name: height, width, 3
    camera_keys: dict[str, str]  # name: the policy's feature
    chunk_steps: int
    rate_hz: float | None
    training: Training


def is_lerobot_policy(folder: Path) -> bool:
    config = read_json(folder / CONFIG_FILE)
    return isinstance(config, dict) and "input_features" in config and config.get("type") != "vlachunk"


def read_lerobot_folder(folder: Path) -> LeRobotFolder:
    config = read_json(folder / CONFIG_FILE)
    try:
        return _read(folder, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{folder} has type {config.get('type')!r}, but is not a LeRobot chunking policy: {error!r}."
        ) from error


def _read(folder: Path, config: Any) -> LeRobotFolder:
    inputs = config["input_features"]
    if others := [key for key, each in inputs.items() if each["type"] != "VISUAL" and key != STATE]:
        raise CheckpointError(
            f"The policy in {folder} needs {others}; a robot gives joints and cameras only."
        )
    before, after = (read_json(folder / f"policy_{name}processor.json")["steps"] for name in ("pre", "post"))
    renames = {
        source: target
        for step in before
        if step.get("registry_name") == "rename_observations_processor"
        for source, target in step["config"]["rename_map"].items()
    }
    images = [key for key, each in inputs.items() if each["type"] == "VISUAL" and "empty_camera" not in key]
    scales, action_scales = _statistics(folder, before), _statistics(folder, after)
    if renames:  # a fine-tuned model still lists those of its base's cameras that its dataset lacked
        images = [key for key in images if key in renames.values() or f"{key}.mean" in scales] or images
    _require_statistics(folder, before, scales, [STATE, *images])
    _require_statistics(folder, after, action_scales, [ACTION])

    dataset = _dataset_info(folder)
    state_size = inputs[STATE]["shape"][0] if STATE in inputs else 0
    action_size = config["output_features"][ACTION]["shape"][0]
    # These statistics are then of offsets, and say nothing of where a joint may go.
    is_relative = any(
        "relative" in str(step.get("registry_name")) and step["config"].get("enabled") for step in before
    )
    names = {key: dataset.get("features", {}).get(key, {}).get("names") for key in (STATE, ACTION)}
    training = Training(
        state_size,
        action_size,
        state_keys=_keys(names[STATE], state_size),
        action_keys=_keys(config.get("action_feature_names") or names[ACTION], action_size),
        state_range=_range(scales, STATE, state_size),
        action_range=None if is_relative else _range(action_scales, ACTION, action_size),
        resizes=any(config.get(name) for name in _RESIZING_SETTINGS),
        renames={camera_name(source): camera_name(target) for source, target in renames.items()},
        history=config.get("n_obs_steps", 1),
    )
    shapes = {camera_name(key): inputs[key]["shape"] for key in images}
    return LeRobotFolder(
        config["type"],
        {name: (height, width, channels) for name, (channels, height, width) in shapes.items()},
        {camera_name(key): key for key in images},
        config.get("n_action_steps") or config["chunk_size"],
        dataset.get("fps"),
        training,
    )


def camera_name(key: str) -> str:
    return key.removeprefix(IMAGE_PREFIX).removeprefix("observation.")


def _keys(names: Any, size: int) -> tuple[str, ...] | None:
    """Older datasets leave ".pos" out."""
    if not isinstance(names, list) or len(names) != size:
        return None
    return tuple(name if "." in name or "delta" in name else f"{name}.pos" for name in names)


def _statistics(folder: Path, steps: list[Any]) -> _Statistics:
    found: _Statistics = {}
    for step in steps:
        if step.get("registry_name") in _SCALING_STEPS and step.get("state_file"):
            path = folder / step["state_file"]
            try:
                with safe_open(path, "numpy") as file:
                    found |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"The statistics in {path} are missing or damaged: {error}") from error
    return found


def _require_statistics(folder: Path, steps: list[Any], found: _Statistics, keys: list[str]) -> None:
    """LeRobot would skip the scaling of a feature that has none."""
    for settings in (step["config"] for step in steps if step.get("registry_name") in _SCALING_STEPS):
        for key in (key for key in keys if key in settings["features"]):
            mode = settings["norm_map"].get(settings["features"][key]["type"])
            for name in (f"{key}.{statistic}" for statistic in _STATISTICS.get(mode, ())):
                if name not in found or not np.isfinite(found[name]).all():
                    raise CheckpointError(f"The policy in {folder} lacks finite statistics for {name}.")


def _range(found: _Statistics, key: str, size: int) -> np.ndarray | None:
    def pair(*names: str) -> list[np.ndarray] | None:
        arrays = [found.get(f"{key}.{name}", np.empty(0)) for name in names]
        return arrays if size and all(a.shape == (size,) and np.isfinite(a).all() for a in arrays) else None

    if ends := pair("min", "max"):
        return with_margin(ends[0], ends[1], 0.1)
    if ends := pair("q01", "q99"):
        return with_margin(ends[0], ends[1], 0.25)
    if moments := pair("mean", "std"):
        return with_margin(moments[0] - 3 * moments[1], moments[0] + 3 * moments[1], 1 / 6)
    return None


def _dataset_info(folder: Path) -> dict[str, Any]:
    """Most checkpoints name neither their joints nor their rate. Their dataset does, if it is at hand."""
    try:
        dataset = json.loads((folder / "train_config.json").read_bytes())["dataset"]
        home = os.environ.get("HF_LEROBOT_HOME") or Path(
            os.environ.get("HF_HOME", "~/.cache/huggingface"), "lerobot"
        )
        root = Path(dataset.get("root") or Path(home, dataset["repo_id"])).expanduser()
        return dict(json.loads((root / "meta" / "info.json").read_bytes()))
    except (AttributeError, KeyError, OSError, TypeError, ValueError):
        return {}
