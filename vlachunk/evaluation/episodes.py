"""The one episode runner, under `demo`, `rollout`, `eval` and `robot`, and its set-up in a scene."""

import base64
import hashlib
import math
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

import gymnasium as gym
import numpy as np

from vlachunk.control.clocks import Clock, MeasuredCost, PassCost, VirtualClock, WallClock
from vlachunk.control.executor import Executor
from vlachunk.control.messages import Ready, Request, Reset, Session
from vlachunk.control.runners import BasePolicy, Runner, as_policy
from vlachunk.control.safety import Safety
from vlachunk.control.trace import RunReport, Tick, Trace
from vlachunk.errors import InputError, PolicyError, VlachunkError
from vlachunk.evaluation.statistics import TickTally, roughness
from vlachunk.evaluation.suite import Suite
from vlachunk.files import Json
from vlachunk.observations import require_task
from vlachunk.policies.loading import OpenedPolicy, open_policy
from vlachunk.policies.native.config import require_trained_views
from vlachunk.remote.process import ProcessRunner
from vlachunk.sim.env import EnvOptions
from vlachunk.sim.robot import SCENE_SAFETY, SUCCESS, GymRobot, SimulatedRobot
from vlachunk.spec import PolicySpec
from vlachunk.types import Chunk, Policy

type Record = Json
"""An episode, as the journal stores it."""

# Slowness is what is being measured, so it must show as a failure, and not end the episode as a fault.
_UNLIMITED_SAFETY = replace(
    SCENE_SAFETY, max_age_s=math.inf, policy_timeout_s=math.inf, robot_timeout_s=math.inf
)
_MAX_ERROR_CHARS = 2000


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
        """Run episodes on an executor. `simulation` is None for a real robot. `task` overrides its task."""
        self.executor = executor
        self._spec = spec
        self._simulation = simulation
        self.given_task = task
        self.task = ""  # of the episode that was begun last
        self.latest: Episode | None = None  # even if it ended in an error
        self.outcome: str | None = None  # of the episode under way

    def begin(self, seed: int | None, options: EnvOptions | None = None) -> str:
        """Reset the scene, and return the instruction."""
        task = self.given_task or None
        if self._simulation:
            seed_globals(seed)
            self._simulation.reset(seed, options)
            task = task or self._simulation.task_description
        if task is None and self._spec.reads_task:
            raise InputError("The environment gives no instruction as info['task'], so give one as --task.")
        require_task(task := "" if task is None else task, self._spec)
        self.task = task
        return task

    def run(
        self,
        seed: int | None,
        options: EnvOptions | None = None,
        *,
        ends_with_outcome: bool = True,
        until: Callable[[], bool] = lambda: False,
        on_tick: Callable[[Tick], object] | None = None,
    ) -> Episode:
        """Run one episode, until the scene gives an outcome or `until()` is true."""
        self.latest = None
        self.outcome = None
        has_started = False
        task = self.begin(seed, options)

        def is_over() -> bool:
            nonlocal has_started
            if not has_started:  # by now the policy has warmed up, which only some episodes need
                seed_globals(seed)
            self.outcome = self._simulation.outcome if self._simulation else None
            has_started = True
            return until() or (self.outcome is not None and ends_with_outcome)

        try:
            report = self.executor.run(task, until=is_over, on_tick=on_tick)
        finally:
            if self.executor.report:
                self.latest = Episode(seed, task, self.outcome, self.executor.report)
        return Episode(seed, task, self.outcome, report)


def seed_globals(seed: int | None) -> None:
    """Seed the global generators, from which some environments and policies draw."""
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


class Trial(EpisodeRunner):
    """A policy in a scene. On the virtual clock, `eval` makes a new one for each episode."""

    def __init__(
        self,
        policy: Policy,
        env: gym.Env,
        suite: Suite,
        cost: PassCost | MeasuredCost,
        *,
        safety: Safety = _UNLIMITED_SAFETY,
        custom_robot: Callable[[Clock], SimulatedRobot | None] = lambda _: None,
        trace: Trace | None = None,
    ) -> None:
        """Use the first of the `suite`'s executors. `custom_robot` may replace the environment."""
        policy = as_policy(policy)
        clock: Clock = VirtualClock(cost) if suite.clock == "virtual" else WallClock()
        safety = replace(safety, differences=suite.differences)
        naming = suite.action_names, suite.rename_map
        self.robot = GymRobot(env, policy.spec, clock, suite.fps, suite.max_ticks, *naming, safety)
        self.simulation = robot = custom_robot(clock) or self.robot
        is_slowed = cost.pass_ms + cost.chunk_ms if isinstance(cost, PassCost) else cost.scale
        executor = Executor(
            Delayed(policy, cost) if suite.clock == "wall" and is_slowed else policy,
            robot,
            self.robot.fps,
            clock=clock,
            mode=suite.executor[0],
            replan_ticks=suite.replan_ticks,
            safety=safety,
            rename_map=suite.rename_map,
            trace=trace,
        )
        super().__init__(executor, policy.spec, robot, suite.task)

    def require_trained_views(self) -> None:
        """Check the cameras against those of training. Call it at the start of an episode."""
        seen = self.robot.simulation.observe()["pixels"]
        pixels = {name: seen[key] for name, key in self.robot.binding.cameras.items()}
        require_trained_views(pixels, self._spec.first_views)

    def record(self, seed: int, prices: MeasuredCost | None) -> Record:
        """Run an episode for `eval`, and return its record. `prices` gives the cost of its compute."""
        robot = self.robot
        tally = TickTally(prices)
        episode = self.run(seed, on_tick=tally.add)
        report = episode.report
        if report.rejected_deliveries and report.starved_ticks == report.ticks:
            raise PolicyError(f"The policy gave no usable action. {report.warnings[-1]}")
        actions = np.array(robot.actions, "<f4").tobytes()
        notice = robot.binding.order_notice
        by_order = [notice] if notice and robot.names_its_actions else []
        return {
            "seed": seed,
            "task": episode.task,
            "success": episode.success,
            **_reward(robot.simulation.rewards),
            "error": None,
            "ticks": report.ticks,
            "starved_ticks": report.starved_ticks,
            "seconds": len(robot.actions) / robot.fps,
            "actions_sha256": hashlib.sha256(actions).hexdigest()[:16],
            "roughness": roughness(np.array(robot.actions), list(robot.action_features), robot.is_delta),
            "lossy": report.lossy,
            "warnings": report.warnings + by_order,
            "tallies": tally.finish(report),
            "actions": base64.b64encode(actions).decode(),
        }

    def close(self) -> None:
        self.executor.close()


def _reward(rewards: list[float]) -> dict[str, float]:
    """Return the rewards under lerobot-eval's names, or nothing if one is not a number."""
    is_known = bool(rewards) and math.isfinite(sum(rewards))
    return {"sum_reward": sum(rewards), "max_reward": max(rewards)} if is_known else {}


def crashed(seed: int, error: BaseException | str) -> Record:
    """Return the record of an episode that crashed, which is neither a success nor a failure."""
    if isinstance(error, BaseException):
        places = [] if isinstance(error, VlachunkError) else traceback.extract_tb(error.__traceback__)[-1:]
        where = "".join(f" ({at.filename}, line {at.lineno})" for at in places)
        error = f"{type(error).__name__}: {error}" + where
    blank = dict.fromkeys(("task", "success", "seconds", "actions_sha256"))
    return {"seed": seed, **blank, "error": error[:_MAX_ERROR_CHARS], "ticks": 0, "starved_ticks": 0}


class Delayed(BasePolicy):
    """A policy made as slow as a stated cost, to check the virtual clock against the real one."""

    def __init__(self, policy: BasePolicy, cost: PassCost | MeasuredCost) -> None:
        self.spec = policy.spec
        self._policy = policy
        self._cost = cost

    def warm_up(self, task: str) -> None:
        self._policy.warm_up(task)

    def make_runner(self) -> Runner:
        if not isinstance(self._policy, OpenedPolicy):
            return super().make_runner()
        self._policy.close()
        return ProcessRunner(_open_delayed, cost=asdict(self._cost), arguments=self._policy.arguments)

    def _open_session(self) -> Session:
        return _DelayedSession(self._policy.session, self._cost)


@dataclass
class _DelayedSession(Session):
    """A session that holds each chunk back until its cost has passed. Slower real work makes it late."""

    session: Session
    cost: PassCost | MeasuredCost

    def answer(self, request: Request) -> Iterator[Chunk]:
        clock = WallClock()
        started_s = clock.now()
        for chunk in self.session.answer(request):
            clock.sleep_until(started_s + self.cost(chunk))
            yield chunk

    def ready(self, message: Reset) -> Ready:
        return self.session.ready(message)

    def reset(self) -> None:
        self.session.reset()
        self.session.assume_cost(self.cost.relative)


def _open_delayed(arguments: Json, cost: Json) -> Delayed:
    return Delayed(open_policy(**arguments), (PassCost if "pass_ms" in cost else MeasuredCost)(**cost))
