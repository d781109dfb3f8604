"""Meta-World's scripted experts, pushed off course now and then."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vlachunk.sim.meta_world import MetaWorldEnv
from vlachunk.training import columns

LABELS = {columns.OFFSETS: [f"{thing}_{axis}" for thing in ("object", "goal") for axis in "xyz"]}
_MAX_DISTURBED_TICKS = 180  # by then a mistake has usually left the expert stuck
_DISTURBANCE_CHANCE = 0.03  # a tick
_DISTURBANCE_TICKS = (3, 11)
_PUSH = 0.7
_WRONG_GRIP_SHARE = 0.1


def wordings() -> dict[str, list[str]]:
    return {}


def demonstrate(
    env: MetaWorldEnv, plan_steps: int, every: int, rng: np.random.Generator, disturbed: bool
) -> Iterator[dict[str, Any]]:
    disturbance: Iterator[np.ndarray] = iter(())
    tick, is_over = 0, False
    while not is_over:
        is_kept = tick % every == 0
        plan = env.expert_plan(plan_steps if is_kept else 1)
        action = next(disturbance, None)
        if action is None:
            action = plan[0]
            if disturbed and rng.random() < _DISTURBANCE_CHANCE:
                disturbance = _disturb(env, rng)
        if is_kept:
            yield {
                **columns.of_observation(env.observe()),
                columns.ACTION: action,
                columns.PLAN: plan.ravel(),
                columns.OFFSETS: env.offsets(),
                "task": env.task_description,
            }
        _, terminated, truncated, _ = env.advance(action)
        tick += 1
        is_over = terminated or truncated or (disturbed and tick >= _MAX_DISTURBED_TICKS)


def _disturb(env: MetaWorldEnv, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The actions of one mistake that a learner might make, so that the dataset shows the way back."""
    push, wrong_grip = rng.normal(size=3) * _PUSH, rng.random() < _WRONG_GRIP_SHARE
    for _ in range(rng.integers(*_DISTURBANCE_TICKS)):
        action = env.expert_plan(1)[0]
        action[:3] = (action[:3] + push).clip(-1, 1)
        if wrong_grip:
            action[3] = -1 if action[3] > 0 else 1
        yield action
