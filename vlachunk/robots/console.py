"""The lines that an operator types, read in a thread so that a tick can look for one without waiting."""

import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

_POLL_S = 0.1
_LONGEST_LINE = 10_000
_ERASE = ("\x7f", "\b")
_ERASE_LINE = "\x15"
_END_OF_INPUT = "\x04"
_ARROW_KEY = re.compile(r"\x1b[\[O][\d;]*[A-Za-z~]$")


class Console:
    def __init__(self) -> None:
        self.is_terminal = bool(sys.stdin) and sys.stdin.isatty()
        self.lines: deque[str] = deque()  # stripped, and the oldest first
        self.typed = ""  # since the last line
        self._on_key: Callable[[], object] | None = None
        self._arrived = Event()
        self._reader = Thread(target=self._read, daemon=True)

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

    @contextmanager
    def echoed_by(self, on_key: Callable[[], object]) -> Iterator[None]:
        """The terminal passes each key on and shows none, so that the caller can. Ctrl-C still signals."""
        if sys.platform == "win32" or not self.is_terminal or _is_in_the_background():
            yield
            return
        import termios
        import tty

        before = tty.setcbreak(sys.stdin, termios.TCSANOW)
        self._on_key = on_key
        try:
            yield
        finally:
            self._on_key = None
            self.typed = ""
            with suppress(termios.error):  # the terminal has gone
                termios.tcsetattr(sys.stdin, termios.TCSANOW, before)

    def _read(self) -> None:
        # A file of its own, since Python cannot exit while a thread is reading sys.stdin.
        with (
            suppress(OSError, AttributeError),
            os.fdopen(os.dup(sys.stdin.fileno()), errors="replace", newline="\n") as file,
        ):
            while (key := file.read(1)) not in ("", _END_OF_INPUT):
                self._take(key)
                if on_key := self._on_key:
                    on_key()
        if self.typed:
            self._take("\n")

    def _take(self, key: str) -> None:
        # Where the terminal passes each key on, it passes Enter as it is.
        if key == "\n" or (key == "\r" and self._on_key):
            self.lines.append(self.typed.strip())
            self.typed = ""
            self._arrived.set()
        elif key in _ERASE:
            self.typed = self.typed[:-1]
        else:
            self.typed = "" if key == _ERASE_LINE else _ARROW_KEY.sub("", self.typed + key)[:_LONGEST_LINE]


def _is_in_the_background() -> bool:
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) != os.getpgrp()
    except OSError:  # it is not this process's controlling terminal
        return False
