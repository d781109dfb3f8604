"""The VLA as a Policy: an observation in, verified actions out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vlachunk.control.engine import Job
from vlachunk.control.messages import Request
from vlachunk.errors import InputError, require_choice
from vlachunk.models.devices import resolve_place
from vlachunk.models.llama import join
from vlachunk.policies.native.batcher import VlaBatcher
from vlachunk.policies.native.model import PROMPT, VlaModel
from vlachunk.policies.session import ANY_INSTRUCTION, BatchSession, Options
from vlachunk.policies.tokens.session import TokenSession
from vlachunk.speculation.depth import DYNAMIC
from vlachunk.types import (
    DECODINGS,
    Chunk,
    Observation,
    finite_array,
)

DEFAULT_TOLERANCE = 6
_USUAL_BATCH = 16

type FirstGuess = Callable[[Tensor, np.ndarray], list[int]]
"""From features [1, feature_size] and the state [joints], a guess at all of a chunk's tokens."""


class VlaPolicy(TokenSession, BatchSession):
    def __init__(
        self,
        model: VlaModel,
        decoding: str = "exact",
        tolerance: float | None = None,
        first_guess: FirstGuess | None = None,
        depth: int | str = DYNAMIC,
    ) -> None:
        """The first guess defaults to the trained draft's, or without one to standing still."""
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

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        """Yield the chunk each time that more of its steps are verified."""
        return (chunk for _, chunk in self._chunks([Request(0, observation, task, committed)]))

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        """A chunk for each request. They share each pass, and leave it as they finish."""
        asked = enumerate(zip(observations, tasks, strict=True))
        chunks = dict(self._chunks([Request(row, *each, None) for row, each in asked]))
        return [chunks[row] for row in range(len(tasks))]

    def _chunks(self, requests: list[Request]) -> Iterator[tuple[int, Chunk]]:
        joining = [Job(self, each) for each in requests]
        with closing(VlaBatcher(self, len(requests))) as batcher:
            while joining or batcher.running:
                for job, outcome in batcher.advance(joining):
                    if isinstance(outcome, BaseException):
                        raise outcome
                    yield job.request.id, outcome
                joining = []

    @torch.inference_mode()
    def first_guesses(self, features: list[Tensor], states: list[np.ndarray]) -> list[list[int]]:
        """For each request's features [1, feature_size] and state."""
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
        return [
            0 if absolute else tolerance for absolute in config.is_absolute
        ] * config.architecture.chunk_steps


@dataclass(frozen=True)
class _Loaded:
    model: VlaModel
    options: Options

    def session(self) -> VlaPolicy:
        return VlaPolicy(self.model, self.options.decoding, self.options.tolerance, depth=self.options.depth)

    def batcher(self, most: int | None) -> VlaBatcher:
        return VlaBatcher(self.session(), most or _USUAL_BATCH)

    def prepare_to_serve(self) -> str:
        self.model.load_for_any_wording()
        return next(iter(self.model.config.instructions), ANY_INSTRUCTION)


def build(folder: Path, options: Options) -> _Loaded:
    from vlachunk.policies.native.checkpoint import load_checkpoint  # which needs pydantic, unlike the rest

    place = resolve_place(options.device, options.dtype or "float32")
    return _Loaded(VlaModel(load_checkpoint(folder), *place), options)
