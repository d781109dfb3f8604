"""The lines that an operator types, read in a thread so that a tick can look for one without waiting."""

import os
import sys
from collections import deque
from contextlib import suppress
from threading import Event, Thread

_POLL_S = 0.1
_LONGEST_LINE = 10_000


class Console:
    def __init__(self) -> None:
        self.is_terminal = bool(sys.stdin) and sys.stdin.isatty()
        self.lines: deque[str] = deque()  # stripped, and the oldest first
        self._arrived, self._reader = Event(), Thread(target=self._read, daemon=True)

    @property
    def is_listening(self) -> bool:
        return self._reader.ident is not None

    @property
    def has_ended(self) -> bool:
        return self.is_listening and not self._reader.is_alive() and not self.lines

    def listen(self) -> None:
        """Not before the robot is connected, since that may ask about calibration."""
        if not self.is_listening:
            self._reader.start()

    def ask(self, question: str) -> str | None:
        """None if the input has ended."""
        self.listen()
        if self.is_terminal:
            self.lines.clear()  # or a stray Enter could start the robot while a hand is in its way
        print(question, flush=True)
        while not self.lines and not self.has_ended:
            self._arrived.wait(_POLL_S)
            self._arrived.clear()
        return self.lines.popleft() if self.lines else None

    def _read(self) -> None:
        # A file of its own, since Python cannot exit while a thread is reading sys.stdin.
        with (
            suppress(OSError, AttributeError),
            os.fdopen(os.dup(sys.stdin.fileno()), errors="replace") as file,
        ):
            while line := file.readline(_LONGEST_LINE):
                self.lines.append(line.strip())
                self._arrived.set()
