"""The policy's side of the executor: the messages it answers, wherever it runs."""

import inspect
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any

import numpy as np

from vlachunk.errors import PolicyError, VlachunkError
from vlachunk.types import Chunk, Observation, Policy


@dataclass(frozen=True)
class Prepare:
    """Starts an episode. The policy's side echoes it when it is ready."""

    id: int
    task: str


@dataclass(frozen=True, eq=False)
class Request:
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


type Order = Prepare | Request | Cancel
type Reply = Prepare | Delivery | Failure


def serve(policy: Policy, orders: SimpleQueue[Order | None], reply: Callable[[Reply], None]) -> None:
    """Answer orders until None arrives. A newer order cuts a streaming answer short."""
    while (order := orders.get()) is not None:
        if isinstance(order, Request) and not orders.empty():
            continue
        for message in answer(policy, order):
            reply(message)
            if not orders.empty():
                break


def answer(policy: Policy, order: Order) -> Iterator[Reply]:
    if isinstance(order, Cancel):
        return
    try:
        if isinstance(order, Prepare):
            if warm_up := getattr(policy, "warm_up", None):
                warm_up(order.task)
            policy.reset()
            yield order
        else:
            started_s = time.perf_counter()
            for chunk in growing_chunks(policy, order):
                yield Delivery(order.id, chunk, time.perf_counter() - started_s)
    except BaseException as error:
        if isinstance(error, GeneratorExit | KeyboardInterrupt):
            raise
        yield Failure(order.id, as_vlachunk_error(error))


def as_vlachunk_error(error: BaseException) -> VlachunkError:
    if isinstance(error, VlachunkError):
        return error
    place = traceback.extract_tb(error.__traceback__)[-1]
    wrapped = PolicyError(f"The policy raised {error!r} at {place.filename}, line {place.lineno}.")
    wrapped.__cause__ = error
    return wrapped


def growing_chunks(policy: Policy, request: Request) -> Iterator[Chunk]:
    """The policy's growing chunk, which always ends complete."""
    stream = getattr(policy, "stream", None)
    method: Callable[..., Any] = stream or policy.predict
    parameters = inspect.signature(method).parameters.values()
    takes_committed = any(each.name == "committed" or each.kind is each.VAR_KEYWORD for each in parameters)
    result = method(
        request.observation, request.task, **({"committed": request.committed} if takes_committed else {})
    )
    chunk = None
    for given in result if stream else [result]:
        if not hasattr(given, "actions"):
            raise PolicyError(
                f"The policy returned {type(given).__name__}, not a vlachunk.Chunk with `actions`."
            )
        chunk = given if isinstance(given, Chunk) else Chunk(given.actions, getattr(given, "passes", 1))
        yield chunk
    if chunk is None:
        raise PolicyError("The policy's `stream` yielded no chunk.")
    if not chunk.complete:
        yield replace(chunk, complete=True)
