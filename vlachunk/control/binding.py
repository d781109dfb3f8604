"""Which of a robot's joints and cameras feed which of a policy's, by name."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from vlachunk.errors import InputError, describe_unknown
from vlachunk.observations import is_joint_key
from vlachunk.spec import PolicySpec, joint_name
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
    states_by_name: bool = True

    @property
    def order_notice(self) -> str | None:
        """Joints that are matched by their order may be swapped, so the user is always told."""
        if not self.by_name and len(self.action_keys) > 1:
            return f"The policy has no names for these, so they go by order: {', '.join(self.action_keys)}."
        if not self.states_by_name and len(self.state_keys) > 1:
            return f"The policy does not name its state, so that goes by order: {', '.join(self.state_keys)}."
        return None


def bind(robot: Any, spec: PolicySpec, rename_map: Mapping[str, str] | None = None) -> Binding:
    return bind_features(robot.observation_features, robot.action_features, spec, rename_map)


def bind_features(
    features: Mapping[str, Any],
    action_keys: Collection[str],
    spec: PolicySpec,
    rename_map: Mapping[str, str] | None = None,
) -> Binding:
    """A policy that declares no joints or cameras takes all of the robot's, in the robot's order."""
    shapes = {name: tuple(shape) for name, shape in features.items() if isinstance(shape, tuple | list)}
    names = renamed([*features, *action_keys], rename_map or {})
    actions = {names[key]: key for key in action_keys}
    states = {names[key]: key for key in features if key not in shapes}
    cameras = {names[key]: key for key in shapes}
    for source, target in spec.renames.items():
        if source in cameras and target not in cameras:
            cameras[target] = cameras.pop(source)

    action_names = _spelled_as(actions, spec.action_keys or ())
    state_names = _spelled_as(states, spec.state_keys or spec.action_keys or ())
    states_by_name = bool(state_names) and spec.state_size in (None, len(state_names))
    if not action_names and not set(state_names) <= set(states):
        states_by_name = False  # a policy that names only its state may have numbered it
    differences = {
        "The robot does not take": [name for name in action_names if name not in actions],
        "The policy does not drive": [name for name in actions if action_names and name not in action_names],
        "The robot does not report": [name for name in state_names if states_by_name and name not in states],
    }
    if any(differences.values()):
        listed = " ".join(f"{what} {', '.join(names)}." for what, names in differences.items() if names)
        raise InputError(
            f"{listed} The policy drives {action_names}; the robot takes {list(actions)} "
            f"and reports {list(states)}. {_HOW_TO_RENAME}"
        )
    if not states_by_name:
        state_names = _sized("reports", states, spec.state_size)
    return Binding(
        [actions[name] for name in action_names or _sized("takes", actions, spec.action_size)],
        [states[name] for name in state_names],
        _cameras(spec.cameras, cameras, shapes, spec.resizes),
        shapes,
        bool(action_names),
        states_by_name,
    )


def _spelled_as(keys: Collection[str], names: Collection[str]) -> list[str]:
    by_name = {joint_name(key): key for key in keys}
    return [name if name in keys else by_name.get(joint_name(name), name) for name in names]


def find_joint(name: str, keys: Collection[str], kind: str = "joint") -> str:
    for key in (name, f"{name}.pos", joint_name(str(name))):
        if key in keys:
            return key
    raise InputError(describe_unknown(kind, name, keys))


def require_rename_map(rename_map: object) -> None:
    if not isinstance(rename_map, Mapping) or not all(
        isinstance(name, str) for pair in rename_map.items() for name in pair
    ):
        raise InputError(f"The rename map must map names to names, unlike {rename_map!r}.")


def renamed(keys: list[str], rename_map: Mapping[str, str]) -> dict[str, str]:
    """Each of the robot's keys, as the policy would call it."""
    require_rename_map(rename_map)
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
    for choice in (list(names), list(filter(is_joint_key, names)), []):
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
