"""A worker's side of an evaluation: it does jobs, and keeps the last policy and environment for the next."""

import logging
import platform
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import gymnasium as gym

from vlachunk.control.boundary import wrap
from vlachunk.errors import InputError, RobotError, VlachunkError
from vlachunk.evaluation.batching import SharedCall
from vlachunk.evaluation.clips import film
from vlachunk.evaluation.episodes import globals_restored
from vlachunk.evaluation.plan import Condition, Plan
from vlachunk.evaluation.subjects import build_env, build_policy
from vlachunk.evaluation.trial import Record, Trial, crashed
from vlachunk.serving.children import connect_to_parent
from vlachunk.sim.scenes import find_scene
from vlachunk.sim.simulation import Simulation
from vlachunk.watchdog import time_limit

type Job = dict[str, Any]
"""`kind` ("check", "run" or "film"), `condition` (an index), `env`, `seeds`, and to film, `episode`."""

_BUILD_TIMEOUT_S = 600
_PACKAGES = ("vlachunk", "torch", "mujoco", "gymnasium", "numpy", "lerobot")


class _Last[Value]:
    """The value for the latest key, closed when another key or `drop` comes."""

    def __init__(self, close: Callable[[Value], object] = id) -> None:
        self._close = close
        self._held: tuple[object, Value] | None = None

    def get(self, key: object, build: Callable[[], Value]) -> Value:
        if self._held is None or self._held[0] != key:
            self.drop()
            self._held = key, build()
        return self._held[1]

    def drop(self) -> None:
        held, self._held = self._held, None
        if held:
            with suppress(Exception):  # it may be what crashed
                self._close(held[1])


class JobRunner:
    def __init__(
        self, plan: Plan, policies: Mapping[str, Any] | None = None, envs: Mapping[str, Any] | None = None
    ) -> None:
        """The mappings hold the caller's own objects, by label."""
        self._plan, self._policies, self._envs = plan, policies or {}, envs or {}
        self._policy: _Last[Any] = _Last()
        self._env: _Last[gym.Env] = _Last(self._close_env)
        self._wall_trial: _Last[Trial] = _Last(Trial.close)
        # An OpenGL context belongs to one thread, so each member of a batch keeps its own.
        self._members: list[tuple[ThreadPoolExecutor, _Last[gym.Env]]] = []

    def do(self, job: Job) -> dict[str, Any]:
        """The reply has "refusal" if the run cannot go on."""
        condition = self._plan.conditions[job["condition"]]
        try:
            with globals_restored():
                if job["kind"] == "check":
                    return {"versions": self._check(condition, job["env"], job["seeds"][0])}
                if job["kind"] == "film":
                    return {"video": self._film(job["env"], job["episode"])}
                with _warnings_unlogged():
                    return {"records": self._run(condition, job["env"], job["seeds"])}
        except VlachunkError as error:
            return {"refusal": error}

    def close(self) -> None:
        self._wall_trial.drop()
        self._env.drop()
        for thread, env in self._members:
            thread.submit(env.drop)
            thread.shutdown()

    def _check(self, condition: Condition, label: str, seed: int) -> dict[str, str]:
        policy = self._policy_for(condition)
        wrap(policy).load()
        if self._plan.suite.batch > 1 and not wrap(policy).batches:
            raise InputError(f"The policy {condition.policy} has no `predict_batch`, so leave batch at 1.")
        env = self._env_for(label, self._env)
        try:
            Trial(self._plan, condition, policy, env).check(seed)
        except RobotError:  # this seed's reset hung, which its episode will record
            self._env.drop()
        except VlachunkError as error:
            raise InputError(f"{condition.policy} cannot run in {label}. {error}") from error
        except Exception:  # a crash in this seed's reset, which its episode will record
            self._env.drop()
        versions = {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}
        return versions | Simulation(env).versions()

    def _run(self, condition: Condition, label: str, seeds: list[int]) -> list[Record]:
        policy = self._policy_for(condition)
        if self._plan.suite.batch == 1:
            return [self._episode(condition, policy, label, self._env, seed) for seed in seeds]
        wrap(policy).assume_cost(self._plan.cost(condition).relative)
        policy.reset()
        shared = SharedCall(wrap(policy), len(seeds))
        while len(self._members) < len(seeds):
            self._members.append((ThreadPoolExecutor(1), _Last(self._close_env)))

        def run_member(index: int) -> Record:
            with shared.member(index) as member:
                return self._episode(condition, member, label, self._members[index][1], seeds[index])

        running = [self._members[index][0].submit(run_member, index) for index in range(len(seeds))]
        return [each.result() for each in running]

    def _episode(
        self, condition: Condition, policy: Any, label: str, envs: _Last[gym.Env], seed: int
    ) -> Record:
        is_wall = self._plan.suite.clock == "wall"
        trials = self._wall_trial if is_wall else _Last(Trial.close)
        try:
            env = self._env_for(label, envs)
            return trials.get((condition, env), lambda: Trial(self._plan, condition, policy, env)).run(seed)
        except Exception as error:
            envs.drop()  # a crash may have left it in any state
            return crashed(seed, error)
        finally:
            if not is_wall:
                trials.drop()

    def _film(self, label: str, episode: Record) -> str | None:
        try:
            return film(self._env_for(label, self._env, renders=True), episode)
        except Exception as error:  # a missing video must not cost the report
            logging.getLogger("vlachunk").warning(f"No video of {label}, seed {episode['seed']}: {error}")
            return None

    def _policy_for(self, condition: Condition) -> Any:
        description = self._plan.policies[condition.policy]
        if "object" in description:
            return self._policies[condition.policy]
        build = partial(build_policy, description, condition.decoding, condition.own_settings)
        return self._policy.get(condition.decoder, build)

    def _env_for(self, label: str, envs: _Last[gym.Env], renders: bool = False) -> gym.Env:
        arguments = self._plan.envs[label], self._envs.get(label), self._plan.suite.env_options, renders
        with time_limit(_BUILD_TIMEOUT_S, f"Making {label} took over {_BUILD_TIMEOUT_S} s."):
            return envs.get((label, renders), lambda: build_env(label, *arguments))

    def _close_env(self, env: gym.Env) -> None:
        if not any(env is given for given in self._envs.values()):
            Simulation(env).close()


@contextmanager
def _warnings_unlogged() -> Iterator[None]:
    """Each episode records its own, and the results count them."""
    logger = logging.getLogger("vlachunk")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def start_job_runner(plan_json: str) -> JobRunner:
    """In a process of its own."""
    plan = Plan.model_validate_json(plan_json)
    for name in plan.envs:
        find_scene(name).prepare_process()
    return JobRunner(plan)


def main() -> None:
    """As a child process. The first message is the plan."""
    jobs, reply = connect_to_parent()
    runner = start_job_runner(jobs.get()["plan"])
    while True:
        reply(runner.do(jobs.get()))


if __name__ == "__main__":
    main()
