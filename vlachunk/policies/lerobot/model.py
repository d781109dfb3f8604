"""Any of LeRobot's policies between its processors, and what a session remembers of its chunks."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from lerobot import processor
from lerobot.inference import ChunkPolicySpec, ExecutionMode, supports_rtc_inference
from lerobot.policies import (
    PreTrainedPolicy,
    RTCConfig,
    prepare_observation_for_inference,
    reanchor_relative_rtc_prefix,
)
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from vlachunk.control.messages import RelativeCost, Request, Session
from vlachunk.errors import CheckpointError, ChunkError, InputError
from vlachunk.models.kernels.backend import backend_names
from vlachunk.observations import (
    finite_array,
    moments_of,
    numbered_joints,
    read_environment,
    read_inputs,
    require_task,
)
from vlachunk.policies.engine import ANY_INSTRUCTION, Batcher, Job, OneAtATime
from vlachunk.policies.lerobot.draft_inputs import QUERIES, Batch, DraftReader, RawFrameReader
from vlachunk.policies.lerobot.folder import read_lerobot_folder
from vlachunk.policies.lerobot.joins import Ensemble, blend_in
from vlachunk.policies.lerobot.loading import load_processors
from vlachunk.policies.lerobot.sampler import OwnSampler, Sampled, Sampler, Sampling, StagedSampler
from vlachunk.policies.options import Options
from vlachunk.types import ENVIRONMENT_COLUMN, STATE, Chunk, ChunkRow, Observation

_CHUNKS_KEPT = 8  # as the executor may have dropped the newest
_ID_BITS = 53  # which JSON keeps. Ids are random, so that a new session takes none for its own


class ChunkActions(NamedTuple):
    """A chunk's rows, each [rows, joints]."""

    in_model_units: Tensor
    in_robot_units: Tensor


class Continuation(NamedTuple):
    """What RTC joins a new chunk to."""

    rest: ChunkActions  # of the running chunk
    delay: int  # its rows that will have run
    horizon: int  # those that steer the new chunk


class Prepared(NamedTuple):
    """A request, after the preprocessor."""

    batch: Batch
    sampling: Sampling
    anchor: Tensor | None  # the state from which relative actions count
    executed: int | None = None  # as a `Request` has it, like the next
    committed: np.ndarray | None = None


class LeRobotModel:
    _is_taken = False  # by a session
    passes_raw_frames = True  # to its draft, as a robot has them

    def __init__(
        self, folder: Path, policy: PreTrainedPolicy, options: Options, device: str | None = None
    ) -> None:
        """`device` is where the processors work, and defaults to the policy's."""
        described = read_lerobot_folder(folder, options.overrides)
        self.spec = described.spec
        self.camera_keys = described.camera_keys
        self.is_lossy = options.is_lossy
        self.blend_ticks = options.blend_ticks
        self.policy = policy
        self.config = policy.config
        self.device = torch.device(device or self.config.device)
        self.before, self.after = load_processors(folder, self.config, self.device)
        self.other_inputs = described.other_inputs
        self.ensemble_coefficient: float | None = getattr(self.config, "temporal_ensemble_coeff", None)
        own_spec = self._own_chunk_spec()
        self.chunk_spec = own_spec or ChunkPolicySpec(self.spec.chunk_steps, self.spec.chunk_steps)
        self.mode = self._enable_rtc()
        self.sampler: Sampler = OwnSampler(
            policy, self.spec, self.chunk_spec, self.mode, not own_spec, self.stand_in
        )
        steps = self.before.steps
        for step in steps:
            if isinstance(step, processor.RenameObservationsProcessorStep):
                step.rename_map = {}  # `read_inputs` has renamed the cameras already
        relative = (s for s in steps if isinstance(s, processor.RelativeActionsProcessorStep) and s.enabled)
        self.relative = next(relative, None)
        self.normalizer = next((s for s in steps if isinstance(s, processor.NormalizerProcessorStep)), None)
        if self.relative and not self.relative.action_names and self.spec.action_keys:
            self.relative.action_names = list(self.spec.action_keys)

    @property
    def target(self) -> StagedSampler:
        """The sampler that a draft learns from, and is audited by."""
        assert isinstance(self.sampler, StagedSampler)
        return self.sampler

    @property
    def draft_reader(self) -> DraftReader:
        return self.target.draft_reader or RawFrameReader(self.spec)

    @property
    def backend_names(self) -> str:
        return backend_names(self.sampler.backends)

    def session(self) -> Session:
        return LeRobotSession(self.for_a_session())

    def for_a_session(self) -> Self:
        """A policy that we do not know may remember anything, so later sessions share only its weights."""
        if not self._is_taken:
            self._is_taken = True
            return self
        model = deepcopy(self, {id(each): each for each in self.policy.parameters()})
        model.reset()
        return model

    def reset(self) -> None:
        for part in (self.policy, self.before, self.after):
            part.reset()

    def stand_in(self) -> Batch:
        return self.prepare(self.spec.stand_in_observation(), ANY_INSTRUCTION, None).batch

    def require_no_other_inputs(self) -> None:
        """Training lists each of the dataset's columns, so only a trial shows whether the model reads one."""
        if not self.other_inputs:
            return
        try:
            with torch.random.fork_rng():
                list(self.sampler.sample(self.stand_in()))
        except KeyError as error:
            raise CheckpointError(
                f"This {self.config.type} policy reads {error}, which neither a robot nor a scene gives."
            ) from error
        self.reset()

    def first_rows(self, request: Request, pass_cost: RelativeCost) -> int:
        """That go ahead of the rest, or 0 if that would not pay."""
        return 0

    def batcher(self, most: int | None) -> Batcher:
        return SeededTurns()

    def prepare_to_serve(self) -> str:
        return ANY_INSTRUCTION

    def prepare(self, observation: Observation, task: str, continuation: Continuation | None) -> Prepared:
        with torch.inference_mode(False), torch.no_grad():  # LeRobot's guidance needs ordinary tensors
            batch = self.batch(observation, task)
        anchor = self.relative.get_cached_state() if self.relative else None
        return Prepared(batch, self.sampling(continuation, anchor), anchor)

    def sampling(self, continuation: Continuation | None, anchor: Tensor | None) -> Sampling:
        if self.mode is ExecutionMode.CHUNK:
            return {}
        if continuation is None:
            return {"inference_delay": 0, "prev_chunk_left_over": None}
        rest, in_robot_units = continuation.rest
        if self.relative:
            steps = self.relative, self.normalizer
            rest = reanchor_relative_rtc_prefix(in_robot_units, anchor, *steps, self.device)
        rows = torch.arange(continuation.horizon).clamp(max=len(rest) - 1)  # zeros would be the mean action
        return {"inference_delay": continuation.delay, "prev_chunk_left_over": rest.to(self.device)[rows]}

    @torch.no_grad()
    def postprocess(self, actions: Tensor, anchor: Tensor | None) -> ChunkActions:
        """From a chunk's first rows, [1, rows, joints]."""
        spec = self.chunk_spec
        if self.relative:  # another request may have been prepared since
            self.relative({processor.TransitionKey.OBSERVATION: {STATE: anchor}})
        actions = actions.to(self.device)
        rows = actions.shape[1]
        whole = pad(actions, (0, 0, 0, max(0, spec.prediction_steps - rows)))  # a copy, which a step may edit
        rows = min(rows, spec.execution_steps) if self.mode is ExecutionMode.CHUNK else rows
        return ChunkActions(actions[0, :rows].clone(), self.after(whole)[0, :rows])

    def batch(self, observation: Observation, task: str) -> Batch:
        """What the policy takes, for a batch of one."""
        require_task(task, self.spec)
        count = self.spec.history
        batches = [self._prepare(each, task) for each in moments_of(observation, self.spec)]
        present = batches[-1] | {QUERIES: [(observation, task)]}
        if count == 1:
            return present
        # pi0.5 remembers only some of its inputs, and is told which moments are stand-ins.
        keys = getattr(self.policy, "_memory_queues", self.config.input_features).keys() & present.keys()
        known = 1 + len(observation.get("history", ()))
        is_stand_in = torch.arange(count, device=self.device)[None] < count - known
        stacked = {key: torch.stack([each[key] for each in batches], 1) for key in keys}
        return present | stacked | {f"{key}_is_pad": is_stand_in for key in keys}

    def processed(self, images: dict[str, np.ndarray], vectors: dict[str, np.ndarray], task: str) -> Batch:
        """Through LeRobot's preprocessor. The images are [H, W, 3]. Both are by the policy's keys."""
        return self.before(prepare_observation_for_inference(images | vectors, self.device, task))

    def _prepare(self, observation: Observation, task: str) -> Batch:
        images, state = read_inputs(observation, self.spec)
        vectors = {STATE: state, ENVIRONMENT_COLUMN: read_environment(observation, self.spec)}
        vectors = {key: each for key, each in vectors.items() if len(each)}
        return self.processed({self.camera_keys[name]: each for name, each in images.items()}, vectors, task)

    def _own_chunk_spec(self) -> ChunkPolicySpec | None:
        """Of `predict_action_chunk`, or None if that needs what only `select_action` does."""
        config = self.config
        policy = self.policy
        if self.ensemble_coefficient is not None:
            return ChunkPolicySpec(config.chunk_size, config.chunk_size)
        if self.spec.history > 1 and (hasattr(policy, "_memory_queues") or not hasattr(policy, "_queues")):
            return ChunkPolicySpec(
                getattr(config, "chunk_size", self.spec.chunk_steps), self.spec.chunk_steps
            )
        try:
            return policy.chunk_inference_spec()
        except (ValueError, NotImplementedError):
            return None

    def _enable_rtc(self) -> Any:
        """Real-time chunking is on wherever the policy has it, unless its config turns it off."""
        rtc = getattr(self.config, "rtc_config", None) or RTCConfig()
        mode = ExecutionMode(f"rtc_{rtc.mode}")
        if not (rtc.enabled and mode in self.chunk_spec.modes and supports_rtc_inference(self.policy)):
            return ExecutionMode.CHUNK
        self.config.rtc_config = rtc
        if hasattr(self.policy, "init_rtc_processor"):
            self.policy.init_rtc_processor()
        return mode


class LeRobotSession(Session):
    def __init__(self, model: LeRobotModel, sampler: Sampler | None = None) -> None:
        """A `sampler` of its own takes the place of the model's, except for batches."""
        self.model = model
        self.sampler = sampler or model.sampler
        self._recent: dict[int, ChunkActions] = {}  # by their chunks' ids, the last used at the end
        self._ensemble = None if model.ensemble_coefficient is None else Ensemble(model.ensemble_coefficient)
        self._pass_cost: RelativeCost = float  # on a CPU, a pass costs about as much as it has rows

    def answer(self, request: Request) -> Iterator[Chunk]:
        prepared = self.prepare(request)
        first_rows = self.model.first_rows(request, self._pass_cost)
        yield from self.finish(self.sampler.sample(prepared.batch, first_rows, **prepared.sampling), prepared)

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        model = self.model
        prepared = [model.prepare(*query, None) for query in zip(observations, tasks, strict=True)]
        (whole,) = model.sampler.sample(stacked_batches([each.batch for each in prepared]))
        pairs = zip(whole.actions.split(1), prepared, strict=True)
        return [self._chunk(model.postprocess(rows, each.anchor), whole.about) for rows, each in pairs]

    def prepare(self, request: Request) -> Prepared:
        prepared = self.model.prepare(request.observation, request.task, self._continuation(request))
        return prepared._replace(executed=request.executed, committed=request.committed)

    def finish(self, parts: Iterable[Sampled], prepared: Prepared) -> Iterator[Chunk]:
        """One chunk as it grows, in the robot's units."""
        chunk_id = None
        for part in parts:
            prediction = self.model.postprocess(self._ensembled(part, prepared.executed), prepared.anchor)
            chunk = self._chunk(prediction, part.about)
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

    def _ensembled(self, part: Sampled, executed: int | None) -> Tensor:
        """A caller that does not say how far it has come gets one row, and must ask at each tick."""
        actions = part.actions
        if self._ensemble is None:
            return actions
        if part.about.drafted or not actions.isfinite().all():
            self._ensemble.clear()
        else:
            actions = self._ensemble.add(actions, executed)
        return actions[:, :1] if executed is None else actions

    def _chunk(self, prediction: ChunkActions, rest: Chunk) -> Chunk:
        return replace(rest, actions=self._checked_actions(prediction), lossy=self.model.is_lossy)

    def _checked_actions(self, prediction: ChunkActions) -> np.ndarray:
        if not all(each.isfinite().all() for each in prediction):
            raise ChunkError(f"The {self.model.config.type} policy's chunk is not finite.")
        return as_array(prediction.in_robot_units)

    def _remember(self, prediction: ChunkActions, chunk_id: int | None = None) -> int | None:
        """Returns the chunk's id, if RTC is on. A chunk may never be finished, so each part counts."""
        if self.model.mode is ExecutionMode.CHUNK:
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
        rest = ChunkActions(*(each[running.row :] for each in earlier))
        if running.row < 0 or not len(rest.in_model_units):
            raise InputError(f"The running chunk has no row {running.row}.")
        horizon = min(model.config.rtc_config.execution_horizon, model.chunk_spec.prediction_steps)
        delay = min(len(committed), len(rest.in_model_units))
        if model.mode is ExecutionMode.RTC_TRAINED:
            delay = min(delay, horizon, model.chunk_spec.training_max_delay)
        return Continuation(rest, delay, horizon)

    def _find(self, committed: np.ndarray) -> ChunkRow | None:
        """For a caller that gives only the actions: the newest place that shares the most of them."""
        best = None
        most = 0
        for chunk_id, earlier in reversed(self._recent.items()):
            actions = as_array(earlier.in_robot_units)
            for row in range(len(actions)):
                own = actions[row : row + len(committed)]
                if (shared := int((own == committed[: len(own)]).all(1).sum())) > most:
                    best = ChunkRow(chunk_id, row)
                    most = shared
        return best


class SeededTurns(OneAtATime):
    """LeRobot's policies draw from torch's own generator."""

    def _answer(self, job: Job) -> Iterator[Chunk]:
        self._seed(job)
        yield from super()._answer(job)

    @staticmethod
    def _seed(job: Job) -> None:
        if job.seed is not None:
            torch.manual_seed(job.seed)


def stacked_batches(batches: list[Batch]) -> Batch:
    """One batch of them all, with the instructions padded to one length."""
    stacked: Batch = {QUERIES: [query for each in batches for query in each[QUERIES]]}
    for key in (key for key, each in batches[0].items() if isinstance(each, Tensor) and each.ndim):
        rows = [each[key][0] for each in batches]
        shapes = [tuple(each.shape) for each in rows]
        if len(set(shapes)) > 1 and key not in (OBS_LANGUAGE_TOKENS, OBS_LANGUAGE_ATTENTION_MASK):
            raise InputError(f"In one batch, {key} must have one size, not {shapes}.")
        if len({each.dtype for each in rows}) > 1:  # a camera's bytes beside a dataset's floats
            rows = [each / 255 if each.dtype == torch.uint8 else each for each in rows]
        stacked[key] = pad_sequence(rows, batch_first=True)
    return stacked


def as_array(actions: torch.Tensor) -> np.ndarray:
    return actions.float().cpu().numpy().copy()
