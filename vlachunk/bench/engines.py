"""The executor beside LeRobot's sync and RTC engines, in real time, with one policy and robot."""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

import numpy as np
from lerobot.configs import PreTrainedConfig
from lerobot.inference import RTCInferenceConfig, SyncInferenceConfig
from lerobot.rollout import RolloutConfig, build_rollout_context, create_strategy
from tqdm import tqdm

from vlachunk.bench.stopwatch import StopwatchRobot, StopwatchRobotConfig, save_waiting_policy
from vlachunk.bench.timer import interleave
from vlachunk.control.executor import Executor
from vlachunk.control.safety import Safety
from vlachunk.policies.loading import LoadedPolicy
from vlachunk.tables import format_rows

_FPS = 30
_TASK = "Keep time."


def benchmark_engines(
    seconds: float, seed: int, inference_ms: Sequence[int] = (50, 200, 500)
) -> list[dict[str, Any]]:
    """LeRobot's engines run in `lerobot-rollout`'s own loop, with their default settings."""
    engines: dict[str, Callable[[str, float], StopwatchRobot]] = {
        "vlachunk": _run_executor,
        "LeRobot sync": partial(_run_lerobot, SyncInferenceConfig()),
        "LeRobot RTC": partial(_run_lerobot, RTCInferenceConfig()),
    }
    order, rows = random.Random(seed), []
    for ms in tqdm(inference_ms, "engines", leave=False):
        with TemporaryDirectory() as folder:
            save_waiting_policy(Path(folder), ms / 1000)
            runs = {name: map(engine, [folder], [seconds]) for name, engine in engines.items()}
            robots = {name: each.results[0] for name, each in interleave(runs, order).items()}
        rows += [
            {"inference_ms": ms, "engine": name, **read_commands(robots[name].commands)} for name in engines
        ]
    return rows


def read_commands(commands: Sequence[tuple[float, float, float]]) -> dict[str, Any]:
    """From the first action on. A tick is starved if its period passes with no new action, held or not."""
    fresh = [next(same) for (_, row), same in groupby(commands, lambda each: each[1:]) if row >= 0]
    starved = sum(max(0, round((after[0] - before[0]) * _FPS) - 1) for before, after in pairwise(fresh))
    ages_ms = [1000 * (sent_s - observed_s) for sent_s, observed_s, _ in fresh]
    return {
        "ticks": len(fresh) + starved,
        "starved_ticks": starved,
        "mean_age_ms": float(np.mean(ages_ms)),
        "max_age_ms": max(ages_ms),
    }


def format_engines(rows: list[dict[str, Any]]) -> str:
    columns = {
        "inference (a simulated wait), engine": "{inference_ms} ms, {engine}",
        "starved ticks": "{starved_ticks}/{ticks}",
        "mean age ms": "{mean_age_ms:.0f}",
        "oldest ms": "{max_age_ms:.0f}",
    }
    return format_rows(rows, columns)


def _run_executor(folder: str, seconds: float) -> StopwatchRobot:
    robot, policy = StopwatchRobot(StopwatchRobotConfig()), LoadedPolicy(folder, "exact", device="cpu")
    safety = Safety(
        limits={"row": (-1, policy.chunk_steps)},
        max_step=math.inf,
        return_to_start=False,
        refuse_untrained_state=False,
    )
    with Executor(policy, robot, _FPS, safety=safety) as executor:
        executor.run(_TASK, seconds)
    return robot


def _run_lerobot(inference: Any, folder: str, seconds: float) -> StopwatchRobot:
    config = RolloutConfig(
        robot=StopwatchRobotConfig(),
        policy=PreTrainedConfig.from_pretrained(folder),
        inference=inference,
        fps=_FPS,
        duration=seconds,
        task=_TASK,
        return_to_initial_position=False,
    )
    context, strategy = build_rollout_context(config, Event()), create_strategy(config.strategy)
    try:
        strategy.setup(context)
        strategy.run(context)
    finally:
        strategy.teardown(context)
    return context.hardware.robot_wrapper.inner
