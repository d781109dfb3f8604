"""The limiter. It keeps every command in range, and within a step of the last one or of the measured pose."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vlachunk.cameras import BASE
from vlachunk.control.binding import Binding, Joint
from vlachunk.control.clocks import Clock
from vlachunk.control.pose import Pose
from vlachunk.errors import InputError
from vlachunk.observations import RobotObservation, read_only

_MAX_LEAD_S = 1 / 3  # how far a command may run ahead of a blocked joint, at its speed limit
_MIN_LEAD_STEPS = 3
_SETTLING_S = 1.5  # after braking, for the joints to come to rest and show their sag
_MIN_HOMING_S = 2.0
_HOMING_TIMEOUT_S = 1.5  # without getting nearer
_HOME_TOLERANCES = 1.5
_HOMING_PROGRESS = 0.25  # in tolerances
_EASING_SHARE = 0.5  # of the speed limit
_EASED_PEAK_SPEED = math.pi / 2  # against an even one


class Limited(NamedTuple):
    command: np.ndarray  # float32 [joints], read-only
    causes: Mapping[str, str]  # for each key that was cut, "position" or "step"


class Limiter:
    """Turns actions into commands, for one episode.

    In motion, a step counts from the last command, because a real joint is always a little behind that.
    After a break, the robot is held where it was measured, and the next motion starts from there.
    """

    def __init__(
        self, binding: Binding, observation: RobotObservation, clock: Clock, home: dict[int, float] | None
    ) -> None:
        """`home` defaults to the observation's positions."""
        positions = observation.positions
        self.home = home or positions
        self.fps = binding.fps
        self.joints = tuple(
            _widened(joint, positions.get(index), self.home.get(index))
            for index, joint in enumerate(binding.joints)
        )
        self.pose = Pose(binding, observation)
        self.last: np.ndarray | None = None  # the command that is in force
        self.is_restarting = True
        self._clock = clock
        self._lead_steps = max(_MIN_LEAD_STEPS, _MAX_LEAD_S * self.fps)
        self._delta_joints = [index for index, joint in enumerate(self.joints) if joint.is_delta]
        self._values = [math.nan] * len(self.joints)  # of the last command
        self._before = self._values  # what stands if that command was lost
        self._was_lost = False
        self._held_at: dict[int, float] | None = None  # the pose at which the last break found the robot
        self._held_s = -math.inf
        self._is_held_blind = False  # so that it is only an estimate
        self._has_braked = False  # since then
        self._require_within_given_range()

    @property
    def is_moving(self) -> bool:
        """Whether the last command has a velocity that is not zero."""
        return self.last is not None and any(self._values[index] for index in self._delta_joints)

    @property
    def trusts_pose(self) -> bool:
        """Whether the robot may move. A motion can go on through a small doubt, but not start from one."""
        return self.pose.is_confirmed or not (self.is_restarting or self.pose.untrusted)

    @property
    def is_home(self) -> bool:
        return self.pose.is_confirmed and self.pose.distance_from(self.home) <= _HOME_TOLERANCES

    @property
    def is_settled(self) -> bool:
        """Whether a hold needs no more readings to keep the robot where it stopped."""
        is_still = not self._has_braked and self.pose.is_at_rest
        return is_still or self._clock.now() - self._held_s > _SETTLING_S

    def take_moved_joints(self) -> list[int]:
        """Return the joints that have moved since the last call, and `BASE` if a velocity is in force."""
        is_driven = any(
            abs(self._values[index]) > self.joints[index].tolerance for index in self._delta_joints
        )
        return self.pose.take_moved_joints() + ([BASE] if is_driven else [])

    def inherit(self, command_in_force: np.ndarray) -> None:
        """Take over an earlier episode's command, whose velocities are still in force."""
        measured = {index: tracker.position for index, tracker in self.pose.trackers.items()}
        self._set_last([measured.get(index, value) for index, value in enumerate(command_in_force.tolist())])

    def restart(self) -> None:
        """Note a break in the motion."""
        self.is_restarting = True
        self._held_at = self._held_at or None

    def follow(self, action: Sequence[float], is_leader: bool = False) -> Limited:
        """Return the command for an action [joints], as far as that is allowed. No limit forces a move."""
        if self.is_restarting:
            self._require_within_given_range()
        origins = self.starts()
        values = []
        causes = {}
        for index, (joint, origin, target) in enumerate(zip(self.joints, origins, action, strict=True)):
            low, high = joint.leader_range if is_leader else (joint.low, joint.high)
            value = self._limited(index, origin, min(max(target, min(low, origin)), max(high, origin)))
            if value != target and not math.isclose(value, target, rel_tol=1e-6):
                causes[joint.key] = "step" if low < value < high else "position"
            values.append(value)
        self.is_restarting = self.pose.is_fresh = False
        self._held_at = None
        self._has_braked = False
        return Limited(self._command(values, origins), causes)

    def describe_cut(self, key: str, cause: str, is_leader: bool) -> str:
        """Say which limit cut the last command for this joint, and where that limit came from."""
        index, joint = next((index, joint) for index, joint in enumerate(self.joints) if joint.key == key)
        value = self._values[index]
        tracker = self.pose.trackers.get(index)
        if cause == "position":
            low, high = joint.leader_range if is_leader else (joint.low, joint.high)
            name, end = ("lowest", low) if value - low < high - value else ("highest", high)
            limit = f"its {name} value, {end:.3g}, which comes from {joint.describe_range_origin(end)}"
        elif joint.has_fallback_limit:
            return (
                f"Nothing states the unit or range of {key}, so its step is limited to {joint.max_step:.3g}. "
                "Give --max-step, or `Safety(max_step=...)`."
            )
        elif tracker and abs(value - tracker.reading) > (self._lead_steps - 1) * joint.max_step:
            lead = self._lead_steps * joint.max_step
            return f"{key} is blocked or slow, so its commands were kept within {lead:.3g} of its reading."
        else:
            limit = f"its largest step, {joint.max_step:.3g} a tick, which comes from {joint.step_origin}"
        return f"An action for {key} was past {limit}, and was cut to it."

    def hold(self) -> np.ndarray | None:
        """Return the command that keeps the robot still. None if it has had none, or someone has moved it."""
        if self.last is None:
            return None
        is_displaced = self.pose.is_displaced
        can_see = self.pose.is_fresh and self.pose.is_confirmed
        can_improve = self._is_held_blind and can_see and not is_displaced
        values = self._values
        if self.is_restarting and (self._held_at is None or can_improve):
            self._held_s = self._clock.now()
            self._held_at = self.pose.estimate(self._held_s)
            self._is_held_blind = not can_see
            values = self._holding(self._held_at)
        elif is_displaced:
            self.is_restarting = True
            self._held_at = self._held_at or {}  # to hold the new pose could be to obey a wrong reading
        elif self._held_at:  # the sag may be known better by now
            arm = {index: at for index, at in self._held_at.items() if not self.joints[index].is_gripper}
            values = self._holding(arm)
        self._has_braked |= values != self._values
        if is_displaced and values == self._values and not (self.is_moving or self._was_lost):
            return None
        return self._command(self._with_zero_deltas(values), values)

    def homing_commands(self) -> Iterator[np.ndarray]:
        """Yield a command for each tick, until the robot is measured at home or stops getting nearer."""
        start = np.array(self.starts())
        if np.isnan(start).any() or not (self._home_command(start) - start).any():
            return
        ticks = self.easing_ticks(self._home_command(start) - start, _MIN_HOMING_S)
        tick = waited = 0
        nearest = math.inf
        while waited < _HOMING_TIMEOUT_S * self.fps:
            distance = self.pose.distance_from(self.home)
            if tick == ticks and self.is_home:
                return
            if tick < ticks and not self.pose.is_far_behind:
                tick += 1
                nearest = math.inf
            waited = 0 if distance < nearest - _HOMING_PROGRESS else waited + 1
            nearest = nearest if waited else distance
            target = start + (self._home_command(start) - start) * eased(tick / ticks)
            yield self.follow(target.tolist()).command

    def easing_ticks(self, distance: np.ndarray, min_s: float) -> int:
        """Return the ticks that keep a motion by `distance` [joints] well within the speed limits."""
        min_ticks = max(abs(far) / joint.max_step for far, joint in zip(distance, self.joints, strict=True))
        return math.ceil(max(min_s * self.fps, min_ticks * _EASED_PEAK_SPEED / _EASING_SHARE))

    def confirm(self, executed: list[float]) -> None:
        """Note what the robot's driver made of the last command."""
        if executed != self._values:
            self._set_last(executed)

    def lose(self) -> None:
        """Note that the last command may be lost. Positions count as unchanged, and velocities as sent."""
        doubtful = [
            (last or before) if joint.is_delta else last if math.isnan(before) else before
            for joint, last, before in zip(self.joints, self._values, self._before, strict=True)
        ]
        self._set_last(doubtful)
        self._was_lost = True

    def starts(self) -> list[float]:
        """Return what each joint's next step counts from. It is NaN if nothing says."""
        if not self.is_restarting:
            return self._with_zero_deltas(self._values)
        trackers = self.pose.trackers
        moved = [index for index, tracker in trackers.items() if tracker.has_moved or self.last is None]
        now_s = self._clock.now()
        return self._with_zero_deltas(
            self._holding({index: trackers[index].estimate(now_s) for index in moved})
        )

    def _holding(self, positions: dict[int, float]) -> list[float]:
        """Return the last command, changed to hold these joints at these positions."""
        values = list(self._values)
        for index, position in positions.items():
            command = self.pose.trackers[index].holding_command(position)
            values[index] = _within_given_range(self.joints[index], command)
        return values if values == self._values else np.array(values, np.float32).tolist()

    def _home_command(self, start: np.ndarray) -> np.ndarray:
        """Return the command for home. Deltas are zero, and a joint that is not measured stays at `start`."""
        command = start.copy()
        for index, position in self.home.items():
            command[index] = position + self.pose.trackers[index].sag
        return command

    def _limited(self, index: int, origin: float, target: float) -> float:
        """Limit the step from `origin`, and the lead over the measured position."""
        if math.isnan(origin):
            return target
        step = self.joints[index].max_step
        low = origin - step
        high = origin + step
        if self.pose.is_fresh and (tracker := self.pose.trackers.get(index)):
            low = min(max(low, tracker.reading - self._lead_steps * step), origin)
            high = max(min(high, tracker.reading + self._lead_steps * step), origin)
        return min(max(target, low), high)

    def _with_zero_deltas(self, values: list[float]) -> list[float]:
        values = list(values)
        for index in self._delta_joints:
            values[index] = 0.0
        return values

    def _command(self, values: list[float], origins: list[float]) -> np.ndarray:
        self._was_lost = False
        self._before = list(origins)
        for index in self._delta_joints:
            self._before[index] = 0.0 if self.last is None else self._values[index]
        return self.last if values == self._values and self.last is not None else self._set_last(values)

    def _set_last(self, values: list[float]) -> np.ndarray:
        self.last = read_only(np.array(values, np.float32))
        self._values = self.last.tolist()
        for index, tracker in self.pose.trackers.items():
            tracker.set_command(self._values[index])
        return self.last

    def _require_within_given_range(self) -> None:
        for tracker in self.pose.trackers.values():
            joint = tracker.joint
            if abs(tracker.position - _within_given_range(joint, tracker.position)) > joint.max_sag:
                limits = f"{joint.low:g} to {joint.high:g}"
                raise InputError(f"{joint.key} rests at {tracker.position:g}, outside its limits, {limits}.")


def eased(share: float) -> float:
    """Return the share of a motion that is done after this share of its time."""
    return (1 - math.cos(math.pi * share)) / 2


def _within_given_range(joint: Joint, value: float) -> float:
    return min(max(value, joint.low), joint.high) if joint.has_given_range else value


def _widened(joint: Joint, start: float | None, home: float | None) -> Joint:
    """Widen a range that the user did not give, so that the robot can stay where it starts, and go home."""
    if joint.has_given_range:
        return joint
    rests = [0.0] if joint.is_delta else [position for position in (start, home) if position is not None]
    low, high = joint.leader_range
    leader_range = min([low, *rests]), max([high, *rests])
    low, high = min([joint.low, *rests]), max([joint.high, *rests])
    return replace(joint, low=low, high=high, leader_range=leader_range)
