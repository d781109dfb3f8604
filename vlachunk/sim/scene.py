"""What the commands need of a scene. As it stands, `Scene` serves any gymnasium environment."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import numpy as np

from vlachunk.control.clocks import Clock
from vlachunk.errors import InputError, VlachunkError, describe_unknown
from vlachunk.sim import gl_backend
from vlachunk.sim.scenes import known_names
from vlachunk.sim.simulated_robot import SimulatedRobot
from vlachunk.sim.simulation import Simulation
from vlachunk.types import Observation


class ExpertFrame(NamedTuple):
    observation: Observation
    action: np.ndarray  # float32 [joints], as executed, which may be a mistake on purpose
    plan: np.ndarray  # float32 [steps, joints]: what the expert would do from here
    labels: Mapping[str, np.ndarray]  # float32, for each of the scene's `labels`


class Scene:
    labels: ClassVar[Mapping[str, list[str]]] = {}  # extra targets for training, and their values' names
    reset_options: ClassVar[tuple[str, ...]] = ()  # of `rollout`'s, those that it takes
    parallel_episodes: ClassVar[int] = 8  # the most to hold in memory at once

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def robot_type(self) -> str:
        """Scenes with the same one have the same joints and cameras."""
        return self.name.rpartition(":")[2]

    def tasks(self) -> list[str]:
        """The names of its scenes, if this one names a group."""
        return [self.name]

    def prepare_process(self) -> None:
        """Called before MuJoCo is imported, in a process that is ours."""
        gl_backend.offer_backend()

    def make(self, options: Mapping[str, Any] | None = None, renders: bool = False) -> gym.Env:
        try:
            return self._make(dict(options or {}), renders)
        except VlachunkError:
            raise
        except gym.error.UnregisteredEnv as error:
            raise InputError(
                f"{describe_unknown('environment', self.name, known_names())} Any registered gymnasium id "
                "also works, as module:id if your module registers it."
            ) from error
        except Exception as error:  # an environment's constructor may raise anything
            raise InputError(f"Cannot make the environment {self.name}: {error!r}") from error

    def own_robot(self, clock: Clock) -> SimulatedRobot | None:
        """One that keeps time more finely than the environment's steps do, if the scene has it."""
        return None

    def wordings(self) -> dict[str, list[str]]:
        """For each instruction, other ways to say it, which training draws from."""
        return {}

    def demonstrate(
        self, simulation: Simulation, plan_steps: int, every: int, rng: np.random.Generator, disturbed: bool
    ) -> Iterator[ExpertFrame]:
        """One frame in `every` of the episode just begun. If `disturbed`, the expert may make mistakes."""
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
    """Its environment is a `LazyEnv` that can render, ends its own episodes, and finds its own OpenGL."""

    def prepare_process(self) -> None:
        pass

    def _make(self, arguments: dict[str, Any], renders: bool) -> gym.Env:
        gym_id, own = self._registration()
        arguments |= own | ({"render_mode": "rgb_array"} if renders else {})
        env = gym.make(gym_id, disable_env_checker=True, **arguments)
        return env if "max_episode_steps" in arguments else env.unwrapped

    def _registration(self) -> tuple[str, dict[str, Any]]:
        """Its gymnasium id, and the arguments that choose this task."""
        return self.name, {}
