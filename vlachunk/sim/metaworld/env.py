"""Meta-World's tasks, seen through cameras in LeRobot's observation layout."""

import json
import warnings
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium import spaces

from vlachunk.errors import InputError, VlachunkError, require_choice
from vlachunk.sim.gl_backend import backend
from vlachunk.sim.metaworld.cameras import GlCameras
from vlachunk.sim.simulation import LazyEnv
from vlachunk.types import Observation

RATE_HZ = 80
CAMERAS = {"corner2": 96, "gripperPOV": 64}  # name: pixels a side
ACTION_NAMES = ("delta_x", "delta_y", "delta_z", "gripper")
STATE_NAMES = ("hand_x.pos", "hand_y.pos", "hand_z.pos", "gripper_opening.pos")
_LEROBOT_CAMERA, _LEROBOT_CAMERA_POSITION = "corner2", (0.75, 0.075, 0.7)
_VIDEO_SIZE, _MAX_SIZE = 240, 2048
_HAND, _OBJECT, _GOAL = slice(0, 3), slice(4, 7), slice(36, 39)  # in Meta-World's own observation


def task_groups() -> dict[str, list[str]]:
    if not find_spec("metaworld"):
        raise VlachunkError("Meta-World is not installed. Install vlachunk with its `metaworld` extra.")
    from metaworld.env_dict import MT10_V3, MT50_V3

    return {"mt10": list(MT10_V3), "mt50": list(MT50_V3)}


@cache
def _instructions() -> dict[str, str]:
    """LeRobot's wordings, which its Meta-World datasets and policies use. Read without importing torch."""
    spec = find_spec("lerobot")
    for folder in (spec and spec.submodule_search_locations) or ():
        for path in Path(folder).rglob("metaworld_config.json"):
            return json.loads(path.read_bytes())["TASK_DESCRIPTIONS"]
    raise VlachunkError(
        "Meta-World's instructions come from LeRobot, whose metaworld_config.json is missing."
    )


class MetaWorldEnv(LazyEnv):
    """Actions are float32 [4] in [-1, 1] at 80 Hz: the hand's move in centimetres, then the grip's effort.

    An episode ends at its first success, or after 500 steps. After `move_at` steps, the goal and the fixed
    objects jump to where another episode would have them. `blank` makes every frame black.
    """

    metadata = {  # noqa: RUF012
        "render_modes": ["rgb_array"],
        "render_fps": RATE_HZ,
        "action_names": ACTION_NAMES,
        "state_names": STATE_NAMES,
        "control_mode": ("delta", "delta", "delta", "position"),  # the grip's effort is kept in a hold
    }

    def __init__(
        self,
        task: str = "reach-v3",
        cameras: Mapping[str, int] = CAMERAS,
        render_mode: str | None = None,
        move_at: int | None = None,
        blank: bool = False,
    ) -> None:
        if move_at is not None and (type(move_at) is not int or move_at < 1):
            raise InputError(f"move_at must be a whole number of steps, from 1, not {move_at!r}.")
        if not isinstance(blank, bool):
            raise InputError(f"blank must be true or false, not {blank!r}.")
        self._move_at, self._is_blank = move_at, blank
        require_choice("Meta-World task", task, task_groups()["mt50"])
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS
        from metaworld.policies import ENV_POLICY_MAP

        self.render_mode, self.task_description = render_mode, _instructions()[task]
        self._expert = ENV_POLICY_MAP[task]()
        self._world = world = ALL_V3_ENVIRONMENTS[task]()
        # Meta-World's own way to set a task loads a pickle, and fixes the objects' places whatever the seed.
        world._set_task_called, world._freeze_rand_vec, world.seeded_rand_vec = True, False, True
        world._partially_observable = False  # for the expert; the goal is not in `agent_pos`
        del world.sawyer_observation_space
        world.model.camera(_LEROBOT_CAMERA).pos = _LEROBOT_CAMERA_POSITION
        self.model, self.data = world.model, world.data  # for the viewer
        self._sizes = _checked_cameras(cameras, world.model)
        self._cameras = GlCameras(world.model, max(_VIDEO_SIZE, *self._sizes.values()))
        self._first_model = [(array, array.copy()) for array in (world.model.body_pos, world.model.site_pos)]
        self._full_state = np.zeros(39)

        pixels: dict[str, gym.Space] = {
            name: spaces.Box(0, 255, (size, size, 3), np.uint8) for name, size in self._sizes.items()
        }
        self.action_space = spaces.Box(-1, 1, (len(ACTION_NAMES),))
        self.observation_space = spaces.Dict(
            {"pixels": spaces.Dict(pixels), "agent_pos": spaces.Box(-2, 2, (len(STATE_NAMES),))}
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        if self._move_at:  # from a stream of its own, so that the episode begins as it would undisturbed
            self._place(self.np_random.spawn(1)[0])
            self._later_model = [array.copy() for array, _ in self._first_model]
            self._later_goal = self._world._target_pos.copy()
        self._place(self.np_random)
        return self.observe(), {"task": self.task_description, "is_success": False}

    def advance(self, action: np.ndarray) -> tuple[float, bool, bool, dict[str, Any]]:
        if self._world.curr_path_length == self._move_at:
            for (array, _), later in zip(self._first_model, self._later_model, strict=True):
                array[:] = later
            self._world._target_pos = self._later_goal
        self._full_state, reward, _, truncated, info = self._world.step(np.clip(action, -1, 1))
        success = bool(info["success"])
        return float(reward), success, truncated, {"task": self.task_description, "is_success": success}

    def observe(self) -> Observation:
        draw = (lambda _, size: np.zeros((size, size, 3), np.uint8)) if self._is_blank else self._draw
        return {
            "pixels": {name: draw(name, size) for name, size in self._sizes.items()},
            "agent_pos": self._full_state[: len(STATE_NAMES)].astype(np.float32),
        }

    def render(self) -> Any:
        return self._draw(_LEROBOT_CAMERA, _VIDEO_SIZE) if self.render_mode else None

    def close(self) -> None:
        self._cameras.close()

    def versions(self) -> dict[str, str]:
        return {"metaworld": version("metaworld"), "opengl": backend()}

    def offsets(self) -> np.ndarray:
        """Metres from the hand to the object, then to the goal: float32 [6]."""
        state = self._full_state
        return np.concatenate([state[part] - state[_HAND] for part in (_OBJECT, _GOAL)], dtype=np.float32)

    def expert_plan(self, steps: int) -> np.ndarray:
        """What Meta-World's scripted expert would do from here, float32 [steps, 4]. The world is put back."""
        world, actions = self._world, [self._expert_action(self._full_state)]
        if steps > 1:
            everything = mujoco.mjtState.mjSTATE_INTEGRATION
            saved, previous = np.empty(mujoco.mj_stateSize(world.model, everything)), world._prev_obs
            mujoco.mj_getState(world.model, world.data, saved, everything)
            while len(actions) < steps:
                *move, grip = actions[-1]
                world.set_xyz_action(np.array(move))
                world.do_simulation([grip, -grip], world.frame_skip)
                mujoco.mj_kinematics(world.model, world.data)
                actions.append(self._expert_action(world._get_obs()))
            mujoco.mj_setState(world.model, world.data, saved, everything)
            mujoco.mj_forward(world.model, world.data)
            world._prev_obs = previous
        return np.stack(actions)

    def _place(self, rng: np.random.Generator) -> None:
        world = self._world
        # Tasks place their objects by editing the model, which would carry one episode into the next.
        for array, first in self._first_model:
            array[:] = first
        mujoco.mj_resetData(world.model, world.data)
        mujoco.mj_forward(world.model, world.data)
        world.np_random = rng
        self._full_state, _ = world.reset()
        mujoco.mj_forward(world.model, world.data)  # shows the objects where the reset put them

    def _expert_action(self, full_state: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # of each action that it expects to be clipped
            # Some experts write into their argument.
            return self._expert.get_action(full_state.copy()).clip(-1, 1).astype(np.float32)

    def _draw(self, camera: str, size: int) -> np.ndarray:
        image = self._cameras.render(self._world.data, camera, size)
        return image[::-1, ::-1].copy() if camera == _LEROBOT_CAMERA else image  # it hangs upside down


def _checked_cameras(cameras: Mapping[str, int], model: mujoco.MjModel) -> dict[str, int]:
    if not isinstance(cameras, Mapping) or not cameras:
        raise InputError(f"cameras must map names to sizes, like {CAMERAS}, unlike {cameras!r}.")
    for name, size in cameras.items():
        require_choice("Meta-World camera", name, [model.camera(index).name for index in range(model.ncam)])
        if not isinstance(size, int) or not 0 < size <= _MAX_SIZE:
            raise InputError(f"The camera {name!r} must be 1 to {_MAX_SIZE} pixels a side, not {size!r}.")
    return dict(cameras)
