"""Any of LeRobot's chunking policies, run by its own code."""

import logging
from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.inference import (
    ChunkPolicySpec,
    ExecutionMode,
    chunk_inference_context,
    predict_chunk,
    supports_rtc_inference,
)
from lerobot.policies import RTCConfig, prepare_observation_for_inference
from lerobot.processor import NormalizerProcessorStep, RelativeActionsProcessorStep

from vlachunk.control.engine import Batcher, Job, OneAtATime, stream_job
from vlachunk.errors import CheckpointError, PolicyError
from vlachunk.models.devices import resolve_device
from vlachunk.observations import read_inputs
from vlachunk.policies.lerobot.folder import read_lerobot_folder
from vlachunk.policies.lerobot.loading import load_processors, load_weights
from vlachunk.policies.session import ANY_INSTRUCTION, Options, Session
from vlachunk.spec import numbered_joints
from vlachunk.types import STATE, Chunk, Observation, finite_array

_CHUNKS_KEPT = 4  # the executor may have dropped the newest

type Batch = dict[str, Any]


class LeRobotModel:
    _is_taken = False  # by a session

    def __init__(self, folder: Path, policy: Any, device: str | None = None) -> None:
        """`device` is where the processors work, and defaults to the policy's."""
        described = read_lerobot_folder(folder)
        self.spec, self.camera_keys = described.spec, described.camera_keys
        self.policy, self.config = policy, policy.config
        self.device = torch.device(device or self.config.device)
        self.before, self.after = load_processors(folder, self.config, self.device)
        self.chunk_spec = self._chunk_spec()
        self.mode = self._enable_rtc()
        steps = self.before.steps
        self.relative = next(
            (s for s in steps if isinstance(s, RelativeActionsProcessorStep) and s.enabled), None
        )
        self.normalizer = next((s for s in steps if isinstance(s, NormalizerProcessorStep)), None)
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
        return OneAtATime(seeded_stream)

    def prepare_to_serve(self) -> str:
        return ANY_INSTRUCTION

    def batch(self, observation: Observation, task: str) -> Batch:
        """What the policy takes, for a batch of one."""
        self.spec.require_task(task)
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
            logging.getLogger("vlachunk").warning(
                "Temporal ensembling is not applied; the newest chunk wins."
            )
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
        self._recent: deque[Any] = deque(maxlen=_CHUNKS_KEPT)

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        prefix = self._prefix(committed)
        prediction = self._predict(self.model.policy, self._batch(observation, task), prefix)
        self._recent.append(prediction)
        yield Chunk(as_array(prediction.canonical_actions))

    def reset(self) -> None:
        self._recent.clear()
        for part in (self.model.policy, self.model.before, self.model.after):
            part.reset()

    def _batch(self, observation: Observation, task: str) -> Batch:
        with chunk_inference_context(self.model.mode):
            return self.model.batch(observation, task)

    def _predict(self, policy: Any, batch: Batch, prefix: dict[str, Any]) -> Any:
        """LeRobot readies the prefix, asks `policy` for a chunk, and checks and scales that."""
        model = self.model
        try:
            return predict_chunk(
                policy,
                model.after,
                batch,
                spec=model.chunk_spec,
                mode=model.mode,
                canonical_action_dim=model.spec.action_size or 0,
                model_action_dim=self._recent[-1].model_actions.shape[1] if self._recent else None,
                device=model.device,
                relative_step=model.relative,
                normalizer_step=model.normalizer,
                **prefix,
            )
        except ValueError as error:
            raise PolicyError(f"LeRobot refused the {model.config.type} policy's chunk: {error}") from error

    def _prefix(self, committed: np.ndarray | None) -> dict[str, Any]:
        """RTC wants the rest of the running chunk in the model's own units, so find `committed` in it."""
        if committed is None:
            return {}
        model, joints = self.model, numbered_joints(self.model.spec.action_size)
        committed = finite_array("`committed`", committed, joints, rows=True)
        if model.mode is ExecutionMode.CHUNK or not len(committed):
            return {}
        horizon = min(model.config.rtc_config.execution_horizon, model.chunk_spec.prediction_steps)
        is_trained = model.mode is ExecutionMode.RTC_TRAINED
        most = min(horizon, model.chunk_spec.training_max_delay) if is_trained else None
        for earlier in reversed(self._recent):
            actions = as_array(earlier.canonical_actions)
            for row in range(len(actions)):
                if np.array_equal(actions[row : row + len(committed)], committed):
                    return {
                        "rtc_horizon": horizon,
                        "inference_delay": len(committed[:most]),
                        "model_continuation": earlier.model_actions[row:],
                        "canonical_continuation": earlier.canonical_actions[row:],
                    }
        return {}


def build(folder: Path, options: Options) -> LeRobotModel:
    return LeRobotModel(
        folder, load_weights(folder, resolve_device(options.device), options.trust_remote_code)
    )


def seed_for(job: Job) -> None:
    """LeRobot's policies draw from torch's own generator."""
    if job.seed is not None:
        torch.manual_seed(job.seed)


def seeded_stream(job: Job) -> Iterator[Chunk]:
    seed_for(job)
    yield from stream_job(job)


def as_array(actions: torch.Tensor) -> np.ndarray:
    return actions.float().cpu().numpy().copy()
