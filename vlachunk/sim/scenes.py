"""The table of scenes. Reading it imports no simulator."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from vlachunk.errors import InputError
from vlachunk.sim import DEFAULT_SCENE, LEROBOT_SCENES

if TYPE_CHECKING:
    from vlachunk.sim.env import EnvOptions, Scene


def _conveyor(name: str) -> "Scene":
    from vlachunk.sim.conveyor.expert import ConveyorScene

    return ConveyorScene(name)


def _metaworld(name: str) -> "Scene":
    from vlachunk.sim.metaworld import MetaWorldScene

    return MetaWorldScene(name)


def _lerobot(name: str) -> "Scene":
    from vlachunk.sim.lerobot import LeRobotScene

    return LeRobotScene(name)


# A key that ends in "/" stands for every name that starts so.
SCENES: dict[str, Callable[[str], "Scene"]] = {
    DEFAULT_SCENE: _conveyor,
    "metaworld/": _metaworld,
    LEROBOT_SCENES: _lerobot,
}


def find_scene(name: str) -> "Scene":
    """Return the scene for a name in the table, a gymnasium id, or "module:id" if a module registers it."""
    from vlachunk.sim.env import Scene

    return (SCENES.get(name) or SCENES.get(name[: name.find("/") + 1], Scene))(name)


def expand(names: Iterable[str], options: "EnvOptions | None" = None) -> list[str]:
    """Return the names, with each group replaced by its tasks."""
    return [task for name in names for task in find_scene(name).tasks(options)]


def expand_for_one_robot(names: Iterable[str], options: "EnvOptions | None" = None) -> list[str]:
    """Expand the names, and check that their scenes have the same robot."""
    tasks = expand(names, options)
    if len(robots := {find_scene(task).robot_type for task in tasks}) > 1:
        raise InputError(f"These scenes must have one kind of robot, but have {', '.join(sorted(robots))}.")
    return tasks


def register_with_gymnasium() -> None:
    from gymnasium import register

    conveyor = "vlachunk.sim.conveyor.env:ConveyorSortEnv"
    register(DEFAULT_SCENE, conveyor)
    # For lerobot-eval, which cannot read the instruction through a wrapper.
    register("vlachunk/UnwrappedConveyorSort-v0", conveyor, order_enforce=False, disable_env_checker=True)
    register("vlachunk/MetaWorld-v0", "vlachunk.sim.metaworld:MetaWorldEnv")


def register_with_lerobot() -> None:
    from vlachunk.sim.conveyor import lerobot  # noqa: F401
