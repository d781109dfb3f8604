"""Batched decoding of requests into growing chunks, which every token policy uses."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from vlachunk.control.messages import RelativeCost, Request, Session
from vlachunk.errors import ChunkError
from vlachunk.policies.engine import Job, Outcome
from vlachunk.speculation.acceptance import DYNAMIC, require_depth
from vlachunk.speculation.costs import CostCurve
from vlachunk.speculation.depth import DynamicDepth
from vlachunk.speculation.drafters import StepwiseDrafter
from vlachunk.speculation.loop import Verified, begin, run_round
from vlachunk.speculation.types import Drafter, SequenceState, Target
from vlachunk.types import Chunk, Round

_NOTHING = np.empty((0, 0), np.float32)

type ToActions = Callable[[list[int], bool], np.ndarray | None]
"""From a request's tokens so far and whether they are all, to the steps that are final."""


class GrowingChunk:
    def __init__(self, to_actions: ToActions, drafts: Callable[[], int], lossy: bool) -> None:
        """Start an empty chunk. `drafts` returns the number of the draft's passes so far."""
        self._to_actions = to_actions
        self._drafts = drafts
        self._chunk = Chunk(_NOTHING, 0, lossy=lossy)

    def add(self, verified: Verified) -> Chunk | None:
        """Add verified tokens, and return the chunk if they finish it or add a step."""
        before = self._chunk
        tokens = (*before.tokens, *verified.tokens)
        rounds = before.rounds
        if verified.scored:
            rounds += (Round(verified.scored, verified.drafted, verified.accepted),)
        try:
            actions = self._to_actions(list(tokens), verified.done)
        except ChunkError as error:
            error.spent = Chunk(_NOTHING, len(rounds), tokens, rounds, self._drafts())
            raise
        so_far = before.actions if actions is None else actions
        self._chunk = Chunk(so_far, len(rounds), tokens, rounds, self._drafts(), before.lossy, verified.done)
        return self._chunk if verified.done or len(so_far) > len(before.actions) else None


class TokenSession(Session):
    def __init__(self, decoding: str, depth: int | str, pass_sizes: Sequence[int]) -> None:
        """Take the `pass_sizes`, in tokens, at which an assumed cost is read, up to the longest pass."""
        require_depth(depth)
        self.decoding = decoding
        self._pass_sizes = tuple(pass_sizes)
        self._depth = depth if isinstance(depth, int) else self._pass_sizes[-1]
        # Relaxed tokens depend on the depth, and must not depend on the machine's speed or on past chunks.
        self._adapts = depth == DYNAMIC and decoding == "exact"
        self._dynamic: DynamicDepth | None = None

    def batcher(self, limit: int) -> "TokenBatcher":
        raise NotImplementedError

    def answer(self, request: Request) -> Iterator[Chunk]:
        return (chunk for _, chunk in self._chunks([request]))

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        sizes = self._pass_sizes
        self._dynamic = DynamicDepth(CostCurve(sizes, tuple(map(pass_cost, sizes)))) if pass_cost else None

    def depth_limits(self, sequences: Sequence[SequenceState]) -> list[int]:
        """Return the most tokens to draft for each sequence of a pass. Call `steered` first."""
        share = self._dynamic.share_of_a_pass(len(sequences)) if self._adapts and self._dynamic else math.inf
        return [int(min(self._depth, share))] * len(sequences)

    def steered(self, drafter: StepwiseDrafter, measured: Callable[[], CostCurve]) -> Drafter | None:
        """Return the drafter with its depth control. `measured` gives the cost of a pass, if needed."""
        if not self._adapts:
            return None if self.decoding == "plain" else drafter
        self._dynamic = self._dynamic or DynamicDepth(measured())
        return self._dynamic.steering(drafter)

    def _chunks(self, requests: list[Request]) -> Iterator[tuple[int, Chunk]]:
        joining = [Job(self, request) for request in requests]
        with closing(self.batcher(len(requests))) as batcher:
            while joining or batcher.running:
                for job, outcome in batcher.advance(joining):
                    if isinstance(outcome, BaseException):
                        raise outcome
                    yield job.request.id, outcome
                joining = []


class _Row(NamedTuple):
    job: Job
    sequence: SequenceState
    chunk: GrowingChunk


class TokenBatcher:
    """Lets requests share a target's passes, and join or leave between them. A subclass admits them."""

    def __init__(self, session: TokenSession, limit: int) -> None:
        self.running: dict[Job, int] = {}  # its row
        self._session = session
        self._most = limit
        self._rows: dict[int, _Row] = {}
        self._drafter: Drafter | None = None
        self._target: Target | None = None

    @property
    def room(self) -> int:
        return self._most - len(self._rows)

    def advance(self, joining: Sequence[Job]) -> Iterator[Outcome]:
        yield from self._admit(joining)
        if self._target:
            active = sorted((row.sequence for row in self._rows.values()), key=attrgetter("row"))
            for verified in run_round(self._target, active, self._drafter, self._session.depth_limits):
                yield from self._deliver(verified)

    def drop(self, job: Job) -> None:
        if job in self.running:
            del self._rows[self.running.pop(job)]
        if not self._rows:
            self.close()

    def close(self) -> None:
        self._target = None

    def _admit(self, joining: Sequence[Job]) -> Iterator[Outcome]:
        """Make sure that there is a target and a drafter, and `_begin` each job on a free row."""
        raise NotImplementedError

    def _begin(self, job: Job, sequence: SequenceState, chunk: GrowingChunk) -> Iterator[Outcome]:
        assert self._target
        self._rows[sequence.row] = _Row(job, sequence, chunk)
        self.running[job] = sequence.row
        for verified in begin(self._target, sequence):
            yield from self._deliver(verified)

    def _deliver(self, verified: Verified) -> Iterator[Outcome]:
        job, _, growing = self._rows[verified.row]
        if verified.done:
            self.drop(job)
        if chunk := growing.add(verified):
            yield job, chunk
