"""Meta-World's 50 tasks, seen through OpenGL cameras in LeRobot's observation layout.

Demonstrations are its own experts', pushed off course now and then.
"""

import json
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from threading import get_ident
from typing import Any, ClassVar

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium import spaces

from vlachunk.errors import InputError, VlachunkError, require_choice
from vlachunk.sim.env import BundledScene, EnvOptions, ExpertFrame, Info, LazyEnv, Simulation
from vlachunk.sim.opengl import backend
from vlachunk.types import SceneObservation

_MAX_GEOMS = 10_000
# The collector may run in the middle of another scene's frame, so it only lists what to free.
# Each thread frees its own, as no other can make them current.
_abandoned: defaultdict[int, list[tuple[Any, mujoco.MjrContext]]] = defaultdict(list)
RATE_HZ = 80
CAMERAS = {"corner2": 96, "gripperPOV": 64}  # name: pixels a side
ACTION_NAMES = ("delta_x", "delta_y", "delta_z", "gripper")
STATE_NAMES = ("hand_x.pos", "hand_y.pos", "hand_z.pos", "gripper_opening.pos")
_LEROBOT_CAMERA = "corner2"
_LEROBOT_CAMERA_POSITION = (0.75, 0.075, 0.7)
_VIDEO_SIZE = 240
_MAX_SIZE = 2048
_HAND, _OBJECT, _GOAL = slice(0, 3), slice(4, 7), slice(36, 39)  # in Meta-World's own observation
_OFFSETS = "offsets"  # metres from the hand to the object, then to the goal
_MAX_DISTURBED_TICKS = 180  # by then a mistake has usually left the expert stuck
_DISTURBANCE_CHANCE = 0.03  # in each tick
_DISTURBANCE_TICKS = (3, 11)
_PUSH = 0.7
_WRONG_GRIP_SHARE = 0.1


class GlCameras:
    """A model's cameras. Shadows, reflections and multisampling are off: they cost a CPU ten times more."""

    def __init__(self, model: mujoco.MjModel, max_size: int) -> None:
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        model.vis.global_.offwidth = model.vis.global_.offheight = max_size
        self._model = model
        self._scene = mujoco.MjvScene(model, _MAX_GEOMS)
        self._options = mujoco.MjvOption()
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._scene.flags[flag] = 0
        name = backend()
        _free_abandoned()
        module = import_module(f"mujoco.{'glfw' if name == 'glx' else name}")
        self._gl: Any = module.GLContext(max_size, max_size)
        self._gl.make_current()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._abandon = weakref.finalize(self, _abandoned[get_ident()].append, (self._gl, self._context))

    def render(self, data: mujoco.MjData, name: str, size: int) -> np.ndarray:
        """Return one camera's image as uint8 [size, size, 3]."""
        camera = mujoco.MjvCamera()
        camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        camera.fixedcamid = self._model.camera(name).id
        self._gl.make_current()  # another scene may have drawn since
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, data, self._options, None, camera, everything, self._scene)
        image = np.empty((size, size, 3), np.uint8)
        viewport = mujoco.MjrRect(0, 0, size, size)
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(image, None, viewport, self._context)
        return image[::-1].copy()

    def close(self) -> None:
        self._abandon()
        _free_abandoned()


def _free_abandoned() -> None:
    while abandoned := _abandoned[get_ident()]:
        gl, context = abandoned.pop()
        gl.make_current()  # otherwise the textures of whichever scene drew last would be freed
        context.free()
        gl.free()


def task_groups() -> dict[str, list[str]]:
    if not find_spec("metaworld"):
        raise VlachunkError("Meta-World is not installed. Install vlachunk with its `metaworld` extra.")
    from metaworld.env_dict import MT10_V3, MT50_V3

    return {"mt10": list(MT10_V3), "mt50": list(MT50_V3)}


@cache
def _instructions() -> dict[str, str]:
    """Return the instructions that LeRobot's Meta-World datasets use, without importing torch."""
    spec = find_spec("lerobot")
    for folder in (spec and spec.submodule_search_locations) or ():
        for path in Path(folder).rglob("metaworld_config.json"):
            return json.loads(path.read_bytes())["TASK_DESCRIPTIONS"]
    raise VlachunkError(
        "Meta-World's instructions come from LeRobot, whose metaworld_config.json is missing."
    )


class MetaWorldEnv(LazyEnv):
    """One Meta-World task.

    Actions are float32 [4] in [-1, 1] at 80 Hz: the hand's motion in cm, and the grip.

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
        self._move_at = move_at
        self._is_blank = blank
        require_choice("Meta-World task", task, task_groups()["mt50"])
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS
        from metaworld.policies import ENV_POLICY_MAP

        self.render_mode = render_mode
        self.task_description = _instructions()[task]
        self._expert = ENV_POLICY_MAP[task]()
        self._world = world = ALL_V3_ENVIRONMENTS[task]()
        # Meta-World's own way to set a task loads a pickle, and fixes the objects' places whatever the seed.
        world._set_task_called = True
        world._freeze_rand_vec = False
        world.seeded_rand_vec = True
        world._partially_observable = False  # for the expert; the goal is not in `agent_pos`
        del world.sawyer_observation_space
        world.model.camera(_LEROBOT_CAMERA).pos = _LEROBOT_CAMERA_POSITION
        self.model, self.data = world.model, world.data  # for the viewer
        self._sizes = _checked_cameras(cameras, world.model)
        self._cameras = GlCameras(world.model, max(_VIDEO_SIZE, *self._sizes.values()))
        self._first_model = [(array, array.copy()) for array in (world.model.body_pos, world.model.site_pos)]
        self._full_state = np.zeros(39)

        shapes = {name: (size, size, 3) for name, size in self._sizes.items()}
        pixels: dict[str, gym.Space] = {key: spaces.Box(0, 255, shapes[key], np.uint8) for key in shapes}
        self.action_space = spaces.Box(-1, 1, (len(ACTION_NAMES),))
        state = spaces.Box(-2, 2, (len(STATE_NAMES),))
        self.observation_space = spaces.Dict({"pixels": spaces.Dict(pixels), "agent_pos": state})

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[SceneObservation, Info]:
        super().reset(seed=seed)
        if self._move_at:  # from a stream of its own, so that the episode begins as it would undisturbed
            self._place(self.np_random.spawn(1)[0])
            self._later_model = [array.copy() for array, _ in self._first_model]
            self._later_goal = self._world._target_pos.copy()
        self._place(self.np_random)
        return self.observe(), {"task": self.task_description, "is_success": False}

    def advance(self, action: np.ndarray) -> tuple[float, bool, bool, Info]:
        if self._world.curr_path_length == self._move_at:
            for (array, _), later in zip(self._first_model, self._later_model, strict=True):
                array[:] = later
            self._world._target_pos = self._later_goal
        self._full_state, reward, _, truncated, info = self._world.step(np.clip(action, -1, 1))
        success = bool(info["success"])
        return float(reward), success, truncated, {"task": self.task_description, "is_success": success}

    def observe(self) -> SceneObservation:
        draw = (lambda _, size: np.zeros((size, size, 3), np.uint8)) if self._is_blank else self._draw
        pixels = {name: draw(name, size) for name, size in self._sizes.items()}
        return {"pixels": pixels, "agent_pos": self._full_state[: len(STATE_NAMES)].astype(np.float32)}

    def render(self) -> Any:
        return self._draw(_LEROBOT_CAMERA, _VIDEO_SIZE) if self.render_mode else None

    def close(self) -> None:
        self._cameras.close()

    def versions(self) -> dict[str, str]:
        return {"metaworld": version("metaworld"), "opengl": backend()}

    def offsets(self) -> np.ndarray:
        """Return the metres from the hand to the object and to the goal, as float32 [6]."""
        state = self._full_state
        return np.concatenate([state[part] - state[_HAND] for part in (_OBJECT, _GOAL)], dtype=np.float32)

    def expert_plan(self, steps: int) -> np.ndarray:
        """Return the scripted expert's next actions, float32 [steps, 4], and restore the simulation."""
        world = self._world
        actions = [self._expert_action(self._full_state)]
        if steps > 1:
            everything = mujoco.mjtState.mjSTATE_INTEGRATION
            saved = np.empty(mujoco.mj_stateSize(world.model, everything))
            previous = world._prev_obs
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
        with warnings.catch_warnings(action="ignore"):  # it warns about each action that will be clipped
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


class MetaWorldScene(BundledScene):
    """A scene whose name is "metaworld/", followed by a task or a group of tasks."""

    robot_type = "metaworld"
    labels: ClassVar = {_OFFSETS: [f"{thing}_{axis}" for thing in ("object", "goal") for axis in "xyz"]}

    def tasks(self, options: EnvOptions | None = None) -> list[str]:
        groups, (prefix, task) = task_groups(), self.name.split("/", 1)
        require_choice("Meta-World task", task, [*groups, *groups["mt50"]])
        return [f"{prefix}/{member}" for member in groups.get(task, [task])]

    def demonstrate(
        self, simulation: Simulation, plan_steps: int, every: int, rng: np.random.Generator, disturbed: bool
    ) -> Iterator[ExpertFrame]:
        env: MetaWorldEnv = simulation.env
        disturbance: Iterator[np.ndarray] = iter(())
        for tick in range(_MAX_DISTURBED_TICKS) if disturbed else count():
            is_kept = tick % every == 0
            plan = env.expert_plan(plan_steps if is_kept else 1)
            action = next(disturbance, None)
            if action is None:
                action = plan[0]
                if disturbed and rng.random() < _DISTURBANCE_CHANCE:
                    disturbance = _disturb(env, rng)
            if is_kept:
                yield ExpertFrame(env.observe(), action, plan, {_OFFSETS: env.offsets()})
            if simulation.step(action):
                return

    def _registration(self) -> tuple[str, EnvOptions]:
        return "vlachunk/MetaWorld-v0", {"task": self.name.partition("/")[2]}


def _disturb(env: MetaWorldEnv, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the actions of one mistake that a policy might make, so that the dataset shows a recovery."""
    push = rng.normal(size=3) * _PUSH
    wrong_grip = rng.random() < _WRONG_GRIP_SHARE
    for _ in range(rng.integers(*_DISTURBANCE_TICKS)):
        action = env.expert_plan(1)[0]
        action[:3] = (action[:3] + push).clip(-1, 1)
        if wrong_grip:
            action[3] = -1 if action[3] > 0 else 1
        yield action
