"""A flow policy's samplers that have a draft, in sessions and `accelerate` alike. They are lossy."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS

from vlachunk.control.draft import run_draft, views_of
from vlachunk.control.messages import Proposal
from vlachunk.policies.flow.audit import Auditor, accepted_rows, distances
from vlachunk.policies.flow.engine import FlowEngine
from vlachunk.policies.flow.expert import Context
from vlachunk.policies.lerobot.flow_draft import StoredDraft
from vlachunk.policies.lerobot.layout import FlowLayout
from vlachunk.policies.lerobot.model import Batch
from vlachunk.policies.lerobot.samplers import Delivery, ExactSampler, about
from vlachunk.policies.session import Options
from vlachunk.speculation.licence import DEFAULT_REFRESH, Licence
from vlachunk.types import STATE, Round, Work

_DRAFT = Work("draft")
_DRAFT_COST = 0.35  # at most, as a share of a small policy's exact chunk, for a caller that waits for it too


class DraftInput(NamedTuple):
    """All that a draft sees of one request."""

    views: np.ndarray
    state: np.ndarray  # as the policy's processors scale it
    words: np.ndarray


def draft_inputs(layout: FlowLayout, engine: FlowEngine, batch: Batch) -> list[DraftInput]:
    """One for each request of the batch."""
    cameras = [each.frames for each in layout.cameras(batch) if each.frames is not None]
    frames = [(each.float() if each.is_floating_point() else each).permute(0, 2, 3, 1) for each in cameras]
    state = batch[STATE][:, -1] if batch[STATE].ndim == 3 else batch[STATE]
    is_word = engine.upload(batch[OBS_LANGUAGE_ATTENTION_MASK])[..., None]
    embedded = torch.embedding(engine.network.backbone.embeddings, engine.upload(batch[OBS_LANGUAGE_TOKENS]))
    words = (embedded.float() * is_word).sum(1) / is_word.sum(1).clamp(min=1)
    return [
        DraftInput(
            views_of([each[index].numpy(force=True) for each in frames]),
            state[index].float().numpy(force=True),
            words[index].numpy(force=True),
        )
        for index in range(len(state))
    ]


class DraftedEngine:
    """An engine with a draft and its audit. Sessions share it."""

    def __init__(self, layout: FlowLayout, engine: FlowEngine, stored: StoredDraft, options: Options) -> None:
        config = stored.config
        shape = config.rows, layout.config.max_action_dim
        self.layout = layout
        self.engine = engine
        self.config = config
        self.weights = stored.network.arrays()
        self.auditor = Auditor(engine, config.levels, shape, stored.network.actions.std)
        self.threshold = config.threshold * (1 if options.tolerance is None else options.tolerance)
        self.refresh = DEFAULT_REFRESH if options.refresh is None else options.refresh
        self._options = options

    @property
    def audit_cost(self) -> float:
        """The most that it can add to an exact chunk, which is if the steps take all of the time."""
        return len(self.config.levels) / self.layout.steps

    def sampler(self) -> ExactSampler:
        """For one robot."""
        if self._options.tolerance == 0:
            return ExactSampler(self.layout, self.engine)
        return RelaxedSampler(self) if self._options.decoding == "relaxed" else DraftSampler(self)

    def sees(self, batch: Batch) -> bool:
        """Whether the batch has each camera that the draft learnt, and masks none out."""
        cameras = [each for each in self.layout.cameras(batch) if each.frames is not None]
        return len(cameras) == self.config.cameras and all(each.present.all() for each in cameras)

    def guess(self, batch: Batch) -> np.ndarray:
        """[rows, joints], in the policy's own units."""
        (seen,) = draft_inputs(self.layout, self.engine, batch)
        return run_draft(self.weights, *seen)

    def judge(self, context: Context, actions: torch.Tensor) -> Round:
        moves = self.auditor.moves(context, actions)
        distance = distances(moves, actions / self.auditor.scale, self.config.speeds)
        return Round(self.auditor.scored_rows, len(actions), accepted_rows(distance, self.threshold))


class DraftSampler(ExactSampler):
    """The draft alone. Nothing is verified."""

    def __init__(self, drafted: DraftedEngine) -> None:
        super().__init__(drafted.layout, drafted.engine)
        self.drafted = drafted

    def deliveries(self, batch: Batch, first_rows: int = 0, **sampling: Any) -> Iterator[Delivery]:
        if not self.drafted.sees(batch):
            return super().deliveries(batch, first_rows, **sampling)
        return self._drafting(batch, first_rows, **sampling)

    def _drafting(self, batch: Batch, first_rows: int, **sampling: Any) -> Iterator[Delivery]:
        yield Delivery(self._actions(self.drafted.guess(batch)), about((_DRAFT,), drafted=True))

    def _actions(self, guess: np.ndarray) -> torch.Tensor:
        return self.layout.actions(torch.tensor(guess)[None])


class RelaxedSampler(DraftSampler):
    """It audits a robot's draft. For a caller that waits, it runs the draft too, and audits in turn."""

    def __init__(self, drafted: DraftedEngine) -> None:
        super().__init__(drafted)
        self.reset()

    def reset(self) -> None:
        self._licence = Licence(self.drafted.refresh, self.drafted.audit_cost + _DRAFT_COST)
        self._instruction: Hashable = None

    def audit(
        self, proposal: Proposal, batch: Batch, first_rows: int = 0, **sampling: Any
    ) -> Iterator[Delivery]:
        """The accepted rows if they are enough, and otherwise the exact chunk, on the same context."""
        if proposal.actions is None:
            yield from ExactSampler.deliveries(self, batch, first_rows, **sampling)
            return
        request = self.layout.request(batch, **sampling)
        actions = torch.tensor(proposal.actions)
        verdicts: list[Round] = []

        def needs_steps(context: Context) -> bool:
            verdicts.append(self.drafted.judge(context, actions))
            return verdicts[0].accepted < proposal.least_rows

        # A draft that is driving has been counted already.
        spent = (_DRAFT,) * (not proposal.is_driving) + (Work("pass", self.drafted.auditor.scored_rows),)
        for rows, exact in self.delivered(request, self.engine.sample(request, first_rows, needs_steps)):
            yield Delivery(rows, about(spent + exact.work, rounds=tuple(verdicts), complete=exact.complete))
        if verdicts[0].accepted >= proposal.least_rows:
            passed = about(spent + self.reading_work(request), rounds=tuple(verdicts), drafted=True)
            yield Delivery(self._actions(proposal.actions[: verdicts[0].accepted]), passed)

    def _drafting(self, batch: Batch, first_rows: int, **sampling: Any) -> Iterator[Delivery]:
        """Every chunk is whole, as some callers index a fixed number of rows."""
        if (instruction := self.layout.instruction(batch)) != self._instruction:
            self.reset()
            self._instruction = instruction
        turn = self._licence.next_turn()
        if turn.draft_drives and not turn.is_audited:
            yield from super()._drafting(batch, first_rows)
            return
        guess = self.drafted.guess(batch) if turn.is_audited else None
        rows = self.drafted.config.rows
        least_rows = rows + 1 if turn.needs_exact else 1 if self.drafted.refresh else rows
        proposal = Proposal(guess, least_rows)
        for index, delivery in enumerate(self.audit(proposal, batch, first_rows, **sampling)):
            if turn.is_audited and index == 0:
                self._licence.hear(delivery.about.verdict == "passed")
            if guess is not None and delivery.about.drafted:
                delivery = delivery._replace(actions=self._actions(guess))
            yield delivery
