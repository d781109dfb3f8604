"""A robot with LeRobot's interface, behind the limits, holds and stop that every command passes through."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from threading import Lock
from typing import Any, Protocol

import numpy as np

from vlachunk.control.binding import Binding
from vlachunk.control.clocks import Clock
from vlachunk.control.limits import Limits, choose_limits
from vlachunk.control.safety import Safety
from vlachunk.control.watchdog import Watchdog
from vlachunk.errors import InputError, RobotError
from vlachunk.spec import PolicySpec
from vlachunk.types import Observation, finite_array

_FIRST_READING_TIMEOUTS = 5  # cameras take a while to start
_log = logging.getLogger("vlachunk")


class Robot(Protocol):
    """The part of `lerobot.robots.Robot` that the executor uses."""

    @property
    def observation_features(self) -> dict[str, Any]: ...
    @property
    def action_features(self) -> dict[str, Any]: ...
    @property
    def is_connected(self) -> bool: ...
    def connect(self) -> None: ...
    def disconnect(self) -> None: ...
    def get_observation(self) -> dict[str, Any]: ...
    def send_action(self, action: dict[str, float]) -> dict[str, float]: ...


class GuardedRobot:
    """For one run, which starts with `observe`. Arrays are [joints], in the policy's order."""

    limits: Limits
    start: np.ndarray  # the first pose, NaN where a joint is not measured
    _pose: np.ndarray  # the latest

    def __init__(
        self,
        robot: Robot,
        binding: Binding,
        spec: PolicySpec,
        safety: Safety,
        clock: Clock,
        fps: float,
        dry_run: bool,
    ) -> None:
        self.binding, self.spec = binding, spec
        self.last: np.ndarray | None = None  # the command that stands
        self.reading: dict[str, Any] = {}  # the latest, under the robot's own keys
        self.will_disconnect = False
        self._robot, self._safety, self._fps, self._dry_run = robot, safety, fps, dry_run
        self._holds_itself = getattr(robot, "supports_command_hold", False)
        self._watchdog = Watchdog(clock, self._stop)
        self._stopping, self._stopped, self._holding = Lock(), False, False

    @contextmanager
    def connected(self) -> Iterator[None]:
        """However the block ends, the robot is stopped once, and the first error is the one raised."""
        with self._watchdog:
            try:
                if not self._robot.is_connected:
                    try:
                        self._robot.connect()
                        self.will_disconnect = True
                    finally:
                        self.will_disconnect = self.will_disconnect or self._robot.is_connected
                yield
            except BaseException as error:
                try:
                    self._stop()
                except Exception as second:
                    error.add_note(note := f"Stopping the robot failed too: {second!r}")
                    _log.error(note)
                raise
            self._stop()

    def observe(self) -> Observation:
        binding, is_first = self.binding, not self.reading
        timeout_s = self._safety.robot_timeout_s * (_FIRST_READING_TIMEOUTS if is_first else 1)
        with self._watchdog.watching("get_observation", timeout_s):
            reading = dict(self._robot.get_observation())
        needed = (*binding.state_keys, *binding.cameras.values())
        if missing := [name for name in needed if reading.get(name) is None]:
            raise InputError(f"The robot's observation lacks {', '.join(missing)}; it has {list(reading)}.")
        state = [reading[name] for name in binding.state_keys]
        observation = {
            "pixels": {name: _frame(key, reading[key]) for name, key in binding.cameras.items()},
            "agent_pos": finite_array("The robot's state", state, binding.state_keys, rows=False),
        }
        self.reading = reading
        self._pose = np.array([reading.get(key, np.nan) for key in binding.action_keys], np.float32)
        if is_first:
            self.start = self._pose
            self.limits = choose_limits(
                self._safety, self.spec, self._robot, binding.action_keys, self.start, self._fps
            )
        return observation

    @property
    def origin(self) -> np.ndarray:
        """What the next step is measured from. A robot's own hold may leave the last command behind."""
        if self.last is None:
            return self._pose
        own_hold = self._holding and self._holds_itself
        return np.where(own_hold & np.isfinite(self._pose), self._pose, self.last)

    def send(self, action: np.ndarray) -> bool:
        """Returns whether a limit changed the action."""
        allowed = self.limits.apply(action, self.origin)
        with self._command_watched():
            self._write(allowed)
        self._holding = False
        return not np.array_equal(allowed, action)

    def hold(self) -> None:
        if self.last is not None:
            with self._command_watched():
                self._hold(self.last)

    @contextmanager
    def _command_watched(self) -> Iterator[None]:
        if self._stopped:
            raise RobotError("The robot has been stopped.")
        with self._watchdog.watching("send_action", self._safety.robot_timeout_s):
            yield

    def _hold(self, last: np.ndarray) -> None:
        resting = self.limits.apply(self.limits.resting(last), last)
        if self._holds_itself and not self._dry_run:
            self._robot.hold()  # type: ignore[attr-defined]
            self.last = resting
        else:
            self._write(resting)
        self._holding = True

    def _write(self, action: np.ndarray) -> None:
        keys, self.last = self.binding.action_keys, action  # even if the call fails, the robot may have it
        command = dict(zip(keys, action.tolist(), strict=True))
        executed = None if self._dry_run else self._robot.send_action(command)
        if isinstance(executed, Mapping):
            values = [executed.get(key, command[key]) for key in keys]
            self.last = finite_array("The executed action", values, keys, rows=False)

    def _stop(self) -> None:
        """Servos keep their last target, so only a velocity or a robot's own hold needs a command."""
        self._watchdog.stand_down()
        with self._stopping:
            if self._stopped:
                return
            self._stopped = True
            try:
                last = self.last
                if last is not None and (self._holds_itself or last[self.limits.is_difference].any()):
                    self._hold(last)
            finally:
                if self.will_disconnect:
                    self._robot.disconnect()


def _frame(name: str, value: Any) -> np.ndarray:
    """A copy, because a driver may refill its buffer while the policy still reads it."""
    frame = np.array(value)
    if frame.dtype.kind not in "uif":
        raise InputError(f"The camera {name!r} gave {type(value).__name__}, not an array of numbers.")
    return frame
