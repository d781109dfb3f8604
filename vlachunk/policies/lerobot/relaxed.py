"""A flow policy whose sessions answer most requests from a draft. It is lossy."""

from pathlib import Path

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
        return FlowSession(self, drafting_sampler(self.layout, self.drafter, self.options))

    def batcher(self, most: int | None) -> Batcher:
        """Each request is checked against its own episode's context, so none share a pass."""
        return super().batcher(1)
