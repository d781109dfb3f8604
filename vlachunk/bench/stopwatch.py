"""A robot and a LeRobot policy with which any engine's timing can be read off the commands alone.

The robot's state is the time. The policy waits, and answers each row with that time and the row's number.
"""

import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.policies import PreTrainedPolicy
from lerobot.processor import make_default_policy_processor_steps, make_policy_processor_pipelines
from lerobot.robots import Robot, RobotConfig
from torch import Tensor

from vlachunk.types import ACTION, STATE

_KEYS = ("time.pos", "row.pos")


@RobotConfig.register_subclass("vlachunk_stopwatch")
@dataclass(kw_only=True)
class StopwatchRobotConfig(RobotConfig):
    pass


class StopwatchRobot(Robot):
    config_class = StopwatchRobotConfig
    name = "vlachunk_stopwatch"
    supports_position_hold = is_calibrated = True
    is_connected = False
    observation_features = action_features = dict.fromkeys(_KEYS, float)

    def __init__(self, config: StopwatchRobotConfig) -> None:
        super().__init__(config)
        self.commands: list[tuple[float, float, float]] = []  # when, when its observation was, and its row
        self._origin_s = time.perf_counter()

    def connect(self, calibrate: bool = True) -> None:
        self.is_connected = True

    def disconnect(self) -> None:
        self.is_connected = False

    def calibrate(self) -> None:
        """There are no joints."""

    configure = calibrate

    def get_observation(self) -> dict[str, float]:
        return dict(zip(_KEYS, (time.perf_counter() - self._origin_s, -1.0), strict=True))

    def send_action(self, action: dict[str, float]) -> dict[str, float]:
        self.commands.append((time.perf_counter() - self._origin_s, action["time.pos"], action["row.pos"]))
        return action


@PreTrainedConfig.register_subclass("vlachunk_waiting")
@dataclass
class WaitingConfig(PreTrainedConfig):
    inference_s: float = 0.0
    chunk_size: int = 50
    n_action_steps: int = 50

    observation_delta_indices = action_delta_indices = reward_delta_indices = None

    def validate_features(self) -> None:
        """It is never trained."""

    get_optimizer_preset = get_scheduler_preset = validate_features


class WaitingPolicy(PreTrainedPolicy):
    config_class = WaitingConfig
    name = "vlachunk_waiting"

    def __init__(self, config: WaitingConfig) -> None:
        super().__init__(config)
        self.register_buffer("rows", torch.arange(float(config.chunk_size)))
        self._action_queue: deque[Tensor] = deque()

    def supports_rtc(self) -> bool:
        return True

    def reset(self) -> None:
        self._action_queue.clear()

    def predict_action_chunk(self, batch: dict[str, Tensor], **prefix: Any) -> Tensor:
        time.sleep(self.config.inference_s)  # as a host waits for a GPU, without the GIL
        return torch.stack([batch[STATE][0, 0].expand_as(self.rows), self.rows], 1)[None]

    def select_action(self, batch: dict[str, Tensor]) -> Tensor:
        if not self._action_queue:
            self._action_queue.extend(self.predict_action_chunk(batch).unbind(1))
        return self._action_queue.popleft()

    def get_optim_params(self, *_: Any) -> None:
        """It is never trained."""

    forward = get_optim_params


def save_waiting_policy(folder: Path, inference_s: float) -> None:
    config = WaitingConfig(inference_s=inference_s)
    config.device = "cpu"
    config.input_features = {STATE: PolicyFeature(FeatureType.STATE, (len(_KEYS),))}
    config.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, (len(_KEYS),))}
    config.normalization_mapping = {}
    WaitingPolicy(config).save_pretrained(folder)
    steps = make_default_policy_processor_steps(config, None)
    before = [steps.rename_observations, steps.add_batch_dim, steps.to_device]
    for pipeline in make_policy_processor_pipelines(input_steps=before, output_steps=[steps.to_cpu]):
        pipeline.save_pretrained(folder)
