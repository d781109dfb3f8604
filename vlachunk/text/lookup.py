"""A draft that costs nothing: what followed the last time that the text ended as it does now."""

from collections import defaultdict
from collections.abc import Sequence

from vlachunk.speculation.acceptance import Kind
from vlachunk.speculation.drafters import Hint, StepwiseDrafter
from vlachunk.speculation.protocols import SequenceState

# By the length of the match. Each copied token lengthens it.
_PRIORS = {1: 0.25, 2: 0.45, 3: 0.6, 4: 0.7, 6: 0.8, 10: 0.9, 20: 0.96}
_KINDS = {length: Kind(f"a match of {length} or more", prior) for length, prior in _PRIORS.items()}
_LONGEST = max(_KINDS)
_KIND_OF_LENGTH = {length: _KINDS[max(k for k in _KINDS if k <= length)] for length in range(1, _LONGEST + 1)}
_MOST_PLACES = 64  # compared for each end of the text, so that a long text costs no more a round


class Lookup(StepwiseDrafter):
    """For one call of `decode`. It ignores matches shorter than `least_match` tokens."""

    def __init__(self, least_match: int = 1) -> None:
        self._least_match = least_match
        self._indexes: dict[int, _Index] = {}

    def free_hints(self, sequence: SequenceState, draft: Sequence[Hint], most: int) -> list[Hint]:
        if sequence.row not in self._indexes:
            self._indexes[sequence.row] = _Index(sequence.request.prompt)
        index = self._indexes[sequence.row]
        index.extend(sequence.tokens[len(index.tokens) - len(sequence.request.prompt) :])
        drafted = [hint.token for hint in draft]
        length, start = index.longest_match([*index.tokens[-_LONGEST:], *drafted][-_LONGEST:])
        if length < self._least_match:
            return []
        # A copy that reaches the end of the text runs on into itself, which continues a repeating pattern.
        source = [*index.tokens[start : start + most], *drafted]
        return [
            Hint(source[offset % len(source)], _KIND_OF_LENGTH[min(length + offset, _LONGEST)])
            for offset in range(most)
        ]


class _Index:
    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens: list[int] = []
        self._followers: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self.extend(tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            for ending in _endings(self.tokens):
                self._followers[ending].append(len(self.tokens))
            self.tokens.append(token)

    def longest_match(self, tail: list[int]) -> tuple[int, int]:
        """How much of the end of `tail` the text has held before, and the latest position after it."""
        for ending in _endings(tail):
            if places := self._followers.get(ending):
                return max((self._match_length(tail, place), place) for place in places[-_MOST_PLACES:])
        return 0, 0

    def _match_length(self, tail: list[int], place: int) -> int:
        most = min(len(tail), place)
        return next((n for n in range(most) if tail[-1 - n] != self.tokens[place - 1 - n]), most)


def _endings(tokens: list[int]) -> list[tuple[int, ...]]:
    return [tuple(tokens[-length:]) for length in (3, 1) if len(tokens) >= length]
