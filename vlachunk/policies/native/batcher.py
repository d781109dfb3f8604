"""Requests to our own VLA that share each pass. They join and leave between passes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vlachunk.control.engine import Job, Outcome
from vlachunk.models.target import LlamaTarget
from vlachunk.policies.native.inputs import read_observation
from vlachunk.policies.native.model import Embedded, Encoded
from vlachunk.policies.tokens.session import GrowingChunk
from vlachunk.speculation.drafters import Guess, Recycling
from vlachunk.speculation.loop import Verified, begin, run_round
from vlachunk.speculation.protocols import DecodeRequest, Drafter, SequenceState, Target
from vlachunk.types import LOSSY_DECODINGS, Chunk, require_instruction

if TYPE_CHECKING:
    from vlachunk.policies.native.vla import VlaPolicy

# A busy batch takes newcomers in groups, which share their encoding and then attend as one block.
_BUSY_ROWS, _PASSES_BETWEEN_JOINS = 4, 3


class _Joiner(NamedTuple):
    job: Job
    embedded: Embedded
    state: np.ndarray
    forced: list[int]


class _Row(NamedTuple):
    job: Job
    sequence: SequenceState
    chunk: GrowingChunk


class VlaBatcher:
    """This policy remembers nothing of an episode, so one `VlaPolicy` stands for every job's session."""

    def __init__(self, policy: "VlaPolicy", most: int) -> None:
        self._policy, self._model, self._most = policy, policy.model, most
        self.running: dict[Job, int] = {}  # its row
        self._rows: dict[int, _Row] = {}
        self._guesses: dict[int, Sequence[int]] = {}
        self._drafter: Drafter | None = None
        self._target: Target | None = None
        self._lease, self._passes_since_joining = ExitStack(), 0

    @property
    def room(self) -> int:
        if not isinstance(self._target, LlamaTarget | None):
            return 0  # a fixed-shape target has one row, and is so quick that others do better to wait
        if len(self._rows) >= _BUSY_ROWS and self._passes_since_joining < _PASSES_BETWEEN_JOINS:
            return 0
        return self._most - len(self._rows)

    def advance(self, joining: Sequence[Job]) -> Iterator[Outcome]:
        joiners = []
        for job in joining:
            try:
                joiners.append(self._read(job))
            except Exception as error:
                yield job, error
        if joiners:
            yield from self._admit(joiners)
        self._passes_since_joining = 1 if joiners else self._passes_since_joining + 1
        if self._target:
            active = sorted((row.sequence for row in self._rows.values()), key=attrgetter("row"))
            for verified in run_round(self._target, active, self._drafter, self._policy.depth_limits):
                yield from self._deliver(verified)

    def drop(self, job: Job) -> None:
        if job in self.running:
            del self._rows[self.running.pop(job)]
        if not self._rows:
            self.close()

    def close(self) -> None:
        self._target = None
        self._lease.close()

    def _read(self, job: Job) -> _Joiner:
        request = job.request
        require_instruction(request.task)
        images, state = read_observation(request.observation, self._model.config)
        forced = self._policy.forced_tokens(request.committed, state)
        return _Joiner(job, self._model.embed(images, state, request.task), state, forced)

    def _admit(self, joiners: list[_Joiner]) -> Iterator[Outcome]:
        policy, model = self._policy, self._model
        encoded = model.encode_all([each.embedded for each in joiners])
        guesses = policy.first_guesses([each.features for each in encoded], [each.state for each in joiners])
        if policy.decoding == "draft":
            for joiner, guess in zip(joiners, guesses, strict=True):
                actions = model.tokenizer.decode(guess, joiner.state)
                yield joiner.job, Chunk(actions, 0, tuple(guess), (), int(policy.uses_draft), True)
            return
        free = (row for row in count() if row not in self._rows)
        rows = [next(free) for _ in joiners]
        target, begun = self._seat(rows, encoded), []
        for row, joiner, each, guess in zip(rows, joiners, encoded, guesses, strict=True):
            request = DecodeRequest(
                each.prompt, model.config.chunk_tokens, joiner.forced, tolerance=policy.tolerance
            )
            self._rows[row] = _Row(joiner.job, SequenceState(row, request), self._new_chunk(joiner.state))
            self.running[joiner.job], self._guesses[row] = row, guess
            begun += begin(target, self._rows[row].sequence)
        for verified in begun:
            yield from self._deliver(verified)

    def _seat(self, rows: list[int], encoded: list[Encoded]) -> Target:
        if isinstance(target := self._target, LlamaTarget):
            for row, context in zip(rows, self._model.contexts(encoded), strict=True):
                target.reuse(row, context)
            return target
        self._drafter = self._policy.steered(Recycling(Guess(self._guesses)), lambda: self._model.pass_s)
        self._target = self._lease.enter_context(self._model.lend(*encoded))
        return self._target

    def _new_chunk(self, state: np.ndarray) -> GrowingChunk:
        policy, decode = self._policy, self._model.tokenizer.decode
        is_lossy = policy.decoding in LOSSY_DECODINGS
        return GrowingChunk(lambda tokens, _: decode(tokens, state), lambda: int(policy.uses_draft), is_lossy)

    def _deliver(self, verified: Verified) -> Iterator[Outcome]:
        job, _, growing = self._rows[verified.row]
        if verified.done:
            self.drop(job)
        if chunk := growing.add(verified):
            yield job, chunk
