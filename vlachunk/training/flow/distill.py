"""Distil and calibrate a draft for SmolVLA, pi0 or pi0.5."""

import time
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import chain
from statistics import median

import torch

from vlachunk.errors import InputError
from vlachunk.policies.families import find_family
from vlachunk.policies.lerobot.flow import ExactFlow
from vlachunk.policies.lerobot.flow_draft import FlowDraftConfig, StoredDraft
from vlachunk.policies.parts import copy_without_draft, target_digest
from vlachunk.policies.session import Options
from vlachunk.sim.scenes import find_scene
from vlachunk.sim.simulation import Simulation
from vlachunk.training.dataset import Dataset
from vlachunk.training.distill_job import MOST_FRAMES, DistillJob
from vlachunk.training.fitting import fit
from vlachunk.training.flow import stretches
from vlachunk.training.flow.answers import answer
from vlachunk.training.flow.calibration import (
    calibrate,
    describe_calibration,
    expected_speed_up,
    find_grippers,
)
from vlachunk.training.flow.lessons import Lessons, store_answers
from vlachunk.training.flow.trials import try_check
from vlachunk.training.joints import find_moves
from vlachunk.training.team import teamwork
from vlachunk.types import STATE, Query

_TIMED_REQUESTS = 3


def distill_flow(job: DistillJob) -> None:
    """Write a copy of the folder, with a draft in it, to `out`."""
    job.require_out_elsewhere()
    recipe, digest = job.recipe.distill, target_digest(job.folder)
    with teamwork(job.out, job.device) as team, ExitStack() as scenes:
        dataset = Dataset(job.source) if job.source else None
        options = Options(device=str(team.device), trust_remote_code=job.trusted)
        model = find_family(job.folder)[1].load(job.folder, options)
        if not isinstance(model, ExactFlow):
            raise InputError(f"The policy in {job.folder} runs only plain, so it cannot check a draft.")
        learnt, held_out, sources = _choose_frames(job, model, dataset, scenes)
        run_key = f"{digest} {sources}"
        lessons = Lessons(store_answers(team, learnt, run_key))

        torch.manual_seed(recipe.seed)
        draft = lessons.new_draft(recipe.hidden_size).to(team.device)
        run_key += f" {recipe.seed} {recipe.hidden_size}"
        fit(team, "draft", draft, partial(lessons.loss, draft), recipe.draft, recipe.seed, run_key)
        run_key += recipe.draft.model_dump_json()
        trials = try_check(team, model, draft.requires_grad_(False), held_out, lessons.chunks, run_key)
        if not team.leads:
            return

        names = model.spec.action_keys or (dataset.joints if dataset else ())
        speeds = tuple(at for at, is_move in enumerate(_moves(job, dataset)) if is_move)
        calibration, report = calibrate(
            trials, draft.actions.std.cpu(), find_grippers(names, lessons.chunks), speeds
        )
        config = FlowDraftConfig(**asdict(draft.size), **calibration._asdict(), target_digest=digest)
        stored = StoredDraft(config, draft)
        exact_s, drafted_s = _time_requests(model, stored, next(held_out[0].answers(1)).queries[0])
        report |= {"exact_ms": 1000 * exact_s, "drafted_ms": 1000 * drafted_s}
        report["speed_up"] = expected_speed_up(report["drafts_passed"], exact_s, drafted_s)
        with copy_without_draft(job.folder, job.out) as staging:
            stored.save(staging, report)
        print(describe_calibration(report), f"Wrote the policy and its draft to {job.out}", sep="\n")


def _moves(job: DistillJob, dataset: Dataset | None) -> list[bool]:
    if dataset and not job.names_scenes:
        return find_moves(dataset)
    with find_scene(job.recipe.collect.scenes(1)[0]).make() as env:
        simulation = Simulation(env)
        simulation.reset(0)
        moves = simulation.moves()
    return moves


def _choose_frames(
    job: DistillJob, model: ExactFlow, dataset: Dataset | None, scenes: ExitStack
) -> tuple[list[stretches.Stretch], list[stretches.Stretch], str]:
    """Those to learn from, those held out, and all that they depend on. Two sources share the frames."""
    recipe, plays = job.recipe.distill, job.names_scenes or not dataset
    frames = (job.frames or MOST_FRAMES) // (2 if plays and dataset else 1)
    sources, key = [], str(frames)
    if dataset:
        sources.append(stretches.from_dataset(model, dataset, frames))
        key += f" {dataset.fingerprint}"
    if plays:
        names = job.recipe.collect.scenes(max(2, recipe.episodes))
        sources.append(stretches.from_rollouts(model, names, recipe.seed, frames, scenes))
        key += f" {recipe.seed} {recipe.episodes} {job.recipe.collect.env}"
    for source in sources:  # one that does not suit the policy fails now, and not after the other's hours
        next(source[0].answers(1))
    learnt, held_out = (list(chain(*parts)) for parts in zip(*map(stretches.split, sources), strict=True))
    return learnt, held_out, key


@torch.inference_mode()
def _time_requests(model: ExactFlow, stored: StoredDraft, query: Query) -> tuple[float, float]:
    """Seconds for an exact chunk, and for a drafted and checked one."""
    drafter, times_s = stored.on(model.engine, model.config.max_action_dim), []
    drafter.grippers = []  # whose change would skip the check
    for _ in range(_TIMED_REQUESTS):
        started_s, found = time.perf_counter(), answer(model, [query])
        memory, between_s = found.memory, time.perf_counter()
        batch = model.batch(*query)
        drafter.checked(model.layout.request(batch), batch[STATE], memory, 1.0)
        times_s.append((between_s - started_s, time.perf_counter() - between_s))
    exact_s, drafted_s = map(median, zip(*times_s, strict=True))
    return exact_s, drafted_s
