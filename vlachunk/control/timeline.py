"""Verified actions, laid out by the count of actions executed."""

from typing import NamedTuple

import numpy as np


class Anchor(NamedTuple):
    """The moment at which a request's observation was taken."""

    request_id: int
    tick: int
    time_s: float
    executed: int  # actions executed by then: the place of its chunk's row 0


class Step(NamedTuple):
    action: np.ndarray
    anchor: Anchor
    row: int


class Timeline:
    """At each place the newest chunk that reaches it wins; older ones cover what it has yet to verify."""

    def __init__(self) -> None:
        self.executed = 0
        self._chunks: dict[Anchor, np.ndarray] = {}  # oldest first

    def splice(self, anchor: Anchor, actions: np.ndarray) -> None:
        """Set a request's rows so far, [steps, joints]. Those whose place has passed are never used."""
        self._chunks[anchor] = actions

    def cancel(self, anchor: Anchor) -> None:
        self._chunks.pop(anchor, None)

    def clear(self) -> None:
        self._chunks = {}

    def expire(self, oldest_s: float) -> None:
        """Drop the chunks whose observations were taken before this time."""
        self._chunks = {anchor: rows for anchor, rows in self._chunks.items() if anchor.time_s >= oldest_s}

    def lead_of(self, anchor: Anchor) -> int:
        return max(0, anchor.executed + len(self._chunks.get(anchor, ())) - self.executed)

    @property
    def lead(self) -> int:
        """Ticks for which there is a verified action."""
        return max(map(self.lead_of, self._chunks), default=0)

    def peek(self, ahead: int = 0) -> Step | None:
        for anchor, actions in reversed(self._chunks.items()):
            row = self.executed + ahead - anchor.executed
            if row < len(actions):
                return Step(actions[row], anchor, row)
        return None

    def advance(self) -> None:
        self.executed += 1
        self._chunks = {anchor: actions for anchor, actions in self._chunks.items() if self.lead_of(anchor)}
