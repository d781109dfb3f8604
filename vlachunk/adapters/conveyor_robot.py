"""The earlier home of `vlachunk.ConveyorRobot`."""

from vlachunk.sim.conveyor.lerobot_robot import ConveyorRobot, ConveyorRobotConfig

__all__ = ["ConveyorRobot", "ConveyorRobotConfig"]
