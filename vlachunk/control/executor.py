"""The real-time executor: a clock and a robot around the tick."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from threading import RLock

from vlachunk.control.base import BaseController, TraceTarget, short_garbage_collections
from vlachunk.control.binding import bind
from vlachunk.control.clocks import Clock, VirtualClock, WallClock
from vlachunk.control.keeping_up import describe_keeping_up, time_request
from vlachunk.control.messages import Cancel
from vlachunk.control.notices import flush_notices, notify
from vlachunk.control.operator import Orders
from vlachunk.control.pacing import REPLAN_TICKS
from vlachunk.control.report import RunReport, Tick
from vlachunk.control.robots import GuardedRobot, Robot
from vlachunk.control.safety import Safety, require_positive
from vlachunk.control.signals import Signals, Takes
from vlachunk.control.ticker import Ticker
from vlachunk.control.ticks import Setup
from vlachunk.control.traits import read_traits, require_robot
from vlachunk.errors import ChunkError, InputError
from vlachunk.types import Policy

_ROUNDING_S = 1e-9


@dataclass
class _Connection:
    robot: GuardedRobot
    signals: Signals
    setup: Setup


class Executor(BaseController):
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
        trace: TraceTarget = None,
    ) -> None:
        """`replan_ticks` is the usual gap between requests when inference is faster than that.

        `mode="sync"` stops to think, as a baseline: the robot holds until a chunk is whole, then runs it.
        `rename_map` goes from the robot's names to the policy's. A dry run sends nothing. `trace` is a
        folder in which to write a new trace, for `vlachunk inspect`.
        """
        if robot is not None:  # `describe_speed` needs none
            require_robot(robot, is_ready=False)
        super().__init__(policy, fps, clock or WallClock(), mode, replan_ticks, safety, rename_map, trace)
        self._robot, self._dry_run = robot, dry_run
        self._connection: _Connection | None = None
        self._running, self._is_running, self._closes_after_run = RLock(), False, False

    def run(
        self,
        task: str,
        seconds: float | None = None,
        *,
        until: Callable[[], bool] | None = None,
        on_tick: Callable[[Tick], None] | None = None,
        read_every_tick: bool = False,
    ) -> RunReport:
        """Follow an instruction for `seconds`, or until `until()` is true at a tick's start, or until `stop`.

        The policy is reset and warmed up before the robot is connected. `on_tick` runs after each command,
        in the tick's spare time.
        """
        self._policy.spec.require_task(task)
        if seconds is not None:
            require_positive("seconds", seconds)
        with self._one_run(), self._dropping_a_failed_worker():
            setup = self._connection.setup if self._connection else self._preflight()
            runner = self._prepare(task)
            if self._operator.orders.stopped:
                self.report = RunReport(simulated=isinstance(self._clock, VirtualClock))
                return self.report
            with short_garbage_collections(), self._connected(setup) as connection:
                loop = self._new_loop(connection.setup, task, runner, is_warm=True)
                reads = read_every_tick or bool(self._trace and self._trace.needs_readings)
                ticker = Ticker(loop, connection.robot, self._clock, self._trace, reads)
                with (
                    connection.signals.taking(Takes.NONE),
                    _ending_with(lambda: self._wind_down(ticker, connection)),
                ):
                    try:
                        self._tick_until(ticker, connection.signals, task, seconds, until, on_tick)
                    finally:
                        runner.send(Cancel())
            return loop.report

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Stay connected over several runs. Home is where the first began, and the stop is at the end."""
        with self._connected(self._preflight()) as connection, connection.signals.taking(Takes.ANY):
            yield

    def set_task(self, task: str) -> None:
        """Follow another instruction. The robot holds until its first actions come. From any thread."""
        self._policy.spec.require_task(task)
        self._operator.order(task=task)

    def stop(self) -> None:
        """End the run as if its time were up, or the next one if none is under way. From any thread."""
        self._operator.order(stopped=True)

    def describe_speed(self, task: str) -> str:
        """Load the policy where it will run, time it on a stand-in observation, and say if it keeps up."""
        self._policy.spec.require_task(task)
        with self._dropping_a_failed_worker():
            try:
                deliveries = time_request(self._prepare(task), self._ids, self._policy.spec, task)
            except ChunkError:
                return "The policy's speed is not known, as it has no valid answer to blank frames."
        return describe_keeping_up(deliveries, self._fps, self._safety.max_age_s)

    def close(self) -> None:
        """End the worker. A run that is under way is stopped first."""
        if self._is_running:
            self.stop()
        with self._running:
            self._closes_after_run = self._is_running  # only the run's own thread gets here during it
            if not self._is_running:
                super().close()

    @contextmanager
    def _one_run(self) -> Iterator[None]:
        if self._is_running:
            raise InputError("This executor is already running. Call stop() first.")
        with self._running:
            self._is_running, self.report = True, None
            try:
                yield
            except BaseException as error:
                self._record_fault(error)
                raise
            finally:
                self._is_running, self._operator.orders = False, Orders()
                if self._trace:
                    self._trace.flush()
                flush_notices()
                if self._closes_after_run:
                    self.close()

    def _preflight(self) -> Setup:
        require_robot(self._robot, is_ready=True)
        return self._set_up(bind(self._robot, self._policy.spec, self._rename_map), read_traits(self._robot))

    @contextmanager
    def _connected(self, setup: Setup) -> Iterator[_Connection]:
        if self._connection:
            self._connection.signals.forget()
            yield self._connection
            return
        keys, timeout_s = setup.binding.action_keys, self._safety.robot_timeout_s
        robot = GuardedRobot(self._robot, keys, timeout_s, self._clock, self._dry_run)
        with Signals() as signals, _ending_with(robot.stop):
            with signals.taking(Takes.ANY):
                robot.connect()
            self._connection = _Connection(robot, signals, replace(setup, traits=read_traits(self._robot)))
            try:
                yield self._connection
            finally:
                self._connection = None

    def _tick_until(
        self,
        ticker: Ticker,
        signals: Signals,
        task: str,
        seconds: float | None,
        until: Callable[[], bool] | None,
        on_tick: Callable[[Tick], None] | None,
    ) -> None:
        while seconds is None or ticker.next_tick_s < seconds - _ROUNDING_S:
            with signals.taking(Takes.ANY):
                ticker.wait()
                if (until and until()) or self._operator.orders.stopped:
                    break
            with signals.taking(Takes.SECOND):
                tick = ticker.tick(task)
            if on_tick:
                with signals.taking(Takes.ANY):
                    on_tick(tick)
        ticker.require_a_reading()

    def _wind_down(self, ticker: Ticker, connection: _Connection) -> None:
        robot, wanted = connection.robot, self._safety.return_to_start
        if wanted is None:
            wanted = robot.will_disconnect and connection.setup.traits.is_lerobots
        if ticker.home is not None:
            connection.setup = replace(connection.setup, home=ticker.home)
        if not robot.is_stopped:  # as it is if a call was stuck for long
            with _ending_with(robot.rest):
                if wanted and not self._dry_run and robot.takes_commands:
                    ticker.go_home(lambda: connection.signals.is_insistent)


@contextmanager
def _ending_with(end: Callable[[], None]) -> Iterator[None]:
    """However the block ends, `end` is called, and the first error is the one raised."""
    try:
        yield
    except BaseException as error:
        try:
            end()
        except Exception as second:
            error.add_note(note := f"Stopping the robot failed too: {second!r}")
            notify(note)
        raise
    end()
