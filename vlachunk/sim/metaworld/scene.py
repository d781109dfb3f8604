"""Meta-World's tasks as scenes. Demonstrations are its own experts', pushed off course now and then."""

from collections.abc import Iterator
from itertools import count
from typing import Any, ClassVar

import numpy as np

from vlachunk.errors import require_choice
from vlachunk.sim.metaworld.env import MetaWorldEnv, task_groups
from vlachunk.sim.scene import BundledScene, ExpertFrame
from vlachunk.sim.simulation import Simulation

_OFFSETS = "offsets"  # metres from the hand to the object, then to the goal
_MAX_DISTURBED_TICKS = 180  # by then a mistake has usually left the expert stuck
_DISTURBANCE_CHANCE = 0.03  # a tick
_DISTURBANCE_TICKS = (3, 11)
_PUSH = 0.7
_WRONG_GRIP_SHARE = 0.1


class MetaWorldScene(BundledScene):
    """Its name is "metaworld/", and then a task or a group of them."""

    robot_type = "metaworld"
    labels: ClassVar = {_OFFSETS: [f"{thing}_{axis}" for thing in ("object", "goal") for axis in "xyz"]}

    def tasks(self) -> list[str]:
        groups, (prefix, task) = task_groups(), self.name.split("/", 1)
        require_choice("Meta-World task", task, [*groups, *groups["mt50"]])
        return [f"{prefix}/{each}" for each in groups.get(task, [task])]

    def demonstrate(
        self, simulation: Simulation, plan_steps: int, every: int, rng: np.random.Generator, disturbed: bool
    ) -> Iterator[ExpertFrame]:
        env: MetaWorldEnv = simulation.env
        disturbance: Iterator[np.ndarray] = iter(())
        for tick in range(_MAX_DISTURBED_TICKS) if disturbed else count():
            is_kept = tick % every == 0
            plan = env.expert_plan(plan_steps if is_kept else 1)
            action = next(disturbance, None)
            if action is None:
                action = plan[0]
                if disturbed and rng.random() < _DISTURBANCE_CHANCE:
                    disturbance = _disturb(env, rng)
            if is_kept:
                yield ExpertFrame(env.observe(), action, plan, {_OFFSETS: env.offsets()})
            if simulation.step(action):
                return

    def _registration(self) -> tuple[str, dict[str, Any]]:
        return "vlachunk/MetaWorld-v0", {"task": self.name.partition("/")[2]}


def _disturb(env: MetaWorldEnv, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The actions of one mistake that a learner might make, so that the dataset shows the way back."""
    push, wrong_grip = rng.normal(size=3) * _PUSH, rng.random() < _WRONG_GRIP_SHARE
    for _ in range(rng.integers(*_DISTURBANCE_TICKS)):
        action = env.expert_plan(1)[0]
        action[:3] = (action[:3] + push).clip(-1, 1)
        if wrong_grip:
            action[3] = -1 if action[3] > 0 else 1
        yield action
