"""What a robot states of itself. Only here is one asked what else it has."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from vlachunk.errors import InputError
from vlachunk.spec import moves_by_control_mode

_METHODS = ("get_observation", "send_action")
_INTERFACE = ("observation_features", "action_features", "is_connected", *_METHODS)
_DEGREES_A_MOTOR_STEP = 360 / 4095
_PERCENT_RANGES = {"RANGE_0_100": (0.0, 100.0), "RANGE_M100_100": (-100.0, 100.0)}


class Unit(StrEnum):
    DEGREES = "degrees"
    PERCENT = "percent"  # of a calibrated range


@dataclass(frozen=True)
class RobotSpec:
    """Everything is by the robot's own keys."""

    action_keys: Sequence[str]
    state_keys: Sequence[str]
    shapes: Mapping[str, tuple[int, ...]]  # of its cameras
    differences: Collection[str] | None = None  # all of its moves, if a control mode states them
    units: Mapping[str, Unit] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    holds_positions: bool = False  # it says that repeating a command keeps it still
    holds_itself: bool = False  # it has a `hold()`
    is_lerobots: bool = False
    is_simulated: bool = False


def describe_robot(robot: Any) -> RobotSpec:
    """A calibration may be known only once the robot is connected."""
    features = robot.observation_features
    shapes = {key: tuple(each) for key, each in features.items() if isinstance(each, tuple | list)}
    action_keys = list(robot.action_features)
    # LeRobot's simulated robot has a descriptor.
    descriptor_mode = getattr(getattr(robot, "descriptor", None), "control_mode", None)
    units = dict(getattr(robot, "joint_units", {}))
    ranges = {}
    for prefix, arm in _arms(robot):
        for name, unit, ends in _motors(getattr(arm, "bus", None)):
            units[f"{prefix}{name}.pos"] = unit
            if ends:
                ranges[f"{prefix}{name}.pos"] = ends
    return RobotSpec(
        action_keys,
        [key for key in features if key not in shapes],
        shapes,
        moves_by_control_mode(descriptor_mode or getattr(robot, "control_mode", None), action_keys),
        units,
        ranges,
        holds_positions=getattr(robot, "supports_position_hold", False),
        holds_itself=getattr(robot, "supports_command_hold", False),
        is_lerobots=hasattr(robot, "supports_position_hold"),
        is_simulated=getattr(robot, "is_simulated", descriptor_mode is not None),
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
