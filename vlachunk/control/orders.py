"""The operator's orders. Any thread gives them, and the tick follows them:

    RUNNING --pause--> PAUSED --resume--> RUNNING
    RUNNING or PAUSED --go_home--> HOMING --arrival--> PAUSED, or RUNNING if `resume` came on the way
    any mode --take_over--> LEADING --resume--> RUNNING, or PAUSED if the leader fails

A stop overrides every mode, until a run has ended for it. A pause outlasts the episode.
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
    LEADING = "taken over"


@dataclass(frozen=True)
class Orders:
    mode: Mode = Mode.RUNNING
    is_stopped: bool = False
    resumes_at_home: bool = False
    task: str | None = None  # in place of the run's own
    interruptions: int = 0  # counted, so that a pause between two ticks is not missed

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

    def take_over(self) -> None:
        self._interrupt(lambda now: now if now.mode is Mode.LEADING else now.interrupted(Mode.LEADING))

    def stop(self) -> None:
        self._interrupt(lambda now: replace(now.interrupted(now.mode), is_stopped=True))

    def resume(self) -> None:
        def resumed(now: Orders) -> Orders:
            if now.is_stopped:
                return now
            if now.mode is Mode.HOMING:
                return replace(now, resumes_at_home=True)
            if now.mode is Mode.LEADING:
                return now.interrupted(Mode.RUNNING)
            return replace(now, mode=Mode.RUNNING)

        order = self._interrupt if self.orders.mode is Mode.LEADING else self._change
        order(resumed)

    def set_task(self, task: str) -> None:
        self._interrupt(lambda now: replace(now, task=task))

    def end_mode(self, followed: Orders, has_arrived: bool = False) -> None:
        """End a way home or a takeover, unless another order has come since the tick read `followed`."""

        def ended(now: Orders) -> Orders:
            if now.interruptions != followed.interruptions:
                return now
            if has_arrived:
                return replace(now, mode=Mode.RUNNING if now.resumes_at_home else Mode.PAUSED)
            return now.interrupted(Mode.PAUSED)

        self._change(ended)

    def end_episode(self) -> Orders:
        """Clear the stop and the instruction, pause after a takeover, and return the earlier orders."""
        with self._lock:
            before = self.orders
            is_running = before.mode is Mode.RUNNING or (
                before.mode is Mode.HOMING and before.resumes_at_home
            )
            ended = Orders(
                Mode.RUNNING if is_running else Mode.PAUSED, interruptions=before.interruptions + 1
            )
            self._change(lambda now: ended if now is before else now)
        return before

    def _interrupt(self, change: Callable[[Orders], Orders]) -> None:
        """Change the orders, and wait until any command that was decided before the change has been sent."""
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
