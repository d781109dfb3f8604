"""A policy with an audited draft, in a session or in `accelerate`. It is lossy, and needs no torch."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Unpack

import numpy as np

from vlachunk.control.draft import Draft, run_draft, state_history_values
from vlachunk.control.messages import Proposal, Ready, Request, Reset
from vlachunk.errors import CheckpointError, InputError
from vlachunk.observations import finite_array, numbered_joints
from vlachunk.policies.audit import Auditor, accepted_rows, distances
from vlachunk.policies.draft_inputs import Batch, DraftReader
from vlachunk.policies.engine import ANY_INSTRUCTION, Batcher
from vlachunk.policies.options import Options
from vlachunk.policies.sampling import AuditableSampler, Sampled, Sampler, Sampling, metadata
from vlachunk.policies.session import ChunkModel, ChunkSession, Continuation, Prepared
from vlachunk.settings import Settings
from vlachunk.spec import DEFAULT_RATE_HZ, PolicySpec
from vlachunk.speculation.acceptance import DEFAULT_REFRESH, Licence
from vlachunk.types import ENVIRONMENT, Chunk, ChunkRow, Round, SceneObservation, Work

_DRAFT = Work("draft")
_DRAFT_COST = 0.35  # at most, as a share of a small policy's exact chunk, for a caller that waits for it too
_SPARE_PROBES = 8
_WIDEST = 4.0  # of a probing action, so that a processor which clips is found out
_AFFINE_ERROR = 1e-4  # as a share of the largest value

type UnitMaps = tuple[np.ndarray, np.ndarray]
"""A `Draft`'s `to_policy` and `to_robot`."""


class AuditSettings(Settings):
    cameras: int
    state: int  # the values of the state that the draft reads
    joints: int
    levels: tuple[float, ...]
    threshold: float  # in standard deviations of a joint
    speeds: tuple[int, ...]  # the joints that are velocities or differences


@dataclass(frozen=True, eq=False)
class CalibratedDraft:
    settings: AuditSettings
    weights: dict[str, np.ndarray]
    audit_noise: np.ndarray  # [rows, size]


class AuditedDraft:
    """A draft with its audit. Sessions share it."""

    def __init__(
        self,
        target: AuditableSampler,
        reader: DraftReader,
        stored: CalibratedDraft,
        options: Options,
        chunk_s: float,
    ) -> None:
        """Set up the audit. `chunk_s` is how long the robot plays each chunk."""
        self.config = config = stored.settings
        self.layout = layout = target.layout
        self.weights = stored.weights
        self.reader = reader
        self.auditor = Auditor(
            target.denoise,
            layout.schedule,
            list(config.levels),
            stored.audit_noise,
            self.weights["actions.std"],
        )
        target.prepare_audits(len(config.levels))
        self.threshold = config.threshold * (1 if options.tolerance is None else options.tolerance)
        self.refresh = DEFAULT_REFRESH if options.refresh is None else options.refresh
        self.chunk_s = chunk_s
        self._options = options

    @property
    def audit_cost(self) -> float:
        """The most that an audit can add to an exact chunk's time, as a share of that time."""
        steps = self.layout.steps
        return len(self.config.levels) / steps if steps else 0.0

    def sampler(self, target: AuditableSampler) -> Sampler:
        """Return a sampler for one robot, on that robot's copy of the target."""
        if self._options.tolerance == 0:
            return target
        return (
            RelaxedSampler(self, target)
            if self._options.decoding == "relaxed"
            else DraftSampler(self, target)
        )

    def guess(self, batch: Batch) -> np.ndarray:
        """Return the draft's actions [rows, joints], in the policy's units."""
        (seen,) = self.reader.inputs(batch)
        return run_draft(self.weights, *seen)

    def judge(self, context: object, actions: np.ndarray) -> Round:
        rows = self.layout.executed
        residuals = self.auditor.residuals(context, actions)[:, rows]
        distance = distances(residuals, actions[rows] / self.auditor.scale, self.config.speeds)
        return Round(
            self.auditor.scored_rows, len(distance), accepted_rows(distance.tolist(), self.threshold)
        )


class DraftSampler(Sampler):
    """Runs the draft alone, and verifies nothing."""

    def __init__(self, drafted: AuditedDraft, target: AuditableSampler) -> None:
        self.drafted = drafted
        self.target = target

    def sample(self, batch: Batch, first_rows: int = 0, **sampling: Unpack[Sampling]) -> Iterator[Sampled]:
        if not self.drafted.reader.has_cameras(batch, self.drafted.config.cameras):
            return self.target.sample(batch, first_rows, **sampling)
        return self._drafting(batch, first_rows, **sampling)

    def _drafting(self, batch: Batch, first_rows: int, **sampling: Unpack[Sampling]) -> Iterator[Sampled]:
        yield Sampled(self.target.as_chunk(self.drafted.guess(batch)), metadata((_DRAFT,), drafted=True))


class RelaxedSampler(DraftSampler):
    """Audits a robot's draft. For a caller that waits for each chunk, it runs the draft too."""

    def __init__(self, drafted: AuditedDraft, target: AuditableSampler) -> None:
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
        """Yield the accepted rows if there are enough of them, and otherwise the exact chunk."""
        if proposal.actions is None:
            yield from self.target.sample(batch, first_rows, **sampling)
            return
        actions = proposal.actions
        verdicts: list[Round] = []

        def needs_steps(context: object) -> bool:
            verdicts.append(self.drafted.judge(context, actions))
            return verdicts[0].accepted < proposal.least_rows

        # A draft that is driving has been counted already.
        scored = self.drafted.auditor.scored_rows
        spent = (_DRAFT,) * (not proposal.is_driving) + (Work("pass", scored),) * bool(scored)
        exact = None
        for rows, exact in self.target.sample(batch, first_rows, needs_steps, **sampling):
            so_far = metadata(spent + exact.listed_work, rounds=tuple(verdicts), complete=exact.complete)
            yield Sampled(rows, so_far)
        if exact is None:
            passed = metadata(spent + self.target.encoding_work(batch), rounds=tuple(verdicts), drafted=True)
            yield Sampled(self.target.as_chunk(proposal.actions)[:, : verdicts[0].accepted], passed)

    def _drafting(self, batch: Batch, first_rows: int, **sampling: Unpack[Sampling]) -> Iterator[Sampled]:
        """Draft, and audit when that is due. Every chunk is whole, as some callers index fixed rows."""
        if (instruction := self.drafted.reader.instruction(batch)) != self._instruction:
            self.reset()
            self._instruction = instruction
        turn = self._licence.next_turn()
        if turn.draft_drives and not turn.is_audited:
            yield from super()._drafting(batch, first_rows)
            return
        guess = self.drafted.guess(batch) if turn.is_audited else None
        every_row = len(range(self.drafted.layout.rows)[self.drafted.layout.executed])
        proposal = Proposal(guess, self._licence.least_rows(turn, every_row))
        for index, sampled in enumerate(self.audit(proposal, batch, first_rows, **sampling)):
            if turn.is_audited and index == 0:
                self._licence.record_verdict(sampled.metadata.verdict == "passed")
            if guess is not None and sampled.metadata.drafted:
                sampled = sampled._replace(actions=self.target.as_chunk(guess))
            yield sampled


class RelaxedModel:
    def __init__(self, exact: ChunkModel, stored: CalibratedDraft, options: Options) -> None:
        self.exact = exact
        chunk_s = exact.spec.replan_ticks / (exact.spec.rate_hz or DEFAULT_RATE_HZ)
        self.drafted = AuditedDraft(exact.target, exact.draft_reader, stored, options, chunk_s)
        (seen,) = exact.draft_reader.inputs(exact.dummy_batch())
        if len(seen.state) != stored.settings.state:
            raise CheckpointError(
                f"The draft reads {stored.settings.state} state values, but the policy has {len(seen.state)}."
            )

    @property
    def backend_names(self) -> str:
        return self.exact.backend_names

    def session(self) -> ChunkSession:
        model = self.exact.for_a_session()
        sampler = self.drafted.sampler(model.target)
        if isinstance(sampler, RelaxedSampler):
            return RelaxedSession(model, sampler, lambda: self.unit_maps)
        return ChunkSession(model, sampler)

    def batcher(self, limit: int | None) -> Batcher:
        """Return a batcher of one, since each request's own verdict decides whether it takes the steps."""
        return self.exact.batcher(1)

    def prepare_to_serve(self) -> str:
        return self.exact.prepare_to_serve()

    @cached_property
    def unit_maps(self) -> UnitMaps | None:
        """The processors as linear maps, found by trial. It is None if a robot could not replace them so."""
        model = self.exact
        if not model.passes_raw_frames:
            return None
        rng = np.random.default_rng(0)
        config = self.drafted.config
        layout = self.drafted.layout
        count = (
            len(state_history_values(model.spec.dummy_observation(), model.spec))
            + config.joints
            + _SPARE_PROBES
        )
        known = []
        states = []
        given = []
        actions = []
        for _ in range(count):
            *earlier, present = (_random_observation(model.spec, rng) for _ in range(model.spec.history))
            observation = present | {"history": earlier}
            prepared = model.prepare(observation, ANY_INSTRUCTION, None)
            known.append(np.append(state_history_values(observation, model.spec), 1))
            states.append(model.draft_reader.inputs(prepared.batch)[0].state)
            guess = rng.uniform(-_WIDEST, _WIDEST, (layout.rows, config.joints)).astype(np.float32)
            chunk = model.postprocess(model.target.as_chunk(guess), prepared.anchor).in_robot_units
            given += [np.concatenate([row, known[-1]]) for row in guess[layout.executed][: len(chunk)]]
            actions += list(chunk)
        to_policy = _linear_map(np.array(known), np.array(states))
        to_robot = _linear_map(np.array(given), np.array(actions))
        return None if to_policy is None or to_robot is None else (to_policy, to_robot)


class RelaxedSession(ChunkSession):
    sampler: RelaxedSampler

    def __init__(
        self, model: ChunkModel, sampler: RelaxedSampler, unit_maps: Callable[[], UnitMaps | None]
    ) -> None:
        super().__init__(model, sampler)
        self._unit_maps = unit_maps

    def ready(self, message: Reset) -> Ready:
        if message.draft_for is None or (maps := self._unit_maps()) is None:
            return Ready(message.id)
        model = self.model
        drafted = self.sampler.drafted
        (seen,) = model.draft_reader.inputs(
            model.prepare(model.spec.dummy_observation(), message.draft_for, None).batch
        )
        weights = {} if message.has_weights else drafted.weights
        rows = drafted.layout.executed.start, drafted.layout.executed.stop
        return Ready(message.id, Draft(weights, seen.words, *maps, drafted.refresh, drafted.audit_cost, rows))

    def answer(self, request: Request) -> Iterator[Chunk]:
        """Answer a request. If it has a proposal, the first chunk's round is the verdict."""
        if (proposal := request.proposal) is None:
            return super().answer(request)
        prepared = self.prepare(request)
        sampling = prepared.sampling
        if proposal.actions is not None:
            proposal = replace(proposal, actions=(guess := self._checked(proposal.actions)))
            if proposal.is_driving:
                sampling = self.model.sampling(
                    self._continuation_after_refusal(guess, request, prepared), prepared.anchor
                )
        first_rows = self.model.first_rows(request, self._pass_cost)
        return self.finish(self.sampler.audit(proposal, prepared.batch, first_rows, **sampling), prepared)

    def _checked(self, actions: np.ndarray) -> np.ndarray:
        config = self.sampler.drafted.config
        actions = finite_array("The drafted chunk", actions, numbered_joints(config.joints), rows=True)
        if len(actions) != (rows := self.sampler.drafted.layout.rows):
            raise InputError(f"The drafted chunk has {len(actions)} rows, but needs {rows}.")
        return actions

    def _continuation_after_refusal(
        self, guess: np.ndarray, request: Request, prepared: Prepared
    ) -> Continuation | None:
        """Return what to join after a refusal: only the drafted rows that will have run."""
        chunk_id = self._remember(
            self.model.postprocess(self.sampler.target.as_chunk(guess), prepared.anchor)
        )
        found = self._continuation(replace(request, continues=ChunkRow(chunk_id or 0, 0)))
        return found and found._replace(horizon=max(1, min(found.horizon, found.delay)))


def _random_observation(spec: PolicySpec, rng: np.random.Generator) -> SceneObservation:
    observation = spec.dummy_observation()
    spread = 1 if spec.state_range is None else np.ptp(spec.state_range, axis=0) / 2
    state = observation["agent_pos"] + spread * rng.uniform(-1, 1, len(observation["agent_pos"]))
    return observation | {
        "agent_pos": state,
        ENVIRONMENT: np.mean(spread) * rng.uniform(-1, 1, spec.environment_size),
    }


def _linear_map(given: np.ndarray, results: np.ndarray) -> np.ndarray | None:
    """Return the matrix that maps the rows of `given` to those of `results`, or None if there is none."""
    matrix = np.linalg.lstsq(given, results)[0]
    error = np.abs(given @ matrix - results).max()
    return matrix if error <= _AFFINE_ERROR * np.abs(results).max() else None
