"""Ends a run from outside the tick: when a call to the robot hangs, or the process is told to end."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.errors import RobotError

_POLL_S = 0.1
_GRACE_S = 0.5  # for the tick's own thread to stop the robot, before this one does
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Watchdog:
    """Calls to the robot stay in the tick's thread, as some drivers work only in the one that opened them."""

    def __init__(self, clock: Clock, stop: Callable[[], None]) -> None:
        self._clock, self._stop = clock, stop
        self._call: tuple[float, str] | None = None  # its deadline, and what to say if it is missed
        self._fault: RobotError | None = None
        self._handlers: dict[int, Any] = {}
        self._stood_down = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="vlachunk-watchdog", daemon=True)

    @contextmanager
    def watching(self, what: str, timeout_s: float) -> Iterator[None]:
        deadline_s = self._clock.now() + timeout_s
        message = f"The robot's {what} took over {timeout_s:g} s, so a camera or motor may be stuck."
        self._call = deadline_s, message
        try:
            yield
        finally:
            self._call = None
        if self._fault or self._clock.now() > deadline_s:
            raise self._fault or RobotError(message)

    def stand_down(self) -> None:
        """The robot is being stopped, which no signal may now cut short."""
        self._stood_down.set()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _ENDING_SIGNALS:
                if signal.getsignal(number) is not None:  # one set from C could not be put back
                    self._handlers[number] = signal.signal(number, self._on_signal)
        if not isinstance(self._clock, VirtualClock):
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stand_down()
        if self._thread.is_alive():
            self._thread.join()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _on_signal(self, number: int, frame: Any) -> None:
        if self._stood_down.is_set():
            return
        if self._fault:
            raise self._fault
        if callable(handler := self._handlers[number]):
            handler(number, frame)
        elif handler == signal.SIG_DFL:
            raise SystemExit(128 + number)

    def _watch(self) -> None:
        while not self._stood_down.wait(_POLL_S):
            if (call := self._call) and self._clock.now() > call[0]:
                self._fault = RobotError(call[1])
                if signal.SIGTERM in self._handlers and hasattr(signal, "pthread_kill"):
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                if not self._stood_down.wait(_GRACE_S):
                    with suppress(Exception):  # the stuck call is the error to show
                        self._stop()
                return
