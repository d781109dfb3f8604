"""A scripted expert for the conveyor, which is sometimes pushed off course to make better demonstrations.

It reads the cube's true position. Its plan depends on the present state alone, and assumes the middle belt
speed, because a policy cannot see the true one. So any frame can be labelled, however the arm got there, and
equal views get equal labels.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import ClassVar

import numpy as np

from vlachunk.control.clocks import Clock
from vlachunk.sim.conveyor.env import SimulatedArm
from vlachunk.sim.conveyor.task import BELT_SPEED_M_S, GOALS, WORDINGS, Goal, SortingTask, paraphrases
from vlachunk.sim.conveyor.world import CLOSED, CUBE_REST_Z_M, OPEN, RATE_HZ, joints_for
from vlachunk.sim.env import BundledScene, ExpertFrame, Simulation

_BELT_M_PER_TICK = sum(BELT_SPEED_M_S) / 2 / RATE_HZ
_SERVO_RESPONSE = 0.54  # the share of the way to its target that a servo covers in a tick
_GAIN = 0.6
_MAX_LEAD_M = 0.017
_MAX_VERTICAL_LEAD_M = 0.012
_GRASP_Z_M = CUBE_REST_Z_M - 0.002
_HOVER_M = 0.045
_CARRY_Z_M = 0.08
_JAWS_ON_CUBE = 41.0
_JAWS_PER_TICK = 22.0
_CUBE_OFFSET = "cube_offset"  # metres from the grasp point to the named cube
# Once a mistake has lost the cube, more frames teach nothing.
_MAX_FRAMES = 120
_ON_TABLE_BELOW_M = 0.015
_DISTURBANCE_CHANCE = 0.05  # in each tick
_DISTURBANCE_TICKS = (3, 10)
_PUSH_DEGREES = np.array([3.0, 3.0, 3.0, 2.5, 4.0, 0.0])


def expert_plan(task: SortingTask, steps: int, goal: Goal | None = None) -> np.ndarray:
    """Return the next joint targets, float32 [steps, 6], from a simple model of the arm and the cube."""
    world = task.world
    goal = goal or task.goal
    hand = world.grasp_point
    cube = world.cube_position(goal.color)
    destination = world.bin_position(goal.bin)
    jaws = float(world.joints[5])
    actions = np.empty((steps, 6), np.float32)
    for step in range(steps):
        offset = cube - hand
        between_jaws = abs(offset[0]) < 0.02 and abs(offset[1]) < 0.017 and abs(offset[2]) < 0.016
        held = between_jaws and _JAWS_ON_CUBE - 6 < jaws < _JAWS_ON_CUBE + 9
        to_bin_m = math.hypot(*(destination - cube)[:2])
        if to_bin_m < 0.025 or (to_bin_m < 0.06 and not held):
            lead = _carry(hand, destination)
            grip = OPEN
        elif held:
            lead = _carry(hand, destination)
            grip = CLOSED
        else:
            lead, grip = _reach(hand, cube, jaws, between_jaws)
        actions[step] = [*joints_for(*(hand + lead)), grip]

        hand = hand + _SERVO_RESPONSE * lead
        cube = cube + (_SERVO_RESPONSE * lead if held else (0, -_BELT_M_PER_TICK, 0))
        jaws += max(-_JAWS_PER_TICK, min(_JAWS_PER_TICK, grip - jaws))
        if between_jaws and grip == CLOSED:
            jaws = max(jaws, _JAWS_ON_CUBE)
    return actions


def _reach(hand: np.ndarray, cube: np.ndarray, jaws: float, between_jaws: bool) -> tuple[np.ndarray, float]:
    """Descend along a funnel onto the moving cube, and close once there."""
    miss_m = math.hypot(*(cube - hand)[:2])
    arrived = miss_m < 0.011 and hand[2] < _GRASP_Z_M + 0.009
    closing = between_jaws and jaws > _JAWS_ON_CUBE - 6 and (arrived or jaws < 85)
    # Jaws that are not open must not come down on the cube.
    height_m = 0.0 if closing else _HOVER_M * max(_ramp(miss_m, 0.009, 0.035), _ramp(-jaws, -90, -60))
    lead = _lead(hand, cube, _GRASP_Z_M + height_m)
    # Low down, sideways motion would sweep other cubes along.
    lead[:2] *= 1 - 0.8 * _ramp(miss_m, 0.02, 0.04) * (1 - _ramp(hand[2], 0.04, 0.06))
    lead[1] -= _BELT_M_PER_TICK / _SERVO_RESPONSE
    return lead, CLOSED if closing else OPEN


def _carry(hand: np.ndarray, destination: np.ndarray) -> np.ndarray:
    lead = _lead(hand, destination, _CARRY_Z_M)
    lead[:2] *= _ramp(hand[2], 0.04, 0.065)
    return lead


def _lead(hand: np.ndarray, over: np.ndarray, z: float) -> np.ndarray:
    """Return the command's offset [3] from the hand, to approach height `z` above the point `over`."""
    lead = _GAIN * (np.array([over[0], over[1], z]) - hand)
    lead[:2] /= math.hypot(1, math.hypot(*lead[:2]) / _MAX_LEAD_M)
    lead[2] /= math.hypot(1, lead[2] / _MAX_VERTICAL_LEAD_M)
    return lead


def _ramp(value: float, start: float, end: float) -> float:
    return min(1.0, max(0.0, (value - start) / (end - start)))


class ConveyorScene(BundledScene):
    robot_type = "vlachunk_conveyor"
    labels: ClassVar = {_CUBE_OFFSET: ["x", "y", "z"]}
    reset_options = ("wording", "other_cube")
    parallel_episodes = 50

    def custom_robot(self, clock: Clock) -> SimulatedArm:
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
        observation = world.observe()
        plan = expert_plan(task, plan_steps)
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
    """Yield the actions of one mistake that a policy might make, so that the dataset shows a recovery."""
    ticks = int(rng.integers(*_DISTURBANCE_TICKS))
    kind = rng.choice(["push", "other_goal", "stall", "close_early"], p=[0.55, 0.2, 0.1, 0.15])
    if kind == "push":
        offset = rng.normal(size=6) * _PUSH_DEGREES
        for _ in range(ticks):
            yield expert_plan(task, 1)[0] + offset
    elif kind == "other_goal":
        goals = [goal for goal in GOALS if goal.color in task.world.colors]
        yield from expert_plan(task, ticks + 3, goals[rng.integers(len(goals))])
    elif kind == "stall":
        yield from [expert_plan(task, 1)[0]] * ticks
    else:
        plan = expert_plan(task, ticks)
        plan[:, 5] = CLOSED
        yield from plan
