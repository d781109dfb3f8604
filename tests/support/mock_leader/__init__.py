"""A teleoperator with no hardware, as a LeRobot plugin."""

from dataclasses import dataclass

from fakes import MockLeader
from lerobot.teleoperators import TeleoperatorConfig

from vlachunk.sim.conveyor.world import JOINT_KEYS


@TeleoperatorConfig.register_subclass("test_leader")
@dataclass(kw_only=True)
class PluginLeaderConfig(TeleoperatorConfig):
    pose: tuple[float, ...] = (-40.0, 0.0, 10.0, 70.0, 0.0, 50.0)
    keys: tuple[str, ...] = tuple(JOINT_KEYS)


class PluginLeader(MockLeader):
    def __init__(self, config):
        super().__init__(dict(zip(config.keys, config.pose, strict=True)))
