"""A flow policy whose sessions answer most requests from a draft. It is lossy."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from vlachunk.control.engine import Batcher
from vlachunk.policies.lerobot.flow import ExactFlow, FlowSession
from vlachunk.policies.lerobot.flow_draft import StoredDraft
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.samplers import drafting_sampler
from vlachunk.policies.session import Options


class RelaxedFlow(ExactFlow):
    def __init__(
        self,
        folder: Path,
        layout: FlowLayout,
        dtype: torch.dtype | None,
        draft: StoredDraft,
        options: Options,
    ) -> None:
        super().__init__(folder, layout, dtype)
        self.drafter = draft.on(self.engine, self.config.max_action_dim)
        self.options = options

    def session(self) -> FlowSession:
        kind = RelaxedSession if self.options.decoding == "relaxed" else FlowSession
        return kind(self, drafting_sampler(self.layout, self.drafter, self.options))

    def batcher(self, most: int | None) -> Batcher:
        """Each request is checked against its own episode's context, so none share a pass."""
        return super().batcher(1)


class RelaxedSession(FlowSession):
    def _prefix(self, committed: np.ndarray | None) -> dict[str, Any]:
        """A drafted chunk may be too short to hold all that is committed. Then what it does hold counts."""
        prefix = super()._prefix(committed)
        if prefix or committed is None or not self.model.is_lossy:
            return prefix
        counts = range(min(len(committed) - 1, self.model.config.chunk_size), 0, -1)
        shorter = (FlowSession._prefix(self, committed[:count]) for count in counts)
        return next(filter(None, shorter), {})
