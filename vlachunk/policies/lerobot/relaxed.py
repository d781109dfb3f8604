"""A policy with an audited draft, on disk, in a session, and in `accelerate`. It is lossy."""

import shlex
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self, Unpack

import numpy as np
import torch
from pydantic import Field, model_validator

from vlachunk.control.draft import Draft, known_values, run_draft
from vlachunk.control.messages import Proposal, Ready, Request, Reset
from vlachunk.errors import CheckpointError, InputError
from vlachunk.files import Json, is_same_digest
from vlachunk.observations import finite_array, numbered_joints
from vlachunk.policies.engine import ANY_INSTRUCTION, Batcher
from vlachunk.policies.flow.draft import (
    Auditor,
    DraftSize,
    FlowDraftNetwork,
    accepted_rows,
    distances,
)
from vlachunk.policies.folders import DRAFT_FOLDER, read_config
from vlachunk.policies.lerobot.draft_inputs import Batch, DraftReader
from vlachunk.policies.lerobot.model import Continuation, LeRobotModel, LeRobotSession, Prepared, as_array
from vlachunk.policies.lerobot.sampler import Sampled, Sampler, Sampling, StagedSampler, about
from vlachunk.policies.options import Options
from vlachunk.policies.weights import (
    Weights,
    blank,
    outline,
    read_weights,
    shapes_of,
    target_digest,
    write_part,
)
from vlachunk.settings import Settings, Width
from vlachunk.spec import USUAL_RATE_HZ, PolicySpec
from vlachunk.speculation.acceptance import DEFAULT_REFRESH, Licence
from vlachunk.types import ENVIRONMENT, Chunk, ChunkRow, Observation, Round, Work

_KIND = "vlachunk_flow_draft"
_FORMAT_VERSION = 5
_DRAFT = Work("draft")
_DRAFT_COST = 0.35  # at most, as a share of a small policy's exact chunk, for a caller that waits for it too
_MIN_LEVEL = 0.05  # of noise
_SPARE_PROBES = 8
_WIDEST = 4.0  # of a probing action, so that a processor which clips is found out
_AFFINE_ERROR = 1e-4  # as a share of the largest value

type UnitMaps = tuple[np.ndarray, np.ndarray]
"""A `Draft`'s `to_policy` and `to_robot`."""


class FlowDraftConfig(Settings):
    cameras: int = Field(ge=0, le=16)
    state: Width
    words: Width
    rows: int = Field(gt=0, le=1024)
    joints: int = Field(gt=0, le=1024)
    hidden: Width
    levels: tuple[Annotated[float, Field(ge=_MIN_LEVEL, le=1)], ...] = Field(min_length=1, max_length=8)
    threshold: float = Field(ge=0)  # in standard deviations of a joint
    speeds: tuple[Annotated[int, Field(ge=0)], ...]  # the joints that are velocities or differences
    target_digest: str
    noise: float = Field(1.0, ge=0, le=1)  # that the audit adds, as a share of its level's. From version 5
    # Only version 3 has these. Its drafts could also read a summary of an older frame, of this width.
    gist: Width | None = Field(None, exclude=True)
    anchor: str | None = Field(None, exclude=True)
    grippers: tuple[int, ...] = Field((), exclude=True)

    @model_validator(mode="after")
    def _indices_are_joints(self) -> Self:
        if any(each >= self.joints for each in self.speeds):
            raise ValueError(f"speeds must be indices of the {self.joints} joints")
        return self

    @property
    def size(self) -> DraftSize:
        return DraftSize(self.cameras, self.state, self.words, self.rows, self.joints, self.hidden)


@dataclass(frozen=True)
class StoredDraft:
    config: FlowDraftConfig
    network: FlowDraftNetwork

    def save(self, folder: Path, held_out: Json) -> None:
        extra = {"format_version": _FORMAT_VERSION, "held_out": held_out}
        write_part(folder / DRAFT_FOLDER, _KIND, self.config, self.network.state_dict(), extra)


def load_flow_draft(folder: Path) -> StoredDraft:
    command = f"`vlachunk distill --policy {shlex.quote(str(folder))} --dataset DATA --out DIR`"
    if not (folder / DRAFT_FOLDER).exists():
        raise CheckpointError(f"{folder} has no draft, which relaxed and draft decoding need. Run {command}.")
    config, sha256 = read_config(folder / DRAFT_FOLDER, _KIND, FlowDraftConfig, _FORMAT_VERSION)
    if not is_same_digest(config.target_digest, target_digest(folder)):
        raise CheckpointError(f"The draft in {folder} was made for another target. Run {command}.")
    network = blank(FlowDraftNetwork, config.size)
    network.load_state_dict(_read_draft(folder / DRAFT_FOLDER, config, sha256))
    return StoredDraft(config, network.eval().requires_grad_(False))


def _read_draft(folder: Path, config: FlowDraftConfig, sha256: str) -> Weights:
    shapes = shapes_of(outline(FlowDraftNetwork, config.size))
    if config.gist is None:
        return read_weights(folder, shapes, sha256)
    # Version 3 was trained to do without its summary too, and has no skip.
    skip = torch.zeros(shapes.pop("skip"))
    unused = {
        "gist.mean": (config.gist,),
        "gist.std": (config.gist,),
        "read_gist.weight": (config.hidden, config.gist),
        "read_gist.bias": (config.hidden,),
    }
    weights = read_weights(folder, shapes | unused, sha256)
    return {name: weights[name] for name in shapes} | {"skip": skip}


class AuditedDraft:
    """A draft with its audit. Sessions share it."""

    def __init__(
        self,
        target: StagedSampler,
        reader: DraftReader,
        stored: StoredDraft,
        options: Options,
        chunk_s: float,
    ) -> None:
        """`chunk_s` is how long the robot plays each chunk."""
        config = stored.config
        self.layout = layout = target.layout
        if config.rows != layout.rows:
            raise CheckpointError(
                f"The draft predicts {config.rows} rows, but the policy is set to {layout.rows}."
            )
        self.config = config
        self.weights = stored.network.arrays()
        self.reader = reader
        self.auditor = Auditor(target.stages, layout, config.levels, config.noise, stored.network.actions.std)
        target.prepare_audits(len(config.levels))
        self.threshold = config.threshold * (1 if options.tolerance is None else options.tolerance)
        self.refresh = DEFAULT_REFRESH if options.refresh is None else options.refresh
        self.chunk_s = chunk_s
        self._options = options

    @property
    def audit_cost(self) -> float:
        """The most that it can add to an exact chunk, which is if the steps take all of the time."""
        steps = self.layout.steps
        return len(self.config.levels) / steps if steps else 0.0

    def sampler(self, target: StagedSampler) -> Sampler:
        """For one robot, on its own copy of the target."""
        if self._options.tolerance == 0:
            return target
        return (
            RelaxedSampler(self, target)
            if self._options.decoding == "relaxed"
            else DraftSampler(self, target)
        )

    def guess(self, batch: Batch) -> np.ndarray:
        """[rows, joints], in the policy's own units."""
        (seen,) = self.reader.inputs(batch)
        return run_draft(self.weights, *seen)

    def judge(self, context: object, actions: torch.Tensor) -> Round:
        rows = self.layout.executed
        moves = self.auditor.moves(context, actions)[:, rows]
        distance = distances(moves, actions[rows] / self.auditor.scale, self.config.speeds)
        return Round(self.auditor.scored_rows, len(distance), accepted_rows(distance, self.threshold))


class DraftSampler(Sampler):
    """The draft alone. Nothing is verified."""

    def __init__(self, drafted: AuditedDraft, target: StagedSampler) -> None:
        self.drafted = drafted
        self.target = target

    def sample(self, batch: Batch, first_rows: int = 0, **sampling: Unpack[Sampling]) -> Iterator[Sampled]:
        if not self.drafted.reader.has_cameras(batch, self.drafted.config.cameras):
            return self.target.sample(batch, first_rows, **sampling)
        return self._drafting(batch, first_rows, **sampling)

    def as_chunk(self, guess: np.ndarray) -> torch.Tensor:
        return self.target.actions(torch.tensor(guess)[None])

    def _drafting(self, batch: Batch, first_rows: int, **sampling: Unpack[Sampling]) -> Iterator[Sampled]:
        yield Sampled(self.as_chunk(self.drafted.guess(batch)), about((_DRAFT,), drafted=True))


class RelaxedSampler(DraftSampler):
    """It audits a robot's draft. For a caller that waits, it runs the draft too, and audits in turn."""

    def __init__(self, drafted: AuditedDraft, target: StagedSampler) -> None:
        super().__init__(drafted, target)
        self.reset()

    def reset(self) -> None:
        self._licence = Licence(
            self.drafted.refresh, self.drafted.audit_cost + _DRAFT_COST, self.drafted.chunk_s
        )
        self._instruction: Hashable = None

    def audit(
        self, proposal: Proposal, batch: Batch, first_rows: int = 0, **sampling: Unpack[Sampling]
    ) -> Iterator[Sampled]:
        """The accepted rows if they are enough and spare the steps, or else the exact chunk."""
        if proposal.actions is None:
            yield from self.target.sample(batch, first_rows, **sampling)
            return
        actions = torch.tensor(proposal.actions)
        verdicts: list[Round] = []

        def needs_steps(context: object) -> bool:
            verdicts.append(self.drafted.judge(context, actions))
            return verdicts[0].accepted < proposal.least_rows

        # A draft that is driving has been counted already.
        scored = self.drafted.auditor.scored_rows
        spent = (_DRAFT,) * (not proposal.is_driving) + (Work("pass", scored),) * bool(scored)
        exact = None
        for rows, exact in self.target.sample(batch, first_rows, needs_steps, **sampling):
            so_far = about(spent + exact.listed_work, rounds=tuple(verdicts), complete=exact.complete)
            yield Sampled(rows, so_far)
        if exact is None:
            passed = about(spent + self.target.encoding_work(batch), rounds=tuple(verdicts), drafted=True)
            yield Sampled(self.as_chunk(proposal.actions)[:, : verdicts[0].accepted], passed)

    def _drafting(self, batch: Batch, first_rows: int, **sampling: Unpack[Sampling]) -> Iterator[Sampled]:
        """Every chunk is whole, as some callers index a fixed number of rows."""
        if (instruction := self.drafted.reader.instruction(batch)) != self._instruction:
            self.reset()
            self._instruction = instruction
        turn = self._licence.next_turn()
        if turn.draft_drives and not turn.is_audited:
            yield from super()._drafting(batch, first_rows)
            return
        guess = self.drafted.guess(batch) if turn.is_audited else None
        every_row = len(range(self.drafted.config.rows)[self.drafted.layout.executed])
        proposal = Proposal(guess, self._licence.least_rows(turn, every_row))
        for index, sampled in enumerate(self.audit(proposal, batch, first_rows, **sampling)):
            if turn.is_audited and index == 0:
                self._licence.hear(sampled.about.verdict == "passed")
            if guess is not None and sampled.about.drafted:
                sampled = sampled._replace(actions=self.as_chunk(guess))
            yield sampled


class RelaxedModel:
    def __init__(self, exact: LeRobotModel, stored: StoredDraft, options: Options) -> None:
        self.exact = exact
        chunk_s = exact.spec.replan_ticks / (exact.spec.rate_hz or USUAL_RATE_HZ)
        self.drafted = AuditedDraft(exact.target, exact.draft_reader, stored, options, chunk_s)
        (seen,) = exact.draft_reader.inputs(exact.stand_in())
        if len(seen.state) != stored.config.state:
            raise CheckpointError(
                f"The draft reads {stored.config.state} state values, but the policy has {len(seen.state)}."
            )

    @property
    def backend_names(self) -> str:
        return self.exact.backend_names

    def session(self) -> LeRobotSession:
        model = self.exact.for_a_session()
        sampler = self.drafted.sampler(model.target)
        if isinstance(sampler, RelaxedSampler):
            return RelaxedSession(model, sampler, lambda: self.unit_maps)
        return LeRobotSession(model, sampler)

    def batcher(self, most: int | None) -> Batcher:
        """Whether a request takes the steps depends on its own verdict, so none share a pass."""
        return self.exact.batcher(1)

    def prepare_to_serve(self) -> str:
        return self.exact.prepare_to_serve()

    @cached_property
    def unit_maps(self) -> UnitMaps | None:
        """Found by trying the processors. None if a robot could not stand in for those."""
        model = self.exact
        if not model.passes_raw_frames:
            return None
        rng = np.random.default_rng(0)
        config = self.drafted.config
        count = (
            len(known_values(model.spec.stand_in_observation(), model.spec)) + config.joints + _SPARE_PROBES
        )
        known = []
        states = []
        given = []
        actions = []
        for _ in range(count):
            *earlier, present = (_random_observation(model.spec, rng) for _ in range(model.spec.history))
            observation = present | {"history": earlier}
            prepared = model.prepare(observation, ANY_INSTRUCTION, None)
            known.append(np.append(known_values(observation, model.spec), 1))
            states.append(model.draft_reader.inputs(prepared.batch)[0].state)
            guess = rng.uniform(-_WIDEST, _WIDEST, (config.rows, config.joints)).astype(np.float32)
            chunk = as_array(model.after(model.target.actions(torch.tensor(guess)[None])))[0]
            given += [np.concatenate([row, known[-1]]) for row in guess[self.drafted.layout.executed]]
            actions += list(chunk)
        to_policy = _linear_map(np.array(known), np.array(states))
        to_robot = _linear_map(np.array(given), np.array(actions))
        return None if to_policy is None or to_robot is None else (to_policy, to_robot)


class RelaxedSession(LeRobotSession):
    sampler: RelaxedSampler

    def __init__(
        self, model: LeRobotModel, sampler: RelaxedSampler, unit_maps: Callable[[], UnitMaps | None]
    ) -> None:
        super().__init__(model, sampler)
        self._unit_maps = unit_maps

    def ready(self, message: Reset) -> Ready:
        if message.draft_for is None or (maps := self._unit_maps()) is None:
            return Ready(message.id)
        model = self.model
        drafted = self.sampler.drafted
        (seen,) = model.draft_reader.inputs(model.batch(model.spec.stand_in_observation(), message.draft_for))
        weights = {} if message.has_weights else drafted.weights
        rows = drafted.layout.executed.start, drafted.layout.executed.stop
        return Ready(message.id, Draft(weights, seen.words, *maps, drafted.refresh, drafted.audit_cost, rows))

    def answer(self, request: Request) -> Iterator[Chunk]:
        """With a proposal, the first chunk's round is the verdict."""
        if (proposal := request.proposal) is None:
            return super().answer(request)
        prepared = self.prepare(request)
        sampling = prepared.sampling
        if proposal.actions is not None:
            proposal = replace(proposal, actions=(guess := self._checked(proposal.actions)))
            if proposal.is_driving:
                sampling = self.model.sampling(self._leaving(guess, request, prepared), prepared.anchor)
        first_rows = self.model.first_rows(request, self._pass_cost)
        return self.finish(self.sampler.audit(proposal, prepared.batch, first_rows, **sampling), prepared)

    def _checked(self, actions: np.ndarray) -> np.ndarray:
        config = self.sampler.drafted.config
        actions = finite_array("The drafted chunk", actions, numbered_joints(config.joints), rows=True)
        if len(actions) != config.rows:
            raise InputError(f"The drafted chunk has {len(actions)} rows, but needs {config.rows}.")
        return actions

    def _leaving(self, guess: np.ndarray, request: Request, prepared: Prepared) -> Continuation | None:
        """What to join after a refusal: the drafted rows that will have run, and none of the others."""
        chunk_id = self._remember(self.model.postprocess(self.sampler.as_chunk(guess), prepared.anchor))
        found = self._continuation(replace(request, continues=ChunkRow(chunk_id or 0, 0)))
        return found and found._replace(horizon=max(1, min(found.horizon, found.delay)))


def _random_observation(spec: PolicySpec, rng: np.random.Generator) -> Observation:
    observation = spec.stand_in_observation()
    spread = 1 if spec.state_range is None else np.ptp(spec.state_range, axis=0) / 2
    state = observation["agent_pos"] + spread * rng.uniform(-1, 1, len(observation["agent_pos"]))
    return observation | {
        "agent_pos": state,
        ENVIRONMENT: np.mean(spread) * rng.uniform(-1, 1, spec.environment_size),
    }


def _linear_map(given: np.ndarray, results: np.ndarray) -> np.ndarray | None:
    """The matrix from the rows of one to those of the other, if there is one."""
    matrix = np.linalg.lstsq(given, results)[0]
    error = np.abs(given @ matrix - results).max()
    return matrix if error <= _AFFINE_ERROR * np.abs(results).max() else None
