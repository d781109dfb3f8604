"""Episodes in one scene, kept tick by tick for `demo` and `rollout`, and their statistics."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from vlachunk.control.boundary import wrap
from vlachunk.control.clocks import Clock
from vlachunk.control.executor import Executor
from vlachunk.control.report import Tick
from vlachunk.control.trace import Trace
from vlachunk.evaluation.episodes import Episode, EpisodeRunner
from vlachunk.robots.gym_robot import SCENE_SAFETY, GymRobot
from vlachunk.sim.scene import Scene
from vlachunk.sim.simulated_robot import Picture
from vlachunk.sim.simulation import Simulation
from vlachunk.tables import format_number, format_table
from vlachunk.types import Policy, decoding_label


@dataclass(frozen=True)
class Recording:
    result: Episode
    ticks: list[Tick]
    pictures: list[Picture]  # if asked for: at each tick, then at the end


class Rollouts:
    """One policy, its worker and a simulated robot, for any number of episodes."""

    def __init__(
        self,
        policy: Policy,
        scene: Scene,
        clock: Clock,
        task: str | None = None,
        rename_map: Mapping[str, str] | None = None,
        trace: Trace | None = None,
        env_options: Mapping[str, Any] | None = None,
    ) -> None:
        spec, self._trace = wrap(policy).spec, trace
        with ExitStack() as stack:
            env = stack.enter_context(scene.make(env_options))
            self.fps = Simulation(env).require_rate_hz()
            robot: Any = scene.own_robot(clock) or GymRobot(env, spec, clock, rename_map=rename_map)
            self.robot = robot
            executor = stack.enter_context(
                Executor(
                    policy,
                    robot,
                    self.fps,
                    clock=clock,
                    safety=SCENE_SAFETY,
                    rename_map=rename_map,
                    trace=trace,
                )
            )
            self._runner = EpisodeRunner(executor, spec, self.robot, task)
            self._runner.begin(0)  # so that the robot's joints are known
            if trace:
                keys = [key for key, kind in robot.observation_features.items() if kind is float]
                trace.measure = lambda: dict(zip(keys, robot.state().tolist(), strict=True))
            self._stack = stack.pop_all()

    def run(
        self,
        seed: int,
        options: Mapping[str, Any] | None = None,
        on_tick: Callable[[], None] | None = None,
        draws: bool = False,
        most_ticks: float = math.inf,
    ) -> Recording:
        ticks: list[Tick] = []
        pictures = []
        if self._trace:
            self._trace.labels = {"seed": seed}

        def record(tick: Tick) -> None:
            ticks.append(tick)
            if draws:
                pictures.append(self.robot.picture())
            if on_tick:
                on_tick()

        result = self._runner.run(seed, options, until=lambda: len(ticks) >= most_ticks, on_tick=record)
        return Recording(result, ticks, [*pictures, self.robot.picture()] if draws else [])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()


def summarize(results: Sequence[Episode], chunk_steps: int) -> dict[str, Any]:
    """Costs are for each `chunk_steps` verified rows, so a chunk that was cut short counts pro rata."""
    reports = [result.report for result in results]
    lateness_s = np.concatenate([report.lateness_s for report in reports])
    chunks = sum(sum(report.chunk_rows) for report in reports) / chunk_steps
    ages_s = np.concatenate([report.observation_age_s for report in reports])
    successes = sum(result.success for result in results)
    return {
        "successes": successes,
        "success_rate": successes / len(results),
        "chunk_ms": sum(sum(report.chunk_s) for report in reports) * 1000 / chunks if chunks else None,
        "chunk_passes": sum(sum(report.chunk_passes) for report in reports) / chunks if chunks else None,
        "observation_age_ms": float(ages_s.mean()) * 1000 if len(ages_s) else None,
        "lateness_p99_ms": float(np.percentile(lateness_s, 99)) * 1000 if len(lateness_s) else None,
        **{
            name: sum(getattr(report, name) for report in reports)
            for name in ("ticks", "starved_ticks", "startup_ticks", "overruns", "drafted_ticks")
        },
        "episodes": [
            {
                "seed": result.seed,
                "task": result.task,
                "success": result.success,
                "outcome": result.outcome,
                "ticks": result.report.ticks,
                "starved_ticks": result.report.starved_ticks,
            }
            for result in results
        ],
    }


def format_summaries(summaries: Mapping[str, Mapping[str, Any]]) -> str:
    """A row for each decoding."""
    header = [
        "decoding",
        "success",
        "ms/chunk",
        "passes/chunk",
        "obs. age ms",
        "starved ticks",
        "p99 late ms",
    ]
    rows = [
        [
            decoding_label(decoding),
            f"{summary['successes']}/{len(summary['episodes'])}",
            *(format_number(summary[name]) for name in ("chunk_ms", "chunk_passes", "observation_age_ms")),
            f"{summary['starved_ticks']}/{summary['ticks']}",
            format_number(summary["lateness_p99_ms"]),
        ]
        for decoding, summary in summaries.items()
    ]
    if any(each["drafted_ticks"] for each in summaries.values()):
        header.append("the draft drove")
        for row, summary in zip(rows, summaries.values(), strict=True):
            row.append(f"{summary['drafted_ticks'] / summary['ticks']:.0%}")
    return format_table(header, rows)
