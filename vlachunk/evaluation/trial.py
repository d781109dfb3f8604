"""One condition of an evaluation in one environment, and the record of each of its episodes."""

import base64
import hashlib
import math
import traceback
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from vlachunk.control.boundary import wrap
from vlachunk.control.clocks import Clock, VirtualClock, WallClock
from vlachunk.control.executor import Executor
from vlachunk.errors import PolicyError, VlachunkError
from vlachunk.evaluation.delays import Delayed
from vlachunk.evaluation.episodes import EpisodeRunner
from vlachunk.evaluation.plan import Condition, Plan
from vlachunk.evaluation.statistics import roughness
from vlachunk.evaluation.tallies import TickTally
from vlachunk.policies.native.views import require_trained_views
from vlachunk.robots.gym_robot import SCENE_SAFETY, GymRobot
from vlachunk.types import Policy

type Record = dict[str, Any]
"""An episode, as the journal stores it."""

# Slowness is what is being measured, so it must show as a failure, and not end the episode as a fault.
_SAFETY = replace(SCENE_SAFETY, max_age_s=math.inf, policy_timeout_s=math.inf, robot_timeout_s=math.inf)
_MAX_ERROR_CHARS = 2000


class Trial:
    """On the virtual clock a trial is for one episode, which then has no past to depend on."""

    def __init__(self, plan: Plan, condition: Condition, policy: Policy, env: gym.Env) -> None:
        self._suite, self._spec, cost = plan.suite, wrap(policy).spec, plan.cost(condition)
        suite, self._prices = plan.suite, plan.prices(condition)
        clock: Clock = VirtualClock(cost) if suite.clock == "virtual" else WallClock()
        safety = replace(_SAFETY, differences=suite.differences)
        self._robot = GymRobot(
            env, self._spec, clock, suite.fps, suite.max_ticks, suite.action_names, suite.rename_map, safety
        )
        self._executor = Executor(
            Delayed(policy, cost) if suite.clock == "wall" and condition.pass_ms else policy,
            self._robot,
            self._robot.fps,
            clock=clock,
            mode=condition.executor,
            replan_ticks=condition.replan_ticks or suite.replan_ticks,
            safety=safety,
            rename_map=suite.rename_map,
        )
        self._runner = EpisodeRunner(self._executor, self._spec, self._robot, suite.task)

    def check(self, seed: int) -> None:
        """Refuse a policy that was made for other joints or cameras."""
        self._runner.begin(seed)
        if not self._suite.any_view:
            seen = self._robot.simulation.observe()["pixels"]
            pixels = {name: seen[key] for name, key in self._robot.binding.cameras.items()}
            require_trained_views(pixels, self._spec.first_views)

    def run(self, seed: int) -> Record:
        robot, tally = self._robot, TickTally(self._prices)
        episode = self._runner.run(seed, on_tick=tally.add)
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
            "error": None,
            "ticks": report.ticks,
            "starved_ticks": report.starved_ticks,
            "seconds": len(robot.actions) / robot.fps,
            "actions_sha256": hashlib.sha256(actions).hexdigest()[:16],
            "roughness": roughness(np.array(robot.actions), list(robot.action_features), robot.is_move),
            "lossy": report.lossy,
            "warnings": report.warnings + by_order,
            "tallies": tally.finish(report),
            "actions": base64.b64encode(actions).decode(),
        }

    def close(self) -> None:
        self._executor.close()


def crashed(seed: int, error: BaseException | str) -> Record:
    """Neither a success nor a failure."""
    if isinstance(error, BaseException):
        places = [] if isinstance(error, VlachunkError) else traceback.extract_tb(error.__traceback__)[-1:]
        error = f"{type(error).__name__}: {error}" + "".join(
            f" ({at.filename}, line {at.lineno})" for at in places
        )
    blank = dict.fromkeys(("task", "success", "seconds", "actions_sha256"))
    return {"seed": seed, **blank, "error": error[:_MAX_ERROR_CHARS], "ticks": 0, "starved_ticks": 0}
