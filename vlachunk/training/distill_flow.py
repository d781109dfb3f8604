"""Distil a draft for continuous actions, and calibrate its audit on held-out frames."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlachunk.control.draft import DraftWeights, run_draft
from vlachunk.errors import InputError
from vlachunk.files import Fields
from vlachunk.policies.audit import MIN_ROWS, accepted_rows, distances
from vlachunk.policies.flow.draft import FlowDraftNetwork, make_auditor
from vlachunk.policies.layout import as_array
from vlachunk.policies.lerobot.adapter import PlainModel
from vlachunk.policies.lerobot.model import LeRobotModel
from vlachunk.policies.lerobot.stored_draft import FlowDraftConfig, StoredDraft
from vlachunk.policies.weights import copy_without_draft, target_digest
from vlachunk.sim.env import Simulation
from vlachunk.sim.scenes import find_scene
from vlachunk.training.dataset import Dataset
from vlachunk.training.distill_job import MAX_FRAMES, DistillJob
from vlachunk.training.draft_verdict import DraftVerdict, time_chunk
from vlachunk.training.fit import fit
from vlachunk.training.segments import (
    DistillDataset,
    EpisodePlayer,
    Segment,
    dataset_segments,
    shards_of,
    split,
    store_answers,
)
from vlachunk.training.store import Columns, ProcessGroup, Store, build_store, process_group
from vlachunk.training.train import find_delta_joints

_ROUNDS = 3  # with a scene: the policy drives in the first, and the draft in the others
_EARLY_SHARE = 0.2  # of the steps, for each round but the last

type Source = Callable[[DraftWeights | None], list[Segment]]
"""Takes the draft so far."""
LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)  # of noise, from which calibration chooses
NOISES = (1.0, 0.0)  # how much of each level is really added
CORRUPTED = {
    "other_scene": "other scenes' chunks",
    "flipped": "chunks with a joint flipped",
    "other_motion": "chunks that start right, but move as in another scene",
}
KINDS = ("own", "draft", *CORRUPTED)
CLEARLY_WRONG = 1.0  # standard deviations, in some joint of the first rows
_NEGLIGIBLE = 0.02  # standard deviations
_POLICY_PASS_RATE = 0.99
_CORRUPTED_PASS_RATE = 0.035
_SECOND_LEVEL_GAIN = 0.02  # in drafts that pass, for which it is worth its cost

type Trials = Mapping[str, Tensor]
"""By frame: `chunks` [kinds, rows, joints], `residuals` [kinds, noises, levels, rows, joints], `segment`, and
the draft's `errors` [rows, joints] in the robot's units."""


def distill_flow(job: DistillJob) -> None:
    """Write a copy of the folder, with a draft in it, to `out`."""
    job.require_out_elsewhere()
    digest = target_digest(job.folder)
    with process_group(job.out, job.device) as group, ExitStack() as scenes:
        dataset = Dataset(job.source) if job.source else None
        model = job.load_target(group.device)
        assert isinstance(model, LeRobotModel)
        if isinstance(model, PlainModel):
            raise InputError(f"The policy in {job.folder} runs only plain, so it cannot audit a draft.")
        rounds, held_out, sources = _choose_frames(job, model, dataset, scenes)
        draft, learnt, run_key = _train(
            job, group, rounds, f"{digest} {sources} {job.target.options.overrides} from zeros"
        )
        speeds = tuple(index for index, is_delta in enumerate(_delta_joints(job, dataset)) if is_delta)
        trials = try_audit(group, model, draft, held_out(draft.arrays()), learnt.chunks, speeds, run_key)
        if not group.is_main_process:
            return
        calibration, report = calibrate(
            trials, draft.actions.std.cpu(), speeds, model.target.layout.max_audit_levels
        )
        report["unseen_by_policy"] = _plays(job)
        config = FlowDraftConfig(**asdict(draft.size), **calibration._asdict(), target_digest=digest)
        with copy_without_draft(job.folder, job.out) as staging:
            StoredDraft(config, draft).save(staging, report)
        verdict = _judge_draft(model, _halves(trials)[1], draft.actions.std.cpu(), calibration)
        print(describe_calibration(report), f"Wrote the policy and its draft to {job.out}", sep="\n")
        print(verdict.describe())


def _train(
    job: DistillJob, group: ProcessGroup, rounds: list[Source], run_key: str
) -> tuple[FlowDraftNetwork, DistillDataset, str]:
    """Train in rounds, each on all answers so far. Return the draft, its data, and a key of its inputs."""
    recipe = job.recipe.distill
    early_steps = max(1, round(_EARLY_SHARE * recipe.draft.steps))
    last_steps = max(1, recipe.draft.steps - early_steps * (len(rounds) - 1))
    draft: FlowDraftNetwork | None = None
    answers = Store([])
    for index, source in enumerate(rounds):
        answers += store_answers(group, source(draft.arrays() if draft else None), run_key)
        learnt = DistillDataset(answers)
        torch.manual_seed(recipe.seed)
        draft = draft or learnt.new_draft(recipe.hidden_size).to(group.device)
        steps = last_steps if index == len(rounds) - 1 else early_steps
        schedule = recipe.draft.model_copy(update={"steps": steps})
        run_key += f" {recipe.seed} {recipe.hidden_size} {schedule.model_dump_json()}"
        loss = partial(learnt.loss, draft)
        fit(group, f"draft-{index + 1}", draft, loss, schedule, recipe.seed + index, run_key)
    assert draft
    return draft, learnt, run_key


def _plays(job: DistillJob) -> bool:
    return job.names_scenes or not job.source


def _delta_joints(job: DistillJob, dataset: Dataset | None) -> list[bool]:
    if dataset and not job.names_scenes:
        return find_delta_joints(dataset)
    with closing(find_scene(job.recipe.collect.scenes(1, job.env_options)[0]).make(job.env_options)) as env:
        simulation = Simulation(env)
        simulation.reset(0)
        return simulation.delta_joints()


def _choose_frames(
    job: DistillJob, model: LeRobotModel, dataset: Dataset | None, scenes: ExitStack
) -> tuple[list[Source], Source, str]:
    """Return each round's frames, the held-out frames, and a key of what they depend on."""
    recipe = job.recipe.distill
    frames = (job.frames or MAX_FRAMES) // (2 if _plays(job) and dataset else 1)
    recorded = dataset_segments(model, dataset, frames) if dataset else []
    key = f"{frames} {dataset and dataset.fingerprint}"
    if not _plays(job):
        learnt, held_out = split(recorded)
        return [lambda _: learnt], lambda _: held_out, key

    episode_scenes = job.recipe.collect.scenes(max(2, recipe.episodes), job.env_options)
    player = EpisodePlayer(model, episode_scenes, recipe.seed, frames, scenes, job.env_options)
    played = player.segments(player.episodes)
    for first in (*recorded[:1], played[0]):  # one that does not suit the policy fails now, and not hours on
        next(first.answers(1, False))
    # The policy may have been fitted on the dataset, so only new episodes calibrate.
    learnt_episodes, held_episodes = ([segment.episode for segment in side] for side in split(played))
    by_policy, *drafts = filter(None, (learnt_episodes[start::_ROUNDS] for start in range(_ROUNDS)))
    rounds: list[Source] = [lambda _: recorded + player.segments(by_policy)]
    rounds += [partial(player.segments, episodes) for episodes in drafts]

    def both_drive(draft: DraftWeights | None) -> list[Segment]:
        return player.segments(held_episodes[::2]) + player.segments(held_episodes[1::2], draft)

    return (
        rounds,
        both_drive,
        f"{key} {recipe.seed} {recipe.episodes} {job.recipe.collect.env} {job.env_options}",
    )


class Calibration(NamedTuple):
    levels: tuple[float, ...]
    threshold: float
    speeds: tuple[int, ...]
    noise: float


def try_audit(
    group: ProcessGroup,
    model: LeRobotModel,
    draft: FlowDraftNetwork,
    segments: Sequence[Segment],
    others: Tensor,
    speeds: tuple[int, ...],
    run_key: str,
) -> Trials:
    """Audit real and corrupted chunks on held-out frames. `others` are chunks from other episodes."""
    size = draft.size
    weights = draft.arrays()
    layout = model.target.layout
    auditors = [
        make_auditor(model.target.stages, layout, LEVELS, noise, draft.actions.std) for noise in NOISES
    ]
    is_position = torch.tensor([joint not in speeds for joint in range(size.joints)])

    def in_robot_units(chunk: Tensor) -> np.ndarray:
        return as_array(model.after(model.target.actions(chunk[None].clone())))[0]

    def try_segments(span: range) -> Columns:
        torch.manual_seed(span.start)
        trials = []
        for index in span:
            for found in segments[index].answers(1, True):
                signs = torch.ones(size.joints)
                signs[torch.randint(size.joints, ())] = -1
                by_policy = found.chunks[0]
                drafted = torch.from_numpy(run_draft(weights, *found.inputs[0]))
                other = others[torch.randint(len(others), ())]
                # Any draft knows where the arm is, so an audit must tell apart more than that.
                other_motion = other + is_position * (by_policy - other)[layout.executed][0]
                chunks = [by_policy, drafted, other, by_policy * signs, other_motion]
                residuals = [
                    np.stack([by.residuals(found.context, chunk.numpy()) for by in auditors])
                    for chunk in chunks
                ]
                executed = (np.stack(values)[..., layout.executed, :] for values in (chunks, residuals))
                errors = np.abs(in_robot_units(drafted) - in_robot_units(by_policy))
                trials.append((*executed, np.int64(index), errors))
        columns = map(np.stack, zip(*trials, strict=True))
        return dict(zip(("chunks", "residuals", "segment", "errors"), columns, strict=True))

    key = f"{run_key} {KINDS} with residuals"
    store = build_store(group, "audits", key, shards_of(segments), try_segments, "segment")
    return store.take(range(len(store)))


def calibrate(
    trials: Trials, scale: Tensor, speeds: tuple[int, ...], max_levels: int
) -> tuple[Calibration, Fields]:
    """Tune the audit on half of the segments, and measure it on the rest. `scale` is each joint's std."""
    setting, measuring = _halves(trials)

    def merit(calibration: Calibration) -> float:
        passed = measure_audit(setting, scale, calibration)["drafts_passed"] or 0.0
        return passed - _SECOND_LEVEL_GAIN * len(calibration.levels)

    choices = [levels for count in range(max_levels) for levels in combinations(LEVELS, count + 1)]
    untuned = (Calibration(levels, 0, speeds, noise) for noise in NOISES for levels in choices)
    best = max((_with_threshold(setting, scale, calibration) for calibration in untuned), key=merit)
    return best, {**measure_audit(measuring, scale, best), "set_on_others": setting is not measuring}


def _halves(trials: Trials) -> tuple[Trials, Trials]:
    """Return the even segments and the odd ones, or all of them twice if there is only one."""
    is_odd = trials["segment"] % 2 == 1
    if is_odd.all() or not is_odd.any():
        return trials, trials
    even, odd = ({name: values[half] for name, values in trials.items()} for half in (~is_odd, is_odd))
    return even, odd


def _judge_draft(
    model: LeRobotModel, trials: Trials, scale: Tensor, calibration: Calibration
) -> DraftVerdict:
    drafts = _distances(trials, scale, calibration)[:, KINDS.index("draft")]
    steps = model.target.layout.steps
    return DraftVerdict(
        model.spec,
        errors=trials["errors"].numpy(),
        passed=np.array([accepted_rows(rows.tolist(), calibration.threshold) > 0 for rows in drafts]),
        segments=len(trials["segment"].unique()),
        inference_s=time_chunk(model),
        audit_cost=len(calibration.levels) / steps if steps else 0.0,
    )


def measure_audit(trials: Trials, scale: Tensor, calibration: Calibration) -> dict[str, float | None]:
    distance = _distances(trials, scale, calibration)
    accepted = torch.tensor(
        [accepted_rows(row.tolist(), calibration.threshold) for row in distance.flatten(0, 1)]
    )
    rows = dict(zip(KINDS, accepted.view(-1, len(KINDS)).T, strict=True))
    is_wrong = dict(zip(KINDS, _is_clearly_wrong(trials, scale).T, strict=True))

    def mean(values: Tensor) -> float | None:
        return float(values.float().mean()) if len(values) else None

    shares: dict[str, float | None] = {
        "frames": len(distance),
        "drafts_passed": mean(rows["draft"] > 0),
        "rows_accepted": mean(rows["draft"][rows["draft"] > 0]) or 0.0,
        "own_passed": mean(rows["own"] > 0),
    }
    for kind in CORRUPTED:
        shares[f"{kind}_refused"] = mean(rows[kind] == 0)
        shares[f"{kind}_clearly_wrong_refused"] = mean(rows[kind][is_wrong[kind]] == 0)
    return shares


def describe_calibration(report: Fields) -> str:
    def percent(key: str) -> str:
        return "-" if report[key] is None else f"{report[key]:.0%}"

    lines = [
        f"On {report['frames']} held-out frames:",
        f"  {percent('drafts_passed')} of drafts pass, with {report['rows_accepted']:.0f} rows on average. "
        f"Of the policy's own chunks, {percent('own_passed')} do.",
        *(
            f"  {percent(f'{kind}_refused')} of {name} are refused; of those that are clearly wrong, "
            f"{percent(f'{kind}_clearly_wrong_refused')}."
            for kind, name in CORRUPTED.items()
        ),
    ]
    if not report["set_on_others"]:
        lines.append("So few frames were held out that these also set the threshold. Give more episodes.")
    if not report["unseen_by_policy"]:
        lines.append("If the policy was trained on this dataset, fewer drafts may pass on a robot.")
    return "\n".join(lines)


def _distances(trials: Trials, scale: Tensor, calibration: Calibration) -> Tensor:
    """Return the audit's distances [frames, kinds, rows]."""
    residuals = trials["residuals"][:, :, NOISES.index(calibration.noise)][
        :, :, [LEVELS.index(level) for level in calibration.levels]
    ]
    return torch.from_numpy(
        distances(residuals.numpy(), (trials["chunks"] / scale).numpy(), calibration.speeds)
    )


def _is_clearly_wrong(trials: Trials, scale: Tensor) -> Tensor:
    """Return which chunks [frames, kinds] are far off. Flipping a joint at its mean changes nothing."""
    first = trials["chunks"][:, :, :MIN_ROWS]
    return ((first - first[:, :1]) / scale).abs().amax((2, 3)) >= CLEARLY_WRONG


def _with_threshold(trials: Trials, scale: Tensor, calibration: Calibration) -> Calibration:
    """Set a threshold that passes nearly all of the policy's chunks, unless corrupted ones would pass."""
    distance = _distances(trials, scale, calibration)[..., :MIN_ROWS].amax(2)
    by_policy, drafted, other, flipped, other_motion = distance.unbind(1)
    usual = float(by_policy.median())
    widest = float(by_policy.quantile(_POLICY_PASS_RATE))
    # A policy that gives one answer, as ACT does, agrees with its own chunks exactly. They then say
    # nothing of how near is near enough, so the drafts stand in for them.
    if widest < _NEGLIGIBLE:
        usual = max(usual, min(float(drafted.median()), _NEGLIGIBLE))
        widest = max(widest, float(drafted.quantile(_POLICY_PASS_RATE)))
    is_wrong = _is_clearly_wrong(trials, scale)[:, KINDS.index("flipped")]

    def limit(corrupted: Tensor) -> float:
        return (
            float(corrupted.quantile(_CORRUPTED_PASS_RATE, interpolation="lower"))
            if len(corrupted)
            else math.inf
        )

    # A joint at rest is the same when it is corrupted so, and must not close the audit to everything.
    subtle = max(min(limit(flipped), limit(other_motion)), usual)
    threshold = min(widest, limit(other), limit(flipped[is_wrong]), subtle)
    return calibration._replace(threshold=threshold)
