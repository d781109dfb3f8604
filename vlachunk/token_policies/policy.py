"""Any writer of action tokens as a Policy."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from vlachunk.errors import ChunkError, require_choice
from vlachunk.speculation.costs import CostCurve
from vlachunk.speculation.depth import DYNAMIC, DynamicDepth, require_depth
from vlachunk.speculation.loop import decode
from vlachunk.speculation.protocols import Drafter
from vlachunk.token_policies.checks import measure_pass_s, require_exact, require_same_start
from vlachunk.token_policies.draft import TokenDraft
from vlachunk.token_policies.guesses import Guesses
from vlachunk.token_policies.writers import MAX_BUDGET, Start, WriterTarget
from vlachunk.types import Chunk, Observation, Round, require_instruction

_ASSUMED_COUNTS = (*range(1, 257), MAX_BUDGET)


class TokenPolicy:
    def __init__(self, start: Start, decoding: str = "exact", *, depth: int | str = DYNAMIC) -> None:
        """`start(observation, task, committed)` returns a writer for that request: see docs/your-model.md.

        `decoding` is "exact" or "plain". `depth` is the tokens to draft a round: a number, or "dynamic".
        """
        require_choice("decoding for a token policy", decoding, ("exact", "plain"))
        require_depth(depth)
        self.decoding, self._start, self._depth = decoding, start, depth
        self._trained: TokenDraft | None = getattr(start, "draft", None)
        self._guesses, self._is_checked = Guesses(self._trained), False
        self._measured: CostCurve | None = None
        self._dynamic: DynamicDepth | None = None

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        return deque(self.stream(observation, task, committed), maxlen=1)[0]

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        """Yield the chunk each time that the writer can give more of its steps."""
        require_instruction(task)
        self._prepare(lambda: WriterTarget(self._start(observation, task, None)))
        target, guesses = WriterTarget(self._start(observation, task, committed)), self._guesses
        guesses.earlier, guesses.trained_calls = guesses.earlier or getattr(target.writer, "guess", ()), 0
        depth = self._depth if isinstance(self._depth, int) else MAX_BUDGET
        tokens: list[int] = []
        rounds: list[Round] = []
        given: np.ndarray | None = None

        def chunk(actions: np.ndarray, done: bool) -> Chunk:
            return Chunk(
                actions, len(rounds), tuple(tokens), tuple(rounds), guesses.trained_calls, False, done
            )

        for verified in decode(target, [target.request()], self._drafter(), depth):
            tokens += verified.tokens
            if verified.scored:
                rounds.append(Round(verified.scored, verified.drafted, verified.accepted))
            if verified.done:
                guesses.earlier = tokens
            try:
                actions = target.actions(tokens, verified.done)
            except ChunkError as error:
                error.spent = chunk(np.empty((0, 0), np.float32), True)
                raise
            if actions is not None and (verified.done or len(actions) > (0 if given is None else len(given))):
                require_same_start(given, actions)
                given = actions.copy()
                yield chunk(actions, verified.done)

    def reset(self) -> None:
        """Forget the last chunk, which is only ever a draft."""
        self._guesses = Guesses(self._trained)
        if reset := getattr(self._start, "reset", None):
            reset()

    def assume_cost(self, pass_cost: Callable[[int], float] | None) -> None:
        """Choose depth afresh, from this cost of a pass over n tokens, or for None from the measured one."""
        curve = pass_cost and CostCurve(_ASSUMED_COUNTS, tuple(map(pass_cost, _ASSUMED_COUNTS)))
        self._dynamic = DynamicDepth(curve) if curve else None

    def _prepare(self, fresh: Callable[[], WriterTarget]) -> None:
        drafts = self.decoding == "exact"
        if not self._is_checked:
            require_exact(fresh, drafts)
            self._is_checked = True
        if drafts and self._depth == DYNAMIC and self._dynamic is None:
            self._measured = self._measured or measure_pass_s(fresh())
            self._dynamic = DynamicDepth(self._measured)

    def _drafter(self) -> Drafter | None:
        if self.decoding == "plain":
            return None
        adapts = self._depth == DYNAMIC and self._dynamic
        return adapts.steering(self._guesses) if adapts else self._guesses
