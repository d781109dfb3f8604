"""Any writer of action tokens as a Policy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from vlachunk.errors import require_choice
from vlachunk.policies.tokens.checks import measure_pass_s, require_exact, require_same_start
from vlachunk.policies.tokens.draft import TokenDraft
from vlachunk.policies.tokens.guesses import Guesses
from vlachunk.policies.tokens.session import GrowingChunk, TokenSession
from vlachunk.policies.tokens.writers import MAX_BUDGET, Start, WriterTarget
from vlachunk.speculation.costs import CostCurve
from vlachunk.speculation.depth import DYNAMIC
from vlachunk.speculation.loop import decode
from vlachunk.types import Chunk, Observation, require_instruction


@dataclass
class Findings:
    """What a first request finds out about a model. Its other sessions need not ask again."""

    is_exact: bool = False
    pass_s: CostCurve | None = None


class TokenPolicy(TokenSession):
    def __init__(self, start: Start, decoding: str = "exact", *, depth: int | str = DYNAMIC) -> None:
        """`start(observation, task, committed)` returns a writer for that request: see docs/your-model.md.

        `decoding` is "exact" or "plain". `depth` is the tokens to draft a round: a number, or "dynamic".
        """
        require_choice("decoding for a token policy", decoding, ("exact", "plain"))
        super().__init__(decoding, depth, (*range(1, 257), MAX_BUDGET))
        self._start = start
        self._trained: TokenDraft | None = getattr(start, "draft", None)
        self._guesses, self.findings = Guesses(self._trained), Findings()

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        """Yield the chunk each time that the writer can give more of its steps."""
        require_instruction(task)

        def fresh() -> WriterTarget:
            return WriterTarget(self._start(observation, task, None))

        if not self.findings.is_exact:
            require_exact(fresh, drafts=self.decoding == "exact")
            self.findings.is_exact = True
        guesses, given = self._guesses, None
        drafter = self.steered(guesses, partial(self._pass_s, fresh))
        target = WriterTarget(self._start(observation, task, committed))
        guesses.earlier, guesses.trained_calls = guesses.earlier or getattr(target.writer, "guess", ()), 0

        def to_actions(tokens: list[int], done: bool) -> np.ndarray | None:
            if done:
                guesses.earlier = tokens
            return target.actions(tokens, done)

        growing = GrowingChunk(to_actions, lambda: guesses.trained_calls, lossy=False)
        rounds = decode(target, [target.request()], drafter, self.depth_limits)
        for chunk in filter(None, map(growing.add, rounds)):
            require_same_start(given, chunk.actions)
            given = chunk.actions.copy()
            yield replace(chunk, id=getattr(target.writer, "chunk_id", None))

    def reset(self) -> None:
        """Forget the last chunk, which is only ever a draft."""
        self._guesses = Guesses(self._trained)
        if reset := getattr(self._start, "reset", None):
            reset()

    def _pass_s(self, fresh: Callable[[], WriterTarget]) -> CostCurve:
        self.findings.pass_s = self.findings.pass_s or measure_pass_s(fresh())
        return self.findings.pass_s
