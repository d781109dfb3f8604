"""Threads that work for a tick without getting in its way."""

import os
from collections.abc import Callable
from contextlib import suppress
from threading import Thread
from typing import Any


def start_thread(work: Callable[..., object], *arguments: Any) -> Thread:
    def run() -> None:
        never_preempt()
        work(*arguments)

    thread = Thread(target=run, name=f"vlachunk-{work.__name__.strip('_')}", daemon=True)
    thread.start()
    return thread


def never_preempt() -> None:
    """On Linux, a woken thread takes the core from the tick that woke it, unless it is a batch one."""
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
