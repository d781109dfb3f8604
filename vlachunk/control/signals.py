"""Ctrl-C and its kin while a robot is connected. They take effect only where that cuts no command short."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, Self

from vlachunk.control.notices import notify


def _present(*names: str) -> list[signal.Signals]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


_ENDING = _present("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
# A suspended process would leave its last velocity standing. The last two come of a job in the background.
_SUSPENDING, _OF_BACKGROUND = _present("SIGTSTP"), _present("SIGTTIN", "SIGTTOU")


class Takes(Enum):
    """Which signals take effect at once. The others wait."""

    ANY = "any"
    SECOND = "second"  # a driver that is interrupted may leave its bus unusable, so the first waits for it
    NONE = "none"


class Signals:
    """In the main thread, it stands before the program's own handlers, and calls them when it is safe."""

    def __init__(self) -> None:
        self.is_insistent = False  # whether Ctrl-C has followed another signal
        self._takes, self._has_had_one = Takes.NONE, False
        self._handlers: dict[int, Any] = {}
        self._waiting: tuple[int, Any] | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            ours: dict[int, Any] = dict.fromkeys(_ENDING, self._on_ending)
            ours |= dict.fromkeys(_SUSPENDING, _on_suspend) | dict.fromkeys(_OF_BACKGROUND, signal.SIG_IGN)
            for number, handler in ours.items():
                if signal.getsignal(number) not in (None, signal.SIG_IGN):  # None: set from C
                    self._handlers[number] = signal.signal(number, handler)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if error is None:
            self._pass_on()

    @contextmanager
    def taking(self, takes: Takes) -> Iterator[None]:
        earlier, self._takes = self._takes, takes
        try:
            if takes is Takes.ANY:
                self._pass_on()
            yield
        finally:
            self._takes = earlier
        if earlier is Takes.ANY:
            self._pass_on()

    def forget(self) -> None:
        """The program has carried on, so the next signal is a first one again."""
        self.is_insistent = self._has_had_one = False

    def _on_ending(self, number: int, frame: Any) -> None:
        is_second, self._has_had_one = self._has_had_one, True
        self.is_insistent |= is_second and number == signal.SIGINT
        self._waiting = self._waiting or (number, frame)
        if self._takes is Takes.ANY or (is_second and self._takes is Takes.SECOND):
            self._pass_on()

    def _pass_on(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting:
            takes, self._takes = self._takes, Takes.NONE  # it stays so if the handler raises
            if not callable(handler := self._handlers[waiting[0]]):
                raise SystemExit(128 + waiting[0])
            handler(*waiting)
            self._takes = takes
            self.forget()


def _on_suspend(number: int, frame: Any) -> None:
    notify("Ctrl-Z is ignored while a robot is connected. Ctrl-C stops it.")
