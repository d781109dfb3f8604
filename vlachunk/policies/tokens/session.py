"""From verified tokens to growing chunks, at a depth that pays. Every token policy decodes here."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from vlachunk.errors import ChunkError
from vlachunk.policies.session import RelativeCost, Session
from vlachunk.speculation.costs import CostCurve
from vlachunk.speculation.depth import DYNAMIC, DynamicDepth, require_depth
from vlachunk.speculation.drafters import StepwiseDrafter
from vlachunk.speculation.loop import decode
from vlachunk.speculation.protocols import Drafter, Request, Target
from vlachunk.types import LOSSY_DECODINGS, Chunk, Round

type ToActions = Callable[[int, list[int], bool], np.ndarray | None]
"""From a request's row, its tokens so far and whether they are all, to the steps that are final."""


class TokenSession(Session):
    def __init__(self, decoding: str, depth: int | str, pass_sizes: Sequence[int]) -> None:
        """`pass_sizes` are the counts of tokens at which an assumed cost is read, up to the longest pass."""
        require_depth(depth)
        self.decoding, self._pass_sizes = decoding, tuple(pass_sizes)
        self._depth = depth if isinstance(depth, int) else self._pass_sizes[-1]
        # Relaxed tokens depend on the depth, and must not depend on the machine's speed or on past chunks.
        self._adapts = depth == DYNAMIC and decoding == "exact"
        self._dynamic: DynamicDepth | None = None

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        sizes = self._pass_sizes
        self._dynamic = DynamicDepth(CostCurve(sizes, tuple(map(pass_cost, sizes)))) if pass_cost else None

    def _steered(self, drafter: StepwiseDrafter, measured: Callable[[], CostCurve]) -> Drafter | None:
        """`measured` gives this machine's cost of a pass, and is called only if that is needed."""
        if not self._adapts:
            return None if self.decoding == "plain" else drafter
        self._dynamic = self._dynamic or DynamicDepth(measured())
        return self._dynamic.steering(drafter)

    def _chunks(
        self,
        target: Target,
        requests: Sequence[Request],
        drafter: Drafter | None,
        to_actions: ToActions,
        drafts: Callable[[], int],
    ) -> Iterator[tuple[int, Chunk]]:
        """A request's row and its chunk, each time that grows. `drafts` counts the draft's passes so far."""
        lossy, nothing = self.decoding in LOSSY_DECODINGS, np.empty((0, 0), np.float32)
        chunks = [Chunk(nothing, 0, lossy=lossy) for _ in requests]
        for verified in decode(target, requests, drafter, self._depth):
            row, before = verified.row, chunks[verified.row]
            tokens, rounds = (*before.tokens, *verified.tokens), before.rounds
            if verified.scored:
                rounds += (Round(verified.scored, verified.drafted, verified.accepted),)
            try:
                actions = to_actions(row, list(tokens), verified.done)
            except ChunkError as error:
                error.spent = Chunk(nothing, len(rounds), tokens, rounds, drafts())
                raise
            so_far = before.actions if actions is None else actions
            chunks[row] = Chunk(so_far, len(rounds), tokens, rounds, drafts(), lossy, verified.done)
            if verified.done or len(so_far) > len(before.actions):
                yield row, chunks[row]
