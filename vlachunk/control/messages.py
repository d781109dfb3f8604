"""The messages between an executor and its policy, wherever that runs."""

import traceback
from dataclasses import dataclass
from typing import Self

import numpy as np

from vlachunk.control.draft import Draft
from vlachunk.errors import PolicyError, VlachunkError
from vlachunk.types import Chunk, ChunkRow, Committed, Observation


@dataclass(frozen=True)
class Prepare:
    """Starts an episode. The policy's side echoes it when it is ready."""

    id: int
    task: str | None  # to warm up on; None only loads the policy
    wants_draft: bool = False
    has_weights: bool = False  # of the draft, from an earlier reply
    draft: Draft | None = None  # in the reply


@dataclass(frozen=True, eq=False)
class Proposal:
    """From a robot that runs the draft itself: the draft's chunk for a request's observation."""

    actions: (
        np.ndarray | None
    )  # [rows, joints], in the policy's own units. None asks for just the exact chunk
    least_rows: int = 1  # to be accepted, or else the answer is the exact chunk
    is_driving: bool = False  # whether the robot is executing it meanwhile


@dataclass(frozen=True, eq=False)
class Request:
    id: int
    observation: Observation
    task: str
    committed: np.ndarray | None
    lead: int = 0  # ticks for which the robot still has actions
    streams: bool = True  # whether to deliver rows before the chunk is complete
    continues: ChunkRow | None = None  # the running chunk, at the observation's tick
    proposal: Proposal | None = None

    @classmethod
    def of(cls, observation: Observation, task: str, committed: np.ndarray | None, streams: bool) -> Self:
        """From a policy's arguments."""
        continues = committed.continues if isinstance(committed, Committed) else None
        return cls(0, observation, task, committed, streams=streams, continues=continues)

    @property
    def arguments(self) -> tuple[Observation, str, np.ndarray | None]:
        """For a policy's `predict` or `stream`."""
        if not self.continues or self.committed is None:
            return self.observation, self.task, self.committed
        committed = self.committed.view(Committed)
        committed.continues = self.continues
        return self.observation, self.task, committed


@dataclass(frozen=True)
class Cancel:
    """Ends the request in flight, as any other message would, and asks for nothing."""


@dataclass(frozen=True, eq=False)
class Delivery:
    id: int
    chunk: Chunk
    inference_s: float  # from the start of the request's inference, or from its sending to a server
    is_remote: bool = False  # then the next may take much longer, for the network or for other robots


@dataclass(frozen=True)
class Failure:
    id: int | None  # None if the policy is gone for good
    error: VlachunkError


type Message = Prepare | Request | Cancel
type Reply = Prepare | Delivery | Failure


def as_vlachunk_error(error: BaseException) -> VlachunkError:
    if isinstance(error, VlachunkError):
        return error
    place = traceback.extract_tb(error.__traceback__)[-1]
    wrapped = PolicyError(f"The policy raised {error!r} at {place.filename}, line {place.lineno}.")
    wrapped.__cause__ = error
    return wrapped
