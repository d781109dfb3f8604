"""What `Controller` and `Executor` share: the policy's worker, the operator's orders, and the trace."""

import gc
import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from vlachunk.control.binding import Binding, bind
from vlachunk.control.boundary import wrap
from vlachunk.control.clocks import Clock, VirtualClock
from vlachunk.control.drafting import DraftingRunner, DraftingScheduler
from vlachunk.control.messages import Prepare
from vlachunk.control.notices import flush_notices, notify
from vlachunk.control.operator import Mode, OperatorState
from vlachunk.control.report import RunReport
from vlachunk.control.robot_spec import RobotSpec
from vlachunk.control.runners import Runner, await_ready, start_runner
from vlachunk.control.safety import Safety, require_positive
from vlachunk.control.scheduler import MODES, ChunkScheduler, Schedule
from vlachunk.control.tick import TickLoop
from vlachunk.control.trace import Trace, new_run_folder
from vlachunk.errors import CheckpointError, PolicyError, require_choice
from vlachunk.types import Policy

type TraceTarget = str | os.PathLike[str] | Trace | None
"""A folder, in which a new trace is made, or a trace that a command has set up."""


class BaseController:
    def __init__(
        self,
        policy: Policy,
        fps: float | None,
        clock: Clock,
        mode: str,
        replan_ticks: int | None,
        safety: Safety | None,
        rename_map: Mapping[str, str] | None,
        trace: TraceTarget,
    ) -> None:
        self._policy = wrap(policy)
        self._clock = clock
        self._safety = safety or Safety()
        self._rename_map = rename_map
        spec = self._policy.spec
        self.fps = self._safety.choose_rate(fps, spec)
        replan_ticks = spec.replan_ticks if replan_ticks is None else replan_ticks
        require_positive("replan_ticks", replan_ticks)
        require_choice("executor mode", mode, MODES)
        max_age_s = self._safety.choose_max_age_s(self.fps, spec)
        self._schedule = Schedule(replan_ticks, max_age_s, stops_to_think=mode == "sync")
        self.report: RunReport | None = None  # of the latest run, even one that ended in an error
        self._operator = OperatorState()
        self._ids = itertools.count()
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
        orders = self._operator.orders
        return orders.mode is Mode.PAUSED or (orders.mode is Mode.HOMING and not orders.resumes_at_home)

    def pause(self) -> None:
        """Hold until `resume`, even into the next episode. The plan is dropped. From any thread."""
        self._operator.pause()

    def resume(self) -> None:
        """Go on from a new observation, once the robot is home if it is on its way. From any thread."""
        self._operator.resume()

    def go_home(self) -> None:
        """Ease back to the start pose, and pause there. From any thread."""
        self._operator.go_home()

    def close(self) -> None:
        self._drop_worker()
        flush_notices()
        if self._trace:
            self._trace.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, task: str | None) -> Runner:
        """Wait until the policy is loaded, and warm for the instruction if there is one."""
        if self._runner is None:
            self._runner = start_runner(self._policy, self._clock)
            if self._policy.spec.is_audited and not self._schedule.stops_to_think:
                self._runner = DraftingRunner(self._runner, self._policy.spec, self._clock)
            self._close_runner = weakref.finalize(self, self._runner.close)
        with self._dropping_a_failed_worker():
            await_ready(
                self._runner, Prepare(next(self._ids), task), lambda: self._operator.orders.is_stopped
            )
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

    def _bind(self, robot: RobotSpec) -> Binding:
        binding = bind(self._policy.spec, robot, self.fps, self._safety, self._rename_map)
        if binding.order_notice not in (None, self._announced):
            notify(str(binding.order_notice))
        self._announced = binding.order_notice
        return binding

    def _new_loop(
        self, binding: Binding, task: str, runner: Runner, is_warm: bool, home: Sequence[float] | None = None
    ) -> TickLoop:
        clock = self._clock
        self.report = RunReport(simulated=isinstance(clock, VirtualClock))
        settings = self._ids, self._schedule, clock, binding.action_keys, self.report
        scheduler = (
            DraftingScheduler(runner, *settings)
            if isinstance(runner, DraftingRunner)
            else ChunkScheduler(runner, *settings)
        )
        if not is_warm:
            scheduler.restart(task)
        if self._trace:
            self._trace.begin_episode(binding, self._safety, self._identity)
        return TickLoop(binding, self._safety, task, scheduler, self._operator, clock, self.report, home)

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
