"""Drafters that work for any kind of token."""

from collections.abc import Sequence
from dataclasses import dataclass

from vlachunk.speculation.protocols import Drafter, SequenceState


@dataclass(frozen=True)
class Guess:
    """Proposes from one guess at each row's whole output, made beforehand."""

    outputs: Sequence[Sequence[int]]

    def propose(self, sequences: Sequence[SequenceState], depths: Sequence[int]) -> list[Sequence[int]]:
        return [
            self.outputs[sequence.row][len(sequence.tokens) :][:depth]
            for sequence, depth in zip(sequences, depths, strict=True)
        ]


@dataclass(frozen=True)
class Recycling:
    """Proposes what the target predicted after its last mismatch, and asks `fallback` when there is none."""

    fallback: Drafter

    def propose(self, sequences: Sequence[SequenceState], depths: Sequence[int]) -> list[Sequence[int]]:
        drafts: list[Sequence[int]] = [
            sequence.recycled[:depth] for sequence, depth in zip(sequences, depths, strict=True)
        ]
        if lacking := [index for index, draft in enumerate(drafts) if not draft]:
            fresh = self.fallback.propose([sequences[i] for i in lacking], [depths[i] for i in lacking])
            for index, draft in zip(lacking, fresh, strict=True):
                drafts[index] = draft
        return drafts
