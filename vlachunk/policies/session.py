"""What a session remembers of its chunks, for any policy with continuous actions. It needs no torch."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from vlachunk.control.messages import RelativeCost, Request, Session
from vlachunk.errors import ChunkError, InputError
from vlachunk.observations import finite_array, numbered_joints
from vlachunk.policies.draft_inputs import Batch, DraftReader, RawFrameReader
from vlachunk.policies.engine import ANY_INSTRUCTION, Model
from vlachunk.policies.joins import Ensemble, blend_in
from vlachunk.policies.layout import as_array
from vlachunk.policies.sampling import AuditableSampler, Sampled, Sampler, Sampling
from vlachunk.spec import PolicySpec
from vlachunk.types import Chunk, ChunkRow, Observation

if TYPE_CHECKING:
    from torch import Tensor

_CHUNKS_KEPT = 8  # as the executor may have dropped the newest
_ID_BITS = 53  # which JSON keeps. Ids are random, so that a new session takes none for its own


class ChunkActions(NamedTuple):
    """A chunk's rows, each [rows, joints]."""

    in_model_units: np.ndarray
    in_robot_units: np.ndarray


class Continuation(NamedTuple):
    """The running chunk, to which real-time chunking joins a new one."""

    rest: ChunkActions  # of the running chunk
    delay: int  # its rows that will have run
    horizon: int  # those that steer the new chunk

    def steering_rows(self, rest: np.ndarray) -> np.ndarray:
        """Return [horizon, joints]. It is padded with the last row, as zeros would be the mean action."""
        return rest[np.arange(self.horizon).clip(max=len(rest) - 1)]


class RtcLimits(NamedTuple):
    horizon: int  # the rows of the running chunk that may steer a new one
    max_delay: int


class Prepared(NamedTuple):
    """A request, after the preprocessor."""

    batch: Batch
    sampling: Sampling
    anchor: np.ndarray | None  # the state from which relative actions count
    executed: int | None = None  # as a `Request` has it, like the next
    committed: np.ndarray | None = None


class ChunkModel(Model):
    """A sampler between a preprocessor and a postprocessor."""

    kind: str  # LeRobot's name for the type of policy
    spec: PolicySpec
    sampler: Sampler
    is_lossy: bool
    blend_ticks: int | None
    ensemble_coefficient: float | None
    passes_raw_frames = True  # to its draft, as a robot has them

    @property
    def rtc_limits(self) -> RtcLimits | None:
        """The limits of real-time chunking, or None if that is off."""
        raise NotImplementedError

    @property
    def target(self) -> AuditableSampler:
        """The sampler that a draft learns from, and is audited by."""
        assert isinstance(self.sampler, AuditableSampler)
        return self.sampler

    @property
    def draft_reader(self) -> DraftReader:
        return self.target.draft_reader or RawFrameReader(self.spec)

    @property
    def backend_names(self) -> str:
        raise NotImplementedError

    def prepare(self, observation: Observation, task: str, continuation: Continuation | None) -> Prepared:
        raise NotImplementedError

    def sampling(self, continuation: Continuation | None, anchor: np.ndarray | None) -> Sampling:
        raise NotImplementedError

    def postprocess(self, actions: "Tensor | np.ndarray", anchor: np.ndarray | None) -> ChunkActions:
        """Return a chunk's first rows, [1, rows, joints], in both units."""
        raise NotImplementedError

    def session(self) -> Session:
        return ChunkSession(self.for_a_session())

    def for_a_session(self) -> Self:
        """Return a copy if the model remembers anything between chunks, and otherwise the model itself."""
        return self

    def reset(self) -> None:
        """Forget the last episode."""

    def dummy_batch(self) -> Batch:
        return self.prepare(self.spec.dummy_observation(), ANY_INSTRUCTION, None).batch

    def first_rows(self, request: Request, pass_cost: RelativeCost) -> int:
        """Return the number of rows that go ahead of the rest, or 0 if that would not pay."""
        return 0


class ChunkSession(Session):
    def __init__(self, model: ChunkModel, sampler: Sampler | None = None) -> None:
        """Start a session. A `sampler` takes the place of the model's, except for batches."""
        self.model = model
        self.sampler = sampler or model.sampler
        self._recent: dict[int, ChunkActions] = {}  # by their chunks' ids, the last used at the end
        self._ensemble = None if model.ensemble_coefficient is None else Ensemble(model.ensemble_coefficient)
        self._pass_cost: RelativeCost = float  # on a CPU, a pass costs about as much as it has rows

    def answer(self, request: Request) -> Iterator[Chunk]:
        prepared = self.prepare(request)
        first_rows = self.model.first_rows(request, self._pass_cost)
        yield from self.finish(self.sampler.sample(prepared.batch, first_rows, **prepared.sampling), prepared)

    def prepare(self, request: Request) -> Prepared:
        prepared = self.model.prepare(request.observation, request.task, self._continuation(request))
        return prepared._replace(executed=request.executed, committed=request.committed)

    def finish(self, parts: Iterable[Sampled], prepared: Prepared) -> Iterator[Chunk]:
        """Yield one chunk as it grows, in the robot's units."""
        chunk_id = None
        for part in parts:
            prediction = self.model.postprocess(self._ensembled(part, prepared.executed), prepared.anchor)
            chunk = self._chunk(prediction, part.metadata)
            if self.model.blend_ticks and prepared.committed is not None:
                chunk = replace(
                    chunk, actions=blend_in(chunk.actions, prepared.committed, self.model.blend_ticks)
                )
            chunk_id = self._remember(prediction, chunk_id)
            yield replace(chunk, id=chunk_id)

    def reset(self) -> None:
        self._recent.clear()
        self.model.reset()
        self.sampler.reset()
        if self._ensemble:
            self._ensemble.clear()

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        self._pass_cost = pass_cost or float
        self.model.sampler.assume_cost(pass_cost)

    def _ensembled(self, part: Sampled, executed: int | None) -> "Tensor | np.ndarray":
        """Apply temporal ensembling. A caller that does not say how far it has come gets one row."""
        if self._ensemble is None:
            return part.actions
        actions = as_array(part.actions)
        if part.metadata.drafted or not np.isfinite(actions).all():
            self._ensemble.clear()
        else:
            actions = self._ensemble.add(actions, executed)
        return actions[:, :1] if executed is None else actions

    def _chunk(self, prediction: ChunkActions, rest: Chunk) -> Chunk:
        return replace(rest, actions=self._checked_actions(prediction), lossy=self.model.is_lossy)

    def _checked_actions(self, prediction: ChunkActions) -> np.ndarray:
        if not all(np.isfinite(actions).all() for actions in prediction):
            raise ChunkError(f"The {self.model.kind} policy's chunk is not finite.")
        return prediction.in_robot_units.copy()

    def _remember(self, prediction: ChunkActions, chunk_id: int | None = None) -> int | None:
        """Store a chunk's rows so far, and return its id. Return None if real-time chunking is off."""
        if self.model.rtc_limits is None:
            return None
        chunk_id = chunk_id or secrets.randbits(_ID_BITS)
        self._recent.pop(chunk_id, None)
        self._recent[chunk_id] = prediction
        if len(self._recent) > _CHUNKS_KEPT:
            del self._recent[next(iter(self._recent))]
        return chunk_id

    def _continuation(self, request: Request) -> Continuation | None:
        model = self.model
        if request.committed is None:
            return None
        joints = numbered_joints(model.spec.action_size)
        committed = finite_array("`committed`", request.committed, joints, rows=True)
        running = request.continues or self._find(committed)
        if running is None or running.chunk_id not in self._recent:
            return None
        earlier = self._recent[running.chunk_id]
        self._remember(earlier, running.chunk_id)
        rest = ChunkActions(*(actions[running.row :] for actions in earlier))
        if running.row < 0 or not len(rest.in_model_units):
            raise InputError(f"The running chunk has no row {running.row}.")
        assert model.rtc_limits
        horizon, max_delay = model.rtc_limits
        return Continuation(rest, min(len(committed), len(rest.in_model_units), max_delay), horizon)

    def _find(self, committed: np.ndarray) -> ChunkRow | None:
        """Find the newest chunk and row that match the most committed actions, if the caller named none."""
        best = None
        best_shared = 0
        for chunk_id, earlier in reversed(self._recent.items()):
            actions = earlier.in_robot_units
            for row in range(len(actions)):
                candidate = actions[row : row + len(committed)]
                if (shared := int((candidate == committed[: len(candidate)]).all(1).sum())) > best_shared:
                    best = ChunkRow(chunk_id, row)
                    best_shared = shared
        return best
