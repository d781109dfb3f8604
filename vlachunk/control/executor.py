"""`Executor`, which runs the control loop on a robot in real time."""

import atexit
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from threading import RLock, current_thread

from vlachunk.control.background import flush_notices, notify, short_garbage_collections
from vlachunk.control.binding import Binding, require_same_robot
from vlachunk.control.clocks import Clock, VirtualClock, WallClock
from vlachunk.control.controller import BaseController, TraceTarget
from vlachunk.control.interrupts import SignalMode, Signals
from vlachunk.control.leader import Leader
from vlachunk.control.messages import Cancel
from vlachunk.control.orders import OperatorState
from vlachunk.control.robot import GuardedRobot
from vlachunk.control.runners import describe_keeping_up, time_request
from vlachunk.control.safety import Safety
from vlachunk.control.tick import Decision, TickLoop
from vlachunk.control.trace import RunReport, Tick, Trace
from vlachunk.errors import (
    CheckpointError,
    ChunkError,
    InputError,
    PolicyError,
    WriteError,
    require_positive,
    require_type,
)
from vlachunk.hardware import TRANSIENT_ERRORS, Robot, Teleoperator, describe_robot, require_robot
from vlachunk.observations import require_task
from vlachunk.types import Policy, Reading

_ROUNDING_S = 1e-9
_HEAD_START_MARGIN = 2.0  # times the last reading's cost
_MAX_HEAD_START = 1 / 3  # of a period
_EXIT_TIMEOUT_S = 10.0  # for a run in another thread to go home


@dataclass
class _Connection:
    robot: GuardedRobot
    signals: Signals
    home: dict[int, float] | None = None


class Executor(BaseController):
    """Runs a policy on a robot. Its worker lasts across runs, until `close` or the end of a `with` block."""

    def __init__(
        self,
        policy: Policy,
        robot: Robot | None,
        fps: float | None = None,
        *,
        clock: Clock | None = None,
        mode: str = "async",
        replan_ticks: int | None = None,
        safety: Safety | None = None,
        rename_map: Mapping[str, str] | None = None,
        dry_run: bool = False,
        trace: TraceTarget = None,
        leader: Teleoperator | Leader | None = None,
    ) -> None:
        """Set up a run. `fps` defaults to the policy's own rate, or else 30.

        `replan_ticks` is the usual gap between requests, and its default depends on the kind of policy.
        With `mode="sync"`, which is a baseline, the robot holds until a chunk is complete, and then runs it.
        `rename_map` goes from the robot's names to the policy's. A dry run sends nothing. `trace` is a
        folder in which to write a new trace, for `vlachunk inspect`. `leader` is a LeRobot teleoperator,
        for `take_over`.
        """
        if robot is not None:  # `describe_speed` needs none
            require_robot(robot, is_ready=False)
        super().__init__(
            policy, fps, clock or WallClock(), mode, replan_ticks, safety, rename_map, trace, leader
        )
        self._robot = robot
        self._dry_run = dry_run
        if dry_run and self._leader:
            self._leader.is_motorised = False  # so that nothing at all moves
        self._connection: _Connection | None = None
        self._binding: Binding | None = None  # for that connection, with the robot's calibration
        self._running = RLock()
        self._is_running = False
        self._is_ending = False  # whether the run has stopped its policy
        self._closes_after_run = False

    def run(
        self,
        task: str,
        seconds: float | None = None,
        *,
        until: Callable[[], bool] | None = None,
        on_tick: Callable[[Tick], object] | None = None,
        read_every_tick: bool = False,
    ) -> RunReport:
        """Follow an instruction for `seconds`, or until `until()` is true at a tick's start, or until `stop`.

        The policy is reset and warmed up before the robot is connected. `on_tick` runs after each command,
        in the tick's spare time. A simulated robot is read only for a request, unless `read_every_tick`.
        """
        require_task(task, self._policy.spec)
        if seconds is not None:
            require_positive("seconds", seconds)
        for name, function in (("until", until), ("on_tick", on_tick)):
            require_type(name, function, Callable | None, "a function")  # type: ignore[arg-type]
        with self._one_run(), self._dropping_a_failed_worker():
            binding = self._binding or self._bind_robot()
            runner = self._prepare(task)
            if self._operator.orders.is_stopped:
                self.report = RunReport(simulated=isinstance(self._clock, VirtualClock))
                return self.report
            with short_garbage_collections(), self._connected(binding) as connection:
                loop = self._new_loop(self._binding or binding, task, runner, True, connection.home)
                reads = read_every_tick or bool(self._trace and self._trace.needs_readings)
                ticker = _Ticker(loop, connection.robot, self._operator, self._clock, self._trace, reads)
                with (
                    connection.signals.taking(SignalMode.NONE),
                    _finally_call(lambda: self._end_motion(loop, ticker, connection)),
                ):
                    try:
                        self._tick_until(ticker, connection.signals, task, seconds, until, on_tick)
                    finally:
                        runner.send(Cancel())
            return loop.report

    @contextmanager
    def connected(self, *others: "Executor") -> Iterator[None]:
        """Stay connected over several runs. Home is where the first began, and the stop is at the end.

        `others` are executors of the same robot, whose runs share all of that.
        """
        binding = self._bind_robot()
        for other in others:
            require_type("Each of others", other, Executor, "an Executor")
            require_same_robot(binding, other._bind_robot())
        with self._connected(binding) as connection, ExitStack() as sharing:
            for other in others:
                sharing.enter_context(other._using(connection))
            with connection.signals.taking(SignalMode.ANY):
                yield

    def set_task(self, task: str) -> None:
        """Change the instruction. The robot holds until its first actions come. Any thread may call this."""
        require_task(task, self._policy.spec)
        self._operator.set_task(task)

    def stop(self) -> None:
        """End the run as if its time were up. Any thread may call this.

        If the policy is not running, this ends the next run instead, and a robot on its way home stops.
        """
        self._operator.stop()

    def describe_speed(self, task: str) -> str:
        """Load the policy where it will run, time it on a stand-in observation, and say if it keeps up."""
        require_task(task, self._policy.spec)
        with self._dropping_a_failed_worker():
            try:
                deliveries = time_request(self._prepare(task), self._ids, self._policy.spec, task)
            except ChunkError:
                return "The policy's speed is not known, as it has no valid answer to blank frames."
        if self._timeouts.is_provisional:
            self._timeouts.adapt(deliveries[-1].inference_s, len(deliveries[-1].chunk.actions))
        verdict = describe_keeping_up(deliveries, self.fps, self._timeouts.max_age_s)
        is_audited = self._policy.spec.is_audited
        return f"{verdict} That is while its draft has no licence to drive." if is_audited else verdict

    def close(self) -> None:
        """End the worker. A run that is under way is stopped first."""
        self._stop_policy()
        with self._running:
            self._closes_after_run = self._is_running  # only the run's own thread gets here during it
            if not self._is_running:
                super().close()

    @contextmanager
    def _one_run(self) -> Iterator[None]:
        if self._is_running:
            raise InputError("This executor is already running. Call stop() first.")
        with self._running, _finally_call(self._end_run):
            self._is_running = True
            self._is_ending = False
            self.report = None
            if current_thread().daemon:
                atexit.register(self._stop_at_exit)
            try:
                yield
            except BaseException as error:
                self._record_fault(error)
                raise

    def _bind_robot(self) -> Binding:
        if self._robot is None:
            raise InputError("The executor was given no robot.")
        require_robot(self._robot, is_ready=True)
        return self._bind(describe_robot(self._robot))

    def _end_run(self) -> None:
        atexit.unregister(self._stop_at_exit)
        if not self._is_ending:
            self._operator.end_episode()
        if self.taken_over:  # or the next run would start under the operator's hand
            self.pause()
        self._is_running = False
        if self._leader:
            self._leader.await_release()
        flush_notices()
        if self._closes_after_run:
            self.close()
        elif self._trace:
            self._trace.flush()

    def _stop_policy(self) -> None:
        """Stop a run that is under way, but let its robot go home."""
        if self._is_running and not self._is_ending:
            self.stop()

    def _stop_at_exit(self) -> None:
        """Stop a run in a daemon thread, which Python would otherwise abandon in mid-motion."""
        self._stop_policy()
        if self._running.acquire(timeout=_EXIT_TIMEOUT_S):
            self._running.release()

    @contextmanager
    def _connected(self, binding: Binding) -> Iterator[_Connection]:
        if self._connection:
            self._connection.signals.forget_signals()
            yield self._connection
            return
        assert self._robot is not None
        robot = GuardedRobot(self._robot, binding, self._safety, self._clock, self._dry_run)
        with Signals() as signals, _finally_call(flush_notices), _finally_call(robot.stop):
            with signals.taking(SignalMode.ANY):
                robot.connect()
            with self._using(connection := _Connection(robot, signals)):
                yield connection

    @contextmanager
    def _using(self, connection: _Connection) -> Iterator[None]:
        self._binding = self._bind_robot()
        self._connection = connection
        try:
            yield
        finally:
            self._connection = self._binding = None

    def _tick_until(
        self,
        ticker: "_Ticker",
        signals: Signals,
        task: str,
        seconds: float | None,
        until: Callable[[], bool] | None,
        on_tick: Callable[[Tick], object] | None,
    ) -> None:
        while seconds is None or ticker.next_tick_s < seconds - _ROUNDING_S:
            with signals.taking(SignalMode.ANY):
                ticker.wait()
                if (until and until()) or self._operator.orders.is_stopped:
                    break
            with signals.taking(SignalMode.SECOND):
                tick = ticker.tick(task)
            self._is_stop_requested()
            if on_tick:
                with signals.taking(SignalMode.ANY):
                    on_tick(tick)
        ticker.require_a_reading()

    def _end_motion(self, loop: TickLoop, ticker: "_Ticker", connection: _Connection) -> None:
        """Take the robot home, or stop it where it is. After a fault of its own, only stop it."""
        robot = connection.robot
        self._is_ending = True
        loop.finish(may_go_home=robot.is_away and robot.returns_home)
        if (limiter := loop.limiter) is None or robot.is_stopped:  # as it is if a call was stuck for long
            return
        connection.home = limiter.home
        is_scene = loop.binding.robot.is_simulated and loop.is_finished  # whose episode takes no more steps
        with _finally_call(robot.rest), _finally_call(lambda: robot.brake(limiter)):
            while not (is_scene or ticker.has_robot_failed or connection.signals.has_second_ctrl_c):
                ticker.wait()
                ticker.tick(loop.task)
                if loop.is_finished:
                    robot.is_away = not limiter.is_home
                    return


@dataclass(eq=False)
class _Ticker:
    """The executor's side of a tick: its deadline, the reading before it, and the command at it."""

    _loop: TickLoop
    _robot: GuardedRobot
    _operator: OperatorState
    _clock: Clock
    _trace: Trace | None
    _reads_every_tick: bool

    def __post_init__(self) -> None:
        self._period_s = 1 / self._loop.binding.fps
        self._head_start_s = 0.0
        self._started_s = self._deadline_s = self._clock.now()
        self._read_error: Exception | None = None  # of the last reading
        self.has_robot_failed = False

    @property
    def next_tick_s(self) -> float:
        """The next deadline, in seconds since the first."""
        return self._deadline_s - self._started_s

    def wait(self) -> None:
        """Wake early enough that reading the cameras does not delay the command."""
        self._clock.sleep_until(self._deadline_s - self._head_start_s)

    def tick(self, task: str) -> Tick:
        try:
            return self._tick(task)
        except BaseException as error:
            self.has_robot_failed = not isinstance(error, PolicyError | CheckpointError | WriteError)
            raise

    def require_a_reading(self) -> None:
        if self._read_error and not self._loop.limiter:
            raise self._read_error

    def _tick(self, task: str) -> Tick:
        loop = self._loop
        reading = self._read() if loop.begin(task) or self._reads_every_tick else None
        if not loop.report.ticks:  # the deadlines count from the first observation
            self._started_s = self._deadline_s = self._clock.now()
        self._clock.sleep_until(self._deadline_s)
        with self._operator.sending:
            decision = loop.decide(task)
            lateness_s = self._send(decision)
        tick = loop.end(decision, lateness_s)
        if self._trace and (decision.command is not None or not loop.is_ending):
            self._trace.add(tick)
        if not loop.is_ending:
            if self._trace:
                self._trace.require_working()
            loop.require_progress(tick)
        return replace(tick, reading=reading)  # for the caller only, so that no frame is kept

    def _read(self) -> Reading | None:
        started_s = self._clock.now()
        try:
            reading = self._robot.read()
        except TRANSIENT_ERRORS as error:
            self._read_error = error
            self._loop.miss_reading(error)
            return None
        self._read_error = None
        self._loop.observe(self._loop.reader.read(reading, started_s))
        cost_s = self._clock.now() - started_s
        self._head_start_s = min(_HEAD_START_MARGIN * cost_s, _MAX_HEAD_START * self._period_s)
        return reading

    def _send(self, decision: Decision) -> float:
        """Send the command, and return how late the robot took it, in seconds."""
        if limiter := self._loop.limiter:
            try:
                self._robot.send(decision, limiter)
            except TRANSIENT_ERRORS as error:
                self._loop.sent(error)
            else:
                self._loop.sent(None)
        now_s = self._clock.now()
        lateness_s = now_s - self._deadline_s
        # After an overrun the deadlines restart from now; catching up would send a burst of commands.
        self._deadline_s = (now_s if lateness_s > self._period_s / 2 else self._deadline_s) + self._period_s
        return lateness_s


@contextmanager
def _finally_call(end: Callable[[], None]) -> Iterator[None]:
    """Call `end` however the block ends, and raise the first error."""
    try:
        yield
    except BaseException as error:
        try:
            end()
        except Exception as second:
            error.add_note(note := f"Ending the run failed too: {second!r}")
            notify(note)
        raise
    end()
