"""A gymnasium environment in LeRobot's observation layout, as a robot whose world keeps time with a clock."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from vlachunk.control.binding import Binding
from vlachunk.control.clocks import Clock
from vlachunk.control.limits import find_differences
from vlachunk.errors import InputError
from vlachunk.spec import PolicySpec

_SUCCESS_KEYS = ("is_success", "success")


class GymRobot:
    """From the first observation after `reset`, the environment steps once a period.

    A step with no new command holds: positions stay as they were, and differences are zero.
    """

    is_connected = True

    def __init__(
        self,
        env: gym.Env,
        spec: PolicySpec,
        clock: Clock,
        fps: float,
        max_ticks: int,
        action_names: Sequence[str] | None = None,
    ) -> None:
        space = env.action_space
        if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
            raise InputError(f"The environment's actions must be a Box of one dimension, not {space}.")
        self._env, self._space, self._spec = env, space, spec
        self._clock, self._fps, self._max_ticks = clock, fps, max_ticks
        self._action_names = action_names or env.metadata.get("action_names")
        self.names_its_actions = bool(self._action_names)

    def reset(self, seed: int) -> None:
        self._observation: Any
        self._observation, self._info = self._env.reset(seed=seed)
        self.actions: list[np.ndarray] = []  # one for each step
        self.is_over = self.is_success = self.reports_success = False
        self._origin_s: float | None = None
        self._command: np.ndarray | None = None  # given, and not yet stepped

        pixels, state = self.read()
        self._action_keys, self._state_keys = _keys(
            self._env, self._spec, self._action_names, self._space.shape[0], len(state)
        )
        self.action_features = dict.fromkeys(self._action_keys, float)
        self.observation_features: dict[str, Any] = dict.fromkeys(self._state_keys, float)
        self.observation_features |= {name: np.shape(image) for name, image in pixels.items()}
        measured = dict(zip(self._state_keys, state.tolist(), strict=True))
        self._standing = self._bounded([measured.get(key, 0.0) for key in self._action_keys])
        self._is_difference = np.zeros(len(self._action_keys), bool)

    def follow(self, binding: Binding) -> None:
        """Hold the joints as the executor will."""
        differences = find_differences(binding.action_keys, self._spec)
        self._is_difference = np.isin(self._action_keys, np.array(binding.action_keys)[differences])

    @property
    def has_started(self) -> bool:
        return self._origin_s is not None

    @property
    def instruction(self) -> str | None:
        if "task" in self._info:
            return self._info["task"]
        named = (name for name in ("task_description", "task") if self._env.has_wrapper_attr(name))
        return next(map(self._env.get_wrapper_attr, named), None)

    def read(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The images by camera, and the state."""
        if self._observation is None:
            self._observation = self._env.observe()  # type: ignore[attr-defined]
        observation = self._observation
        if not isinstance(observation, Mapping) or not {"pixels", "agent_pos"} <= observation.keys():
            given = list(observation) if isinstance(observation, Mapping) else type(observation).__name__
            raise InputError(
                f"The environment's observation must be a dict of 'pixels' and 'agent_pos', not {given}."
            )
        pixels = observation["pixels"]
        if not isinstance(pixels, Mapping):  # LeRobot's layout for a single camera
            cameras = list(self._spec.cameras)
            pixels = {cameras[0] if len(cameras) == 1 else "image": pixels}
        return dict(pixels), np.ravel(observation["agent_pos"])

    def catch_up(self) -> bool:
        """Step to the present, and say whether the episode is over."""
        if self._origin_s is not None:
            # To the nearest step, since the executor reads just before a deadline and commands just after.
            due = round((self._clock.now() - self._origin_s) * self._fps)
            while len(self.actions) < due and not self.is_over:
                self._step()
        return self.is_over

    def get_observation(self) -> dict[str, Any]:
        self.catch_up()
        pixels, state = self.read()
        if self._origin_s is None:
            self._origin_s = self._clock.now()
        return dict(zip(self._state_keys, state.tolist(), strict=True)) | pixels

    def send_action(self, action: dict[str, float]) -> dict[str, float]:
        if not self.catch_up() and self._command is not None:
            self._step()  # a command that came early must not replace the one before it
        self._command = self._bounded([action[key] for key in self._action_keys])
        return dict(zip(self._action_keys, self._command.tolist(), strict=True))

    def connect(self) -> None:
        """It is always connected."""

    def disconnect(self) -> None:
        """The environment is its maker's to close."""

    def _step(self) -> None:
        action, self._command = self._command, None
        if action is None:
            action = self._bounded(np.where(self._is_difference, 0, self._standing))
        self._standing = action
        self.actions.append(action)
        self._observation, success, ended = step(self._env, action)
        self.reports_success |= success is not None
        self.is_success = bool(success)
        self.is_over = ended or len(self.actions) >= self._max_ticks

    def _bounded(self, action: Any) -> np.ndarray:
        return np.clip(np.asarray(action, np.float32), self._space.low, self._space.high).astype(np.float32)


def step(env: gym.Env, action: np.ndarray) -> tuple[Any, bool | None, bool]:
    """The observation, whether the step succeeded (None if the environment does not say), and if it ended.

    A bundled scene's cameras are left undrawn, and its observation is None.
    """
    action = action.astype(env.action_space.dtype)
    if getattr(env, "draws_on_demand", False):
        observation, (_, terminated, truncated, info) = None, env.advance(action)  # type: ignore[attr-defined]
    else:
        observation, _, terminated, truncated, info = env.step(action)
    success = next((bool(info[key]) for key in _SUCCESS_KEYS if key in info), None)
    return observation, success, bool(terminated or truncated or success)


def _keys(
    env: gym.Env, spec: PolicySpec, action_names: Sequence[str] | None, actions: int, states: int
) -> tuple[list[str], list[str]]:
    """The names of the actions and of the state: the environment's, or else the policy's, or else numbers."""
    policy_actions = list(spec.action_keys or ())
    action_keys = _positions(action_names) if action_names else _fitting(policy_actions, actions, "joint")
    if state_names := env.metadata.get("state_names"):
        state_keys = _positions(state_names)
    elif spec.state_keys:
        state_keys = _fitting(spec.state_keys, states, "state")
    else:
        state_keys = _fitting(action_keys, states, "state")
    for kind, keys, count in (("action", action_keys, actions), ("state", state_keys, states)):
        if len(keys) != count or len(set(keys)) != count:
            raise InputError(f"The environment needs {count} different {kind} names, not {keys}.")
    return action_keys, state_keys


def _positions(names: Sequence[str]) -> list[str]:
    return [name if "." in name else f"{name}.pos" for name in names]


def _fitting(names: Sequence[str], count: int, stem: str) -> list[str]:
    return list(names) if len(names) == count else [f"{stem}_{index}" for index in range(count)]
