"""Dynamic depth: each round, the drafts that promise the most tokens a second.

A guess gains a token if it and all those before it are right. So a round ranks its rows' guesses by that
chance, and takes as many from the top as give the best ratio of expected tokens to expected time.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from operator import attrgetter, mul
from typing import NamedTuple

from vlachunk.speculation.acceptance import Acceptance, DraftSource, ProbeBudget, best_depth
from vlachunk.speculation.costs import CostCurve, measure_curve
from vlachunk.speculation.drafters import Drafts, Prediction, StepwiseDrafter
from vlachunk.speculation.types import Drafter, SequenceState, Target

_MIN_MEASURED_TOKENS = 16
_MIN_CHANCE = 0.03
_STEP_HORIZONS = (0, 1, 2, 4, math.inf)
_CATCH_UP_ROUNDS = 24  # at most this many rounds share the cost of catching a draft model up
_FULL_PASS = 8  # times the cost of a pass over one token
_MIN_SHARE = 8
_MIN_GAIN_TO_PROBE = 1.15  # that a perfect draft would make


def time_pass_s(
    target: Target, count: int, cached: int = 0, now_s: Callable[[], float] = time.perf_counter
) -> float:
    """Time a pass over `count` tokens of row 0, from their ids to the chosen tokens on the host."""
    target.rollback(0, cached)
    started_s = now_s()
    if hasattr(target, "judge"):
        target.judge([0] * count, [0] * (count - 1))
    else:
        target.score([0], [[0] * count], [count])[0][0].argmax(-1).tolist()
    return now_s() - started_s


def measure_costs(
    target: Target, max_tokens: int, pads: bool = False, now_s: Callable[[], float] = time.perf_counter
) -> CostCurve:
    """Return the cost curve of a target that writes tokens. It must hold `max_tokens`."""
    time_s = partial(time_pass_s, target, now_s=now_s)
    return replace(measure_curve(time_s, max_tokens, _MIN_MEASURED_TOKENS, now_s), pads=pads)


class _Candidate(NamedTuple):
    chance: float  # that this guess gains a token
    row: int
    depth: int
    step: int  # how many of the drafter's steps away it is; 0 if it is in hand


class _Plan(NamedTuple):
    tokens_per_s: float
    candidates: list[_Candidate]


class DynamicDepth:
    """Holds what it has learnt of one drafter, from one call of `decode` to the next."""

    def __init__(self, pass_s: CostCurve) -> None:
        self._pass_s = cache(pass_s)
        self._pads = pass_s.pads
        self._full_pass_tokens = _FULL_PASS * pass_s(1) / pass_s.token_s if pass_s.token_s > 0 else math.inf
        self._acceptance = Acceptance()
        self._predictions: list[Prediction] = []
        self._probe_budget = ProbeBudget()
        self._probes = 0
        self._probed: Prediction | None = None

    def steering(self, drafter: StepwiseDrafter) -> Drafter:
        """Wrap `drafter` so that its depth is chosen here. The depth given to `decode` is then a limit."""
        return _Steered(self, drafter)

    def share_of_a_pass(self, rows: int) -> float:
        """Return a limit on the depth for rows that share a pass.

        A pass that is already compute-bound gains nothing by growing. It only scores more tokens twice, and
        makes every row's next tokens later.
        """
        return math.inf if rows == 1 else max(_MIN_SHARE, self._full_pass_tokens / rows)

    def draft(self, drafts: Drafts) -> list[Sequence[int]]:
        predictions = self._predictions
        self._predictions = []
        self._acceptance.record(map(Prediction.observed_outcomes, predictions))
        this_round = _Round(drafts, self._pass_s, self._pads, self._acceptance)
        while True:
            plan = this_round.best_plan()
            if not (rows := sorted(candidate.row for candidate in plan.candidates if candidate.step == 1)):
                break
            this_round.step(rows)
        depths = Counter(candidate.row for candidate in plan.candidates)
        self._probe(this_round, depths)
        self._predictions = [
            Prediction(sequence, len(sequence.tokens), guesses)
            for sequence, guesses in zip(drafts.sequences, drafts.guesses, strict=True)
        ]
        offered = enumerate(drafts.guesses)
        return [[guess.token for guess in guesses[: depths[row]]] for row, guesses in offered]

    def _probe(self, this_round: "_Round", depths: Counter[int]) -> None:
        """Spend a small share of the time on rows whose acceptance would otherwise never be measured."""
        drafts = this_round.drafts
        pass_s = self._pass_s
        batch = len(drafts.sequences)
        stepping = drafts.open_rows()
        silent = [
            row
            for row, guesses in enumerate(drafts.guesses)
            if not depths[row] and (guesses[0].source.replaced_by if guesses else row in stepping)
        ]
        last = self._probed
        self._probed = None
        if not silent or not this_round.could_pay():
            return
        self._probe_budget.earn(pass_s(batch))
        # A probe that was right is repeated at once, on credit.
        was_right = last and any(hit for _, hit in last.outcomes())
        again = [row for row in silent if last and was_right and drafts.sequences[row] is last.sequence]
        row = again[0] if again else silent[self._probes % len(silent)]
        sequence = drafts.sequences[row]
        in_hand = bool(drafts.guesses[row])
        if in_hand:
            cost_s = pass_s(batch + 1) - pass_s(batch)
        else:
            cost_s = drafts.drafter.step_s(1) + drafts.drafter.catch_up_s(sequence)
        if self._probe_budget.spend(cost_s, on_credit=bool(again)):
            self._probes += 1
            if in_hand:
                depths[row] = 1  # only a pass can tell what would replace it
            else:
                drafts.step([row])
            self._probed = Prediction(sequence, len(sequence.tokens), drafts.guesses[row])


@dataclass(frozen=True)
class _Steered:
    depth: DynamicDepth
    drafter: StepwiseDrafter

    def propose(self, sequences: Sequence[SequenceState], depths: Sequence[int]) -> list[Sequence[int]]:
        return self.depth.draft(Drafts(self.drafter, sequences, depths))


class _Round:
    """The expected gain and cost of one round's guesses."""

    def __init__(
        self, drafts: Drafts, pass_s: Callable[[int], float], pads: bool, acceptance: Acceptance
    ) -> None:
        self.drafts = drafts
        self._pass_s = pass_s
        self._pads = pads
        self._acceptance = acceptance
        self._batch = len(drafts.sequences)
        self._unread = sum(sequence.length - sequence.cached for sequence in drafts.sequences)
        # A prompt must be read whatever the plan, so it is not held against this round.
        self._fixed_s = pass_s(self._batch) - pass_s(self._unread)
        self._step_s = cache(drafts.drafter.step_s)

    def step(self, rows: list[int]) -> None:
        self._fixed_s += self._step_s(len(rows))
        self.drafts.step(rows)

    def best_plan(self) -> _Plan:
        open_rows = set(self.drafts.open_rows())
        by_row = (self._candidates(row, row in open_rows) for row in range(self._batch))
        candidates = [candidate for of_row in by_row for candidate in of_row]
        candidates.sort(key=attrgetter("chance"), reverse=True)
        catch_up_s = {row: self._catch_up_share_s(row) for row in open_rows}
        # A step costs much the same for one row as for all, so the ranking alone would overrate deep ones.
        horizons = _STEP_HORIZONS[: None if open_rows else 1]
        within = (
            [candidate for candidate in candidates if candidate.step <= horizon] for horizon in horizons
        )
        plans = (self._best_prefix(rates, catch_up_s) for rates in within)
        return max(plans, key=lambda plan: plan.tokens_per_s)

    def could_pay(self) -> bool:
        batch = self._batch
        step_s = self._step_s(self._batch)
        return any(
            (depth + 1) * self._pass_s(batch)
            > _MIN_GAIN_TO_PROBE * (self._pass_s(batch * (depth + 1)) + depth * step_s)
            for depth in (1, 2, 5, 15)
        )

    def _candidates(self, row: int, can_step: bool) -> list[_Candidate]:
        sources = [guess.source for guess in self.drafts.guesses[row]]
        in_hand = len(sources)
        if can_step and (step_source := self.drafts.drafter.step_source):
            sources += [step_source] * self.drafts.room(row)
        rates = {source: self._rate(row, source) for source in set(sources)}
        return [
            _Candidate(chance, row, depth, depth - in_hand if depth > in_hand else 0)
            for depth, chance in enumerate(accumulate(map(rates.__getitem__, sources), mul), 1)
            if chance >= _MIN_CHANCE
        ]

    def _rate(self, row: int, source: DraftSource) -> float:
        is_step = source is self.drafts.drafter.step_source
        rate = self._acceptance.optimistic_rate if is_step else self._acceptance.rate
        sequence = self.drafts.sequences[row]
        known = filter(None, (source, source.replaced_by))
        return max(1 - (1 - rate(sequence, origin)) ** origin.tries for origin in known)

    def _best_prefix(self, candidates: list[_Candidate], catch_up_s: dict[int, float]) -> _Plan:
        tokens = float(self._batch)
        other_s = self._fixed_s
        deepest = 0
        plans = [(tokens, other_s + self._pass_s(self._unread))]
        rows_at_step: Counter[int] = Counter()
        for count, (chance, row, depth, step) in enumerate(candidates, 1):
            tokens += chance
            deepest = depth if depth > deepest else deepest
            if step:
                rows = rows_at_step[step] = rows_at_step[step] + 1
                other_s += self._step_s(rows) - (self._step_s(rows - 1) if rows > 1 else 0)
                other_s += catch_up_s[row] if step == 1 else 0
            drafted = deepest * self._batch if self._pads else count
            plans.append((tokens, other_s + self._pass_s(self._unread + drafted)))
        tokens_per_s, taken = best_depth(plans)
        return _Plan(tokens_per_s, candidates[:taken])

    def _catch_up_share_s(self, row: int) -> float:
        sequence = self.drafts.sequences[row]
        rounds_left = max(1, (sequence.request.budget - len(sequence.tokens)) // 2)
        return self.drafts.drafter.catch_up_s(sequence) / min(rounds_left, _CATCH_UP_ROUNDS)
