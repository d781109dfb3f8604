"""Speculative decoding and real-time execution for vision-language-action robot policies."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from vlachunk.errors import ChunkError, VlachunkError

if TYPE_CHECKING:
    from vlachunk.control.executor import Executor
    from vlachunk.control.safety import Safety
    from vlachunk.evaluation.suites.run import evaluate
    from vlachunk.policies.accelerating import accelerate
    from vlachunk.policies.loading import load_policy
    from vlachunk.policies.tokens.policy import TokenPolicy
    from vlachunk.text.loading import load_text_model
    from vlachunk.types import Chunk, Policy

__all__ = [
    "Chunk",
    "ChunkError",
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
    "Executor": "control.executor",
    "Policy": "types",
    "Safety": "control.safety",
    "TokenPolicy": "policies.tokens.policy",
    "accelerate": "policies.accelerating",
    "evaluate": "evaluation.suites.run",
    "load_policy": "policies.loading",
    "load_text_model": "text.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vlachunk' has no attribute {name!r}")
    return getattr(import_module(f"vlachunk.{_HOMES[name]}"), name)


# The cost benchmark runs on machines that have torch and nothing else.
if find_spec("gymnasium"):
    _register, _ENV = import_module("gymnasium").register, "vlachunk.sim.env:ConveyorSortEnv"
    _register("vlachunk/ConveyorSort-v0", _ENV)
    _register("vlachunk/MetaWorld-v0", "vlachunk.sim.meta_world:MetaWorldEnv")
    # For lerobot-eval, which cannot read the instruction through a wrapper.
    _register("vlachunk/UnwrappedConveyorSort-v0", _ENV, order_enforce=False, disable_env_checker=True)
