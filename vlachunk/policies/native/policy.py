"""Our own VLA as a policy: an observation in, verified actions out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlachunk.control.messages import Request
from vlachunk.errors import InputError, require_choice
from vlachunk.models.devices import resolve_device_and_dtype
from vlachunk.models.llama import join
from vlachunk.models.target import LlamaTarget
from vlachunk.observations import finite_array, require_instruction
from vlachunk.policies.engine import ANY_INSTRUCTION, Job, Model, Outcome
from vlachunk.policies.native.model import PROMPT, Embedded, Encoded, VlaModel, read_observation
from vlachunk.policies.options import Options
from vlachunk.policies.tokens.batcher import GrowingChunk, TokenBatcher, TokenSession
from vlachunk.speculation.acceptance import DYNAMIC
from vlachunk.speculation.drafters import Guess, Recycling
from vlachunk.speculation.types import DecodeRequest, SequenceState
from vlachunk.types import DECODINGS, LOSSY_DECODINGS, Chunk, Observation

DEFAULT_TOLERANCE = 6
_USUAL_BATCH = 16

type FirstGuess = Callable[[Tensor, np.ndarray], list[int]]
"""From features [1, feature_size] and the state [joints], a guess at all of a chunk's tokens."""
# A busy batch takes newcomers in groups, which share their encoding and then attend as one block.
_BUSY_ROWS = 4
_PASSES_BETWEEN_JOINS = 3


class VlaPolicy(TokenSession):
    def __init__(
        self,
        model: VlaModel,
        decoding: str = "exact",
        tolerance: float | None = None,
        first_guess: FirstGuess | None = None,
        depth: int | str = DYNAMIC,
    ) -> None:
        """Set up decoding. The first guess defaults to the trained draft's, or else to standing still."""
        require_choice("decoding", decoding, DECODINGS)
        super().__init__(decoding, depth, range(1, len(PROMPT) + model.config.chunk_tokens + 1))
        if decoding == "draft" and model.draft is None:
            raise InputError(
                "This checkpoint has no draft. Run `vlachunk distill`, or decode exact or plain."
            )
        self.model = model
        self.tolerance = self._tolerance_by_position(tolerance)
        self.uses_draft = first_guess is None and model.draft is not None and decoding != "plain"
        self._first_guess = first_guess or self.stand_still

    def batcher(self, limit: int) -> "VlaBatcher":
        return VlaBatcher(self, limit)

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        asked = enumerate(zip(observations, tasks, strict=True))
        chunks = dict(self._chunks([Request(row, *query) for row, query in asked]))
        return [chunks[row] for row in range(len(tasks))]

    @torch.inference_mode()
    def first_guesses(self, features: list[Tensor], states: list[np.ndarray]) -> list[list[int]]:
        """Guess each request's tokens, from its features [1, feature_size] and its state."""
        if self.decoding == "plain":
            return [[] for _ in states]
        if self.uses_draft and self.model.draft:
            return self.model.draft.guess(join(features)).tolist()
        return list(map(self._first_guess, features, states))

    def stand_still(self, features: Tensor, state: np.ndarray) -> list[int]:
        config = self.model.config
        resting = np.tile(config.resting_pose(state), (config.architecture.chunk_steps, 1))
        return self.model.tokenizer.encode(resting, state).tolist()

    def forced_tokens(self, committed: np.ndarray | None, state: np.ndarray) -> list[int]:
        config = self.model.config
        if committed is None:
            return []
        actions = finite_array("`committed`", committed, config.joints, rows=True)
        if not config.force_committed:
            return []
        return self.model.tokenizer.encode(actions[: config.architecture.chunk_steps - 1], state).tolist()

    def _tolerance_by_position(self, tolerance: float | None) -> list[int] | None:
        if self.decoding != "relaxed":
            if tolerance is not None:
                raise InputError(f"A tolerance applies to relaxed decoding only, not to {self.decoding}.")
            return None
        config = self.model.config
        tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
        if not isinstance(tolerance, int | np.integer) or not 0 <= tolerance < config.architecture.bins:
            raise InputError(
                f"The tolerance must be a whole number of bins from 0 to {config.architecture.bins - 1}, "
                f"not {tolerance!r}."
            )
        by_joint = [0 if absolute else tolerance for absolute in config.is_absolute]
        return by_joint * config.architecture.chunk_steps


class _Joiner(NamedTuple):
    job: Job
    embedded: Embedded
    state: np.ndarray
    forced: list[int]


class VlaBatcher(TokenBatcher):
    """Batches our token policy. That remembers nothing, so one `VlaPolicy` serves every job."""

    def __init__(self, policy: VlaPolicy, limit: int) -> None:
        super().__init__(policy, limit)
        self._policy = policy
        self._model = policy.model
        self._guesses: dict[int, Sequence[int]] = {}
        self._lease = ExitStack()
        self._passes_since_joining = 0

    @property
    def room(self) -> int:
        if not isinstance(self._target, LlamaTarget | None):
            return 0  # a fixed-shape target has one row, and is so quick that others do better to wait
        if len(self._rows) >= _BUSY_ROWS and self._passes_since_joining < _PASSES_BETWEEN_JOINS:
            return 0
        return super().room

    def close(self) -> None:
        super().close()
        self._lease.close()

    def _read(self, job: Job) -> _Joiner:
        request = job.request
        require_instruction(request.task)
        images, state = read_observation(request.observation, self._model.config)
        forced = self._policy.forced_tokens(request.committed, state)
        return _Joiner(job, self._model.embed(images, state, request.task), state, forced)

    def _admit(self, joining: Sequence[Job]) -> Iterator[Outcome]:
        joiners = []
        for job in joining:
            try:
                joiners.append(self._read(job))
            except Exception as error:
                yield job, error
        self._passes_since_joining = 1 if joiners else self._passes_since_joining + 1
        if not joiners:
            return
        policy = self._policy
        model = self._model
        encoded = model.encode_all([joiner.embedded for joiner in joiners])
        guesses = policy.first_guesses(
            [inputs.features for inputs in encoded], [joiner.state for joiner in joiners]
        )
        if policy.decoding == "draft":
            for joiner, guess in zip(joiners, guesses, strict=True):
                actions = model.tokenizer.decode(guess, joiner.state)
                yield joiner.job, Chunk(actions, 0, tuple(guess), (), int(policy.uses_draft), True)
            return
        free = (row for row in count() if row not in self._rows)
        rows = [next(free) for _ in joiners]
        self._assign_rows(rows, encoded)
        for row, joiner, inputs, guess in zip(rows, joiners, encoded, guesses, strict=True):
            budget = model.config.chunk_tokens
            request = DecodeRequest(inputs.prompt, budget, joiner.forced, tolerance=policy.tolerance)
            self._guesses[row] = guess
            yield from self._begin(joiner.job, SequenceState(row, request), self._new_chunk(joiner.state))

    def _assign_rows(self, rows: list[int], encoded: list[Encoded]) -> None:
        if isinstance(target := self._target, LlamaTarget):
            for row, context in zip(rows, self._model.contexts(encoded), strict=True):
                target.reuse(row, context)
        else:
            self._drafter = self._policy.steered(Recycling(Guess(self._guesses)), lambda: self._model.pass_s)
            self._target = self._lease.enter_context(self._model.borrow_target(*encoded))

    def _new_chunk(self, state: np.ndarray) -> GrowingChunk:
        policy = self._policy
        decode = self._model.tokenizer.decode
        is_lossy = policy.decoding in LOSSY_DECODINGS
        return GrowingChunk(lambda tokens, _: decode(tokens, state), lambda: int(policy.uses_draft), is_lossy)


@dataclass(frozen=True)
class _Loaded(Model):
    model: VlaModel
    options: Options

    def session(self) -> VlaPolicy:
        return VlaPolicy(self.model, self.options.decoding, self.options.tolerance, depth=self.options.depth)

    def batcher(self, limit: int | None) -> VlaBatcher:
        return self.session().batcher(limit or _USUAL_BATCH)

    def prepare_to_serve(self) -> str:
        self.model.load_for_any_wording()
        return next(iter(self.model.config.instructions), ANY_INSTRUCTION)


def load_native(folder: Path, options: Options) -> _Loaded:
    from vlachunk.policies.native.checkpoint import load_checkpoint  # which needs pydantic, unlike the rest

    place = resolve_device_and_dtype(options.device, options.dtype or "float32")
    return _Loaded(VlaModel(load_checkpoint(folder), *place), options)
