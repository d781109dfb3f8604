"""One run's ticks. Everything queued lives here, so nothing can outlast its episode."""

import logging
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.control.limits import describe_untrained_state
from vlachunk.control.messages import Cancel, ChunkRequest, Delivery, Failure, Prepare
from vlachunk.control.pacing import Pacer
from vlachunk.control.report import RunReport, Tick
from vlachunk.control.robots import GuardedRobot
from vlachunk.control.runners import Runner
from vlachunk.control.safety import Safety
from vlachunk.control.timeline import Anchor, Timeline
from vlachunk.errors import ChunkError, InputError, PolicyError, VlachunkError
from vlachunk.types import Observation, finite_array

logger = logging.getLogger("vlachunk")

_HEAD_START_MARGIN = 2.0  # times the last request's cost
_MAX_HEAD_START = 1 / 3  # of a period
_FIRST_ACTION_TIMEOUTS = 3  # a policy's first call may compile, and nothing is moving yet


class TickLoop:
    def __init__(
        self,
        task: str,
        robot: GuardedRobot,
        runner: Runner,
        clock: Clock,
        ids: Iterator[int],
        fps: float,
        pacing: Callable[[Timeline], Pacer],
        safety: Safety,
        read_every_tick: bool,
    ) -> None:
        self.report = RunReport(simulated=isinstance(clock, VirtualClock))
        self._task, self._robot, self._runner, self._clock, self._ids = task, robot, runner, clock, ids
        self._period_s = 1 / fps
        self._timeline = Timeline()
        self._pacer = pacing(self._timeline)
        self._listening_to: Anchor | None = None
        self._safety, self._starved_in_a_row = safety, 0
        self._recent: deque[Observation] = deque(
            maxlen=1 + (robot.spec.history - 1) * robot.spec.history_stride
        )
        self._reads_every_tick = read_every_tick or robot.spec.history > 1
        self._head_start_s = 0.0
        self._started_s = self.deadline_s = clock.now()

    @property
    def next_tick_s(self) -> float:
        """The next deadline, in seconds since the first."""
        return self.deadline_s - self._started_s

    def wait(self) -> None:
        """Wake early enough that reading the cameras does not delay the command."""
        self._clock.sleep_until(self.deadline_s - self._head_start_s)

    def tick(self) -> Tick:
        deliveries = list(self._receive())
        is_due = self._pacer.is_due(self.report.ticks)
        if reads := is_due or self._reads_every_tick:
            self._read(then_request=is_due)
        if not self.report.ticks:  # the deadlines count from the first observation
            self._started_s = self.deadline_s = self._clock.now()
        self._clock.sleep_until(self.deadline_s)
        deliveries += self._receive()

        step = self._timeline.peek()
        limited = False
        if step:
            limited = self._robot.send(step.action)
            self._timeline.advance()
        else:
            self._robot.hold()

        now_s = self._clock.now()
        lateness_s = now_s - self.deadline_s
        overrun = lateness_s > self._period_s / 2
        # After an overrun the deadlines restart from now; catching up would send a burst of commands.
        self.deadline_s = (now_s if overrun else self.deadline_s) + self._period_s
        tick = Tick(
            index=self.report.ticks,
            time_s=now_s - self._started_s,
            lateness_s=lateness_s,
            action=self._robot.last,
            request_id=step.anchor.request_id if step else None,
            row=step.row if step else None,
            observation_age_s=now_s - step.anchor.time_s if step else None,
            lead=self._timeline.lead,
            overrun=overrun,
            deliveries=tuple(deliveries),
            limited=limited,
            reading=self._robot.reading if reads else None,
        )
        self.report.add(tick)
        if limited:
            self._warn("An action was past a limit on position or step, and was cut to it.")
        self._require_progress(tick)
        return tick

    def _read(self, then_request: bool) -> None:
        started_s = self._clock.now()
        self._recent.append(self._robot.observe())
        if not self.report.ticks:
            self._check_start(self._recent[-1]["agent_pos"])
        if then_request:
            self._request(started_s)
        cost_s = self._clock.now() - started_s
        self._head_start_s = min(_HEAD_START_MARGIN * cost_s, _MAX_HEAD_START * self._period_s)

    def _check_start(self, state: np.ndarray) -> None:
        robot = self._robot
        if problem := describe_untrained_state(state, robot.binding.state_keys, robot.spec):
            if self._safety.refuse_untrained_state:
                raise InputError(problem)
            self._warn(problem)
        limits = robot.limits
        if np.isinf([limits.low, limits.high, limits.max_step]).all():
            logger.warning("Neither the policy nor the robot states limits, so give them in `Safety`.")

    def _request(self, observed_s: float) -> None:
        anchor = Anchor(next(self._ids), self.report.ticks, observed_s, self._timeline.executed)
        *earlier, observation = reversed(list(self._recent)[:: -self._robot.spec.history_stride])
        observation = observation | {"history": earlier} if earlier else observation
        steps = [
            step.action for ahead in range(self._pacer.latency_ticks) if (step := self._timeline.peek(ahead))
        ]
        committed = np.stack(steps) if steps else None
        self._runner.send(ChunkRequest(anchor.request_id, observation, self._task, committed))
        self._listening_to = anchor
        self._pacer.requested(anchor)

    def _receive(self) -> Iterator[Delivery]:
        """Vet and splice what has arrived for the newest request, and yield what passed."""
        self._expire()
        while (reply := self._runner.receive()) is not None:
            if isinstance(reply, Failure) and not isinstance(reply.error, ChunkError):
                raise reply.error
            anchor = self._listening_to
            if isinstance(reply, Prepare) or anchor is None or reply.id != anchor.request_id:
                continue
            if isinstance(reply, Failure):
                self._reject(anchor, reply.error)
                continue
            try:
                actions = finite_array(
                    "The policy's chunk", reply.chunk.actions, self._robot.binding.action_keys, rows=True
                )
            except InputError as error:
                self._reject(anchor, error)
                continue
            if not (reply.chunk.complete or self._pacer.streams):
                continue
            self._timeline.splice(anchor, actions)
            self._pacer.delivered(self.report.ticks, len(actions), reply.chunk.complete)
            if self._pacer.outlasts_half_a_chunk:
                self._warn("Inference outlasts half a chunk, so the robot holds between chunks.")
            yield reply

    def _expire(self) -> None:
        oldest_s, anchor = self._clock.now() - self._safety.max_age_s, self._listening_to
        if anchor and anchor.time_s < oldest_s and (self._pacer.in_flight or self._timeline.lead_of(anchor)):
            self._abandon(anchor)
            self.report.expired_requests += 1
            self._warn(f"Actions expired, as their observation was over {self._safety.max_age_s:g} s old.")
        self._timeline.expire(oldest_s)

    def _require_progress(self, tick: Tick) -> None:
        self._starved_in_a_row = self._starved_in_a_row + 1 if tick.starved else 0
        timeout_s = self._safety.policy_timeout_s * (_FIRST_ACTION_TIMEOUTS if tick.action is None else 1)
        if self._starved_in_a_row * self._period_s > timeout_s:
            raise PolicyError(
                f"The policy gave no usable action for {timeout_s:g} s. Of its requests, "
                f"{self.report.expired_requests} expired and {self.report.rejected_deliveries} were rejected."
            )

    def _abandon(self, anchor: Anchor) -> None:
        self._timeline.cancel(anchor)
        self._runner.send(Cancel())
        self._listening_to = None
        self._pacer.abandoned()

    def _reject(self, anchor: Anchor, error: VlachunkError) -> None:
        self._abandon(anchor)
        self.report.rejected_deliveries += 1
        self._warn(f"A delivery was rejected, with its request's unsent actions. {error}")

    def _warn(self, message: str) -> None:
        if message not in self.report.warnings:
            self.report.warnings.append(message)
            logger.warning(message)
