"""A flow policy whose sessions answer most requests from a draft. It is lossy."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vlachunk.control.engine import Batcher
from vlachunk.policies.flow.speculator import (
    DEFAULT_REFRESH,
    DEFAULT_TOLERANCE,
    Drafter,
    Proposal,
    Speculator,
)
from vlachunk.policies.lerobot.flow import Delivery, ExactFlow, FlowSession, about
from vlachunk.policies.lerobot.flow_draft import StoredDraft
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.model import Batch
from vlachunk.policies.session import Options
from vlachunk.types import STATE, Round, Work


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
        self.drafter, self.options = draft.on(self.engine, self.config.max_action_dim), options

    def session(self) -> FlowSession:
        return (RelaxedSession if self.options.decoding == "relaxed" else DraftSession)(self)

    def batcher(self, most: int | None) -> Batcher:
        """Each request is checked against its own episode's context, so none share a pass."""
        return super().batcher(1)

    def drafted(self, proposal: Proposal, **others: Any) -> Delivery:
        actions = self.layout.actions(proposal.actions[None, : proposal.accepted])
        return Delivery(actions, about(self.work(proposal), rounds=rounds(proposal), drafted=True, **others))

    def work(self, proposal: Proposal | None) -> tuple[Work, ...]:
        state = (
            [Work("prefill", 1)] if self.layout.reads_state_again and self.drafter.anchor == "state" else []
        )
        check = [*state, Work("pass", self.drafter.checked_rows)] if proposal and proposal.is_checked else []
        return (Work("draft"), *check) if proposal else ()


class RelaxedSession(FlowSession):
    model: RelaxedFlow
    _wait = 0  # the rows committed to in this request

    def __init__(self, model: RelaxedFlow) -> None:
        super().__init__(model)
        self.speculator = speculator_for(model.drafter, model.options)

    def reset(self) -> None:
        super().reset()
        self.speculator = speculator_for(self.model.drafter, self.model.options)

    def _deliveries(self, batch: Batch, first_rows: int, **sampling: Any) -> Iterator[Delivery]:
        model, speculator, layout = self.model, self.speculator, self.model.layout
        request = layout.request(batch, **sampling)
        proposal = speculator.propose(request, batch[STATE], layout.instruction(batch), self._wait)
        if proposal and proposal.accepted:
            yield model.drafted(proposal, drafts_next=speculator.drafts_next)
            return
        sampled = speculator.exact(request, batch[STATE], model.first_rows(first_rows))
        for actions, exact in model.delivered(request, sampled):
            spent = about(model.work(proposal) + exact.work, rounds=rounds(proposal))
            yield Delivery(
                actions, replace(spent, complete=exact.complete, drafts_next=speculator.drafts_next)
            )

    def _prefix(self, committed: np.ndarray | None) -> dict[str, Any]:
        """A drafted chunk may be too short to hold all that is committed. Then what it does hold counts."""
        prefix, self._wait = super()._prefix(committed), 0 if committed is None else len(committed)
        if prefix or committed is None or not self.model.is_lossy:
            return prefix
        counts = range(min(len(committed) - 1, self.model.config.chunk_size), 0, -1)
        shorter = (FlowSession._prefix(self, committed[:count]) for count in counts)
        return next(filter(None, shorter), {})


class DraftSession(FlowSession):
    """The draft alone. The policy neither checks it nor gives it a context."""

    model: RelaxedFlow

    def _deliveries(self, batch: Batch, first_rows: int, **sampling: Any) -> Iterator[Delivery]:
        proposal = self.model.drafter.unchecked(self.model.layout.request(batch), batch[STATE])
        yield self.model.drafted(proposal, drafts_next=True)


def speculator_for(drafter: Drafter, options: Options) -> Speculator:
    tolerance = DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
    return Speculator(drafter, tolerance, DEFAULT_REFRESH if options.refresh is None else options.refresh)


def rounds(proposal: Proposal | None) -> tuple[Round, ...]:
    """Counted in rows."""
    if not proposal or not proposal.is_checked:
        return ()
    return (Round(len(proposal.actions), len(proposal.actions), proposal.accepted),)
