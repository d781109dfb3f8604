"""Any of LeRobot's chunking policies, run by its own code."""

import secrets
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from lerobot import processor
from lerobot.inference import ChunkPolicySpec, ExecutionMode, chunk_inference_context, supports_rtc_inference
from lerobot.policies import (
    PreTrainedPolicy,
    RTCConfig,
    prepare_observation_for_inference,
    reanchor_relative_rtc_prefix,
)
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.control.messages import Request, Session
from vlachunk.errors import CheckpointError, InputError, PolicyError, logger
from vlachunk.observations import finite_array, numbered_joints, read_inputs, require_task
from vlachunk.policies.engine import ANY_INSTRUCTION, Batcher, Job, OneAtATime
from vlachunk.policies.lerobot.folder import read_lerobot_folder
from vlachunk.policies.lerobot.loading import load_processors
from vlachunk.types import STATE, Chunk, ChunkRow, Observation

_CHUNKS_KEPT = 8  # as the executor may have dropped the newest
_ID_BITS = 53  # which JSON keeps. Ids are random, so that a new session takes none for its own

type Batch = dict[str, Any]


class Sampling(TypedDict, total=False):
    """The other arguments of `predict_action_chunk`."""

    noise: Tensor | None
    num_steps: int | None
    inference_delay: int | None
    prev_chunk_left_over: Tensor | None
    execution_horizon: int | None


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


class LeRobotModel:
    _is_taken = False  # by a session

    def __init__(self, folder: Path, policy: PreTrainedPolicy, device: str | None = None) -> None:
        """`device` is where the processors work, and defaults to the policy's."""
        described = read_lerobot_folder(folder)
        self.spec = described.spec
        self.camera_keys = described.camera_keys
        self.policy = policy
        self.config = policy.config
        self.device = torch.device(device or self.config.device)
        self.before, self.after = load_processors(folder, self.config, self.device)
        self.chunk_spec = self._chunk_spec()
        self.mode = self._enable_rtc()
        steps = self.before.steps
        for step in steps:
            if isinstance(step, processor.RenameObservationsProcessorStep):
                step.rename_map = {}  # `read_inputs` has renamed the cameras already
        relative = (s for s in steps if isinstance(s, processor.RelativeActionsProcessorStep) and s.enabled)
        self.relative = next(relative, None)
        self.normalizer = next((s for s in steps if isinstance(s, processor.NormalizerProcessorStep)), None)
        if self.relative and not self.relative.action_names and self.spec.action_keys:
            self.relative.action_names = list(self.spec.action_keys)

    def session(self) -> Session:
        """A policy that we do not know may remember anything, so later sessions share only its weights."""
        if not self._is_taken:
            self._is_taken = True
            return LeRobotSession(self)
        session = LeRobotSession(deepcopy(self, {id(each): each for each in self.policy.parameters()}))
        session.reset()
        return session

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
        if count == 1:
            return self._prepare(observation, task)
        # An episode's first observation stands in for those before it, as it does in LeRobot.
        moments = [*(observation.get("history", ()) if isinstance(observation, dict) else ()), observation]
        batches = [self._prepare(each, task) for each in ([moments[0]] * count + moments)[-count:]]
        # pi0.5 remembers only some of its inputs, and is told which moments are stand-ins.
        keys = getattr(self.policy, "_memory_queues", self.config.input_features).keys() & batches[-1].keys()
        is_stand_in = torch.arange(count, device=self.device)[None] < count - len(moments)
        stacked = {key: torch.stack([each[key] for each in batches], 1) for key in keys}
        return batches[-1] | stacked | {f"{key}_is_pad": is_stand_in for key in keys}

    def processed(self, images: dict[str, np.ndarray], state: np.ndarray, task: str) -> Batch:
        """Through LeRobot's preprocessor. The images are [H, W, 3], by the policy's keys."""
        frame = images | ({STATE: state} if len(state) else {})
        return self.before(prepare_observation_for_inference(frame, self.device, task))

    def _prepare(self, observation: Observation, task: str) -> Batch:
        images, state = read_inputs(observation, self.spec)
        return self.processed({self.camera_keys[name]: each for name, each in images.items()}, state, task)

    def _chunk_spec(self) -> Any:
        config = self.config
        if self.spec.history > 1:
            return ChunkPolicySpec(self.spec.chunk_steps, self.spec.chunk_steps)
        if getattr(config, "temporal_ensemble_coeff", None) is not None:
            logger.warning("Temporal ensembling is not applied; the newest chunk wins.")
            return ChunkPolicySpec(config.chunk_size, config.chunk_size)
        try:
            return self.policy.chunk_inference_spec()
        except (ValueError, NotImplementedError) as error:
            raise CheckpointError(f"This {config.type} policy cannot run asynchronously: {error}") from error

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
    def __init__(self, model: LeRobotModel) -> None:
        self.model = model
        self._recent: dict[int, ChunkActions] = {}  # by their chunks' ids, the last used at the end

    def answer(self, request: Request) -> Iterator[Chunk]:
        model = self.model
        prepared = self.prepare(request)
        with chunk_inference_context(model.mode):
            output = model.policy.predict_action_chunk(prepared.batch, **prepared.sampling)
        actions = processor.transition_to_policy_action(processor.policy_output_to_transition(output))
        if actions.shape[:-1] != (1, steps := model.chunk_spec.prediction_steps):
            raise PolicyError(f"The policy's chunk has shape {tuple(actions.shape)}, not {steps} rows.")
        prediction = model.postprocess(actions, prepared.anchor)
        yield Chunk(self._checked_actions(prediction), id=self._remember(prediction))

    def prepare(self, request: Request) -> Prepared:
        return self.model.prepare(request.observation, request.task, self._continuation(request))

    def reset(self) -> None:
        self._recent.clear()
        for part in (self.model.policy, self.model.before, self.model.after):
            part.reset()

    def _checked_actions(self, prediction: ChunkActions) -> np.ndarray:
        if not all(each.isfinite().all() for each in prediction):
            raise PolicyError(f"The {self.model.config.type} policy's chunk is not finite.")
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


def as_array(actions: torch.Tensor) -> np.ndarray:
    return actions.float().cpu().numpy().copy()
