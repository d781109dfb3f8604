"""A robot that is known only by the observations that a `Controller`'s caller brings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vlachunk.control.binding import Binding, bind_features, renamed
from vlachunk.errors import InputError
from vlachunk.observations import is_joint_key, split_observation
from vlachunk.spec import JointKind, PolicySpec, joint_name, kind_by_name
from vlachunk.types import Observation


class OwnRobot:
    def __init__(
        self, spec: PolicySpec, joints: Sequence[str] | None, rename_map: Mapping[str, str] | None
    ) -> None:
        self._spec, self._rename_map = spec, dict(rename_map or {})
        self._by_order: dict[str, str] = {}  # for joints that share no name with the policy's
        self._joints = None if joints is None else list(joints)
        self._state_keys: list[str] | None = None  # for a state that comes as a vector
        self._reading_key = ""  # one by which a robot's own reading is known at a glance
        if joints is None:
            return
        names = [joint_name(each) for each in joints if isinstance(each, str)]
        if isinstance(joints, str) or not names or len(set(names)) != len(self._joints or ()):
            raise InputError(f"joints must be a list of different names, not {joints!r}.")
        size = len(spec.action_keys or ()) or spec.action_size
        if size not in (None, len(names)):
            raise InputError(f"The policy drives {size} joints, but joints has {len(names)}: {self._joints}.")
        if spec.action_keys and set(names).isdisjoint(
            map(joint_name, [*spec.action_keys, *self._rename_map])
        ):
            self._by_order = dict(zip(joints, spec.action_keys, strict=True))
            self._rename_map |= self._by_order

    def read(self, observation: Observation) -> dict[str, Any]:
        """As a LeRobot robot would give it."""
        is_known = isinstance(observation, dict) and self._reading_key in observation
        if is_known or (parts := split_observation(observation)) is None:
            self._reading_key = self._reading_key if is_known else next(iter(observation))
            return observation
        pixels, state = parts
        keys = self._state_keys or self._name_state(len(state), list(pixels))
        if len(state) != len(keys):
            raise InputError(f"The state has {len(state)} values, but needs {len(keys)}: {', '.join(keys)}.")
        self._state_keys = keys
        return dict(zip(keys, state.tolist(), strict=True)) | pixels

    def bind(self, reading: Mapping[str, Any]) -> Binding:
        arrays = {key: np.asarray(value) for key, value in reading.items()}
        features = {
            key: each.shape or float
            for key, each in arrays.items()
            if each.ndim != 1 and each.dtype.kind in "buif"
        }
        binding = bind_features(features, self._action_keys(list(features)), self._spec, self._rename_map)
        return replace(binding, by_name=binding.by_name and not self._by_order)

    def _action_keys(self, seen: Sequence[str]) -> list[str]:
        """Those given, or else the policy's, spelled as the robot is likely to."""
        if self._joints:
            return self._joints
        own = {joint_name(target): source for source, target in self._rename_map.items()}
        spelled = {joint_name(key): key for key in seen}
        keys = [own.get(joint_name(key), _as_trained(key)) for key in self._spec.action_keys or ()]
        keys = [spelled.get(joint_name(key), key) for key in keys] or list(filter(is_joint_key, seen))
        if not keys:
            raise InputError("The policy does not name its joints, so give their keys as joints=[...].")
        return keys

    def _name_state(self, count: int, cameras: list[str]) -> list[str]:
        """A vector is in the policy's order. Where it measures a joint, it gets that joint's key."""
        spec, joints = self._spec, self._action_keys(())
        own = {joint_name(name): key for key, name in renamed([*joints, *cameras], self._rename_map).items()}
        keys = [own.get(joint_name(key), key) for key in spec.state_keys or spec.action_keys or joints]
        size = spec.state_size if spec.state_size is not None else len(keys) if spec.action_keys else count
        return keys if len(keys) == size else [f"state_{index}" for index in range(size)]


def _as_trained(key: str) -> str:
    """A checkpoint's joints all come with ".pos", which these cannot have had."""
    name = joint_name(key)
    return name if "." in name or kind_by_name(name) is JointKind.MOVE else key
