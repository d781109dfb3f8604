"""Which requests get a drafted chunk, and which an exact one."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vlachunk.policies.flow.check import (
    LEAST_ROWS,
    Anchor,
    Check,
    Memory,
    accepted_rows,
    anchored_moves,
    distances,
    steady_rows,
)
from vlachunk.policies.flow.draft import FlowDraft, Glimpse, gist_of, mean_words, views_of
from vlachunk.policies.flow.engine import FlowEngine, FlowRequest, Reading

DEFAULT_TOLERANCE, DEFAULT_REFRESH = 1.0, 8
_PATIENCE, _LONGEST_REST = 3, 16  # refusals in a row, and then requests without a draft


class Proposal(NamedTuple):
    actions: Tensor  # [rows, joints] in the policy's own units, on the host
    accepted: int  # the leading rows to deliver; 0 calls for an exact chunk
    is_checked: bool
    start: int = 0  # the row of the last exact chunk at which it begins, with the anchor "plan"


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
    anchor: Anchor
    threshold: float  # for a row's distance
    grippers: Sequence[int]
    speeds: Sequence[int] = ()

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
            steady = steady_rows(actions, memory.chunk[0], self._scale, self.grippers)
            if steady < min(LEAST_ROWS, len(actions)):
                return Proposal(actions, 0, is_checked=False)
            moves, start = anchored_moves(
                self.judge, self.anchor, memory, request.state, actions, self._scale
            )
            accepted = accepted_rows(
                distances(moves, actions / self._scale, self.speeds), tolerance * self.threshold, steady
            )
        return Proposal(actions, int(accepted), True, start)

    def _rehearse(self, request: FlowRequest, reading: Reading) -> None:
        if len(request.words) == 1:
            glimpse = glimpse_of(self.engine, request, self.draft.state.mean[None])
            (drafted,) = self.guess(glimpse, self.draft.gist.mean[None], self._with)
            state = self.engine.upload(request.state.float()) if self.anchor == "state" else None
            self.judge(reading, state, drafted)


class Speculator:
    """One episode's. Each request is offered to `propose`, and if no rows come of that, to `exact`."""

    def __init__(self, drafter: Drafter, tolerance: float, refresh: int) -> None:
        self.drafter, self._tolerance, self._refresh = drafter, tolerance, refresh
        self._memory: Memory | None = None
        self._instruction: Hashable = None
        self._drafted = 0  # chunks since the exact one
        self._refusals = self._rest = 0
        # In rows: how far the robot is into the last exact chunk, how far it gets between two requests, and
        # how far while an exact chunk is computed.
        self._row, self._gap, self._wait = 0, LEAST_ROWS, 0

    @property
    def drafts_next(self) -> bool:
        """Whether the next request will be drafted for, if its instruction is the same."""
        is_fresh = self._memory is not None and self._drafted < self._refresh
        # The plan must last for one more draft, and then for as long as the next exact chunk takes.
        left = self.drafter.draft.size.rows - self._row
        has_room = self.drafter.anchor == "state" or left >= self._wait + 2 * LEAST_ROWS
        return is_fresh and has_room and self._tolerance > 0 and not self._rest

    def propose(
        self, request: FlowRequest, state: Tensor, instruction: Hashable, wait: int = 0
    ) -> Proposal | None:
        """`wait` is how many rows the robot would execute while an exact chunk is computed."""
        if instruction != self._instruction:
            self._instruction, self._memory, self._refusals, self._rest = instruction, None, 0, 0
        is_drafted, self._wait = self.drafts_next, wait
        if not is_drafted:
            self._rest = max(0, self._rest - 1)
            return None
        assert self._memory
        is_lost = self._refusals >= 2  # perhaps because requests come at another rate
        memory = self._memory._replace(expected_row=None if is_lost else self._row + self._gap)
        proposal = self.drafter.checked(request, state, memory, self._tolerance)
        if proposal.accepted:
            self._gap = max(1, proposal.start - self._row) if is_lost else self._gap
            self._drafted, self._refusals, self._row = self._drafted + 1, 0, proposal.start
        else:
            self._memory, self._refusals = None, self._refusals + 1
            if self._refusals >= _PATIENCE:
                self._rest = min(2 ** (self._refusals - _PATIENCE), _LONGEST_REST)
        return proposal

    def exact(self, request: FlowRequest, state: Tensor, first_rows: int) -> Iterator[Tensor]:
        """As `FlowEngine.sample`, on the host."""
        engine, joints = self.drafter.engine, self.drafter.draft.size.joints
        kept: list[Reading] = []
        self._memory = None
        for actions in engine.sample(request, first_rows, kept.append):
            with engine.running():
                actions, gist = actions.cpu(), gist_of(kept[0], engine.upload(state.float()))
                # Rows that a newer request cut short stay as the last that was finished.
                missing = request.rows.noise.shape[1] - actions.shape[1]
                chunk = torch.cat([actions[0], actions[0, -1:].expand(missing, -1)])[:, :joints]
            self._memory, self._drafted = Memory(kept[0], gist, chunk), 0
            self._row = max(0, self._wait - self._gap)
            yield actions
