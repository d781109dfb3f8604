"""Acceptance of drafts, for tokens and actions alike: how much is kept, how often, and whether it pays.

For continuous actions, those decide who drives: the draft while its audits pass, and otherwise the policy.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple, Protocol

from vlachunk.errors import InputError

DYNAMIC = "dynamic"
MAX_FIXED_DEPTH = 1024
_SHARED_DECAY, _SEQUENCE_DECAY = 0.97, 0.93  # the weight that each round leaves to the past
_MIN_GAIN = 1.03  # for the overheads that an estimate of cost leaves out
_PROBE_SHARE = 0.03  # of plain decoding's cost
_UNREACHABLE_ROWS = 2**31 - 1  # rows


def require_depth(depth: object) -> None:
    if depth != DYNAMIC and not (type(depth) is int and 0 <= depth <= MAX_FIXED_DEPTH):
        raise InputError(
            f"The depth must be {DYNAMIC!r} or a whole number from 0 to {MAX_FIXED_DEPTH}, not {depth!r}."
        )


def accepted_prefix(distances: Iterable[float], tolerances: Iterable[float]) -> int:
    """Count the first tokens or rows of a draft that are within tolerance. A NaN distance is not."""
    pairs = zip(distances, tolerances, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] <= pair[1], pairs))


@dataclass(frozen=True, eq=False)
class DraftSource:
    """Guesses that are about equally likely to be right. There is a rate for each source."""

    name: str
    prior: float  # the chance that one is right if those before it are, until some have been seen
    part_of: "DraftSource | None" = None  # a wider source, whose rate these count towards as well
    # What a pass leaves in place of these. Where that is likelier, even wrong ones are worth a pass.
    replaced_by: "DraftSource | None" = None
    tries: int = 1  # the chances that a pass buys such a guess: its own, and those of what it leaves behind


class Drafted(Protocol):
    """A sequence or an episode that is drafted for. A newer one takes over its row."""

    @property
    def row(self) -> int: ...


type Outcomes = tuple[Drafted, Iterable[tuple[DraftSource, bool]]]
"""Some guesses, and whether each was right."""


@dataclass
class _Tally:
    hits: float = 0.0
    trials: float = 0.0

    def add(self, outcomes: Sequence[bool], decay: float) -> None:
        self.hits = decay * self.hits + sum(outcomes)
        self.trials = decay * self.trials + len(outcomes)


class Acceptance:
    """Tracks the acceptance rate of each source of guesses, over all sequences and for each one."""

    def __init__(self) -> None:
        self._shared: dict[DraftSource, _Tally] = {}
        self._per_sequence: dict[int, tuple[Drafted, defaultdict[DraftSource, _Tally]]] = {}

    def rate(self, sequence: Drafted, source: DraftSource) -> float:
        """Return the chance that such a guess is right, if those before it are."""
        shared = self._shared_tally(source)
        per_sequence = self._sequence_tallies(sequence)[source]
        weight = _weight(source)
        return (per_sequence.hits + weight * shared.hits / shared.trials) / (per_sequence.trials + weight)

    def optimistic_rate(self, sequence: Drafted, source: DraftSource) -> float:
        """Return `rate` plus its standard error, so that a few early misses do not end the trying."""
        rate = self.rate(sequence, source)
        return min(1.0, rate + math.sqrt(max(0.0, rate * (1 - rate)) / self._shared_tally(source).trials))

    def record(self, observed: Iterable[Outcomes]) -> None:
        """Add the outcomes of one round."""
        shared: defaultdict[DraftSource, list[bool]] = defaultdict(list)
        for sequence, outcomes in observed:
            per_sequence: defaultdict[DraftSource, list[bool]] = defaultdict(list)
            for source, hit in outcomes:
                per_sequence[source].append(hit)
                if source.part_of:
                    per_sequence[source.part_of].append(hit)
            for source, hits in per_sequence.items():
                self._sequence_tallies(sequence)[source].add(hits, _SEQUENCE_DECAY)
                shared[source] += hits
        for source, hits in shared.items():
            self._shared_tally(source).add(hits, _SHARED_DECAY)

    def _shared_tally(self, source: DraftSource) -> _Tally:
        if source not in self._shared:
            self._shared[source] = _Tally(source.prior * _weight(source), _weight(source))
        return self._shared[source]

    def _sequence_tallies(self, sequence: Drafted) -> defaultdict[DraftSource, _Tally]:
        if sequence.row not in self._per_sequence or self._per_sequence[sequence.row][0] is not sequence:
            self._per_sequence[sequence.row] = (sequence, defaultdict(_Tally))
        return self._per_sequence[sequence.row][1]


def _weight(source: DraftSource) -> float:
    """Return the trials that a prior counts for: enough to hold one of its rarer outcome."""
    return 1 / min(source.prior, 1 - source.prior)


def rate_to_beat(plain_yield: float, plain_cost: float) -> float:
    """Return the tokens or chunks for each unit of cost above which drafting pays."""
    return _MIN_GAIN * plain_yield / plain_cost


def best_depth(plans: Iterable[tuple[float, float]]) -> tuple[float, int]:
    """Choose how many guesses to verify. Return the best ratio of yield to cost, and that number.

    `plans` are the expected tokens or steps of a pass and its cost, with 0, 1, 2 and more guesses.
    """
    plain, *drafting = plans
    best_rate = rate_to_beat(*plain)
    best = 0
    for depth, (expected, cost) in enumerate(drafting, 1):
        if expected / cost > best_rate:
            best_rate = expected / cost
            best = depth
    return best_rate, best


class ProbeBudget:
    """Sets aside a small share of the time for checking a draft that would otherwise never be checked."""

    def __init__(self) -> None:
        self._credit = 0.0

    def earn(self, plain_cost: float) -> None:
        self._credit += _PROBE_SHARE * plain_cost

    def spend(self, cost: float, on_credit: bool = False) -> bool:
        """Pay for a probe if there is enough credit, and return whether it may run."""
        if may_run := on_credit or cost <= self._credit:
            self._credit -= cost
        return may_run


DEFAULT_REFRESH = 4
_MAX_AUDIT_GAP_S = 1.0  # unless the user asks for more than the default refresh
_PASSES_TO_WIN_BACK = 2  # in a row, so that the draft and the policy do not flutter
_AUDITED_CHUNK = DraftSource("audited chunk", 0.5)


class Turn(NamedTuple):
    """What to do with one observation."""

    draft_drives: bool  # without waiting for a verdict
    is_audited: bool
    needs_exact: bool  # whatever the verdict


class Licence:
    """A draft's permission to drive, for one episode and instruction. It follows the audits' verdicts."""

    row = 0  # in its record of acceptance

    def __init__(self, refresh: int, audit_cost: float, chunk_s: float = 0.0) -> None:
        """Allow at most `refresh` drafted chunks, each played for `chunk_s`, between two audits.

        `audit_cost` is a share of an exact chunk's.
        """
        self.is_valid = False
        self.max_gap_s = (
            _MAX_AUDIT_GAP_S if refresh <= DEFAULT_REFRESH else math.inf
        )  # between audits' starts
        self._chunk_s = chunk_s
        self._refresh = refresh
        self._audit_cost = audit_cost
        self._acceptance = Acceptance()
        self._probes = ProbeBudget()
        self._is_first = True
        self._unaudited = 0  # chunks since the last audit
        self._passes = 0  # in a row
        self._passes_needed = 1
        self._was_refused = False  # at the last audit

    def next_turn(self, policy_is_free: bool = True) -> Turn:
        if self.is_valid:
            would_be_late = (self._unaudited + 2) * self._chunk_s > self.max_gap_s  # at the next chunk
            is_audited = policy_is_free and (self._unaudited >= self._refresh or would_be_late)
            self._unaudited = 0 if is_audited else self._unaudited + 1
            return Turn(draft_drives=True, is_audited=is_audited, needs_exact=False)
        needs_exact = self._is_first or self._passes + 1 < self._passes_needed
        self._is_first = False
        self._unaudited = 0
        return Turn(draft_drives=False, is_audited=self._is_worth_an_audit(), needs_exact=needs_exact)

    def least_rows(self, turn: Turn, enough: int) -> int:
        """Return the rows that an audit must accept to replace an exact chunk; `enough` if `refresh` is 0."""
        if turn.needs_exact:
            return _UNREACHABLE_ROWS
        return 1 if self._refresh else enough

    def record_verdict(self, has_passed: bool) -> None:
        self._acceptance.record([(self, [(_AUDITED_CHUNK, has_passed)])])
        self._was_refused = not has_passed
        if has_passed:
            self._passes += 1
            self.is_valid = self._refresh > 0 and self._passes >= self._passes_needed
            return
        if self.is_valid:
            self._passes_needed = _PASSES_TO_WIN_BACK
        self.expire()

    def expire(self) -> None:
        self.is_valid = False
        self._passes = 0

    def _is_worth_an_audit(self) -> bool:
        """Return whether to audit. A pass saves this chunk's steps, and wins `refresh` more chunks."""
        chance = self._acceptance.rate(self, _AUDITED_CHUNK)
        chunks = 1 + chance * self._refresh
        cost = 1 - chance + self._audit_cost
        if not self._was_refused or chunks / cost > rate_to_beat(1, 1):
            return True
        self._probes.earn(1)
        return self._probes.spend(self._audit_cost)
