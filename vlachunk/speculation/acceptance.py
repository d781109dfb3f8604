"""How much of a draft stands, and the running rates at which guesses do, for text, tokens and flow alike."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol

_SHARED_MEMORY, _OWN_MEMORY = 0.97, 0.93  # the weight that each round with news leaves to the past


def accepted_prefix(distances: Iterable[float], tolerances: Iterable[float]) -> int:
    """How many of a draft's first tokens or rows lie within their tolerance of the target's. NaN does not."""
    pairs = zip(distances, tolerances, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] <= pair[1], pairs))


@dataclass(frozen=True, eq=False)
class Kind:
    """Guesses that are about equally likely to be right. There is a rate for each kind."""

    name: str
    prior: float  # the chance that one is right if those before it are, until some have been seen
    part_of: "Kind | None" = None  # a wider kind, whose rate these count towards as well
    # The kind that a pass leaves in place of these. Where that is likelier, even wrong ones are worth a pass.
    replaced_by: "Kind | None" = None
    tries: int = 1  # the chances that a pass buys such a guess: its own, and those of what it leaves behind


class Drafted(Protocol):
    """What is drafted for: a sequence or an episode. A newer one takes over its row."""

    @property
    def row(self) -> int: ...


type News = tuple[Drafted, Iterable[tuple[Kind, bool]]]
"""Some guesses, and whether each was right."""


@dataclass
class _Tally:
    hits: float = 0.0
    trials: float = 0.0

    def add(self, outcomes: Sequence[bool], memory: float) -> None:
        self.hits = memory * self.hits + sum(outcomes)
        self.trials = memory * self.trials + len(outcomes)


class Acceptance:
    """It keeps a rate over all sequences, and one for each."""

    def __init__(self) -> None:
        self._shared: dict[Kind, _Tally] = {}
        self._own: dict[int, tuple[Drafted, defaultdict[Kind, _Tally]]] = {}

    def rate(self, sequence: Drafted, kind: Kind) -> float:
        """The chance that such a guess is right, if those before it are."""
        shared, own, weight = self._shared_tally(kind), self._own_tallies(sequence)[kind], _weight(kind)
        return (own.hits + weight * shared.hits / shared.trials) / (own.trials + weight)

    def hopeful_rate(self, sequence: Drafted, kind: Kind) -> float:
        """`rate` plus its standard error, so that a few early misses do not end the trying."""
        rate = self.rate(sequence, kind)
        return min(1.0, rate + math.sqrt(max(0.0, rate * (1 - rate)) / self._shared_tally(kind).trials))

    def record(self, news: Iterable[News]) -> None:
        """Add one round's."""
        shared: defaultdict[Kind, list[bool]] = defaultdict(list)
        for sequence, outcomes in news:
            own: defaultdict[Kind, list[bool]] = defaultdict(list)
            for kind, hit in outcomes:
                own[kind].append(hit)
                if kind.part_of:
                    own[kind.part_of].append(hit)
            for kind, hits in own.items():
                self._own_tallies(sequence)[kind].add(hits, _OWN_MEMORY)
                shared[kind] += hits
        for kind, hits in shared.items():
            self._shared_tally(kind).add(hits, _SHARED_MEMORY)

    def _shared_tally(self, kind: Kind) -> _Tally:
        if kind not in self._shared:
            self._shared[kind] = _Tally(kind.prior * _weight(kind), _weight(kind))
        return self._shared[kind]

    def _own_tallies(self, sequence: Drafted) -> defaultdict[Kind, _Tally]:
        if sequence.row not in self._own or self._own[sequence.row][0] is not sequence:
            self._own[sequence.row] = (sequence, defaultdict(_Tally))
        return self._own[sequence.row][1]


def _weight(kind: Kind) -> float:
    """The trials that a prior counts for: enough to hold one of its rarer outcome."""
    return 1 / min(kind.prior, 1 - kind.prior)
