"""Drafters that work for any kind of token."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlachunk.speculation.acceptance import Kind, News
from vlachunk.speculation.protocols import Drafter, SequenceState


class Hint(NamedTuple):
    token: int
    kind: Kind


class Prediction(NamedTuple):
    """Guesses from an output position on. The tokens that follow judge them, verified or not."""

    sequence: SequenceState
    position: int
    hints: Sequence[Hint]

    def news(self) -> News:
        return self.sequence, self.outcomes()

    def outcomes(self) -> Iterator[tuple[Kind, bool]]:
        for hint, token in zip(self.hints, self.sequence.tokens[self.position :], strict=False):
            yield hint.kind, hint.token == token
            if hint.token != token:
                break


class StepwiseDrafter:
    """Drafts a little at a time, so that dynamic depth can stop it. Each method extends a draft so far."""

    step_kind: Kind | None = None  # what to expect of a step before it is taken; None if there are no steps

    def free_hints(self, sequence: SequenceState, draft: Sequence[Hint], most: int) -> list[Hint]:
        """Up to `most` guesses that take next to no time."""
        return []

    def step(self, sequences: Sequence[SequenceState], drafts: Sequence[Sequence[Hint]]) -> list[Hint]:
        """One guess for each sequence, for `step_s` and their `catch_up_s`."""
        raise NotImplementedError

    def can_step(self, sequence: SequenceState, drafted: int) -> bool:
        return self.step_kind is not None

    def step_s(self, rows: int) -> float:
        return 0.0

    def catch_up_s(self, sequence: SequenceState) -> float:
        """The further cost of the sequence's next step, for the rounds that it has sat out."""
        return 0.0

    def propose(self, sequences: Sequence[SequenceState], depths: Sequence[int]) -> list[Sequence[int]]:
        drafts = Drafts(self, sequences, depths)
        while rows := drafts.open_rows():
            drafts.step(rows)
        return [[hint.token for hint in hints] for hints in drafts.hints]


class Drafts:
    """One round's drafts as they grow. Whatever is free is taken at once."""

    def __init__(
        self, drafter: StepwiseDrafter, sequences: Sequence[SequenceState], limits: Sequence[int]
    ) -> None:
        self.drafter, self.sequences, self.limits = drafter, sequences, limits
        self.hints: list[list[Hint]] = [[] for _ in sequences]
        for row in range(len(sequences)):
            self._take_free(row)

    def room(self, row: int) -> int:
        hints = self.hints[row]
        stopped = hints and hints[-1].token in self.sequences[row].request.stop_tokens
        return 0 if stopped else self.limits[row] - len(hints)

    def open_rows(self) -> list[int]:
        return [
            row
            for row, sequence in enumerate(self.sequences)
            if self.room(row) > 0 and self.drafter.can_step(sequence, len(self.hints[row]))
        ]

    def step(self, rows: Sequence[int]) -> None:
        hints = self.drafter.step([self.sequences[row] for row in rows], [self.hints[row] for row in rows])
        for row, hint in zip(rows, hints, strict=True):
            self.hints[row].append(hint)
            self._take_free(row)

    def _take_free(self, row: int) -> None:
        if (room := self.room(row)) > 0:
            self.hints[row] += self.drafter.free_hints(self.sequences[row], self.hints[row], room)


@dataclass(frozen=True)
class Guess:
    """Proposes from one guess at each row's whole output, made beforehand."""

    outputs: Sequence[Sequence[int]] | Mapping[int, Sequence[int]]

    def propose(self, sequences: Sequence[SequenceState], depths: Sequence[int]) -> list[Sequence[int]]:
        return [
            self.outputs[sequence.row][len(sequence.tokens) :][:depth]
            for sequence, depth in zip(sequences, depths, strict=True)
        ]


_RECYCLED = Kind("recycled", 0.995, tries=2)
_FRESH = Kind("fresh", 0.8, replaced_by=_RECYCLED)


def recycled_hints(sequence: SequenceState, most: int, kind: Kind = _RECYCLED) -> list[Hint]:
    """What the target predicted after its last mismatch."""
    return [Hint(token, kind) for token in sequence.recycled[:most]]


@dataclass(frozen=True)
class Recycling(StepwiseDrafter):
    """Proposes what the target predicted after its last mismatch, and then what `fallback` does."""

    fallback: Drafter

    def free_hints(self, sequence: SequenceState, draft: Sequence[Hint], most: int) -> list[Hint]:
        hints = recycled_hints(sequence, most)
        if len(hints) < most:
            fresh = self.fallback.propose([sequence], [most])[0]
            hints += [Hint(token, _FRESH) for token in fresh[len(hints) :]]
        return hints
