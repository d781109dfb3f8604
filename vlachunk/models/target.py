"""The tuned decoder as the speculative core's target."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlachunk.errors import InputError
from vlachunk.models.llama import Llama

NO_TOKEN = -1
"""Stands in a prompt for a position whose whole embedding comes from the context."""


class LlamaTarget:
    """Scores rows of uneven lengths in one pass, by padding them on the right."""

    def __init__(self, model: Llama, rows: int, capacity: int) -> None:
        self.model = model
        self.cache = model.new_cache(rows, capacity)
        self.context: Tensor | None = None  # [rows, capacity, width], added to the embedding at each position

    @torch.inference_mode()
    def score(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        cache, device = self.cache, self.model.embeddings.device
        starts = [cache.lengths[row] for row in rows]
        ends = [start + len(feed) for start, feed in zip(starts, tokens, strict=True)]
        if max(ends) > cache.capacity:
            raise InputError(f"A sequence of {max(ends)} tokens does not fit a cache of {cache.capacity}.")
        count = max(map(len, tokens))
        ids = torch.tensor([[*feed, *[0] * (count - len(feed))] for feed in tokens], device=device)
        if any(NO_TOKEN in feed for feed in tokens):
            inputs = torch.embedding(self.model.embeddings, ids.clamp(min=0)) * (ids != NO_TOKEN)[..., None]
        else:
            inputs = torch.embedding(self.model.embeddings, ids)

        every_row = list(rows) == list(range(len(cache.lengths)))
        chosen = None if every_row else torch.tensor(rows, device=device)
        aligned = min(starts) == max(starts)
        if aligned and every_row:
            positions = cache.positions[starts[0] : starts[0] + count].expand(len(rows), -1)
            if self.context is not None:
                inputs += self.context.narrow(1, starts[0], count)
        else:
            positions = torch.tensor(starts, device=device)[:, None] + cache.positions[:count]
            positions.clamp_(max=cache.capacity)
            if self.context is not None:
                row_index = torch.tensor(rows, device=device)[:, None]
                inputs += self.context[row_index, positions.clamp(max=cache.capacity - 1)]

        features = self.model.forward(inputs, positions, cache, chosen, max(ends), count > 1 or not aligned)
        for row, end in zip(rows, ends, strict=True):
            cache.lengths[row] = end
        wanted = [
            features[i, len(feed) - n : len(feed)]
            for i, (feed, n) in enumerate(zip(tokens, last, strict=True))
        ]
        if len(wanted) == 1:
            return [self.model.logits(wanted[0])], wanted
        return self.model.logits(torch.cat(wanted)).split(list(last)), wanted

    def rollback(self, row: int, length: int) -> None:
        self.cache.lengths[row] = length
