"""What a policy says of the robot that it was trained on. It is known without torch or the weights."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from vlachunk.errors import InputError
from vlachunk.types import Observation, require_instruction

type Shape = tuple[int, ...]

USUAL_RATE_HZ = 30.0  # for a policy that does not state its own
_MOST = {
    "state_size": 65_536,
    "action_size": 4096,
    "chunk_steps": 10_000,
    "history": 1000,
    "history_stride": 1000,
}
_MOST_PIXEL_BYTES = 2**29  # in one observation
_MOVE_WORDS = {"vel", "velocities", "speed", "qvel", "dq"}
# These also name positions, as in "throttle.pos", so they count only where nothing says so.
_LIKELY_MOVE_WORDS = {"remote", "throttle", "thrust", "rpm", "vx", "vy", "vz", "dx", "dy", "dz"}
_POSITION_WORDS = {"pos", "position", "q", "qpos", "angle"}


class JointKind(Enum):
    POSITION = "position"
    GRIPPER = "gripper"
    MOVE = "move"  # a velocity or a difference, which is zero at rest
    UNKNOWN = "unknown"


@dataclass(frozen=True, eq=False)
class PolicySpec:
    """None is what the policy does not say."""

    state_size: int | None = None
    action_size: int | None = None
    state_keys: Sequence[str] | None = None
    action_keys: Sequence[str] | None = None
    state_range: np.ndarray | None = None  # [2, state_size]: lowest and highest, with a margin
    action_range: np.ndarray | None = None  # [2, action_size]
    max_step: np.ndarray | None = None  # [action_size], from one tick's action to the next
    differences: Sequence[bool] | None = None  # [action_size]: which actions are moves, not positions
    cameras: Mapping[str, Shape] = field(default_factory=dict)  # height, width, 3
    resizes: bool = False  # whether the policy takes frames of any size
    renames: Mapping[str, str] = field(default_factory=dict)  # from the dataset's cameras to the policy's
    first_views: Mapping[str, np.ndarray] = field(default_factory=dict)  # thumbnails, as episodes start
    rate_hz: float | None = None
    chunk_steps: int | None = None
    history: int = 1  # observations that a request needs, the present one included
    history_stride: int = 1  # ticks between them
    reads_task: bool = True

    def __post_init__(self) -> None:
        for name, most in _MOST.items():
            if (value := getattr(self, name)) and value > most:
                raise InputError(f"The policy's {name} is {value}; the limit is {most}.")
        if (size := sum(map(math.prod, self.cameras.values()))) > _MOST_PIXEL_BYTES:
            raise InputError(f"The policy's cameras take {size} bytes; the limit is {_MOST_PIXEL_BYTES}.")

    def joint_kinds(self, keys: Sequence[str]) -> list[JointKind]:
        """For the robot's own keys, in the policy's order."""
        moves = [False] * len(keys) if self.differences is None else self.differences
        kinds = []
        for key, own_key, is_move in zip(keys, self.action_keys or keys, moves, strict=True):
            kind = JointKind.MOVE if is_move else kind_by_name(key)
            # Without ".pos", which a checkpoint's joints get whether or not they had it.
            kinds.append(kind_by_name(joint_name(own_key)) if kind is JointKind.UNKNOWN else kind)
        return kinds

    def require_task(self, task: object) -> None:
        if self.reads_task or not isinstance(task, str) or task.strip():
            require_instruction(task)

    def stand_in_observation(self) -> Observation:
        """Grey frames, and the middle of the trained range."""
        state = np.zeros(self.state_size or 0) if self.state_range is None else self.state_range.mean(0)
        pixels = {name: np.full(shape, 128, np.uint8) for name, shape in self.cameras.items()}
        return {"pixels": pixels, "agent_pos": state.astype(np.float32)}


def numbered_joints(count: int | None) -> list[str]:
    """For messages about joints that have no names."""
    return [f"joint {index}" for index in range(count or 0)]


def joint_key(joint: str) -> str:
    """LeRobot's key for one of a checkpoint's joints."""
    return joint if joint.endswith(".vel") else f"{joint}.pos"


def joint_name(key: str) -> str:
    """What a joint is matched by, since datasets and robots differ in whether they write ".pos"."""
    return key.removesuffix(".pos")


def listed_names(names: Any, count: int) -> tuple[str, ...] | None:
    """A dataset's names for a vector, however it nests them. None unless they name each value once."""
    for flat in (_flattened(names, prefixes=False), _flattened(names, prefixes=True)):
        if len({joint_name(name) for name in flat}) == len(flat) == count:
            return tuple(flat)
    return None


def _flattened(names: Any, prefixes: bool) -> list[str]:
    """`prefixes` tells apart groups that repeat one another's names, as two arms may."""
    if isinstance(names, list | tuple):
        return [name for each in names for name in _flattened(each, prefixes)]
    if not isinstance(names, Mapping):
        return [] if names is None else [str(names)]
    if all(isinstance(place, int) for place in names.values()):
        return sorted(names, key=names.__getitem__)
    if all(str(place).isdecimal() for place in names):
        return _flattened([names[place] for place in sorted(names, key=int)], prefixes)
    groups = {group: _flattened(each, prefixes) for group, each in names.items()}
    return [
        f"{group}_{name}" if prefixes and name != group else name
        for group, members in groups.items()
        for name in members or [group]
    ]


def with_margin(low: np.ndarray, high: np.ndarray, share: float) -> np.ndarray:
    """A range [2, joints], wider at each end by a share of its span, or a little if a joint never moved."""
    margin = share * np.maximum(high - low, np.median(high - low) / 4)
    return np.stack([low - margin, high + margin]).astype(np.float32)


def kind_by_name(key: str) -> JointKind:
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower()))
    if words & _MOVE_WORDS or "delta" in key.lower() or "velocity" in key.lower():
        return JointKind.MOVE
    if "gripper" in key.lower():
        return JointKind.GRIPPER
    if words & _POSITION_WORDS:
        return JointKind.POSITION
    return JointKind.MOVE if words & _LIKELY_MOVE_WORDS else JointKind.UNKNOWN
