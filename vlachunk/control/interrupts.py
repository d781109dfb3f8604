"""Signals and time limits, which may interrupt a call to a robot or a simulator."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from types import FrameType
from typing import Any, Self

from vlachunk.control.background import notify
from vlachunk.errors import RobotError

_POLL_S = 0.1
_SUSPENDED_S = 1.0  # a poll this late means that the whole process stood still
_GRACE_S = 0.5  # for an interrupted call to return, before another thread steps in
_EXIT_S = 2.0
_INTERRUPT = getattr(signal, "SIGURG", None)  # it does nothing unless it is handled


def present_signals(*names: str) -> list[signal.Signals]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


_ENDING_SIGNALS = present_signals("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
# A suspended process would leave its last velocity standing. The last two come of a job in the background.
_SUSPENDING = present_signals("SIGTSTP")
_OF_BACKGROUND = present_signals("SIGTTIN", "SIGTTOU")


class SignalMode(Enum):
    """Which signals take effect at once. The others wait."""

    ANY = "any"
    SECOND = "second"  # a driver that is interrupted may leave its bus unusable, so the first waits for it
    NONE = "none"


class Signals:
    """Defers the program's signal handlers until it is safe to run them. It works only in the main thread."""

    def __init__(self) -> None:
        self.has_second_ctrl_c = False  # whether Ctrl-C has followed another signal
        self._mode = SignalMode.NONE
        self._has_had_signal = False
        self._handlers: dict[int, Any] = {}
        self._waiting: tuple[int, Any] | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            ours: dict[int, Any] = dict.fromkeys(_ENDING_SIGNALS, self._on_ending_signal)
            ours |= dict.fromkeys(_SUSPENDING, _on_suspend) | dict.fromkeys(_OF_BACKGROUND, signal.SIG_IGN)
            for number, handler in ours.items():
                if signal.getsignal(number) not in (None, signal.SIG_IGN):  # None: set from C
                    self._handlers[number] = signal.signal(number, handler)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if error is None:
            self._run_pending_handler()

    @contextmanager
    def taking(self, mode: SignalMode) -> Iterator[None]:
        earlier = self._mode
        self._mode = mode
        try:
            if mode is SignalMode.ANY:
                self._run_pending_handler()
            yield
        finally:
            self._mode = earlier
        if earlier is SignalMode.ANY:
            self._run_pending_handler()

    def forget_signals(self) -> None:
        """Treat the next signal as a first one again, because the program has carried on."""
        self.has_second_ctrl_c = self._has_had_signal = False

    def _on_ending_signal(self, number: int, frame: FrameType | None) -> None:
        is_second = self._has_had_signal
        self._has_had_signal = True
        self.has_second_ctrl_c |= is_second and number == signal.SIGINT
        self._waiting = self._waiting or (number, frame)
        if self._mode is SignalMode.ANY or (is_second and self._mode is SignalMode.SECOND):
            self._run_pending_handler()

    def _run_pending_handler(self) -> None:
        waiting = self._waiting
        self._waiting = None
        if waiting:
            mode, self._mode = self._mode, SignalMode.NONE  # it stays so if the handler raises
            if not callable(handler := self._handlers[waiting[0]]):
                raise SystemExit(128 + waiting[0])
            handler(*waiting)
            self._mode = mode
            self.forget_signals()


def _on_suspend(number: int, frame: FrameType | None) -> None:
    notify("Ctrl-Z is ignored while a robot is connected. Ctrl-C stops it.")


@dataclass(eq=False)
class _Call:
    thread: threading.Thread
    deadline_s: float
    message: str
    rescue: Callable[[], None] | None
    rescue_s: float
    is_overdue: bool = False
    is_interrupted: bool = False


_calls: set[_Call] = set()
_starting = threading.Lock()
_watcher = threading.Thread()


@contextmanager
def time_limit(
    seconds: float, message: str, rescue: Callable[[], None] | None = None, rescue_s: float = 0.0
) -> Iterator[None]:
    """Raise a RobotError if the block takes over `seconds`. It stays in its thread, as some drivers need.

    Only the main thread can be interrupted, and not in all native code. If the block still has not returned,
    `rescue` runs in another thread, and `rescue_s` + 2 s after the limit the process exits with status 2.
    """
    call = _Call(threading.current_thread(), time.monotonic() + seconds, message, rescue, rescue_s)
    _start_watching(call.thread)
    try:
        _calls.add(call)
        yield
    finally:
        _calls.discard(call)
    if call.is_overdue:
        raise RobotError(message)


def _start_watching(thread: threading.Thread) -> None:
    global _watcher
    if _INTERRUPT and thread is threading.main_thread() and signal.getsignal(_INTERRUPT) == signal.SIG_DFL:
        signal.signal(_INTERRUPT, _on_interrupt)
    with _starting:
        if not _watcher.is_alive():
            _watcher = _in_background(_watch)


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    for call in list(_calls):
        if call.is_overdue and call.thread is threading.main_thread() and not call.is_interrupted:
            call.is_interrupted = True
            raise RobotError(call.message)


def _watch() -> None:
    while True:
        slept_at_s = time.monotonic()
        time.sleep(_POLL_S)
        now_s = time.monotonic()
        for call in list(_calls):
            if now_s - slept_at_s > _SUSPENDED_S:
                call.deadline_s += now_s - slept_at_s
            elif now_s > call.deadline_s:
                _escalate(call, now_s - call.deadline_s)


def _escalate(call: _Call, late_s: float) -> None:
    if not call.is_overdue:
        call.is_overdue = True
        if _INTERRUPT and call.thread is threading.main_thread():
            signal.pthread_kill(call.thread.ident or 0, _INTERRUPT)
    elif call.rescue and late_s > _GRACE_S:
        _in_background(call.rescue)
        call.rescue = None
    elif late_s > call.rescue_s + _EXIT_S and not call.thread.daemon:
        text = f"vlachunk: error: {call.message} The call cannot be interrupted, so the process ends.\n"
        _in_background(lambda: os.write(2, text.encode())).join(_GRACE_S)  # stderr may be blocked too
        os._exit(2)


def _in_background(work: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        with suppress(Exception):  # the stuck call is the error to show
            work()

    thread = threading.Thread(target=run, name="vlachunk-watchdog", daemon=True)
    thread.start()
    return thread
