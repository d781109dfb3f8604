"""The language model, which reads the images and the instruction once for a chunk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vlachunk.models.linear import Linear
from vlachunk.policies.flow.layers import Block, Heads, Norm, Rotation

HIDDEN = -1  # the position of a token that nothing may attend to


class Prompt(NamedTuple):
    """Its tokens go in this order: images, words, and the state where the backbone reads it."""

    words: Tensor  # int64 [batch, words]
    word_scales: Tensor  # [words], for their embeddings
    positions: Tensor  # int64 [batch, tokens]
    state: Tensor  # [batch, state size]


@dataclass(frozen=True)
class Backbone:
    embeddings: Tensor  # [vocabulary, width]
    state_in: Linear | None  # SmolVLA's state is a last token, which no other attends to
    blocks: Sequence[Block]
    last: Linear  # to the last layer's keys and values, as nothing reads its output
    norms: Sequence[Norm]  # two for each block, and one for `last`
    heads: Heads
    frequencies: Tensor
    dtype: torch.dtype

    def __call__(self, image_tokens: Tensor, prompt: Prompt) -> list[Tensor]:
        """Each layer's keys and values, [2, batch, heads, tokens, head size]."""
        words = torch.embedding(self.embeddings, prompt.words) * prompt.word_scales[:, None]
        state = [self.state_in(prompt.state)[:, None]] if self.state_in else []
        x, visible = (
            torch.cat([image_tokens, words, *state], 1).flatten(0, 1),
            prompt.positions[:, None] != HIDDEN,
        )
        if state:
            is_state = torch.arange(visible.shape[-1], device=x.device) == visible.shape[-1] - 1
            visible = visible & (is_state[:, None] | ~is_state)
        bias, rotation = self.heads.bias(visible, self.dtype), Rotation.at(prompt.positions, self.frequencies)
        return self._read(x, rotation, bias, [])

    def read_state(self, state: Tensor, positions: Tensor, memories: list[Tensor]) -> list[Tensor]:
        """The keys and values of another state in the place of a prompt's own. None if it is no token."""
        if not self.state_in:
            return []
        bias = self.heads.bias(positions[:, None] != HIDDEN, self.dtype)
        earlier = [each[:, :, :, :-1] for each in memories]
        return self._read(
            self.state_in(state), Rotation.at(positions[:, -1:], self.frequencies), bias, earlier
        )

    def _read(self, x: Tensor, rotation: Rotation, bias: Tensor, earlier: list[Tensor]) -> list[Tensor]:
        memories: list[Tensor] = []
        for block, first, second in zip(self.blocks, self.norms[::2], self.norms[1::2], strict=False):
            queries, memory = self.heads.split(block.project(first(x, self.dtype)), rotation)
            seen = torch.cat([earlier[len(memories)], memory], dim=3) if earlier else memory
            memories.append(memory)
            x = block.finish(x, self.heads.attend(queries, seen, bias), first, second)
        return [*memories, self.heads.split(self.last(self.norms[-1](x, self.dtype)), rotation)[1]]
