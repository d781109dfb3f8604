"""One of LeRobot's token policies, as the source of a `TokenPolicy`'s writers."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from lerobot.inference import ExecutionMode
from torch import Tensor

from vlachunk.adapters.lerobot_policy import LeRobotPolicy, as_array
from vlachunk.adapters.lerobot_writers import WRITERS, CachedWriter
from vlachunk.errors import ChunkError, InputError
from vlachunk.token_policies.draft import TokenDraft
from vlachunk.types import Chunk, Observation


class LeRobotTokens(LeRobotPolicy):
    def __init__(self, folder: Path, device: str | None, dtype: torch.dtype, trust_remote_code: bool) -> None:
        if dtype == torch.float64:
            raise InputError("LeRobot's token policies run in float32 or bfloat16, not float64.")
        super().__init__(folder, device, trust_remote_code, dtype)
        self.draft: TokenDraft | None = None
        self._writer = WRITERS[self._config.type]
        self._head = self._writer.output_weights(self._policy).detach().float()
        self._steps = self._spec.execution_steps if self._mode is ExecutionMode.CHUNK else None

    @torch.inference_mode()
    def own_chunk(self, observation: Observation, task: str) -> Chunk:
        """By LeRobot's decoding, to compare with."""
        try:
            actions = self._policy.predict_action_chunk(self._batch(observation, task))
        except AssertionError as error:
            raise ChunkError(str(error)) from error
        return Chunk(as_array(self._after(actions)[0, : self._steps]))

    @torch.inference_mode()
    def __call__(self, observation: Observation, task: str, committed: np.ndarray | None) -> CachedWriter:
        prefix, so_far = self._prefix(self._checked(committed)), SimpleNamespace()

        def finish(actions: Tensor) -> np.ndarray:
            # The robot may start on a chunk that is never finished, and the next must continue it.
            if not vars(so_far):
                self._recent.append(so_far)
            so_far.model_actions = actions[0, : self._steps]
            so_far.canonical_actions = self._after(actions.clone())[0, : self._steps]
            return as_array(so_far.canonical_actions)

        return self._writer(self._policy, self._head, self._batch(observation, task), finish, **prefix)
