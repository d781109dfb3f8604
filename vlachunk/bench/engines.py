"""The executor beside LeRobot's sync and RTC engines, in real time, with one policy and robot.

Timing is read off the commands alone. The robot's state is the time. The policy waits, and answers each row
with that time and the row's number.
"""

import math
import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.inference import RTCInferenceConfig, SyncInferenceConfig
from lerobot.policies import PreTrainedPolicy
from lerobot.processor import make_default_policy_processor_steps, make_policy_processor_pipelines
from lerobot.robots import Robot, RobotConfig
from lerobot.rollout import RolloutConfig, build_rollout_context, create_strategy
from torch import Tensor
from tqdm import tqdm

from vlachunk.bench.timer import interleave
from vlachunk.control.executor import Executor
from vlachunk.control.safety import Safety
from vlachunk.files import Fields
from vlachunk.policies.loading import open_policy
from vlachunk.tables import format_rows
from vlachunk.types import ACTION, STATE

_KEYS = ("time.pos", "row.pos")
_FPS = 30
_TASK = "Keep time."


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
        """Do nothing, as there are no joints."""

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
        """Do nothing, as it is never trained."""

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

    def predict_action_chunk(self, batch: dict[str, Tensor], **prefix: object) -> Tensor:
        time.sleep(self.config.inference_s)  # as a host waits for a GPU, without the GIL
        return torch.stack([batch[STATE][0, 0].expand_as(self.rows), self.rows], 1)[None]

    def select_action(self, batch: dict[str, Tensor]) -> Tensor:
        if not self._action_queue:
            self._action_queue.extend(self.predict_action_chunk(batch).unbind(1))
        return self._action_queue.popleft()

    def get_optim_params(self, *_: object) -> None:
        """Do nothing, as it is never trained."""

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


def benchmark_engines(
    seconds: float, seed: int, inference_ms: Sequence[int] = (50, 200, 500)
) -> list[Fields]:
    """Time each engine. LeRobot's run in `lerobot-rollout`'s own loop, with their default settings."""
    engines: dict[str, Callable[[str, float], StopwatchRobot]] = {
        "vlachunk": _run_executor,
        "LeRobot sync": partial(_run_lerobot, SyncInferenceConfig()),
        "LeRobot RTC": partial(_run_lerobot, RTCInferenceConfig()),
    }
    order = random.Random(seed)
    rows = []
    for ms in tqdm(inference_ms, "engines", leave=False):
        with TemporaryDirectory() as folder:
            save_waiting_policy(Path(folder), ms / 1000)
            runs = {name: map(engine, [folder], [seconds]) for name, engine in engines.items()}
            robots = {name: timing.results[0] for name, timing in interleave(runs, order).items()}
        for name in engines:
            rows.append({"inference_ms": ms, "engine": name, **read_commands(robots[name].commands)})
    return rows


def read_commands(commands: Sequence[tuple[float, float, float]]) -> Fields:
    """Count from the first action on. A tick is starved if its period passes with no new action."""
    fresh = [next(same) for (_, row), same in groupby(commands, lambda command: command[1:]) if row >= 0]
    starved = sum(max(0, round((after[0] - before[0]) * _FPS) - 1) for before, after in pairwise(fresh))
    ages_ms = [1000 * (sent_s - observed_s) for sent_s, observed_s, _ in fresh]
    return {
        "ticks": len(fresh) + starved,
        "starved_ticks": starved,
        "mean_age_ms": float(np.mean(ages_ms)),
        "max_age_ms": max(ages_ms),
    }


def format_engines(rows: list[Fields]) -> str:
    columns = {
        "inference (a simulated wait), engine": "{inference_ms} ms, {engine}",
        "starved ticks": "{starved_ticks}/{ticks}",
        "mean age ms": "{mean_age_ms:.0f}",
        "oldest ms": "{max_age_ms:.0f}",
    }
    return format_rows(rows, columns)


def _run_executor(folder: str, seconds: float) -> StopwatchRobot:
    robot = StopwatchRobot(StopwatchRobotConfig())
    policy = open_policy(folder, device="cpu")
    limits = {"row": (-1, WaitingConfig.chunk_size)}
    safety = Safety(limits=limits, max_step=math.inf, return_to_start=False, refuse_untrained_state=False)
    with Executor(policy, robot, _FPS, safety=safety) as executor:
        executor.run(_TASK, seconds)
    return robot


def _run_lerobot(
    inference: SyncInferenceConfig | RTCInferenceConfig, folder: str, seconds: float
) -> StopwatchRobot:
    config = RolloutConfig(
        robot=StopwatchRobotConfig(),
        policy=PreTrainedConfig.from_pretrained(folder),
        inference=inference,
        fps=_FPS,
        duration=seconds,
        task=_TASK,
        return_to_initial_position=False,
    )
    context = build_rollout_context(config, Event())
    strategy = create_strategy(config.strategy)
    try:
        strategy.setup(context)
        strategy.run(context)
    finally:
        strategy.teardown(context)
    return context.hardware.robot_wrapper.inner
