"""A smaller language model as the draft."""

from bisect import bisect_right
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.models.pretrained import Decoder
from vlachunk.speculation.acceptance import Kind
from vlachunk.speculation.costs import CostCurve
from vlachunk.speculation.drafters import Hint, StepwiseDrafter
from vlachunk.speculation.protocols import SequenceState, Target
from vlachunk.speculation.sampling import token_scores
from vlachunk.text.lookup import Lookup

_ANY = Kind("the draft model's", 0.7)
# By the probability that the draft gives its own guess.
_EDGES = (0.1, 0.3, 0.5, 0.7, 0.9)
_KINDS = [
    Kind(f"a confidence of {edge} or more", prior, part_of=_ANY)
    for edge, prior in zip((0, *_EDGES), (0.2, 0.4, 0.55, 0.7, 0.85, 0.96), strict=True)
]
_LEAST_MATCH = 20  # a shorter one guesses worse than the model does


class ModelDraft(StepwiseDrafter):
    """For one call of `decode`. Where the text repeats itself, it copies, and spares the model's steps."""

    step_kind = _ANY

    def __init__(
        self, decoder: Decoder, vocabulary: int, rows: int, capacity: int, pass_s: CostCurve | None = None
    ) -> None:
        """`vocabulary` is the rows of the target's head. Only dynamic depth needs `pass_s`."""
        self._decoder, self._vocabulary, self._pass_s = decoder, vocabulary, pass_s
        self._capacity = min(capacity, decoder.context or capacity)
        self._target: Target | None = None
        self._read: list[list[int]] = [[] for _ in range(rows)]  # what each row of the model's cache holds
        self._sure = [0] * rows  # how much of that was verified text when it was read
        self._lookup = Lookup(_LEAST_MATCH)

    def free_hints(self, sequence: SequenceState, draft: Sequence[Hint], most: int) -> list[Hint]:
        return self._lookup.free_hints(sequence, draft, most)

    def can_step(self, sequence: SequenceState, drafted: int) -> bool:
        return sequence.length + drafted <= self._capacity

    def step(self, sequences: Sequence[SequenceState], drafts: Sequence[Sequence[Hint]]) -> list[Hint]:
        self._target = target = self._target or self._decoder.target(len(self._read), self._capacity)
        guesses = [[hint.token for hint in draft] for draft in drafts]
        feeds = [self._unread(target, *each) for each in zip(sequences, guesses, strict=True)]
        logits, _ = target.score([sequence.row for sequence in sequences], feeds, [1] * len(feeds))
        return [self._hint(*each) for each in zip(logits, sequences, guesses, strict=True)]

    def step_s(self, rows: int) -> float:
        return self._pass_s(rows) if self._pass_s else 0.0

    def catch_up_s(self, sequence: SequenceState) -> float:
        behind = max(0, sequence.length - 1 - len(self._read[sequence.row]))
        return behind * self._pass_s.token_s if self._pass_s else 0.0

    def _unread(self, target: Target, sequence: SequenceState, draft: list[int]) -> list[int]:
        """Roll the row back to where it agrees with the text, and return the rest of the text."""
        row, text = sequence.row, [*sequence.request.prompt, *sequence.tokens, *draft]
        read = self._read[row]
        most = min(len(read), len(text) - 1)
        kept = next((at for at in range(self._sure[row], most) if read[at] != text[at]), most)
        target.rollback(row, kept)
        self._read[row], self._sure[row] = text, sequence.length
        # Heads are padded to different sizes, so the target may write an id that the draft lacks.
        return [token if token < self._decoder.vocabulary else 0 for token in text[kept:]]

    def _hint(self, logits: Tensor, sequence: SequenceState, draft: list[int]) -> Hint:
        logits = pad(logits, (0, self._vocabulary - logits.shape[1]), value=-torch.inf)  # or cuts
        confidence, token = token_scores(logits, sequence, draft)[0].softmax(-1).max(-1)
        return Hint(int(token), _KINDS[bisect_right(_EDGES, float(confidence))])
