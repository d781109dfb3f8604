"""The tuned decoder as the speculative core's target: for uneven rows, or for one row in fixed shapes."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlachunk.errors import InputError
from vlachunk.models.devices import Pool, capture, upload, warn_of_ordinary_passes
from vlachunk.models.llama import Llama, RowBlock, join
from vlachunk.speculation.types import Verdict

NO_TOKEN = -1
"""Stands in a prompt for a position whose whole embedding comes from the context."""

MAX_PIECE_TOKENS = 512
"""A longer pass goes through the layers in pieces, which bounds the memory of its activations."""
_SHORT_COUNTS = (1, 8, 16, 32, 48, 64, 80, 96)
_LONG_STEP = 64
_ALIGNMENT = 16  # of the mask's rows, for CUDA's fused attention
_ALWAYS, _NEVER = 2**62, -1  # tolerances, for a token that is no guess and for the end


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
                places = [(row, start + at) for row, start, feed in piece for at in range(len(feed))]
                wanted = [place >= first_wanted[row] for row, place in places]
                features = features[torch.tensor(wanted)]
            kept.append(features)
        for row, end in ends.items():
            cache.lengths[row] = end
        features = join(kept)
        logits = self.model.logits(features)
        if len(rows) == 1:
            return [logits], [features]
        return logits.split(list(last)), features.split(list(last))

    def rollback(self, row: int, length: int) -> None:
        self.cache.lengths[row] = length

    @torch.inference_mode()
    def reuse(self, row: int, context: Tensor) -> None:
        """Give a row to a new sequence with this context [positions, width], and grow if need be."""
        assert self.context is not None
        old = self.cache
        rows = len(self.cache.lengths)
        if row >= rows or len(context) > old.capacity:
            size = (rows if row < rows else 2 * row), max(old.capacity, len(context))
            self.cache = new = self.model.new_cache(*size)
            new.lengths[:rows] = old.lengths
            new.keys[:, :rows, :, : old.capacity] = old.keys
            new.values[:, :rows, :, : old.capacity] = old.values
            self.context = pad(self.context, (0, 0, 0, size[1] - old.capacity, 0, size[0] - rows))
        # A mask hides the last sequence's numbers, but would not hide a NaN.
        self.cache.keys[:, row] = 0
        self.cache.values[:, row] = 0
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

    def _block(self, run: list[_Span]) -> RowBlock:
        starts = [span.start for span in run]
        count = len(run[0].tokens)
        aligned = min(starts) == max(starts)
        steps = self.cache.positions
        if aligned:
            positions = steps.narrow(0, starts[0], count).expand(len(run), -1)
        else:
            positions = torch.tensor(starts, device=steps.device)[:, None] + steps[:count]
        return RowBlock(run[0].row, positions, max(starts) + count, masked=count > 1 or not aligned)


def _pieces(spans: list[_Span]) -> Iterator[list[_Span]]:
    piece: list[_Span] = []
    room = MAX_PIECE_TOKENS
    for row, start, tokens in spans:
        while tokens:
            if not room:
                yield piece
                piece = []
                room = MAX_PIECE_TOKENS
            part = tokens[:room]
            tokens = tokens[room:]
            piece.append(_Span(row, start, part))
            start += len(part)
            room -= len(part)
    yield piece


def _runs(spans: list[_Span]) -> list[list[_Span]]:
    """Group adjacent rows that read equally many tokens and have similar lengths, to attend together."""
    runs: list[list[_Span]] = []
    for span in spans:
        if runs and _joins(runs[-1], span):
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs


def _joins(run: list[_Span], span: _Span) -> bool:
    shorter, longer = sorted((run[0].start, span.start))
    is_alike = len(span.tokens) == len(run[0].tokens) and longer <= 2 * shorter + 64
    return span.row == run[-1].row + 1 and is_alike


class _Outputs(NamedTuple):
    verdict: Tensor  # int64 [1 + count]: the first place that disagrees with the next token, then each choice
    logits: Tensor
    features: Tensor


class FixedShapeTarget:
    """A target that pads each pass to the next of `counts`, so that it can be a CUDA graph.

    A round uploads one small tensor, and accepts on the device. The host waits once, for the verdict.
    """

    def __init__(self, model: Llama, capacity: int) -> None:
        self.model = model
        self.capacity = capacity
        self._length = 0
        counts = (*_SHORT_COUNTS, *range(2 * _LONG_STEP, capacity + 2 * _LONG_STEP + 1, _LONG_STEP))
        self.counts = counts[: bisect_left(counts, capacity) + 1]
        padding = max(longer - shorter for shorter, longer in pairwise((0, *self.counts)))
        self._device = model.embeddings.device
        with torch.inference_mode():
            self._cache = model.new_cache(1, -(-(capacity + padding) // _ALIGNMENT) * _ALIGNMENT)
            self._context = model.embeddings.new_zeros(self._cache.capacity, model.shape.hidden_size)
            self._orders = {count: self._cache.positions.new_zeros(1 + 2 * count) for count in self.counts}
            self._captured = self._capture() if self._device.type == "cuda" else None

    @torch.inference_mode()
    def set_context(self, context: Tensor) -> None:
        """Set the context [positions, width], which is added to the embedding at each position."""
        self._context[: len(context)] = context

    def round(self, order: Tensor) -> _Outputs:
        """Run one round. `order`, int64 [1 + 2 * count], has the first position, the tokens and tolerances.

        A place's tolerance is how far the token after it may lie from the target's choice there.
        """
        model, (tokens, tolerances) = self.model, order[1:].chunk(2)
        positions = order[:1] + self._cache.positions[: len(tokens)]
        inputs = torch.embedding(model.embeddings, tokens.clamp(min=0)) * (tokens != NO_TOKEN)[:, None]
        inputs = inputs + self._context.index_select(0, positions)
        features = model.forward(inputs[None], positions[None], self._cache)[0]
        logits = model.logits(features)
        choices = logits.argmax(-1)
        agrees = (tokens.roll(-1) - choices).abs() <= tolerances
        return _Outputs(torch.cat([agrees.cumprod(0).sum(0, keepdim=True), choices]), logits, features)

    def judge(self, tokens: Sequence[int], tolerances: Sequence[int]) -> Verdict:
        first = len(tokens) - len(tolerances) - 1
        outputs = self._run(tokens, [*[_ALWAYS] * first, *tolerances])
        reached, *choices = outputs.verdict.tolist()
        return Verdict(choices[first : len(tokens)], reached - first, outputs.features[first : len(tokens)])

    def score(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        (feed,), (count,) = tokens, last
        outputs = self._run(feed, [])
        wanted = slice(len(feed) - count, len(feed))
        return [outputs.logits[wanted].clone()], [outputs.features[wanted].clone()]

    def rollback(self, row: int, length: int) -> None:
        self._length = length

    @torch.inference_mode()
    def _run(self, tokens: Sequence[int], tolerances: list[int]) -> _Outputs:
        """Pad the tokens and run a round. The outputs last only until the next one."""
        if (end := self._length + len(tokens)) > self.capacity:
            raise InputError(f"A sequence of {end} tokens does not fit a cache of {self.capacity}.")
        count = self.counts[bisect_left(self.counts, len(tokens))]
        padded = [*tokens, *[0] * (count - len(tokens)), *tolerances, *[_NEVER] * (count - len(tolerances))]
        order = self._orders[count].copy_(upload(torch.tensor([self._length, *padded]), self._device))
        self._length = end
        return self._captured[count]() if self._captured else self.round(order)

    def _capture(self) -> dict[int, Callable[[], _Outputs]] | None:
        """Capture every size now, so that no run pauses for it.

        The longest goes first, as all share its memory.
        """
        pool = Pool(self._device)
        try:
            orders = reversed(self._orders.items())
            return {count: capture(partial(self.round, order), self._device, pool) for count, order in orders}
        except RuntimeError as error:
            warn_of_ordinary_passes(error)
            return None
