"""Runners, which take a policy's messages to where it runs: inline on the virtual clock, or in a thread.

Only here is a user's own policy asked what else it has.
"""

import inspect
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from queue import Empty, SimpleQueue
from threading import Thread, current_thread
from typing import Any, Protocol

import numpy as np

from vlachunk.control.background import start_thread
from vlachunk.control.clocks import VirtualClock
from vlachunk.control.messages import (
    Cancel,
    ChunkUpdate,
    Error,
    Message,
    RelativeCost,
    Reply,
    Request,
    Reset,
    Session,
)
from vlachunk.errors import InputError, PolicyError
from vlachunk.files import Fields
from vlachunk.spec import MAX_CHUNK_STEPS, PolicySpec
from vlachunk.types import Chunk, Observation, Policy

_ROUNDING_S = 1e-9
_POLL_S = 0.1
READY_TIMEOUT_S = 600.0  # long enough to download and load a model
_MAX_REQUESTS = 7
_STUCK_CALL_TIMEOUT_S = 2.0
_closed_threads: dict[Thread, object] = {}  # that may still be in a call, and the object that they call
_TIMING_S = 2.0


class Runner(Protocol):
    def send(self, message: Message) -> None:
        """Replace whatever is in flight, without waiting on the clock."""
        ...

    def receive(self, timeout_s: float = 0.0) -> Reply | None: ...

    def close(self) -> None: ...


class BasePolicy:
    """A policy that the control loop can run. Its `spec` has its joints, cameras, ranges and rate."""

    spec: PolicySpec
    batches = False  # whether it has `predict_batch`
    reset_started_s = math.inf  # on the monotonic clock, while its session's `reset` is running

    @cached_property
    def session(self) -> Session:
        """The session in this process. Its first use loads the weights."""
        return self._open_session()

    def predict(self, observation: Observation, task: str = "", committed: np.ndarray | None = None) -> Chunk:
        """Return a chunk. `committed`, float32 [ticks, joints], is what the robot executes meanwhile."""
        return self.session.predict(observation, task, committed)

    def stream(
        self, observation: Observation, task: str = "", committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        """Yield the chunk each time that more of its rows are final. The last one is complete."""
        return self.session.stream(observation, task, committed)

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        """Return a chunk for each observation. They share each pass of the model."""
        if not self.batches:
            raise InputError("This policy, as it decodes here, takes one request at a time.")
        if len(observations) != len(tasks):
            raise InputError(f"There are {len(observations)} observations, but {len(tasks)} tasks.")
        return self.session.predict_batch(observations, tasks) if len(tasks) else []

    def reset(self) -> None:
        """Forget the last episode."""
        if "session" in vars(self):
            self.session.reset()

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        if pass_cost or "session" in vars(self):
            self.session.assume_cost(pass_cost)

    def warm_up(self, task: str) -> None:
        """Pay the first call's costs before the clock runs."""

    def describe_weights(self) -> Fields:
        """Describe the weights and the decoding, for a trace."""
        return {"policy": type(self).__qualname__}

    def make_runner(self) -> Runner:
        return ThreadRunner(self, self)

    def _open_session(self) -> Session:
        raise NotImplementedError


class UserPolicy(BasePolicy):
    """Wraps any object with `predict` and `reset`. That may declare `joints`, `cameras` and `rate_hz`."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.session = _UserSession(policy)
        self.batches = hasattr(policy, "predict_batch") and getattr(policy, "batches", True)
        spec = getattr(policy, "spec", None)
        joints, cameras, rate_hz = (getattr(policy, name, None) for name in ("joints", "cameras", "rate_hz"))
        declared = PolicySpec(action_keys=list(joints or ()) or None, cameras=cameras or {}, rate_hz=rate_hz)
        self.spec = spec if isinstance(spec, PolicySpec) else declared

    def warm_up(self, task: str) -> None:
        if hasattr(self._policy, "warm_up"):
            self._policy.warm_up(task)

    def describe_weights(self) -> Fields:
        return {"policy": type(self._policy).__qualname__}

    def make_runner(self) -> Runner:
        return ThreadRunner(self, self._policy)


class _UserSession(Session):
    def __init__(self, policy: Any) -> None:
        self._policy = policy

    def answer(self, request: Request) -> Iterator[Chunk]:
        stream = getattr(self._policy, "stream", None)
        method = stream or self._policy.predict
        parameters = inspect.signature(method).parameters.values()
        is_taken = any(
            parameter.name == "committed" or parameter.kind is parameter.VAR_KEYWORD
            for parameter in parameters
        )
        committed = {"committed": request.committed} if is_taken else {}
        result = method(request.observation, request.task, **committed)
        chunk = None
        for chunk in map(_require_chunk, result if stream else [result]):
            yield chunk
        if chunk is None:
            raise PolicyError("The policy's `stream` yielded no chunk.")
        if not chunk.complete:
            yield replace(chunk, complete=True)

    def predict_batch(self, observations: Sequence[Observation], tasks: Sequence[str]) -> list[Chunk]:
        chunks = self._policy.predict_batch(observations, tasks)
        return [replace(_require_chunk(chunk), complete=True) for chunk in chunks]

    def reset(self) -> None:
        self._policy.reset()

    def assume_cost(self, pass_cost: RelativeCost | None) -> None:
        if hasattr(self._policy, "assume_cost"):
            self._policy.assume_cost(pass_cost)


def _require_chunk(given: object) -> Chunk:
    if not isinstance(given, Chunk):
        raise PolicyError(f"The policy returned {type(given).__name__}, not a vlachunk.Chunk with `actions`.")
    return given


def as_policy(given: Policy) -> BasePolicy:
    if not all(callable(getattr(given, name, None)) for name in ("predict", "reset")):
        raise InputError(
            f"A policy needs `predict` and `reset`, as one from load_policy has, unlike {given!r}."
        )
    return given if isinstance(given, BasePolicy) else UserPolicy(given)


def respond(policy: BasePolicy, message: Message) -> Iterator[Reply]:
    if isinstance(message, Cancel):
        return
    started_s = time.perf_counter()
    try:
        session = policy.session
        if isinstance(message, Request):
            for chunk in session.answer(message):
                yield ChunkUpdate(message.id, chunk, time.perf_counter() - started_s)
            return
        if message.task is not None:
            policy.warm_up(message.task)
            policy.reset_started_s = time.monotonic()
            try:
                session.reset()
            finally:
                policy.reset_started_s = math.inf
        yield session.ready(message)
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # even an exit, as a user's policy may call for
        yield Error.of(message.id, error)


def serve(policy: BasePolicy, messages: SimpleQueue[Message | None], reply: Callable[[Reply], None]) -> None:
    """Answer messages until None arrives. A newer message cuts a streaming answer short."""
    while (message := messages.get()) is not None:
        if isinstance(message, Request) and not messages.empty():
            continue
        for response in respond(policy, message):
            reply(response)
            if not messages.empty():
                break


def await_reply(
    runner: Runner, message_id: int, is_stopped: Callable[[], bool] = lambda: False
) -> Reply | None:
    """Wait for the next reply to a message, outside a run. Raise it if it is an error."""
    for _ in range(round(READY_TIMEOUT_S / _POLL_S)):
        if is_stopped():
            return None
        reply = runner.receive(_POLL_S)
        if isinstance(reply, Error) and reply.id in (None, message_id):
            raise reply.error
        if reply and reply.id == message_id:
            return reply
    raise PolicyError(f"The policy was not ready after {READY_TIMEOUT_S:g} s.")


class InlineRunner:
    """Runs a policy on the virtual clock, and holds each delivery back until its cost has passed.

    Like a real worker, it sees a new message only between deliveries, and never computes the rest of the old.
    """

    def __init__(self, policy: BasePolicy, clock: VirtualClock) -> None:
        self._policy = policy
        self._clock = clock
        self._replies: Iterator[Reply] = iter(())
        self._next: Reply | None = None
        self._started_s = self._busy_until_s = clock.now()

    def send(self, message: Message) -> None:
        if isinstance(message, Reset):
            self._started_s = self._clock.now()
        elif self._started_s <= self._clock.now():  # otherwise the last message had yet to begin
            self._started_s = max(self._clock.now(), self._busy_until_s)
        self._busy_until_s = self._started_s
        self._replies = respond(self._policy, message)
        self._restart_depth(message)
        self._compute_next()
        self._restart_depth(message)  # again, since a warm-up teaches it, and only some episodes have one

    def receive(self, timeout_s: float = 0.0) -> Reply | None:
        reply = self._next
        # A crash is never held back, or a newer message could hide it. Nor is a reply outside a run.
        is_timed = isinstance(reply, ChunkUpdate) or (isinstance(reply, Error) and reply.is_transient)
        if is_timed and not timeout_s and self._busy_until_s > self._clock.now() + _ROUNDING_S:
            return None
        self._compute_next()
        return reply

    def close(self) -> None:
        self._replies = iter(())
        self._next = None
        self._policy.assume_cost(None)

    def _restart_depth(self, message: Message) -> None:
        """Forget what dynamic depth has learnt, so that an episode repeats on any machine, in any order."""
        if isinstance(message, Reset):
            self._policy.assume_cost(self._clock.relative_pass_cost)

    def _compute_next(self) -> None:
        self._next = next(self._replies, None)
        if isinstance(self._next, ChunkUpdate):
            self._next = replace(self._next, inference_s=self._clock.cost_s(self._next.chunk))
            self._busy_until_s = self._started_s + self._next.inference_s
        elif isinstance(self._next, Error) and (spent := getattr(self._next.error, "spent", None)):
            self._busy_until_s = self._started_s + self._clock.cost_s(spent)


class QueueRunner:
    def __init__(self) -> None:
        self._messages: SimpleQueue[Message | None] = SimpleQueue()
        self._replies: SimpleQueue[Reply] = SimpleQueue()

    def send(self, message: Message) -> None:
        self._messages.put(message)

    def receive(self, timeout_s: float = 0.0) -> Reply | None:
        if not timeout_s and self._replies.empty():
            return None
        try:
            return self._replies.get(timeout=timeout_s)
        except Empty:
            return None

    def close(self) -> None:
        self._messages.put(None)


class ThreadRunner(QueueRunner):
    """Runs a policy in a thread. A thread cannot be killed, so a new one waits for the last to return."""

    def __init__(self, policy: BasePolicy, called: object) -> None:
        """Start the thread. `called` is the user's own object, which may outlast its wrapper."""
        super().__init__()
        self._called = called
        earlier = [thread for thread, other in list(_closed_threads.items()) if other is called]
        self._thread = start_thread(self._serve, policy, earlier)

    def close(self) -> None:
        super().close()
        _closed_threads[self._thread] = self._called
        if not self._thread.is_alive():
            _closed_threads.pop(self._thread, None)

    def _serve(self, policy: BasePolicy, earlier: list[Thread]) -> None:
        try:
            for thread in earlier:
                thread.join(_STUCK_CALL_TIMEOUT_S)
                if thread.is_alive():
                    stuck = PolicyError("The policy has still not returned from an earlier call.")
                    return self._replies.put(Error(None, stuck))
            serve(policy, self._messages, self._replies.put)
        finally:
            _closed_threads.pop(current_thread(), None)


def time_request(runner: Runner, ids: Iterator[int], spec: PolicySpec, task: str) -> list[ChunkUpdate]:
    """Time a few requests, and return the deliveries of the median one. It may raise a ChunkError."""
    answers: list[list[ChunkUpdate]] = []
    while len(answers) < _MAX_REQUESTS and sum(updates[-1].inference_s for updates in answers) < _TIMING_S:
        # It says how far the robot has come, as the control loop does, or an ensemble would give one row.
        request = Request(next(ids), spec.dummy_observation(), task, executed=len(answers) * MAX_CHUNK_STEPS)
        runner.send(request)
        deliveries: list[ChunkUpdate] = []
        answers.append(deliveries)
        while not deliveries or not deliveries[-1].chunk.complete:
            if isinstance(reply := await_reply(runner, request.id), ChunkUpdate):
                deliveries.append(reply)
    # A robot must also outlast the chunks that are not drafted.
    answers = [updates for updates in answers if not updates[-1].chunk.drafted] or answers
    return sorted(answers, key=lambda updates: updates[-1].inference_s)[len(answers) // 2]


def describe_keeping_up(deliveries: Sequence[ChunkUpdate], fps: float, max_age_s: float) -> str:
    """Say whether a request's rows arrive in time to cover their own latency and the next request's."""
    seconds = deliveries[-1].inference_s
    steps = len(deliveries[-1].chunk.actions)
    facts = f"a chunk of {steps} steps takes {1000 * seconds:.0f} ms, and lasts {1000 * steps / fps:.0f} ms"
    usable_rows = [min(len(delivery.chunk.actions), max_age_s * fps) for delivery in deliveries]
    waited_ticks = [math.ceil(delivery.inference_s * fps) for delivery in deliveries]
    if any(2 * ticks <= rows for ticks, rows in zip(waited_ticks, usable_rows, strict=True)):
        return f"This machine keeps up at {fps:g} Hz: {facts}."
    expires = deliveries[0].inference_s >= max_age_s
    expiring = f"Every action would expire, at the given limit of {max_age_s:g} s"
    result = expiring if expires else "The robot will hold between chunks"
    return f"This machine cannot keep up at {fps:g} Hz: {facts}. {result}."
