"""The trials of `rollout` and `demo`, which keep a real robot's timeouts, and their summaries."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from vlachunk.control.clocks import MeasuredCost, PassCost
from vlachunk.control.runners import BasePolicy
from vlachunk.control.trace import Trace
from vlachunk.evaluation.episodes import Episode, Trial
from vlachunk.evaluation.suite import Suite
from vlachunk.files import Json
from vlachunk.sim.robot import SCENE_SAFETY
from vlachunk.sim.scenes import find_scene
from vlachunk.spec import PolicySpec
from vlachunk.tables import format_rows
from vlachunk.types import decoding_label


@contextmanager
def open_rollouts(
    policy: BasePolicy, suite: Suite, cost: PassCost | MeasuredCost, trace: Trace | None = None
) -> Iterator[Trial]:
    """Yield a trial in the suite's one scene, on the scene's own robot if it has one."""
    scene = find_scene(suite.env[0])
    make_trial = partial(Trial, safety=SCENE_SAFETY, custom_robot=scene.custom_robot, trace=trace)
    with scene.make(suite.env_options) as env, closing(make_trial(policy, env, suite, cost)) as trial:
        trial.begin(0)  # so that the robot's joints are known
        if trace:
            robot = trial.simulation
            keys = [key for key, kind in robot.observation_features.items() if kind is float]
            trace.measure = lambda: dict(zip(keys, robot.state().tolist(), strict=True))
        yield trial


def summarize(results: Sequence[Episode], spec: PolicySpec) -> Json:
    """Summarize episodes. Costs are for a whole chunk, so a chunk that was cut short counts in proportion."""
    reports = [result.report for result in results]
    lateness_s = np.concatenate([report.lateness_s for report in reports])
    chunks = sum(sum(report.chunk_rows) for report in reports) / (spec.chunk_steps or 1)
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


def format_summaries(summaries: Mapping[str, Json]) -> str:
    """Format a table with a row for each decoding."""
    columns = {
        "decoding": "{label}",
        "success": "{successes}/{count}",
        "ms/chunk": "{chunk_ms:.1f}",
        "passes/chunk": "{chunk_passes:.1f}",
        "obs. age ms": "{observation_age_ms:.1f}",
        "starved ticks": "{starved_ticks}/{ticks}",
        "p99 late ms": "{lateness_p99_ms:.1f}",
    }
    rows = []
    for decoding, summary in summaries.items():
        rows.append(summary | {"label": decoding_label(decoding), "count": len(summary["episodes"])})
        rows[-1]["drafted_share"] = summary["drafted_ticks"] / max(1, summary["ticks"])
    if any(row["drafted_ticks"] for row in rows):
        columns["the draft drove"] = "{drafted_share:.0%}"
    return format_rows(rows, columns)
