"""The conveyor scene as a robot whose world keeps time with a clock."""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from vlachunk.control.clocks import Clock, WallClock
from vlachunk.control.robot_spec import Unit
from vlachunk.errors import InputError, VlachunkError
from vlachunk.sim.conveyor.arm import JOINT_KEYS
from vlachunk.sim.conveyor.pictures import draw
from vlachunk.sim.conveyor.task import SortingTask, episode_rng
from vlachunk.sim.conveyor.world import CAMERAS, RATE_HZ, STEPS_PER_TICK
from vlachunk.sim.simulated_robot import SUCCESS, Picture, SimulatedRobot

_ROUNDING_STEPS = 1e-3


class SimulatedArm(SimulatedRobot):
    """LeRobot's robot interface, without importing LeRobot.

    While connected, physics follows the clock whether or not a command arrives: each call first simulates
    the time since the last, under the command that stood meanwhile.
    """

    joint_units = MappingProxyType(dict.fromkeys(JOINT_KEYS[:-1], Unit.DEGREES))  # all but the gripper

    def __init__(self, seed: int | None = 0, clock: Clock | None = None) -> None:
        self._clock = clock or WallClock()
        self._sorting = SortingTask()
        self._origin_s: float | None = None  # when physics step 0 was; None while disconnected
        self.reset(seed)

    def reset(self, seed: int | None = None, options: Mapping[str, Any] | None = None) -> None:
        self._sorting.reset(episode_rng(seed), options)
        if self.is_connected:
            self._origin_s = self._clock.now()

    @property
    def sorting(self) -> SortingTask:
        """The episode as it stands now."""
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

    def physics(self) -> tuple[Any, Any]:
        return self._sorting.world.model, self._sorting.world.data

    @property
    def observation_features(self) -> dict[str, Any]:
        return self.action_features | CAMERAS

    @property
    def action_features(self) -> dict[str, Any]:
        return dict.fromkeys(JOINT_KEYS, float)

    @property
    def is_connected(self) -> bool:
        return self._origin_s is not None

    def connect(self, calibrate: bool = True) -> None:
        self._origin_s = self._clock.now() - self.sorting.steps / (RATE_HZ * STEPS_PER_TICK)

    def disconnect(self) -> None:
        _ = self.sorting
        self._origin_s = None

    def get_observation(self) -> dict[str, Any]:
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
