"""A leader arm, or any teleoperator, in the policy's place. A thread talks to it, so that no tick waits."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from vlachunk.control.background import JobThread, notify
from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.control.limits import Joint, Limiter, Safety, eased
from vlachunk.errors import InputError, RobotError
from vlachunk.observations import finite_array
from vlachunk.spec import joint_name
from vlachunk.types import Features

_LEADER_EASING_S = 2.0  # at least, like the next
_FOLLOWER_EASING_S = 1.0
_STALE_S = 0.25  # for which a reading may move the robot
_STALE_TICKS = 3  # or these, at a slow rate
_READINGS_A_TICK = 2
_NEAR = 0.02  # of a joint's range
_CLOSE_TIMEOUT_S = 2.0


class Teleoperator(Protocol):
    """The part of `lerobot.teleoperators.Teleoperator` that every leader needs."""

    @property
    def action_features(self) -> Features: ...
    @property
    def is_connected(self) -> bool: ...
    def connect(self) -> None: ...
    def disconnect(self) -> None: ...
    def get_action(self) -> Mapping[str, float]: ...


class Leader:
    """Only here is a teleoperator asked what else it has. It is connected if need be, until `close`."""

    def __init__(self, device: Teleoperator) -> None:
        needed = "action_features", "is_connected", "get_action"
        if lacks := [name for name in needed if not hasattr(device, name)]:
            raise InputError(f"A leader needs LeRobot's interface, but {device!r} lacks {', '.join(lacks)}.")
        self.device: Any = device
        self.name = f"The leader {getattr(device, 'name', type(device).__name__)}"
        # By LeRobot's own test.
        has_torque = hasattr(device, "enable_torque") and hasattr(device, "disable_torque")
        self.is_motorised = has_torque and bool(getattr(device, "feedback_features", None))
        self._disconnects = not device.is_connected
        if self._disconnects:
            try:
                device.connect()
            except Exception as error:  # a driver raises what it likes
                raise RobotError(f"{self.name} did not connect: {error}") from error
        self.jobs = JobThread()  # which has the device to itself

    def keys_for(self, joints: Sequence[Joint]) -> list[str | None]:
        """Its key for each joint. It may lack a velocity, which then rests."""
        features = self.device.action_features
        is_nested = {"dtype", "names"} <= features.keys()  # as a gamepad's are
        names = features["names"] if is_nested else features
        own = {joint_name(key): key for key in names}
        keys = [own.get(joint_name(joint.key)) for joint in joints]
        lacks = [joint.key for joint, key in zip(joints, keys, strict=True) if not (key or joint.is_move)]
        if lacks or not any(keys):
            wanted = ", ".join(lacks or [joint.key for joint in joints])
            raise InputError(f"{self.name} does not give the robot's {wanted}. It gives {list(names)}.")
        return keys

    def close(self) -> None:
        if self._disconnects:
            self._disconnects = False
            self.jobs.put(self._disconnect)
        self.jobs.wait(_CLOSE_TIMEOUT_S)

    def _disconnect(self) -> None:
        try:
            self.device.disconnect()
        except Exception as error:
            notify(f"{self.name} did not disconnect: {error!r}")


class LeaderTarget(NamedTuple):
    action: np.ndarray  # [joints]
    is_easing: bool  # towards the leader, which is no move of the operator's


class Takeover:
    """One turn of the leader's. A motorised one first comes to the robot, and then the robot comes to it."""

    def __init__(
        self, leader: Leader, limiter: Limiter, safety: Safety, clock: Clock, is_wanted: Callable[[], bool]
    ) -> None:
        self._leader = leader
        self._limiter = limiter
        self._safety = safety
        self._clock = clock
        self._is_wanted = is_wanted
        self._keys = leader.keys_for(limiter.joints)
        self._is_position = np.array([not joint.is_move for joint in limiter.joints])
        self._stale_s = min(safety.robot_timeout_s, max(_STALE_S, _STALE_TICKS / limiter.fps))

        # The thread's, which the tick only reads.
        self._heard_s = clock.now()
        self._latest: np.ndarray | None = None
        self._failures: list[Exception] = []  # in a row
        self._is_powered = False
        self._leader_way: list[np.ndarray] | None = None if leader.is_motorised else []

        self._robot_pose = np.array(limiter.starts())
        self._robot_way: list[np.ndarray] | None = None  # offsets from the leader, for the ticks to come
        self._is_followed = False
        if not isinstance(clock, VirtualClock):
            leader.jobs.put(self._poll_while_wanted)

    @property
    def problem(self) -> str | None:
        """Why the leader cannot go on."""
        failures = list(self._failures)
        # Until it leads the robot holds, and it may be slow to power its motors.
        timeout_s = self._stale_s if self._is_followed else self._safety.robot_timeout_s
        is_silent = self._clock.now() - self._heard_s > timeout_s
        if failures and (is_silent or len(failures) > self._safety.max_failed_reads):
            return f"{self._leader.name} failed: {failures[-1]!r}."
        return f"{self._leader.name} has not answered for {timeout_s:g} s." if is_silent else None

    def next_target(self) -> LeaderTarget | None:
        """For this tick. None if the robot should hold."""
        if isinstance(self._clock, VirtualClock):
            self._poll()
        is_stale = self._clock.now() - self._heard_s > self._stale_s
        if (action := self._latest) is None or is_stale:
            return None
        self._is_followed = True
        if self._robot_way is None:
            self._robot_way = self._way(np.array(self._limiter.starts()) - action, _FOLLOWER_EASING_S)
        if self._robot_way:
            return LeaderTarget((action + self._robot_way.pop()) * self._is_position, is_easing=True)
        return LeaderTarget(action, is_easing=False)

    def restart(self) -> None:
        """After a break, the robot eases to the leader again."""
        self._robot_way = None

    def end(self) -> None:
        """On the virtual clock. A thread sees to this itself."""
        if isinstance(self._clock, VirtualClock):
            self._let_go()

    def _way(self, offset: np.ndarray, least_s: float) -> list[np.ndarray]:
        """What is left of the offset at each tick, the last tick first. A short one needs no ticks."""
        offset = np.nan_to_num(offset) * self._is_position
        if (np.abs(offset) <= [min(joint.max_step, _near(joint)) for joint in self._limiter.joints]).all():
            return []
        ticks = self._limiter.easing_ticks(offset, least_s)
        return [offset * (1 - eased(tick / ticks)) for tick in range(ticks, 0, -1)]

    def _poll_while_wanted(self) -> None:
        while self._is_wanted():
            started_s = self._clock.now()
            self._poll()
            # While it eases, each poll is a tick's worth of its way.
            polls = 1 if self._is_powered else _READINGS_A_TICK
            self._clock.sleep_until(started_s + 1 / self._limiter.fps / polls)
        self._let_go()

    def _poll(self) -> None:
        asked_s = self._clock.now()
        try:
            action = self._read()
            if self._leader_way is None or self._leader_way or self._is_powered:
                self._ease_leader(action)
            else:
                self._latest = action
        except Exception as error:  # a driver raises what it likes
            self._latest = None
            self._failures.append(error)
        else:
            self._heard_s = asked_s
            self._failures = []

    def _read(self) -> np.ndarray:
        given = self._leader.device.get_action()
        values = [given[key] if key else 0.0 for key in self._keys]
        return finite_array("Its action", values, [joint.key for joint in self._limiter.joints], rows=False)

    def _ease_leader(self, action: np.ndarray) -> None:
        if self._leader_way is None:
            goal = np.where(np.isnan(self._robot_pose), action, self._robot_pose)
            way = [goal + each for each in self._way(action - goal, _LEADER_EASING_S)]
            if way:
                self._send(action)  # or its motors would leap to the last goal that they had
                self._is_powered = True
                self._leader.device.enable_torque()
            self._leader_way = way
        elif self._leader_way:
            self._send(self._leader_way[-1])
            self._leader_way.pop()
        else:
            self._leader.device.disable_torque()
            self._is_powered = False

    def _send(self, pose: np.ndarray) -> None:
        goals = zip(self._keys, pose.tolist(), self._is_position, strict=True)
        self._leader.device.send_feedback({key: value for key, value, is_position in goals if is_position})

    def _let_go(self) -> None:
        if self._is_powered:
            with suppress(Exception):  # it may be what failed
                self._leader.device.disable_torque()
            self._is_powered = False


def _near(joint: Joint) -> float:
    """A gap that needs no easing, even where a step may be long, as a simulated joint's is."""
    span = joint.high - joint.low
    return _NEAR * span if math.isfinite(span) else math.inf
