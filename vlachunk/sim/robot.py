"""Simulated robots, whose worlds keep time with a clock."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps

from vlachunk.control.binding import bind
from vlachunk.control.clocks import Clock
from vlachunk.control.safety import Safety
from vlachunk.errors import InputError
from vlachunk.hardware import Robot, describe_robot
from vlachunk.observations import find_environment
from vlachunk.sim.env import MAX_TICKS, EnvOptions, Simulation
from vlachunk.spec import PolicySpec, joint_name
from vlachunk.types import Features, Reading, SceneObservation

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

SUCCESS = "success"

type Picture = Callable[[int, int], Image.Image]
"""Draws one moment later on, at a width and a height."""
# A simulator that raises has crashed, and one that is unlike the policy's training hurts nobody.
SCENE_SAFETY = Safety(max_failed_reads=0, refuse_untrained_state=False, refuse_untrained_rate=False)


class SimulatedRobot(Robot):
    """A robot whose simulation follows a clock, with or without commands."""

    is_simulated = True

    @abstractmethod
    def reset(self, seed: int | None = None, options: EnvOptions | None = None) -> None:
        """Start the episode that the gymnasium environment has for this seed and these options."""

    @property
    @abstractmethod
    def task_description(self) -> str | None: ...

    @property
    @abstractmethod
    def outcome(self) -> str | None:
        """The episode's result: None while it runs, then `SUCCESS` or a word for how it failed."""

    @abstractmethod
    def state(self) -> np.ndarray:
        """Return the measured joints at the last reading or command, float32 [joints]."""

    @abstractmethod
    def picture(self) -> Picture:
        """Return a function that draws the moment of the last reading or command."""

    @abstractmethod
    def physics(self) -> "tuple[MjModel, MjData]":
        """Return MuJoCo's model and data, for its viewer."""


class GymRobot(SimulatedRobot):
    """A gymnasium environment as a robot. It steps once a period, from the first observation after `reset`.

    A step with no new command holds: positions stay as they were, and differences are zero.
    """

    is_connected = True

    def __init__(
        self,
        env: gym.Env,
        spec: PolicySpec,
        clock: Clock,
        fps: float | None = None,
        max_ticks: int = MAX_TICKS,
        action_names: Sequence[str] | None = None,
        rename_map: Mapping[str, str] | None = None,
        safety: Safety = SCENE_SAFETY,
    ) -> None:
        self.simulation = Simulation(env, list(spec.cameras), max_ticks)
        self.fps = fps or env.metadata.get("render_fps") or spec.rate_hz or 0
        if not self.fps:
            raise InputError("The environment's metadata has no render_fps, so give its rate as --fps.")
        self._spec = spec
        self._clock = clock
        self._action_names = action_names
        self._rename_map = rename_map
        self._safety = safety
        self.control_mode = env.metadata.get("control_mode")
        self.names_its_actions = bool(action_names or env.metadata.get("action_names"))

    @property
    def action_features(self) -> Features:
        return dict.fromkeys(self._action_keys, float)

    @property
    def observation_features(self) -> Features:
        return self._observation_features

    def reset(self, seed: int | None = None, options: EnvOptions | None = None) -> None:
        simulation = self.simulation
        spec = self._spec
        simulation.reset(seed, options)
        self.actions: list[np.ndarray] = []  # one for each step
        self._is_over = False
        self._origin_s: float | None = None
        self._command: np.ndarray | None = None  # given, and not yet stepped

        actions, states = simulation.keys(self._action_names, spec.action_keys or (), spec.state_keys or ())
        self._action_keys = actions
        self._state_keys = states
        shapes = {name: np.shape(array) for name, array in _arrays(simulation.observe()).items()}
        self._observation_features = dict.fromkeys(states, float) | shapes
        measured = dict(zip(map(joint_name, states), self.state().tolist(), strict=True))
        rests = simulation.resting_action()
        self._last_action = self._bounded(
            [measured.get(joint_name(key), rest) for key, rest in zip(actions, rests, strict=True)]
        )
        # To hold the joints as the executor will.
        self.binding = bind(spec, describe_robot(self), self.fps, self._safety, self._rename_map)
        delta_keys = {joint.key for joint in self.binding.joints if joint.is_delta}
        self.is_delta = [key in delta_keys for key in actions]

    @property
    def task_description(self) -> str | None:
        return self.simulation.instruction

    @property
    def outcome(self) -> str | None:
        if not self._catch_up():
            return None
        if self.simulation.success is None:
            raise InputError("The environment's info never had 'is_success', so the episode has no outcome.")
        return SUCCESS if self.simulation.success else "failure"

    def state(self) -> np.ndarray:
        return self.simulation.observe()["agent_pos"].astype(np.float32)

    def picture(self) -> Picture:
        image = Image.fromarray(self.simulation.view())
        return lambda width, height: ImageOps.pad(image, (width, height))

    def physics(self) -> "tuple[MjModel, MjData]":
        return self.simulation.physics()

    def get_observation(self) -> Reading:
        self._catch_up()
        seen = self.simulation.observe()
        if self._origin_s is None:
            self._origin_s = self._clock.now()
        return dict(zip(self._state_keys, seen["agent_pos"].tolist(), strict=True)) | _arrays(seen)

    def send_action(self, action: dict[str, float]) -> dict[str, float]:
        if not self._catch_up() and self._command is not None:
            self._step()  # a command that came early must not replace the one before it
        self._command = self._bounded([action[key] for key in self._action_keys])
        return dict(zip(self._action_keys, self._command.tolist(), strict=True))

    def connect(self) -> None:
        """Do nothing, as it is always connected."""

    def disconnect(self) -> None:
        """Do nothing, as the caller closes the environment."""

    def _catch_up(self) -> bool:
        """Step to the present, and say whether the episode is over."""
        if self._origin_s is not None:
            # To the nearest step, since the executor reads just before a deadline and commands just after.
            due = round((self._clock.now() - self._origin_s) * self.fps)
            while len(self.actions) < due and not self._is_over:
                self._step()
        return self._is_over

    def _step(self) -> None:
        action = self._command
        self._command = None
        if action is None:
            action = self._bounded(np.where(self.is_delta, 0, self._last_action))
        self._last_action = action
        self.actions.append(action)
        self._is_over = self.simulation.step(action)

    def _bounded(self, action: ArrayLike) -> np.ndarray:
        space = self.simulation.action_space
        return np.clip(np.asarray(action, np.float32), space.low, space.high).astype(np.float32)


def _arrays(observation: SceneObservation) -> dict[str, np.ndarray]:
    """Return everything in the observation except the joints."""
    return observation["pixels"] | find_environment(observation)
