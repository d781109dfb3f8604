"""The executor's side of a tick: its deadline, the reading before it, and the command at it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from vlachunk.control.clocks import Clock
from vlachunk.control.commands import Decision
from vlachunk.control.report import Tick
from vlachunk.control.robots import GuardedRobot
from vlachunk.control.ticks import TickLoop
from vlachunk.control.trace import Trace

_HEAD_START_MARGIN = 2.0  # times the last reading's cost
_MAX_HEAD_START = 1 / 3  # of a period
_SLOW_READING_S = 0.25  # more than a period
_SETTLE_S = 0.25
_PASSING_ERRORS = (OSError, RuntimeError)  # what LeRobot's buses and cameras raise when a read fails


class Ticker:
    def __init__(
        self, loop: TickLoop, robot: GuardedRobot, clock: Clock, trace: Trace | None, reads_every_tick: bool
    ) -> None:
        self._loop, self._robot, self._clock, self._trace = loop, robot, clock, trace
        self._reads_every_tick, self._period_s = reads_every_tick, 1 / loop.setup.fps
        self._head_start_s = 0.0
        self._started_s = self._deadline_s = clock.now()
        self._read_error: Exception | None = None

    @property
    def next_tick_s(self) -> float:
        """The next deadline, in seconds since the first."""
        return self._deadline_s - self._started_s

    @property
    def home(self) -> np.ndarray | None:
        return self._loop.commands.home if self._loop.commands else None

    def wait(self) -> None:
        """Wake early enough that reading the cameras does not delay the command."""
        self._clock.sleep_until(self._deadline_s - self._head_start_s)

    def tick(self, task: str) -> Tick:
        loop = self._loop
        reading = self._read() if loop.begin(task) or self._reads_every_tick else None
        if not loop.report.ticks:  # the deadlines count from the first observation
            self._started_s = self._deadline_s = self._clock.now()
        self._clock.sleep_until(self._deadline_s)
        decision = loop.decide(task)
        tick = loop.end(decision, self._send(decision))
        if self._trace:
            self._trace.add(tick)
        loop.require_progress(tick)
        return replace(tick, reading=reading)  # for the caller only, so that no frame is kept

    def require_a_reading(self) -> None:
        if self._read_error and not self._loop.commands:
            raise self._read_error

    def go_home(self, is_skipped: Callable[[], bool]) -> None:
        """After the run, so with no reading and no policy, either of which may be what failed."""
        if (commands := self._loop.commands) is None:
            return
        way, settled_s = commands.go_home(self._loop.setup.fps), 0.0
        while not is_skipped():
            self._clock.sleep_until(self._deadline_s)
            if (decision := next(way, None)) is None:
                self._clock.sleep_until(settled_s)
                return
            lateness_s = self._send(decision)
            settled_s = self._deadline_s + _SETTLE_S
            if self._trace:
                self._trace.add(self._loop.describe(decision, lateness_s))

    def _read(self) -> dict[str, Any] | None:
        started_s, is_first = self._clock.now(), self._loop.commands is None
        try:
            reading = self._robot.read()
        except _PASSING_ERRORS as error:
            self._read_error = error
            self._loop.miss_reading(error)
            return None
        read_s = self._clock.now() - started_s
        if read_s > self._period_s + _SLOW_READING_S and not is_first:
            self._loop.report.warn(
                f"A reading took {read_s:.1f} s, and the robot had no command meanwhile.", "slow"
            )
        self._loop.observe(reading, started_s)
        cost_s = self._clock.now() - started_s
        self._head_start_s = min(_HEAD_START_MARGIN * cost_s, _MAX_HEAD_START * self._period_s)
        return reading

    def _send(self, decision: Decision) -> float:
        """Returns how late the robot took the command."""
        if self._loop.commands:
            self._robot.send(decision, self._loop.commands)
        now_s = self._clock.now()
        lateness_s = now_s - self._deadline_s
        # After an overrun the deadlines restart from now; catching up would send a burst of commands.
        self._deadline_s = (now_s if lateness_s > self._period_s / 2 else self._deadline_s) + self._period_s
        return lateness_s
