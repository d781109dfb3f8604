"""The tick, for a loop that has its own clock: a ROS 2 timer, asyncio or a simulator."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import compress
from numbers import Real
from typing import NoReturn

import numpy as np

from vlachunk.control.base import BaseController, TraceTarget, short_garbage_collections
from vlachunk.control.clocks import Clock, MonotonicClock
from vlachunk.control.operator import Orders
from vlachunk.control.own_loop import OwnRobot
from vlachunk.control.pacing import REPLAN_TICKS
from vlachunk.control.safety import Safety
from vlachunk.control.ticks import TickLoop
from vlachunk.control.traits import RobotTraits
from vlachunk.errors import CheckpointError, InputError, PolicyError
from vlachunk.types import Observation, Policy

type Command = dict[str, float]

_STAMP_SLACK_S = 0.1


class Controller(BaseController):
    """Splicing, expiry, limits and holds, one call a tick. The constructor waits for the policy to load."""

    def __init__(
        self,
        policy: Policy,
        fps: float = 30,
        *,
        joints: Sequence[str] | None = None,
        safety: Safety | None = None,
        rename_map: Mapping[str, str] | None = None,
        replan_ticks: int = REPLAN_TICKS,
        trace: TraceTarget = None,
        clock: Clock | None = None,
    ) -> None:
        """`joints` are the keys of the commands, and default to the policy's. See `Executor` too."""
        super().__init__(
            policy, fps, clock or MonotonicClock(), "async", replan_ticks, safety, rename_map, trace
        )
        self._robot = OwnRobot(self._policy.spec, joints, rename_map)
        self._loop: TickLoop | None = None
        self._fault: Exception | None = None
        self._stepped_s = math.inf
        self._given: Command = {}  # the last one returned, which stands even across a reset
        self._zeros: Command = {}  # for each velocity
        self._prepare(None)
        self._open = ExitStack()
        self._open.enter_context(short_garbage_collections())

    def step(self, observation: Observation, task: str = "", stamp: float | None = None) -> Command | None:
        """The command to send now, or None before the first action. It never blocks.

        `observation` is as `predict` takes it, and `stamp` is the `time.monotonic()` of its reading.
        If a fault finds a velocity standing, this call returns a zero, and the next one raises the fault.
        """
        if self._fault:
            self._raise_fault()
        if self._runner is None:
            raise InputError("The controller is closed.")
        try:
            action = self._tick(observation, task, stamp)
        except Exception as error:
            self._fault = error
            self._record_fault(error)
            if not self._is_moving:
                self._raise_fault()
            action = None
        return self._rest() if action is None else self._give(action)

    def stop(self) -> Command | None:
        """The last command to send, which holds the robot. Every later step holds too. From any thread."""
        self._operator.order(interrupts=True, stopped=True, goes_home=False)
        return self._resting()

    def reset(self) -> None:
        """Start a new episode, from the pose in the next observation. It also clears a pause, stop or fault.

        After a fault of the policy, this waits for it to load again.
        """
        fault, self._given = self._fault, self._given if self._is_moving else {}
        self._loop, self._fault, self._stepped_s, self._operator.orders = None, None, math.inf, Orders()
        if self._runner and isinstance(fault, PolicyError | CheckpointError):
            self._drop_worker()
            self._prepare(None)

    def close(self) -> None:
        self._open.close()
        super().close()

    def _raise_fault(self) -> NoReturn:
        """After bad input, the caller may mend it and call again. Any other fault lasts until `reset`."""
        fault = self._fault
        assert fault
        if isinstance(fault, InputError):
            self._fault = None
            if self.report:
                self.report.fault = None
        raise fault

    def _tick(self, observation: Observation, task: str, stamp: float | None) -> np.ndarray | None:
        now_s = self._clock.now()
        if stamp is not None and not (
            isinstance(stamp, float | Real) and -math.inf < stamp <= now_s + _STAMP_SLACK_S
        ):
            raise InputError(
                f"stamp must be a time.monotonic() that has passed, unlike {stamp!r}; it is {now_s:.1f}."
            )
        if self._loop is None or task != self._loop.task:
            self._policy.spec.require_task(task)
        reading = self._robot.read(observation)
        if self._loop is None:
            assert self._runner
            setup = self._set_up(self._robot.bind(reading), RobotTraits())
            self._zeros = dict.fromkeys(compress(setup.binding.action_keys, setup.is_difference), 0.0)
            self._loop = self._new_loop(setup, task, self._runner, is_warm=False)
        loop = self._loop
        loop.begin(task)
        loop.observe(reading, now_s if stamp is None else min(float(stamp), now_s))
        decision = loop.decide(task)
        tick = loop.end(decision, max(0.0, now_s - self._stepped_s - 1 / self._fps))
        self._stepped_s = now_s
        if self._trace:
            self._trace.add(tick)
        loop.require_progress(tick)
        return decision.command

    @property
    def _is_moving(self) -> bool:
        """Whether the last command that was returned has a velocity in it."""
        return bool(self._given) and self._given != self._resting()

    def _give(self, action: np.ndarray) -> Command:
        assert self._loop
        self._given = dict(zip(self._loop.setup.binding.action_keys, action.tolist(), strict=True))
        return self._given.copy()

    def _resting(self) -> Command | None:
        return self._given | self._zeros if self._given else None

    def _rest(self) -> Command | None:
        """For a tick with no command, as after a fault or a reset, so that no velocity is left standing."""
        if not self._is_moving:
            return None
        self._given = self._resting() or {}
        return self._given.copy()
