"""A robot with LeRobot's interface: what it states, its time limits, and the one stop that every run has."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from threading import Event, RLock
from typing import Any, Protocol

import numpy as np

from vlachunk.control.background import notify, start_thread
from vlachunk.control.binding import Binding, RobotSpec
from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.control.interrupts import time_limit
from vlachunk.control.leader import Leader
from vlachunk.control.limits import Limiter, Safety, Unit
from vlachunk.control.tick import STALL_S, Decision
from vlachunk.errors import InputError, RobotError
from vlachunk.observations import finite_array
from vlachunk.spec import moves_by_control_mode
from vlachunk.types import ENVIRONMENT, ENVIRONMENT_COLUMN, Features, Reading

PASSING_ERRORS = (OSError, RuntimeError)  # what LeRobot's buses and cameras raise when one call fails
_SLOW_CALL_TIMEOUTS = 5  # cameras take a while to start and to stop
_CONNECT_TIMEOUTS = 30
_RESCUE_TIMEOUTS = 2  # for another thread to send a zero and disconnect
_POLL_S = 0.1
_NOTHING = nullcontext()
_METHODS = ("get_observation", "send_action")
_INTERFACE = ("observation_features", "action_features", "is_connected", *_METHODS)
_DEGREES_A_MOTOR_STEP = 360 / 4095
_PERCENT_RANGES = {"RANGE_0_100": (0.0, 100.0), "RANGE_M100_100": (-100.0, 100.0)}


class Robot(Protocol):
    """The part of `lerobot.robots.Robot` that the executor uses."""

    @property
    def observation_features(self) -> Features: ...
    @property
    def action_features(self) -> Features: ...
    @property
    def is_connected(self) -> bool: ...
    def connect(self) -> None: ...
    def disconnect(self) -> None: ...
    def get_observation(self) -> Reading: ...
    def send_action(self, action: dict[str, float]) -> dict[str, float]: ...


class GuardedRobot:
    """For one connection."""

    def __init__(self, robot: Robot, binding: Binding, safety: Safety, clock: Clock, dry_run: bool) -> None:
        self.will_disconnect = False
        self.is_stopped = False
        self.gives_readings = True  # unless the last call failed, like the next
        self.takes_commands = True
        self.is_away = False  # from its home, where it could be switched off without dropping
        self._robot = robot
        self._binding = binding
        self._safety = safety
        self._clock = clock
        self._is_virtual = isinstance(clock, VirtualClock)
        self._dry_run = dry_run
        self._has_read = False
        self._unrested: Limiter | None = None  # set for as long as the robot may be moving by itself
        self._commanded_s = math.inf
        self._calling = RLock()
        # Each is taken by one thread only, so that another can finish a stop that is stuck.
        self._stop_steps: deque[Callable[[], None]] = deque([self.rest, self._disconnect])
        self._rescued: Event | None = None
        self._ended = Event()

    @property
    def returns_home(self) -> bool:
        wanted = self._safety.return_to_start
        return self.will_disconnect and self._binding.robot.is_lerobots if wanted is None else wanted

    def connect(self) -> None:
        binding = self._binding
        can_run_away = binding.robot.holds_itself or any(joint.is_move for joint in binding.joints)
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
        self.gives_readings = False
        with self._watching("get_observation", 1 if self._has_read else _SLOW_CALL_TIMEOUTS):
            reading = dict(self._robot.get_observation())
        self.gives_readings = self._has_read = True
        return reading

    def send(self, decision: Decision, limiter: Limiter) -> None:
        """It tells the limiter what the robot executed."""
        if self.is_stopped:
            raise RobotError("The robot has been stopped.")
        if decision.command is not None and not self._dry_run:
            self.is_away |= decision.moves
            self._write(decision.command, decision.moves, limiter)

    def rest(self) -> None:
        """Servos keep their last target, so only a velocity or a robot's own hold needs a command."""
        limiter = self._unrested
        if limiter is None:
            return
        try:
            for _ in range(self._safety.max_failed_reads):
                with suppress(*PASSING_ERRORS):
                    return self._write_hold(limiter)
            self._write_hold(limiter)
        finally:
            self._unrested = None

    def stop(self) -> None:
        """A failed step does not skip the next, and the first error is the one raised."""
        self.is_stopped = True
        self._ended.set()
        if self._rescued:
            self._rescued.wait(_SLOW_CALL_TIMEOUTS * self._safety.robot_timeout_s)
        self._finish_stop()

    def _rest_when_ticks_stop(self) -> None:
        """As they do if the user's own code blocks. A call to the driver has a time limit of its own."""
        patience_s = 1 / self._binding.fps + STALL_S
        while not self._ended.wait(_POLL_S):
            if self._unrested and self._calling.acquire(blocking=False):
                try:
                    if (limiter := self._unrested) and self._clock.now() - self._commanded_s > patience_s:
                        self._write_hold(limiter)
                        self._unrested = None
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
            is_stranded = self.is_away and self._safety.return_to_start is not False
            if is_stranded and stack.enter_context(keeping_torque(self._robot)):
                notify(
                    "The arm is not home, so its motors stay powered. Support it before you switch it off."
                )
            with self._watching("disconnect", _SLOW_CALL_TIMEOUTS):
                self._robot.disconnect()

    def _write_hold(self, limiter: Limiter) -> None:
        command = limiter.hold()
        if command is not None or self._binding.robot.holds_itself:
            self._write(limiter.last if command is None else command, False, limiter)

    def _write(self, action: np.ndarray | None, moves: bool, limiter: Limiter) -> None:
        assert action is not None
        keys = self._binding.action_keys
        holds_itself = self._binding.robot.holds_itself
        command = dict(zip(keys, action.tolist(), strict=True))
        is_restless = holds_itself or limiter.is_moving
        robot: Any = self._robot
        self.takes_commands = False
        with self._watching("send_action"):
            self._commanded_s = self._clock.now()
            if is_restless:
                self._unrested = limiter  # even if the call fails, the robot may have it
            try:
                executed = robot.hold() if holds_itself and not moves else robot.send_action(dict(command))
            except BaseException:
                limiter.lose()
                raise
        if isinstance(executed, Mapping):
            values = [executed.get(key, command[key]) for key in keys]
            limiter.confirm(finite_array("The executed action", values, keys, rows=False))
        self.takes_commands = True
        self._unrested = limiter if is_restless else None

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


def describe_robot(robot: Any) -> RobotSpec:
    """A calibration may be known only once the robot is connected."""
    features = robot.observation_features
    shapes = {key: tuple(each) for key, each in features.items() if isinstance(each, tuple | list)}
    action_keys = list(robot.action_features)
    # LeRobot's simulated robot has a descriptor.
    descriptor_mode = getattr(getattr(robot, "descriptor", None), "control_mode", None)
    units, ranges = _units_and_ranges(robot)
    return RobotSpec(
        action_keys,
        [key for key in features if key not in shapes],
        {key: shape for key, shape in shapes.items() if key not in (ENVIRONMENT, ENVIRONMENT_COLUMN)},
        moves_by_control_mode(descriptor_mode or getattr(robot, "control_mode", None), action_keys),
        units,
        ranges,
        holds_positions=getattr(robot, "supports_position_hold", False),
        holds_itself=getattr(robot, "supports_command_hold", False),
        is_lerobots=hasattr(robot, "supports_position_hold"),
        is_simulated=getattr(robot, "is_simulated", descriptor_mode is not None),
        environment_shape=shapes.get(ENVIRONMENT) or shapes.get(ENVIRONMENT_COLUMN),
    )


def _units_and_ranges(robot: object) -> tuple[dict[str, Unit], dict[str, tuple[float, float]]]:
    units = dict(getattr(robot, "joint_units", {}))
    ranges = {}
    for prefix, arm in _arms(robot):
        for name, unit, ends in _motors(getattr(arm, "bus", None)):
            units[f"{prefix}{name}.pos"] = unit
            if ends:
                ranges[f"{prefix}{name}.pos"] = ends
    return units, ranges


def require_leader(leader: Leader, binding: Binding) -> None:
    """It must give each of the robot's positions, in the robot's unit."""
    units, _ = _units_and_ranges(leader.device)
    for joint, key in zip(binding.joints, leader.keys_for(binding.joints), strict=True):
        if joint.unit and (unit := units.get(key or "", joint.unit)) != joint.unit:
            raise InputError(
                f"{leader.name} gives {key} in {unit}, but the robot takes {joint.unit}. "
                "Give both the same use_degrees."
            )


def require_robot(robot: object, is_ready: bool) -> None:
    """Until it is ready, as a simulated one is after its reset, a robot may lack its features."""
    lacks = [name for name in _INTERFACE if not hasattr(type(robot), name) and not hasattr(robot, name)]
    if is_ready and not lacks and not robot.is_connected:  # type: ignore[attr-defined]
        lacks = [name for name in ("connect", "disconnect") if not hasattr(robot, name)]
    if lacks and (is_ready or set(lacks) & set(_METHODS)):
        hint = " For a gymnasium environment, use `vlachunk.evaluate`." * hasattr(robot, "action_space")
        raise InputError(
            f"A robot needs LeRobot's interface, but {type(robot).__name__} lacks {', '.join(lacks)}.{hint}"
        )


@contextmanager
def keeping_torque(robot: object) -> Iterator[bool]:
    """Within the block, disconnecting leaves the motors powered. Yields whether it would not have."""
    configs: list[Any] = [getattr(arm, "config", None) for _, arm in _arms(robot)]
    cutting = [each for each in configs if getattr(each, "disable_torque_on_disconnect", False)]
    for config in cutting:
        config.disable_torque_on_disconnect = False
    try:
        yield bool(cutting)
    finally:
        for config in cutting:
            config.disable_torque_on_disconnect = True


def _arms(robot: object) -> Iterator[tuple[str, object]]:
    """The robot itself and each arm of a pair, after the prefix of their keys."""
    yield "", robot
    for side in ("left", "right"):
        if (arm := getattr(robot, f"{side}_arm", None)) is not None:
            yield f"{side}_", arm


def _motors(bus: object) -> Iterator[tuple[str, Unit, tuple[float, float] | None]]:
    """Each one's name, unit and range. LeRobot's buses do not themselves limit commands in degrees."""
    motors = getattr(bus, "motors", None)
    calibration = getattr(bus, "calibration", None) or {}
    for name, motor in motors.items() if isinstance(motors, Mapping) else ():
        mode = getattr(getattr(motor, "norm_mode", None), "name", "")
        if mode in _PERCENT_RANGES:
            yield name, Unit.PERCENT, _PERCENT_RANGES[mode]
        elif mode == "DEGREES" and name in calibration and motor.model == "sts3215":
            half = (calibration[name].range_max - calibration[name].range_min) / 2 * _DEGREES_A_MOTOR_STEP
            yield name, Unit.DEGREES, (-half, half)
        elif mode == "DEGREES":
            yield name, Unit.DEGREES, None
