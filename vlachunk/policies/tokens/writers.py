"""Any writer of action tokens as a policy, once it has passed a trial. docs/tokens.md is the guide."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vlachunk.control.messages import Request
from vlachunk.errors import CheckpointError, ChunkError, PolicyError, require_choice
from vlachunk.models.devices import logits_agree
from vlachunk.observations import require_instruction
from vlachunk.policies.engine import Job, Outcome
from vlachunk.policies.tokens.batcher import GrowingChunk, TokenBatcher, TokenSession
from vlachunk.policies.tokens.drafts import ChunkDrafter
from vlachunk.speculation.acceptance import DYNAMIC
from vlachunk.speculation.costs import CostCurve
from vlachunk.speculation.depth import measure_costs
from vlachunk.speculation.loop import Verified, validate
from vlachunk.speculation.types import DecodeRequest, SequenceState
from vlachunk.types import Chunk, Observation

MAX_BUDGET = 4096
_PROMPT = (0,)  # stands for the whole observation, which only the writer knows
_PROBE_TOKENS = 8
_ROUNDING = 1e-5


class Writer(Protocol):
    """Writes one request's chunk. It may also have `stop_tokens`, `forced`, `guess` and `temperature`."""

    budget: int  # the most tokens in a chunk

    def logits(self, tokens: list[int], first: int) -> Tensor:
        """Return [len(tokens) + 1 - first, vocabulary] in one pass: for tokens[first:], and the next token.

        After the first call, `first` is 1 or more and never falls, and tokens[: first - 1] are as they were.
        """
        ...

    def actions(self, tokens: list[int], done: bool) -> np.ndarray | None:
        """Return the actions [steps, joints]. Before `done`, return only the final steps, or None."""
        ...


type Start = Callable[[Observation, str, np.ndarray | None], Writer]


class WriterTarget:
    def __init__(self, writer: Writer) -> None:
        if type(budget := getattr(writer, "budget", None)) is not int or not 0 < budget <= MAX_BUDGET:
            raise PolicyError(f"A writer's budget is a whole number from 1 to {MAX_BUDGET}, not {budget!r}.")
        self.writer = writer
        self._read: list[int] = []

    def request(self, samples: bool = True) -> DecodeRequest:
        """Return the writer's request.

        If it samples, the seed comes from torch's generator, as LeRobot's does.
        """
        writer = self.writer
        temperature = getattr(writer, "temperature", 0.0) if samples else 0.0
        return DecodeRequest(
            _PROMPT,
            writer.budget,
            list(getattr(writer, "forced", ())),
            frozenset(getattr(writer, "stop_tokens", ())),
            temperature,
            seed=int(torch.randint(2**62, ())) if temperature else 0,
        )

    def score(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        self._read += tokens[0]
        logits = self.logits(self._read[len(_PROMPT) :], len(self._read) - last[0])
        return [logits], [getattr(self.writer, "features", logits[:, :0])]

    def rollback(self, row: int, length: int) -> None:
        del self._read[length:]

    @torch.inference_mode()
    def logits(self, tokens: list[int], first: int) -> Tensor:
        logits = self.writer.logits(tokens, first)
        count = len(tokens) + 1 - first
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != count:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise PolicyError(
                f"For {len(tokens)} tokens and first={first}, `logits` must return a tensor of shape "
                f"({count}, vocabulary), not {found}."
            )
        return logits

    @torch.inference_mode()
    def actions(self, tokens: list[int], done: bool) -> np.ndarray | None:
        given = self.writer.actions(list(tokens), done)
        if given is None and not done:
            return None
        actions = np.array(given.float().cpu().numpy() if isinstance(given, Tensor) else given, np.float32)
        if actions.ndim != 2:
            raise PolicyError(f"`actions` must return an array [steps, joints], not shape {actions.shape}.")
        return actions


def require_exact(fresh: Callable[[], WriterTarget], drafts: bool) -> None:
    """Check that a writer can be verified exactly. `fresh` starts the same request again."""
    stepwise = fresh()
    request = stepwise.request(samples=False)
    tokens = list(request.forced)
    start = len(request.forced)
    rows = []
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
    return measure_costs(_FixedPositionTarget(target, written), max(1, request.budget - len(written)))


class _FixedPositionTarget:
    """A target whose every pass follows the first token, so that no timing includes the prompt."""

    def __init__(self, target: WriterTarget, written: list[int]) -> None:
        self._target = target
        self._written = written

    def score(
        self, rows: Sequence[int], tokens: Sequence[Sequence[int]], last: Sequence[int]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        written = self._written
        logits = self._target.logits(written + written[-1:] * (last[0] - 1), len(written))
        return [logits], [logits[:, :0]]

    def rollback(self, row: int, length: int) -> None:
        """Do nothing, because the writer rolls back by itself."""


def _require_same_logits(target: WriterTarget, tokens: list[int], start: int, expected: Tensor) -> None:
    """Check the logits through a draft whose second half is wrong, and the rollback after it."""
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
    if streamed := [start for start in starts if start is not None]:
        whole = target.actions(tokens, True)
        assert whole is not None
        for rows in streamed:
            require_same_start(rows, whole)


def _runners_up(logits: Tensor) -> list[int]:
    return logits.topk(min(2, logits.shape[1])).indices[:, -1].tolist()


@dataclass
class ProbeResults:
    """What a first request finds out about a model. Its other sessions need not ask again."""

    is_exact: bool = False
    pass_s: CostCurve | None = None


class TokenPolicy(TokenSession):
    """Speculative decoding for your own model that writes action tokens."""

    batches = False  # a writer has one row

    def __init__(self, start: Start, decoding: str = "exact", *, depth: int | str = DYNAMIC) -> None:
        """Make a policy from `start(observation, task, committed)`, which returns a writer for a request.

        `decoding` is "exact" or "plain". `depth` is the number of tokens to draft in a round, or "dynamic".
        """
        require_choice("decoding for a token policy", decoding, ("exact", "plain"))
        super().__init__(decoding, depth, (*range(1, 257), MAX_BUDGET))
        self.start = start
        self.probe_results = ProbeResults()
        self.drafter = ChunkDrafter(getattr(start, "draft", None))

    def writer_for(self, request: Request) -> Writer:
        return self.start(request.observation, request.task, request.committed)

    def batcher(self, limit: int) -> TokenBatcher:
        return _WriterBatcher(self, 1)

    def reset(self) -> None:
        """Forget the last chunk, which is only ever a draft."""
        self.drafter = ChunkDrafter(self.drafter.trained)
        if reset := getattr(self.start, "reset", None):
            reset()


class _WriterBatcher(TokenBatcher):
    """Runs a writer as a target of one row."""

    _session: TokenPolicy
    _given: np.ndarray | None = None  # the rows so far

    def _admit(self, joining: Sequence[Job]) -> Iterator[Outcome]:
        for job in joining:
            yield from self._start(job)

    def _start(self, job: Job) -> Iterator[Outcome]:
        policy = self._session
        probed = policy.probe_results
        drafter = policy.drafter
        require_instruction(job.request.task)

        def fresh() -> WriterTarget:
            return WriterTarget(policy.writer_for(replace(job.request, committed=None)))

        def pass_s() -> CostCurve:
            probed.pass_s = probed.pass_s or measure_pass_s(fresh())
            return probed.pass_s

        def to_actions(tokens: list[int], done: bool) -> np.ndarray | None:
            if done:
                drafter.earlier = tokens
            return target.actions(tokens, done)

        if not probed.is_exact:
            require_exact(fresh, drafts=policy.decoding == "exact")
            probed.is_exact = True
        self._drafter = policy.steered(drafter, pass_s)
        self._target = target = WriterTarget(policy.writer_for(job.request))
        self._writer = target.writer
        drafter.earlier = drafter.earlier or getattr(target.writer, "guess", ())
        drafter.trained_calls = 0
        growing = GrowingChunk(to_actions, lambda: drafter.trained_calls, lossy=False)
        validate(request := target.request())
        return self._begin(job, SequenceState(0, request), growing)

    def _deliver(self, verified: Verified) -> Iterator[Outcome]:
        for job, chunk in super()._deliver(verified):
            assert isinstance(chunk, Chunk)
            require_same_start(self._given, chunk.actions)
            self._given = chunk.actions.copy()
            yield job, replace(chunk, id=getattr(self._writer, "chunk_id", None))
