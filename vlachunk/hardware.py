"""What a robot or a teleoperator states about itself. Only this module looks inside LeRobot's drivers."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Protocol

from vlachunk.errors import InputError, is_number, require_choice
from vlachunk.spec import Shape, delta_keys_of, is_gripper
from vlachunk.types import ENVIRONMENT, ENVIRONMENT_COLUMN, Features, Reading

type Range = tuple[float, float]
type Action = dict[str, float]
type LeaderProcessor = Callable[[Mapping[str, float], Action], Action]
"""Turns a leader's action, and the robot's pose, into the robot's action."""

TRANSIENT_ERRORS = (OSError, RuntimeError)  # what LeRobot's buses and cameras raise when one call fails
_ROBOT_METHODS = ("get_observation", "send_action")
_ROBOT_INTERFACE = ("observation_features", "action_features", "is_connected", *_ROBOT_METHODS)
_DEGREES_PER_MOTOR_STEP = 360 / 4095
_PERCENT_RANGES = {"RANGE_0_100": (0.0, 100.0), "RANGE_M100_100": (-100.0, 100.0)}
# In m/s and degrees/s. LeKiwi's driver scales a command down to its wheels' top speed, which is less.
_LEKIWI_RANGES = {"x.vel": (-0.5, 0.5), "y.vel": (-0.5, 0.5), "theta.vel": (-180.0, 180.0)}
_BASE_RANGES = {
    "lekiwi": _LEKIWI_RANGES,
    "lekiwi_client": _LEKIWI_RANGES,
    "earthrover_mini_plus": dict.fromkeys(("linear_velocity", "angular_velocity"), (-1.0, 1.0)),
}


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
    def send_action(self, action: Action) -> Action: ...


class Teleoperator(Protocol):
    """The part of `lerobot.teleoperators.Teleoperator` that every leader needs."""

    @property
    def action_features(self) -> Features: ...
    @property
    def is_connected(self) -> bool: ...
    def connect(self) -> None: ...
    def disconnect(self) -> None: ...
    def get_action(self) -> Mapping[str, float]: ...


class Unit(StrEnum):
    DEGREES = "degrees"
    RADIANS = "radians"
    PERCENT = "percent"  # of a calibrated range


@dataclass(frozen=True)
class RobotSpec:
    """A robot's joints and cameras, under the robot's own keys."""

    action_keys: Sequence[str]
    state_keys: Sequence[str]
    shapes: Mapping[str, Shape]  # of its cameras
    # The keys of its velocities and changes, if a control mode states them.
    differences: Collection[str] | None = None
    units: Mapping[str, Unit] = field(default_factory=dict)
    ranges: Mapping[str, Range] = field(default_factory=dict)
    holds_positions: bool = False  # it says that repeating a command keeps it still
    has_hold_method: bool = False
    is_lerobot_robot: bool = False
    is_simulated: bool = False
    environment_shape: Shape | None = None  # of a simulator's `environment_state`


def describe_robot(robot: Robot) -> RobotSpec:
    """Ask a robot about itself. Its calibration may be known only once it is connected."""
    features = robot.observation_features
    shapes = {key: tuple(shape) for key, shape in features.items() if isinstance(shape, tuple | list)}
    action_keys = list(robot.action_features)
    # LeRobot's simulated robot has a descriptor.
    descriptor_mode = getattr(getattr(robot, "descriptor", None), "control_mode", None)
    motor_units = {key: unit for key, unit, _ in _motors(robot)}
    return RobotSpec(
        action_keys,
        [key for key in features if key not in shapes],
        {key: shape for key, shape in shapes.items() if key not in (ENVIRONMENT, ENVIRONMENT_COLUMN)},
        delta_keys_of(descriptor_mode or getattr(robot, "control_mode", None), action_keys),
        _stated_units(robot) | motor_units,
        _ranges(robot),
        holds_positions=getattr(robot, "supports_position_hold", False),
        has_hold_method=getattr(robot, "supports_command_hold", False),
        is_lerobot_robot=hasattr(robot, "supports_position_hold"),
        is_simulated=getattr(robot, "is_simulated", descriptor_mode is not None),
        environment_shape=shapes.get(ENVIRONMENT) or shapes.get(ENVIRONMENT_COLUMN),
    )


def missing_members(device: object, names: Sequence[str]) -> list[str]:
    """Return the names that a device lacks. No property is called, since one may raise."""
    return [name for name in names if not hasattr(type(device), name) and not hasattr(device, name)]


def require_robot(robot: Robot, is_ready: bool) -> None:
    """Refuse an object that is no robot. Until its reset, a simulated one may lack its features."""
    missing = missing_members(robot, _ROBOT_INTERFACE)
    if is_ready and not missing and not robot.is_connected:
        missing = missing_members(robot, ("connect", "disconnect"))
    if missing and (is_ready or set(missing) & set(_ROBOT_METHODS)):
        hint = (
            " For a gymnasium environment, use `vlachunk.evaluate`." if hasattr(robot, "action_space") else ""
        )
        name = type(robot).__name__
        raise InputError(f"A robot needs LeRobot's interface, but {name} lacks {', '.join(missing)}.{hint}")


@contextmanager
def keeping_torque(robot: Robot) -> Iterator[bool]:
    """Leave the motors powered if the robot disconnects in this block. Yield whether it would not have."""
    configs: list[Any] = [getattr(part, "config", None) for _, part in _parts(robot)]
    cutting = [config for config in configs if getattr(config, "disable_torque_on_disconnect", False)]
    for config in cutting:
        config.disable_torque_on_disconnect = False
    try:
        yield bool(cutting)
    finally:
        for config in cutting:
            config.disable_torque_on_disconnect = True


def always_cuts_torque(robot: Robot) -> bool:
    """Return whether the driver has no setting that keeps its motors powered, as the YAM's has none."""
    return any(
        hasattr(getattr(part, "bus", None), "disable_torque")
        and not hasattr(getattr(part, "config", None), "disable_torque_on_disconnect")
        for _, part in _parts(robot)
    )


def leader_units(leader: Teleoperator) -> dict[str, Unit]:
    """Return the units of a leader's action. A gripper's is unknown, as its driver may convert it."""
    return _stated_units(leader) | {key: unit for key, unit, _ in _motors(leader) if not is_gripper(key)}


def neutral_action(leader: Teleoperator) -> Action:
    """Return an action of zeros with a leader's declared keys. A keyboard with no key pressed has none."""
    action: Action = {}
    for device, prefix in _devices(leader):
        try:
            features = device.action_features
        except NotImplementedError:
            continue
        names: Any = features["names"] if {"dtype", "names"} <= features.keys() else features
        action |= {prefix + name: 0.0 for name in names}
    return action


def sample_action(leader: Teleoperator) -> Action:
    """Read a leader once, as some give other keys than they declare. Return nothing if that fails."""
    try:
        return {key: value for key, value in leader.get_action().items() if is_number(value)}
    except Exception:  # a driver raises what it likes
        return {}


def keyboards(leader: Teleoperator) -> list[Teleoperator]:
    """Return the keyboards that a leader is made of."""
    return [
        device for device, _ in _devices(leader) if str(getattr(device, "name", "")).startswith("keyboard")
    ]


def leader_processor(leader: Teleoperator, action_keys: Sequence[str]) -> LeaderProcessor:
    """Build LeRobot's own teleoperator and robot processors. Any other leader's action passes unchanged."""
    teleoperators = sys.modules.get("lerobot.teleoperators")  # the light install has no LeRobot
    if not (teleoperators and isinstance(leader, teleoperators.Teleoperator)):
        return lambda action, pose: dict(action)
    robot = SimpleNamespace(action_features=dict.fromkeys(action_keys, float))
    for_leader, for_robot, _ = import_module("lerobot.processor").make_default_processors(leader, robot)
    return lambda action, pose: for_robot((for_leader((dict(action), pose)), pose))


def _devices(leader: Teleoperator) -> list[tuple[Teleoperator, str]]:
    """Return each device of a composite leader with the prefix of its keys, or else the leader itself."""
    return leader.devices if getattr(leader, "name", "") == "composite" else [(leader, "")]  # type: ignore[attr-defined]


def _parts(device: object) -> Iterator[tuple[str, object]]:
    """Yield the device and all that it is made of, each after the prefix of its keys."""
    for part, prefix in _devices(device):  # type: ignore[arg-type]
        yield prefix, part
        for side in ("left", "right"):
            if (arm := getattr(part, f"{side}_arm", None)) is not None:
                yield f"{prefix}{side}_", arm


def _stated_units(device: object) -> dict[str, Unit]:
    units = {}
    for prefix, part in _parts(device):
        for key, unit in getattr(part, "joint_units", {}).items():
            require_choice(f"unit of {key}", unit, list(Unit))
            units[prefix + key] = Unit(unit)
    return units


def _ranges(robot: Robot) -> dict[str, Range]:
    """Return the ranges that the calibration gives, or else those to which the driver clips."""
    ranges = dict(_BASE_RANGES.get(getattr(robot, "name", ""), {}))
    ranges |= {key: ends for key, _, ends in _motors(robot) if ends}
    for prefix, part in _parts(robot):
        limits = getattr(getattr(part, "config", None), "joint_limits", None)
        for name, (low, high) in limits.items() if isinstance(limits, Mapping) else ():
            ranges[f"{prefix}{name}.pos"] = low, high
    return ranges


def _motors(device: object) -> Iterator[tuple[str, Unit, Range | None]]:
    """Yield each motor's key, unit and range. LeRobot's buses do not themselves limit commands in degrees."""
    for prefix, part in _parts(device):
        bus = getattr(part, "bus", None)
        motors = getattr(bus, "motors", None)
        calibration = getattr(bus, "calibration", None) or {}
        for name, motor in motors.items() if isinstance(motors, Mapping) else ():
            key = f"{prefix}{name}.pos"
            mode = getattr(getattr(motor, "norm_mode", None), "name", "")
            if mode in _PERCENT_RANGES:
                yield key, Unit.PERCENT, _PERCENT_RANGES[mode]
            elif mode == "DEGREES" and name in calibration and motor.model == "sts3215":
                steps = calibration[name].range_max - calibration[name].range_min
                yield (
                    key,
                    Unit.DEGREES,
                    (-steps / 2 * _DEGREES_PER_MOTOR_STEP, steps / 2 * _DEGREES_PER_MOTOR_STEP),
                )
            elif mode == "DEGREES":
                yield key, Unit.DEGREES, None
