"""The one state machine. Any thread gives orders, and the tick follows them.

RUNNING --pause--> PAUSED --resume--> RUNNING
RUNNING or PAUSED --go_home--> HOMING --arrival--> PAUSED, or RUNNING if `resume` came on the way

A stop lies over whichever mode it finds, and lasts to the end of the episode. A pause outlasts the episode.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from threading import RLock

_SENDING_TIMEOUT_S = 0.5  # the driver may be stuck


class Mode(Enum):
    RUNNING = "running"
    PAUSED = "paused"
    HOMING = "going home"


@dataclass(frozen=True)
class Orders:
    mode: Mode = Mode.RUNNING
    is_stopped: bool = False
    resumes_at_home: bool = False
    task: str | None = None  # in place of the run's own
    interruptions: int = 0  # counted, so that a pause between two ticks is not missed

    @property
    def lets_the_policy_drive(self) -> bool:
        return self.mode is Mode.RUNNING and not self.is_stopped

    def interrupted(self, mode: Mode) -> "Orders":
        return replace(self, mode=mode, resumes_at_home=False, interruptions=self.interruptions + 1)


class OperatorState:
    def __init__(self) -> None:
        self.orders = Orders()
        self._lock = RLock()  # a signal's handler may give an order in the midst of another
        # A tick holds this from reading the orders until its command has left.
        self.sending = RLock()

    def pause(self) -> None:
        self._interrupt(lambda now: now.interrupted(Mode.PAUSED))

    def go_home(self) -> None:
        self._interrupt(lambda now: now if now.is_stopped else now.interrupted(Mode.HOMING))

    def stop(self) -> None:
        self._interrupt(lambda now: replace(now.interrupted(now.mode), is_stopped=True))

    def resume(self) -> None:
        def resumed(now: Orders) -> Orders:
            if now.is_stopped:
                return now
            return (
                replace(now, resumes_at_home=True)
                if now.mode is Mode.HOMING
                else replace(now, mode=Mode.RUNNING)
            )

        self._change(resumed)

    def set_task(self, task: str) -> None:
        self._change(lambda now: replace(now, task=task))

    def arrive_home(self, followed: Orders) -> None:
        """From the tick, which was following these orders."""

        def arrived(now: Orders) -> Orders:
            if now.interruptions != followed.interruptions:
                return now
            return replace(now, mode=Mode.RUNNING if now.resumes_at_home else Mode.PAUSED)

        self._change(arrived)

    def end_episode(self) -> None:
        def ended(now: Orders) -> Orders:
            is_running = now.mode is Mode.RUNNING or (now.mode is Mode.HOMING and now.resumes_at_home)
            return Orders(Mode.RUNNING if is_running else Mode.PAUSED, interruptions=now.interruptions)

        self._change(ended)

    def _interrupt(self, change: Callable[[Orders], Orders]) -> None:
        """Once this returns, no command that was decided before it is still to be sent."""
        self._change(change)
        if self.sending.acquire(timeout=_SENDING_TIMEOUT_S):
            self.sending.release()

    def _change(self, change: Callable[[Orders], Orders]) -> None:
        with self._lock:
            while True:
                before = self.orders
                after = change(before)
                if self.orders is before:  # or a signal's handler came between
                    self.orders = after
                    return
