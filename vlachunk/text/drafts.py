"""A text model's drafts: copying from the text so far, or a smaller model."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.errors import InputError
from vlachunk.models.devices import free_memory_bytes
from vlachunk.models.pretrained import Decoder
from vlachunk.speculation.acceptance import DYNAMIC, DraftSource, require_depth
from vlachunk.speculation.costs import CostCurve
from vlachunk.speculation.depth import DynamicDepth
from vlachunk.speculation.drafters import DraftToken, StepwiseDrafter
from vlachunk.speculation.loop import Verified, decode, token_scores
from vlachunk.speculation.types import DecodeRequest, SequenceState, Target

# By the length of the match. Each copied token lengthens it.
_PRIORS = {1: 0.25, 2: 0.45, 3: 0.6, 4: 0.7, 6: 0.8, 10: 0.9, 20: 0.96}
_MATCH_SOURCES = {
    length: DraftSource(f"a match of {length} or more", prior) for length, prior in _PRIORS.items()
}
_LONGEST = max(_MATCH_SOURCES)
_SOURCE_OF_LENGTH = {
    length: _MATCH_SOURCES[max(k for k in _MATCH_SOURCES if k <= length)] for length in range(1, _LONGEST + 1)
}
_MAX_PLACES = 64  # compared for each end of the text, so that a long text costs no more a round
_ANY = DraftSource("the draft model's", 0.7)
# By the probability that the draft gives its own guess.
_EDGES = (0.1, 0.3, 0.5, 0.7, 0.9)
_CONFIDENCE_SOURCES = [
    DraftSource(f"a confidence of {edge} or more", prior, part_of=_ANY)
    for edge, prior in zip((0, *_EDGES), (0.2, 0.4, 0.55, 0.7, 0.85, 0.96), strict=True)
]
_MIN_MATCH = 20  # a shorter one guesses worse than the model does
LOOKUP = "lookup"
_MAX_DYNAMIC_DEPTH = 31


class Lookup(StepwiseDrafter):
    """Drafts by copying from the text so far. It ignores matches shorter than `min_match` tokens."""

    def __init__(self, min_match: int = 1) -> None:
        self._min_match = min_match
        self._indexes: dict[int, _Index] = {}

    def free_guesses(
        self, sequence: SequenceState, draft: Sequence[DraftToken], limit: int
    ) -> list[DraftToken]:
        if sequence.row not in self._indexes:
            self._indexes[sequence.row] = _Index(sequence.request.prompt)
        index = self._indexes[sequence.row]
        index.extend(sequence.tokens[len(index.tokens) - len(sequence.request.prompt) :])
        drafted = [guess.token for guess in draft]
        length, start = index.longest_match([*index.tokens[-_LONGEST:], *drafted][-_LONGEST:])
        if length < self._min_match:
            return []
        # A copy that reaches the end of the text runs on into itself, which continues a repeating pattern.
        source = [*index.tokens[start : start + limit], *drafted]
        return [
            DraftToken(source[offset % len(source)], _SOURCE_OF_LENGTH[min(length + offset, _LONGEST)])
            for offset in range(limit)
        ]


class _Index:
    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens: list[int] = []
        self._followers: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self.extend(tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            for suffix in _suffixes(self.tokens):
                self._followers[suffix].append(len(self.tokens))
            self.tokens.append(token)

    def longest_match(self, tail: list[int]) -> tuple[int, int]:
        """Return the length of the longest earlier match of `tail`'s end, and the position after it."""
        for suffix in _suffixes(tail):
            if places := self._followers.get(suffix):
                return max((self._match_length(tail, place), place) for place in places[-_MAX_PLACES:])
        return 0, 0

    def _match_length(self, tail: list[int], place: int) -> int:
        limit = min(len(tail), place)
        return next((n for n in range(limit) if tail[-1 - n] != self.tokens[place - 1 - n]), limit)


def _suffixes(tokens: list[int]) -> list[tuple[int, ...]]:
    return [tuple(tokens[-length:]) for length in (3, 1) if len(tokens) >= length]


class ModelDraft(StepwiseDrafter):
    """Drafts with a smaller model. Where the text repeats itself, it copies instead."""

    step_source = _ANY

    def __init__(
        self, decoder: Decoder, vocabulary: int, rows: int, capacity: int, pass_s: CostCurve | None = None
    ) -> None:
        """Take the size of the target's head as `vocabulary`. Only dynamic depth needs `pass_s`."""
        self._decoder = decoder
        self._vocabulary = vocabulary
        self._pass_s = pass_s
        self._capacity = min(capacity, decoder.context or capacity)
        self._target: Target | None = None
        self._read: list[list[int]] = [[] for _ in range(rows)]  # what each row of the model's cache holds
        self._sure = [0] * rows  # how much of that was verified text when it was read
        self._lookup = Lookup(_MIN_MATCH)

    def free_guesses(
        self, sequence: SequenceState, draft: Sequence[DraftToken], limit: int
    ) -> list[DraftToken]:
        return self._lookup.free_guesses(sequence, draft, limit)

    def can_step(self, sequence: SequenceState, drafted: int) -> bool:
        return sequence.length + drafted <= self._capacity

    def step(
        self, sequences: Sequence[SequenceState], drafts: Sequence[Sequence[DraftToken]]
    ) -> list[DraftToken]:
        self._target = target = self._target or self._decoder.target(len(self._read), self._capacity)
        drafted = [[guess.token for guess in draft] for draft in drafts]
        feeds = [self._unread(target, *pair) for pair in zip(sequences, drafted, strict=True)]
        logits, _ = target.score([sequence.row for sequence in sequences], feeds, [1] * len(feeds))
        return [self._guess(*inputs) for inputs in zip(logits, sequences, drafted, strict=True)]

    def step_s(self, rows: int) -> float:
        return self._pass_s(rows) if self._pass_s else 0.0

    def catch_up_s(self, sequence: SequenceState) -> float:
        behind = max(0, sequence.length - 1 - len(self._read[sequence.row]))
        return behind * self._pass_s.token_s if self._pass_s else 0.0

    def _unread(self, target: Target, sequence: SequenceState, draft: list[int]) -> list[int]:
        """Roll the row back to where it agrees with the text, and return the rest of the text."""
        row = sequence.row
        text = [*sequence.request.prompt, *sequence.tokens, *draft]
        read = self._read[row]
        limit = min(len(read), len(text) - 1)
        kept = next((at for at in range(self._sure[row], limit) if read[at] != text[at]), limit)
        target.rollback(row, kept)
        self._read[row] = text
        self._sure[row] = sequence.length
        # Heads are padded to different sizes, so the target may write an id that the draft lacks.
        return [token if token < self._decoder.vocabulary else 0 for token in text[kept:]]

    def _guess(self, logits: Tensor, sequence: SequenceState, draft: list[int]) -> DraftToken:
        logits = pad(logits, (0, self._vocabulary - logits.shape[1]), value=-torch.inf)  # or cuts
        confidence, token = token_scores(logits, sequence, draft)[0].softmax(-1).max(-1)
        return DraftToken(int(token), _CONFIDENCE_SOURCES[bisect_right(_EDGES, float(confidence))])


def require_speculation(depth: object, max_batch: object) -> None:
    require_depth(depth)
    if max_batch is not None and not (type(max_batch) is int and max_batch >= 0):
        raise InputError(f"max_speculative_batch must be a whole number, 0 or more, not {max_batch!r}.")


class Speculator:
    """Decodes requests with a target and a draft, which is a decoder, `LOOKUP` or None."""

    def __init__(
        self,
        target: Decoder,
        draft: Decoder | str | None = None,
        depth: int | str = DYNAMIC,
        max_batch: int | None = None,
    ) -> None:
        require_speculation(depth, max_batch)
        self.target = target
        self._draft = draft
        self._max_batch = max_batch
        self._model = draft if isinstance(draft, Decoder) else None
        self._depth = depth if isinstance(depth, int) else _MAX_DYNAMIC_DEPTH
        self._dynamic = DynamicDepth(target.pass_s) if draft and depth == DYNAMIC else None
        self._draft_pass_s = self._model.pass_s if self._model and self._dynamic else None

    def decode(self, requests: Sequence[DecodeRequest]) -> Iterator[Verified]:
        if not requests:
            return iter(())
        rows = len(requests)
        capacity = max(len(request.prompt) + request.budget for request in requests)
        self._require_memory(rows, capacity)
        drafter: StepwiseDrafter | None = Lookup() if self._draft else None
        if self._model:
            drafter = ModelDraft(self._model, self.target.vocabulary, rows, capacity, self._draft_pass_s)
        steered = self._dynamic.steering(drafter) if self._dynamic and drafter else drafter
        return decode(self.target.target(rows, capacity), requests, steered, self._depths)

    def _depths(self, sequences: Sequence[SequenceState]) -> list[int]:
        too_many = self._max_batch is not None and len(sequences) > self._max_batch
        return [0 if too_many else self._depth] * len(sequences)

    def _require_memory(self, rows: int, capacity: int) -> None:
        needed = (
            rows * capacity * sum(decoder.cache_bytes for decoder in (self.target, self._model) if decoder)
        )
        free = free_memory_bytes(self.target.device)
        if free is not None and needed > free:
            raise InputError(
                f"The cache for {rows} sequences of up to {capacity} tokens needs {needed / 1e9:.1f} GB, and "
                f"{free / 1e9:.1f} GB is free. Give fewer prompts at once, or fewer new tokens."
            )
