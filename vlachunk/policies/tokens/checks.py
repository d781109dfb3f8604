"""Trials of a token policy, before its first chunk: can it be verified, and what does a pass cost?"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from vlachunk.errors import CheckpointError, ChunkError
from vlachunk.models.devices import logits_agree
from vlachunk.policies.tokens.writers import WriterTarget
from vlachunk.speculation.costs import CostCurve, measure_costs

_PROBE_TOKENS = 8
_ROUNDING = 1e-5


def require_exact(fresh: Callable[[], WriterTarget], drafts: bool) -> None:
    """`fresh` starts the same request anew. Without `drafts`, only the tokenizer matters."""
    stepwise = fresh()
    request = stepwise.request(samples=False)
    tokens, start, rows = list(request.forced), len(request.forced), []
    while len(tokens) < min(request.budget, start + _PROBE_TOKENS):
        rows.append(stepwise.logits(list(tokens), len(tokens)).clone())
        tokens.append(int(rows[-1].argmax()))
    if any(row.isnan().any() or not row.max().isfinite() for row in rows):
        raise CheckpointError("The policy's logits are NaN or infinite; its weights or inputs are damaged.")
    if drafts and len(rows) > 1:
        _require_same_logits(fresh(), tokens, start, torch.cat(rows))
    # Runners-up, as a constant chunk could hide a dependence on later tokens.
    varied = [*tokens, *(token for row in rows for token in _runners_up(row))]
    usable = [token for token in varied if token not in request.stop_tokens]
    with suppress(ChunkError):
        _require_time_order(stepwise, list(islice(cycle(usable), request.budget)))


def require_same_start(earlier: np.ndarray | None, later: np.ndarray) -> None:
    if earlier is not None and not (
        len(earlier) <= len(later)
        and np.allclose(earlier, later[: len(earlier)], _ROUNDING, _ROUNDING, equal_nan=True)
    ):
        raise CheckpointError(
            "This tokenizer cannot stream: later tokens changed actions that it had already given. "
            "Where a token prefix is not a time prefix, `actions` must return None until `done`."
        )


def measure_pass_s(target: WriterTarget) -> CostCurve:
    request = target.request(samples=False)
    written = list(request.forced)
    written.append(int(target.logits(list(written), len(written)).argmax()))
    return measure_costs(_SamePlace(target, written), max(1, request.budget - len(written)))


class _SamePlace:
    """Every pass follows the first token, so that no timing includes the prompt."""

    def __init__(self, target: WriterTarget, written: list[int]) -> None:
        self._target, self._written = target, written

    def score(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        written = self._written
        logits = self._target.logits(written + written[-1:] * (last[0] - 1), len(written))
        return [logits], [logits[:, :0]]

    def rollback(self, row: int, length: int) -> None:
        """The writer does so itself."""


def _require_same_logits(target: WriterTarget, tokens: list[int], start: int, expected: Tensor) -> None:
    """Through a draft whose second half is wrong, and the rollback after it."""
    right = (len(expected) - 1) // 2
    drafted = tokens[: start + right] + _runners_up(expected[right:-1])
    first = target.logits(drafted, start)[: right + 1].clone()
    dtype = getattr(target.writer, "features", first).dtype
    second = target.logits(tokens[:-1], start + right + 1)
    for logits, wanted, cause in (
        (
            first,
            expected[: right + 1],
            "its logits in one pass over several tokens differ from those of a "
            "token at a time. Its attention is not causal, or it is random, as with dropout",
        ),
        (
            second,
            expected[right + 1 :],
            "its logits differ after a rejected draft, so its cache does not roll back",
        ),
    ):
        if not logits_agree(logits, wanted, dtype):
            raise CheckpointError(f"This policy cannot be verified exactly: {cause}. It can decode plain.")


def _require_time_order(target: WriterTarget, tokens: list[int]) -> None:
    starts = [target.actions(tokens[:count], False) for count in range(1, len(tokens))]
    if streamed := [each for each in starts if each is not None]:
        whole = target.actions(tokens, True)
        assert whole is not None
        for each in streamed:
            require_same_start(each, whole)


def _runners_up(logits: Tensor) -> list[int]:
    return logits.topk(min(2, logits.shape[1])).indices[:, -1].tolist()
