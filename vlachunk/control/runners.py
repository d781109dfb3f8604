"""The executor's side of inference: inline on the virtual clock, else in a thread or a process."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from threading import Thread
from typing import IO, Protocol

from vlachunk.control.boundary import Blueprint, WrappedPolicy
from vlachunk.control.children import await_exit, start_child
from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.control.serving import Delivery, Failure, Order, Prepare, Reply, answer, serve
from vlachunk.control.wire import read_messages, write_message
from vlachunk.errors import ChunkError, PolicyError

_ROUNDING_S = 1e-9
_READY_TIMEOUT_S = 600.0  # long enough to download and load a model


class Runner(Protocol):
    def send(self, order: Order) -> None:
        """Replace whatever is in flight, without waiting on the clock."""
        ...

    def receive(self, timeout_s: float = 0.0) -> Reply | None: ...

    def close(self) -> None: ...


def start_runner(policy: WrappedPolicy, clock: Clock) -> Runner:
    if isinstance(clock, VirtualClock):
        return InlineRunner(policy, clock)
    blueprint = policy.hand_over()
    return ProcessRunner(blueprint) if blueprint else ThreadRunner(policy)


def await_reply(runner: Runner, order_id: int) -> Prepare | Delivery:
    """The next reply to this order, outside a run."""
    while (reply := runner.receive(_READY_TIMEOUT_S)) is not None:
        if reply.id in (None, order_id):
            if isinstance(reply, Failure):
                raise reply.error
            return reply
    raise PolicyError(f"The policy was not ready after {_READY_TIMEOUT_S:g} s.")


def inference_threads() -> int:
    """Every core but one, which is left to the tick."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores - 1)


class InlineRunner:
    """Holds each delivery back until its stated cost has passed.

    Like a real worker, it sees a new order only between deliveries, and never computes the rest of the old.
    """

    def __init__(self, policy: WrappedPolicy, clock: VirtualClock) -> None:
        self._policy, self._clock = policy, clock
        self._replies: Iterator[Reply] = iter(())
        self._next: Reply | None = None
        self._started_s = self._busy_until_s = clock.now()

    def send(self, order: Order) -> None:
        if isinstance(order, Prepare):
            self._started_s = self._clock.now()
        elif self._started_s <= self._clock.now():  # otherwise the last order had yet to begin
            self._started_s = max(self._clock.now(), self._busy_until_s)
        self._busy_until_s, self._replies = self._started_s, answer(self._policy, order)
        self._restart_depth(order)
        self._compute_next()
        self._restart_depth(order)  # again, since a warm-up teaches it, and only some episodes have one

    def receive(self, timeout_s: float = 0.0) -> Reply | None:
        reply = self._next
        # A crash is never held back, or a newer order could hide it.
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

    def _restart_depth(self, order: Order) -> None:
        """So that an episode repeats on any machine, and after any other."""
        if isinstance(order, Prepare):
            self._policy.assume_cost(self._clock.relative_pass_cost)

    def _compute_next(self) -> None:
        self._next = next(self._replies, None)
        if isinstance(self._next, Delivery):
            self._next = replace(self._next, inference_s=self._clock.cost_s(self._next.chunk))
            self._busy_until_s = self._started_s + self._next.inference_s
        elif isinstance(self._next, Failure) and (spent := getattr(self._next.error, "spent", None)):
            self._busy_until_s = self._started_s + self._clock.cost_s(spent)


class _QueueRunner:
    def __init__(self) -> None:
        self._orders: SimpleQueue[Order | None] = SimpleQueue()
        self._replies: SimpleQueue[Reply] = SimpleQueue()

    def send(self, order: Order) -> None:
        self._orders.put(order)

    def receive(self, timeout_s: float = 0.0) -> Reply | None:
        try:
            return self._replies.get(timeout_s > 0, timeout_s)
        except Empty:
            return None

    def close(self) -> None:
        self._orders.put(None)


class ThreadRunner(_QueueRunner):
    def __init__(self, policy: WrappedPolicy) -> None:
        super().__init__()
        arguments = (policy, self._orders, self._replies.put)
        Thread(target=serve, args=arguments, name="vlachunk-policy", daemon=True).start()


class ProcessRunner(_QueueRunner):
    """Threads work the pipes, so that a full pipe or a dead worker cannot block a tick."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        arguments = blueprint.factory, json.dumps(blueprint.arguments)
        self.process = start_child("vlachunk.control.worker", *arguments, threads=inference_threads())
        Thread(target=self._write, args=(self.process.stdin,), daemon=True).start()
        Thread(target=self._read, args=(self.process.stdout,), daemon=True).start()

    def close(self) -> None:
        super().close()
        await_exit(self.process)

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(BrokenPipeError), pipe:  # the reader reports a worker's death
            while (order := self._orders.get()) is not None:
                write_message(pipe, order)

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for reply in read_messages(pipe):
                self._replies.put(reply)
        error = PolicyError(f"The policy's worker process ended, with exit code {self.process.wait()}.")
        self._replies.put(Failure(None, error))
