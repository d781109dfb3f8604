"""What the control loop itself costs, with two 640x480 cameras and a policy that is always busy."""

import math
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from typing import cast

import numpy as np
import psutil
from tqdm import tqdm

from vlachunk.bench.timer import interleave
from vlachunk.control.clocks import WallClock
from vlachunk.control.controller import Controller
from vlachunk.control.executor import Executor
from vlachunk.control.messages import Request, Session
from vlachunk.control.runners import BasePolicy
from vlachunk.control.safety import Safety
from vlachunk.control.trace import Tick
from vlachunk.files import Fields
from vlachunk.remote.process import ProcessRunner
from vlachunk.spec import PolicySpec
from vlachunk.tables import format_rows
from vlachunk.types import Chunk, Features, Observation, Reading, SceneObservation

_FPS = 30
_TURN_S = 10
_INFERENCE_S = 0.1
_LEADER_READ_S = 0.002  # as on a serial bus
_CHUNK_STEPS = 50
_STEP_TURNS = 12  # which are enough for a 99th percentile
_JOINTS = [f"joint_{index}.pos" for index in range(6)]
_CAMERAS = dict.fromkeys(("front", "wrist"), (480, 640, 3))
_SAFETY = Safety(max_step=5)
_TASK = "Wave."


class _BusySession(Session):
    def answer(self, request: Request) -> Iterator[Chunk]:
        done_s = time.perf_counter() + _INFERENCE_S
        while time.perf_counter() < done_s:
            cast(SceneObservation, request.observation)["pixels"]["front"].sum()
        phases = done_s + np.arange(_CHUNK_STEPS)[:, None] / _FPS + np.arange(len(_JOINTS))
        yield Chunk(np.sin(phases).astype(np.float32))


class BusyPolicy(BasePolicy):
    """A policy that keeps one core of its worker process busy for each chunk."""

    spec = PolicySpec(action_keys=_JOINTS, cameras=_CAMERAS, rate_hz=_FPS)
    session = _BusySession()

    def make_runner(self) -> ProcessRunner:
        return ProcessRunner(BusyPolicy)


class _NoisyRobot:
    """A robot that follows each command at once, and whose cameras give noise."""

    is_connected = True

    def __init__(self, seed: int) -> None:
        self.action_features: Features = dict.fromkeys(_JOINTS, float)
        self.observation_features: Features = {**self.action_features, **_CAMERAS}
        rng = np.random.default_rng(seed)
        self._pose = dict.fromkeys(_JOINTS, 0.0)
        noise = partial(rng.integers, 0, 256, dtype=np.uint8)
        views = [{name: noise(size) for name, size in _CAMERAS.items()} for _ in range(7)]
        self._views = cycle(views)

    def get_observation(self) -> Reading:
        return self._pose | next(self._views)

    def send_action(self, action: dict[str, float]) -> dict[str, float]:
        self._pose = action
        return action

    def connect(self) -> None:
        """Do nothing, as it is always connected."""

    disconnect = connect


class _WavingLeader:
    action_features = dict.fromkeys(_JOINTS, float)
    is_connected = True

    def get_action(self) -> dict[str, float]:
        time.sleep(_LEADER_READ_S)
        return dict.fromkeys(_JOINTS, math.sin(time.perf_counter()))

    def connect(self) -> None:
        """Do nothing, as it is always connected."""

    disconnect = connect


def benchmark_control(seconds: int, seed: int) -> list[Fields]:
    """Return a row for each mode. The modes take turns of 10 s, until each has run for `seconds`."""
    turns = -(-seconds // _TURN_S)
    turn_s = min(seconds, _TURN_S)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        robot = _NoisyRobot(seed)
        controller = stack.enter_context(Controller(BusyPolicy(), _FPS, safety=_SAFETY, trace=folder))
        step_turns = min(turns, _STEP_TURNS)
        runs = {"Controller.step takes, traced": islice(_steps(controller, robot, turn_s), step_turns)}
        runs["copying the two frames alone takes"] = islice(_copies(robot, turn_s), step_turns)
        for name, trace in (("a tick is late by", None), ("a tick is late by, traced", folder)):
            executor = stack.enter_context(Executor(BusyPolicy(), robot, _FPS, safety=_SAFETY, trace=trace))
            runs[name] = islice(_lateness(executor, turn_s), turns)
        with_leader = Executor(
            BusyPolicy(), robot, _FPS, safety=_SAFETY, trace=folder, leader=_WavingLeader()
        )
        name = "a tick is late by, traced, half of the time with a leader"
        runs[name] = islice(_lateness_with_takeovers(stack.enter_context(with_leader), turn_s), turns)
        progress = tqdm(desc="control", total=3 * turns + 2 * step_turns, unit="turn", leave=False)
        bar = stack.enter_context(progress)
        measured = {name: map(_with_memory, run) for name, run in runs.items()}
        timings = interleave(measured, random.Random(seed), on_turn=bar.update)
    return [_row(name, timing.results) for name, timing in timings.items()]


def format_control(rows: list[Fields]) -> str:
    columns = {
        "ms": "{mode}",
        "ticks": "{ticks}",
        "median": "{p50_ms:.3f}",
        "p99": "{p99_ms:.3f}",
        "max": "{max_ms:.2f}",
    }
    return format_rows(rows, columns | {"process MB, first to last turn": "{first_mb:.1f} to {last_mb:.1f}"})


def _steps(controller: Controller, robot: _NoisyRobot, seconds: float) -> Iterator[np.ndarray]:
    while True:
        controller.reset()
        yield _time_each_tick(lambda observation: controller.step(observation, _TASK), robot, seconds)


def _copies(robot: _NoisyRobot, seconds: float) -> Iterator[np.ndarray]:
    """Time copying the frames, which a step must do because the caller may reuse its arrays."""
    copies = {name: np.ones(shape, np.uint8) for name, shape in _CAMERAS.items()}

    def copy(observation: Observation) -> None:
        for name, frame in copies.items():
            frame[...] = np.asarray(observation[name])

    while True:
        yield _time_each_tick(copy, robot, seconds)


def _time_each_tick(
    step: Callable[[Observation], dict[str, float] | None], robot: _NoisyRobot, seconds: float
) -> np.ndarray:
    clock = WallClock()
    started_s = clock.now()
    took_s = np.empty(round(seconds * _FPS))
    for tick in range(len(took_s)):
        clock.sleep_until(started_s + tick / _FPS)
        observation = robot.get_observation()
        before_s = clock.now()
        command = step(observation)
        took_s[tick] = clock.now() - before_s
        if command:
            robot.send_action(command)
    return took_s


def _lateness(executor: Executor, seconds: float) -> Iterator[np.ndarray]:
    while True:
        yield np.array(executor.run(_TASK, seconds).lateness_s)


def _lateness_with_takeovers(executor: Executor, seconds: float) -> Iterator[np.ndarray]:
    def hand_back_half_way(tick: Tick) -> None:
        if tick.time_s >= seconds / 2:
            executor.hand_back()

    while True:
        executor.take_over()
        yield np.array(executor.run(_TASK, seconds, on_tick=hand_back_half_way).lateness_s)


def _with_memory(samples_s: np.ndarray) -> tuple[np.ndarray, float]:
    return samples_s, psutil.Process().memory_info().rss / 1e6


def _row(mode: str, turns: list[tuple[np.ndarray, float]]) -> Fields:
    ms = 1000 * np.concatenate([samples_s for samples_s, _ in turns])
    ranked = dict(zip(("p50_ms", "p99_ms", "max_ms"), np.percentile(ms, (50, 99, 100)).tolist(), strict=True))
    return {"mode": mode, "ticks": len(ms), **ranked, "first_mb": turns[0][1], "last_mb": turns[-1][1]}
