"""The control tick that `Controller` and `Executor` share. It neither sleeps nor touches a robot.

Its caller takes it through `begin`, `observe` if there is a reading, `decide` and `end`.
"""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from vlachunk.cameras import FROZEN_S, CameraWatch
from vlachunk.control.background import notify
from vlachunk.control.binding import Binding
from vlachunk.control.clocks import Clock
from vlachunk.control.leader import Leader, Takeover
from vlachunk.control.limits import Limiter
from vlachunk.control.messages import ChunkUpdate
from vlachunk.control.orders import Mode, OperatorState
from vlachunk.control.pose import DOUBT_S
from vlachunk.control.runners import READY_TIMEOUT_S
from vlachunk.control.safety import Safety, Timeouts
from vlachunk.control.scheduler import ChunkScheduler, Step
from vlachunk.control.trace import LAST_TICKS, Hold, RunReport, Tick
from vlachunk.errors import InputError, PolicyError, RobotError, policy_logger
from vlachunk.observations import History, RobotObservation
from vlachunk.types import Observation

STALL_S = 0.5  # a tick that is this late ends the plan, and any speed
_FIRST_ACTION_TIMEOUTS = 3  # a policy's first call may compile, and nothing is moving yet
_WATCH_S = 0.09  # between two looks for a frozen camera
_SLOW_RATE = 0.85  # of the one that was asked for


class Decision(NamedTuple):
    """What a tick is to send."""

    command: np.ndarray | None  # None if it sends nothing
    step: Step | None = None
    hold: Hold | None = None
    limited_by: Mapping[str, str] = MappingProxyType({})
    leader_action: np.ndarray | None = None  # the leader's action, or one that eases to it

    @property
    def is_motion(self) -> bool:
        return self.hold in (None, Hold.HOMING) or self.leader_action is not None


@dataclass(eq=False)
class TickLoop:
    binding: Binding
    _safety: Safety
    _timeouts: Timeouts
    task: str
    _scheduler: ChunkScheduler
    _operator: OperatorState
    _clock: Clock
    report: RunReport
    _cameras: CameraWatch
    _home: dict[int, float] | None = None  # by default the first pose
    _leader: Leader | None = None

    def __post_init__(self) -> None:
        self.reader = self.binding.make_reader()
        self.limiter: Limiter | None = None  # from the first observation on
        self.is_ending = False  # the episode is over, so the policy is no longer asked
        self.orders = self._operator.orders  # as last followed
        self._mode = self.orders.mode  # which the episode's end overrides
        self._homing_commands: Iterator[np.ndarray] | None = None
        self._takeover: Takeover | None = None
        self._has_led = False  # in this takeover
        self._is_new_task = not self._scheduler.is_ready
        self._history = History[Observation](self.binding.policy)
        self._watched_s = -math.inf
        self._frozen: list[str] = []  # the cameras that the robot holds for
        self._untrusted_s: float | None = None  # since when the robot holds for a wrong reading
        self._reported_cuts: set[tuple[str, str]] = set()  # a joint's key, and the kind of limit
        self._wants_chunk = False
        self._deliveries: list[ChunkUpdate] = []
        self._state: np.ndarray | None = None
        self._failed_reads = 0  # in a row, like the next two
        self._lost_commands = 0
        self._starved_ticks = 0
        self._last_action_s = self._started_s = self._clock.now()
        self._alive_s = math.inf  # when the loop was last seen to run

    @property
    def is_finished(self) -> bool:
        """Whether the robot needs no more ticks, after `finish`."""
        is_waiting = (
            self._failed_reads or self._lost_commands or not (self.limiter and self.limiter.is_settled)
        )
        return self._mode is Mode.PAUSED and not is_waiting

    def begin(self, task: str) -> bool:
        """Return whether this tick needs a reading. A simulation's are costly, so it is read less."""
        self._update(task)
        self._wants_chunk = self._scheduler.is_due
        always_reads = self.binding.policy.history > 1 or not self.binding.robot.is_simulated
        is_blind = self.limiter is None or self._failed_reads > 0
        return always_reads or is_blind or self._wants_chunk or self._mode is not Mode.RUNNING

    def observe(self, observation: RobotObservation) -> None:
        limiter = self.limiter = self.limiter or self._start(observation)
        limiter.pose.measure(observation, may_be_moved_by_hand=self._was_paused or limiter.last is None)
        self._state = observation.state
        self._failed_reads = 0
        if limiter.pose.untrusted or self._untrusted_s is not None:
            self._doubt_pose(limiter, observation)
        if self.is_ending or not limiter.trusts_pose:
            return
        # A tick that copies the frames is the slowest, so the watch prefers another.
        if self._frozen or self._clock.now() - self._watched_s >= _WATCH_S * (1 + self._wants_chunk):
            self._watch_cameras(limiter, observation)
        is_due = self._wants_chunk and self._mode is Mode.RUNNING and not self._frozen
        if is_due or self.binding.policy.history > 1:
            self._history.add(self.reader.for_policy(observation))
        if is_due:
            self._scheduler.request(self._history.latest(), self.task, observation.time_s)

    def miss_reading(self, error: Exception) -> None:
        """Hold for this tick. After too many in a row, raise the error."""
        self._failed_reads += 1
        if self.limiter:
            self.limiter.pose.is_fresh = False
        self._raise_if_too_many(error, "reading", self._failed_reads)

    def sent(self, error: Exception | None) -> None:
        """Note whether a command was lost, which holds the next tick.

        After too many in a row, raise the error.
        """
        self._lost_commands = self._lost_commands + 1 if error else 0
        if error:
            self._raise_if_too_many(error, "command", self._lost_commands)

    def decide(self, task: str) -> Decision:
        """Choose this tick's command. Hold the operator's `sending` lock until that command is sent."""
        is_pose_stale = self._update(task)  # again, so that an order that came during the reading counts
        limiter = self.limiter
        cause = Hold.STALLED if is_pose_stale else self._cause_to_hold()
        if limiter is None or (is_pose_stale and not limiter.is_moving):
            return Decision(None, hold=cause or Hold.STARVED)
        if cause is Hold.HOMING:
            self._homing_commands = self._homing_commands or limiter.homing_commands()
            if (command := next(self._homing_commands, None)) is not None:
                return Decision(command, hold=Hold.HOMING)
            self._end_homing(limiter)
            cause = Hold.PAUSED
        if cause is Hold.HANDING_OVER:
            return self._follow_leader(limiter)
        if not cause and (step := self._scheduler.take()):
            command, causes = limiter.follow(step.action.tolist())
            return Decision(command, step, None, causes)
        last = limiter.last
        command = limiter.hold()
        is_needless = self.is_ending and command is last and not self._lost_commands
        return Decision(None if is_needless else command, hold=cause or Hold.STARVED)

    def end(self, decision: Decision, lateness_s: float) -> Tick:
        """Describe the tick, once the command is sent and the limiter knows what the robot made of it."""
        now_s = self._clock.now()
        step = decision.step
        if not self.report.ticks:
            self._started_s = now_s - lateness_s
        tick = Tick(
            index=self.report.ticks,
            time_s=now_s - self._started_s,
            lateness_s=lateness_s,
            action=self.limiter.last if self.limiter else None,
            request_id=step.stamp.request_id if step else None,
            row=step.row if step else None,
            observation_age_s=now_s - step.stamp.time_s if step else None,
            lead=self._scheduler.timeline.lead,
            overrun=lateness_s > 0.5 / self.binding.fps,
            deliveries=tuple(self._deliveries),
            limited=bool(decision.limited_by),
            task=self.task,
            state=self._state,
            proposed=step.action if step else decision.leader_action,
            sent=decision.command,
            limited_by=decision.limited_by,
            hold=decision.hold,
            wall_time_s=None if self.report.simulated else time.time(),
            limits=self.limiter.joints if self.limiter else None,
            seam=step.seam if step else None,
            drafted=bool(step and step.chunk.drafted),
            intervention=decision.leader_action is not None and decision.hold is None,
        )
        self._deliveries = []
        self._state = None
        if not self.is_ending:
            self.report.add(tick)
            self._warn_of(tick)
        return tick

    def require_progress(self, tick: Tick) -> None:
        """Raise if there has been no action for too long, in ticks and in time, as a caller may be late."""
        now_s = self._clock.now()
        fps = self.binding.fps
        if (
            not tick.starved
            or self._mode is not Mode.RUNNING
            or (self._is_new_task and self._scheduler.is_ready)
        ):
            self._starved_ticks = 0
            self._last_action_s = now_s
        self._is_new_task &= not self._scheduler.is_ready
        self._starved_ticks += tick.starved
        timeout_s = self._timeouts.policy_s
        if tick.action is None:
            timeout_s = max(timeout_s * _FIRST_ACTION_TIMEOUTS, self.binding.policy.start_timeout_s)
        if self._is_new_task:  # a new wording may load an encoder
            timeout_s = max(timeout_s, READY_TIMEOUT_S)
        if min(self._starved_ticks / fps, now_s - self._last_action_s + 1 / fps) <= timeout_s:
            return
        if self._frozen:
            raise RobotError(f"The camera {self._frozen[0]!r} stayed frozen for {timeout_s:g} s.")
        report = self.report
        raise PolicyError(
            f"The policy gave no usable action for {timeout_s:g} s. Of its requests, "
            f"{report.expired_requests} expired, {report.rejected_deliveries} were rejected, "
            f"and {report.stalls} were dropped as the loop stalled."
        )

    def finish(self, may_go_home: bool) -> None:
        """End the episode. Later ticks take the robot home, unless it is paused or taken over."""
        last = self._operator.end_episode()
        self.orders = last.interrupted(last.mode)  # so that any later order counts as a new one
        self._mode = Mode.HOMING if may_go_home and last.mode in (Mode.RUNNING, Mode.HOMING) else Mode.PAUSED
        self.is_ending = True
        self._end_takeover()
        self._drop_plan()

    @property
    def _was_paused(self) -> bool:
        ticks = self.report.last_ticks
        return self._mode is Mode.PAUSED or bool(ticks and ticks[-1].hold is Hold.PAUSED)

    def _update(self, task: str) -> bool:
        """Take in new orders and chunks. Return whether the loop has stalled since the last call."""
        has_stalled = self._notice_a_stall()
        self._follow_orders(task)
        if not self.is_ending:
            self._deliveries += self._scheduler.receive()
        return has_stalled

    def _cause_to_hold(self) -> Hold | None:
        if self._mode is Mode.PAUSED:
            return Hold.PAUSED
        if self._failed_reads:
            return Hold.FAILED_READING
        if self._lost_commands:
            return Hold.LOST_COMMAND
        if self.limiter and not self.limiter.trusts_pose:
            return Hold.STRAYED
        if self._mode is Mode.HOMING:
            return Hold.HOMING
        if self._frozen:
            return Hold.FROZEN_CAMERA
        if self._mode is Mode.LEADING:
            return Hold.HANDING_OVER
        return Hold.WARMING_UP if self._is_new_task and not self._scheduler.is_ready else None

    def _end_homing(self, limiter: Limiter) -> None:
        if not limiter.is_home:
            self.report.warn("The robot could not get home, so it holds where it is. A joint may be blocked.")
        if self.is_ending:
            self._mode = Mode.PAUSED
        else:
            self._operator.end_mode(self.orders, has_arrived=limiter.is_home)
        limiter.restart()

    def _follow_leader(self, limiter: Limiter) -> Decision:
        assert self._leader
        if self._takeover is None:
            operator = self._operator
            began = self.orders.interruptions
            self._takeover = Takeover(
                self._leader,
                limiter,
                self._safety,
                self._clock,
                lambda: operator.orders.interruptions == began,
            )
        target = self._takeover.next_target()
        if problem := self._takeover.problem:
            self.report.warn(f"{problem} The robot is paused.", f"leader {self.orders.interruptions}")
            self._operator.end_mode(self.orders)
            return Decision(limiter.hold(), hold=Hold.PAUSED)
        if target is None:
            return Decision(limiter.hold(), hold=Hold.HANDING_OVER)
        if not (target.is_easing or self._has_led):
            self._has_led = True
            self.report.takeovers += 1
            notify("The leader has the robot.")
        command, causes = limiter.follow(target.action.tolist(), is_leader=True)
        return Decision(command, None, Hold.HANDING_OVER if target.is_easing else None, causes, target.action)

    def _follow_orders(self, task: str) -> None:
        orders = self._operator.orders
        is_interrupted = orders.interruptions != self.orders.interruptions
        self.orders = orders
        if self.is_ending:
            if is_interrupted and (orders.is_stopped or orders.mode is not Mode.HOMING):
                self._mode = Mode.PAUSED
                self._drop_plan()
            return
        self._mode = Mode.PAUSED if orders.is_stopped else orders.mode
        task = task if orders.task is None else orders.task
        if is_interrupted:
            self._end_takeover()
        if is_interrupted or task != self.task:
            self._is_new_task |= task != self.task
            self.task = task
            self._drop_plan()
            self._scheduler.restart(task)

    def _end_takeover(self) -> None:
        if self._takeover:
            self._takeover.end()
        self._takeover = None
        self._has_led = False

    def _notice_a_stall(self) -> bool:
        """Return whether the loop has stalled, and if so drop the plan, which is out of date."""
        now_s = self._clock.now()
        stood_s = now_s - self._alive_s
        self._alive_s = now_s if self.limiter else math.inf  # the first reading waits for the cameras
        if stood_s <= 1 / self.binding.fps + STALL_S:
            return False
        assert self.limiter
        self.limiter.pose.is_fresh = False
        self.report.stalls += 1
        self.report.warn(f"The loop stood still for {stood_s:.1f} s, so its plan was dropped.", "stall")
        self._drop_plan()
        return True

    def _drop_plan(self) -> None:
        """Drop the plan, so that the next motion starts from a new observation and the measured pose."""
        self._history.clear()
        self._scheduler.drop()
        self._homing_commands = None
        if self.limiter:
            self.limiter.restart()
        if self._takeover:
            self._takeover.restart()

    def _raise_if_too_many(self, error: Exception, call: str, in_a_row: int) -> None:
        if in_a_row > self._safety.max_failed_reads:
            error.add_note(f"Failed {call}s in a row: {in_a_row}.")
            raise error
        self.report.warn(f"A {call} failed, so the robot held for a tick: {error!r}", f"failed {call}")

    def _start(self, observation: RobotObservation) -> Limiter:
        if problem := self.binding.describe_untrained_state(observation.state):
            if self._safety.refuse_untrained_state:
                raise InputError(
                    f"{problem} To run it so, pass --force, or `Safety(refuse_untrained_state=False)`."
                )
            self.report.warn(problem)
        return Limiter(self.binding, observation, self._clock, self._home)

    def _warn_of(self, tick: Tick) -> None:
        for cut in tick.limited_by.items():
            if self.limiter and cut not in self._reported_cuts:
                self._reported_cuts.add(cut)
                self.report.warn(self.limiter.describe_cut(*cut, tick.intervention), log=policy_logger)
        if self.report.ticks % (LAST_TICKS // 4) == 0:
            period_s = median(
                later.time_s - earlier.time_s for earlier, later in pairwise(self.report.last_ticks)
            )
            if period_s * self.binding.fps * _SLOW_RATE > 1:
                rates = f"{1 / period_s:.3g} Hz, not {self.binding.fps:g}"
                self.report.warn(f"The loop runs at {rates}, so the robot is slower than the policy.", "rate")

    def _doubt_pose(self, limiter: Limiter, observation: RobotObservation) -> None:
        """Hold for as long as a reading cannot be true, and end the run if it stays so."""
        now_s = self._clock.now()
        if (tracker := limiter.pose.untrusted) is None:
            self._untrusted_s = None
            if limiter.last is None and now_s - self._started_s < 2 * DOUBT_S:  # the first reading was wrong
                self.limiter = self._start(observation)
                self._drop_plan()
            return
        if self._untrusted_s is None or self._mode is Mode.PAUSED:
            self._untrusted_s = now_s
        if now_s - self._untrusted_s < DOUBT_S - 1 / self.binding.fps:
            return
        leap = f"{tracker.joint.key} leapt from {tracker.position:.4g} to {tracker.reading:.4g}"
        if now_s - self._untrusted_s > self._safety.robot_timeout_s:
            raise RobotError(
                f"The reading of {leap}, which no command explains, and stayed. Check its sensor."
            )
        self.report.warn(f"The reading of {leap}, so the robot held.", "wrong reading")
        self._drop_plan()

    def _watch_cameras(self, limiter: Limiter, observation: RobotObservation) -> None:
        self._watched_s = self._clock.now()
        if self.binding.robot.is_simulated:
            return
        moved = limiter.take_moved_joints()
        frozen = self._cameras.find_frozen(observation.frames, observation.state, moved, self._watched_s)
        for key in frozen:
            self.report.warn(f"The camera {key!r} has repeated one frame for {FROZEN_S:g} s.")
        if self._safety.hold_on_frozen_camera:
            if frozen and not self._frozen:
                self._drop_plan()
            self._frozen = frozen
