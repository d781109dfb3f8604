"""Any of LeRobot's chunking policies, run by its own code."""

import logging
import secrets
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
from lerobot.processor import (
    NormalizerProcessorStep,
    RelativeActionsProcessorStep,
    RenameObservationsProcessorStep,
)

from vlachunk.control.engine import Batcher, Job, OneAtATime, stream_job
from vlachunk.errors import CheckpointError, InputError, PolicyError
from vlachunk.models.devices import resolve_device
from vlachunk.observations import read_inputs
from vlachunk.policies.lerobot.folder import read_lerobot_folder
from vlachunk.policies.lerobot.loading import load_processors, load_weights
from vlachunk.policies.session import ANY_INSTRUCTION, Options, Session
from vlachunk.spec import numbered_joints
from vlachunk.types import STATE, Chunk, ChunkRow, Committed, Observation, finite_array

_CHUNKS_KEPT = 8  # as the executor may have dropped the newest
_ID_BITS = 53  # which JSON keeps. Ids are random, so that a new session takes none for its own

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
        for step in steps:
            if isinstance(step, RenameObservationsProcessorStep):
                step.rename_map = {}  # `read_inputs` has renamed the cameras already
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
        self._recent: dict[int, Any] = {}  # predictions, by their chunks' ids, the last used at the end

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        prefix = self._prefix(committed)
        prediction = self._predict(self.model.policy, self._batch(observation, task), prefix)
        yield Chunk(as_array(prediction.canonical_actions), id=self._remember(prediction))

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
                model_action_dim=next((each.model_actions.shape[1] for each in self._recent.values()), None),
                device=model.device,
                relative_step=model.relative,
                normalizer_step=model.normalizer,
                **prefix,
            )
        except ValueError as error:
            raise PolicyError(f"LeRobot refused the {model.config.type} policy's chunk: {error}") from error

    def _remember(self, prediction: Any, chunk_id: int | None = None) -> int | None:
        """Returns the chunk's id, if RTC is on. A chunk may never be finished, so each part counts."""
        if self.model.mode is ExecutionMode.CHUNK:
            return None
        chunk_id = chunk_id or secrets.randbits(_ID_BITS)
        self._recent.pop(chunk_id, None)
        self._recent[chunk_id] = prediction
        if len(self._recent) > _CHUNKS_KEPT:
            del self._recent[next(iter(self._recent))]
        return chunk_id

    def _prefix(self, committed: np.ndarray | None) -> dict[str, Any]:
        """RTC wants the rest of the running chunk, in the model's own units."""
        if committed is None:
            return {}
        model = self.model
        running = committed.continues if isinstance(committed, Committed) else None
        committed = finite_array("`committed`", committed, numbered_joints(model.spec.action_size), rows=True)
        if model.mode is ExecutionMode.CHUNK:
            return {}
        running = running or self._find(committed)
        if running is None or running.chunk_id not in self._recent:
            return {}
        earlier = self._recent[running.chunk_id]
        self._remember(earlier, running.chunk_id)
        rows_left = len(earlier.model_actions) - running.row
        if running.row < 0 or rows_left < 1:
            raise InputError(f"The running chunk has no row {running.row}.")
        horizon = min(model.config.rtc_config.execution_horizon, model.chunk_spec.prediction_steps)
        delay = min(len(committed), rows_left)
        if model.mode is ExecutionMode.RTC_TRAINED:
            delay = min(delay, horizon, model.chunk_spec.training_max_delay)
        return {
            "rtc_horizon": horizon,
            "inference_delay": delay,
            "model_continuation": earlier.model_actions[running.row :],
            "canonical_continuation": earlier.canonical_actions[running.row :],
        }

    def _find(self, committed: np.ndarray) -> ChunkRow | None:
        """For a caller that gives only the actions: the newest place that shares the most of them."""
        best = None
        most = 0
        for chunk_id, earlier in reversed(self._recent.items()):
            actions = as_array(earlier.canonical_actions)
            for row in range(len(actions)):
                own = actions[row : row + len(committed)]
                if (shared := int((own == committed[: len(own)]).all(1).sum())) > most:
                    best = ChunkRow(chunk_id, row)
                    most = shared
        return best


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
