"""What `Controller` and `Executor` share: the policy's worker, the operator's orders, and the trace."""

import gc
import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Self

from vlachunk.control.binding import Binding
from vlachunk.control.boundary import wrap
from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.control.limits import choose_differences
from vlachunk.control.messages import Prepare
from vlachunk.control.notices import flush_notices, logger, notify
from vlachunk.control.operator import Operator
from vlachunk.control.pacing import PACERS
from vlachunk.control.report import RunReport
from vlachunk.control.runners import Runner, await_ready, start_runner
from vlachunk.control.safety import Safety, require_positive, require_rate
from vlachunk.control.supply import ActionSupply
from vlachunk.control.ticks import Setup, TickLoop
from vlachunk.control.trace import Trace, new_run_folder
from vlachunk.control.traits import RobotTraits
from vlachunk.errors import CheckpointError, PolicyError, require_choice
from vlachunk.types import Policy

type TraceTarget = str | os.PathLike[str] | Trace | None
"""A folder, in which a new trace is made, or a trace that a command has set up."""


class BaseController:
    def __init__(
        self,
        policy: Policy,
        fps: float,
        clock: Clock,
        mode: str,
        replan_ticks: int,
        safety: Safety | None,
        rename_map: Mapping[str, str] | None,
        trace: TraceTarget,
    ) -> None:
        self._policy = wrap(policy)
        require_rate(fps)
        require_positive("replan_ticks", replan_ticks)
        require_choice("executor mode", mode, PACERS)
        trained_hz = self._policy.spec.rate_hz or fps
        if trained_hz != fps:
            logger.warning(
                f"The policy was trained at {trained_hz:g} Hz; at {fps:g} Hz it moves at another speed."
            )
        self._fps, self._clock, self._safety, self._rename_map = fps, clock, safety or Safety(), rename_map
        self._pacing = partial(PACERS[mode], replan_ticks=replan_ticks)
        self.report: RunReport | None = None  # of the latest run, even one that ended in an error
        self._operator, self._ids = Operator(), itertools.count()
        self._runner: Runner | None = None
        self._close_runner: Callable[[], object] = lambda: None
        self._trace = trace if isinstance(trace, Trace | None) else Trace(new_run_folder(Path(trace)), {})
        self._identity = self._policy.identity() if self._trace else {}
        self._announced: str | None = None

    @property
    def trace_path(self) -> Path | None:
        return self._trace.path if self._trace else None

    @property
    def paused(self) -> bool:
        return self._operator.orders.paused

    def pause(self) -> None:
        """Hold from the next tick on. No action from before the pause runs after it. From any thread."""
        self._operator.order(interrupts=True, paused=True, goes_home=False)

    def resume(self) -> None:
        """Go on from a new observation, once the robot is home if it is on its way. From any thread."""
        self._operator.order(paused=False)

    def go_home(self) -> None:
        """Ease back to the start pose, and pause there. From any thread."""
        self._operator.order(interrupts=True, paused=True, goes_home=True)

    def close(self) -> None:
        self._drop_worker()
        if self._trace:
            self._trace.flush()
        flush_notices()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, task: str | None) -> Runner:
        """Wait until the policy is loaded, and warm for the instruction if there is one."""
        if self._runner is None:
            self._runner = start_runner(self._policy, self._clock)
            self._close_runner = weakref.finalize(self, self._runner.close)
        with self._dropping_a_failed_worker():
            await_ready(self._runner, Prepare(next(self._ids), task), lambda: self._operator.orders.stopped)
        return self._runner

    @contextmanager
    def _dropping_a_failed_worker(self) -> Iterator[None]:
        try:
            yield
        except (PolicyError, CheckpointError):
            self._drop_worker()  # it may be dead, so the next run starts another
            raise

    def _drop_worker(self) -> None:
        self._close_runner()
        self._runner = None

    def _set_up(self, binding: Binding, traits: RobotTraits) -> Setup:
        spec, notice = self._policy.spec, binding.order_notice
        if notice and notice != self._announced:
            notify(notice)
        self._announced = notice
        is_difference = choose_differences(self._safety, spec, binding, traits)
        return Setup(spec, binding, traits, is_difference, self._safety, self._fps)

    def _new_loop(self, setup: Setup, task: str, runner: Runner, is_warm: bool) -> TickLoop:
        self.report = report = RunReport(simulated=isinstance(self._clock, VirtualClock))
        joints = setup.binding.action_keys
        supply = ActionSupply(
            runner, self._ids, self._pacing, self._clock, self._safety.max_age_s, joints, report
        )
        if not is_warm:
            supply.restart(task)
        if self._trace:
            self._trace.begin_episode(setup, self._identity)
        return TickLoop(setup, task, supply, self._operator, self._clock, report)

    def _record_fault(self, error: BaseException) -> None:
        if self.report:
            self.report.fault = f"{type(error).__name__}: {error}".removesuffix(": ")
            if self._trace:
                self._trace.add_fault(self.report.fault)


@contextmanager
def short_garbage_collections() -> Iterator[None]:
    """Hide existing objects from the collector: with torch imported, a full pass outlasts a tick."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
