"""Drafts for any tokenizer. Several sources guess, and the one that has lately done best is used.

One of them may be distilled: a small recurrent network on the target's last hidden features.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate
from operator import mul
from pathlib import Path

import torch
from torch import Tensor, nn

from vlachunk.errors import CheckpointError
from vlachunk.files import Fields, is_same_digest
from vlachunk.policies.folders import DRAFT_FOLDER, read_config
from vlachunk.policies.weights import (
    blank,
    build_unfilled,
    read_weights,
    shapes_of,
    target_digest,
    write_part,
)
from vlachunk.settings import Count, Settings, Width
from vlachunk.speculation.acceptance import Acceptance, DraftSource
from vlachunk.speculation.drafters import DraftToken, Prediction, StepwiseDrafter, recycled_guesses
from vlachunk.speculation.types import SequenceState

HORIZON = 16  # the most tokens that it guesses a round
_KIND = "vlachunk_token_draft"
_MIN_CHANCE = 0.1  # that every token so far is right; below it, another step is not worth its time
_RECYCLED = DraftSource("recycled", 0.8)
_IN_PLACE = DraftSource("the last chunk's, in place", 0.7, replaced_by=_RECYCLED)
_SHIFTED = DraftSource("the last chunk's, shifted", 0.6, replaced_by=_RECYCLED)
_FILLER = DraftSource("filler", 0.3, replaced_by=_RECYCLED)
# By the least probability that the trained draft gives its own token.
_PRIORS = ((0.9, 0.95), (0.5, 0.7), (0, 0.3))
_TRAINED = {floor: DraftSource(f"trained, {floor}", prior) for floor, prior in _PRIORS}
_LONGEST_MATCH = 4


class TokenDraftConfig(Settings):
    hidden_size: Width
    feature_size: Width
    tokens: Count  # the different ones that the target wrote
    positions: Width
    target_digest: str


class TokenDraft(nn.Module):
    """A recurrent draft. It knows only the tokens that the target has written, not the whole vocabulary."""

    vocabulary: Tensor  # rising

    def __init__(self, config: TokenDraftConfig) -> None:
        super().__init__()
        self.config = config
        size = config.hidden_size
        self.register_buffer("vocabulary", torch.zeros(config.tokens, dtype=torch.long))
        width = config.feature_size
        self.read = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * size), nn.Tanh())
        self.embed = nn.Embedding(config.tokens, size)
        self.place = nn.Embedding(config.positions, size)
        self.cell = nn.GRUCell(2 * size, size)
        self.head = nn.Linear(size, config.tokens)

    def index(self, tokens: Tensor) -> Tensor:
        """Return each token's index in `vocabulary`. An unknown token counts as the next known one."""
        return torch.searchsorted(self.vocabulary, tokens.contiguous()).clamp(max=self.config.tokens - 1)

    def forward(self, features: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the logits [B, n, tokens] for what follows each of `tokens` [B, n].

        The target chose the first of them, at `positions` [B], from `features` [B, feature_size].
        """
        (state, context), logits = self.read(features).chunk(2, dim=1), []
        for step, indices in enumerate(self.index(tokens).unbind(1)):
            state = self._step(state, context, indices, positions + step)
            logits.append(self.head(state))
        return torch.stack(logits, dim=1)

    @torch.inference_mode()
    def guess(
        self, features: Tensor, written: Sequence[int], limit: int, stops: Collection[int]
    ) -> list[tuple[int, float]]:
        """Return the next tokens, each with its probability. It runs on the CPU, so it waits for no GPU."""
        state, context = self.read(features.to("cpu", torch.float32)[None]).chunk(2, dim=1)
        index = self.index(torch.tensor(written[-1:]))
        all_right = 1.0
        guessed: list[tuple[int, float]] = []
        for step in range(min(limit, HORIZON)):
            state = self._step(state, context, index, torch.tensor([len(written) - 1 + step]))
            chance, index = self.head(state).softmax(-1).max(-1)
            guessed.append((int(self.vocabulary[index]), float(chance)))
            if (all_right := all_right * float(chance)) < _MIN_CHANCE or guessed[-1][0] in stops:
                break
        return guessed

    def _step(self, state: Tensor, context: Tensor, indices: Tensor, positions: Tensor) -> Tensor:
        token = self.embed(indices) + self.place(positions.clamp(max=self.config.positions - 1))
        return self.cell(torch.cat([token, context], dim=1), state)


def save_token_draft(draft: TokenDraft, folder: Path, held_out: Fields) -> None:
    write_part(folder / DRAFT_FOLDER, _KIND, draft.config, draft.state_dict(), {"held_out": held_out})


def load_token_draft(folder: Path) -> TokenDraft | None:
    """Load the draft in a policy's folder, or return None if there is none."""
    if not (folder / DRAFT_FOLDER).exists():
        return None
    config, sha256 = read_config(folder / DRAFT_FOLDER, _KIND, TokenDraftConfig)
    if not is_same_digest(config.target_digest, target_digest(folder)):
        raise CheckpointError(
            f"The draft in {folder} was made for another target. Run `vlachunk distill` on this policy."
        )
    weights = read_weights(folder / DRAFT_FOLDER, shapes_of(build_unfilled(TokenDraft, config)), sha256)
    (draft := blank(TokenDraft, config)).load_state_dict(weights)
    return draft.eval()


class ChunkDrafter(StepwiseDrafter):
    """Drafts for one sequence at a time, and remembers the last chunk."""

    def __init__(self, trained: TokenDraft | None) -> None:
        self.earlier: Sequence[int] = ()  # the last chunk's tokens, or a guess at the first's
        self.trained_calls = 0
        self.trained = trained
        self._acceptance = Acceptance()
        self._predictions: list[Prediction] = []

    def free_guesses(
        self, sequence: SequenceState, draft: Sequence[DraftToken], limit: int
    ) -> list[DraftToken]:
        # Every source is judged, used or not, so that the best can change.
        self._acceptance.record(map(Prediction.observed_outcomes, self._predictions))
        written = sequence.tokens
        offers = [
            recycled_guesses(sequence, limit, _RECYCLED),
            [DraftToken(token, _IN_PLACE) for token in self.earlier[len(written) :][:limit]],
            [DraftToken(token, _SHIFTED) for token in _after_match(self.earlier, written)[:limit]],
            self._trained_guesses(sequence, limit),
        ]
        self._predictions = [Prediction(sequence, len(written), guesses) for guesses in offers if guesses]
        guesses: list[DraftToken] = []
        for best in sorted(offers, key=lambda guess: self._expected_tokens(sequence, guess), reverse=True):
            guesses += best[len(guesses) :]
        # Even a wrong token leaves a prediction to recycle.
        if not guesses or guesses[-1].token not in sequence.request.stop_tokens:
            last = [guess.token for guess in guesses[-1:]] or written[-1:]
            guesses += [DraftToken(token, _FILLER) for token in last] * (limit - len(guesses))
        return guesses

    def _trained_guesses(self, sequence: SequenceState, limit: int) -> list[DraftToken]:
        if self.trained is None or sequence.hidden is None:
            return []
        self.trained_calls += 1
        guessed = self.trained.guess(
            sequence.hidden[-1], sequence.tokens, limit, sequence.request.stop_tokens
        )
        return [
            DraftToken(token, next(source for floor, source in _TRAINED.items() if not chance < floor))
            for token, chance in guessed
        ]

    def _expected_tokens(self, sequence: SequenceState, guesses: list[DraftToken]) -> float:
        sources = {guess.source for guess in guesses}
        rates = {source: self._acceptance.rate(sequence, source) for source in sources}
        return sum(accumulate((rates[guess.source] for guess in guesses), mul))


def _after_match(earlier: Sequence[int], written: list[int]) -> Sequence[int]:
    """Return what followed the longest, nearest match of `written`'s end, since compression shifts tokens."""

    def match(end: int) -> int:
        limit = min(_LONGEST_MATCH, end, len(written))
        return next((n for n in range(limit) if earlier[end - 1 - n] != written[-1 - n]), limit)

    ends = [end for end in range(1, len(earlier)) if written and earlier[end - 1] == written[-1]]
    return earlier[max(ends, key=lambda end: (match(end), -abs(end - len(written)))) :] if ends else ()
