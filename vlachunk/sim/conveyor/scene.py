"""The conveyor as a scene. Its demonstrations are the expert's, pushed off course now and then."""

from collections.abc import Iterator
from itertools import islice
from typing import ClassVar

import numpy as np

from vlachunk.control.clocks import Clock
from vlachunk.sim.conveyor import expert
from vlachunk.sim.conveyor.arm import CLOSED
from vlachunk.sim.conveyor.instructions import GOALS, WORDINGS, paraphrases
from vlachunk.sim.conveyor.robot import SimulatedArm
from vlachunk.sim.conveyor.task import SortingTask
from vlachunk.sim.scene import BundledScene, ExpertFrame
from vlachunk.sim.simulation import Simulation

_CUBE_OFFSET = "cube_offset"  # metres from the grasp point to the named cube
# Once a mistake has lost the cube, more frames teach nothing.
_MAX_FRAMES = 120
_ON_TABLE_BELOW_M = 0.015
_DISTURBANCE_CHANCE = 0.05  # a tick
_DISTURBANCE_TICKS = (3, 10)
_PUSH_DEGREES = np.array([3.0, 3.0, 3.0, 2.5, 4.0, 0.0])


class ConveyorScene(BundledScene):
    robot_type = "vlachunk_conveyor"
    labels: ClassVar = {_CUBE_OFFSET: ["x", "y", "z"]}
    reset_options = ("wording", "other_cube")
    parallel_episodes = 50

    def own_robot(self, clock: Clock) -> SimulatedArm:
        return SimulatedArm(clock=clock)

    def wordings(self) -> dict[str, list[str]]:
        return {goal.phrase(text): paraphrases(goal) for goal in GOALS for text in WORDINGS["scene"]}

    def demonstrate(
        self, simulation: Simulation, plan_steps: int, every: int, rng: np.random.Generator, disturbed: bool
    ) -> Iterator[ExpertFrame]:
        frames = _demonstrate(simulation.env.sorting, plan_steps, rng, _DISTURBANCE_CHANCE * disturbed)
        return islice(frames, 0, _MAX_FRAMES, every)


def _demonstrate(
    task: SortingTask, plan_steps: int, rng: np.random.Generator, chance: float
) -> Iterator[ExpertFrame]:
    world = task.world
    disturbance: Iterator[np.ndarray] = iter(())
    while task.outcome is None and not _is_dropped(task):
        observation, plan = world.observe(), expert.plan(task, plan_steps)
        action = next(disturbance, None)
        if action is None:
            action = plan[0]
            if rng.random() < chance * (3 if task.steps == 0 else 1):
                disturbance = _disturb(task, rng)
        offset = (world.cube_position(task.goal.color) - world.grasp_point).astype(np.float32)
        yield ExpertFrame(observation, world.command(action), plan, {_CUBE_OFFSET: offset})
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
