"""The environment type `vlachunk_conveyor`, for `lerobot-eval`."""

from dataclasses import dataclass, field
from typing import Any

from lerobot.configs import FeatureType, PolicyFeature
from lerobot.envs import EnvConfig

from vlachunk.sim.conveyor.arm import JOINT_KEYS
from vlachunk.sim.conveyor.world import CAMERAS, RATE_HZ
from vlachunk.types import ACTION, IMAGE_PREFIX, STATE

_FEATURES = {
    ACTION: PolicyFeature(FeatureType.ACTION, (len(JOINT_KEYS),)),
    STATE: PolicyFeature(FeatureType.STATE, (len(JOINT_KEYS),)),
    **{IMAGE_PREFIX + name: PolicyFeature(FeatureType.VISUAL, shape) for name, shape in CAMERAS.items()},
}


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
