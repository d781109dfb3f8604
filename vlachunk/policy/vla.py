"""The VLA as a Policy: an observation in, verified actions out."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from vlachunk.errors import InputError, require_choice
from vlachunk.policy.model import PROMPT, VlaModel
from vlachunk.policy.observations import read_observation
from vlachunk.speculation.costs import CostCurve
from vlachunk.speculation.depth import DYNAMIC, DynamicDepth, require_depth
from vlachunk.speculation.drafters import Guess, Recycling
from vlachunk.speculation.loop import decode
from vlachunk.speculation.protocols import Drafter, Request
from vlachunk.types import (
    DECODINGS,
    LOSSY_DECODINGS,
    Chunk,
    Observation,
    Round,
    finite_array,
    require_instruction,
)

DEFAULT_TOLERANCE = 6

type FirstGuess = Callable[[Tensor, np.ndarray], list[int]]
"""From features [1, feature_size] and the state [joints], a guess at all of a chunk's tokens."""


class VlaPolicy:
    def __init__(
        self,
        model: VlaModel,
        decoding: str = "exact",
        tolerance: int | None = None,
        first_guess: FirstGuess | None = None,
        depth: int | str = DYNAMIC,
    ) -> None:
        """The first guess defaults to the trained draft's, or without one to standing still."""
        require_choice("decoding", decoding, DECODINGS)
        require_depth(depth)
        if decoding == "draft" and model.draft is None:
            raise InputError(
                "This checkpoint has no draft. Run `vlachunk distill`, or decode exact or plain."
            )
        self.model, self.decoding = model, decoding
        self._tolerance = self._tolerance_by_position(tolerance)
        self._uses_draft = first_guess is None and model.draft is not None and decoding != "plain"
        self._first_guess = first_guess or (self._draft if self._uses_draft else self.stand_still)
        self._depth = depth if isinstance(depth, int) else model.config.chunk_tokens
        # Relaxed tokens depend on the depth, and must not depend on the machine's speed or on past chunks.
        self._adapts = depth == DYNAMIC and decoding == "exact"
        self._dynamic: DynamicDepth | None = None

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        return deque(self.stream(observation, task, committed), maxlen=1)[0]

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
        config, tokenizer, joints = self.model.config, self.model.tokenizer, len(self.model.config.joints)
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
        lossy, drafts = self.decoding in LOSSY_DECODINGS, int(self._uses_draft)
        if self.decoding == "draft":
            for row, guess in enumerate(guesses):
                yield row, Chunk(tokenizer.decode(guess, states[row]), 0, tuple(guess), (), drafts, lossy)
            return

        drafter = self._drafter(guesses) if guesses else None
        written: list[tuple[list[int], list[Round]]] = [([], []) for _ in requests]
        with self.model.lend(*encoded) as target:
            for verified in decode(target, requests, drafter, self._depth):
                row, (tokens, rounds) = verified.row, written[verified.row]
                steps_before = len(tokens) // joints
                tokens += verified.tokens
                if verified.scored:
                    rounds.append(Round(verified.scored, verified.drafted, verified.accepted))
                if len(tokens) // joints > steps_before:
                    rows, done = tokenizer.decode(tokens, states[row]), verified.done
                    yield row, Chunk(rows, len(rounds), tuple(tokens), tuple(rounds), drafts, lossy, done)

    def reset(self) -> None:
        """Nothing to forget: a chunk's actions depend on its request alone."""

    def assume_cost(self, pass_cost: Callable[[int], float] | None) -> None:
        """Choose depth afresh, from this cost of a pass over n tokens, or for None from the measured one."""
        counts = tuple(range(1, len(PROMPT) + self.model.config.chunk_tokens + 1))
        self._dynamic = DynamicDepth(CostCurve(counts, tuple(map(pass_cost, counts)))) if pass_cost else None

    def stand_still(self, features: Tensor, state: np.ndarray) -> list[int]:
        config = self.model.config
        resting = np.tile(config.resting_pose(state), (config.architecture.chunk_steps, 1))
        return self.model.tokenizer.encode(resting, state).tolist()

    @torch.inference_mode()
    def _draft(self, features: Tensor, state: np.ndarray) -> list[int]:
        assert self.model.draft is not None
        return self.model.draft.guess(features)[0].tolist()

    def _drafter(self, guesses: list[list[int]]) -> Drafter:
        drafter = Recycling(Guess(guesses))
        if not self._adapts:
            return drafter
        self._dynamic = self._dynamic or DynamicDepth(self.model.pass_s)
        return self._dynamic.steering(drafter)

    def _forced_tokens(self, committed: np.ndarray | None, state: np.ndarray) -> list[int]:
        config = self.model.config
        if committed is None:
            return []
        actions = finite_array("`committed`", committed, config.joints, rows=True)
        if not config.force_committed:
            return []
        return self.model.tokenizer.encode(actions[: config.architecture.chunk_steps - 1], state).tolist()

    def _tolerance_by_position(self, tolerance: int | None) -> list[int] | None:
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
