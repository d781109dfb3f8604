"""Any LeRobot robot and teleoperator, from the flags that LeRobot's own commands take."""

import pkgutil
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import draccus
from lerobot import cameras, robots, teleoperators
from lerobot.configs.parser import load_plugin, parse_arg
from lerobot.robots import RobotConfig, make_robot_from_config
from lerobot.teleoperators import TeleoperatorConfig, make_teleoperator_from_config
from lerobot.utils.import_utils import register_third_party_plugins

from vlachunk.control.binding import renamed
from vlachunk.errors import InputError, RobotError, require_choice
from vlachunk.hardware import Robot
from vlachunk.sim.robot import SimulatedRobot
from vlachunk.sim.scenes import register_with_lerobot
from vlachunk.spec import PolicySpec


@dataclass
class DeviceConfigs:
    robot: RobotConfig
    teleop: TeleoperatorConfig | None = None


def read_configs(flags: Sequence[str], plugins: Sequence[str] = ()) -> DeviceConfigs:
    has_leader = any(flag.startswith("--teleop") for flag in flags)
    for package in (robots, cameras, teleoperators) if has_leader else (robots, cameras):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            with suppress(ImportError):  # a driver whose extra is not installed
                import_module(module.name)
    # No shell expands the ~ in --robot.calibration_dir=~/arms, and neither does LeRobot.
    flags = [re.sub("(?<==)~(?=/)", lambda _: str(Path.home()), flag) for flag in flags]
    register_with_lerobot()
    register_third_party_plugins()
    try:
        for plugin in plugins:
            load_plugin(plugin)
    except Exception as error:
        raise InputError(str(error)) from error
    kinds = {"robot": RobotConfig, "teleop": TeleoperatorConfig} if has_leader else {"robot": RobotConfig}
    for name, kind in kinds.items():
        if parse_arg(name, flags) is None:
            choices = sorted(kind.get_known_choices())
            require_choice(f"--{name}.type", parse_arg(f"{name}.type", flags), choices)
    try:
        return draccus.parse(DeviceConfigs, args=list(flags), exit_on_error=False)
    except Exception as error:
        owners = "robot's or the leader's" if has_leader else "robot's"
        raise InputError(
            f"The {owners} flags are not valid: {error} {error.__cause__ or ''}".strip()
        ) from error


def make_robot(config: RobotConfig) -> robots.Robot:
    """Build a robot, without connecting it."""
    try:
        return make_robot_from_config(config)
    except Exception as error:  # a driver may raise any exception
        raise RobotError(f"LeRobot cannot set up the robot: {error}") from error


def make_leader(config: TeleoperatorConfig, robot: Robot) -> teleoperators.Teleoperator:
    """Build a teleoperator, without connecting it."""
    try:
        return make_teleoperator_from_config(
            config, arm_action_prefix=getattr(robot, "arm_action_prefix", "")
        )
    except Exception as error:
        raise RobotError(f"LeRobot cannot set up the leader: {error}") from error


def simulation_of(robot: object) -> SimulatedRobot | None:
    """Return the robot or the `arm` behind its driver, if that is simulated."""
    parts = (robot, getattr(robot, "arm", None))
    return next((part for part in parts if isinstance(part, SimulatedRobot)), None)


def fit_simulated_cameras(robot: robots.Robot, policy: PolicySpec, rename_map: Mapping[str, str]) -> None:
    """Set a simulated robot's cameras to the policy's size, if it allows that."""
    if simulation_of(robot) and hasattr(robot, "resize_cameras") and not policy.resizes:
        names = renamed([*robot.action_features, *robot.cameras], rename_map)
        robot.resize_cameras(
            {camera: policy.cameras[name] for camera, name in names.items() if name in policy.cameras}
        )
