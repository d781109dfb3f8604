"""The wall clock, and a virtual clock on which inference has a simulated cost."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from vlachunk.errors import InputError
from vlachunk.types import Chunk, Work

_TOKENS_A_PASS_COST = 200


@runtime_checkable
class Clock(Protocol):
    def now(self) -> float:
        """Return the seconds since an arbitrary origin."""
        ...

    def sleep_until(self, deadline_s: float) -> None: ...


class WallClock:
    def now(self) -> float:
        return time.perf_counter()

    def sleep_until(self, deadline_s: float) -> None:
        if (left_s := deadline_s - self.now()) > 0:
            time.sleep(left_s)


class MonotonicClock(WallClock):
    """The clock of a caller's stamps. On Windows it is too coarse to keep a rate by."""

    def now(self) -> float:
        return time.monotonic()


def work_of(chunk: Chunk) -> tuple[Work, ...]:
    """Return all the work that has been done for a chunk's request so far."""
    sizes = [verified.scored for verified in chunk.rounds] + [0] * (chunk.passes - len(chunk.rounds))
    passes = (Work("pass", size) for size in sizes)
    return chunk.listed_work or (Work("encode"), *[Work("draft")] * chunk.drafts, *passes)


@dataclass(frozen=True)
class PassCost:
    """Inference time as on a memory-bound GPU, in units of `pass_ms`.

    Encoding costs 1, a pass of the draft 0.1, and a prefill or a pass of the target over n tokens 1 + n/200.
    `chunk_ms` is added once to each of the policy's answers, whatever work that took.
    """

    pass_ms: float = 0.0
    chunk_ms: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.pass_ms < math.inf:
            raise InputError(f"The cost of a pass must be 0 ms or more, not {self.pass_ms}.")

    def __call__(self, chunk: Chunk) -> float:
        fixed = {"encode": 1.0, "draft": 0.1}
        passes = sum(fixed.get(work.stage, self.relative(work.size)) for work in work_of(chunk))
        is_from_policy = any(work.stage != "draft" for work in work_of(chunk))
        return self.pass_ms / 1000 * passes + (self.chunk_ms / 1000 if is_from_policy else 0.0)

    def relative(self, tokens: int) -> float:
        return 1 + tokens / _TOKENS_A_PASS_COST if tokens or self.pass_ms else 0.0


@dataclass(frozen=True)
class MeasuredCost:
    """Inference time as measured on some machine, interpolated linearly between its passes."""

    tokens: tuple[int, ...]  # rising from 1
    ms: tuple[float, ...]
    encode_ms: float
    draft_ms: float
    # A flow policy's. Then encoding and this prefill are for each camera, whatever the tokens.
    prefill_ms: float | None = None
    state_ms: float = 0.0  # for a prefill of one token
    scale: float = 1.0  # of every time

    def __call__(self, chunk: Chunk) -> float:
        cameras = max((work.size for work in work_of(chunk) if work.stage == "encode"), default=0)
        return self.scale * sum(self._work_ms(work, cameras) for work in work_of(chunk)) / 1000

    def relative(self, tokens: int) -> float:
        return self._pass_ms(tokens) / self.ms[0] if self.scale else float(tokens > 0)

    def _work_ms(self, work: Work, cameras: int) -> float:
        if work.stage == "draft":
            return self.draft_ms
        if work.stage == "encode":
            return self.encode_ms * (1 if self.prefill_ms is None else max(1, cameras))
        if work.stage == "prefill" and self.prefill_ms is not None:
            return self.prefill_ms * max(1, cameras) if work.size > 1 else self.state_ms
        return self._pass_ms(work.size)

    def _pass_ms(self, tokens: int) -> float:
        token_ms = max(0.0, self.ms[-1] - self.ms[0]) / max(1, self.tokens[-1] - 1)
        return float(np.interp(tokens, self.tokens, self.ms)) + token_ms * max(0, tokens - self.tokens[-1])


class VirtualClock:
    """Time that moves only when slept on. `cost_s` is the time from a request to a (partial) chunk."""

    def __init__(self, cost_s: Callable[[Chunk], float] | None = None) -> None:
        self.cost_s = cost_s or PassCost()
        self._now_s = 0.0

    def relative_pass_cost(self, tokens: int) -> float:
        """Return the relative cost of a pass, for choosing a depth. A cost with no curve counts as flat."""
        return self.cost_s.relative(tokens) if isinstance(self.cost_s, PassCost | MeasuredCost) else 1.0

    def now(self) -> float:
        return self._now_s

    def sleep_until(self, deadline_s: float) -> None:
        self._now_s = max(self._now_s, deadline_s)
