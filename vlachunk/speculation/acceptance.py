"""Running rates at which guesses turn out right, for each kind: over all sequences, and for each one."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlachunk.speculation.drafters import Hint, Kind
from vlachunk.speculation.protocols import SequenceState

_SHARED_MEMORY, _OWN_MEMORY = 0.97, 0.93  # the weight that each round with news leaves to the past


class Prediction(NamedTuple):
    """Guesses from an output position on. The tokens that follow judge them, verified or not."""

    sequence: SequenceState
    position: int
    hints: Sequence[Hint]

    def outcomes(self) -> Iterator[tuple[Kind, bool]]:
        for hint, token in zip(self.hints, self.sequence.tokens[self.position :], strict=False):
            yield hint.kind, hint.token == token
            if hint.token != token:
                break


@dataclass
class _Tally:
    hits: float = 0.0
    trials: float = 0.0

    def add(self, outcomes: Sequence[bool], memory: float) -> None:
        self.hits = memory * self.hits + sum(outcomes)
        self.trials = memory * self.trials + len(outcomes)


class Acceptance:
    def __init__(self) -> None:
        self._shared: dict[Kind, _Tally] = {}
        self._own: dict[int, tuple[SequenceState, defaultdict[Kind, _Tally]]] = {}

    def rate(self, sequence: SequenceState, kind: Kind) -> float:
        """The chance that such a guess is right, if those before it are."""
        shared, own, weight = self._shared_tally(kind), self._own_tallies(sequence)[kind], _weight(kind)
        return (own.hits + weight * shared.hits / shared.trials) / (own.trials + weight)

    def hopeful_rate(self, sequence: SequenceState, kind: Kind) -> float:
        """`rate` plus its standard error, so that a few early misses do not end the trying."""
        rate = self.rate(sequence, kind)
        return min(1.0, rate + math.sqrt(max(0.0, rate * (1 - rate)) / self._shared_tally(kind).trials))

    def record(self, predictions: Iterable[Prediction]) -> None:
        """Add one round's news."""
        shared: defaultdict[Kind, list[bool]] = defaultdict(list)
        for each in predictions:
            own: defaultdict[Kind, list[bool]] = defaultdict(list)
            for kind, hit in each.outcomes():
                own[kind].append(hit)
                if kind.part_of:
                    own[kind.part_of].append(hit)
            for kind, hits in own.items():
                self._own_tallies(each.sequence)[kind].add(hits, _OWN_MEMORY)
                shared[kind] += hits
        for kind, hits in shared.items():
            self._shared_tally(kind).add(hits, _SHARED_MEMORY)

    def _shared_tally(self, kind: Kind) -> _Tally:
        if kind not in self._shared:
            self._shared[kind] = _Tally(kind.prior * _weight(kind), _weight(kind))
        return self._shared[kind]

    def _own_tallies(self, sequence: SequenceState) -> defaultdict[Kind, _Tally]:
        if sequence.row not in self._own or self._own[sequence.row][0] is not sequence:
            self._own[sequence.row] = (sequence, defaultdict(_Tally))
        return self._own[sequence.row][1]


def _weight(kind: Kind) -> float:
    """The trials that a prior counts for: enough to hold one of its rarer outcome."""
    return 1 / min(kind.prior, 1 - kind.prior)
