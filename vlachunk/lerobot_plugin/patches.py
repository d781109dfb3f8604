"""Patches with which LeRobot's commands accelerate every policy, and find a bundled one from any folder.

Only --discover_packages_path imports this module. A plain import of the plugin changes no LeRobot policy.
"""

from contextlib import suppress
from functools import wraps
from pathlib import Path

from lerobot.policies import PreTrainedPolicy

from vlachunk.files import bundled
from vlachunk.policies.lerobot.accelerate import accelerate


def _accelerate_when_loaded(policy_class: type[PreTrainedPolicy]) -> None:
    if policy_class.__module__.startswith("vlachunk."):  # `load_policy` needs LeRobot's code as it is
        return
    load = policy_class.from_pretrained.__func__

    @wraps(load)
    def from_pretrained(cls: type, *arguments: object, **settings: object) -> PreTrainedPolicy:
        policy = load(cls, *arguments, **settings)
        return accelerate(policy) if cls is policy_class else policy  # a subclass has its own wrapper

    policy_class.from_pretrained = classmethod(from_pretrained)


def _accelerate_every_type(parent: type[PreTrainedPolicy]) -> None:
    for policy_class in parent.__subclasses__():
        _accelerate_when_loaded(policy_class)
        _accelerate_every_type(policy_class)


def _accelerate_later_types() -> None:
    """Also patch the types that LeRobot imports later, when a command needs them."""
    register = PreTrainedPolicy.__init_subclass__.__func__

    def init_subclass(cls: type[PreTrainedPolicy], **settings: object) -> None:
        register(cls, **settings)
        _accelerate_when_loaded(cls)

    PreTrainedPolicy.__init_subclass__ = classmethod(init_subclass)


def _also_find_bundled_policies() -> None:
    from lerobot.remote_inference import deployment

    resolve = deployment.resolve_artifact

    def resolve_artifact(name: str, revision: str | None) -> Path:
        ours = {folder.name: folder for folder in bundled("policies").iterdir()}.get(
            name.removeprefix("policies/")
        )
        return ours if ours and not (Path(name) / "config.json").exists() else resolve(name, revision)

    deployment.resolve_artifact = resolve_artifact


_accelerate_every_type(PreTrainedPolicy)
_accelerate_later_types()
with suppress(ImportError):  # without LeRobot's extra for it, there is no server
    _also_find_bundled_policies()
