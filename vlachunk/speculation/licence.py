"""Who drives, for continuous actions: the draft while its audits pass, and otherwise the policy."""

from typing import NamedTuple

from vlachunk.speculation.acceptance import Acceptance, Kind
from vlachunk.speculation.payoff import ProbeBudget, rate_to_beat

DEFAULT_REFRESH = 4
_PASSES_TO_WIN_BACK = 2  # in a row, so that the draft and the policy do not flutter
_AUDITED_CHUNK = Kind("audited chunk", 0.5)


class Turn(NamedTuple):
    """What to do with one observation."""

    draft_drives: bool  # without waiting for a verdict
    is_audited: bool
    needs_exact: bool  # whatever the verdict


class Licence:
    """For one episode and instruction. Ask `next_turn` for each observation, and tell it each verdict."""

    row = 0  # in its record of acceptance

    def __init__(self, refresh: int, audit_cost: float) -> None:
        """`refresh` drafted chunks lie between two audits. `audit_cost` is a share of an exact chunk's."""
        self.is_valid = False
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
            is_audited = policy_is_free and self._unaudited >= self._refresh
            self._unaudited = 0 if is_audited else self._unaudited + 1
            return Turn(draft_drives=True, is_audited=is_audited, needs_exact=False)
        needs_exact = self._is_first or self._passes + 1 < self._passes_needed
        self._is_first = False
        self._unaudited = 0
        return Turn(draft_drives=False, is_audited=self._is_worth_an_audit(), needs_exact=needs_exact)

    def hear(self, has_passed: bool) -> None:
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
        """A pass saves this chunk's steps, and wins `refresh` more chunks."""
        chance = self._acceptance.rate(self, _AUDITED_CHUNK)
        chunks = 1 + chance * self._refresh
        cost = 1 - chance + self._audit_cost
        if not self._was_refused or chunks / cost > rate_to_beat(1, 1):
            return True
        self._probes.earn(1)
        return self._probes.spend(self._audit_cost)
