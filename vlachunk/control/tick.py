"""The one tick, under both `Controller` and `Executor`. It neither sleeps nor touches a robot.

Its caller takes it through `begin`, `observe` if there is a reading, `decide` and `end`. Any thread gives
orders, and the tick follows them:

    RUNNING --pause--> PAUSED --resume--> RUNNING
    RUNNING or PAUSED --go_home--> HOMING --arrival--> PAUSED, or RUNNING if `resume` came on the way
    any mode --take_over--> LEADING --resume--> RUNNING, or PAUSED if the leader fails

A stop lies over whichever mode it finds, and lasts to the end of the episode. A pause outlasts the episode.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from threading import RLock
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from vlachunk.control.background import notify
from vlachunk.control.binding import CRAWL, Binding
from vlachunk.control.clocks import Clock
from vlachunk.control.leader import Leader, Takeover
from vlachunk.control.limits import Limiter, Safety, describe_untrained_state, read_pose
from vlachunk.control.messages import ChunkUpdate
from vlachunk.control.runners import READY_TIMEOUT_S
from vlachunk.control.scheduler import ChunkScheduler, Step
from vlachunk.control.trace import Hold, RunReport, Tick
from vlachunk.errors import InputError, PolicyError, RobotError
from vlachunk.observations import FROZEN_S, CameraWatch, FrameCopier, History, read_only, read_state
from vlachunk.types import Reading

_SENDING_TIMEOUT_S = 0.5  # the driver may be stuck
STALL_S = 0.5  # a tick that is this late ends the plan, and any speed
_FIRST_ACTION_TIMEOUTS = 3  # a policy's first call may compile, and nothing is moving yet
_DOUBT_S = 0.25  # for which a joint's sudden new pose may be a wrong reading
_WATCH_S = 0.09  # between two looks for a frozen camera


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
        self._change(lambda now: replace(now, task=task))

    def arrive_home(self, followed: Orders) -> None:
        """From the tick, which was following these orders."""

        def arrived(now: Orders) -> Orders:
            if now.interruptions != followed.interruptions:
                return now
            return replace(now, mode=Mode.RUNNING if now.resumes_at_home else Mode.PAUSED)

        self._change(arrived)

    def is_leading(self, followed: Orders) -> bool:
        """Whether the takeover of these orders still stands."""
        now = self.orders
        return now.mode is Mode.LEADING and now.interruptions == followed.interruptions

    def lose_leader(self, followed: Orders) -> None:
        """From the tick."""
        self._change(lambda now: now.interrupted(Mode.PAUSED) if self.is_leading(followed) else now)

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


class Decision(NamedTuple):
    """What a tick is to send."""

    command: np.ndarray | None  # None if it sends nothing
    step: Step | None = None
    hold: Hold | None = None
    limited_by: Mapping[str, str] = MappingProxyType({})
    led: np.ndarray | None = None  # the leader's action, or one that eases to it

    @property
    def moves(self) -> bool:
        return self.hold in (None, Hold.HOMING) or self.led is not None


@dataclass(eq=False)
class TickLoop:
    binding: Binding
    _safety: Safety
    task: str
    _scheduler: ChunkScheduler
    _operator: OperatorState
    _clock: Clock
    report: RunReport
    _home: Sequence[float] | None = None  # a pose [joints], by default the first one
    _leader: Leader | None = None

    def __post_init__(self) -> None:
        self.limiter: Limiter | None = None  # from the first observation on
        self._orders = self._operator.orders  # as last followed
        self._way_home: Iterator[np.ndarray] | None = None
        self._takeover: Takeover | None = None
        self._has_led = False  # in this takeover
        self._is_new_task = not self._scheduler.is_ready
        binding = self.binding
        spec = binding.policy
        self._frames = FrameCopier(binding.cameras)
        self._history = History(spec)
        self._watches = [] if binding.robot.is_simulated else list(map(CameraWatch, binding.cameras.values()))
        self._watched_s = -math.inf
        self._frozen: list[str] = []  # the cameras that the robot holds for
        self._strayed_s: float | None = None  # since when a joint is not where it was sent

        self._wants_chunk = False
        self._deliveries: list[ChunkUpdate] = []
        self._state: np.ndarray | None = None
        self._failed_reads = 0  # in a row, like the next two
        self._lost_commands = 0
        self._starved_ticks = 0
        self._fed_s = self._started_s = self._clock.now()
        self._alive_s = math.inf  # when the loop was last seen to run

    @property
    def bears_lost_commands(self) -> bool:
        """Whether the last command failed in a way that may pass."""
        return 0 < self._lost_commands <= self._safety.max_failed_reads

    def begin(self, task: str) -> bool:
        """Whether this tick needs a reading. A simulation's are costly, and nobody moves it by hand."""
        self._notice_a_stall()
        self._follow_orders(task)
        self._deliveries += self._scheduler.receive()
        self._wants_chunk = self._scheduler.is_due
        is_blind = self.limiter is None or self._failed_reads > 0 or self._strayed_s is not None
        always_reads = self.binding.policy.history > 1 or not self.binding.robot.is_simulated
        return is_blind or self._is_due or always_reads or self._orders.mode is Mode.LEADING

    def observe(self, reading: Reading, observed_s: float) -> None:
        spec = self.binding.policy
        state = read_only(read_state(reading, self.binding.state_keys, self.binding.cameras.values()))
        pose = read_pose(reading, self.binding.joints)
        self.limiter = self.limiter or self._start(state, pose)
        self.limiter.measure(pose)
        self._state = state
        self._failed_reads = 0
        self._watch_pose(self.limiter)
        # A tick that copies the frames is the slowest, so the watch prefers another.
        if self._frozen or self._clock.now() - self._watched_s >= _WATCH_S * (1 + self._is_due):
            self._watch_cameras(reading, state)
        if self._is_due or spec.history > 1:
            self._history.add(self._frames.observe(reading, state))
        if self._is_due:
            self._scheduler.request(self._history.latest(), self.task, observed_s)

    def miss_reading(self, error: Exception) -> None:
        """The tick holds. After too many in a row, this raises the error."""
        self._failed_reads += 1
        self._bear(error, "reading", self._failed_reads)

    def sent(self, error: Exception | None) -> None:
        """After a lost command, the next tick holds. After too many in a row, this raises the error."""
        self._lost_commands = self._lost_commands + 1 if error else 0
        if error:
            self._bear(error, "command", self._lost_commands)

    def decide(self, task: str) -> Decision:
        """Call it while holding the operator's `sending`, and send the command before letting go."""
        is_pose_stale = self._notice_a_stall()
        self._follow_orders(task)  # again, so that an order that came during the reading counts
        self._deliveries += self._scheduler.receive()
        limiter = self.limiter
        cause = Hold.STALLED if is_pose_stale else self._cause_to_hold()
        if limiter is None or (is_pose_stale and not limiter.is_moving):
            return Decision(None, hold=cause or Hold.STARVED)
        if cause is Hold.HOMING:
            self._way_home = self._way_home or limiter.way_home()
            if (command := next(self._way_home, None)) is not None:
                return Decision(command, hold=Hold.HOMING)
            self._operator.arrive_home(self._orders)
            limiter.restart()
            cause = Hold.PAUSED
        if cause is Hold.HANDING_OVER:
            return self._follow_leader(limiter)
        if not cause and (step := self._scheduler.take()):
            command, causes = limiter.follow(step.action)
            return Decision(command, step, None, causes)
        return Decision(limiter.hold(), hold=cause or Hold.STARVED)

    def end(self, decision: Decision, lateness_s: float) -> Tick:
        """Once the command is sent, and the limiter knows what the robot made of it."""
        tick = self.describe(decision, lateness_s)
        self.report.add(tick)
        if tick.limited:
            self._warn_of_limits(tick)
        return tick

    def describe(self, decision: Decision, lateness_s: float) -> Tick:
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
            lead=self._scheduler.lead,
            overrun=lateness_s > 0.5 / self.binding.fps,
            deliveries=tuple(self._deliveries),
            limited=bool(decision.limited_by),
            task=self.task,
            state=self._state,
            proposed=step.action if step else decision.led,
            sent=decision.command,
            limited_by=decision.limited_by,
            hold=decision.hold,
            wall_time_s=None if self.report.simulated else time.time(),
            limits=self.limiter.joints if self.limiter else None,
            seam=step.seam if step else None,
            drafted=bool(step and step.chunk.drafted),
        )
        tick.intervention = self._orders.mode is Mode.LEADING and not tick.paused
        self._deliveries = []
        self._state = None
        return tick

    def require_progress(self, tick: Tick) -> None:
        """Both the ticks and the time must have run out, as a caller's own loop may be fast or late."""
        now_s = self._clock.now()
        fps = self.binding.fps
        is_held_by_order = not self._orders.lets_the_policy_drive
        if not tick.starved or is_held_by_order or (self._is_new_task and self._scheduler.is_ready):
            self._starved_ticks = 0
            self._fed_s = now_s
        self._is_new_task &= not self._scheduler.is_ready
        self._starved_ticks += tick.starved
        timeout_s = self._safety.policy_timeout_s
        if tick.action is None:
            timeout_s = max(timeout_s * _FIRST_ACTION_TIMEOUTS, self.binding.policy.start_timeout_s)
        if self._is_new_task:  # a new wording may load an encoder
            timeout_s = max(timeout_s, READY_TIMEOUT_S)
        if min(self._starved_ticks / fps, now_s - self._fed_s + 1 / fps) <= timeout_s:
            return
        if self._frozen:
            raise RobotError(f"The camera {self._frozen[0]!r} stayed frozen for {timeout_s:g} s.")
        report = self.report
        raise PolicyError(
            f"The policy gave no usable action for {timeout_s:g} s. Of its requests, "
            f"{report.expired_requests} expired, {report.rejected_deliveries} were rejected, "
            f"and {report.stalls} were dropped as the loop stalled."
        )

    @property
    def _is_due(self) -> bool:
        trusts_reading = not self._frozen and self._strayed_s is None
        return self._wants_chunk and self._orders.lets_the_policy_drive and trusts_reading

    def _cause_to_hold(self) -> Hold | None:
        orders = self._orders
        if orders.mode is Mode.PAUSED or orders.is_stopped:
            return Hold.PAUSED
        if self._failed_reads:
            return Hold.FAILED_READING
        if self._lost_commands:
            return Hold.LOST_COMMAND
        if self._strayed_s is not None:
            return Hold.STRAYED
        if orders.mode is Mode.HOMING:
            return Hold.HOMING
        if self._frozen:
            return Hold.FROZEN_CAMERA
        if orders.mode is Mode.LEADING:
            return Hold.HANDING_OVER
        return Hold.WARMING_UP if self._is_new_task and not self._scheduler.is_ready else None

    def _follow_leader(self, limiter: Limiter) -> Decision:
        assert self._leader
        if self._takeover is None:
            is_wanted = partial(self._operator.is_leading, self._orders)
            self._takeover = Takeover(self._leader, limiter, self._safety, self._clock, is_wanted)
        target = self._takeover.next_target()
        if problem := self._takeover.problem:
            self.report.warn(f"{problem} The robot is paused.", f"leader {self._orders.interruptions}")
            self._operator.lose_leader(self._orders)
            return Decision(limiter.hold(), hold=Hold.PAUSED)
        if target is None:
            return Decision(limiter.hold(), hold=Hold.HANDING_OVER)
        if not (target.is_easing or self._has_led):
            self._has_led = True
            self.report.takeovers += 1
            notify("The leader has the robot.")
        command, causes = limiter.follow(target.action)
        return Decision(command, None, Hold.HANDING_OVER if target.is_easing else None, causes, target.action)

    def _follow_orders(self, task: str) -> None:
        earlier = self._orders
        self._orders = self._operator.orders
        task = task if self._orders.task is None else self._orders.task
        is_interrupted = self._orders.interruptions != earlier.interruptions
        if is_interrupted:
            self._way_home = None
            if self._takeover:
                self._takeover.end()
            self._takeover = None
            self._has_led = False
        if is_interrupted or task != self.task:
            self._is_new_task |= task != self.task
            self.task = task
            self._break_off()
            self._scheduler.restart(task)

    def _notice_a_stall(self) -> bool:
        """After one, the plan is about a scene that has gone."""
        now_s = self._clock.now()
        stood_s = now_s - self._alive_s
        self._alive_s = now_s if self.limiter else math.inf  # the first reading waits for the cameras
        if stood_s <= 1 / self.binding.fps + STALL_S:
            return False
        self.report.stalls += 1
        self.report.warn(f"The loop stood still for {stood_s:.1f} s, so its plan was dropped.", "stall")
        self._break_off()
        self._way_home = None
        return True

    def _break_off(self) -> None:
        """What follows starts from a new observation, and from the measured pose."""
        self._history.clear()
        self._scheduler.drop()
        if self.limiter:
            self.limiter.restart()
        if self._takeover:
            self._takeover.restart()

    def _bear(self, error: Exception, call: str, in_a_row: int) -> None:
        if in_a_row > self._safety.max_failed_reads:
            error.add_note(f"Failed {call}s in a row: {in_a_row}.")
            raise error
        self.report.warn(f"A {call} failed, so the robot held for a tick: {error!r}", f"failed {call}")

    def _start(self, state: np.ndarray, pose: list[float]) -> Limiter:
        binding = self.binding
        if problem := describe_untrained_state(state, binding.state_keys, binding.policy):
            if self._safety.refuse_untrained_state:
                raise InputError(
                    f"{problem} To run it so, pass --force, or `Safety(refuse_untrained_state=False)`."
                )
            self.report.warn(problem)
        return Limiter(binding.joints, binding.fps, pose, self._home)

    def _warn_of_limits(self, tick: Tick) -> None:
        if any(joint.crawls and joint.key in tick.limited_by for joint in self.binding.joints):
            self.report.warn(
                f"Nothing states some joints' units or ranges, so they move by {CRAWL:g} a second at most. "
                "Give --max-step, or `Safety(max_step=...)`."
            )
        else:
            self.report.warn("An action was past a limit on position or step, and was cut to it.")

    def _watch_pose(self, limiter: Limiter) -> None:
        """To follow a wrong reading at once would fling the arm, so the robot holds until it has lasted."""
        now_s = self._clock.now()
        if not limiter.has_strayed:
            self._strayed_s = None
        elif self._strayed_s is None:
            self._strayed_s = now_s
        elif now_s - self._strayed_s >= _DOUBT_S:
            self.report.warn("A joint was moved by something else, so the robot went on from its new pose.")
            self._strayed_s = None
            self._way_home = None
            self._break_off()

    def _watch_cameras(self, reading: Reading, state: np.ndarray) -> None:
        self._watched_s = self._clock.now()
        frozen = [each.key for each in self._watches if each.is_frozen(reading, state, self._watched_s)]
        for key in frozen:
            self.report.warn(f"The camera {key!r} has repeated one frame for {FROZEN_S:g} s.")
        if self._safety.hold_on_frozen_camera:
            if frozen and not self._frozen:
                self._break_off()
            self._frozen = frozen
