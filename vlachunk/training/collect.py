"""Record the scripted expert, pushed off course now and then, as a LeRobotDataset."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from tqdm import tqdm

from vlachunk.files import atomic_folder, write_json
from vlachunk.sim import expert
from vlachunk.sim.arm import JOINT_KEYS
from vlachunk.sim.instructions import GOALS, WORDINGS, paraphrases
from vlachunk.sim.task import SortingTask, training_rng
from vlachunk.sim.world import CAMERAS, RATE_HZ
from vlachunk.training import columns
from vlachunk.training.recipe import Recipe

_DISTURBANCE_CHANCE = 0.05  # a tick
_DISTURBANCE_TICKS = (3, 10)
_PUSH_DEGREES = np.array([3.0, 3.0, 3.0, 2.5, 4.0, 0.0])


def collect(recipe: Recipe, out: Path) -> None:
    settings, plan_steps = recipe.collect, recipe.policy.chunk_steps
    datasets.disable_progress_bars()
    task = SortingTask()
    with atomic_folder(out) as staging:
        dataset = LeRobotDataset.create(
            "local/conveyor",
            RATE_HZ,
            _features(plan_steps),
            root=staging,
            robot_type="vlachunk_conveyor",
            use_videos=False,
        )
        try:
            for episode in tqdm(range(settings.episodes), "collect", unit="episode"):
                rng = training_rng("collect", settings.seed, episode)
                task.reset(rng)
                chance = _DISTURBANCE_CHANCE if rng.random() < settings.disturbed_share else 0.0
                for frame in _demonstrate(task, plan_steps, rng, chance):
                    dataset.add_frame(frame)
                dataset.save_episode()
        finally:
            dataset.finalize()
        wordings = {goal.phrase(text): paraphrases(goal) for goal in GOALS for text in WORDINGS["scene"]}
        write_json(staging / columns.PARAPHRASES_FILE, {"format_version": 1, "paraphrases": wordings})


def _features(plan_steps: int) -> dict[str, dict[str, Any]]:
    joints = {"dtype": "float32", "shape": (len(JOINT_KEYS),), "names": list(JOINT_KEYS)}
    images = {
        columns.IMAGE_PREFIX + name: {"dtype": "image", "shape": shape, "names": ["height", "width", "channels"]}
        for name, shape in CAMERAS.items()
    }
    return images | {
        columns.STATE: joints,
        columns.ACTION: joints,
        columns.PLAN: {"dtype": "float32", "shape": (plan_steps * len(JOINT_KEYS),), "names": None},
        columns.CUBE_OFFSET: {"dtype": "float32", "shape": (3,), "names": ["x", "y", "z"]},
    }


def _demonstrate(
    task: SortingTask, plan_steps: int, rng: np.random.Generator, chance: float
) -> Iterator[dict[str, Any]]:
    world = task.world
    disturbance: Iterator[np.ndarray] = iter(())
    while task.outcome is None:
        observation, plan = world.observe(), expert.plan(task, plan_steps)
        action = next(disturbance, None)
        if action is None:
            action = plan[0]
            if rng.random() < chance * (3 if task.steps == 0 else 1):
                disturbance = _disturb(task, rng)
        yield {
            **{columns.IMAGE_PREFIX + name: image for name, image in observation["pixels"].items()},
            columns.STATE: observation["agent_pos"],
            columns.ACTION: world.command(action),
            columns.PLAN: plan.ravel(),
            columns.CUBE_OFFSET: (world.cube_position(task.goal.color) - world.grasp_point).astype(np.float32),
            "task": task.instruction,
        }
        task.advance()


def _disturb(task: SortingTask, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The actions of one mistake that a learner might make, so that the dataset shows the way back."""
    ticks = int(rng.integers(*_DISTURBANCE_TICKS))
    kind = rng.choice(["push", "other_goal", "stall", "gripper"], p=[0.55, 0.2, 0.1, 0.15])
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
        plan[:, 5] = 100 - plan[0, 5]
        yield from plan
