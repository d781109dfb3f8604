"""The one tick, under both `Controller` and `Executor`. It neither sleeps nor touches a robot.

Its caller takes it through `begin`, `observe` if there is a reading, `decide` and `end`.
"""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlachunk.control.binding import Binding
from vlachunk.control.clocks import Clock
from vlachunk.control.commands import Commands, Decision
from vlachunk.control.limits import choose_limits, describe_untrained_state
from vlachunk.control.messages import Delivery
from vlachunk.control.notices import notify
from vlachunk.control.operator import Operator
from vlachunk.control.readings import FROZEN_S, CameraWatch, Observer, read_pose, read_state
from vlachunk.control.report import Hold, RunReport, Tick
from vlachunk.control.runners import READY_TIMEOUT_S
from vlachunk.control.safety import Safety
from vlachunk.control.supply import ActionSupply
from vlachunk.control.traits import RobotTraits
from vlachunk.errors import InputError, PolicyError, RobotError
from vlachunk.spec import PolicySpec
from vlachunk.types import Observation

_FIRST_ACTION_TIMEOUTS = 3  # a policy's first call may compile, and nothing is moving yet
_WATCH_S = 0.09  # between two looks for a frozen camera


@dataclass(frozen=True, eq=False)
class Setup:
    """What is settled before a run's first observation."""

    spec: PolicySpec
    binding: Binding
    traits: RobotTraits
    is_difference: np.ndarray  # [joints]
    safety: Safety
    fps: float
    home: np.ndarray | None = None  # [joints]; None is the run's first pose


class TickLoop:
    def __init__(
        self,
        setup: Setup,
        task: str,
        supply: ActionSupply,
        operator: Operator,
        clock: Clock,
        report: RunReport,
    ) -> None:
        self.setup, self.task, self.report = setup, task, report
        self.commands: Commands | None = None  # from the first observation on
        self._supply, self._operator, self._clock = supply, operator, clock
        self._orders = operator.orders  # as last followed
        self._recent: deque[Observation] = deque(
            maxlen=1 + (setup.spec.history - 1) * setup.spec.history_stride
        )
        self._watches = [
            CameraWatch(key) for key in setup.binding.cameras.values() if not setup.traits.is_simulated
        ]
        self._frozen: list[str] = []  # the cameras that the robot holds for
        self._way_home: Iterator[Decision] | None = None
        self._observer, self._watched_s, self._wants_chunk = Observer(setup.binding), -math.inf, False
        self._is_new_task = not supply.is_ready
        self._failed_in_a_row = self._starved_in_a_row = 0
        self._fed_s = self._started_s = clock.now()
        self._deliveries: list[Delivery] = []
        self._state: np.ndarray | None = None

    def begin(self, task: str) -> bool:
        """Whether this tick needs a reading."""
        self._follow_orders(task)
        self._deliveries += self._supply.receive()
        self._wants_chunk = self._supply.is_due
        is_blind = self.commands is None or self._failed_in_a_row > 0 or bool(self._frozen)
        return is_blind or self._is_due or self.setup.spec.history > 1

    def observe(self, reading: dict[str, Any], observed_s: float) -> None:
        binding, stride = self.setup.binding, self.setup.spec.history_stride
        state, pose = read_state(reading, binding), read_pose(reading, binding)
        self.commands = self.commands or self._start(state, pose)
        self.commands.pose, self._state, self._failed_in_a_row = pose, state, 0
        # A tick that copies the frames is the slowest, so the watch prefers another.
        if self._frozen or self._clock.now() - self._watched_s >= _WATCH_S * (1 + self._is_due):
            self._watch_cameras(reading, state)
        if self._is_due or self.setup.spec.history > 1:
            self._recent.append(self._observer.observe(reading, state))
        if self._is_due:
            *earlier, observation = reversed(list(self._recent)[::-stride])
            self._supply.request(
                observation | {"history": earlier} if earlier else observation, self.task, observed_s
            )

    def miss_reading(self, error: Exception) -> None:
        """The tick holds. After too many in a row, this raises the error."""
        self._failed_in_a_row += 1
        if self._failed_in_a_row > self.setup.safety.max_failed_reads:
            error.add_note(f"Failed readings in a row: {self._failed_in_a_row}.")
            raise error
        self.report.warn(f"A reading failed, so that tick held: {error!r}", "failed reading")

    def decide(self, task: str) -> Decision:
        self._follow_orders(task)  # again, so that an order that came during the reading counts
        self._deliveries += self._supply.receive()
        if self._way_home and (homing := next(self._way_home, None)):
            return homing
        self._way_home = None
        cause = self._cause_to_hold()
        if self.commands is None:
            return Decision(None, hold=cause or Hold.STARVED)
        step = None if cause else self._supply.take()
        return self.commands.follow(step) if step else self.commands.hold(cause or Hold.STARVED)

    def end(self, decision: Decision, lateness_s: float) -> Tick:
        """Once the command is sent, and `commands.last` is what the robot made of it."""
        tick = self.describe(decision, lateness_s)
        self.report.add(tick)
        if tick.limited:
            self.report.warn("An action was past a limit on position or step, and was cut to it.")
        return tick

    def describe(self, decision: Decision, lateness_s: float) -> Tick:
        now_s, step, keys = self._clock.now(), decision.step, self.setup.binding.action_keys
        if not self.report.ticks:
            self._started_s = now_s - lateness_s
        tick = Tick(
            index=self.report.ticks,
            time_s=now_s - self._started_s,
            lateness_s=lateness_s,
            action=self.commands.last if self.commands else None,
            request_id=step.anchor.request_id if step else None,
            row=step.row if step else None,
            observation_age_s=now_s - step.anchor.time_s if step else None,
            lead=self._supply.lead,
            overrun=lateness_s > 0.5 / self.setup.fps,
            deliveries=tuple(self._deliveries),
            limited=bool(decision.limited_by),
            task=self.task,
            state=self._state,
            proposed=step.action if step else None,
            sent=decision.command,
            limited_by={keys[index]: cause for index, cause in decision.limited_by.items()},
            hold=decision.hold,
            wall_time_s=None if self.report.simulated else time.time(),
            limits=self.commands.limits if self.commands else None,
        )
        self._deliveries, self._state = [], None
        return tick

    def require_progress(self, tick: Tick) -> None:
        """Both the ticks and the time must have run out, as a caller's own loop may be fast or late."""
        now_s, report = self._clock.now(), self.report
        if not tick.starved or (self._is_new_task and self._supply.is_ready):
            self._starved_in_a_row, self._fed_s = 0, now_s
        self._is_new_task &= not self._supply.is_ready
        self._starved_in_a_row += tick.starved
        timeout_s = self.setup.safety.policy_timeout_s * (
            _FIRST_ACTION_TIMEOUTS if tick.action is None else 1
        )
        timeout_s = max(timeout_s, READY_TIMEOUT_S * self._is_new_task)  # a new wording may load an encoder
        if (
            min(self._starved_in_a_row / self.setup.fps, now_s - self._fed_s + 1 / self.setup.fps)
            <= timeout_s
        ):
            return
        if self._frozen:
            raise RobotError(f"The camera {self._frozen[0]!r} stayed frozen for {timeout_s:g} s.")
        raise PolicyError(
            f"The policy gave no usable action for {timeout_s:g} s. Of its requests, "
            f"{report.expired_requests} expired and {report.rejected_deliveries} were rejected."
        )

    @property
    def _is_due(self) -> bool:
        is_held = self._orders.paused or self._orders.stopped or self._way_home or self._frozen
        return not is_held and self._wants_chunk

    def _cause_to_hold(self) -> Hold | None:
        if self._orders.paused or self._orders.stopped:
            return Hold.PAUSED
        if self._failed_in_a_row:
            return Hold.FAILED_READING
        if self._frozen:
            return Hold.FROZEN_CAMERA
        return Hold.WARMING_UP if self._is_new_task and not self._supply.is_ready else None

    def _follow_orders(self, task: str) -> None:
        earlier, self._orders = self._orders, self._operator.orders
        task = task if self._orders.task is None else self._orders.task
        is_interrupted = self._orders.interruptions != earlier.interruptions
        if is_interrupted:
            goes_home = self._orders.goes_home and self.commands
            self._way_home = goes_home.go_home(self.setup.fps) if goes_home else None
        if is_interrupted or task != self.task:
            self._is_new_task |= task != self.task
            self.task = task
            self._recent.clear()
            self._supply.restart(task)

    def _start(self, state: np.ndarray, pose: np.ndarray) -> Commands:
        setup, keys = self.setup, self.setup.binding.action_keys
        limits = choose_limits(
            setup.safety, setup.spec, setup.traits.ranges, keys, setup.is_difference, pose, setup.fps
        )
        if problem := describe_untrained_state(state, setup.binding.state_keys, setup.spec):
            if setup.safety.refuse_untrained_state:
                raise InputError(problem)
            self.report.warn(problem)
        if np.isinf([limits.low, limits.high, limits.max_step]).all():
            notify(
                "Neither the policy nor the robot states limits. Give --limits and --max-step, or a `Safety`."
            )
        return Commands(limits, pose, pose if setup.home is None else setup.home, setup.traits.holds_itself)

    def _watch_cameras(self, reading: Mapping[str, Any], state: np.ndarray) -> None:
        self._watched_s = self._clock.now()
        frozen = [each.key for each in self._watches if each.is_frozen(reading, state, self._watched_s)]
        for key in frozen:
            self.report.warn(
                f"The camera {key!r} has repeated one frame for {FROZEN_S:g} s, so it may be frozen."
            )
        if self.setup.safety.hold_on_frozen_camera:
            if frozen and not self._frozen:
                self._supply.drop()
            self._frozen = frozen
