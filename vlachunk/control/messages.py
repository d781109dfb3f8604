"""The messages between an executor and its policy, wherever that runs."""

import traceback
from dataclasses import dataclass

import numpy as np

from vlachunk.errors import PolicyError, VlachunkError
from vlachunk.types import Chunk, Observation


@dataclass(frozen=True)
class Prepare:
    """Starts an episode. The policy's side echoes it when it is ready."""

    id: int
    task: str | None  # to warm up on; None only loads the policy


@dataclass(frozen=True, eq=False)
class ChunkRequest:
    id: int
    observation: Observation
    task: str
    committed: np.ndarray | None
    lead: int = 0  # ticks for which the robot still has actions
    streams: bool = True  # whether to deliver rows before the chunk is complete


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


type Message = Prepare | ChunkRequest | Cancel
type Reply = Prepare | Delivery | Failure


def as_vlachunk_error(error: BaseException) -> VlachunkError:
    if isinstance(error, VlachunkError):
        return error
    place = traceback.extract_tb(error.__traceback__)[-1]
    wrapped = PolicyError(f"The policy raised {error!r} at {place.filename}, line {place.lineno}.")
    wrapped.__cause__ = error
    return wrapped
