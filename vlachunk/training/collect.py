"""Record a scene's scripted expert as a LeRobotDataset."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from lerobot.datasets.aggregate import aggregate_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from tqdm import tqdm

from vlachunk.errors import InputError
from vlachunk.files import atomic_folder, write_json
from vlachunk.sim import catalog
from vlachunk.sim.task import training_rng
from vlachunk.training import columns, conveyor_demonstrations, meta_world_demonstrations
from vlachunk.training.recipe import Recipe
from vlachunk.training.team import progress_folder

_REPO_ID = "local/demonstrations"
_SHARD_EPISODES = 50


def collect(recipe: Recipe, out: Path, workers: int = 1) -> None:
    """Record shards in parallel, then join them. A repeated command keeps the shards that were finished."""
    settings, count = recipe.collect, recipe.collect.episodes
    scenes = settings.scenes(count)
    with catalog.make(scenes[0]) as env:
        rate_hz = env.metadata["render_fps"]
    if rate_hz % settings.frame_every:
        raise InputError(f"frame_every must divide the scene's {rate_hz} Hz, unlike {settings.frame_every}.")
    with progress_folder(out) as progress:
        spans = (
            range(start, min(start + _SHARD_EPISODES, count)) for start in range(0, count, _SHARD_EPISODES)
        )
        shards = {progress / _shard_name(recipe, scenes, span): span for span in spans}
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
            wordings = _teacher(scenes[0]).wordings()
            write_json(staging / columns.PARAPHRASES_FILE, {"format_version": 1, "paraphrases": wordings})
            write_json(staging / columns.PLAN_FILE, {"format_version": 1, "rate_hz": rate_hz})


def _teacher(scene: str) -> Any:
    return conveyor_demonstrations if scene == catalog.CONVEYOR else meta_world_demonstrations


def _shard_name(recipe: Recipe, scenes: list[str], span: range) -> str:
    """It names everything that the shard's frames depend on."""
    settings = recipe.collect
    name = f"{settings.seed}-{settings.disturbed_share}-{recipe.policy.chunk_steps}-{span.start}-{span.stop}"
    if (scenes[0], settings.frame_every) == (catalog.CONVEYOR, 1):
        return name
    digest = hashlib.sha256(" ".join(scenes[span.start : span.stop]).encode()).hexdigest()[:12]
    return f"{name}-{settings.frame_every}-{digest}"


def _record_shard(job: tuple[Recipe, Path, range]) -> int:
    recipe, folder, span = job
    settings, plan_steps = recipe.collect, recipe.policy.chunk_steps
    scenes, dataset = settings.scenes(settings.episodes), None
    with atomic_folder(folder) as staging, ExitStack() as stack:
        for scene, episodes in groupby(span, scenes.__getitem__):
            with catalog.make(scene) as env:
                teacher = _teacher(scene)
                if dataset is None:
                    fps = env.metadata["render_fps"] // settings.frame_every
                    features = _features(env, plan_steps, teacher.LABELS)
                    robot = "vlachunk_conveyor" if scene == catalog.CONVEYOR else "metaworld"
                    dataset = LeRobotDataset.create(_REPO_ID, fps, features, staging, robot, use_videos=False)
                    stack.callback(dataset.finalize)
                for episode in episodes:
                    env.np_random = rng = training_rng("collect", settings.seed, episode)
                    env.reset()
                    disturbed = rng.random() < settings.disturbed_share
                    for frame in teacher.demonstrate(env, plan_steps, settings.frame_every, rng, disturbed):
                        dataset.add_frame(frame)
                    dataset.save_episode()
    return len(span)


def _features(env: Any, plan_steps: int, labels: dict[str, list[str]]) -> dict[str, dict[str, Any]]:
    actions = env.metadata["action_names"]
    images = {
        columns.IMAGE_PREFIX + name: {
            "dtype": "image",
            "shape": space.shape,
            "names": ["height", "width", "channels"],
        }
        for name, space in env.observation_space["pixels"].items()
    }
    named = {columns.STATE: env.metadata["state_names"], columns.ACTION: actions, **labels}
    return {
        **images,
        **{
            key: {"dtype": "float32", "shape": (len(each),), "names": list(each)}
            for key, each in named.items()
        },
        columns.PLAN: {"dtype": "float32", "shape": (plan_steps * len(actions),), "names": None},
    }
