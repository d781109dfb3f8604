"""A flow policy with a draft, on disk, in a session, and in `accelerate`. It is lossy."""

import shlex
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple, Self, Unpack

import numpy as np
import torch
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS
from pydantic import Field, model_validator

from vlachunk.control.draft import Draft, run_draft, views_of
from vlachunk.control.messages import Proposal, Ready, Request, Reset
from vlachunk.errors import CheckpointError, InputError
from vlachunk.files import Json, is_same_digest
from vlachunk.observations import finite_array, numbered_joints
from vlachunk.policies.engine import ANY_INSTRUCTION, Batcher
from vlachunk.policies.flow.draft import (
    LEVEL_STEPS,
    Auditor,
    DraftSize,
    FlowDraftNetwork,
    accepted_rows,
    distances,
)
from vlachunk.policies.flow.engine import FlowEngine
from vlachunk.policies.flow.network import PrefixCache
from vlachunk.policies.folders import DRAFT_FOLDER, read_config
from vlachunk.policies.lerobot.flow import (
    BuildEngine,
    ExactFlow,
    ExactSampler,
    FlowAdapter,
    FlowSession,
    Sampled,
    about,
)
from vlachunk.policies.lerobot.model import Batch, Continuation, Prepared, Sampling, as_array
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
from vlachunk.speculation.acceptance import DEFAULT_REFRESH, Licence
from vlachunk.types import STATE, Chunk, ChunkRow, Round, Work

_KIND = "vlachunk_flow_draft"
_FORMAT_VERSION = 4
_DRAFT = Work("draft")
_DRAFT_COST = 0.35  # at most, as a share of a small policy's exact chunk, for a caller that waits for it too
_SPARE_PROBES = 8
_AFFINE_ERROR = 1e-4  # as a share of the largest value


class FlowDraftConfig(Settings):
    cameras: int = Field(gt=0, le=16)
    state: Width
    words: Width
    rows: int = Field(gt=0, le=1024)
    joints: int = Field(gt=0, le=1024)
    hidden: Width
    levels: tuple[Annotated[float, Field(ge=1 / LEVEL_STEPS, le=1)], ...] = Field(min_length=1, max_length=8)
    threshold: float = Field(ge=0)  # in standard deviations of a joint
    speeds: tuple[Annotated[int, Field(ge=0)], ...]  # the joints that are velocities or differences
    target_digest: str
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


class DraftInput(NamedTuple):
    """All that a draft sees of one request."""

    views: np.ndarray
    state: np.ndarray  # as the policy's processors scale it
    words: np.ndarray


def draft_inputs(adapter: FlowAdapter, engine: FlowEngine, batch: Batch) -> list[DraftInput]:
    """One for each request of the batch."""
    cameras = [each.frames for each in adapter.cameras(batch) if each.frames is not None]
    frames = [(each.float() if each.is_floating_point() else each).permute(0, 2, 3, 1) for each in cameras]
    state = batch[STATE][:, -1] if batch[STATE].ndim == 3 else batch[STATE]
    is_word = engine.upload(batch[OBS_LANGUAGE_ATTENTION_MASK])[..., None]
    embedded = torch.embedding(engine.network.backbone.embeddings, engine.upload(batch[OBS_LANGUAGE_TOKENS]))
    words = (embedded.float() * is_word).sum(1) / is_word.sum(1).clamp(min=1)
    return [
        DraftInput(
            views_of([each[index].numpy(force=True) for each in frames]),
            state[index].float().numpy(force=True),
            words[index].numpy(force=True),
        )
        for index in range(len(state))
    ]


class DraftedEngine:
    """An engine with a draft and its audit. Sessions share it."""

    def __init__(
        self, adapter: FlowAdapter, engine: FlowEngine, stored: StoredDraft, options: Options
    ) -> None:
        config = stored.config
        shape = config.rows, adapter.config.max_action_dim
        self.adapter = adapter
        self.engine = engine
        self.config = config
        self.weights = stored.network.arrays()
        self.auditor = Auditor(engine, config.levels, shape, stored.network.actions.std)
        self.threshold = config.threshold * (1 if options.tolerance is None else options.tolerance)
        self.refresh = DEFAULT_REFRESH if options.refresh is None else options.refresh
        self._options = options

    @property
    def audit_cost(self) -> float:
        """The most that it can add to an exact chunk, which is if the steps take all of the time."""
        return len(self.config.levels) / self.adapter.steps

    def sampler(self) -> ExactSampler:
        """For one robot."""
        if self._options.tolerance == 0:
            return ExactSampler(self.adapter, self.engine)
        return RelaxedSampler(self) if self._options.decoding == "relaxed" else DraftSampler(self)

    def sees(self, batch: Batch) -> bool:
        """Whether the batch has each camera that the draft learnt, and masks none out."""
        cameras = [each for each in self.adapter.cameras(batch) if each.frames is not None]
        return len(cameras) == self.config.cameras and all(each.present.all() for each in cameras)

    def guess(self, batch: Batch) -> np.ndarray:
        """[rows, joints], in the policy's own units."""
        (seen,) = draft_inputs(self.adapter, self.engine, batch)
        return run_draft(self.weights, *seen)

    def judge(self, context: PrefixCache, actions: torch.Tensor) -> Round:
        moves = self.auditor.moves(context, actions)
        distance = distances(moves, actions / self.auditor.scale, self.config.speeds)
        return Round(self.auditor.scored_rows, len(actions), accepted_rows(distance, self.threshold))


class DraftSampler(ExactSampler):
    """The draft alone. Nothing is verified."""

    def __init__(self, drafted: DraftedEngine) -> None:
        super().__init__(drafted.adapter, drafted.engine)
        self.drafted = drafted

    def sample(self, batch: Batch, first_rows: int = 0, **sampling: Unpack[Sampling]) -> Iterator[Sampled]:
        if not self.drafted.sees(batch):
            return super().sample(batch, first_rows, **sampling)
        return self._drafting(batch, first_rows, **sampling)

    def _drafting(self, batch: Batch, first_rows: int, **sampling: Unpack[Sampling]) -> Iterator[Sampled]:
        yield Sampled(self._actions(self.drafted.guess(batch)), about((_DRAFT,), drafted=True))

    def _actions(self, guess: np.ndarray) -> torch.Tensor:
        return self.adapter.actions(torch.tensor(guess)[None])


class RelaxedSampler(DraftSampler):
    """It audits a robot's draft. For a caller that waits, it runs the draft too, and audits in turn."""

    def __init__(self, drafted: DraftedEngine) -> None:
        super().__init__(drafted)
        self.reset()

    def reset(self) -> None:
        self._licence = Licence(self.drafted.refresh, self.drafted.audit_cost + _DRAFT_COST)
        self._instruction: Hashable = None

    def audit(
        self, proposal: Proposal, batch: Batch, first_rows: int = 0, **sampling: Unpack[Sampling]
    ) -> Iterator[Sampled]:
        """The accepted rows if they are enough, and otherwise the exact chunk, on the same context."""
        if proposal.actions is None:
            yield from ExactSampler.sample(self, batch, first_rows, **sampling)
            return
        request = self.adapter.request(batch, **sampling)
        actions = torch.tensor(proposal.actions)
        verdicts: list[Round] = []

        def needs_steps(context: PrefixCache) -> bool:
            verdicts.append(self.drafted.judge(context, actions))
            return verdicts[0].accepted < proposal.least_rows

        # A draft that is driving has been counted already.
        spent = (_DRAFT,) * (not proposal.is_driving) + (Work("pass", self.drafted.auditor.scored_rows),)
        for rows, exact in self.described(request, self.engine.sample(request, first_rows, needs_steps)):
            so_far = about(spent + exact.listed_work, rounds=tuple(verdicts), complete=exact.complete)
            yield Sampled(rows, so_far)
        if verdicts[0].accepted >= proposal.least_rows:
            passed = about(spent + self.reading_work(request), rounds=tuple(verdicts), drafted=True)
            yield Sampled(self._actions(proposal.actions[: verdicts[0].accepted]), passed)

    def _drafting(self, batch: Batch, first_rows: int, **sampling: Unpack[Sampling]) -> Iterator[Sampled]:
        """Every chunk is whole, as some callers index a fixed number of rows."""
        if (instruction := self.adapter.instruction(batch)) != self._instruction:
            self.reset()
            self._instruction = instruction
        turn = self._licence.next_turn()
        if turn.draft_drives and not turn.is_audited:
            yield from super()._drafting(batch, first_rows)
            return
        guess = self.drafted.guess(batch) if turn.is_audited else None
        proposal = Proposal(guess, self._licence.least_rows(turn, self.drafted.config.rows))
        for index, sampled in enumerate(self.audit(proposal, batch, first_rows, **sampling)):
            if turn.is_audited and index == 0:
                self._licence.hear(sampled.about.verdict == "passed")
            if guess is not None and sampled.about.drafted:
                sampled = sampled._replace(actions=self._actions(guess))
            yield sampled


class RelaxedFlow(ExactFlow):
    def __init__(
        self, folder: Path, adapter: FlowAdapter, build: BuildEngine, draft: StoredDraft, options: Options
    ) -> None:
        super().__init__(folder, adapter, build)
        self.drafted = DraftedEngine(adapter, self.engine, draft, options)

    def session(self) -> FlowSession:
        sampler = self.drafted.sampler()
        if isinstance(sampler, RelaxedSampler):
            return RelaxedSession(self, sampler)
        return FlowSession(self, sampler)

    def batcher(self, most: int | None) -> Batcher:
        """Whether a request takes the steps depends on its own verdict, so none share a pass."""
        return super().batcher(1)

    @cached_property
    def unit_maps(self) -> tuple[np.ndarray, np.ndarray] | None:
        """A `Draft`'s two, found by trying the processors. None if a robot could not stand in for those."""
        if not self.skips_images:
            return None
        rng = np.random.default_rng(0)
        config = self.drafted.config
        observation = self.spec.stand_in_observation()
        spread = 1 if self.spec.state_range is None else np.ptp(self.spec.state_range, axis=0) / 4
        count = config.state + config.joints + _SPARE_PROBES
        states = observation["agent_pos"] + spread * rng.uniform(-1, 1, (count, config.state))
        guesses = rng.uniform(-1, 1, (count, config.rows, config.joints)).astype(np.float32)
        scaled_states = []
        actions = []
        for state, guess in zip(states, guesses, strict=True):
            batch = self.batch(observation | {"agent_pos": state}, ANY_INSTRUCTION)
            scaled_states.append(draft_inputs(self.adapter, self.engine, batch)[0].state)
            actions.append(as_array(self.after(self.adapter.actions(torch.tensor(guess)[None])))[0])
        known = np.column_stack([states, np.ones(count)])
        given = np.column_stack([np.concatenate(guesses), known.repeat(config.rows, axis=0)])
        to_policy = _linear_map(known, np.array(scaled_states))
        to_robot = _linear_map(given, np.concatenate(actions))
        return None if to_policy is None or to_robot is None else (to_policy, to_robot)


class RelaxedSession(FlowSession):
    model: RelaxedFlow
    sampler: RelaxedSampler

    def ready(self, message: Reset) -> Ready:
        model = self.model
        drafted = model.drafted
        if message.draft_for is None or model.unit_maps is None:
            return Ready(message.id)
        batch = model.batch(model.spec.stand_in_observation(), message.draft_for)
        (seen,) = draft_inputs(model.adapter, model.engine, batch)
        weights = {} if message.has_weights else drafted.weights
        draft = Draft(weights, seen.words, *model.unit_maps, drafted.refresh, drafted.audit_cost)
        return Ready(message.id, draft)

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
        parts = self.sampler.audit(proposal, prepared.batch, self._first_rows(request), **sampling)
        return self.finish(parts, prepared)

    def _checked(self, actions: np.ndarray) -> np.ndarray:
        config = self.model.drafted.config
        actions = finite_array("The drafted chunk", actions, numbered_joints(config.joints), rows=True)
        if len(actions) != config.rows:
            raise InputError(f"The drafted chunk has {len(actions)} rows, but needs {config.rows}.")
        return actions

    def _leaving(self, guess: np.ndarray, request: Request, prepared: Prepared) -> Continuation | None:
        """What to join after a refusal: the drafted rows that will have run, and none of the others."""
        actions = self.model.adapter.actions(torch.tensor(guess)[None])
        chunk_id = self._remember(self.model.postprocess(actions, prepared.anchor))
        found = self._continuation(replace(request, continues=ChunkRow(chunk_id or 0, 0)))
        return found and found._replace(horizon=max(1, min(found.horizon, found.delay)))


def _linear_map(given: np.ndarray, results: np.ndarray) -> np.ndarray | None:
    """The matrix from the rows of one to those of the other, if there is one."""
    matrix = np.linalg.lstsq(given, results)[0]
    error = np.abs(given @ matrix - results).max()
    return matrix if error <= _AFFINE_ERROR * np.abs(results).max() else None
