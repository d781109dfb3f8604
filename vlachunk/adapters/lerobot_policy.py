"""One of LeRobot's own chunking policies as a Policy. Nothing is drafted or verified."""

import logging
from collections import deque
from collections.abc import Iterator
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

from vlachunk.adapters.lerobot_folder import read_lerobot_folder
from vlachunk.adapters.lerobot_loading import load_lerobot_policy
from vlachunk.errors import CheckpointError, PolicyError
from vlachunk.policy.observations import read_inputs
from vlachunk.types import STATE, Chunk, Observation, finite_array, require_instruction

_CHUNKS_KEPT = 4  # the executor may have dropped the newest


class LeRobotPolicy:
    def __init__(
        self,
        folder: Path,
        device: str | None,
        trust_remote_code: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Without `dtype`, it runs in its checkpoint's own."""
        self._folder = read_lerobot_folder(folder)
        self._policy, self._before, self._after = load_lerobot_policy(
            folder, device, trust_remote_code, dtype
        )
        self._config = self._policy.config
        self._spec = self._chunk_spec()
        self._mode = self._enable_rtc()
        steps = self._before.steps
        self._relative = next(
            (s for s in steps if isinstance(s, RelativeActionsProcessorStep) and s.enabled), None
        )
        self._normalizer = next((s for s in steps if isinstance(s, NormalizerProcessorStep)), None)
        if self._relative and not self._relative.action_names and self._folder.training.action_keys:
            self._relative.action_names = list(self._folder.training.action_keys)
        self._recent: deque[Any] = deque(maxlen=_CHUNKS_KEPT)

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        require_instruction(task)
        committed = self._checked(committed)
        with chunk_inference_context(self._mode):
            batch = self._batch(observation, task)
            try:
                prediction = predict_chunk(
                    self._policy,
                    self._after,
                    batch,
                    spec=self._spec,
                    mode=self._mode,
                    canonical_action_dim=self._folder.training.action_size or 0,
                    model_action_dim=self._recent[-1].model_actions.shape[1] if self._recent else None,
                    device=self._config.device,
                    relative_step=self._relative,
                    normalizer_step=self._normalizer,
                    **self._prefix(committed),
                )
            except ValueError as error:
                raise PolicyError(
                    f"LeRobot refused the {self._config.type} policy's chunk: {error}"
                ) from error
        self._recent.append(prediction)
        return Chunk(as_array(prediction.canonical_actions))

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        yield self.predict(observation, task, committed)

    def reset(self) -> None:
        self._recent.clear()
        for part in (self._policy, self._before, self._after):
            part.reset()

    def _checked(self, committed: np.ndarray | None) -> np.ndarray | None:
        joints = [f"joint {index}" for index in range(self._folder.training.action_size or 0)]
        return None if committed is None else finite_array("`committed`", committed, joints, rows=True)

    def _chunk_spec(self) -> Any:
        config = self._config
        if config.n_obs_steps > 1:
            return ChunkPolicySpec(self._folder.chunk_steps, self._folder.chunk_steps)
        if getattr(config, "temporal_ensemble_coeff", None) is not None:
            logging.getLogger("vlachunk").warning(
                "Temporal ensembling is not applied; the newest chunk wins."
            )
            return ChunkPolicySpec(config.chunk_size, config.chunk_size)
        try:
            return self._policy.chunk_inference_spec()
        except (ValueError, NotImplementedError) as error:
            raise CheckpointError(f"This {config.type} policy cannot run asynchronously: {error}") from error

    def _enable_rtc(self) -> Any:
        """Real-time chunking is on wherever the policy has it, unless its config turns it off."""
        rtc = getattr(self._config, "rtc_config", None) or RTCConfig()
        mode = ExecutionMode(f"rtc_{rtc.mode}")
        if not (rtc.enabled and mode in self._spec.modes and supports_rtc_inference(self._policy)):
            return ExecutionMode.CHUNK
        self._config.rtc_config = rtc
        if hasattr(self._policy, "init_rtc_processor"):
            self._policy.init_rtc_processor()
        return mode

    def _prefix(self, committed: np.ndarray | None) -> dict[str, Any]:
        """RTC wants the rest of the running chunk in the model's own units, so find `committed` in it."""
        if self._mode is ExecutionMode.CHUNK or committed is None or not len(committed):
            return {}
        horizon = min(self._config.rtc_config.execution_horizon, self._spec.prediction_steps)
        most = (
            min(horizon, self._spec.training_max_delay) if self._mode is ExecutionMode.RTC_TRAINED else None
        )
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

    def _batch(self, observation: Observation, task: str) -> dict[str, Any]:
        count = self._config.n_obs_steps
        if count == 1:
            return self._prepare(observation, task)
        # An episode's first observation stands in for those before it, as it does in LeRobot.
        moments = [*(observation.get("history", ()) if isinstance(observation, dict) else ()), observation]
        batches = [self._prepare(each, task) for each in ([moments[0]] * count + moments)[-count:]]
        stacked = {
            key: torch.stack([each[key] for each in batches], 1) for key in self._config.input_features
        }
        return batches[-1] | stacked

    def _prepare(self, observation: Observation, task: str) -> dict[str, Any]:
        folder, training = self._folder, self._folder.training
        if isinstance(observation, dict) and isinstance(pixels := observation.get("pixels"), dict):
            renamed = {training.renames[name]: pixels[name] for name in training.renames.keys() & pixels}
            observation = observation | {"pixels": renamed | pixels}
        joints = training.state_keys or [f"joint {index}" for index in range(training.state_size or 0)]
        images, state = read_inputs(observation, folder.cameras, joints, training.resizes)
        frame = {folder.camera_keys[name]: image for name, image in images.items()}
        frame |= {STATE: state} if len(state) else {}
        return self._before(prepare_observation_for_inference(frame, torch.device(self._config.device), task))


def as_array(actions: torch.Tensor) -> np.ndarray:
    return actions.float().cpu().numpy().copy()
