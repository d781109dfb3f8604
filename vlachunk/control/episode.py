"""One run's ticks. Everything queued lives here, so nothing can outlast its episode."""

import logging
from collections.abc import Iterator

import numpy as np

from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.control.pacing import Pacer
from vlachunk.control.report import RunReport, Tick
from vlachunk.control.robots import BoundRobot
from vlachunk.control.runners import Runner
from vlachunk.control.serving import Cancel, Delivery, Failure, Request
from vlachunk.control.timeline import Anchor, Timeline
from vlachunk.errors import InputError
from vlachunk.types import finite_array

logger = logging.getLogger("vlachunk")

_HEAD_START_MARGIN = 2.0  # times the last request's cost
_MAX_HEAD_START = 1 / 3  # of a period


class Episode:
    def __init__(
        self,
        task: str,
        robot: BoundRobot,
        runner: Runner,
        clock: Clock,
        ids: Iterator[int],
        fps: float,
        replan_ticks: int,
    ) -> None:
        self.report = RunReport(simulated=isinstance(clock, VirtualClock))
        self._task, self._robot, self._runner, self._clock, self._ids = task, robot, runner, clock, ids
        self._period_s = 1 / fps
        self._timeline = Timeline()
        self._pacer = Pacer(self._timeline, replan_ticks)
        self._listening_to: Anchor | None = None
        self._last_executed: np.ndarray | None = None
        self._head_start_s = 0.0
        self._started_s = self._deadline_s = clock.now()

    @property
    def next_tick_s(self) -> float:
        """The next deadline, in seconds since the first."""
        return self._deadline_s - self._started_s

    def wait(self) -> None:
        """Wake early enough that reading the cameras does not delay the command."""
        self._clock.sleep_until(self._deadline_s - self._head_start_s)

    def tick(self) -> Tick:
        deliveries = list(self._receive())
        if self._pacer.is_due(self.report.ticks):
            self._request()
        if not self.report.ticks:  # the deadlines count from the first observation
            self._started_s = self._deadline_s = self._clock.now()
        self._clock.sleep_until(self._deadline_s)
        deliveries += self._receive()

        step = self._timeline.peek()
        if step:
            self._last_executed = self._robot.send(step.action)
            self._timeline.advance()
        elif self._last_executed is not None:
            self._last_executed = self._robot.send(self._last_executed)

        now_s = self._clock.now()
        lateness_s = now_s - self._deadline_s
        overrun = lateness_s > self._period_s / 2
        # After an overrun the deadlines restart from now; catching up would send a burst of commands.
        self._deadline_s = (now_s if overrun else self._deadline_s) + self._period_s
        tick = Tick(
            index=self.report.ticks,
            time_s=now_s - self._started_s,
            lateness_s=lateness_s,
            action=self._last_executed,
            request_id=step.anchor.request_id if step else None,
            row=step.row if step else None,
            observation_age_s=now_s - step.anchor.time_s if step else None,
            lead=self._timeline.lead,
            overrun=overrun,
            deliveries=tuple(deliveries),
        )
        self.report.add(tick)
        return tick

    def _request(self) -> None:
        anchor = Anchor(next(self._ids), self.report.ticks, self._clock.now(), self._timeline.executed)
        steps = [
            step.action for ahead in range(self._pacer.latency_ticks) if (step := self._timeline.peek(ahead))
        ]
        committed = np.stack(steps) if steps else None
        self._runner.send(Request(anchor.request_id, self._robot.observe(), self._task, committed))
        self._listening_to = anchor
        self._pacer.requested(anchor)
        cost_s = self._clock.now() - anchor.time_s
        self._head_start_s = min(_HEAD_START_MARGIN * cost_s, _MAX_HEAD_START * self._period_s)

    def _receive(self) -> Iterator[Delivery]:
        """Vet and splice what has arrived for the newest request, and yield what passed."""
        while (reply := self._runner.receive()) is not None:
            if isinstance(reply, Failure):
                raise reply.error
            anchor = self._listening_to
            if not isinstance(reply, Delivery) or anchor is None or reply.id != anchor.request_id:
                continue
            try:
                actions = finite_array(
                    "The policy's chunk", reply.chunk.actions, self._robot.action_keys, rows=True
                )
            except InputError as error:
                self._reject(anchor, error)
                continue
            self._timeline.splice(anchor, actions)
            self._pacer.delivered(self.report.ticks, len(actions), reply.chunk.complete)
            if self._pacer.outlasts_half_a_chunk:
                self._warn("Inference outlasts half a chunk, so the robot holds between chunks.")
            yield reply

    def _reject(self, anchor: Anchor, error: InputError) -> None:
        self._timeline.cancel(anchor)
        self._runner.send(Cancel())
        self._listening_to = None
        self._pacer.abandoned()
        self.report.rejected_deliveries += 1
        self._warn(f"A delivery was rejected, with its request's unsent actions. {error}")

    def _warn(self, message: str) -> None:
        if message not in self.report.warnings:
            self.report.warnings.append(message)
            logger.warning(message)
