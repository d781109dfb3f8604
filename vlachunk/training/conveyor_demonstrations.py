"""The conveyor's scripted expert, pushed off course now and then."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from vlachunk.sim import expert
from vlachunk.sim.arm import CLOSED
from vlachunk.sim.env import ConveyorSortEnv
from vlachunk.sim.instructions import GOALS, WORDINGS, paraphrases
from vlachunk.sim.task import SortingTask
from vlachunk.training import columns

LABELS = {columns.CUBE_OFFSET: ["x", "y", "z"]}
# Once a mistake has lost the cube, more frames teach nothing.
_MAX_FRAMES = 120
_ON_TABLE_BELOW_M = 0.015
_DISTURBANCE_CHANCE = 0.05  # a tick
_DISTURBANCE_TICKS = (3, 10)
_PUSH_DEGREES = np.array([3.0, 3.0, 3.0, 2.5, 4.0, 0.0])


def wordings() -> dict[str, list[str]]:
    return {goal.phrase(text): paraphrases(goal) for goal in GOALS for text in WORDINGS["scene"]}


def demonstrate(
    env: ConveyorSortEnv, plan_steps: int, every: int, rng: np.random.Generator, disturbed: bool
) -> Iterator[dict[str, Any]]:
    frames = _demonstrate(env.sorting, plan_steps, rng, _DISTURBANCE_CHANCE * disturbed)
    return islice(frames, 0, _MAX_FRAMES, every)


def _demonstrate(
    task: SortingTask, plan_steps: int, rng: np.random.Generator, chance: float
) -> Iterator[dict[str, Any]]:
    world = task.world
    disturbance: Iterator[np.ndarray] = iter(())
    while task.outcome is None and not _is_dropped(task):
        observation, plan = world.observe(), expert.plan(task, plan_steps)
        action = next(disturbance, None)
        if action is None:
            action = plan[0]
            if rng.random() < chance * (3 if task.steps == 0 else 1):
                disturbance = _disturb(task, rng)
        yield {
            **columns.of_observation(observation),
            columns.ACTION: world.command(action),
            columns.PLAN: plan.ravel(),
            columns.CUBE_OFFSET: (world.cube_position(task.goal.color) - world.grasp_point).astype(
                np.float32
            ),
            "task": task.instruction,
        }
        task.advance()


def _is_dropped(task: SortingTask) -> bool:
    color = task.goal.color
    return task.world.cube_position(color)[2] < _ON_TABLE_BELOW_M and task.bin_holding(color) is None


def _disturb(task: SortingTask, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The actions of one mistake that a learner might make, so that the dataset shows the way back."""
    ticks = int(rng.integers(*_DISTURBANCE_TICKS))
    kind = rng.choice(["push", "other_goal", "stall", "close_early"], p=[0.55, 0.2, 0.1, 0.15])
    if kind == "push":
        offset = rng.normal(size=6) * _PUSH_DEGREES
        for _ in range(ticks):
            yield expert.plan(task, 1)[0] + offset
    elif kind == "other_goal":
        goals = [goal for goal in GOALS if goal.color in task.world.colors]
        yield from expert.plan(task, ticks + 3, goals[rng.integers(len(goals))])
    elif kind == "stall":
        yield from [expert.plan(task, 1)[0]] * ticks
    else:
        plan = expert.plan(task, ticks)
        plan[:, 5] = CLOSED
        yield from plan
