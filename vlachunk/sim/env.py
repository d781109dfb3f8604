"""A gymnasium environment in LeRobot's observation layout, and what the commands need of its scene.

Only here is an environment asked what else it has.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import count
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import gymnasium as gym
import numpy as np

from vlachunk.control.clocks import Clock
from vlachunk.control.interrupts import time_limit
from vlachunk.errors import InputError, VlachunkError, describe_unknown
from vlachunk.observations import finite_array, scene_observation
from vlachunk.sim import EXAMPLE_SCENES
from vlachunk.sim.opengl import offer_backend
from vlachunk.spec import delta_keys_of, is_velocity_key
from vlachunk.types import ENVIRONMENT, Observation, SceneObservation

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

    from vlachunk.sim.robot import SimulatedRobot

MAX_TICKS = 10_000  # for an environment whose episodes never end
TIMEOUT_S = 120  # for one call
_SUCCESS_KEYS = ("is_success", "success")
type Info = dict[str, object]
"""What gymnasium's `reset` and `step` give beside the observation."""
type EnvOptions = Mapping[str, object]
"""For an environment's constructor, or for its `reset`."""


class LazyEnv(gym.Env[Observation, np.ndarray]):
    """An environment that can step without rendering its cameras, which is most of a step's cost."""

    def advance(self, action: np.ndarray) -> tuple[float, bool, bool, Info]:
        """Do what `step` does, but return no observation."""
        raise NotImplementedError

    def observe(self) -> SceneObservation:
        raise NotImplementedError

    def versions(self) -> dict[str, str]:
        """Return the versions of what its episodes depend on, besides MuJoCo."""
        return {}

    def step(self, action: np.ndarray) -> tuple[SceneObservation, float, bool, bool, Info]:
        outcome = self.advance(action)
        return self.observe(), *outcome


class Simulation:
    """An environment with checks and timeouts. An episode ends at its first success."""

    def __init__(self, env: gym.Env, cameras: Sequence[str] = (), max_ticks: int = MAX_TICKS) -> None:
        """Wrap an environment. If the policy has one of `cameras`, an unnamed image gets that name."""
        space = env.action_space
        if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
            raise InputError(f"The environment's actions must be a Box of one dimension, not {space}.")
        self.env: Any = env
        self.action_space = space
        self._lone_camera = cameras[0] if len(cameras) == 1 else "image"
        self.success: bool | None = None
        self._max_ticks = max_ticks

    def reset(self, seed: int | np.random.Generator | None, options: EnvOptions | None = None) -> None:
        if isinstance(seed, np.random.Generator):
            self.env.np_random = seed
            seed = None
        with self._watching("reset"):
            given = {"options": options} if options else {}
            self._observation, self._info = self.env.reset(seed=seed, **given)
        self.success = None
        self.rewards: list[float] = []  # one for each step

    def step(self, action: np.ndarray) -> bool:
        """Apply an action [joints], and return whether the episode has ended."""
        action = action.astype(self.action_space.dtype)
        with self._watching("step"):
            if isinstance(self.env, LazyEnv):
                self._observation = None
                reward, terminated, truncated, info = self.env.advance(action)
            else:
                self._observation, reward, terminated, truncated, info = self.env.step(action)
        self.success = next((bool(info[key]) for key in _SUCCESS_KEYS if key in info), self.success)
        self.rewards.append(float(reward) if isinstance(reward, Real | np.number | np.bool) else math.nan)
        return bool(terminated or truncated or self.success) or len(self.rewards) >= self._max_ticks

    def observe(self) -> SceneObservation:
        if self._observation is None:
            with self._watching("observe"):
                self._observation = self.env.observe()
        observation = self._observation
        keys = list(observation) if isinstance(observation, Mapping) else []
        if "agent_pos" not in keys or not {"pixels", ENVIRONMENT} & set(keys):
            given = keys or type(observation).__name__
            raise InputError(
                f"The environment's observation must be a dict of 'pixels' and 'agent_pos', not {given}."
            )
        pixels = observation.get("pixels", {})
        pixels = dict(pixels) if isinstance(pixels, Mapping) else {self._lone_camera: pixels}
        return scene_observation(pixels, np.ravel(observation["agent_pos"]), observation)

    def view(self) -> np.ndarray:
        """Return the environment's own rendering, or else the first camera's image, as uint8 [H, W, 3]."""
        if self.env.render_mode == "rgb_array":
            with self._watching("render"):
                return np.asarray(self.env.render())
        return np.array(next(iter(self.observe()["pixels"].values())))

    @property
    def instruction(self) -> str | None:
        return self._info["task"] if "task" in self._info else self._attribute("task_description", "task")

    def require_instruction(self) -> str:
        if (instruction := self.instruction) is None:
            raise InputError("The environment gives no instruction, as info['task'] or task_description.")
        return instruction

    def require_rate_hz(self) -> float:
        if not (rate_hz := self.env.metadata.get("render_fps")):
            raise InputError("The environment's metadata needs render_fps, its steps a second.")
        return rate_hz

    def keys(
        self,
        action_names: Sequence[str] | None = None,
        policy_actions: Sequence[str] = (),
        policy_states: Sequence[str] = (),
    ) -> tuple[list[str], list[str]]:
        """Return the names of the actions and the state.

        Given names come first, then the environment's and the policy's.
        """
        actions = self.action_space.shape[0]
        states = len(self.observe()["agent_pos"])
        action_names = action_names or self.env.metadata.get("action_names")
        action_keys = (
            list(action_names) if action_names else _names_or_numbers(policy_actions, actions, "joint")
        )
        if state_names := self.env.metadata.get("state_names"):
            state_keys = list(state_names)
        else:
            state_keys = _names_or_numbers(policy_states or action_keys, states, "state")
        for kind, keys, size in (("action", action_keys, actions), ("state", state_keys, states)):
            if len(keys) != size or len(set(keys)) != size:
                raise InputError(f"The environment needs {size} different {kind} names, not {keys}.")
        return action_keys, state_keys

    def delta_joints(self) -> list[bool]:
        """Return which actions the environment states to be velocities or changes."""
        keys = self.keys()[0]
        stated = delta_keys_of(self.env.metadata.get("control_mode"), keys)
        return [is_velocity_key(key) if stated is None else key in stated for key in keys]

    def resting_action(self) -> list[float]:
        """Return the action that keeps the robot in its reset pose, or zeros if the environment has none."""
        return self._info.get("resting_action", [0.0] * self.action_space.shape[0])

    def expert_plan(self, steps: int) -> np.ndarray:
        """Return the next actions of the environment's expert, float32 [steps, joints]."""
        if (expert := self._attribute("expert_plan")) is None:
            raise InputError(
                "The environment has no expert to record. Give it a method `expert_plan(steps)`, which "
                "returns the next actions, [steps, joints], and leaves the world as it is."
            )
        plan = finite_array("The expert's plan", expert(steps), self.keys()[0], rows=True)
        if len(plan) != steps:
            raise InputError(f"The expert's plan has {len(plan)} steps, but {steps} were asked for.")
        return plan

    def physics(self) -> "tuple[MjModel, MjData]":
        model = self._attribute("model")
        data = self._attribute("data")
        if type(model).__name__ != "MjModel" or data is None:
            raise InputError("To be viewed, the environment needs MuJoCo's `model` and `data` as attributes.")
        return model, data

    def versions(self) -> dict[str, str]:
        return self.env.unwrapped.versions() if isinstance(self.env.unwrapped, LazyEnv) else {}

    def close(self) -> None:
        with self._watching("close"):
            self.env.close()

    def _watching(self, call: str) -> AbstractContextManager[None]:
        timeout_s = self.env.metadata.get("timeout_s", TIMEOUT_S)
        message = f"The environment's {call} took over {timeout_s:g} s (its metadata's timeout_s)."
        return time_limit(timeout_s, message)

    def _attribute(self, *names: str) -> Any:
        present = (self.env.get_wrapper_attr(name) for name in names if self.env.has_wrapper_attr(name))
        return next(present, None)


def training_rng(purpose: Literal["collect", "distill"], seed: int, episode: int) -> np.random.Generator:
    """Return a generator that no evaluation seed gives, so that training never sees evaluation's episodes."""
    key = (("collect", "distill").index(purpose), episode)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def _names_or_numbers(names: Sequence[str], count: int, stem: str) -> list[str]:
    return list(names) if len(names) == count else [f"{stem}_{index}" for index in range(count)]


class ExpertFrame(NamedTuple):
    observation: SceneObservation
    action: np.ndarray  # float32 [joints], as executed, which may be a mistake on purpose
    plan: np.ndarray  # float32 [steps, joints]: what the expert would do from here
    labels: Mapping[str, np.ndarray]  # float32, for each of the scene's `labels`


class Scene:
    labels: ClassVar[Mapping[str, list[str]]] = {}  # extra targets for training, and their values' names
    reset_options: ClassVar[tuple[str, ...]] = ()  # the reset options of `rollout` that the scene takes
    parallel_episodes: ClassVar[int] = 8  # the most to hold in memory at once

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def robot_type(self) -> str:
        """The kind of robot. Scenes with the same one have the same joints and cameras."""
        return self.name.rpartition(":")[2]

    def tasks(self, options: EnvOptions | None = None) -> list[str]:
        """Return the names of the scenes in this group, or this scene's name alone."""
        return [self.name]

    def prepare_process(self) -> None:
        """Set up the process before MuJoCo is imported. It is called only in processes that vlachunk owns."""
        offer_backend()

    def make(self, options: EnvOptions | None = None, renders: bool = False) -> gym.Env:
        try:
            return self._make(dict(options or {}), renders)
        except VlachunkError:
            raise
        except gym.error.UnregisteredEnv as error:
            raise InputError(
                f"{describe_unknown('environment', self.name, EXAMPLE_SCENES)} Any registered gymnasium id "
                "also works, as module:id if your module registers it."
            ) from error
        except Exception as error:  # an environment's constructor may raise anything
            raise InputError(f"Cannot make the environment {self.name}: {error!r}") from error

    def require_suitable(self, policy_type: str) -> None:
        """Refuse a kind of checkpoint that would be scored wrongly here."""

    def custom_robot(self, clock: Clock) -> "SimulatedRobot | None":
        """Return a robot that keeps time more finely than the environment's steps, if the scene has one."""
        return None

    def wordings(self) -> dict[str, list[str]]:
        """Return paraphrases of each instruction, for training."""
        return {}

    def demonstrate(
        self, simulation: Simulation, plan_steps: int, every: int, rng: np.random.Generator, disturbed: bool
    ) -> Iterator[ExpertFrame]:
        """Yield one frame in `every` of the episode that has just begun. If `disturbed`, add mistakes."""
        for tick in count():
            plan = simulation.expert_plan(plan_steps)
            if tick % every == 0:
                yield ExpertFrame(simulation.observe(), plan[0], plan, {})
            if simulation.step(plan[0]):
                return

    def _make(self, arguments: dict[str, Any], renders: bool) -> gym.Env:
        env = gym.make(self.name, disable_env_checker=True, **arguments)
        if renders and not env.render_mode and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            env = gym.make(self.name, disable_env_checker=True, render_mode="rgb_array", **arguments)
        return env


class BundledScene(Scene):
    """A scene whose `LazyEnv` can render, ends its own episodes, and sets up OpenGL itself."""

    def prepare_process(self) -> None:
        """Do nothing, as the environment sets up OpenGL."""

    def _make(self, arguments: dict[str, Any], renders: bool) -> gym.Env:
        gym_id, task_arguments = self._registration()
        arguments |= {**task_arguments, "render_mode": "rgb_array"} if renders else task_arguments
        env = gym.make(gym_id, disable_env_checker=True, **arguments)
        return env if "max_episode_steps" in arguments else env.unwrapped

    def _registration(self) -> tuple[str, EnvOptions]:
        """Return the gymnasium id, and the arguments that choose this task."""
        return self.name, {}
