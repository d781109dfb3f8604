"""A model holds the weights. A session holds one robot's episode: its last chunk, RTC's prefix, guesses."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from vlachunk.control.draft import Draft
from vlachunk.control.engine import Batcher
from vlachunk.control.messages import Request
from vlachunk.errors import InputError
from vlachunk.types import LOSSY_DECODINGS, Chunk, Observation

ANY_INSTRUCTION = "Pick up the cup."

type RelativeCost = Callable[[int], float]
"""The cost of a pass over so many tokens or rows, in any unit."""


@dataclass(frozen=True)
class Options:
    """As `load_policy` takes them."""

    decoding: str = "exact"
    tolerance: float | None = None
    device: str | None = None
    dtype: str | None = None
    depth: int | str = "dynamic"
    trust_remote_code: bool = False
    refresh: int | None = None
    flow_steps: int | None = None

    @property
    def is_lossy(self) -> bool:
        is_drafted = self.decoding in LOSSY_DECODINGS and self.tolerance != 0
        return is_drafted or self.flow_steps is not None


class Session:
    """A subclass gives `stream`."""

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        """Yield the chunk each time that more of its steps are final."""
        raise NotImplementedError

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        return deque(self.stream(observation, task, committed), maxlen=1)[0]

    def draft_for(self, task: str, with_weights: bool) -> Draft | None:
        """One for the robot to run itself, if this session would audit it."""
        return None

    def audit(self, request: Request) -> Iterator[Chunk]:
        """As `stream`, for a request with a proposal. The first chunk's round is the verdict."""
        raise InputError("This policy audits no draft.")

    def reset(self) -> None:
        """Start a new episode."""

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        """Plan by this cost, and not by this machine's. None returns to the machine's."""


class BatchSession(Session):
    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        """A chunk for each request. They share each pass, and none continues an earlier chunk."""
        raise NotImplementedError


class Model(Protocol):
    def session(self) -> Session:
        """A new one, on the same weights."""
        ...

    def batcher(self, most: int | None) -> Batcher:
        """Lets up to `most` sessions' requests share a pass. None leaves that number to the model."""
        ...

    def prepare_to_serve(self) -> str:
        """Load whatever a later request would make others wait for. Returns an instruction to warm up on."""
        ...
