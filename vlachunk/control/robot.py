"""The time limits on a robot's calls, and the one stop that every run has."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from threading import Event, RLock
from typing import Any

import numpy as np

from vlachunk.control.background import flush_notices, notify, start_thread
from vlachunk.control.binding import Binding
from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.control.interrupts import time_limit
from vlachunk.control.limits import Limiter
from vlachunk.control.safety import Safety
from vlachunk.control.tick import STALL_S, Decision
from vlachunk.errors import RobotError
from vlachunk.hardware import TRANSIENT_ERRORS, Robot, always_cuts_torque, keeping_torque
from vlachunk.observations import finite_array
from vlachunk.types import Reading

_SLOW_CALL_TIMEOUTS = 5  # cameras take a while to start and to stop
_CONNECT_TIMEOUTS = 30
_RESCUE_TIMEOUTS = 2  # for another thread to send a zero and disconnect
_POLL_S = 0.1
_DROP_WARNING_S = 5.0
_NOTHING = nullcontext()


class GuardedRobot:
    """A robot for the length of one connection, with time limits on its calls."""

    def __init__(self, robot: Robot, binding: Binding, safety: Safety, clock: Clock, dry_run: bool) -> None:
        self.will_disconnect = False
        self.is_stopped = False
        self.is_away = False  # from its home, where it could be switched off without dropping
        self._robot = robot
        self._binding = binding
        self._safety = safety
        self._clock = clock
        self._is_virtual = isinstance(clock, VirtualClock)
        self._dry_run = dry_run
        self._has_read = False
        self._moving_limiter: Limiter | None = None  # set for as long as the robot may be moving by itself
        self._commanded_s = math.inf
        self._calling = RLock()
        # Each is taken by one thread only, so that another can finish a stop that is stuck.
        self._stop_steps: deque[Callable[[], None]] = deque([self.rest, self._disconnect])
        self._rescued: Event | None = None
        self._ended = Event()

    @property
    def returns_home(self) -> bool:
        wanted = self._safety.return_to_start
        return self.will_disconnect and self._binding.robot.is_lerobot_robot if wanted is None else wanted

    def connect(self) -> None:
        binding = self._binding
        can_run_away = binding.robot.has_hold_method or any(joint.is_delta for joint in binding.joints)
        if can_run_away and not binding.robot.is_simulated and not self._is_virtual:
            start_thread(self._rest_when_ticks_stop)
        if not self._robot.is_connected:
            try:
                # At a terminal, connecting may wait for a person to calibrate.
                with self._watching("connect", math.inf if os.isatty(0) else _CONNECT_TIMEOUTS):
                    self._robot.connect()
                    self.will_disconnect = True
            finally:
                self.will_disconnect = self.will_disconnect or self._robot.is_connected

    def read(self) -> Reading:
        with self._watching("get_observation", 1 if self._has_read else _SLOW_CALL_TIMEOUTS):
            reading = dict(self._robot.get_observation())
        self._has_read = True
        return reading

    def send(self, decision: Decision, limiter: Limiter) -> None:
        """Send a tick's command, and tell the limiter what the robot executed."""
        if self.is_stopped:
            raise RobotError("The robot has been stopped.")
        if decision.command is not None and not self._dry_run:
            self.is_away |= decision.is_motion
            self._write(decision.command, decision.is_motion, limiter)

    def brake(self, limiter: Limiter) -> None:
        """Have `rest` stop the joints that are still on their way to the last command."""
        last = limiter.last
        limiter.restart()
        if not (self._moving_limiter or self._dry_run or self._binding.robot.is_simulated):
            limiter.hold()
            self._moving_limiter = None if limiter.last is last else limiter

    def rest(self) -> None:
        """Hold the robot, if it may be moving by itself."""
        limiter = self._moving_limiter
        if limiter is None:
            return
        try:
            for _ in range(self._safety.max_failed_reads):
                with suppress(*TRANSIENT_ERRORS):
                    return self._write_hold(limiter)
            self._write_hold(limiter)
        finally:
            self._moving_limiter = None

    def stop(self) -> None:
        """Hold and disconnect the robot. Every step is tried, and then the first error is raised."""
        self.is_stopped = True
        self._ended.set()
        if self._rescued:
            self._rescued.wait(_SLOW_CALL_TIMEOUTS * self._safety.robot_timeout_s)
        self._finish_stop()

    def _rest_when_ticks_stop(self) -> None:
        """Zero any velocity if the ticks stop, as they do when the user's own code blocks."""
        timeout_s = 1 / self._binding.fps + STALL_S
        while not self._ended.wait(_POLL_S):
            if self._moving_limiter and self._calling.acquire(blocking=False):
                try:
                    if (
                        limiter := self._moving_limiter
                    ) and self._clock.now() - self._commanded_s > timeout_s:
                        self._write_hold(limiter)
                        self._moving_limiter = None
                except Exception as error:  # it is tried again
                    notify(f"The ticks have stopped, and so must the robot, but: {error!r}")
                finally:
                    self._calling.release()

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
        self.is_stopped = True
        self._rescued = self._rescued or Event()
        try:
            self._finish_stop()
        finally:
            self._rescued.set()

    def _disconnect(self) -> None:
        if not self.will_disconnect:
            return
        with ExitStack() as stack:
            must_not_drop = self.is_away and self._safety.keep_torque
            if must_not_drop and stack.enter_context(keeping_torque(self._robot)):
                notify("The arm is not home, so its motors stay powered. Support it as you switch it off.")
            elif must_not_drop and always_cuts_torque(self._robot) and not self._rescued:
                notify(f"Support the arm. It is not home, and its driver lets go in {_DROP_WARNING_S:g} s.")
                flush_notices()
                self._clock.sleep_until(self._clock.now() + _DROP_WARNING_S)
            with self._watching("disconnect", _SLOW_CALL_TIMEOUTS):
                self._robot.disconnect()

    def _write_hold(self, limiter: Limiter) -> None:
        command = limiter.hold()
        if command is not None or self._binding.robot.has_hold_method:
            self._write(limiter.last if command is None else command, False, limiter)

    def _write(self, action: np.ndarray | None, is_motion: bool, limiter: Limiter) -> None:
        assert action is not None
        keys = self._binding.action_keys
        has_hold_method = self._binding.robot.has_hold_method
        command = dict(zip(keys, action.tolist(), strict=True))
        keeps_moving = has_hold_method or limiter.is_moving
        robot: Any = self._robot
        with self._watching("send_action"):
            self._commanded_s = self._clock.now()
            if keeps_moving:
                self._moving_limiter = limiter  # even if the call fails, the robot may have it
            try:
                executed = (
                    robot.hold() if has_hold_method and not is_motion else robot.send_action(dict(command))
                )
            except BaseException:
                limiter.lose()
                raise
        if isinstance(executed, Mapping):
            values = [executed.get(key, command[key]) for key in keys]
            limiter.confirm(finite_array("The executed action", values, keys, rows=False).tolist())
        self._moving_limiter = limiter if keeps_moving else None

    @contextmanager
    def _watching(self, call: str, timeouts: float = 1) -> Iterator[None]:
        one_s = self._safety.robot_timeout_s
        timeout_s = timeouts * one_s
        message = f"The robot's {call} took over {timeout_s:g} s, so a camera or motor may be stuck."
        started_s = self._clock.now()
        limit = time_limit(timeout_s, message, self._rescue, _RESCUE_TIMEOUTS * one_s)
        turn = _NOTHING if self._rescued else self._calling  # a rescue's whole point is that a call is stuck
        with _NOTHING if self._is_virtual else limit, turn:
            yield
        if self._clock.now() - started_s > timeout_s:
            raise RobotError(message)
