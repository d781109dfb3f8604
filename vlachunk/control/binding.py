"""Which of a robot's joints and cameras feed which of a policy's, by name."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from vlachunk.errors import InputError, describe_unknown
from vlachunk.spec import PolicySpec
from vlachunk.types import IMAGE_PREFIX

_HOW_TO_RENAME = """To match names, give a rename map: --rename_map='{"robot name": "policy name"}'."""


@dataclass(frozen=True)
class Binding:
    """The robot's own keys, in the policy's order."""

    action_keys: list[str]
    state_keys: list[str]
    cameras: dict[str, str]  # the policy's name: the robot's
    shapes: dict[str, tuple[int, ...]]  # of each of the robot's cameras
    by_name: bool  # False if the policy names no joints, so that they are in the robot's order


def bind(robot: Any, spec: PolicySpec, rename_map: Mapping[str, str] | None = None) -> Binding:
    """A policy that declares no joints or cameras takes all of the robot's, in the robot's order."""
    features = robot.observation_features
    shapes = {name: tuple(shape) for name, shape in features.items() if isinstance(shape, tuple | list)}
    names = _renamed([*features, *robot.action_features], rename_map or {})
    actions = {names[key]: key for key in robot.action_features}
    states = {names[key]: key for key in features if key not in shapes}
    cameras = {names[key]: key for key in shapes}
    for source, target in spec.renames.items():
        if source in cameras and target not in cameras:
            cameras[target] = cameras.pop(source)

    action_names = spec.action_keys or ()
    if action_names:
        state_names = spec.state_keys or action_names
        if spec.state_size not in (None, len(state_names)):
            state_names = _sized("reports", states, spec.state_size)
        if set(action_names) != set(actions) or not set(state_names) <= set(states):
            raise InputError(
                f"The policy drives {list(action_names)}, but the robot takes {list(actions)} "
                f"and reports {list(states)}. {_HOW_TO_RENAME}"
            )
    else:
        state_names = _sized("reports", states, spec.state_size)
    return Binding(
        [actions[name] for name in action_names or _sized("takes", actions, spec.action_size)],
        [states[name] for name in state_names],
        _cameras(spec.cameras, cameras, shapes, spec.resizes),
        shapes,
        by_name=bool(action_names),
    )


def find_joint(name: str, keys: Collection[str], kind: str = "joint") -> str:
    for key in (name, f"{name}.pos"):
        if key in keys:
            return key
    raise InputError(describe_unknown(kind, name, keys))


def _renamed(keys: list[str], rename_map: Mapping[str, str]) -> dict[str, str]:
    """Each of the robot's keys, as the policy would call it."""
    if not isinstance(rename_map, Mapping) or not all(
        isinstance(name, str) for pair in rename_map.items() for name in pair
    ):
        raise InputError(f"The rename map must map names to names, unlike {rename_map!r}.")
    names = {key: key for key in keys}
    for source, target in rename_map.items():
        key = find_joint(source.removeprefix(IMAGE_PREFIX), names, "name in the rename map")
        suffix = ".pos" if key.endswith(".pos") and "." not in target else ""
        names[key] = target.removeprefix(IMAGE_PREFIX) + suffix
    if len(set(names.values())) < len(names):
        raise InputError(f"The rename map gives two of the robot's parts one name: {list(names.values())}.")
    return names


def _sized(verb: str, names: Collection[str], size: int | None) -> list[str]:
    """All of them, or else those that LeRobot would record."""
    for choice in (list(names), [name for name in names if name.endswith((".pos", ".vel"))], []):
        if size in (None, len(choice)):
            return choice
    raise InputError(f"The policy has {size} joints, but the robot {verb} {len(names)}: {list(names)}.")


def _cameras(
    needed: Mapping[str, Any], cameras: dict[str, str], shapes: dict[str, Any], resizes: bool
) -> dict[str, str]:
    for name, shape in needed.items():
        if name not in cameras:
            raise InputError(
                f"The robot lacks the camera {name!r}. The policy needs {list(needed)}; "
                f"it has {list(cameras)}. {_HOW_TO_RENAME}"
            )
        if shapes[cameras[name]] != tuple(shape) and not resizes:
            raise InputError(
                f"The camera {name!r} has shape {shapes[cameras[name]]}, but the policy needs {shape}."
            )
    return {name: cameras[name] for name in needed or cameras}
