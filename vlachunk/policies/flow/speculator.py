"""Which requests get a drafted chunk, and which an exact one."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vlachunk.policies.flow.check import LEAST_ROWS, Check, accepted_rows, distances, steady_rows
from vlachunk.policies.flow.draft import FlowDraft, Glimpse, gist_of, mean_words, views_of
from vlachunk.policies.flow.engine import FlowEngine, FlowRequest, Reading

DEFAULT_TOLERANCE, DEFAULT_REFRESH = 1.0, 8
_PATIENCE, _LONGEST_REST = 3, 16  # refusals in a row, and then requests without a draft


class Memory(NamedTuple):
    """What an exact chunk leaves."""

    reading: Reading
    gist: Tensor
    first_action: Tensor  # [joints], on the host


class Proposal(NamedTuple):
    actions: Tensor  # [rows, joints] in the policy's own units, on the host
    accepted: int  # the leading rows to deliver; 0 calls for an exact chunk
    is_checked: bool


def glimpse_of(engine: FlowEngine, request: FlowRequest, state: Tensor) -> Glimpse:
    frames = [each.frames for each in request.cameras if each.frames is not None]
    words = mean_words(engine.network, engine.upload(request.words), engine.upload(request.is_word))
    return Glimpse(engine.upload(views_of(frames)), engine.upload(state.float()), words)


@dataclass
class Drafter:
    """A draft and its check, on an engine. Sessions share it."""

    engine: FlowEngine
    draft: FlowDraft
    check: Check
    threshold: float  # for a row's distance
    grippers: Sequence[int]

    def __post_init__(self) -> None:
        engine, device = self.engine, self.engine.device
        self.guess, self.judge = engine.stage(self.draft.forward), engine.stage(self.check.__call__)
        self._with, self._without = torch.ones(1, 1, device=device), torch.zeros(1, 1, device=device)
        self._scale = self.check.scale.cpu()
        engine.rehearse(self._rehearse)

    @property
    def checked_rows(self) -> int:
        """In a pass, over all its levels of noise."""
        return self.check.noise.shape[:2].numel()

    def unchecked(self, request: FlowRequest, state: Tensor) -> Proposal:
        with self.engine.running():
            glimpse = glimpse_of(self.engine, request, state)
            (actions,) = self.guess(glimpse, self.draft.gist.mean[None], self._without).to("cpu", copy=True)
        return Proposal(actions, len(actions), is_checked=False)

    def checked(self, request: FlowRequest, state: Tensor, memory: Memory, tolerance: float) -> Proposal:
        engine = self.engine
        with engine.running():
            (drafted,) = self.guess(glimpse_of(engine, request, state), memory.gist, self._with)
            actions = drafted.to("cpu", copy=True)
            steady = steady_rows(actions, memory.first_action, self._scale, self.grippers)
            if steady < min(LEAST_ROWS, len(actions)):
                return Proposal(actions, 0, is_checked=False)
            moves = self.judge(memory.reading, engine.upload(request.state.float()), drafted)
            accepted = accepted_rows(distances(moves).cpu(), tolerance * self.threshold, steady)
        return Proposal(actions, int(accepted), is_checked=True)

    def _rehearse(self, request: FlowRequest, reading: Reading) -> None:
        if len(request.words) == 1:
            glimpse = glimpse_of(self.engine, request, self.draft.state.mean[None])
            (drafted,) = self.guess(glimpse, self.draft.gist.mean[None], self._with)
            self.judge(reading, self.engine.upload(request.state.float()), drafted)


class Speculator:
    """One episode's. Each request is offered to `propose`, and if no rows come of that, to `exact`."""

    def __init__(self, drafter: Drafter, tolerance: float, refresh: int) -> None:
        self.drafter, self._tolerance, self._refresh = drafter, tolerance, refresh
        self._memory: Memory | None = None
        self._instruction: Hashable = None
        self._drafted = 0  # chunks since the exact one
        self._refusals = self._rest = 0

    @property
    def drafts_next(self) -> bool:
        """Whether the next request will be drafted for, if its instruction is the same."""
        is_fresh = self._memory is not None and self._drafted < self._refresh
        return is_fresh and self._tolerance > 0 and not self._rest

    def propose(self, request: FlowRequest, state: Tensor, instruction: Hashable) -> Proposal | None:
        if instruction != self._instruction:
            self._instruction, self._memory, self._refusals, self._rest = instruction, None, 0, 0
        if not self.drafts_next:
            self._rest = max(0, self._rest - 1)
            return None
        assert self._memory
        proposal = self.drafter.checked(request, state, self._memory, self._tolerance)
        if proposal.accepted:
            self._drafted, self._refusals = self._drafted + 1, 0
        else:
            self._memory, self._refusals = None, self._refusals + 1
            if self._refusals >= _PATIENCE:
                self._rest = min(2 ** (self._refusals - _PATIENCE), _LONGEST_REST)
        return proposal

    def exact(self, request: FlowRequest, state: Tensor, first_rows: int) -> Iterator[Tensor]:
        """As `FlowEngine.sample`, on the host."""
        engine, joints = self.drafter.engine, self.drafter.draft.size.joints
        kept: list[Reading] = []
        for actions in engine.sample(request, first_rows, kept.append):
            with engine.running():
                actions = actions.cpu()
                if kept:
                    gist = gist_of(kept[0], engine.upload(state.float()))
                    self._memory, self._drafted = Memory(kept.pop(), gist, actions[0, 0, :joints].clone()), 0
            yield actions
