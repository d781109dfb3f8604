"""From a batch to a flow policy's chunk, for each decoding, in sessions and `accelerate` alike."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from lerobot.utils.constants import OBS_LANGUAGE_TOKENS
from torch import Tensor

from vlachunk.policies.flow.engine import Camera, FlowEngine, FlowRequest
from vlachunk.policies.flow.speculator import (
    DEFAULT_REFRESH,
    DEFAULT_TOLERANCE,
    Drafter,
    Proposal,
    Speculator,
)
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.model import Batch
from vlachunk.policies.session import Options
from vlachunk.types import STATE, Chunk, Round, Work


class Delivery(NamedTuple):
    actions: Tensor  # [batch, rows so far, joints], in the model's own units, on any device
    about: Chunk  # all but its actions. Its work is that so far, for one request


def about(work: tuple[Work, ...], **others: Any) -> Chunk:
    passes, drafts = (sum(each.stage == stage for each in work) for stage in ("pass", "draft"))
    return Chunk(np.empty(0), passes, drafts=drafts, listed_work=work, **others)


class Sampler:
    """LeRobot's own code."""

    def __init__(self, layout: FlowLayout) -> None:
        self.layout = layout

    def deliveries(
        self, batch: Batch, first_rows: int = 0, wait: int = 0, **sampling: Any
    ) -> Iterator[Delivery]:
        """The `first_rows` may come ahead of the rest. `sampling` is as `predict_action_chunk` takes it.

        `wait` is how many rows the robot would execute while an exact chunk is computed.
        """
        reading = self._reading(self.layout.cameras(batch), batch[OBS_LANGUAGE_TOKENS].shape[1])
        actions = self.layout.policy.predict_action_chunk(batch, **sampling)
        yield Delivery(actions, about((*reading, *self._steps(actions.shape[1]))))

    def reset(self) -> None:
        """For a new episode."""

    def _reading(self, cameras: Sequence[Camera], words: int) -> tuple[Work, ...]:
        return Work("encode", len(cameras)), Work("prefill", len(cameras) * self.layout.image_tokens + words)

    def _steps(self, rows: int) -> tuple[Work, ...]:
        return (Work("pass", rows),) * self.layout.steps


class ExactSampler(Sampler):
    def __init__(self, layout: FlowLayout, engine: FlowEngine) -> None:
        super().__init__(layout)
        self.engine = engine

    def deliveries(
        self, batch: Batch, first_rows: int = 0, wait: int = 0, **sampling: Any
    ) -> Iterator[Delivery]:
        request = self.layout.request(batch, **sampling)
        return self.delivered(request, self.engine.sample(request, first_rows))

    def delivered(self, request: FlowRequest, sampled: Iterable[Tensor]) -> Iterator[Delivery]:
        seen = [each for each in request.cameras if each.frames is not None]
        work = self._reading(seen, int(request.is_word.any(0).sum()))
        done = 0
        for actions in sampled:
            work += self._steps(actions.shape[1] - done)
            done = actions.shape[1]
            is_last = done == request.rows.noise.shape[1]
            yield Delivery(self.layout.actions(actions), about(work, complete=is_last))


class DraftSampler(ExactSampler):
    """The draft alone, for one robot. The policy neither checks it nor gives it a context. It is lossy."""

    def __init__(self, layout: FlowLayout, drafter: Drafter) -> None:
        super().__init__(layout, drafter.engine)
        self.drafter = drafter

    def deliveries(
        self, batch: Batch, first_rows: int = 0, wait: int = 0, **sampling: Any
    ) -> Iterator[Delivery]:
        proposal = self.drafter.unchecked(self.layout.request(batch), batch[STATE])
        yield self._drafted(proposal, drafts_next=True)

    def _drafted(self, proposal: Proposal, drafts_next: bool) -> Delivery:
        actions = self.layout.actions(proposal.actions[None, : proposal.accepted])
        work = self._drafting(proposal)
        return Delivery(actions, about(work, rounds=_rounds(proposal), drafted=True, drafts_next=drafts_next))

    def _drafting(self, proposal: Proposal | None) -> tuple[Work, ...]:
        if not proposal:
            return ()
        if not proposal.is_checked:
            return (Work("draft"),)
        reads_state = self.layout.reads_state_again and self.drafter.anchor == "state"
        return Work("draft"), *[Work("prefill", 1)] * reads_state, Work("pass", self.drafter.checked_rows)


class RelaxedSampler(DraftSampler):
    """Drafts that the policy accepts, and otherwise exact chunks, for one robot. It is lossy."""

    def __init__(self, layout: FlowLayout, drafter: Drafter, options: Options) -> None:
        super().__init__(layout, drafter)
        self._tolerance = DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
        self._refresh = DEFAULT_REFRESH if options.refresh is None else options.refresh
        self.reset()

    def reset(self) -> None:
        self.speculator = Speculator(self.drafter, self._tolerance, self._refresh)

    def deliveries(
        self, batch: Batch, first_rows: int = 0, wait: int = 0, **sampling: Any
    ) -> Iterator[Delivery]:
        speculator = self.speculator
        request = self.layout.request(batch, **sampling)
        proposal = speculator.propose(request, batch[STATE], self.layout.instruction(batch), wait)
        if proposal and proposal.accepted:
            yield self._drafted(proposal, speculator.drafts_next)
            return
        for actions, exact in self.delivered(request, speculator.exact(request, batch[STATE], first_rows)):
            spent = about(self._drafting(proposal) + exact.work, rounds=_rounds(proposal))
            yield Delivery(
                actions, replace(spent, complete=exact.complete, drafts_next=speculator.drafts_next)
            )


def drafting_sampler(layout: FlowLayout, drafter: Drafter, options: Options) -> DraftSampler:
    if options.decoding == "relaxed":
        return RelaxedSampler(layout, drafter, options)
    return DraftSampler(layout, drafter)


def _rounds(proposal: Proposal | None) -> tuple[Round, ...]:
    """Counted in rows."""
    if not proposal or not proposal.is_checked:
        return ()
    return (Round(len(proposal.actions), len(proposal.actions), proposal.accepted),)
