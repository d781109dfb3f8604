"""Background threads, so that a tick never blocks. Even logging blocks if nobody reads the log."""

import gc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from queue import SimpleQueue
from threading import Event, RLock, Thread, current_thread

from vlachunk.errors import logger

_FLUSH_TIMEOUT_S = 1.0
_freezing = RLock()  # the collector itself may close a controller
_freezers = 0  # of the garbage collector


def start_thread(work: Callable[..., object], *arguments: object) -> Thread:
    def run() -> None:
        never_preempt()
        work(*arguments)

    thread = Thread(target=run, name=f"vlachunk-{work.__name__.strip('_')}", daemon=True)
    thread.start()
    return thread


def never_preempt() -> None:
    """Make this a batch thread, since on Linux any other takes the core from the tick that wakes it."""
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class JobThread:
    """A thread that runs jobs in order. A job that fails does not stop the rest."""

    def __init__(self) -> None:
        self.error: Exception | None = None  # the first, which is the owner's to raise
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = start_thread(self._do_jobs)

    @property
    def backlog(self) -> int:
        return self._jobs.qsize()

    def put(self, job: Callable[..., object], *arguments: object) -> None:
        self._jobs.put(partial(job, *arguments))

    def wait(self, timeout_s: float | None = None) -> bool:
        """Wait for the jobs so far, and return whether they finished in time."""
        done = Event()
        self.put(done.set)
        return self._thread is not current_thread() and done.wait(timeout_s)

    def close(self) -> None:
        self._jobs.put(None)

    def _do_jobs(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception as error:
                self.error = self.error or error


_log_thread = cache(JobThread)


def notify(message: str, log: logging.Logger = logger) -> None:
    """Log a warning, from a thread."""
    if log.isEnabledFor(logging.WARNING):
        _log_thread().put(log.warning, message)


def flush_notices() -> None:
    """Wait briefly until all pending warnings are logged."""
    _log_thread().wait(_FLUSH_TIMEOUT_S)


@contextmanager
def short_garbage_collections() -> Iterator[None]:
    """Hide existing objects from the collector: with torch imported, a full pass outlasts a tick."""
    global _freezers
    with _freezing:
        _freezers += 1
        gc.freeze()
    try:
        yield
    finally:
        with _freezing:
            _freezers -= 1
            if not _freezers:
                gc.unfreeze()
