"""Any causal `transformers` model as the speculative core's target."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.pytorch_utils import Conv1D

from vlachunk.errors import CheckpointError
from vlachunk.models.devices import logits_agree
from vlachunk.models.linear import Linear, make_linear, packs

MODES = ("batched", "row by row", "uncached")
"""Fastest first. A model runs in the first that reproduces its own logits."""

_PROBE_TOKENS = 9
_log = logging.getLogger("vlachunk")

type _Layers = list[tuple[Tensor, Tensor]]  # a layer's keys and values, [rows, heads, columns, size]


class _Place(NamedTuple):
    """Where a row lies in the cache that its last pass returned."""

    layers: _Layers
    line: int
    first_column: int


class TransformersTarget:
    """Before each pass, lines the rows' caches up on the right, as `generate` does with uneven prompts.

    The cache keeps every position even of a sliding window, whose mask is the model's, so it can roll back.
    """

    def __init__(self, model: Any, rows: int, mode: str = MODES[0]) -> None:
        self._model, self._mode = model, mode
        self._takes = set(inspect.signature(model.forward).parameters)
        self._tokens: list[list[int]] = [[] for _ in range(rows)]
        self._places: dict[int, _Place] = {}

    @torch.inference_mode()
    def score(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The features have no width: architectures keep them in no common place."""
        feeds = list(zip(rows, tokens, last, strict=True))
        if self._mode == "uncached":
            logits = [self._uncached([*self._tokens[row], *feed])[-count:] for row, feed, count in feeds]
        elif self._mode == "row by row":
            logits = [self._cached([row], [feed], [count])[0] for row, feed, count in feeds]
        else:
            logits = self._cached(rows, tokens, last)
        for row, feed, _ in feeds:
            self._tokens[row] += feed
        return logits, [each[:, :0] for each in logits]

    def rollback(self, row: int, length: int) -> None:
        del self._tokens[row][length:]

    def _uncached(self, tokens: list[int]) -> Tensor:
        return self._model(input_ids=self._tensor([tokens]), use_cache=False).logits[0]

    def _cached(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> list[Tensor]:
        lengths, counts = [len(self._tokens[row]) for row in rows], [len(feed) for feed in tokens]
        past, width = max(lengths), max(counts)
        starts, sizes = self._tensor(lengths)[:, None], self._tensor(counts)[:, None]
        columns = torch.arange(-past, width, device=starts.device)
        optional = {
            "position_ids": starts + columns[past:].minimum(sizes - 1),
            "logits_to_keep": max(width - count + wanted for count, wanted in zip(counts, last, strict=True)),
        }
        cache = self._line_up(rows, lengths)
        logits = self._model(
            input_ids=self._tensor([[*feed, *[0] * (width - len(feed))] for feed in tokens]),
            attention_mask=(columns >= -starts).long(),
            **{"cache" if "cache" in self._takes else "past_key_values": cache},
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self._takes},
        ).logits
        layers = [(layer.keys, layer.values) for layer in cache.layers]
        for line, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            self._places[row] = _Place(layers, line, past - length)
        ends = [logits.shape[1] - width + count for count in counts]
        return [logits[line, end - n : end] for line, (end, n) in enumerate(zip(ends, last, strict=True))]

    def _line_up(self, rows: Sequence[int], lengths: list[int]) -> Any:
        cache, past = DynamicCache(), max(lengths)
        if not past:
            return cache
        filled = self._places[rows[lengths.index(past)]]
        places = [self._places[row] if n else filled for row, n in zip(rows, lengths, strict=True)]
        in_line = len(filled.layers[0][0]) == len(rows) and all(
            place.layers is filled.layers and (place.line, place.first_column) == (line, past - length)
            for line, (place, length) in enumerate(zip(places, lengths, strict=True))
        )

        def gather(layer: int, part: int) -> Tensor:
            if in_line:
                return filled.layers[layer][part][:, :, :past]
            return torch.stack(
                [
                    pad(layers[layer][part][line].narrow(1, first, length), (0, 0, past - length, 0))
                    for (layers, line, first), length in zip(places, lengths, strict=True)
                ]
            )

        for layer in range(len(filled.layers)):
            keys, values = gather(layer, 0), gather(layer, 1)
            cache.update(keys[:, :, :0], values[:, :, :0], layer)  # given them whole, it would copy them
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        return cache

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self._model.device)


def probe_logits(model: Any) -> Tensor:
    """The model's own logits [tokens, vocabulary] for a short text, to check faster paths against."""
    tokens = _probe_tokens(model)
    with torch.inference_mode():
        logits = TransformersTarget(model, 1, "uncached").score([0], [tokens], [len(tokens)])[0][0]
        start = TransformersTarget(model, 1, "uncached").score([0], [tokens[:3]], [3])[0][0]
    if not logits.isfinite().all():
        raise CheckpointError("The model's logits are NaN or infinite; its weights are damaged.")
    if not logits_agree(start, logits[:3], model.dtype):
        raise CheckpointError(
            f"{type(model).__name__} is not causal: a token's logits depend on later tokens."
        )
    return logits


def choose_mode(model: Any, expected: Tensor) -> str | None:
    """The fastest mode that gives `expected` through uneven rows and a rollback, if any does."""
    tokens = _probe_tokens(model)
    for mode in MODES:
        target = TransformersTarget(model, 2, mode)
        try:
            target.score([0, 1], [[*tokens[:2], 0, 0], tokens[:7]], [1, 1])
            target.rollback(0, 2)
            first, second = target.score([0, 1], [tokens[2:6], tokens[7:9]], [4, 2])[0]
            (third,) = target.score([0], [tokens[6:7]], [1])[0]
        except Exception as error:  # each architecture refuses in its own way
            _log.debug("%s cannot run %s: %r", type(model).__name__, mode, error)
            continue
        if logits_agree(torch.cat([first, third, second]), expected[2:9], model.dtype):
            return mode
    return None


def pack_linears(model: nn.Module, kernel: str) -> None:
    """Put the large linear layers on the flat-cost kernels. Check the logits afterwards."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (nn.Linear, Conv1D):
                weight, bias = child.get_parameter("weight").detach(), getattr(child, "bias", None)
                if packs(weight, weight.dtype):
                    matrix = weight if isinstance(child, nn.Linear) else weight.T
                    bias = None if bias is None else bias.detach()
                    linear = make_linear(matrix, None, bias, weight.dtype, kernel)
                    setattr(parent, name, _PackedModule(linear, weight))


class _PackedModule(nn.Module):
    def __init__(self, linear: Linear, like: Tensor) -> None:
        super().__init__()
        self._linear = linear
        # Some models ask a weight for its dtype. One that computes with it gets NaN, and fails the check.
        self.weight = like.new_full((), torch.nan).expand(like.shape)

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])


def _probe_tokens(model: Any) -> list[int]:
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, (_PROBE_TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()
