"""The tuned decoder for one sequence, in rounds of a few fixed shapes. On CUDA each is a captured graph."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vlachunk.errors import InputError
from vlachunk.models.devices import upload
from vlachunk.models.graphs import Pool, capture, warn_of_ordinary_passes
from vlachunk.models.llama import Llama
from vlachunk.models.target import NO_TOKEN
from vlachunk.speculation.protocols import Verdict

_SHORT_COUNTS, _LONG_STEP = (1, 8, 16, 32, 48, 64, 80, 96), 64
_ALIGNMENT = 16  # of the mask's rows, for CUDA's fused attention
_ALWAYS, _NEVER = 2**62, -1  # tolerances, for a token that is no guess and for the end


class _Outputs(NamedTuple):
    verdict: Tensor  # int64 [1 + count]: the first place that disagrees with the next token, then each choice
    logits: Tensor
    features: Tensor


class FixedShapeTarget:
    """Pads each pass to the next of `counts`. Padding lands past the cache's length, where nothing reads it.

    A round uploads one small tensor, and accepts on the device. The host waits once, for the verdict.
    """

    def __init__(self, model: Llama, capacity: int) -> None:
        self.model, self.capacity, self._length = model, capacity, 0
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
        """[positions, width], added to the embedding at each position."""
        self._context[: len(context)] = context

    def round(self, order: Tensor) -> _Outputs:
        """`order`, int64 [1 + 2 * count], holds the first position, the tokens, and a tolerance for each.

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
        outputs, wanted = self._run(feed, []), slice(len(feed) - count, len(feed))
        return [outputs.logits[wanted].clone()], [outputs.features[wanted].clone()]

    def rollback(self, row: int, length: int) -> None:
        self._length = length

    @torch.inference_mode()
    def _run(self, tokens: Sequence[int], tolerances: list[int]) -> _Outputs:
        """The outputs last only until the next round."""
        if (end := self._length + len(tokens)) > self.capacity:
            raise InputError(f"A sequence of {end} tokens does not fit a cache of {self.capacity}.")
        count = self.counts[bisect_left(self.counts, len(tokens))]
        padded = [*tokens, *[0] * (count - len(tokens)), *tolerances, *[_NEVER] * (count - len(tolerances))]
        order = self._orders[count].copy_(upload(torch.tensor([self._length, *padded]), self._device))
        self._length = end
        return self._captured[count]() if self._captured else self.round(order)

    def _capture(self) -> dict[int, Callable[[], _Outputs]] | None:
        """All at once, so that no round of a run pauses for it. The longest first, whose memory all share."""
        pool = Pool(self._device)
        try:
            return {
                count: capture(partial(self.round, order), self._device, pool)
                for count, order in reversed(self._orders.items())
            }
        except RuntimeError as error:
            warn_of_ordinary_passes(error)
            return None
