"""The executor's side of inference: inline on the virtual clock, else in a thread or elsewhere."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pkgutil import resolve_name
from queue import Empty, SimpleQueue
from typing import Protocol, TypeGuard

from vlachunk.control.answering import answer, serve
from vlachunk.control.background import start_thread
from vlachunk.control.boundary import WrappedPolicy
from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.control.messages import Delivery, Failure, Message, Prepare, Reply
from vlachunk.errors import ChunkError, PolicyError

_ROUNDING_S = 1e-9
_POLL_S = 0.1
READY_TIMEOUT_S = 600.0  # long enough to download and load a model
_NOT_READY = f"The policy was not ready after {READY_TIMEOUT_S:g} s."


class Runner(Protocol):
    def send(self, message: Message) -> None:
        """Replace whatever is in flight, without waiting on the clock."""
        ...

    def receive(self, timeout_s: float = 0.0) -> Reply | None: ...

    def close(self) -> None: ...


def start_runner(policy: WrappedPolicy, clock: Clock) -> Runner:
    if isinstance(clock, VirtualClock):
        return InlineRunner(policy, clock)
    blueprint = policy.hand_over()
    return resolve_name(blueprint.runner)(blueprint) if blueprint else ThreadRunner(policy)


def await_reply(runner: Runner, message_id: int) -> Prepare | Delivery:
    """The next reply to this message, outside a run."""
    while (reply := runner.receive(READY_TIMEOUT_S)) is not None:
        if _answers(reply, message_id):
            return reply
    raise PolicyError(_NOT_READY)


def await_ready(runner: Runner, message: Prepare, is_stopped: Callable[[], bool]) -> None:
    runner.send(message)
    for _ in range(round(READY_TIMEOUT_S / _POLL_S)):
        if is_stopped() or ((reply := runner.receive(_POLL_S)) and _answers(reply, message.id)):
            return
    raise PolicyError(_NOT_READY)


def _answers(reply: Reply, message_id: int) -> TypeGuard[Prepare | Delivery]:
    if isinstance(reply, Failure) and reply.id in (None, message_id):
        raise reply.error
    return reply.id == message_id


class InlineRunner:
    """Holds each delivery back until its stated cost has passed.

    Like a real worker, it sees a new message only between deliveries, and never computes the rest of the old.
    """

    def __init__(self, policy: WrappedPolicy, clock: VirtualClock) -> None:
        self._policy, self._clock = policy, clock
        self._replies: Iterator[Reply] = iter(())
        self._next: Reply | None = None
        self._started_s = self._busy_until_s = clock.now()

    def send(self, message: Message) -> None:
        if isinstance(message, Prepare):
            self._started_s = self._clock.now()
        elif self._started_s <= self._clock.now():  # otherwise the last message had yet to begin
            self._started_s = max(self._clock.now(), self._busy_until_s)
        self._busy_until_s, self._replies = self._started_s, answer(self._policy, message)
        self._restart_depth(message)
        self._compute_next()
        self._restart_depth(message)  # again, since a warm-up teaches it, and only some episodes have one

    def receive(self, timeout_s: float = 0.0) -> Reply | None:
        reply = self._next
        # A crash is never held back, or a newer message could hide it.
        is_timed = isinstance(reply, Delivery) or (
            isinstance(reply, Failure) and isinstance(reply.error, ChunkError)
        )
        if is_timed and self._busy_until_s > self._clock.now() + timeout_s + _ROUNDING_S:
            return None
        self._compute_next()
        return reply

    def close(self) -> None:
        self._replies, self._next = iter(()), None
        self._policy.assume_cost(None)

    def _restart_depth(self, message: Message) -> None:
        """So that an episode repeats on any machine, and after any other."""
        if isinstance(message, Prepare):
            self._policy.assume_cost(self._clock.relative_pass_cost)

    def _compute_next(self) -> None:
        self._next = next(self._replies, None)
        if isinstance(self._next, Delivery):
            self._next = replace(self._next, inference_s=self._clock.cost_s(self._next.chunk))
            self._busy_until_s = self._started_s + self._next.inference_s
        elif isinstance(self._next, Failure) and (spent := getattr(self._next.error, "spent", None)):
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
    def __init__(self, policy: WrappedPolicy) -> None:
        super().__init__()
        start_thread(serve, policy, self._messages, self._replies.put)
