"""A run's cameras, state and actions, live in Rerun."""

from collections import deque
from collections.abc import Sequence
from importlib.util import find_spec
from threading import Event

import numpy as np

from vlachunk.control.background import notify, start_thread
from vlachunk.control.trace import Tick
from vlachunk.errors import VlachunkError
from vlachunk.types import Reading

_CLOSE_TIMEOUT_S = 2.0


class Display:
    """A Rerun viewer. A thread sends the data, and skips ticks if the viewer is slow."""

    def __init__(self, keys: Sequence[str], ip: str | None, port: int | None, compresses: bool) -> None:
        if not find_spec("rerun"):
            raise VlachunkError("--display_data needs Rerun. Install vlachunk with its `viz` extra.")
        from lerobot.utils import rerun_visualization

        self._rerun = rerun_visualization
        self._keys = keys
        self._compresses = compresses
        try:
            self._rerun.init_rerun("vlachunk", ip, port)
        except RuntimeError as error:
            raise VlachunkError(f"Rerun did not start: {error}") from error
        self._latest: deque[tuple[Reading, Tick]] = deque(maxlen=1)
        self._changed = Event()
        self._is_closed = False
        self._thread = start_thread(self._show)

    def add(self, tick: Tick) -> None:
        reading = {key: np.array(value) for key, value in (tick.reading or {}).items()}
        self._latest.append((reading, tick))
        self._changed.set()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _show(self) -> None:
        try:
            while self._latest or (not self._is_closed and self._changed.wait()):
                self._changed.clear()
                if self._latest:
                    self._log(*self._latest.pop())
            self._rerun.shutdown_rerun()
        except Exception as error:  # a picture must not end a run
            notify(f"The display has stopped: {error!r}")

    def _log(self, reading: Reading, tick: Tick) -> None:
        actions = {
            f"{prefix}{key}": value
            for prefix, values in (("", tick.action), ("proposed.", tick.proposed))
            if values is not None
            for key, value in zip(self._keys, values.tolist(), strict=True)
        }
        self._rerun.log_rerun_data(reading, actions, self._compresses)
