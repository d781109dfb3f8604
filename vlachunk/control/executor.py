"""The real-time executor: it feeds a policy's verified actions to a robot, on time."""

import gc
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Self

from vlachunk.control.clocks import Clock, WallClock
from vlachunk.control.episode import Episode, logger
from vlachunk.control.report import RunReport, Tick
from vlachunk.control.robots import BoundRobot, Robot
from vlachunk.control.runners import Runner, start_runner
from vlachunk.control.serving import Cancel, Failure, Prepare
from vlachunk.errors import CheckpointError, InputError, PolicyError
from vlachunk.types import Policy, require_instruction

_READY_TIMEOUT_S = 600.0  # long enough to download and load a model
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
        replan_ticks: int = 4,
    ) -> None:
        """`replan_ticks` is the usual gap between requests when inference is faster than that."""
        if not all(callable(getattr(policy, name, None)) for name in ("predict", "reset")):
            raise InputError(
                f"A policy needs `predict` and `reset`, as one from load_policy has, unlike {policy!r}."
            )
        _require_positive("fps", fps)
        _require_positive("replan_ticks", replan_ticks)
        trained_hz = getattr(policy, "rate_hz", fps)
        if trained_hz != fps:
            logger.warning(
                f"The policy was trained at {trained_hz:g} Hz; at {fps:g} Hz it moves at another speed."
            )
        self._policy, self._robot, self._fps, self._replan_ticks = policy, robot, fps, replan_ticks
        self._clock = clock or WallClock()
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
    ) -> RunReport:
        """Follow an instruction for `seconds`, or until `until()` is true at a tick's start.

        The policy is reset and warmed up before the robot is connected. `on_tick` runs after each command,
        in the tick's spare time.
        """
        require_instruction(task)
        if seconds is not None:
            _require_positive("seconds", seconds)
        robot = BoundRobot(self._robot, self._policy)
        with ExitStack() as cleanup:
            cleanup.push(self._close_after_failure)
            runner = self._prepare(task)
            cleanup.enter_context(_short_garbage_collections())
            if not self._robot.is_connected:
                self._robot.connect()
                cleanup.callback(self._robot.disconnect)
            cleanup.callback(runner.send, Cancel())
            episode = Episode(task, robot, runner, self._clock, self._ids, self._fps, self._replan_ticks)
            while seconds is None or episode.next_tick_s < seconds - _ROUNDING_S:
                episode.wait()
                if until and until():
                    break
                tick = episode.tick()
                if on_tick:
                    on_tick(tick)
        return episode.report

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
        order = Prepare(next(self._ids), task)
        self._runner.send(order)
        while (reply := self._runner.receive(_READY_TIMEOUT_S)) != order:
            if reply is None:
                raise PolicyError(f"The policy was not ready after {_READY_TIMEOUT_S:g} s.")
            if isinstance(reply, Failure) and reply.id in (None, order.id):
                raise reply.error
        return self._runner

    def _close_after_failure(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """The worker may be dead, so the next run starts another."""
        if isinstance(error, PolicyError | CheckpointError):
            self.close()


def _require_positive(name: str, value: float) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a finite number above 0, not {value!r}.")


@contextmanager
def _short_garbage_collections() -> Iterator[None]:
    """Hide existing objects from the collector: with torch imported, a full pass outlasts a tick."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
