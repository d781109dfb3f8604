"""Speculative decoding and real-time execution for vision-language-action robot policies."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from vlachunk.errors import ChunkError, VlachunkError
from vlachunk.import_hook import when_imported as _when_imported
from vlachunk.sim import scenes as _scenes
from vlachunk.sim.gl_backend import load_triton_before as _load_triton_before

if TYPE_CHECKING:
    from vlachunk.control.controller import Controller
    from vlachunk.control.executor import Executor
    from vlachunk.control.safety import Safety
    from vlachunk.evaluation.run import evaluate
    from vlachunk.policies.accelerating import accelerate
    from vlachunk.policies.loading import load_policy
    from vlachunk.policies.tokens.policy import TokenPolicy
    from vlachunk.sim.conveyor.lerobot_robot import ConveyorRobot, ConveyorRobotConfig
    from vlachunk.text.loading import load_text_model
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

_HOMES = {
    "Chunk": "types",
    "Controller": "control.controller",
    "ConveyorRobot": "sim.conveyor.lerobot_robot",
    "ConveyorRobotConfig": "sim.conveyor.lerobot_robot",
    "Executor": "control.executor",
    "Policy": "types",
    "Safety": "control.safety",
    "TokenPolicy": "policies.tokens.policy",
    "accelerate": "policies.accelerating",
    "evaluate": "evaluation.run",
    "load_policy": "policies.loading",
    "load_text_model": "text.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vlachunk' has no attribute {name!r}")
    return getattr(import_module(f"vlachunk.{_HOMES[name]}"), name)


# Importing gymnasium here would double the time of `vlachunk --help`, and the cost benchmark runs without it.
_when_imported("gymnasium", _scenes.register_with_gymnasium)
_load_triton_before(os.environ.get("MUJOCO_GL", ""))
