"""The real-time executor: it feeds a policy's verified actions to a robot, on time."""

import gc
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Self

from vlachunk.control.binding import bind
from vlachunk.control.boundary import wrap
from vlachunk.control.clocks import Clock, WallClock
from vlachunk.control.homing import return_to_start
from vlachunk.control.keeping_up import describe_keeping_up, time_request
from vlachunk.control.messages import Cancel, Prepare
from vlachunk.control.pacing import PACERS, REPLAN_TICKS
from vlachunk.control.report import RunReport, Tick
from vlachunk.control.robots import GuardedRobot, Robot
from vlachunk.control.runners import Runner, await_reply, start_runner
from vlachunk.control.safety import Safety, require_positive
from vlachunk.control.ticks import TickLoop, logger
from vlachunk.errors import CheckpointError, ChunkError, PolicyError, require_choice
from vlachunk.types import Policy

_ROUNDING_S = 1e-9


class Executor:
    """Runs a policy on a robot. Its worker lasts across runs, until `close` or the end of a `with` block."""

    def __init__(
        self,
        policy: Policy,
        robot: Robot,
        fps: float = 30,
        *,
        clock: Clock | None = None,
        mode: str = "async",
        replan_ticks: int = REPLAN_TICKS,
        safety: Safety | None = None,
        rename_map: Mapping[str, str] | None = None,
        dry_run: bool = False,
    ) -> None:
        """`replan_ticks` is the usual gap between requests when inference is faster than that.

        `mode="sync"` stops to think, as a baseline: the robot holds until a chunk is whole, then runs it.
        `rename_map` goes from the robot's names to the policy's. A dry run sends nothing.
        """
        self._policy = wrap(policy)
        require_positive("fps", fps)
        require_positive("replan_ticks", replan_ticks)
        require_choice("executor mode", mode, PACERS)
        trained_hz = self._policy.spec.rate_hz or fps
        if trained_hz != fps:
            logger.warning(
                f"The policy was trained at {trained_hz:g} Hz; at {fps:g} Hz it moves at another speed."
            )
        self._robot, self._fps = robot, fps
        self._pacing = partial(PACERS[mode], replan_ticks=replan_ticks)
        self._clock, self._safety = clock or WallClock(), safety or Safety()
        self._rename_map, self._dry_run = rename_map, dry_run
        self.report: RunReport | None = None  # of the latest run, even one that ended in an error
        self._ids = itertools.count()
        self._runner: Runner | None = None
        self._close_runner: Callable[[], object] = lambda: None

    def run(
        self,
        task: str,
        seconds: float | None = None,
        *,
        until: Callable[[], bool] | None = None,
        on_tick: Callable[[Tick], None] | None = None,
        read_every_tick: bool = False,
    ) -> RunReport:
        """Follow an instruction for `seconds`, or until `until()` is true at a tick's start.

        The policy is reset and warmed up before the robot is connected. `on_tick` runs after each command,
        in the tick's spare time.
        """
        self._policy.spec.require_task(task)
        if seconds is not None:
            require_positive("seconds", seconds)
        clock, fps, safety, self.report = self._clock, self._fps, self._safety, None
        binding = bind(self._robot, self._policy.spec, self._rename_map)
        robot = GuardedRobot(self._robot, binding, self._policy.spec, safety, clock, fps, self._dry_run)
        with ExitStack() as cleanup:
            cleanup.push(self._close_after_failure)
            cleanup.push(self._record_fault)
            runner = self._prepare(task)
            cleanup.enter_context(_short_garbage_collections())
            cleanup.enter_context(robot.connected())
            loop = TickLoop(task, robot, runner, clock, self._ids, fps, self._pacing, safety, read_every_tick)
            self.report = loop.report
            try:
                while seconds is None or loop.next_tick_s < seconds - _ROUNDING_S:
                    loop.wait()
                    if until and until():
                        break
                    tick = loop.tick()
                    if on_tick:
                        on_tick(tick)
            finally:
                runner.send(Cancel())
            if self._returns_to_start(robot):
                clock.sleep_until(loop.deadline_s)
                return_to_start(robot, clock, fps)
        return loop.report

    def describe_speed(self, task: str) -> str:
        """Load the policy where it will run, time it on a stand-in observation, and say if it keeps up."""
        self._policy.spec.require_task(task)
        with ExitStack() as cleanup:
            cleanup.push(self._close_after_failure)
            try:
                deliveries = time_request(self._prepare(task), self._ids, self._policy.spec, task)
            except ChunkError:
                return "The policy's speed is not known, as it has no valid answer to blank frames."
        return describe_keeping_up(deliveries, self._fps, self._safety.max_age_s)

    def close(self) -> None:
        self._close_runner()
        self._runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, task: str) -> Runner:
        if self._runner is None:
            self._runner = start_runner(self._policy, self._clock)
            self._close_runner = weakref.finalize(self, self._runner.close)
        message = Prepare(next(self._ids), task)
        self._runner.send(message)
        await_reply(self._runner, message.id)
        return self._runner

    def _returns_to_start(self, robot: GuardedRobot) -> bool:
        wanted = self._safety.return_to_start
        if wanted is None:
            wanted = robot.will_disconnect and hasattr(self._robot, "supports_position_hold")
        return wanted and not self._dry_run

    def _record_fault(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and self.report:
            self.report.fault = f"{type(error).__name__}: {error}".removesuffix(": ")

    def _close_after_failure(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, PolicyError | CheckpointError):
            self.close()  # the worker may be dead, so the next run starts another


@contextmanager
def _short_garbage_collections() -> Iterator[None]:
    """Hide existing objects from the collector: with torch imported, a full pass outlasts a tick."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
