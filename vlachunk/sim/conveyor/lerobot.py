"""The conveyor for LeRobot: a robot, an environment, and the arm behind LeRobot's own SO-101 driver."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.envs import EnvConfig
from lerobot.robots import Robot, RobotConfig
from lerobot.robots.so_follower import SO101Follower, SO101FollowerConfig

from vlachunk.control.clocks import Clock
from vlachunk.errors import InputError
from vlachunk.sim.conveyor.env import SimulatedArm
from vlachunk.sim.conveyor.world import CAMERAS, JOINT_KEYS, JOINTS, RATE_HZ
from vlachunk.spec import Shape
from vlachunk.types import ACTION, IMAGE_PREFIX, STATE

_FEATURES = {
    ACTION: PolicyFeature(FeatureType.ACTION, (len(JOINT_KEYS),)),
    STATE: PolicyFeature(FeatureType.STATE, (len(JOINT_KEYS),)),
    **{IMAGE_PREFIX + name: PolicyFeature(FeatureType.VISUAL, shape) for name, shape in CAMERAS.items()},
}


@RobotConfig.register_subclass("vlachunk_conveyor")
@dataclass(kw_only=True)
class ConveyorRobotConfig(RobotConfig):
    """The settings of a `ConveyorRobot`."""

    seed: int = 0


class ConveyorRobot(SimulatedArm, Robot):
    """The conveyor scene as a LeRobot robot. It has `reset(seed)`, `task_description` and `is_success`."""

    config_class = ConveyorRobotConfig
    name = "vlachunk_conveyor"
    supports_position_hold = True

    def __init__(self, config: ConveyorRobotConfig | None = None, clock: Clock | None = None) -> None:
        self.config = config or ConveyorRobotConfig()
        SimulatedArm.__init__(self, self.config.seed, clock)
        Robot.__init__(self, self.config)

    @property
    def is_calibrated(self) -> bool:
        return True

    def calibrate(self) -> None:
        """Do nothing, as simulated joints have no offsets."""

    def configure(self) -> None:
        """Do nothing, as simulated servos have no settings."""


@EnvConfig.register_subclass("vlachunk_conveyor")
@dataclass
class ConveyorEnvConfig(EnvConfig):
    task: str | None = "ConveyorSort-v0"
    fps: int = RATE_HZ
    features: dict[str, PolicyFeature] = field(default_factory=_FEATURES.copy)
    features_map: dict[str, str] = field(default_factory=lambda: {key: key for key in _FEATURES})

    def sim_settings(self) -> dict[str, Any]:
        return {
            "type": "gym",
            "task": self.task,
            "fps": self.fps,
            "control_mode": "position",
            "semantics": "vlachunk-conveyor-v1",
            "state_names": JOINT_KEYS,
            "action_names": JOINT_KEYS,
            "kwargs": {"gym_id": f"vlachunk/Unwrapped{self.task}"},
        }


@RobotConfig.register_subclass("vlachunk_so101")
@dataclass(kw_only=True)
class SimulatedSO101Config(SO101FollowerConfig):
    port: str = "simulated"  # never opened
    seed: int = 0


class SimulatedSO101(SO101Follower):
    is_simulated = True
    bus: Any
    cameras: Any

    def __init__(self, config: SimulatedSO101Config) -> None:
        if config.cameras or not config.use_degrees:
            raise InputError("The simulated SO-101 has its own cameras, and works in degrees.")
        super().__init__(config)
        self.arm = SimulatedArm(config.seed)
        self.bus = _Bus(self.arm, self.bus.motors)
        self.cameras = {name: _Camera(self.arm, name) for name in CAMERAS}

    def resize_cameras(self, shapes: Mapping[str, Shape]) -> None:
        """Give the named cameras these sizes [H, W, ...]. Call it before the features are read."""
        for name in shapes.keys() & self.cameras.keys():
            self.cameras[name].height, self.cameras[name].width = shapes[name][:2]


class _Bus:
    is_calibrated = True

    def __init__(self, arm: SimulatedArm, motors: dict[str, Any]) -> None:
        self._arm = arm
        self.motors = motors
        self.has_torque = False

    @property
    def is_connected(self) -> bool:
        return self._arm.is_connected

    def connect(self) -> None:
        self._arm.connect()
        self.has_torque = True

    def disconnect(self, disable_torque: bool = True) -> None:
        self._arm.disconnect()
        self.has_torque = not disable_torque

    def sync_read(self, register: str, num_retry: int = 0) -> dict[str, float]:
        return dict(zip(JOINTS, self._arm.sorting.world.joints.tolist(), strict=True))

    def sync_write(self, register: str, values: dict[str, float]) -> None:
        self._arm.sorting.world.command([values[joint] for joint in JOINTS])

    def torque_disabled(self) -> AbstractContextManager[None]:
        return nullcontext()

    def write(self, *setting: object) -> None:
        """Do nothing, as simulated servos have no gains or modes."""

    configure_motors = set_operating_mode = write


class _Camera:
    def __init__(self, arm: SimulatedArm, name: str) -> None:
        self._arm = arm
        self._name = name
        self.height, self.width, _ = CAMERAS[name]
        self.is_connected = False

    def connect(self) -> None:
        self.is_connected = True

    def disconnect(self) -> None:
        self.is_connected = False

    def read_latest(self) -> np.ndarray:
        frame = self._arm.sorting.world.frame(self._name)
        if frame.shape[:2] == (self.height, self.width):
            return frame
        # Rendering a large frame would outlast the tick, so the small one is stretched.
        columns = np.arange(self.width) * frame.shape[1] // self.width
        return frame[:, columns][np.arange(self.height) * len(frame) // self.height]
