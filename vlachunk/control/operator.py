"""An operator's orders. Any thread gives them, and the tick follows them."""

from dataclasses import dataclass, replace
from threading import RLock
from typing import Any


@dataclass(frozen=True)
class Orders:
    task: str | None = None  # in place of the run's own
    paused: bool = False
    stopped: bool = False
    interruptions: int = 0  # counted, so that a pause between two ticks is not missed
    goes_home: bool = False  # whether the latest interruption was for that


class Operator:
    def __init__(self) -> None:
        self.orders = Orders()
        self._lock = RLock()  # a signal's handler may give an order in the midst of another

    def order(self, interrupts: bool = False, **changes: Any) -> None:
        with self._lock:
            self.orders = replace(
                self.orders, interruptions=self.orders.interruptions + interrupts, **changes
            )
