"""The tuned decoder as the speculative core's target."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.errors import InputError
from vlachunk.models.llama import Block, Llama, join

NO_TOKEN = -1
"""Stands in a prompt for a position whose whole embedding comes from the context."""

MAX_PIECE_TOKENS = 512
"""A longer pass goes through the layers in pieces, which bounds the memory of its activations."""


class _Span(NamedTuple):
    row: int
    start: int
    tokens: Sequence[int]


class LlamaTarget:
    """Scores rows of uneven lengths in one pass. Nothing is padded, and a row left out costs nothing."""

    def __init__(self, model: Llama, rows: int, capacity: int) -> None:
        self.model = model
        self.cache = model.new_cache(rows, capacity)
        self.context: Tensor | None = None  # [rows, capacity, width], added to the embedding at each position

    @torch.inference_mode()
    def score(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        cache = self.cache
        spans = [_Span(row, cache.lengths[row], feed) for row, feed in zip(rows, tokens, strict=True)]
        ends = {span.row: span.start + len(span.tokens) for span in spans}
        if (longest := max(ends.values())) > cache.capacity:
            raise InputError(f"A sequence of {longest} tokens does not fit a cache of {cache.capacity}.")

        kept = []
        first_wanted = {row: ends[row] - count for row, count in zip(rows, last, strict=True)}
        for piece in _pieces(spans):
            features = self._features(piece)
            if any(span.start < first_wanted[span.row] for span in piece):
                wanted = [
                    start + at >= first_wanted[row] for row, start, feed in piece for at in range(len(feed))
                ]
                features = features[torch.tensor(wanted)]
            kept.append(features)
        for row, end in ends.items():
            cache.lengths[row] = end
        features = join(kept)
        logits = self.model.logits(features)
        return (
            ([logits], [features])
            if len(rows) == 1
            else (logits.split(list(last)), features.split(list(last)))
        )

    def rollback(self, row: int, length: int) -> None:
        self.cache.lengths[row] = length

    @torch.inference_mode()
    def reuse(self, row: int, context: Tensor) -> None:
        """Give a row to a new sequence with this context [positions, width], and grow if need be."""
        assert self.context is not None
        old, rows = self.cache, len(self.cache.lengths)
        if row >= rows or len(context) > old.capacity:
            size = (rows if row < rows else 2 * row), max(old.capacity, len(context))
            self.cache = new = self.model.new_cache(*size)
            new.lengths[:rows] = old.lengths
            new.keys[:, :rows, :, : old.capacity], new.values[:, :rows, :, : old.capacity] = (
                old.keys,
                old.values,
            )
            self.context = pad(self.context, (0, 0, 0, size[1] - old.capacity, 0, size[0] - rows))
        # A mask hides the last sequence's numbers, but would not hide a NaN.
        self.cache.keys[:, row], self.cache.values[:, row] = 0, 0
        self.context[row, : len(context)] = context

    def _features(self, spans: list[_Span]) -> Tensor:
        embeddings = self.model.embeddings
        tokens = [token for span in spans for token in span.tokens]
        ids = torch.tensor(tokens, device=embeddings.device)
        if NO_TOKEN in tokens:
            inputs = torch.embedding(embeddings, ids.clamp(min=0)) * (ids != NO_TOKEN)[:, None]
        else:
            inputs = torch.embedding(embeddings, ids)
        if self.context is not None:
            inputs += join([self.context[row, start : start + len(feed)] for row, start, feed in spans])
        return self.model.forward_blocks(inputs, [self._block(run) for run in _runs(spans)], self.cache)

    def _block(self, run: list[_Span]) -> Block:
        starts, count = [span.start for span in run], len(run[0].tokens)
        aligned, steps = min(starts) == max(starts), self.cache.positions
        if aligned:
            positions = steps.narrow(0, starts[0], count).expand(len(run), -1)
        else:
            positions = torch.tensor(starts, device=steps.device)[:, None] + steps[:count]
        return Block(run[0].row, positions, max(starts) + count, masked=count > 1 or not aligned)


def _pieces(spans: list[_Span]) -> Iterator[list[_Span]]:
    piece: list[_Span] = []
    room = MAX_PIECE_TOKENS
    for row, start, tokens in spans:
        while tokens:
            if not room:
                yield piece
                piece, room = [], MAX_PIECE_TOKENS
            part, tokens = tokens[:room], tokens[room:]
            piece.append(_Span(row, start, part))
            start, room = start + len(part), room - len(part)
    yield piece


def _runs(spans: list[_Span]) -> list[list[_Span]]:
    """Group adjacent rows that read as many tokens, and are of like length: all attend over the longest."""
    runs: list[list[_Span]] = []
    for span in spans:
        if runs and _joins(runs[-1], span):
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs


def _joins(run: list[_Span], span: _Span) -> bool:
    shorter, longer = sorted((run[0].start, span.start))
    return (
        span.row == run[-1].row + 1 and len(span.tokens) == len(run[0].tokens) and longer <= 2 * shorter + 64
    )
