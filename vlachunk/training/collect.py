"""Record the scripted expert, pushed off course now and then, as a LeRobotDataset."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from lerobot.datasets.aggregate import aggregate_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from tqdm import tqdm

from vlachunk.files import atomic_folder, write_json
from vlachunk.sim import expert
from vlachunk.sim.arm import CLOSED, JOINT_KEYS
from vlachunk.sim.instructions import GOALS, WORDINGS, paraphrases
from vlachunk.sim.task import SortingTask, training_rng
from vlachunk.sim.world import CAMERAS, RATE_HZ
from vlachunk.training import columns
from vlachunk.training.fitting import progress_folder
from vlachunk.training.recipe import Recipe

_REPO_ID = "local/conveyor"
_SHARD_EPISODES = 50
# Once a mistake has lost the cube, more frames teach nothing.
_MAX_FRAMES = 120
_ON_TABLE_BELOW_M = 0.015
_DISTURBANCE_CHANCE = 0.05  # a tick
_DISTURBANCE_TICKS = (3, 10)
_PUSH_DEGREES = np.array([3.0, 3.0, 3.0, 2.5, 4.0, 0.0])


def collect(recipe: Recipe, out: Path, workers: int = 1) -> None:
    """Record shards in parallel, then join them. A repeated command keeps the shards that were finished."""
    count = recipe.collect.episodes
    run_key = f"{recipe.collect.seed}-{recipe.collect.disturbed_share}-{recipe.policy.chunk_steps}"
    with progress_folder(out) as progress:
        spans = (
            range(start, min(start + _SHARD_EPISODES, count)) for start in range(0, count, _SHARD_EPISODES)
        )
        shards = {progress / f"{run_key}-{span.start}-{span.stop}": span for span in spans}
        jobs = [(recipe, folder, span) for folder, span in shards.items() if not folder.exists()]
        finished = count - sum(len(span) for *_, span in jobs)
        with ExitStack() as stack, tqdm(total=count, initial=finished, desc="collect", unit="episode") as bar:
            run: Callable[..., Iterator[int]] = map
            if min(workers, len(jobs)) > 1:
                run = stack.enter_context(get_context("spawn").Pool(min(workers, len(jobs)))).imap_unordered
            for episodes in run(_record_shard, jobs):
                bar.update(episodes)
        with atomic_folder(out) as staging:
            aggregate_datasets(
                [_REPO_ID] * len(shards), _REPO_ID, list(shards), staging, concatenate_data=False
            )
            wordings = {goal.phrase(text): paraphrases(goal) for goal in GOALS for text in WORDINGS["scene"]}
            write_json(staging / columns.PARAPHRASES_FILE, {"format_version": 1, "paraphrases": wordings})


def _record_shard(job: tuple[Recipe, Path, range]) -> int:
    recipe, folder, episodes = job
    settings, plan_steps = recipe.collect, recipe.policy.chunk_steps
    task = SortingTask()
    with atomic_folder(folder) as staging:
        dataset = LeRobotDataset.create(
            _REPO_ID, RATE_HZ, _features(plan_steps), staging, "vlachunk_conveyor", use_videos=False
        )
        try:
            for episode in episodes:
                rng = training_rng("collect", settings.seed, episode)
                task.reset(rng)
                chance = _DISTURBANCE_CHANCE if rng.random() < settings.disturbed_share else 0.0
                for frame in islice(_demonstrate(task, plan_steps, rng, chance), _MAX_FRAMES):
                    dataset.add_frame(frame)
                dataset.save_episode()
        finally:
            dataset.finalize()
    return len(episodes)


def _features(plan_steps: int) -> dict[str, dict[str, Any]]:
    joints = {"dtype": "float32", "shape": (len(JOINT_KEYS),), "names": list(JOINT_KEYS)}
    images = {
        columns.IMAGE_PREFIX + name: {
            "dtype": "image",
            "shape": shape,
            "names": ["height", "width", "channels"],
        }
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
    while task.outcome is None and not _is_dropped(task):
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
