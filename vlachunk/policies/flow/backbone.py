"""The language model, which reads the images and the instruction once for a chunk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vlachunk.models.kernels.operators import Kernels, Norm, Rotation
from vlachunk.models.linear import Linear
from vlachunk.policies.flow.layers import Block, Heads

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
    kernels: Kernels

    def __call__(self, image_tokens: Tensor, prompt: Prompt) -> list[Tensor]:
        """Each layer's keys and values, [2, batch, heads, tokens, head size]."""
        words = torch.embedding(self.embeddings, prompt.words) * prompt.word_scales[:, None]
        state = [self.state_in(prompt.state)[:, None]] if self.state_in else []
        x = torch.cat([image_tokens, words, *state], 1)
        batch, tokens, _ = x.shape
        visible = prompt.positions[:, None] != HIDDEN
        if state:
            is_state = torch.arange(tokens, device=x.device) == tokens - 1
            visible = visible & (is_state[:, None] | ~is_state)
        shape = 2, batch, self.heads.keys, tokens, self.heads.size
        memories = [x.new_empty(shape, dtype=self.kernels.dtype) for _ in range(len(self.blocks) + 1)]
        self._read(x.flatten(0, 1), prompt.positions, visible, memories)
        return memories

    def _read(self, x: Tensor, positions: Tensor, visible: Tensor, memories: list[Tensor]) -> None:
        """Writes the keys and values of x [batch * rows, width] over the last tokens of `memories`."""
        kernels = self.kernels
        batch, rows = positions.shape
        rotation = Rotation.at(positions, self.frequencies)
        bias = self.heads.bias(visible, kernels.dtype)
        normed = kernels.norm(x, self.norms[0])
        for index, block in enumerate(self.blocks):
            normed = block(x, normed, self.norms[2 * index : 2 * index + 3], rotation, memories[index], bias)
        projected = kernels.project(self.last, normed).view(batch, rows, -1, self.heads.size)
        kernels.rotate(projected, rotation, memories[-1][:, :, :, -rows:])
