"""A distilled draft for any tokenizer: a small recurrent network on the target's last hidden features."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vlachunk.errors import CheckpointError
from vlachunk.files import is_same_digest
from vlachunk.policies.configs import Width, read_config
from vlachunk.policies.parts import DRAFT_FOLDER, read_weights, target_digest, write_part
from vlachunk.policies.weights import blank, outline, shapes_of
from vlachunk.settings import Count, Settings

HORIZON = 16  # the most tokens that it guesses a round
_KIND = "vlachunk_token_draft"
_LEAST_CHANCE = 0.1  # that every token so far is right; below it, another step is not worth its time


class TokenDraftConfig(Settings):
    hidden_size: Width
    feature_size: Width
    tokens: Count  # the different ones that the target wrote
    positions: Width
    target_digest: str


class TokenDraft(nn.Module):
    """It knows only the tokens that the target has written, a small part of a language model's."""

    vocabulary: Tensor  # rising

    def __init__(self, config: TokenDraftConfig) -> None:
        super().__init__()
        self.config, size = config, config.hidden_size
        self.register_buffer("vocabulary", torch.zeros(config.tokens, dtype=torch.long))
        self.read = nn.Sequential(
            nn.LayerNorm(config.feature_size), nn.Linear(config.feature_size, 2 * size), nn.Tanh()
        )
        self.embed, self.place = nn.Embedding(config.tokens, size), nn.Embedding(config.positions, size)
        self.cell = nn.GRUCell(2 * size, size)
        self.head = nn.Linear(size, config.tokens)

    def index(self, tokens: Tensor) -> Tensor:
        """In `vocabulary`. A token that it lacks counts as the next that it has."""
        return torch.searchsorted(self.vocabulary, tokens.contiguous()).clamp(max=self.config.tokens - 1)

    def forward(self, features: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        """Logits [B, n, tokens] for what follows each of tokens [B, n].

        The target chose the first of them, at `positions` [B], from `features` [B, feature_size].
        """
        (state, context), logits = self.read(features).chunk(2, dim=1), []
        for step, indices in enumerate(self.index(tokens).unbind(1)):
            state = self._step(state, context, indices, positions + step)
            logits.append(self.head(state))
        return torch.stack(logits, dim=1)

    @torch.inference_mode()
    def guess(
        self, features: Tensor, written: Sequence[int], most: int, stops: Collection[int]
    ) -> list[tuple[int, float]]:
        """The next tokens, each with its probability. It runs on the CPU, where a step needs no waiting."""
        state, context = self.read(features.to("cpu", torch.float32)[None]).chunk(2, dim=1)
        index, all_right = self.index(torch.tensor(written[-1:])), 1.0
        guessed: list[tuple[int, float]] = []
        for step in range(min(most, HORIZON)):
            state = self._step(state, context, index, torch.tensor([len(written) - 1 + step]))
            chance, index = self.head(state).softmax(-1).max(-1)
            guessed.append((int(self.vocabulary[index]), float(chance)))
            if (all_right := all_right * float(chance)) < _LEAST_CHANCE or guessed[-1][0] in stops:
                break
        return guessed

    def _step(self, state: Tensor, context: Tensor, indices: Tensor, positions: Tensor) -> Tensor:
        token = self.embed(indices) + self.place(positions.clamp(max=self.config.positions - 1))
        return self.cell(torch.cat([token, context], dim=1), state)


def save_token_draft(draft: TokenDraft, folder: Path, held_out: dict[str, Any]) -> None:
    write_part(folder / DRAFT_FOLDER, _KIND, draft.config, draft.state_dict(), {"held_out": held_out})


def load_token_draft(folder: Path) -> TokenDraft | None:
    """The one in a policy's folder, if there is one."""
    if not (folder / DRAFT_FOLDER).exists():
        return None
    config, sha256 = read_config(folder / DRAFT_FOLDER, _KIND, TokenDraftConfig)
    if not is_same_digest(config.target_digest, target_digest(folder)):
        raise CheckpointError(
            f"The draft in {folder} was made for another target. Run `vlachunk distill` on this policy."
        )
    weights = read_weights(folder / DRAFT_FOLDER, shapes_of(outline(TokenDraft, config)), sha256)
    (draft := blank(TokenDraft, config)).load_state_dict(weights)
    return draft.eval()
