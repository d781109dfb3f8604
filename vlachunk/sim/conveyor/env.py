"""The sorting task as a gymnasium environment."""

from dataclasses import asdict
from typing import Any

import numpy as np
from gymnasium import spaces

from vlachunk.errors import require_choice
from vlachunk.sim.conveyor.arm import JOINT_KEYS
from vlachunk.sim.conveyor.spectator import Spectator
from vlachunk.sim.conveyor.task import MAX_TICKS, SortingTask
from vlachunk.sim.conveyor.world import CAMERAS, RATE_HZ
from vlachunk.sim.simulation import LazyEnv
from vlachunk.types import Observation


class ConveyorSortEnv(LazyEnv):
    """Actions are absolute joint targets at 30 Hz, float32 [6]. The reward is 1 on success."""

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
        self.observation_space = spaces.Dict(
            {"pixels": pixels, "agent_pos": spaces.Box(world.joint_low, world.joint_high)}
        )

    @property
    def task_description(self) -> str:
        return self.sorting.instruction

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.sorting.reset(self.np_random, options)
        return self.observe(), self._info()

    def advance(self, action: np.ndarray) -> tuple[float, bool, bool, dict[str, Any]]:
        self.sorting.world.command(action)
        self.sorting.advance()
        outcome = self.sorting.outcome
        terminated, truncated = outcome not in (None, "timeout"), outcome == "timeout"
        return float(outcome == "success"), terminated, truncated, self._info()

    def observe(self) -> Observation:
        return self.sorting.world.observe()

    def render(self) -> Any:
        return self._spectator.render(self.sorting.world.snapshot()) if self._spectator else None

    def _info(self) -> dict[str, Any]:
        return {
            "task": self.sorting.instruction,
            "goal": asdict(self.sorting.goal),
            "is_success": self.sorting.outcome == "success",
        }
