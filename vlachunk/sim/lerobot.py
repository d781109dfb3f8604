"""LeRobot's own scenes, built as lerobot-eval builds them. Their options are its --env.* flags.

A name is lerobot/TYPE, or lerobot/TYPE/GROUP/ID for one task of several.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from vlachunk.errors import InputError, InstallError, VlachunkError, require_choice
from vlachunk.observations import scene_observation
from vlachunk.sim import LEROBOT_FIRST_SEED
from vlachunk.sim.env import EnvOptions, Info, LazyEnv, Scene
from vlachunk.spec import is_gripper
from vlachunk.types import STATE, SceneObservation, camera_name

if TYPE_CHECKING:
    from lerobot.envs import EnvConfig
    from lerobot.sim import LocalVectorEnv

_PACKAGES = {"pusht": "gym-pusht", "aloha": "gym-aloha", "metaworld": "metaworld", "libero": "hf-libero"}
_OUR_EXTRAS = ("pusht", "aloha", "metaworld")  # which hold versions that work together
_CONVERTED_FOR_LIBERO = ("xvla", "cosmos3_edge", "cosmos3_nano")


class LeRobotEnv(LazyEnv):
    """One of LeRobot's vector environments, with a single member.

    As in lerobot-eval, joints go by order and not by name, and only the scene itself ends an episode.
    """

    def __init__(self, vector: "LocalVectorEnv", package: str | None) -> None:
        descriptor = vector.descriptor
        self._vector = vector
        self._package = package
        self._action_names = descriptor.action_feature.names
        self.action_space = descriptor.action_space()
        self.render_mode = "rgb_array"
        # A gripper's command is a grip even among changes, so a hold must not drop what it holds.
        modes = ["position" if is_gripper(name) else descriptor.control_mode for name in self._action_names]
        self.metadata = {"render_fps": descriptor.fps, "control_mode": modes}

    def reset(
        self, *, seed: int | None = None, options: EnvOptions | None = None
    ) -> tuple[SceneObservation, Info]:
        super().reset(seed=seed)
        if seed is None:
            seed = int(self.np_random.integers(2**31, 2**32))  # past any that an evaluation is likely to use
        if hasattr(simulator := self._simulator(), "init_state_id"):
            simulator.init_state_id = seed - LEROBOT_FIRST_SEED  # LIBERO would go by its count of resets
        self._frame, _ = self._vector.reset(seed=[seed], options=options)
        self._has_succeeded = False
        observation = self.observe()
        features = self._vector.descriptor.features
        state_names = next((feature.names for feature in features if feature.name == STATE), ())
        measured = dict(zip(state_names, observation["agent_pos"].tolist(), strict=True))
        resting = [measured.get(name, 0.0) for name in self._action_names]
        return observation, {"task": self._vector.call("task_description")[0], "resting_action": resting}

    def advance(self, action: np.ndarray) -> tuple[float, bool, bool, Info]:
        self._frame, (reward,), (terminated,), (truncated,), info = self._vector.step(action[None])
        self._has_succeeded |= bool(info["is_success"][0])
        is_success = self._has_succeeded and bool(terminated or truncated)
        return float(reward), bool(terminated), bool(truncated), {"is_success": is_success}

    def observe(self) -> SceneObservation:
        values = {key: value[0] for key, value in self._frame.items()}
        pixels = {camera_name(key): value for key, value in values.items() if value.dtype == np.uint8}
        return scene_observation(pixels, values.get(STATE, np.empty(0, np.float32)), values)

    def render(self) -> np.ndarray:
        return self._simulator().render()

    def versions(self) -> dict[str, str]:
        return {self._package: version(self._package)} if self._package else {}

    def close(self) -> None:
        self._vector.close()

    def _simulator(self) -> Any:
        self._vector.call("_max_episode_steps")  # which builds it
        return self._vector._envs[0]


class LeRobotScene(Scene):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        _, self._type, *self._task = name.split("/")
        if self._task and not (len(self._task) == 2 and self._task[1].isdecimal()):
            raise InputError(f"A LeRobot scene is lerobot/TYPE or lerobot/TYPE/GROUP/ID, unlike {name}.")

    @property
    def robot_type(self) -> str:
        return self._type

    def tasks(self, options: EnvOptions | None = None) -> list[str]:
        if self._task:
            return [self.name]
        with self._explaining_missing_package():
            settings = self._config(options or {}).sim_settings()
            if settings["type"] == "gym":  # a gym scene has one task
                return [self.name]
            integration = import_module(f"lerobot.sim.integrations.{settings['type']}")
            groups = integration.env_fns(task=settings["task"], n_envs=1, **settings.get("kwargs", {}))
        names = [f"{self.name}/{group}/{task}" for group, tasks in groups.items() for task in tasks]
        return names if len(names) > 1 else [self.name]

    def require_suitable(self, policy_type: str) -> None:
        if self._type.startswith("libero") and policy_type in _CONVERTED_FOR_LIBERO:
            raise InputError(f"lerobot-eval converts LIBERO's poses for {policy_type}, and we do not.")

    def _make(self, arguments: EnvOptions, renders: bool) -> gym.Env:
        from lerobot.envs import make_task_env

        config = self._config(arguments)
        if config.server or any(pipeline.steps for pipeline in config.get_env_processors()):
            raise InputError(
                f"{self.name} is served, or has processors of its own, so it needs lerobot-eval."
            )
        task = (self._task[0], int(self._task[1])) if self._task else ()
        with self._explaining_missing_package():
            return LeRobotEnv(make_task_env(config, *task), _PACKAGES.get(self._type))

    def _config(self, options: EnvOptions) -> "EnvConfig":
        import draccus
        from lerobot.envs import EnvConfig
        from lerobot.utils.import_utils import register_third_party_plugins

        register_third_party_plugins()
        kinds = EnvConfig.get_known_choices()
        require_choice("--env.type", self._type, sorted(kinds))
        for name in options:
            require_choice(
                f"setting of {self._type}", name, [field.name for field in fields(kinds[self._type])]
            )
        try:
            return draccus.decode(kinds[self._type], options)
        except Exception as error:
            cause = f"{error} {error.__cause__ or ''}".strip()
            raise InputError(f"The settings of {self._type} are not valid: {cause}") from error

    @contextmanager
    def _explaining_missing_package(self) -> Iterator[None]:
        try:
            yield
        except ModuleNotFoundError as error:
            extra = f"[{self._type}]'`"
            line = f"'.{extra} in a clone" if self._type in _OUR_EXTRAS else f"'lerobot{extra}"
            raise InstallError(
                f"The scene {self._type} needs {error.name}. Run `pip install {line}."
            ) from error
        except VlachunkError:
            raise
        except Exception as error:  # a simulator may raise any exception
            raise InputError(f"Cannot make the environment {self.name}: {error!r}") from error
