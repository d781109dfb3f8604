"""Conveyor episodes through the executor, and their statistics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from vlachunk.control.clocks import Clock
from vlachunk.control.executor import Executor
from vlachunk.control.report import RunReport, Tick
from vlachunk.evaluation.tables import format_number, format_table
from vlachunk.sim.robot import SimulatedArm
from vlachunk.sim.world import RATE_HZ, Snapshot
from vlachunk.types import Policy, decoding_label


@dataclass(frozen=True)
class EpisodeResult:
    seed: int
    task: str
    outcome: str
    report: RunReport

    @property
    def success(self) -> bool:
        return self.outcome == "success"


@dataclass(frozen=True)
class Recording:
    result: EpisodeResult
    ticks: list[Tick]
    joints: list[np.ndarray]  # measured at each tick
    snapshots: list[Snapshot]  # at each tick, then at the end


class ConveyorRuns:
    """One policy, its worker and a simulated arm, for any number of episodes."""

    def __init__(self, policy: Policy, clock: Clock) -> None:
        self.arm = SimulatedArm(clock=clock)
        self._executor = Executor(policy, self.arm, RATE_HZ, clock=clock)

    def run(
        self,
        seed: int,
        wording: str = "scene",
        other_cube: bool = False,
        on_tick: Callable[[], None] | None = None,
    ) -> Recording:
        """With `other_cube`, the seed's scene is kept, but the instruction names another of its cubes."""
        arm, options = self.arm, {"wording": wording}
        arm.reset(seed, options)
        world = arm.sorting.world
        if other_cube:
            color = world.colors[world.colors.index(arm.sorting.goal.color) - 1]
            arm.reset(seed, options | {"color": color})
        ticks, joints, snapshots = [], [], []

        def record(tick: Tick) -> None:
            ticks.append(tick)
            joints.append(world.joints)
            snapshots.append(world.snapshot())
            if on_tick:
                on_tick()

        task = arm.task_description
        report = self._executor.run(task, until=lambda: arm.sorting.outcome is not None, on_tick=record)
        result = EpisodeResult(seed, task, str(arm.sorting.outcome), report)
        return Recording(result, ticks, joints, [*snapshots, world.snapshot()])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executor.close()


def summarize(results: Sequence[EpisodeResult], chunk_steps: int) -> dict[str, Any]:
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
            for name in ("ticks", "starved_ticks", "startup_ticks", "overruns")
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
    return format_table(header, rows)
