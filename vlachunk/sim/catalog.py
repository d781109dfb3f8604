"""From the names that commands and recipes give environments, to the environments."""

from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym

from vlachunk.errors import InputError, VlachunkError, describe_unknown, require_choice

CONVEYOR = "vlachunk/ConveyorSort-v0"
META_WORLD = "metaworld/"  # then a task, or a group of them
_META_WORLD_ID = "vlachunk/MetaWorld-v0"


def expand(names: Iterable[str]) -> list[str]:
    """The names, with each group replaced by its tasks."""
    expanded = []
    for name in names:
        if name.startswith(META_WORLD):
            from vlachunk.sim.meta_world import task_groups

            groups, task = task_groups(), name.removeprefix(META_WORLD)
            require_choice("Meta-World task", task, [*groups, *groups["mt50"]])
            expanded += [META_WORLD + each for each in groups.get(task, [task])]
        else:
            expanded.append(name)
    return expanded


def is_bundled(name: str) -> bool:
    return name == CONVEYOR or name.startswith(META_WORLD)


def require_bundled(names: Iterable[str]) -> None:
    """Only these scenes have an expert, and starts that are kept apart from evaluation's."""
    names = set(names)
    if names != {CONVEYOR} and not all(name.startswith(META_WORLD) for name in names):
        raise InputError(
            f"This takes either {CONVEYOR}, or Meta-World's tasks, such as {META_WORLD}mt10 and "
            f"{META_WORLD}reach-v3; not {', '.join(sorted(names))}."
        )


def make(name: str, options: Mapping[str, Any] | None = None, renders: bool = False) -> gym.Env:
    """`name` is one task's, or a gymnasium id, after "module:" if importing that module registers it."""
    arguments = dict(options or {})
    is_ours = is_bundled(name)
    if name.startswith(META_WORLD):
        name, arguments["task"] = _META_WORLD_ID, name.removeprefix(META_WORLD)
    try:
        if renders and is_ours:
            arguments["render_mode"] = "rgb_array"
        env = gym.make(name, disable_env_checker=True, **arguments)
        if renders and not env.render_mode and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            env = gym.make(name, disable_env_checker=True, render_mode="rgb_array", **arguments)
    except VlachunkError:
        raise
    except gym.error.UnregisteredEnv as error:
        ours = [CONVEYOR, f"{META_WORLD}mt10", f"{META_WORLD}mt50"]
        raise InputError(
            f"{describe_unknown('environment', name, ours)} Any registered gymnasium id also works, "
            "as module:id if your module registers it."
        ) from error
    except Exception as error:  # an environment's constructor may raise anything
        raise InputError(f"Cannot make the environment {name}: {error!r}") from error
    return env.unwrapped if is_ours and "max_episode_steps" not in arguments else env
