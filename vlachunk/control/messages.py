"""The messages between a tick and its policy, wherever that runs, and the session that answers them."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from vlachunk.control.draft import Draft
from vlachunk.errors import ChunkError, PolicyError, VlachunkError
from vlachunk.types import Chunk, ChunkRow, Observation

type RelativeCost = Callable[[int], float]
"""The cost of a pass over so many tokens or rows, in any unit.

For no tokens it is 0 only if nothing is saved by sharing a pass, as where inference is taken to be instant.
"""


@dataclass(frozen=True, eq=False)
class Proposal:
    """A draft's chunk for the policy to audit, from a robot that runs the draft itself."""

    actions: np.ndarray | None  # [rows, joints], in the policy's units. None asks for just the exact chunk
    least_rows: int = 1  # to be accepted, or else the answer is the exact chunk
    is_driving: bool = False  # whether the robot is executing it meanwhile


@dataclass(frozen=True, eq=False)
class Request:
    id: int
    observation: Observation
    task: str
    committed: np.ndarray | None = None
    lead: int = 0  # ticks for which the robot still has actions
    streams: bool = True  # whether to deliver rows before the chunk is complete
    continues: ChunkRow | None = None  # the running chunk, at the observation's tick
    proposal: Proposal | None = None
    executed: int | None = None  # actions by the observation's tick, which lines one chunk up with another


@dataclass(frozen=True)
class Cancel:
    """Ends the request in flight, as any other message would, and asks for nothing."""


@dataclass(frozen=True)
class Reset:
    """Starts an episode. It is answered by `Ready`."""

    id: int
    task: str | None = None  # to warm up on; None only loads the policy
    draft_for: str | None = None  # an instruction, if the robot would run the draft itself
    has_weights: bool = False  # of the draft, from an earlier reply


@dataclass(frozen=True, eq=False)
class Ready:
    id: int
    draft: Draft | None = None


@dataclass(frozen=True, eq=False)
class ChunkUpdate:
    """The rows of a chunk that are final so far."""

    id: int
    chunk: Chunk
    inference_s: float  # from the start of the request's inference, or from its sending to a server
    is_remote: bool = False  # then the next may take much longer, for the network or for other robots


@dataclass(frozen=True)
class Error:
    id: int | None  # None if the policy is gone for good
    error: VlachunkError

    @classmethod
    def of(cls, message_id: int | None, error: BaseException) -> Self:
        """Wrap any exception that a policy raised."""
        if isinstance(error, VlachunkError):
            return cls(message_id, error)
        place = traceback.extract_tb(error.__traceback__)[-1]
        wrapped = PolicyError(f"The policy raised {error!r} at {place.filename}, line {place.lineno}.")
        wrapped.__cause__ = error
        return cls(message_id, wrapped)

    @property
    def is_transient(self) -> bool:
        """Whether the robot should hold and ask again."""
        return isinstance(self.error, ChunkError)


type Message = Request | Cancel | Reset
type Reply = ChunkUpdate | Error | Ready


class Session:
    """What a policy remembers of one robot's episode, such as its last chunk. A subclass gives `answer`."""

    def answer(self, request: Request) -> Iterator[Chunk]:
        """Yield the chunk each time that more of its rows are final. The last one is complete."""
        raise NotImplementedError

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        *_, chunk = self.answer(Request(0, observation, task, committed, streams=False))
        return chunk

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        return self.answer(Request(0, observation, task, committed))

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        """Return a chunk for each request. They share each pass, and none continues an earlier chunk."""
        raise NotImplementedError

    def ready(self, message: Reset) -> Ready:
        """Answer a reset, with a draft for the robot to run if it asked for one and the session has one."""
        return Ready(message.id)

    def reset(self) -> None:
        """Start a new episode."""

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        """Plan by this cost, and not by this machine's. None returns to the machine's."""
