"""The table of scenes. Reading it imports no simulator."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from vlachunk.errors import InputError

if TYPE_CHECKING:
    from vlachunk.sim.scene import Scene

DEFAULT_SCENE = "vlachunk/ConveyorSort-v0"
DEFAULT_POLICY = "conveyor"  # the bundled one that was trained on it


@dataclass(frozen=True)
class SceneEntry:
    scene: str  # its `Scene`, as "module:class"
    gym_ids: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # arguments of `gym.register`
    lerobot_modules: tuple[str, ...] = ()  # importing these registers its robots and environments
    examples: tuple[str, ...] = ()  # names to suggest, if its key is not one


_CONVEYOR_ENV = {"entry_point": "vlachunk.sim.conveyor.env:ConveyorSortEnv"}
# A key that ends in "/" stands for every name that starts so.
SCENES = {
    DEFAULT_SCENE: SceneEntry(
        "vlachunk.sim.conveyor.scene:ConveyorScene",
        {
            DEFAULT_SCENE: _CONVEYOR_ENV,
            # For lerobot-eval, which cannot read the instruction through a wrapper.
            "vlachunk/UnwrappedConveyorSort-v0": _CONVEYOR_ENV
            | {"order_enforce": False, "disable_env_checker": True},
        },
        tuple(f"vlachunk.sim.conveyor.{name}" for name in ("lerobot_robot", "lerobot_env", "so101")),
    ),
    "metaworld/": SceneEntry(
        "vlachunk.sim.metaworld.scene:MetaWorldScene",
        {"vlachunk/MetaWorld-v0": {"entry_point": "vlachunk.sim.metaworld.env:MetaWorldEnv"}},
        examples=("metaworld/mt10", "metaworld/mt50"),
    ),
}
_ANY_OTHER = SceneEntry("vlachunk.sim.scene:Scene")


def find_scene(name: str) -> "Scene":
    """`name` is in the table, or else a gymnasium id, after "module:" if that module registers it."""
    entry = SCENES.get(name) or SCENES.get(name[: name.find("/") + 1], _ANY_OTHER)
    return resolve_name(entry.scene)(name)


def expand(names: Iterable[str]) -> list[str]:
    """The names, with each group replaced by its tasks."""
    return [task for name in names for task in find_scene(name).tasks()]


def expand_for_one_robot(names: Iterable[str]) -> list[str]:
    """As `expand`, for scenes that share a dataset or a policy."""
    tasks = expand(names)
    if len(robots := {find_scene(task).robot_type for task in tasks}) > 1:
        raise InputError(f"These scenes must have one kind of robot, but have {', '.join(sorted(robots))}.")
    return tasks


def known_names() -> list[str]:
    return [name for key, entry in SCENES.items() for name in entry.examples or (key,)]


def register_with_gymnasium() -> None:
    for entry in SCENES.values():
        for gym_id, arguments in entry.gym_ids.items():
            import_module("gymnasium").register(gym_id, **arguments)


def register_with_lerobot() -> None:
    for entry in SCENES.values():
        for module in entry.lerobot_modules:
            import_module(module)
