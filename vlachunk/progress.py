"""Progress messages for slow stages of a command."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

_PERIOD_S = 1.0


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Print a stage's name as it starts. At a terminal, also count its seconds until it ends."""
    print(f"{name}...", file=sys.stderr, flush=True)
    if not sys.stderr.isatty():
        yield
        return
    started_s = time.monotonic()
    ended = Event()

    def count() -> None:
        while not ended.wait(_PERIOD_S):
            print(f"{time.monotonic() - started_s:.0f} s\x1b[K", end="\r", file=sys.stderr, flush=True)
        print("\x1b[K", end="", file=sys.stderr, flush=True)

    (thread := Thread(target=count, name="vlachunk-progress", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_PERIOD_S)
