"""Drafters that work for any kind of token."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlachunk.speculation.acceptance import DraftSource, Outcomes
from vlachunk.speculation.types import Drafter, SequenceState


class DraftToken(NamedTuple):
    token: int
    source: DraftSource


class Prediction(NamedTuple):
    """Guesses from an output position on. The tokens that follow judge them, verified or not."""

    sequence: SequenceState
    position: int
    guesses: Sequence[DraftToken]

    def observed_outcomes(self) -> Outcomes:
        return self.sequence, self.outcomes()

    def outcomes(self) -> Iterator[tuple[DraftSource, bool]]:
        for guess, token in zip(self.guesses, self.sequence.tokens[self.position :], strict=False):
            yield guess.source, guess.token == token
            if guess.token != token:
                break


class StepwiseDrafter:
    """Drafts a little at a time, so that dynamic depth can stop it. Each method extends a draft so far."""

    step_source: DraftSource | None = None  # what to expect of a step before it is taken, if it has steps

    def free_guesses(
        self, sequence: SequenceState, draft: Sequence[DraftToken], limit: int
    ) -> list[DraftToken]:
        """Return up to `limit` guesses that take next to no time."""
        return []

    def step(
        self, sequences: Sequence[SequenceState], drafts: Sequence[Sequence[DraftToken]]
    ) -> list[DraftToken]:
        """Return one guess for each sequence. That costs `step_s`, plus each sequence's `catch_up_s`."""
        raise NotImplementedError

    def can_step(self, sequence: SequenceState, drafted: int) -> bool:
        return self.step_source is not None

    def step_s(self, rows: int) -> float:
        return 0.0

    def catch_up_s(self, sequence: SequenceState) -> float:
        """Return the extra cost of a sequence's next step, for the rounds in which it was not drafted."""
        return 0.0

    def propose(self, sequences: Sequence[SequenceState], depths: Sequence[int]) -> list[Sequence[int]]:
        drafts = Drafts(self, sequences, depths)
        while rows := drafts.open_rows():
            drafts.step(rows)
        return [[guess.token for guess in guesses] for guesses in drafts.guesses]


class Drafts:
    """One round's drafts as they grow. Whatever is free is taken at once."""

    def __init__(
        self, drafter: StepwiseDrafter, sequences: Sequence[SequenceState], limits: Sequence[int]
    ) -> None:
        self.drafter = drafter
        self.sequences = sequences
        self.limits = limits
        self.guesses: list[list[DraftToken]] = [[] for _ in sequences]
        for row in range(len(sequences)):
            self._take_free(row)

    def room(self, row: int) -> int:
        guesses = self.guesses[row]
        stopped = guesses and guesses[-1].token in self.sequences[row].request.stop_tokens
        return 0 if stopped else self.limits[row] - len(guesses)

    def open_rows(self) -> list[int]:
        open_rows = [row for row in range(len(self.sequences)) if self.room(row) > 0]
        return [
            row for row in open_rows if self.drafter.can_step(self.sequences[row], len(self.guesses[row]))
        ]

    def step(self, rows: Sequence[int]) -> None:
        sequences = [self.sequences[row] for row in rows]
        guesses = self.drafter.step(sequences, [self.guesses[row] for row in rows])
        for row, guess in zip(rows, guesses, strict=True):
            self.guesses[row].append(guess)
            self._take_free(row)

    def _take_free(self, row: int) -> None:
        if (room := self.room(row)) > 0:
            self.guesses[row] += self.drafter.free_guesses(self.sequences[row], self.guesses[row], room)


@dataclass(frozen=True)
class Guess:
    """Proposes from one guess at each row's whole output, made beforehand."""

    outputs: Sequence[Sequence[int]] | Mapping[int, Sequence[int]]

    def propose(self, sequences: Sequence[SequenceState], depths: Sequence[int]) -> list[Sequence[int]]:
        return [
            self.outputs[sequence.row][len(sequence.tokens) :][:depth]
            for sequence, depth in zip(sequences, depths, strict=True)
        ]


_RECYCLED = DraftSource("recycled", 0.995, tries=2)
_FRESH = DraftSource("fresh", 0.8, replaced_by=_RECYCLED)


def recycled_guesses(
    sequence: SequenceState, limit: int, source: DraftSource = _RECYCLED
) -> list[DraftToken]:
    """Return what the target predicted after its last mismatch."""
    return [DraftToken(token, source) for token in sequence.recycled[:limit]]


@dataclass(frozen=True)
class Recycling(StepwiseDrafter):
    """Proposes what the target predicted after its last mismatch, and then what `fallback` does."""

    fallback: Drafter

    def free_guesses(
        self, sequence: SequenceState, draft: Sequence[DraftToken], limit: int
    ) -> list[DraftToken]:
        guesses = recycled_guesses(sequence, limit)
        if len(guesses) < limit:
            fresh = self.fallback.propose([sequence], [limit])[0]
            guesses += [DraftToken(token, _FRESH) for token in fresh[len(guesses) :]]
        return guesses
