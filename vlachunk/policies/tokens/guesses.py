"""Drafts for any tokenizer. Several sources guess, and the one that has lately done best is used."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from vlachunk.policies.tokens.draft import TokenDraft
from vlachunk.speculation.acceptance import Acceptance, Kind
from vlachunk.speculation.drafters import Hint, Prediction, StepwiseDrafter, recycled_hints
from vlachunk.speculation.protocols import SequenceState

_RECYCLED = Kind("recycled", 0.8)
_IN_PLACE = Kind("the last chunk's, in place", 0.7, replaced_by=_RECYCLED)
_SHIFTED = Kind("the last chunk's, shifted", 0.6, replaced_by=_RECYCLED)
_FILLER = Kind("filler", 0.3, replaced_by=_RECYCLED)
# By the least probability that the trained draft gives its own token.
_TRAINED = {least: Kind(f"trained, {least}", prior) for least, prior in ((0.9, 0.95), (0.5, 0.7), (0, 0.3))}
_LONGEST_MATCH = 4


class Guesses(StepwiseDrafter):
    """For one sequence at a time, from chunk to chunk."""

    def __init__(self, trained: TokenDraft | None) -> None:
        self.earlier: Sequence[int] = ()  # the last chunk's tokens, or a guess at the first's
        self.trained_calls = 0
        self._trained, self._acceptance = trained, Acceptance()
        self._predictions: list[Prediction] = []

    def free_hints(self, sequence: SequenceState, draft: Sequence[Hint], most: int) -> list[Hint]:
        # Every source is judged, used or not, so that the best can change.
        self._acceptance.record(map(Prediction.news, self._predictions))
        written = sequence.tokens
        sources = [
            recycled_hints(sequence, most, _RECYCLED),
            [Hint(token, _IN_PLACE) for token in self.earlier[len(written) :][:most]],
            [Hint(token, _SHIFTED) for token in _after_match(self.earlier, written)[:most]],
            self._trained_hints(sequence, most),
        ]
        self._predictions = [Prediction(sequence, len(written), hints) for hints in sources if hints]
        hints: list[Hint] = []
        for source in sorted(sources, key=lambda each: self._expected_tokens(sequence, each), reverse=True):
            hints += source[len(hints) :]
        # Even a wrong token leaves a prediction to recycle.
        if not hints or hints[-1].token not in sequence.request.stop_tokens:
            last = [hint.token for hint in hints[-1:]] or written[-1:]
            hints += [Hint(token, _FILLER) for token in last] * (most - len(hints))
        return hints

    def _trained_hints(self, sequence: SequenceState, most: int) -> list[Hint]:
        if self._trained is None or sequence.hidden is None:
            return []
        self.trained_calls += 1
        guessed = self._trained.guess(
            sequence.hidden[-1], sequence.tokens, most, sequence.request.stop_tokens
        )
        return [
            Hint(token, next(kind for least, kind in _TRAINED.items() if not chance < least))
            for token, chance in guessed
        ]

    def _expected_tokens(self, sequence: SequenceState, hints: list[Hint]) -> float:
        rates = {kind: self._acceptance.rate(sequence, kind) for kind in {hint.kind for hint in hints}}
        return sum(accumulate((rates[hint.kind] for hint in hints), mul))


def _after_match(earlier: Sequence[int], written: list[int]) -> Sequence[int]:
    """What followed the longest, then nearest, match of `written`'s end. Compression shifts tokens."""

    def match(end: int) -> int:
        most = min(_LONGEST_MATCH, end, len(written))
        return next((n for n in range(most) if earlier[end - 1 - n] != written[-1 - n]), most)

    ends = [end for end in range(1, len(earlier)) if written and earlier[end - 1] == written[-1]]
    return earlier[max(ends, key=lambda end: (match(end), -abs(end - len(written)))) :] if ends else ()
