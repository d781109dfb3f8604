"""Warnings from a tick. A thread logs them, since a log that nobody reads blocks whoever writes to it."""

import logging
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from threading import Event

from vlachunk.control.background import start_thread

logger = logging.getLogger("vlachunk")

_FLUSH_TIMEOUT_S = 1.0


def notify(message: str) -> None:
    if logger.isEnabledFor(logging.WARNING):
        _queue().put(message)


def flush_notices() -> None:
    """Wait a little for all that was said so far to be logged."""
    _queue().put(done := Event())
    done.wait(_FLUSH_TIMEOUT_S)


@cache
def _queue() -> SimpleQueue[str | Event]:
    waiting: SimpleQueue[str | Event] = SimpleQueue()

    def log() -> None:
        while True:
            if isinstance(item := waiting.get(), Event):
                item.set()
            else:
                with suppress(Exception):  # a closed stream may be open again for the next
                    logger.warning(item)

    start_thread(log)
    return waiting
