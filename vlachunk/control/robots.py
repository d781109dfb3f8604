"""A robot with LeRobot's interface, behind the time limits and the one stop that every run has."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from threading import Event
from typing import Any, Protocol

import numpy as np

from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.control.commands import Commands, Decision
from vlachunk.control.traits import read_traits
from vlachunk.errors import RobotError
from vlachunk.types import finite_array
from vlachunk.watchdog import time_limit

_SLOW_CALL_TIMEOUTS = 5  # cameras take a while to start and to stop
_CONNECT_TIMEOUTS = 30
_RESCUE_TIMEOUTS = 2  # for another thread to send a zero and disconnect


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
    """For one connection."""

    def __init__(self, robot: Robot, keys: list[str], timeout_s: float, clock: Clock, dry_run: bool) -> None:
        self.will_disconnect = False
        self.takes_commands = True  # until one fails
        self._robot, self._keys, self._timeout_s, self._clock = robot, keys, timeout_s, clock
        self._dry_run, self._holds_itself = dry_run, read_traits(robot).holds_itself
        self._has_read = self.is_stopped = False
        self._unrested: Commands | None = None  # set for as long as the robot may be moving by itself
        # Each is taken by one thread only, so that another can finish a stop that is stuck.
        self._stop_steps: deque[Callable[[], None]] = deque([self.rest, self._disconnect])
        self._rescued: Event | None = None

    def connect(self) -> None:
        if not self._robot.is_connected:
            try:
                # At a terminal, connecting may wait for a person to calibrate.
                with self._watching("connect", math.inf if os.isatty(0) else _CONNECT_TIMEOUTS):
                    self._robot.connect()
                    self.will_disconnect = True
            finally:
                self.will_disconnect = self.will_disconnect or self._robot.is_connected

    def read(self) -> dict[str, Any]:
        with self._watching("get_observation", 1 if self._has_read else _SLOW_CALL_TIMEOUTS):
            reading = dict(self._robot.get_observation())
        self._has_read = True
        return reading

    def send(self, decision: Decision, commands: Commands) -> None:
        """It leaves what the robot executed in `commands.last`."""
        if self.is_stopped:
            raise RobotError("The robot has been stopped.")
        if decision.command is not None:
            self._write(decision.command, decision.moves, commands)

    def rest(self) -> None:
        """Servos keep their last target, so only a velocity or a robot's own hold needs a command."""
        if (commands := self._unrested) and (resting := commands.resting()) is not None:
            try:
                self._write(resting, False, commands)
            finally:
                self._unrested = None  # it is tried once

    def stop(self) -> None:
        """A failed step does not skip the next, and the first error is the one raised."""
        self.is_stopped = True
        if self._rescued:
            self._rescued.wait(_SLOW_CALL_TIMEOUTS * self._timeout_s)
        self._finish_stop()

    def _finish_stop(self) -> None:
        try:
            step = self._stop_steps.popleft()
        except IndexError:
            return
        try:
            step()
        finally:
            self._finish_stop()

    def _rescue(self) -> None:
        self.is_stopped, self._rescued = True, self._rescued or Event()
        try:
            self._finish_stop()
        finally:
            self._rescued.set()

    def _disconnect(self) -> None:
        if self.will_disconnect:
            with self._watching("disconnect", _SLOW_CALL_TIMEOUTS):
                self._robot.disconnect()

    def _write(self, action: np.ndarray, moves: bool, commands: Commands) -> None:
        if self._dry_run:
            return
        is_restless = self._holds_itself or action[commands.limits.is_difference].any()
        if is_restless:
            self._unrested = commands  # even if the call fails, the robot may have it
        command, self.takes_commands = dict(zip(self._keys, action.tolist(), strict=True)), False
        with self._watching("send_action"):
            robot: Any = self._robot
            executed = robot.hold() if self._holds_itself and not moves else robot.send_action(command)
        if isinstance(executed, Mapping):
            values = [executed.get(key, command[key]) for key in self._keys]
            commands.last = finite_array("The executed action", values, self._keys, rows=False)
        self.takes_commands, self._unrested = True, commands if is_restless else None

    @contextmanager
    def _watching(self, call: str, timeouts: float = 1) -> Iterator[None]:
        timeout_s, started_s = timeouts * self._timeout_s, self._clock.now()
        message = f"The robot's {call} took over {timeout_s:g} s, so a camera or motor may be stuck."
        limit = time_limit(timeout_s, message, self._rescue, _RESCUE_TIMEOUTS * self._timeout_s)
        with nullcontext() if isinstance(self._clock, VirtualClock) else limit:
            yield
        if self._clock.now() - started_s > timeout_s:
            raise RobotError(message)
