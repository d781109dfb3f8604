"""The VLA as a Policy: an observation in, verified actions out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vlachunk.errors import InputError, require_choice
from vlachunk.models.devices import resolve_place
from vlachunk.policies.native.inputs import read_observation
from vlachunk.policies.native.model import PROMPT, VlaModel
from vlachunk.policies.session import BatchSession, Options
from vlachunk.policies.tokens.session import TokenSession
from vlachunk.speculation.depth import DYNAMIC
from vlachunk.speculation.drafters import Guess, Recycling
from vlachunk.speculation.protocols import Request
from vlachunk.types import (
    DECODINGS,
    Chunk,
    Observation,
    finite_array,
    require_instruction,
)

DEFAULT_TOLERANCE = 6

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
        self._tolerance = self._tolerance_by_position(tolerance)
        self._uses_draft = first_guess is None and model.draft is not None and decoding != "plain"
        self._first_guess = first_guess or (self._draft if self._uses_draft else self.stand_still)

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        """Yield the chunk each time that more of its steps are verified."""
        return (chunk for _, chunk in self._stream_rows([observation], [task], [committed]))

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        """A chunk for each request. They share each pass, and leave it as they finish."""
        chunks = dict(self._stream_rows(observations, tasks, [None] * len(tasks)))
        return [chunks[row] for row in range(len(tasks))]

    def _stream_rows(
        self,
        observations: Sequence[Observation],
        tasks: Sequence[str],
        committed: Sequence[np.ndarray | None],
    ) -> Iterator[tuple[int, Chunk]]:
        config, tokenizer = self.model.config, self.model.tokenizer
        states, encoded, requests = [], [], []
        for observation, task, actions in zip(observations, tasks, committed, strict=True):
            require_instruction(task)
            images, state = read_observation(observation, config)
            forced = self._forced_tokens(actions, state)
            encoded.append(self.model.encode(images, state, task))
            requests.append(
                Request(encoded[-1].prompt, config.chunk_tokens, forced, tolerance=self._tolerance)
            )
            states.append(state)
        features = [each.features for each in encoded]
        guesses = [] if self.decoding == "plain" else list(map(self._first_guess, features, states))
        drafts = int(self._uses_draft)
        if self.decoding == "draft":
            for row, guess in enumerate(guesses):
                yield row, Chunk(tokenizer.decode(guess, states[row]), 0, tuple(guess), (), drafts, True)
            return

        def to_actions(row: int, tokens: list[int], done: bool) -> np.ndarray:
            return tokenizer.decode(tokens, states[row])

        drafter = self._steered(Recycling(Guess(guesses)), lambda: self.model.pass_s)
        with self.model.lend(*encoded) as target:
            yield from self._chunks(target, requests, drafter, to_actions, lambda: drafts)

    def stand_still(self, features: Tensor, state: np.ndarray) -> list[int]:
        config = self.model.config
        resting = np.tile(config.resting_pose(state), (config.architecture.chunk_steps, 1))
        return self.model.tokenizer.encode(resting, state).tolist()

    @torch.inference_mode()
    def _draft(self, features: Tensor, state: np.ndarray) -> list[int]:
        assert self.model.draft is not None
        return self.model.draft.guess(features)[0].tolist()

    def _forced_tokens(self, committed: np.ndarray | None, state: np.ndarray) -> list[int]:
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


def build(folder: Path, options: Options) -> _Loaded:
    from vlachunk.policies.native.checkpoint import load_checkpoint  # which needs pydantic, unlike the rest

    place = resolve_place(options.device, options.dtype or "float32")
    return _Loaded(VlaModel(load_checkpoint(folder), *place), options)
