"""What a policy says of the robot that it was trained on. It is known without torch or the weights."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from vlachunk.errors import InputError, require_choice
from vlachunk.types import ENVIRONMENT, SceneObservation

type Shape = tuple[int, ...]

DEFAULT_RATE_HZ = 30.0  # for a policy that does not state its own
MAX_FPS = 10_000
RATE_TOLERANCE = 0.01  # a share by which two rates may differ, as 29.97 Hz does from 30
REPLAN_TICKS = 4
MAX_CHUNK_STEPS = 10_000
_MAX_SIZES = {
    "state_size": 65_536,
    "environment_size": 65_536,
    "action_size": 4096,
    "chunk_steps": MAX_CHUNK_STEPS,
    "history": 1000,
    "history_stride": 1000,
}
_MAX_PIXEL_BYTES = 2**29  # in one observation
_VELOCITY_SUFFIXES = (".vel", "_velocity")
_POSITION_SUFFIXES = (".pos", ".q")
_GRIPPER = re.compile(r"grip|finger|jaw|thumb|(?<![a-z])(claw|index|middle|ring|pinky)(?![a-z])")
# Whether it is a delta.
_CONTROL_MODES = {"position": False, "eef_pose": False, "delta": True, "velocity": True}


@dataclass(frozen=True, eq=False)
class PolicySpec:
    """A policy's joints, cameras, ranges and rate. A field is None if the policy does not state it."""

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
    replan_ticks: int = REPLAN_TICKS  # the usual gap between requests
    is_audited: bool = False  # whether it has a draft for the robot to run, and audits that
    start_timeout_s: float = 0.0  # for its first chunk, if that may compile
    environment_size: int = 0  # the values of a simulator's `environment_state` that it reads

    def __post_init__(self) -> None:
        for name, limit in _MAX_SIZES.items():
            if (value := getattr(self, name)) and value > limit:
                raise InputError(f"The policy's {name} is {value}; the limit is {limit}.")
        if (size := sum(map(math.prod, self.cameras.values()))) > _MAX_PIXEL_BYTES:
            raise InputError(f"The policy's cameras take {size} bytes; the limit is {_MAX_PIXEL_BYTES}.")

    def dummy_observation(self) -> SceneObservation:
        """Return an observation with grey frames, and a state in the middle of the trained range."""
        state = np.zeros(self.state_size or 0) if self.state_range is None else self.state_range.mean(0)
        pixels = {name: np.full(shape, 128, np.uint8) for name, shape in self.cameras.items()}
        observation = SceneObservation(pixels=pixels, agent_pos=state.astype(np.float32))
        if self.environment_size:
            observation[ENVIRONMENT] = np.zeros(self.environment_size, np.float32)
        return observation


def is_velocity_key(key: str) -> bool:
    """Return whether a key's suffix says that it is a velocity."""
    return key.endswith(_VELOCITY_SUFFIXES)


def is_position_key(key: str) -> bool:
    return key.endswith(_POSITION_SUFFIXES)


def delta_keys_of(mode: str | Sequence[str] | None, keys: Sequence[str]) -> list[str] | None:
    """Return the keys that are velocities or changes. `mode` is one for all keys, or one for each."""
    if mode is None:
        return None
    modes = [mode] * len(keys) if isinstance(mode, str) else mode
    if len(modes) != len(keys):
        raise InputError(f"control_mode needs one mode, or one for each of {', '.join(keys)}, not {mode}.")
    for stated in modes:
        require_choice("control_mode", stated, _CONTROL_MODES)
    return [key for key, stated in zip(keys, modes, strict=True) if _CONTROL_MODES[stated]]


def position_key(joint: str) -> str:
    """Return LeRobot's key for a joint that is known to be a position."""
    return joint if is_velocity_key(joint) or is_position_key(joint) else f"{joint}.pos"


def joint_name(key: str) -> str:
    """Return a key without ".pos", which some datasets and robots write and others do not."""
    return key.removesuffix(".pos")


def listed_names(names: object, count: int) -> tuple[str, ...] | None:
    """Return a dataset's names for a vector, however it nests them, or None unless each value has one."""
    for flat in (_flattened(names, prefixes=False), _flattened(names, prefixes=True)):
        if len({joint_name(name) for name in flat}) == len(flat) == count:
            return tuple(flat)
    return None


def _flattened(names: object, prefixes: bool) -> list[str]:
    """Flatten nested names. `prefixes` tells apart groups that repeat the same names, as two arms may."""
    if isinstance(names, list | tuple):
        return [name for entry in names for name in _flattened(entry, prefixes)]
    if not isinstance(names, Mapping):
        return [] if names is None else [str(names)]
    if all(isinstance(place, int) for place in names.values()):
        return sorted(names, key=names.__getitem__)
    if all(str(place).isdecimal() for place in names):
        return _flattened([names[place] for place in sorted(names, key=int)], prefixes)
    groups = {group: _flattened(members, prefixes) for group, members in names.items()}
    return [
        f"{group}_{name}" if prefixes and name != group else name
        for group, members in groups.items()
        for name in members or [group]
    ]


def with_margin(low: np.ndarray, high: np.ndarray, share: float) -> np.ndarray:
    """Return a range [2, joints], widened at each end by a share of its span or of a typical span."""
    margin = share * np.maximum(high - low, np.median(high - low) / 4)
    return np.stack([low - margin, high + margin]).astype(np.float32)


def is_gripper(name: str) -> bool:
    """Return whether a joint's name is that of a gripper or a finger, which is meant to press on objects."""
    return bool(_GRIPPER.search(name.lower()))
