"""Distil a draft for SmolVLA, pi0 or pi0.5, and calibrate its audit."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

import torch

from vlachunk.control.draft import Weights
from vlachunk.errors import InputError
from vlachunk.policies.draft_network import DraftNetwork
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
from vlachunk.training.flow.calibration import calibrate, describe_calibration, try_audit
from vlachunk.training.flow.dataset import DistillDataset, store_answers
from vlachunk.training.flow.segments import Player, Segment, from_dataset, split
from vlachunk.training.joints import find_moves
from vlachunk.training.store import Store
from vlachunk.training.team import Team, teamwork

_ROUNDS = 3  # with a scene: the policy drives in the first, and the draft in the others
_EARLY_SHARE = 0.2  # of the steps, for each round but the last

type Source = Callable[[Weights | None], list[Segment]]
"""Takes the draft so far."""


def distill_flow(job: DistillJob) -> None:
    """Write a copy of the folder, with a draft in it, to `out`."""
    job.require_out_elsewhere()
    digest = target_digest(job.folder)
    with teamwork(job.out, job.device) as team, ExitStack() as scenes:
        dataset = Dataset(job.source) if job.source else None
        options = Options(device=str(team.device), trust_remote_code=job.trusted)
        model = find_family(job.folder)[1].load(job.folder, options)
        if not isinstance(model, ExactFlow):
            raise InputError(f"The policy in {job.folder} runs only plain, so it cannot audit a draft.")
        rounds, held_out, sources = _choose_frames(job, model, dataset, scenes)
        draft, learnt, run_key = _train(job, team, rounds, f"{digest} {sources}")
        trials = try_audit(team, model, draft, held_out(draft.arrays()), learnt.chunks, run_key)
        if not team.leads:
            return
        speeds = tuple(index for index, is_move in enumerate(_moves(job, dataset)) if is_move)
        calibration, report = calibrate(trials, draft.actions.std.cpu(), speeds)
        report["unseen_by_policy"] = _plays(job)
        config = FlowDraftConfig(**asdict(draft.size), **calibration._asdict(), target_digest=digest)
        with copy_without_draft(job.folder, job.out) as staging:
            StoredDraft(config, draft).save(staging, report)
        print(describe_calibration(report), f"Wrote the policy and its draft to {job.out}", sep="\n")


def _train(
    job: DistillJob, team: Team, rounds: list[Source], run_key: str
) -> tuple[DraftNetwork, DistillDataset, str]:
    """Each round adds answers, and fits the draft to all so far. The key covers all that it depends on."""
    recipe = job.recipe.distill
    early_steps = max(1, round(_EARLY_SHARE * recipe.draft.steps))
    last_steps = max(1, recipe.draft.steps - early_steps * (len(rounds) - 1))
    draft: DraftNetwork | None = None
    answers = Store([])
    for index, source in enumerate(rounds):
        answers += store_answers(team, source(draft.arrays() if draft else None), run_key)
        learnt = DistillDataset(answers)
        torch.manual_seed(recipe.seed)
        draft = draft or learnt.new_draft(recipe.hidden_size).to(team.device)
        steps = last_steps if index == len(rounds) - 1 else early_steps
        schedule = recipe.draft.model_copy(update={"steps": steps})
        run_key += f" {recipe.seed} {recipe.hidden_size} {schedule.model_dump_json()}"
        fit(
            team,
            f"draft-{index + 1}",
            draft,
            partial(learnt.loss, draft),
            schedule,
            recipe.seed + index,
            run_key,
        )
    assert draft
    return draft, learnt, run_key


def _plays(job: DistillJob) -> bool:
    return job.names_scenes or not job.source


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
) -> tuple[list[Source], Source, str]:
    """Those of each round, those held out, and all that they depend on. Two sources share the frames."""
    recipe = job.recipe.distill
    frames = (job.frames or MOST_FRAMES) // (2 if _plays(job) and dataset else 1)
    recorded = from_dataset(model, dataset, frames) if dataset else []
    key = f"{frames} {dataset and dataset.fingerprint}"
    if not _plays(job):
        learnt, held_out = split(recorded)
        return [lambda _: learnt], lambda _: held_out, key

    player = Player(model, job.recipe.collect.scenes(max(2, recipe.episodes)), recipe.seed, frames, scenes)
    played = player.segments(player.episodes)
    for first in (*recorded[:1], played[0]):  # one that does not suit the policy fails now, and not hours on
        next(first.answers(1))
    # The policy may have been fitted on the dataset, so only new episodes calibrate.
    learnt_episodes, held_episodes = ([each.episode for each in side] for side in split(played))
    own, *drafts = filter(None, (learnt_episodes[start::_ROUNDS] for start in range(_ROUNDS)))
    rounds: list[Source] = [lambda _: recorded + player.segments(own)]
    rounds += [partial(player.segments, each) for each in drafts]

    def both_drive(draft: Weights | None) -> list[Segment]:
        return player.segments(held_episodes[::2]) + player.segments(held_episodes[1::2], draft)

    return rounds, both_drive, f"{key} {recipe.seed} {recipe.episodes} {job.recipe.collect.env}"
