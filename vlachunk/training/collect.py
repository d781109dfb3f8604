"""Record a scene's scripted expert as a LeRobotDataset."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from itertools import groupby
from multiprocessing import get_context, parent_process
from pathlib import Path
from threading import Thread

import numpy as np
from lerobot.datasets.aggregate import aggregate_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from tqdm import tqdm

from vlachunk.errors import InputError, VlachunkError
from vlachunk.files import Fields, atomic_folder, write_json
from vlachunk.sim import DEFAULT_SCENE
from vlachunk.sim.env import ExpertFrame, Scene, Simulation, training_rng
from vlachunk.sim.scenes import find_scene
from vlachunk.training.dataset import (
    DELTA_JOINTS_FILE,
    LABEL_PREFIX,
    PARAPHRASES_FILE,
    PLAN,
    PLAN_FILE,
    spans,
)
from vlachunk.training.recipe import Recipe
from vlachunk.training.store import progress_folder
from vlachunk.types import ACTION, IMAGE_PREFIX, STATE

_REPO_ID = "local/demonstrations"
_SHARD_EPISODES = 50


def collect(recipe: Recipe, out: Path, workers: int = 1) -> None:
    """Record shards in parallel, then join them. A repeated command keeps the shards that were finished."""
    settings = recipe.collect
    count = settings.episodes
    scenes = settings.scenes(count)
    with find_scene(scenes[0]).make() as env:
        simulation = Simulation(env)
        rate_hz = simulation.require_rate_hz()
        simulation.reset(0)
        delta_joints = [index for index, is_delta in enumerate(simulation.delta_joints()) if is_delta]
    if rate_hz % settings.frame_every:
        raise InputError(f"frame_every must divide the scene's {rate_hz} Hz, unlike {settings.frame_every}.")
    with progress_folder(out) as progress:
        parts = spans(count, _SHARD_EPISODES)
        shards = {progress / _shard_name(recipe, scenes, span): span for span in parts}
        jobs = [(recipe, folder, span) for folder, span in shards.items() if not folder.exists()]
        finished = count - sum(len(span) for *_, span in jobs)
        with tqdm(total=count, initial=finished, desc="collect", unit="episode") as bar:
            for episodes in _record_shards(jobs, min(workers, len(jobs))):
                bar.update(episodes)
        with atomic_folder(out) as staging:
            repo_ids = [_REPO_ID] * len(shards)
            aggregate_datasets(repo_ids, _REPO_ID, list(shards), staging, concatenate_data=False)
            wordings = find_scene(scenes[0]).wordings()
            write_json(staging / PARAPHRASES_FILE, {"format_version": 1, "paraphrases": wordings})
            write_json(staging / PLAN_FILE, {"format_version": 1, "rate_hz": rate_hz})
            write_json(staging / DELTA_JOINTS_FILE, {"format_version": 1, "moves": delta_joints})


def _record_shards(jobs: list[tuple[Recipe, Path, range]], workers: int) -> Iterator[int]:
    if workers <= 1:
        yield from map(_record_shard, jobs)
        return
    pool = ProcessPoolExecutor(workers, get_context("spawn"), _end_with_parent)
    try:
        for done in as_completed([pool.submit(_record_shard, job) for job in jobs]):
            yield done.result()
    except BrokenProcessPool as error:
        raise VlachunkError(
            "A worker process died. Repeat the command to resume from what was finished."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _end_with_parent() -> None:
    def wait() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    Thread(target=wait, daemon=True).start()


def _shard_name(recipe: Recipe, scenes: list[str], span: range) -> str:
    """Return a name that covers everything on which the shard's frames depend."""
    settings = recipe.collect
    name = f"{settings.seed}-{settings.disturbed_share}-{recipe.policy.chunk_steps}-{span.start}-{span.stop}"
    if (scenes[0], settings.frame_every) == (DEFAULT_SCENE, 1):
        return name
    digest = hashlib.sha256(" ".join(scenes[span.start : span.stop]).encode()).hexdigest()[:12]
    return f"{name}-{settings.frame_every}-{digest}"


def _record_shard(job: tuple[Recipe, Path, range]) -> int:
    recipe, folder, span = job
    settings = recipe.collect
    plan_steps = recipe.policy.chunk_steps
    scenes = settings.scenes(settings.episodes)
    dataset = None
    with atomic_folder(folder) as staging, ExitStack() as stack:
        for name, episodes in groupby(span, scenes.__getitem__):
            with (scene := find_scene(name)).make() as env:
                simulation = Simulation(env)
                for episode in episodes:
                    simulation.reset(rng := training_rng("collect", settings.seed, episode))
                    if dataset is None:
                        dataset = _create_dataset(staging, scene, simulation, recipe)
                        stack.callback(dataset.finalize)
                    task = simulation.require_instruction()
                    disturbed = rng.random() < settings.disturbed_share
                    frames = scene.demonstrate(simulation, plan_steps, settings.frame_every, rng, disturbed)
                    for frame in frames:
                        dataset.add_frame(_as_row(frame) | {"task": task})
                    dataset.save_episode()
    return len(span)


def _create_dataset(folder: Path, scene: Scene, simulation: Simulation, recipe: Recipe) -> LeRobotDataset:
    actions, states = simulation.keys()
    labels = {LABEL_PREFIX + label: names for label, names in scene.labels.items()}
    axes = ["height", "width", "channels"]
    features: Fields = {}
    for name, image in simulation.observe()["pixels"].items():
        features[IMAGE_PREFIX + name] = {"dtype": "image", "shape": image.shape, "names": axes}
    for key, names in {STATE: states, ACTION: actions, **labels}.items():
        features[key] = {"dtype": "float32", "shape": (len(names),), "names": names}
    plan_size = recipe.policy.chunk_steps * len(actions)
    features[PLAN] = {"dtype": "float32", "shape": (plan_size,), "names": None}
    fps = int(simulation.require_rate_hz() // recipe.collect.frame_every)
    return LeRobotDataset.create(_REPO_ID, fps, features, folder, scene.robot_type, use_videos=False)


def _as_row(frame: ExpertFrame) -> Fields:
    """Return the frame as a dataset row. It copies, as an environment may reuse its arrays."""
    return {
        **{IMAGE_PREFIX + name: np.array(image) for name, image in frame.observation["pixels"].items()},
        **{LABEL_PREFIX + label: values for label, values in frame.labels.items()},
        STATE: frame.observation["agent_pos"].astype(np.float32),
        ACTION: frame.action,
        PLAN: frame.plan.ravel(),
    }
