"""The conveyor scene as a LeRobot robot."""

from dataclasses import dataclass

from lerobot.robots import Robot, RobotConfig

from vlachunk.control.clocks import Clock
from vlachunk.sim.conveyor.robot import SimulatedArm


@RobotConfig.register_subclass("vlachunk_conveyor")
@dataclass(kw_only=True)
class ConveyorRobotConfig(RobotConfig):
    seed: int = 0


class ConveyorRobot(SimulatedArm, Robot):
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
        """Simulated joints have no offsets to find."""

    def configure(self) -> None:
        """Simulated servos have no settings to write."""
