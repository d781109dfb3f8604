"""A worker's side of an evaluation: it does jobs, and keeps the last policy and environment for the next."""

import base64
import io
import math
import platform
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from importlib.metadata import version
from typing import Any, Literal, NotRequired, TypedDict, cast

import gymnasium as gym
import numpy as np
from PIL import Image

from vlachunk.control.interrupts import time_limit
from vlachunk.control.messages import Error
from vlachunk.control.runners import BasePolicy, as_policy
from vlachunk.errors import InputError, RobotError, VlachunkError, logger, muted, policy_logger
from vlachunk.evaluation.episodes import Record, Trial, crashed, globals_restored, seed_globals
from vlachunk.evaluation.plan import Condition, Plan, build_env, build_policy
from vlachunk.policies.loading import LoadedPolicy
from vlachunk.remote.process import connect_to_parent, write_pipe
from vlachunk.sim.env import Simulation
from vlachunk.sim.scenes import find_scene
from vlachunk.spec import PolicySpec
from vlachunk.types import Chunk, Observation, Policy

_BUILD_TIMEOUT_S = 600
_PACKAGES = ("vlachunk", "torch", "mujoco", "gymnasium", "numpy", "lerobot")
_FRAMES_A_SECOND = 10
_MAX_FRAMES = 150
_WIDTH = 320
_MAX_HEIGHT = 480


class EvalJob(TypedDict):
    kind: Literal["check", "run", "film"]
    condition: int  # an index
    env: str
    seeds: list[int]
    episode: NotRequired[Record]  # to film


class JobResult(TypedDict, total=False):
    """A job's result, which has one of these keys. A job raises a VlachunkError if the run cannot go on."""

    versions: dict[str, str]
    records: list[Record]
    video: bytes | None
    died: str  # how the worker process ended


class _Last[Value]:
    """A cache of one value, which is closed when another key comes or `drop` is called."""

    def __init__(self, close: Callable[[Value], object] = lambda _: None) -> None:
        self._close = close
        self._held: tuple[object, Value] | None = None

    def get(self, key: object, build: Callable[[], Value]) -> Value:
        if self._held is None or self._held[0] != key:
            self.drop()
            self._held = key, build()
        return self._held[1]

    def drop(self) -> None:
        held = self._held
        self._held = None
        if held:
            with suppress(Exception):  # it may be what crashed
                self._close(held[1])


class SharedCall:
    """One policy call for many episodes, each of which runs its own executor in its own thread.

    It answers when every episode still running has asked, so a batch does not depend on timing.
    """

    def __init__(self, policy: BasePolicy, members: int) -> None:
        self._policy = policy
        self._running = members
        self._changed = threading.Condition()
        self._asked: dict[int, tuple[Observation, str]] = {}
        self._answers: dict[int, Chunk | BaseException] = {}

    @contextmanager
    def member(self, index: int) -> Iterator[Policy]:
        """Yield the policy as one episode sees it."""
        try:
            yield _BatchMember(partial(self._ask, index), self._policy.spec)
        finally:
            with self._changed:
                self._running -= 1
                self._answer_if_all_asked()

    def _ask(self, index: int, query: tuple[Observation, str]) -> Chunk:
        with self._changed:
            self._asked[index] = query
            self._answer_if_all_asked()
            self._changed.wait_for(lambda: index in self._answers)
            answer = self._answers.pop(index)
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def _answer_if_all_asked(self) -> None:
        if 0 < len(self._asked) == self._running:
            self._answer(sorted(self._asked))
            self._asked.clear()
            self._changed.notify_all()

    def _answer(self, members: list[int]) -> None:
        observations = [self._asked[member][0] for member in members]
        tasks = [self._asked[member][1] for member in members]
        try:
            self._answers.update(zip(members, self._policy.predict_batch(observations, tasks), strict=True))
        except BaseException as error:  # even an exit, or the other episodes would wait for ever
            if len(members) == 1:
                self._answers[members[0]] = Error.of(None, error).error
                return
            for member in members:  # one by one, so that only the episode at fault ends
                self._answer([member])


@dataclass
class _BatchMember:
    ask: Callable[[tuple[Observation, str]], Chunk]
    spec: PolicySpec

    def predict(self, observation: Observation, task: str, committed: object = None) -> Chunk:
        return self.ask((observation, task))

    def reset(self) -> None:
        """Do nothing, as a policy that takes batches keeps no state for an episode."""


class JobRunner:
    def __init__(
        self, plan: Plan, policies: Mapping[str, Any] | None = None, envs: Mapping[str, Any] | None = None
    ) -> None:
        """Run the plan's jobs. The mappings hold the caller's own objects, by label."""
        self._plan = plan
        self._policies = policies or {}
        self._envs = envs or {}
        self._policy: _Last[BasePolicy] = _Last()
        self._env: _Last[gym.Env] = _Last(self._close_env)
        self._wall_trial: _Last[Trial] = _Last(Trial.close)
        # An OpenGL context belongs to one thread, so each member of a batch keeps its own.
        self._members: list[tuple[ThreadPoolExecutor, _Last[gym.Env]]] = []

    def do(self, job: EvalJob) -> JobResult:
        condition = self._plan.conditions[job["condition"]]
        with globals_restored():
            if job["kind"] == "check":
                return {"versions": self._check(condition, job["env"], job["seeds"][0])}
            if job["kind"] == "film":
                return {"video": self._film(job["env"], job["episode"])}
            with _warnings_unlogged():
                return {"records": self._run(condition, job["env"], job["seeds"])}

    def close(self) -> None:
        self._wall_trial.drop()
        self._env.drop()
        for thread, env in self._members:
            thread.submit(env.drop)
            thread.shutdown()

    def _check(self, condition: Condition, label: str, seed: int) -> dict[str, str]:
        policy = self._policy_for(condition)
        policy.session  # noqa: B018 (so that a bad checkpoint fails here)
        if self._plan.suite.batch > 1 and not policy.batches:
            raise InputError(f"The policy {condition.policy} has no `predict_batch`, so leave batch at 1.")
        if isinstance(policy, LoadedPolicy):
            find_scene(label).require_suitable(policy.kind)
        env = self._env_for(label, self._env)
        try:
            (trial := self._trial(condition, policy, env)).begin(seed)
            if not self._plan.suite.any_view:
                trial.require_trained_views()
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
        policy.assume_cost(self._plan.cost(condition).relative)
        policy.reset()
        shared = SharedCall(policy, len(seeds))
        while len(self._members) < len(seeds):
            self._members.append((ThreadPoolExecutor(1), _Last(self._close_env)))

        def run_member(index: int) -> Record:
            with shared.member(index) as member:
                return self._episode(condition, member, label, self._members[index][1], seeds[index])

        running = [self._members[index][0].submit(run_member, index) for index in range(len(seeds))]
        return [future.result() for future in running]

    def _episode(
        self, condition: Condition, policy: Policy, label: str, envs: _Last[gym.Env], seed: int
    ) -> Record:
        is_wall = self._plan.suite.clock == "wall"
        trials = self._wall_trial if is_wall else _Last(Trial.close)
        try:
            env = self._env_for(label, envs)
            trial = trials.get((condition, env), partial(self._trial, condition, policy, env))
            return trial.record(seed, self._plan.prices(condition))
        except Exception as error:
            envs.drop()  # a crash may have left it in any state
            return crashed(seed, error)
        finally:
            if not is_wall:
                trials.drop()

    def _trial(self, condition: Condition, policy: Policy, env: gym.Env) -> Trial:
        suite = self._plan.suite
        changes = {
            "executor": [condition.executor],
            "replan_ticks": condition.replan_ticks or suite.replan_ticks,
        }
        return Trial(policy, env, suite.model_copy(update=changes), self._plan.cost(condition))

    def _film(self, label: str, episode: Record) -> bytes | None:
        try:
            return film(self._env_for(label, self._env, renders=True), episode)
        except Exception as error:  # a missing video must not cost the report
            logger.warning(f"No video of {label}, seed {episode['seed']}: {error}")
            return None

    def _policy_for(self, condition: Condition) -> BasePolicy:
        description = self._plan.policies[condition.policy]
        if "object" in description:
            return as_policy(self._policies[condition.policy])
        build = partial(build_policy, description, condition.decoding, condition.variant_settings)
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
    """Mute warnings, as each episode records its own and the results count them."""
    with muted(logger), muted(policy_logger):
        yield


def start_job_runner(plan_json: str) -> JobRunner:
    """Prepare a worker's process for the plan's scenes, and return its runner."""
    plan = Plan.model_validate_json(plan_json)
    for name in plan.envs:
        find_scene(name).prepare_process()
    return JobRunner(plan)


def _work() -> None:
    """Do jobs as a child process. The first message is the plan."""
    jobs, replies = connect_to_parent(dict)
    runner = start_job_runner(str(jobs.get()["plan"]))
    while True:
        try:
            write_pipe(replies, runner.do(cast(EvalJob, jobs.get())))
        except VlachunkError as error:
            write_pipe(replies, {"refusal": error})


def film(env: gym.Env, episode: Record) -> bytes:
    """Replay an episode, and return it as WebM at its own speed."""
    import av

    values = np.frombuffer(base64.b64decode(episode["actions"]), "<f4")
    actions = values.reshape(-1, *env.action_space.shape or ())
    frames = min(_MAX_FRAMES, episode["seconds"] * _FRAMES_A_SECOND)
    every = math.ceil(len(actions) / frames)
    rate = Fraction(len(actions) / episode["seconds"] / every).limit_denominator(1000)
    file = io.BytesIO()
    with av.open(file, "w", format="webm") as container:
        quality = {"crf": "34", "deadline": "realtime", "cpu-used": "8"}
        stream = container.add_stream("libvpx-vp9", rate, quality)
        assert isinstance(stream, av.VideoStream)
        for index, pixels in enumerate(_replay(env, episode, actions, every)):
            if index == 0:
                height = min(_MAX_HEIGHT, 2 * math.ceil(_WIDTH / 2 * pixels.shape[0] / pixels.shape[1]))
                stream.width = _WIDTH
                stream.height = height
                stream.bit_rate = 0
            image = Image.fromarray(pixels).resize((stream.width, stream.height))
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return file.getvalue()


def _replay(env: gym.Env, episode: Record, actions: np.ndarray, every: int) -> Iterator[np.ndarray]:
    simulation = Simulation(env, max_ticks=len(actions))
    seed_globals(episode["seed"])
    simulation.reset(episode["seed"])
    seed_globals(episode["seed"])  # as in the episode, when its first tick came
    for index, action in enumerate(actions):
        if index % every == 0:
            yield simulation.view()
        if simulation.step(action):
            break
    if (bool(simulation.success), index + 1) != (episode["success"], len(actions)):
        raise VlachunkError("the same seed and actions gave another outcome.")
    yield simulation.view()


if __name__ == "__main__":
    _work()
