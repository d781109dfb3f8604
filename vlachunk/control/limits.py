"""Every command passes here. It stays in range, and within a step of the last one or of the measured pose."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from vlachunk.errors import InputError
from vlachunk.observations import read_only, read_state
from vlachunk.spec import USUAL_RATE_HZ, PolicySpec, joint_name
from vlachunk.types import Reading

MAX_FPS = 10_000
_SAME_RATE = 0.01  # as 29.97 Hz is to 30
_USUAL_MAX_AGE_S = 5.0
_CHUNK_AGES = 1.5  # one to be played, and the half in which it must arrive
_DISPLACED_STEPS = 2  # a joint that strays by so many has been moved by someone else
_CALMING = 0.9  # of a widened tolerance, at each command
_MOST_LEAD_S = 1 / 3  # how far a command may run ahead of a blocked joint, at its speed limit
_LEAST_LEAD_STEPS = 3
_LEAST_HOMING_S = 2.0
_EASING_SHARE = 0.5  # of the speed limit
_EASED_PEAK_SPEED = math.pi / 2  # against an even one


@dataclass(frozen=True, kw_only=True)
class Safety:
    """Joints are named as the robot names them, with or without ".pos", and values are in its units.

    A limit that is not given comes from the policy's training and the robot's calibration.
    """

    limits: Mapping[str, Sequence[float]] = field(default_factory=dict)  # joint: lowest, highest
    max_step: float | Mapping[str, float] | None = None  # in one tick
    differences: Sequence[str] | None = None  # joints whose actions are velocities or changes
    max_age_s: float | None = None  # of the observation behind an action. None: 5, or enough for a long chunk
    policy_timeout_s: float = 10.0  # with no action to send
    robot_timeout_s: float = 2.0  # for one reading or command
    return_to_start: bool | None = None  # None: for a LeRobot robot that the run is about to disconnect
    refuse_untrained_state: bool = True  # at the start
    refuse_untrained_rate: bool = True
    max_failed_reads: int = 5  # in a row, each a held tick; one more is a fault. Likewise for commands
    hold_on_frozen_camera: bool = True

    def __post_init__(self) -> None:
        for name in ("policy_timeout_s", "robot_timeout_s"):
            require_positive(name, getattr(self, name), finite=False)
        if self.max_age_s is not None:
            require_positive("max_age_s", self.max_age_s, finite=False)
        if not isinstance(self.max_failed_reads, Integral) or self.max_failed_reads < 0:
            raise InputError(f"max_failed_reads must be a whole number, not {self.max_failed_reads!r}.")
        steps = self.max_step.values() if isinstance(self.max_step, Mapping) else [self.max_step]
        for step in [] if self.max_step is None else steps:
            require_positive("max_step", step, finite=False)
        if isinstance(self.differences, str):
            raise InputError(f"differences must be a list of joints, not the string {self.differences!r}.")
        if not isinstance(self.limits, Mapping):
            raise InputError(f"limits must map joints to [lowest, highest], unlike {self.limits!r}.")
        for joint, pair in self.limits.items():
            ends = list(pair) if hasattr(pair, "__iter__") else []
            if len(ends) != 2 or not all(map(_is_number, ends)) or not ends[0] <= ends[1]:
                raise InputError(f"The limits of {joint!r} must be [lowest, highest], not {pair!r}.")
        for what, joints in (("limits", self.limits), ("max_step", self.max_step)):
            names = [joint_name(str(joint)) for joint in joints] if isinstance(joints, Mapping) else []
            if repeated := {name for name in names if names.count(name) > 1}:
                raise InputError(f"{what} names {', '.join(sorted(repeated))} twice.")

    def choose_rate(self, fps: float | None, policy: PolicySpec) -> float:
        fps = policy.rate_hz or USUAL_RATE_HZ if fps is None else fps
        require_positive("fps", fps)
        if fps > MAX_FPS:
            raise InputError(f"fps is {fps}; the limit is {MAX_FPS}.")
        if self.refuse_untrained_rate and not math.isclose(policy.rate_hz or fps, fps, rel_tol=_SAME_RATE):
            raise InputError(
                f"The policy was trained at {policy.rate_hz:g} Hz, so at {fps:g} Hz it would move at another "
                "speed. To run it so, pass --force, or `Safety(refuse_untrained_rate=False)`."
            )
        return fps

    def choose_max_age_s(self, fps: float, policy: PolicySpec) -> float:
        return self.max_age_s or max(_USUAL_MAX_AGE_S, _CHUNK_AGES * policy.replan_ticks / fps)


def require_positive(name: str, value: Any, finite: bool = True) -> None:
    if not _is_number(value) or not value > 0 or (finite and value == math.inf):
        raise InputError(f"{name} must be a {'finite ' * finite}number above 0, not {value!r}.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


class Unit(StrEnum):
    DEGREES = "degrees"
    PERCENT = "percent"  # of a calibrated range


@dataclass(frozen=True)
class Joint:
    """One of the policy's actions. Values are in the robot's unit, and no limit is an infinite one."""

    key: str  # by which the robot takes it
    measured_by: str | None  # the key of its reading
    is_move: bool  # a velocity or a difference, which is zero at rest, and not a position
    unit: Unit | None
    low: float = -math.inf
    high: float = math.inf
    max_step: float = math.inf  # in a tick. For a move, it is the size of the command
    has_given_range: bool = False  # by the user
    crawls: bool = False  # as nothing says how fast it may go


class Limited(NamedTuple):
    command: np.ndarray  # float32 [joints], read-only
    causes: Mapping[str, str] = MappingProxyType({})  # for each key that was cut, "position" or "step"


class Limiter:
    """For one run. It works on plain floats: after a tick's sleep, each NumPy call costs 20 us.

    A loaded servo rests short of its command, and a gripper squeezes that way. So in motion, a step counts
    from the last command. After a break, it counts from the measured pose, plus the gap that our own commands
    had opened.
    """

    def __init__(
        self, joints: Sequence[Joint], fps: float, pose: Sequence[float], home: Sequence[float] | None = None
    ) -> None:
        """Poses are [joints], and NaN where a joint is not measured. `home` defaults to `pose`."""
        _require_within_given_range(joints, pose)
        self.home = home or pose
        self.joints = tuple(map(_stretched, joints, pose, self.home))
        self.last: np.ndarray | None = None  # the command that stands
        self.fps = fps
        self._pose = pose
        self._gaps = [0.0] * len(pose)
        self._tolerances = [_DISPLACED_STEPS * joint.max_step for joint in self.joints]
        self._lead_steps = max(_LEAST_LEAD_STEPS, _MOST_LEAD_S * fps)
        self._before: list[float] = []  # where the last command stepped from
        self._is_restarting = True
        self._displaced = [False] * len(pose)  # from the last command, by more than it explains
        self._checks_range = any(joint.has_given_range for joint in self.joints)
        self._moves = [index for index, joint in enumerate(self.joints) if joint.is_move]

    @property
    def is_moving(self) -> bool:
        """Whether a velocity stands."""
        return bool(self._moves) and self.last is not None and bool(self.last[self._moves].any())

    @property
    def has_strayed(self) -> bool:
        """Whether a joint in motion is not where it was sent: it was pushed, or its reading is wrong."""
        return not self._is_restarting and any(self._displaced)

    @property
    def is_home(self) -> bool:
        pairs = zip(self.joints, self._origins(), self.home, strict=True)
        return not any(abs(now - home) > joint.max_step for joint, now, home in pairs if not joint.is_move)

    def inherit(self, standing: np.ndarray) -> None:
        """From an earlier run, whose velocities still stand. Positions start from the measured pose."""
        values = zip(self.joints, standing.tolist(), self._pose, strict=True)
        last = [last if joint.is_move or math.isnan(pose) else pose for joint, last, pose in values]
        self.last = read_only(np.array(last, np.float32))

    def measure(self, pose: Sequence[float]) -> None:
        self._pose = pose
        if self.last is not None:
            gaps = [abs(last - now) for last, now in zip(self.last.tolist(), pose, strict=True)]
            self._gaps = list(map(min, self._gaps, gaps))
            allowed = zip(gaps, self._gaps, self._tolerances, strict=True)
            self._displaced = [gap > own_gap + tolerance for gap, own_gap, tolerance in allowed]

    def restart(self) -> None:
        """There has been a break in the motion."""
        self._is_restarting = True

    def follow(self, action: np.ndarray) -> Limited:
        """The policy's action [joints], as far as it is allowed."""
        origins = self.starts()
        if self._checks_range:
            _require_within_given_range(self.joints, origins)
        self._is_restarting = False
        return self._step(origins, action.tolist())

    def hold(self) -> np.ndarray | None:
        """The command that keeps the robot where it is. None if it has had none, or someone has moved it."""
        if self.last is None:
            return None
        if not self.is_moving:
            self._before = self.last.tolist()
            return None if any(self._displaced) else self.last
        origins = self._origins()
        return self._step(origins, origins).command

    def way_home(self) -> Iterator[np.ndarray]:
        """A command for each tick. Moves are zero, and a joint that is not measured stays."""
        start = np.array(self.starts())
        way = np.nan_to_num(np.where([joint.is_move for joint in self.joints], 0, self.home - start))
        if not way.any():
            return
        ticks = self.easing_ticks(way, _LEAST_HOMING_S)
        for tick in range(1, ticks + 1):
            target = start + way * eased(tick / ticks)
            if np.isnan(target).any():  # a joint with no reading and no command yet
                return
            origins = self.starts()
            self._is_restarting = False
            yield self._step(origins, target.tolist()).command

    def easing_ticks(self, way: np.ndarray, least_s: float) -> int:
        """For a move by `way` [joints] to stay well within the speed limits."""
        least_ticks = max(abs(far) / joint.max_step for far, joint in zip(way, self.joints, strict=True))
        return math.ceil(max(least_s * self.fps, least_ticks * _EASED_PEAK_SPEED / _EASING_SHARE))

    def confirm(self, executed: np.ndarray) -> None:
        """What the robot's driver made of the last command."""
        self.last = read_only(executed)

    def lose(self) -> None:
        """The last command may not have arrived. Positions count as they were, and a move as standing."""
        assert self.last is not None
        values = zip(self.joints, self.last.tolist(), self._before, strict=True)
        doubtful = [
            (last or before) if joint.is_move else last if math.isnan(before) else before
            for joint, last, before in values
        ]
        self.last = read_only(np.array(doubtful, np.float32))

    def _origins(self) -> list[float]:
        """Where each joint stands. NaN if nothing says."""
        lasts = self._pose if self.last is None else self.last.tolist()
        values = zip(self.joints, lasts, self._pose, self._displaced, strict=True)
        return [
            0.0 if joint.is_move else pose if is_displaced and self._is_restarting else last
            for joint, last, pose, is_displaced in values
        ]

    def starts(self) -> list[float]:
        """What the next step of a motion counts from."""
        origins = self._origins()
        if not self._is_restarting:
            return origins
        return [
            origin if joint.is_move or math.isnan(pose) else min(max(origin, pose - gap), pose + gap)
            for joint, origin, pose, gap in zip(self.joints, origins, self._pose, self._gaps, strict=True)
        ]

    def _step(self, origins: list[float], targets: list[float]) -> Limited:
        lasts = origins if self.last is None else self.last.tolist()
        values = []
        causes = {}
        for index, (joint, origin, target) in enumerate(zip(self.joints, origins, targets, strict=True)):
            pose = math.nan if joint.is_move else self._pose[index]
            value = _limited(joint, origin, target, pose, self._lead_steps)
            if value != target and not math.isclose(value, target, rel_tol=1e-6):
                causes[joint.key] = "step" if joint.low < value < joint.high else "position"
            values.append(value)
            self._gaps[index] = math.inf if math.isnan(pose) else abs(value - pose)
            # A loaded joint sags anew at each start from its measured pose, and would sink if that went on.
            widened = self._tolerances[index] * (_CALMING if origin == lasts[index] else 2)
            self._tolerances[index] = max(widened, _DISPLACED_STEPS * joint.max_step)
        self._before = [
            last if joint.is_move else origin
            for joint, last, origin in zip(self.joints, lasts, origins, strict=True)
        ]
        self._pose = [math.nan] * len(values)  # until the next reading
        self._displaced = [False] * len(values)
        self.last = read_only(np.array(values, np.float32))
        return Limited(self.last, causes)


def eased(share: float) -> float:
    """How much of a way is done, after this share of its time."""
    return (1 - math.cos(math.pi * share)) / 2


def read_pose(reading: Reading, joints: Sequence[Joint]) -> list[float]:
    """[joints], rounded as commands are. NaN for a move, and for a joint that the robot does not measure."""
    keys = [None if joint.is_move else joint.measured_by for joint in joints]
    values = iter(read_state(reading, list(filter(None, keys))).tolist())
    return [next(values) if key else math.nan for key in keys]


def _limited(joint: Joint, origin: float, target: float, pose: float, lead_steps: float) -> float:
    """No limit forces a move, so each stretches to `origin`."""
    if math.isnan(origin):
        return min(max(target, joint.low), joint.high)
    low = max(joint.low, origin - joint.max_step)
    high = min(joint.high, origin + joint.max_step)
    if not math.isnan(pose):
        low = max(low, pose - lead_steps * joint.max_step)
        high = min(high, pose + lead_steps * joint.max_step)
    return min(max(target, min(low, origin)), max(high, origin))


def _stretched(joint: Joint, start: float, home: float) -> Joint:
    rests = [0.0] if joint.is_move else [start, home]
    return replace(joint, low=min(joint.low, *rests), high=max(joint.high, *rests))


def _require_within_given_range(joints: Sequence[Joint], pose: Sequence[float]) -> None:
    for joint, value in zip(joints, pose, strict=True):
        is_outside = value < joint.low or value > joint.high
        if is_outside and joint.has_given_range and not joint.is_move:
            nearest = min(max(value, joint.low), joint.high)
            if not math.isclose(value, nearest, rel_tol=1e-6):  # a command at the limit is rounded to float32
                raise InputError(
                    f"{joint.key} rests at {value:g}, outside its limits, {joint.low:g} to {joint.high:g}."
                )


def describe_untrained_state(state: np.ndarray, keys: Sequence[str], spec: PolicySpec) -> str | None:
    """What is amiss with a state [joints], if it lies outside what the policy was trained on."""
    if spec.state_range is None:
        return None
    low, high = spec.state_range
    outside = np.flatnonzero((state < low) | (state > high)).tolist()
    if not outside:
        return None
    listed = "; ".join(f"{keys[i]} is {state[i]:.3g}, not {low[i]:.3g} to {high[i]:.3g}" for i in outside)
    message = f"The robot's state is outside the range that the policy was trained on: {listed}."
    for convert, given, wanted in ((np.degrees, "radians", "degrees"), (np.radians, "degrees", "radians")):
        small = (np.abs(state if given == "radians" else spec.state_range)[..., outside] < 7).all()
        if small and ((convert(state) >= low) & (convert(state) <= high))[outside].all():
            return f"{message} The robot may be reporting {given} where the policy expects {wanted}."
    return message
