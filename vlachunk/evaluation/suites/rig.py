"""One policy in one environment, through the executor."""

import base64
import hashlib
import math
import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from vlachunk.adapters.gym_robot import GymRobot
from vlachunk.control.binding import Binding, bind
from vlachunk.control.boundary import wrap
from vlachunk.control.clocks import Clock, VirtualClock, WallClock
from vlachunk.control.executor import Executor
from vlachunk.control.report import RunReport
from vlachunk.control.safety import Safety
from vlachunk.errors import InputError, PolicyError, VlachunkError
from vlachunk.evaluation.suites.delays import Delayed
from vlachunk.evaluation.suites.plan import Condition, Plan
from vlachunk.evaluation.suites.tallies import TickTally
from vlachunk.policies.native.views import require_trained_views
from vlachunk.types import Policy

type Record = dict[str, Any]
"""An episode, as the journal stores it."""

# Slowness is what is being measured, so it must show as a failure, and not end the episode as a fault.
_SAFETY = Safety(max_age_s=math.inf, policy_timeout_s=math.inf, robot_timeout_s=120)
_MAX_ERROR_CHARS = 2000
_HELD_BLIND = "The environment does not name its actions, so a starved tick held them as positions."


class Rig:
    """On the virtual clock a rig is for one episode, which then has no past to depend on."""

    def __init__(self, plan: Plan, condition: Condition, policy: Policy, env: gym.Env) -> None:
        self._suite, self._spec, cost = plan.suite, wrap(policy).spec, plan.cost(condition)
        suite = plan.suite
        self.fps = suite.fps or env.metadata.get("render_fps") or self._spec.rate_hz or 0
        if not self.fps:
            raise InputError("The environment's metadata has no render_fps, so give its rate as --fps.")
        clock: Clock = VirtualClock(cost) if suite.clock == "virtual" else WallClock()
        self._robot = GymRobot(env, self._spec, clock, self.fps, suite.max_ticks, suite.action_names)
        self._executor = Executor(
            Delayed(policy, cost) if suite.clock == "wall" and condition.pass_ms else policy,
            self._robot,
            self.fps,
            clock=clock,
            mode=condition.executor,
            replan_ticks=suite.replan_ticks,
            safety=_SAFETY,
            rename_map=suite.rename_map,
        )

    def check(self, seed: int) -> None:
        """Refuse a policy that was made for other joints or cameras."""
        binding, _ = self._begin(seed)
        if not self._suite.any_view:
            pixels = {name: self._robot.read()[0][key] for name, key in binding.cameras.items()}
            require_trained_views(pixels, self._spec.first_views)

    def run(self, seed: int) -> Record:
        robot, tally = self._robot, TickTally()
        _, task = self._begin(seed)

        def is_over() -> bool:
            if not robot.has_started:  # by now the policy has warmed up, which only some episodes need
                seed_globals(seed)
            return robot.catch_up()

        report = self._executor.run(task, until=is_over, on_tick=tally.add)
        self._require_outcome(report)
        actions = np.array(robot.actions, "<f4").tobytes()
        knows_kinds = robot.names_its_actions or self._spec.action_keys or self._spec.differences
        held_blind = report.starved_ticks and not knows_kinds
        return {
            "seed": seed,
            "task": task,
            "success": robot.is_success,
            "error": None,
            "ticks": report.ticks,
            "starved_ticks": report.starved_ticks,
            "seconds": len(robot.actions) / self.fps,
            "actions_sha256": hashlib.sha256(actions).hexdigest()[:16],
            "lossy": report.lossy,
            "warnings": report.warnings + [_HELD_BLIND] * bool(held_blind),
            "tallies": tally.finish(report),
            "actions": base64.b64encode(actions).decode(),
        }

    def close(self) -> None:
        self._executor.close()

    def _begin(self, seed: int) -> tuple[Binding, str]:
        seed_globals(seed)
        self._robot.reset(seed)
        binding = bind(self._robot, self._spec, self._suite.rename_map)
        self._robot.follow(binding)
        if (task := self._suite.task or self._robot.instruction) is None and self._spec.reads_task:
            raise InputError("The environment gives no instruction as info['task'], so give one as --task.")
        self._spec.require_task(task := "" if task is None else task)
        return binding, task

    def _require_outcome(self, report: RunReport) -> None:
        if report.rejected_deliveries and report.starved_ticks == report.ticks:
            raise PolicyError(f"The policy gave no usable action. {report.warnings[-1]}")
        if not self._robot.reports_success:
            raise InputError("The environment's info never had 'is_success', so the episode has no outcome.")


def crashed(seed: int, error: BaseException | str) -> Record:
    """Neither a success nor a failure."""
    if isinstance(error, BaseException):
        places = [] if isinstance(error, VlachunkError) else traceback.extract_tb(error.__traceback__)[-1:]
        error = f"{type(error).__name__}: {error}" + "".join(
            f" ({at.filename}, line {at.lineno})" for at in places
        )
    blank = dict.fromkeys(("task", "success", "seconds", "actions_sha256"))
    return {"seed": seed, **blank, "error": error[:_MAX_ERROR_CHARS], "ticks": 0, "starved_ticks": 0}


def seed_globals(seed: int) -> None:
    """For environments and policies that draw from the global generators."""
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
