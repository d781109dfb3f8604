"""The interfaces of the draft-verify loop: a request, a target, a drafter and a choice of depth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor


@dataclass(frozen=True)
class DecodeRequest:
    """One sequence to decode. The output starts with `forced`, which counts towards `budget`."""

    prompt: Sequence[int]
    budget: int
    forced: Sequence[int] = ()
    stop_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    seed: int = 0
    # Lossy: for each output position, how many ids a draft token may lie from the target's and be kept.
    tolerance: Sequence[int] | None = None
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0


@dataclass
class SequenceState:
    """A sequence in progress, as drafters and depth choices see it. Only the loop changes it."""

    row: int
    request: DecodeRequest
    tokens: list[int] = field(default_factory=list)  # the output so far
    cached: int = 0  # tokens of prompt and output that the target's cache holds
    passes: int = 0
    drafted: int = 0
    accepted: int = 0
    recycled: list[int] = field(default_factory=list)  # the target's guesses for the positions after `tokens`
    hidden: Tensor | None = None  # [n, width]: the target's features behind the last round's n new tokens
    done: bool = False

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the output together."""
        return len(self.request.prompt) + len(self.tokens)


class Target(Protocol):
    def score(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Append each row's tokens to its cache, in one pass.

        Returns each row's logits [last, vocabulary] and features [last, width] at its `last` final tokens.
        """
        ...

    def rollback(self, row: int, length: int) -> None: ...


class Verdict(NamedTuple):
    """The result of one pass over a draft of n tokens."""

    choices: list[int]  # [n + 1]: the target's own token for each place of the draft, and for the one after
    matched: int  # the draft's first tokens that stand
    hidden: Tensor  # [n + 1, width]: the features behind the choices


class Judge(Target, Protocol):
    """A target of one row that can choose greedily and accept on its own device."""

    def judge(self, tokens: Sequence[int], tolerances: Sequence[int]) -> Verdict:
        """Append tokens that end with a draft. Each tolerance is how many ids a draft token may be off."""
        ...


class Drafter(Protocol):
    def propose(self, sequences: Sequence[SequenceState], depths: Sequence[int]) -> Sequence[Sequence[int]]:
        """Return up to `depth` next tokens for each sequence. Use `choose_tokens` to pick from logits."""
        ...


type Depth = int | Callable[[Sequence[SequenceState]], Sequence[int]]
"""The most tokens to draft: fixed, or chosen each round for each unfinished sequence."""
