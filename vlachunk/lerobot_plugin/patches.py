"""Makes LeRobot's commands run their flow policies on our engine, and find a bundled policy from any folder.

Only --discover_packages_path imports this module. A plain import of the plugin changes no LeRobot policy.
"""

from contextlib import suppress
from functools import wraps
from pathlib import Path

from lerobot.policies import PreTrainedPolicy, get_policy_class

from vlachunk.files import bundled
from vlachunk.policies.lerobot.accelerate import accelerate
from vlachunk.policies.lerobot.families import FLOW_ADAPTERS


def _accelerate_when_loaded(policy_class: type[PreTrainedPolicy]) -> None:
    load = policy_class.from_pretrained.__func__

    @wraps(load)
    def from_pretrained(cls: type, *arguments: object, **settings: object) -> PreTrainedPolicy:
        policy = load(cls, *arguments, **settings)
        # A subclass is another policy, or `load_policy`'s own, which needs LeRobot's code as it is.
        return accelerate(policy) if cls is policy_class else policy

    policy_class.from_pretrained = classmethod(from_pretrained)


def _look_in_the_bundle_too() -> None:
    from lerobot.remote_inference import deployment

    resolve = deployment.resolve_artifact

    def resolve_artifact(name: str, revision: str | None) -> Path:
        ours = {each.name: each for each in bundled("policies").iterdir()}.get(name.removeprefix("policies/"))
        return ours if ours and not (Path(name) / "config.json").exists() else resolve(name, revision)

    deployment.resolve_artifact = resolve_artifact


for _kind in FLOW_ADAPTERS:
    _accelerate_when_loaded(get_policy_class(_kind))
with suppress(ImportError):  # without LeRobot's extra for it, there is no server
    _look_in_the_bundle_too()
