"""Takeovers by a leader arm or any teleoperator. A thread talks to it, so that no tick waits."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from vlachunk import hardware
from vlachunk.control.background import notify, start_thread
from vlachunk.control.binding import MAX_RADIANS, Joint
from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.control.limits import Limiter, eased
from vlachunk.control.safety import Safety
from vlachunk.errors import InputError, RobotError
from vlachunk.observations import finite_array
from vlachunk.spec import is_position_key, joint_name

_LEADER_EASING_S = 2.0  # at least, like the next
_FOLLOWER_EASING_S = 1.0
_STALE_S = 0.25  # for which a reading may move the robot
_STALE_TICKS = 3  # or these, at a slow rate
_READINGS_A_TICK = 2
_RELEASE_TRIES = 5
_RELEASE_TIMEOUT_S = 2.0
_MIN_DEGREES = 20.0  # that cannot be taken for radians


class Leader:
    """A teleoperator, which is connected if need be, until `close`."""

    def __init__(self, device: hardware.Teleoperator) -> None:
        if missing := hardware.missing_members(device, ("action_features", "is_connected", "get_action")):
            raise InputError(
                f"A leader needs LeRobot's interface, but {device!r} lacks {', '.join(missing)}."
            )
        self.device: Any = device
        self.name = f"The leader {getattr(device, 'name', type(device).__name__)}"
        # By LeRobot's own test.
        has_torque = hasattr(device, "enable_torque") and hasattr(device, "disable_torque")
        self.is_motorised = has_torque and bool(getattr(device, "feedback_features", None))
        self.is_powered = False
        self.units = hardware.leader_units(device)
        self.in_use = Lock()  # by one takeover's thread at a time
        hardware.leader_processor(device, ())  # now, as the first one imports much of LeRobot
        self._disconnects = not device.is_connected
        if self._disconnects:
            try:
                device.connect()
            except Exception as error:  # a driver raises what it likes
                raise RobotError(f"{self.name} did not connect: {error}") from error
        if not all(keyboard.is_connected for keyboard in hardware.keyboards(device)):
            self.close()
            raise RobotError(f"{self.name} cannot read keys here. On Linux, LeRobot's keyboard needs X11.")

    def match_joints(self, joints: Sequence[Joint]) -> list[str | None]:
        """Return the leader's key for each joint, or refuse it. It may lack a velocity, which then rests."""
        names = {joint_name(joint.key) for joint in joints}
        process = hardware.leader_processor(self.device, [joint.key for joint in joints])
        # For a joint that a composite leader does not drive, LeRobot repeats the pose, which is NaN here.
        action = process(hardware.neutral_action(self.device), {joint.key: math.nan for joint in joints})
        positions = {joint_name(joint.key) for joint in joints if not joint.is_delta}
        if action and not positions.issubset(map(joint_name, action)):
            action = hardware.sample_action(self.device) or action
        given = {joint_name(key): key for key in action}
        keys = [given.get(joint_name(joint.key)) for joint in joints]
        driven = [key for key, value in action.items() if not math.isnan(value)]
        missing = [joint.key for joint, key in zip(joints, keys, strict=True) if not (key or joint.is_delta)]
        if missing or set(driven).isdisjoint(keys):
            wanted = ", ".join(missing or [joint.key for joint in joints if joint.key not in driven])
            hint = " For an arm on a base, use --teleop.type=composite." if "x.vel" in names else ""
            gives = driven or "key presses"
            raise InputError(f"{self.name} does not give the robot's {wanted}. It gives {gives}.{hint}")
        # Each of LeRobot's leaders is made for one robot, though others share some of its joints' names.
        extra = [key for key in driven if key not in keys and (is_position_key(key) or key == "x.vel")]
        if extra and type(self.device).__module__.startswith("lerobot."):
            raise InputError(f"{self.name} is for another robot, which has {', '.join(extra)}.")
        for joint, key in zip(joints, keys, strict=True):
            if joint.unit and (unit := self.units.get(key or "", joint.unit)) != joint.unit:
                mismatch = f"{self.name} gives {key} in {unit}, but the robot takes {joint.unit}."
                raise InputError(f"{mismatch} Give both the same use_degrees.")
        return keys

    def release(self) -> None:
        """Cut the motors' torque, or else tell the operator. The caller holds `in_use`."""
        for tries_left in reversed(range(_RELEASE_TRIES if self.is_powered else 0)):
            try:
                self.device.disable_torque()
                self.is_powered = False
                return
            except Exception as error:  # a driver raises what it likes
                if not tries_left:
                    notify(f"{self.name} may still be powered, so switch it off. It failed with {error!r}.")

    def await_release(self) -> None:
        """Wait until the last takeover's thread has let go of the leader."""
        if self.in_use.acquire(timeout=_RELEASE_TIMEOUT_S):
            self.in_use.release()
        elif self.is_powered:
            notify(f"{self.name} does not answer, and may still be powered, so switch it off.")

    def close(self) -> None:
        start_thread(self._close).join(_RELEASE_TIMEOUT_S)  # in a thread, as the driver may hang
        self.await_release()

    def _close(self) -> None:
        with self.in_use:
            self.release()
            try:
                if self._disconnects:
                    self._disconnects = False
                    self.device.disconnect()
            except Exception as error:
                notify(f"{self.name} did not disconnect: {error!r}")


class LeaderTarget(NamedTuple):
    action: np.ndarray  # [joints]
    is_easing: bool  # towards the leader, which is no move of the operator's


class Takeover:
    """One takeover. A motorised leader moves to the robot's pose, and then the robot follows it."""

    def __init__(
        self, leader: Leader, limiter: Limiter, safety: Safety, clock: Clock, is_wanted: Callable[[], bool]
    ) -> None:
        self._leader = leader
        self._limiter = limiter
        self._safety = safety
        self._clock = clock
        self._is_wanted = is_wanted
        self._robot_keys = [joint.key for joint in limiter.joints]
        self._is_position = np.array([not joint.is_delta for joint in limiter.joints])
        self._stale_s = min(safety.robot_timeout_s, max(_STALE_S, _STALE_TICKS / limiter.fps))
        self._robot_pose = np.array(limiter.starts())
        self._robot_offsets: list[np.ndarray] | None = None  # offsets from the leader, for the ticks to come
        self._is_followed = False

        # The thread's, which the tick only reads.
        self._process = hardware.leader_processor(leader.device, self._robot_keys)
        self._keys: list[str | None] = []
        self._received_s = clock.now()
        self._latest: np.ndarray | None = None
        self._failures: list[Exception] = []  # in a row
        self._wrong_unit: str | None = None
        self._leader_goals: list[np.ndarray] | None = None  # goals for its motors, the last one first
        if not isinstance(clock, VirtualClock):
            start_thread(self._poll_while_wanted)

    @property
    def problem(self) -> str | None:
        """Why the leader cannot go on, or None if it can."""
        failures = list(self._failures)
        # Until it leads the robot holds, and it may be slow to power its motors.
        timeout_s = self._stale_s if self._is_followed else self._safety.robot_timeout_s
        is_silent = self._clock.now() - self._received_s > timeout_s
        if failures and (is_silent or len(failures) > self._safety.max_failed_reads):
            return f"{self._leader.name} failed: {failures[-1]!r}."
        return f"{self._leader.name} has not answered for {timeout_s:g} s." if is_silent else self._wrong_unit

    def next_target(self) -> LeaderTarget | None:
        """Return this tick's action, or None if the robot should hold."""
        if isinstance(self._clock, VirtualClock):
            self._poll()
        is_stale = self._clock.now() - self._received_s > self._stale_s
        if (action := self._latest) is None or is_stale:
            return None
        self._is_followed = True
        if self._robot_offsets is None:
            self._robot_offsets = self._easing_offsets(
                np.array(self._limiter.starts()) - action, _FOLLOWER_EASING_S
            )
        if self._robot_offsets:
            return LeaderTarget((action + self._robot_offsets.pop()) * self._is_position, is_easing=True)
        return LeaderTarget(action, is_easing=False)

    def restart(self) -> None:
        """Have the robot ease to the leader again, after a break."""
        self._robot_offsets = None

    def end(self) -> None:
        """Release the leader on the virtual clock. In real time, its thread does that."""
        if isinstance(self._clock, VirtualClock):
            self._leader.release()

    def _easing_offsets(self, offset: np.ndarray, min_s: float) -> list[np.ndarray]:
        """Return what is left of the offset at each tick, the last tick first. A short one needs no ticks."""
        offset = np.nan_to_num(offset) * self._is_position
        if (
            np.abs(offset) <= [min(joint.max_step, 2 * joint.tolerance) for joint in self._limiter.joints]
        ).all():
            return []
        ticks = self._limiter.easing_ticks(offset, min_s)
        return [offset * (1 - eased(tick / ticks)) for tick in range(ticks, 0, -1)]

    def _poll_while_wanted(self) -> None:
        with self._leader.in_use:
            try:
                while self._is_wanted():
                    started_s = self._clock.now()
                    self._poll()
                    # While it eases, each poll is a tick's worth of its way.
                    polls = 1 if self._leader.is_powered else _READINGS_A_TICK
                    self._clock.sleep_until(started_s + 1 / self._limiter.fps / polls)
            finally:
                self._leader.release()

    def _poll(self) -> None:
        asked_s = self._clock.now()
        try:
            action = self._read()
            if self._leader_goals is None:
                self._start(action)
            elif self._leader_goals:
                self._send(self._leader_goals[-1])
                self._leader_goals.pop()
            elif self._leader.is_powered:
                self._leader.device.disable_torque()
                self._leader.is_powered = False
            if self._leader_goals == [] and not self._leader.is_powered:
                self._latest = action
        except Exception as error:  # a driver raises what it likes
            self._latest = None
            self._failures.append(error)
        else:
            self._received_s = asked_s
            self._failures = []

    def _read(self) -> np.ndarray:
        self._keys = self._keys or self._leader.match_joints(self._limiter.joints)
        pose = dict(zip(self._robot_keys, self._robot_pose.tolist(), strict=True))
        given = self._process(self._leader.device.get_action(), pose)
        values = [given[key] if key else 0.0 for key in self._keys]
        return finite_array("Its action", values, self._robot_keys, rows=False)

    def _start(self, action: np.ndarray) -> None:
        """Check the leader's first action, and start its motors if it has some."""
        self._wrong_unit = self._describe_wrong_unit(action)
        if self._wrong_unit:
            return
        goal = np.where(np.isnan(self._robot_pose), action, self._robot_pose)
        offsets = self._easing_offsets(action - goal, _LEADER_EASING_S) if self._leader.is_motorised else []
        if offsets:
            self._send(action)  # or its motors would leap to the last goal that they had
            self._leader.is_powered = True
            self._leader.device.enable_torque()
        self._leader_goals = [goal + offset for offset in offsets]

    def _describe_wrong_unit(self, action: np.ndarray) -> str | None:
        """Describe the mismatch if one arm seems to be in degrees and the other in radians."""
        joints = self._limiter.joints
        is_stated = np.array([key in self._leader.units for key in self._keys])
        is_arm = self._is_position & [not joint.is_gripper for joint in joints]
        robot_is_in_radians = [
            joint.unit is hardware.Unit.RADIANS or max(-joint.low, joint.high) < MAX_RADIANS
            for joint in joints
        ]
        leader = np.abs(action)
        robot = np.abs(self._robot_pose)
        unstated = is_arm & ~is_stated
        if 0 < leader[unstated].max(initial=0) < MAX_RADIANS and (robot[unstated] > _MIN_DEGREES).any():
            units = "radians, and the robot in degrees. If not, move it near the robot's pose"
        elif (
            is_arm.any()
            and all(compress(robot_is_in_radians, is_arm))
            and leader[is_arm].max() > _MIN_DEGREES
        ):
            units = "degrees, and the robot in radians"
        else:
            return None
        return f"{self._leader.name} seems to be in {units}."

    def _send(self, pose: np.ndarray) -> None:
        goals = zip(self._keys, pose.tolist(), self._is_position, strict=True)
        self._leader.device.send_feedback({key: value for key, value, is_position in goals if is_position})
