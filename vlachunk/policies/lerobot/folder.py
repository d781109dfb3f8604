"""What a LeRobot policy's folder says of itself, read without LeRobot or torch."""

import json
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from vlachunk.errors import CheckpointError
from vlachunk.files import Json, read_json
from vlachunk.hub import cached_datasets
from vlachunk.policies.folders import CONFIG_FILE
from vlachunk.spec import REPLAN_TICKS, PolicySpec, is_gripper, joint_name, listed_names, with_margin
from vlachunk.types import ACTION, ENVIRONMENT_COLUMN, STATE, camera_name

VLM_FOLDER = "vlm"  # in a SmolVLA that `train` wrote, what its `vlm_model_name` points to
DATASET_FILE = "dataset_info.json"  # the same policy's rate and joints
RENAMED_STEPS = {"delta_actions_processor": "relative_actions_processor"}  # since LeRobot 0.5.1
_STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}
_SCALING_STEPS = ("normalizer_processor", "unnormalizer_processor")
_NON_LANGUAGE_STEPS = (
    *_SCALING_STEPS,
    *(
        "rename_observations_processor",
        "to_batch_processor",
        "device_processor",
        "relative_actions_processor",
    ),
)
_LANGUAGE_SETTING = re.compile("vlm|qwen|(?<!con)text_|(?<!action_)tokenizer|language|prompt|instruction")
_RESIZING_SETTINGS = (
    *("resize_imgs_with_padding", "image_resolution", "resize_shape"),
    *("image_resize_shape", "resize_images_to"),
)
_HAS_FRAME_MEMORY = (
    "keeps a memory of every tick's frames, in step with its own actions, so it cannot think "
    "while the robot moves"
)
REFUSED_TYPES = dict.fromkeys(("lingbot_va", "longwam", "praxis"), _HAS_FRAME_MEMORY)

type _Statistics = dict[str, np.ndarray]  # by "feature.statistic"


@dataclass(frozen=True)
class LeRobotFolder:
    spec: PolicySpec
    camera_keys: dict[str, str]  # name: the policy's feature
    other_inputs: list[str]  # that the config lists, and that neither a robot nor a scene gives


def policy_type(folder: Path) -> str | None:
    """Return the folder's LeRobot type, or None if it is not one of LeRobot's policies."""
    config = read_json(folder / CONFIG_FILE)
    is_theirs = isinstance(config, dict) and "input_features" in config and config.get("type") != "vlachunk"
    return str(config.get("type")) if is_theirs else None


def has_processors(folder: Path) -> bool:
    return any(folder.glob("policy_p*processor.json"))


def read_lerobot_spec(folder: Path, overrides: Json | None = None) -> PolicySpec:
    return read_lerobot_folder(folder, overrides).spec


def read_lerobot_folder(folder: Path, overrides: Json | None = None) -> LeRobotFolder:
    config = read_json(folder / CONFIG_FILE) | (overrides or {})
    if why := REFUSED_TYPES.get(str(config.get("type"))):
        raise CheckpointError(f"A {config['type']} policy {why}. Run it with LeRobot's own commands.")
    if config.get("num_discrete_actions"):
        raise CheckpointError(
            f"This {config['type']} policy adds a discrete action, which its own postprocessor cannot scale."
        )
    if not has_processors(folder):
        raise CheckpointError(
            f"{folder} has no processor files, as in checkpoints from an older LeRobot. Migrate it with "
            f"`python -m vlachunk migrate {shlex.quote(str(folder))}`."
        )
    try:
        return _read(folder, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        changed = f", with {overrides}," if overrides else ""
        raise CheckpointError(
            f"The config of the {config.get('type')!r} policy in {folder}{changed} is not valid: {error!r}."
        ) from error


def _read(folder: Path, config: Json) -> LeRobotFolder:
    """Read the spec. A fine-tune's config lists its base's inputs, so the statistics decide what it needs."""
    inputs = config["input_features"]
    before, after = (read_json(folder / f"policy_{name}processor.json")["steps"] for name in ("pre", "post"))
    for step in before:
        step["registry_name"] = RENAMED_STEPS.get(step.get("registry_name"), step.get("registry_name"))
    renames = {
        source: target
        for step in before
        if step.get("registry_name") == "rename_observations_processor"
        for source, target in step["config"]["rename_map"].items()
    }
    scales = _statistics(folder, before)
    action_scales = _statistics(folder, after)
    dataset = _dataset_info(folder)
    images = _trained_cameras(config, renames, scales, dataset)
    has_tokenizer = any(step.get("registry_name") not in _NON_LANGUAGE_STEPS for step in before)
    reads_task = has_tokenizer or any(map(_LANGUAGE_SETTING.search, config))
    # Training lists each of the dataset's columns, whether or not the model reads it.
    reads_environment = ENVIRONMENT_COLUMN in inputs and not reads_task
    vectors = [STATE, ENVIRONMENT_COLUMN] if reads_environment else [STATE]
    _require_statistics(folder, before, scales, [*vectors, *images])
    _require_statistics(folder, after, action_scales, [ACTION])

    state_size = (_size(scales, STATE) or inputs[STATE]["shape"][0]) if STATE in inputs else 0
    action_size = config["output_features"][ACTION]["shape"][0]
    if any("pad_state" in str(step.get("registry_name")) for step in before):  # its statistics are padded too
        state_size = inputs[STATE]["shape"][0]
        scales = {name: scale[:state_size] for name, scale in scales.items() if scale.ndim}
        action_scales = {name: scale[:action_size] for name, scale in action_scales.items() if scale.ndim}
    state_range = _range(scales, STATE, state_size)
    action_range = _range(action_scales, ACTION, action_size)
    for step in before:
        if "relative" in str(step.get("registry_name")) and step["config"].get("enabled"):
            action_range = _absolute_range(step["config"], action_range, state_range)
    names = {key: dataset.get("features", {}).get(key, {}).get("names") for key in (STATE, ACTION)}
    cameras, other_names = _camera_names(images, renames)
    shapes = {name: inputs[key]["shape"] for key, name in cameras.items()}
    chunk_steps = _chunk_steps(config)
    # Only a flow policy can steer a chunk to join the last. Any other was validated by playing its own.
    joins_chunks = "rtc_config" in config and config["type"] != "pi0_fast"
    has_memory = config.get("use_visual_memory") or config.get("use_proprioceptive_memory")
    spec = PolicySpec(
        state_size,
        action_size,
        state_keys=listed_names(names[STATE], state_size),
        action_keys=listed_names(config.get("action_feature_names") or names[ACTION], action_size),
        state_range=state_range,
        action_range=action_range,
        cameras={name: (height, width, channels) for name, (channels, height, width) in shapes.items()},
        resizes=any(config.get(name) for name in _RESIZING_SETTINGS),
        renames=other_names,
        rate_hz=dataset.get("fps"),
        chunk_steps=chunk_steps,
        replan_ticks=min(REPLAN_TICKS, chunk_steps) if joins_chunks else chunk_steps,
        history=config["memory_frames"] if has_memory else config.get("n_obs_steps", 1),
        history_stride=config["memory_stride"] if has_memory else 1,
        reads_task=reads_task,
        environment_size=inputs[ENVIRONMENT_COLUMN]["shape"][0] if reads_environment else 0,
    )
    others = [key for key, feature in inputs.items() if feature["type"] != "VISUAL" and key not in vectors]
    return LeRobotFolder(spec, {name: key for key, name in cameras.items()}, others)


def _chunk_steps(config: Json) -> int:
    """Return the ticks for which `select_action` answers from one observation."""
    if config.get("n_action_repeats", 1) > 1:
        return config["n_action_repeats"]
    names = "n_action_steps", "action_chunk_size", "chunk_size"
    steps = next((config[name] for name in names if config.get(name) is not None), 1)
    if type(steps) is not int or steps < 1:
        raise ValueError(f"n_action_steps must be a whole number above 0, not {steps!r}")
    if config["type"] == "diffusion":  # whose horizon starts at its oldest observation
        return min(steps, config["horizon"] - config["n_obs_steps"] + 1)
    return steps


def _trained_cameras(config: Json, renames: dict[str, str], scales: _Statistics, dataset: Json) -> list[str]:
    """Return the camera slots that training filled, which may include one that is called empty."""
    slots = [key for key, feature in config["input_features"].items() if feature["type"] == "VISUAL"]
    named = [key for key in slots if "empty_camera" not in key]
    if not renames and "empty_cameras" not in config:  # such a policy cannot do without a camera
        return named
    measured = {name.rpartition(".")[0] for name in scales}
    for evidence in (measured, dataset.get("features", {}), renames):
        keys = {*evidence, *(renames[key] for key in evidence if key in renames)}
        if filled := [key for key in slots if key in keys]:
            return filled
    return named


def _size(found: _Statistics, key: str) -> int | None:
    names = (f"{key}.{statistic}" for pair in _STATISTICS.values() for statistic in pair)
    return next((found[name].shape[-1] for name in names if name in found and found[name].ndim), None)


def _camera_names(slots: list[str], renames: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the name of each camera slot, and the dataset's other names for them.

    If the dataset calls one camera by another's slot, only its names are used, so that none has two meanings.
    """
    if renames.keys() & slots:
        sources = {target: source for source, target in renames.items()}
        return {key: camera_name(sources.get(key, key)) for key in slots}, {}
    others = {camera_name(source): camera_name(target) for source, target in renames.items()}
    return {key: camera_name(key) for key in slots}, others


def _statistics(folder: Path, steps: list[Json]) -> _Statistics:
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


def _require_statistics(folder: Path, steps: list[Json], found: _Statistics, keys: list[str]) -> None:
    """Refuse a feature with no statistics, whose scaling LeRobot would skip."""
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


def _absolute_range(step: Json, actions: np.ndarray | None, states: np.ndarray | None) -> np.ndarray | None:
    """Return the range [2, joints] of a policy whose action statistics are of offsets from the state.

    A relative joint keeps to its trained states. A gripper also gets its offsets, by which it squeezes.
    """
    if actions is None or states is None or states.shape[1] < actions.shape[1]:
        return None
    ranges = states[:, : actions.shape[1]].copy()
    excluded = [str(word).lower() for word in step.get("exclude_joints") or () if word]
    for index, name in enumerate((step.get("action_names") or [])[: actions.shape[1]]):
        if any(word in str(name).lower() for word in excluded):  # as LeRobot matches them
            ranges[:, index] = actions[:, index]
        elif is_gripper(str(name)):
            ranges[:, index] += actions[:, index]
    return ranges


def _dataset_info(folder: Path) -> Json:
    """Return the training dataset's info, with the joints' names and the rate, if it is on this machine."""
    if (folder / DATASET_FILE).is_file():
        info = dict(read_json(folder / DATASET_FILE))
        for feature in info["features"].values():  # in these files, even a delta may end in ".pos"
            feature["names"] = list(map(joint_name, feature["names"]))
        return info
    try:
        dataset = json.loads((folder / "train_config.json").read_bytes())["dataset"]
        root = Path(dataset.get("root") or "").expanduser()
        if not (dataset.get("root") and os.access(root / "meta" / "info.json", os.R_OK)):
            root = cached_datasets(dataset["repo_id"])[0]  # it may have been trained on another machine
        return dict(json.loads((root / "meta" / "info.json").read_bytes()))
    except (AttributeError, LookupError, OSError, TypeError, ValueError):
        return {}
