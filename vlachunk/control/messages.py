"""The policy's side of the executor: the messages it answers, wherever it runs."""

import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np

from vlachunk.control.boundary import WrappedPolicy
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


@dataclass(frozen=True)
class Cancel:
    """Ends the request in flight, as any other message would, and asks for nothing."""


@dataclass(frozen=True, eq=False)
class Delivery:
    id: int
    chunk: Chunk
    inference_s: float  # from the start of the request's inference


@dataclass(frozen=True)
class Failure:
    id: int | None  # None if the policy is gone for good
    error: VlachunkError


type Message = Prepare | ChunkRequest | Cancel
type Reply = Prepare | Delivery | Failure


def serve(
    policy: WrappedPolicy, messages: SimpleQueue[Message | None], reply: Callable[[Reply], None]
) -> None:
    """Answer messages until None arrives. A newer message cuts a streaming answer short."""
    while (message := messages.get()) is not None:
        if isinstance(message, ChunkRequest) and not messages.empty():
            continue
        for each in answer(policy, message):
            reply(each)
            if not messages.empty():
                break


def answer(policy: WrappedPolicy, message: Message) -> Iterator[Reply]:
    if isinstance(message, Cancel):
        return
    try:
        if isinstance(message, Prepare):
            if message.task is None:
                policy.load()
            else:
                policy.warm_up(message.task)
                policy.reset()
            yield message
        else:
            started_s = time.perf_counter()
            for chunk in policy.stream(message.observation, message.task, message.committed):
                yield Delivery(message.id, chunk, time.perf_counter() - started_s)
    except BaseException as error:
        if isinstance(error, GeneratorExit | KeyboardInterrupt):
            raise
        yield Failure(message.id, as_vlachunk_error(error))


def as_vlachunk_error(error: BaseException) -> VlachunkError:
    if isinstance(error, VlachunkError):
        return error
    place = traceback.extract_tb(error.__traceback__)[-1]
    wrapped = PolicyError(f"The policy raised {error!r} at {place.filename}, line {place.lineno}.")
    wrapped.__cause__ = error
    return wrapped
