"""What a robot says of itself beyond its features. Only here is one asked what else it has."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vlachunk.errors import InputError

_METHODS = ("get_observation", "send_action")
_INTERFACE = ("observation_features", "action_features", "is_connected", *_METHODS)
_DEGREES_A_MOTOR_STEP = 360 / 4095
_NORMALIZED_RANGES = {"RANGE_0_100": (0.0, 100.0), "RANGE_M100_100": (-100.0, 100.0)}


@dataclass(frozen=True)
class RobotTraits:
    is_lerobots: bool = False
    holds_itself: bool = False  # it has a `hold()`
    holds_positions: bool = False  # it says that repeating a command keeps it still
    is_simulated: bool = False
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # by key, from its calibration


def read_traits(robot: Any) -> RobotTraits:
    """A calibration may be known only once the robot is connected."""
    return RobotTraits(
        is_lerobots=hasattr(robot, "supports_position_hold"),
        holds_itself=getattr(robot, "supports_command_hold", False),
        holds_positions=getattr(robot, "supports_position_hold", False),
        is_simulated=getattr(robot, "is_simulated", False),
        ranges=_calibrated_ranges(robot),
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


def _calibrated_ranges(robot: Any) -> dict[str, tuple[float, float]]:
    """Those of arms on LeRobot's motor buses, which do not themselves limit commands in degrees."""
    ranges = {
        f"{side}_{key}": ends
        for side in ("left", "right")
        if (arm := getattr(robot, f"{side}_arm", None)) is not None
        for key, ends in _calibrated_ranges(arm).items()
    }
    bus = getattr(robot, "bus", None)
    motors, calibration = getattr(bus, "motors", None), getattr(bus, "calibration", None) or {}
    for name, motor in motors.items() if isinstance(motors, Mapping) else ():
        mode = getattr(getattr(motor, "norm_mode", None), "name", "")
        if mode in _NORMALIZED_RANGES:
            ranges[f"{name}.pos"] = _NORMALIZED_RANGES[mode]
        elif mode == "DEGREES" and name in calibration and motor.model == "sts3215":
            half = (calibration[name].range_max - calibration[name].range_min) / 2 * _DEGREES_A_MOTOR_STEP
            ranges[f"{name}.pos"] = (-half, half)
    return ranges
