"""Any of LeRobot's policies between its own processors."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Self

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

from vlachunk.control.messages import Session
from vlachunk.errors import CheckpointError, InputError
from vlachunk.models.kernels.backend import backend_names
from vlachunk.observations import (
    earlier_observations,
    observation_history,
    read_environment,
    read_inputs,
    require_task,
)
from vlachunk.policies.draft_inputs import QUERIES, Batch
from vlachunk.policies.engine import Batcher, SeededTurns
from vlachunk.policies.layout import as_array
from vlachunk.policies.lerobot.folder import read_lerobot_folder
from vlachunk.policies.lerobot.loading import load_processors
from vlachunk.policies.lerobot.sampler import LeRobotSampler, StagedSampler
from vlachunk.policies.options import Options
from vlachunk.policies.sampling import Sampler, Sampling
from vlachunk.policies.session import (
    ChunkActions,
    ChunkModel,
    ChunkSession,
    Continuation,
    Prepared,
    RtcLimits,
)
from vlachunk.types import ENVIRONMENT_COLUMN, STATE, Chunk, Observation


class LeRobotModel(ChunkModel):
    _is_taken = False  # by a session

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
        self.kind = policy.config.type
        self.device = torch.device(device or self.config.device)
        self.before, self.after = load_processors(folder, self.config, self.device)
        self.other_inputs = described.other_inputs
        self.ensemble_coefficient: float | None = getattr(self.config, "temporal_ensemble_coeff", None)
        lerobot_spec = self._lerobot_chunk_spec()
        self.chunk_spec = lerobot_spec or ChunkPolicySpec(self.spec.chunk_steps, self.spec.chunk_steps)
        self.mode = self._enable_rtc()
        self.sampler: Sampler = LeRobotSampler(
            policy, self.spec, self.chunk_spec, self.mode, not lerobot_spec, self.dummy_batch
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
        assert isinstance(self.sampler, StagedSampler)
        return self.sampler

    @property
    def rtc_limits(self) -> RtcLimits | None:
        if self.mode is ExecutionMode.CHUNK:
            return None
        rows = self.chunk_spec.prediction_steps
        horizon = min(self.config.rtc_config.execution_horizon, rows)
        is_trained = self.mode is ExecutionMode.RTC_TRAINED
        return RtcLimits(horizon, min(horizon, self.chunk_spec.training_max_delay) if is_trained else rows)

    @property
    def backend_names(self) -> str:
        return backend_names(self.sampler.backends)

    def session(self) -> Session:
        return LeRobotSession(self.for_a_session())

    def for_a_session(self) -> Self:
        """Return a model for one session. Any policy may keep state, so later ones share only its weights."""
        if not self._is_taken:
            self._is_taken = True
            return self
        model = deepcopy(self, {id(weight): weight for weight in self.policy.parameters()})
        model.reset()
        return model

    def reset(self) -> None:
        for part in (self.policy, self.before, self.after):
            part.reset()

    def require_no_other_inputs(self) -> None:
        """Refuse a policy that reads a column that we cannot give. Only a trial shows which it reads."""
        if not self.other_inputs:
            return
        try:
            with torch.random.fork_rng():
                list(self.sampler.sample(self.dummy_batch()))
        except KeyError as error:
            raise CheckpointError(
                f"This {self.config.type} policy reads {error}, which neither a robot nor a scene gives."
            ) from error
        self.reset()

    def batcher(self, limit: int | None) -> Batcher:
        return SeededTurns(torch.manual_seed)

    def prepare(self, observation: Observation, task: str, continuation: Continuation | None) -> Prepared:
        with torch.inference_mode(False), torch.no_grad():  # LeRobot's guidance needs ordinary tensors
            batch = self.batch(observation, task)
        anchor = as_array(self.relative.get_cached_state()) if self.relative else None
        return Prepared(batch, self.sampling(continuation, anchor), anchor)

    def sampling(self, continuation: Continuation | None, anchor: np.ndarray | None) -> Sampling:
        if self.mode is ExecutionMode.CHUNK:
            return {}
        if continuation is None:
            return {"inference_delay": 0, "prev_chunk_left_over": None}
        rest, in_robot_units = (self._upload(continuation.steering_rows(rows)) for rows in continuation.rest)
        if anchor is not None:
            steps = self.relative, self.normalizer
            rest = reanchor_relative_rtc_prefix(in_robot_units, self._upload(anchor), *steps, self.device)
        return {"inference_delay": continuation.delay, "prev_chunk_left_over": rest}

    @torch.no_grad()
    def postprocess(self, actions: Tensor | np.ndarray, anchor: np.ndarray | None) -> ChunkActions:
        spec = self.chunk_spec
        if self.relative and anchor is not None:  # another request may have been prepared since
            self.relative({processor.TransitionKey.OBSERVATION: {STATE: self._upload(anchor)}})
        given = self._upload(actions)
        rows = given.shape[1]
        whole = pad(given, (0, 0, 0, max(0, spec.prediction_steps - rows)))  # a copy, which a step may edit
        rows = min(rows, spec.execution_steps) if self.mode is ExecutionMode.CHUNK else rows
        return ChunkActions(as_array(given[0, :rows]), as_array(self.after(whole)[0, :rows]))

    def _upload(self, values: Tensor | np.ndarray) -> Tensor:
        return torch.as_tensor(values).to(self.device)

    def batch(self, observation: Observation, task: str) -> Batch:
        """Return the policy's input, as a batch of one."""
        require_task(task, self.spec)
        count = self.spec.history
        batches = [self._prepare(moment, task) for moment in observation_history(observation, self.spec)]
        present = batches[-1] | {QUERIES: [(observation, task)]}
        if count == 1:
            return present
        # pi0.5 remembers only some of its inputs, and is told which moments are stand-ins.
        keys = getattr(self.policy, "_memory_queues", self.config.input_features).keys() & present.keys()
        known = 1 + len(earlier_observations(observation))
        is_stand_in = torch.arange(count, device=self.device)[None] < count - known
        stacked = {key: torch.stack([batch[key] for batch in batches], 1) for key in keys}
        return present | stacked | {f"{key}_is_pad": is_stand_in for key in keys}

    def processed(self, images: dict[str, np.ndarray], vectors: dict[str, np.ndarray], task: str) -> Batch:
        """Run LeRobot's preprocessor on images [H, W, 3] and vectors, both by the policy's keys."""
        return self.before(prepare_observation_for_inference(images | vectors, self.device, task))

    def _prepare(self, observation: Observation, task: str) -> Batch:
        images, state = read_inputs(observation, self.spec)
        vectors = {STATE: state, ENVIRONMENT_COLUMN: read_environment(observation, self.spec)}
        vectors = {key: vector for key, vector in vectors.items() if len(vector)}
        return self.processed(
            {self.camera_keys[name]: image for name, image in images.items()}, vectors, task
        )

    def _lerobot_chunk_spec(self) -> ChunkPolicySpec | None:
        """Return the spec of `predict_action_chunk`, or None if only `select_action` can give actions."""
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

    def _enable_rtc(self) -> ExecutionMode:
        """Turn real-time chunking on if the policy and its config allow it. Return the execution mode."""
        rtc = getattr(self.config, "rtc_config", None) or RTCConfig()
        mode = ExecutionMode(f"rtc_{rtc.mode}")
        if not (rtc.enabled and mode in self.chunk_spec.modes and supports_rtc_inference(self.policy)):
            return ExecutionMode.CHUNK
        self.config.rtc_config = rtc
        if hasattr(self.policy, "init_rtc_processor"):
            self.policy.init_rtc_processor()
        return mode


class LeRobotSession(ChunkSession):
    model: LeRobotModel

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        model = self.model
        prepared = [model.prepare(*query, None) for query in zip(observations, tasks, strict=True)]
        (whole,) = model.sampler.sample(stacked_batches([inputs.batch for inputs in prepared]))
        pairs = zip(whole.actions.split(1), prepared, strict=True)
        return [self._chunk(model.postprocess(rows, inputs.anchor), whole.metadata) for rows, inputs in pairs]


def stacked_batches(batches: list[Batch]) -> Batch:
    """Concatenate batches, with the instructions padded to one length."""
    stacked: Batch = {QUERIES: [query for batch in batches for query in batch[QUERIES]]}
    for key in (key for key, value in batches[0].items() if isinstance(value, Tensor) and value.ndim):
        rows = [batch[key][0] for batch in batches]
        shapes = [tuple(row.shape) for row in rows]
        if len(set(shapes)) > 1 and key not in (OBS_LANGUAGE_TOKENS, OBS_LANGUAGE_ATTENTION_MASK):
            raise InputError(f"In one batch, {key} must have one size, not {shapes}.")
        if len({row.dtype for row in rows}) > 1:  # a camera's bytes beside a dataset's floats
            rows = [row / 255 if row.dtype == torch.uint8 else row for row in rows]
        stacked[key] = pad_sequence(rows, batch_first=True)
    return stacked
