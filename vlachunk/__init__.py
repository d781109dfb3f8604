"""Speculative decoding and real-time execution for vision-language-action robot policies."""

import os
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from vlachunk.errors import ChunkError, InstallError, VlachunkError
from vlachunk.sim import scenes as _scenes
from vlachunk.sim.opengl import load_triton_before as _load_triton_before

if TYPE_CHECKING:
    from vlachunk.control.controller import Controller
    from vlachunk.control.executor import Executor
    from vlachunk.control.safety import Safety
    from vlachunk.evaluation.run import evaluate
    from vlachunk.policies.lerobot.accelerate import accelerate
    from vlachunk.policies.loading import load_policy
    from vlachunk.policies.tokens.writers import TokenPolicy
    from vlachunk.sim.conveyor.lerobot import ConveyorRobot, ConveyorRobotConfig
    from vlachunk.text.model import load_text_model
    from vlachunk.types import Chunk, Policy

__all__ = [
    "Chunk",
    "ChunkError",
    "Controller",
    "ConveyorRobot",
    "ConveyorRobotConfig",
    "Executor",
    "Policy",
    "Safety",
    "TokenPolicy",
    "VlachunkError",
    "accelerate",
    "evaluate",
    "load_policy",
    "load_text_model",
]

# Each is imported on first use, so that none pays for torch or LeRobot unless it needs them.
_MODULES = {
    "Chunk": "types",
    "Controller": "control.controller",
    "ConveyorRobot": "sim.conveyor.lerobot",
    "ConveyorRobotConfig": "sim.conveyor.lerobot",
    "Executor": "control.executor",
    "Policy": "types",
    "Safety": "control.safety",
    "TokenPolicy": "policies.tokens.writers",
    "accelerate": "policies.lerobot.accelerate",
    "evaluate": "evaluation.run",
    "load_policy": "policies.loading",
    "load_text_model": "text.model",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'vlachunk' has no attribute {name!r}")
    try:
        return getattr(import_module(f"vlachunk.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        raise InstallError.of(error.name) from error


with suppress(ModuleNotFoundError):  # the robot's light install has no gymnasium
    _scenes.register_with_gymnasium()
_load_triton_before(os.environ.get("MUJOCO_GL", ""))
