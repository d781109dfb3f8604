"""One of LeRobot's token policies, as the source of a `TokenPolicy`'s writers."""

from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from lerobot.inference import ExecutionMode
from torch import Tensor

from vlachunk.errors import ChunkError
from vlachunk.models.devices import resolve_place
from vlachunk.policies.lerobot.loading import load_weights
from vlachunk.policies.lerobot.model import LeRobotModel, LeRobotSession, as_array
from vlachunk.policies.lerobot.writers import CachedWriter
from vlachunk.policies.session import Options
from vlachunk.policies.tokens.draft import TokenDraft, load_token_draft
from vlachunk.policies.tokens.policy import Findings, TokenPolicy
from vlachunk.types import Chunk, Observation


class TokenModel(LeRobotModel):
    def __init__(self, folder: Path, options: Options, writer: type[CachedWriter]) -> None:
        device, dtype = resolve_place(options.device, options.dtype or "float32")
        super().__init__(folder, load_weights(folder, device, options.trust_remote_code, dtype))
        self._folder, self._options, self._findings = folder, options, Findings()
        self.writer, self.head = writer, writer.output_weights(self.policy).detach().float()

    def session(self) -> TokenPolicy:
        start = LeRobotTokens(self)
        start.draft = self._draft
        session = TokenPolicy(start, self._options.decoding, depth=self._options.depth)
        session.findings = self._findings
        return session

    @cached_property
    def _draft(self) -> TokenDraft | None:
        return load_token_draft(self._folder)


class LeRobotTokens(LeRobotSession):
    model: TokenModel

    def __init__(self, model: TokenModel) -> None:
        super().__init__(model)
        self.draft: TokenDraft | None = None
        self._steps = model.chunk_spec.execution_steps if model.mode is ExecutionMode.CHUNK else None

    @torch.inference_mode()
    def own_chunk(self, observation: Observation, task: str) -> Chunk:
        """By LeRobot's decoding, to compare with."""
        try:
            actions = self.model.policy.predict_action_chunk(self.model.batch(observation, task))
        except AssertionError as error:
            raise ChunkError(str(error)) from error
        return Chunk(as_array(self.model.after(actions)[0, : self._steps]))

    @torch.inference_mode()
    def __call__(self, observation: Observation, task: str, committed: np.ndarray | None) -> CachedWriter:
        model = self.model
        prefix = self._prefix(committed)
        so_far = SimpleNamespace()

        def finish(actions: Tensor) -> np.ndarray:
            so_far.model_actions = actions[0, : self._steps]
            so_far.canonical_actions = model.after(actions.clone())[0, : self._steps]
            writer.chunk_id = self._remember(so_far, writer.chunk_id)
            return as_array(so_far.canonical_actions)

        writer = model.writer(model.policy, model.head, model.batch(observation, task), finish, **prefix)
        return writer
