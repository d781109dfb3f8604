"""The sorting task as a gymnasium environment, and as a robot whose world keeps time with a clock."""

from dataclasses import asdict
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from vlachunk.control.clocks import Clock, WallClock
from vlachunk.errors import InputError, VlachunkError, require_choice
from vlachunk.hardware import Unit
from vlachunk.sim.conveyor.spectator import Spectator, draw
from vlachunk.sim.conveyor.task import MAX_TICKS, SortingTask, episode_rng
from vlachunk.sim.conveyor.world import CAMERAS, JOINT_KEYS, RATE_HZ, STEPS_PER_TICK
from vlachunk.sim.env import EnvOptions, Info, LazyEnv
from vlachunk.sim.robot import SUCCESS, Picture, SimulatedRobot
from vlachunk.types import Features, Reading, SceneObservation

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

_ROUNDING_STEPS = 1e-3


class ConveyorSortEnv(LazyEnv):
    """The sorting task. Actions are joint positions at 30 Hz, float32 [6], and the reward is 1 on success."""

    metadata = {  # noqa: RUF012
        "render_modes": ["rgb_array"],
        "render_fps": RATE_HZ,
        "action_names": JOINT_KEYS,
        "state_names": JOINT_KEYS,
    }
    _max_episode_steps = MAX_TICKS

    def __init__(self, render_mode: str | None = None) -> None:
        if render_mode is not None:
            require_choice("render mode", render_mode, ["rgb_array"])
        self.render_mode = render_mode
        self.sorting = SortingTask()
        world = self.sorting.world
        self._spectator = Spectator(world.model) if render_mode else None
        self.action_space = spaces.Box(world.joint_low, world.joint_high)
        pixels = spaces.Dict({name: spaces.Box(0, 255, shape, np.uint8) for name, shape in CAMERAS.items()})
        joints = spaces.Box(world.joint_low, world.joint_high)
        self.observation_space = spaces.Dict({"pixels": pixels, "agent_pos": joints})

    @property
    def task_description(self) -> str:
        return self.sorting.instruction

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[SceneObservation, Info]:
        super().reset(seed=seed)
        self.sorting.reset(self.np_random, options)
        return self.observe(), self._info()

    def advance(self, action: np.ndarray) -> tuple[float, bool, bool, Info]:
        self.sorting.world.command(action)
        self.sorting.advance()
        outcome = self.sorting.outcome
        terminated = outcome not in (None, "timeout")
        truncated = outcome == "timeout"
        return float(outcome == "success"), terminated, truncated, self._info()

    def observe(self) -> SceneObservation:
        return self.sorting.world.observe()

    def render(self) -> Any:
        return self._spectator.render(self.sorting.world.snapshot()) if self._spectator else None

    def _info(self) -> Info:
        return {
            "task": self.sorting.instruction,
            "goal": asdict(self.sorting.goal),
            "is_success": self.sorting.outcome == "success",
        }


class SimulatedArm(SimulatedRobot):
    """The simulated arm with LeRobot's robot interface. It does not import LeRobot.

    While connected, physics follows the clock whether or not a command arrives: each call first simulates
    the time since the last, under the command that stood meanwhile.
    """

    joint_units = MappingProxyType(dict.fromkeys(JOINT_KEYS[:-1], Unit.DEGREES))  # all but the gripper

    def __init__(self, seed: int | None = 0, clock: Clock | None = None) -> None:
        self._clock = clock or WallClock()
        self._sorting = SortingTask()
        self._origin_s: float | None = None  # the time of physics step 0; None while disconnected
        self.reset(seed)

    def reset(self, seed: int | None = None, options: EnvOptions | None = None) -> None:
        self._sorting.reset(episode_rng(seed), options)
        if self.is_connected:
            self._origin_s = self._clock.now()

    @property
    def sorting(self) -> SortingTask:
        """The current episode, simulated up to the present time."""
        if self._origin_s is not None:
            due = int((self._clock.now() - self._origin_s) * RATE_HZ * STEPS_PER_TICK + _ROUNDING_STEPS)
            self._sorting.advance(due - self._sorting.steps)
        return self._sorting

    @property
    def task_description(self) -> str:
        return self._sorting.instruction

    @property
    def outcome(self) -> str | None:
        return self.sorting.outcome

    @property
    def is_success(self) -> bool:
        return self.outcome == SUCCESS

    def state(self) -> np.ndarray:
        return self._sorting.world.joints

    def picture(self) -> Picture:
        world = self._sorting.world
        return partial(draw, world.snapshot(), world.model.geom_rgba.copy())

    def physics(self) -> "tuple[MjModel, MjData]":
        return self._sorting.world.model, self._sorting.world.data

    @property
    def observation_features(self) -> Features:
        return {**self.action_features, **CAMERAS}

    @property
    def action_features(self) -> Features:
        return dict.fromkeys(JOINT_KEYS, float)

    @property
    def is_connected(self) -> bool:
        return self._origin_s is not None

    def connect(self, calibrate: bool = True) -> None:
        self._origin_s = self._clock.now() - self.sorting.steps / (RATE_HZ * STEPS_PER_TICK)

    def disconnect(self) -> None:
        _ = self.sorting
        self._origin_s = None

    def get_observation(self) -> Reading:
        observation = self._connected_task().world.observe()
        return dict(zip(JOINT_KEYS, observation["agent_pos"].tolist(), strict=True)) | observation["pixels"]

    def send_action(self, action: dict[str, float]) -> dict[str, float]:
        if action.keys() != set(JOINT_KEYS):
            raise InputError(f"An action needs the keys {list(JOINT_KEYS)}, not {list(action)}.")
        executed = self._connected_task().world.command([action[key] for key in JOINT_KEYS])
        return dict(zip(JOINT_KEYS, executed.tolist(), strict=True))

    def _connected_task(self) -> SortingTask:
        if not self.is_connected:
            raise VlachunkError("The simulated arm is not connected. Call connect() first.")
        return self.sorting
