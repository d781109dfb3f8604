"""The one episode runner, under `demo`, `rollout`, `eval` and `robot`."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlachunk.control.executor import Executor
from vlachunk.control.report import RunReport, Tick
from vlachunk.errors import InputError
from vlachunk.sim.simulated_robot import SUCCESS, SimulatedRobot
from vlachunk.spec import PolicySpec


@dataclass(frozen=True)
class Episode:
    seed: int | None
    task: str
    outcome: str | None  # None on a real robot, or if it was stopped first
    report: RunReport

    @property
    def success(self) -> bool:
        return self.outcome == SUCCESS


class EpisodeRunner:
    def __init__(
        self, executor: Executor, spec: PolicySpec, simulation: SimulatedRobot | None, task: str | None = None
    ) -> None:
        """`simulation` is the executor's robot, or None for a real one. `task` overrides its instruction."""
        self._executor, self._spec, self._simulation, self.given_task = executor, spec, simulation, task
        self.task = ""  # of the episode that was begun last
        self.latest: Episode | None = None  # even if it ended in an error

    def begin(self, seed: int | None, options: Mapping[str, Any] | None = None) -> str:
        """Reset the scene, and return the instruction."""
        task = self.given_task or None
        if self._simulation:
            seed_globals(seed)
            self._simulation.reset(seed, options)
            task = task or self._simulation.task_description
        if task is None and self._spec.reads_task:
            raise InputError("The environment gives no instruction as info['task'], so give one as --task.")
        self._spec.require_task(task := "" if task is None else task)
        self.task = task
        return task

    def run(
        self,
        seed: int | None,
        options: Mapping[str, Any] | None = None,
        *,
        ends_with_outcome: bool = True,
        until: Callable[[], bool] = bool,
        on_tick: Callable[[Tick], None] | None = None,
    ) -> Episode:
        """It also ends when `until()` is true."""
        self.latest, outcome, has_started = None, None, False
        task = self.begin(seed, options)

        def is_over() -> bool:
            nonlocal outcome, has_started
            if not has_started:  # by now the policy has warmed up, which only some episodes need
                seed_globals(seed)
            outcome, has_started = self._simulation.outcome if self._simulation else None, True
            return until() or (outcome is not None and ends_with_outcome)

        try:
            report = self._executor.run(task, until=is_over, on_tick=on_tick)
        finally:
            if self._executor.report:
                self.latest = Episode(seed, task, outcome, self._executor.report)
        return Episode(seed, task, outcome, report)


def seed_globals(seed: int | None) -> None:
    """For environments and policies that draw from the global generators."""
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)


@contextmanager
def globals_restored() -> Iterator[None]:
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
