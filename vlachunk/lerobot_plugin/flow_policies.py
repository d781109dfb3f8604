"""Makes LeRobot's commands run their flow policies on our engine.

Only --discover_packages_path imports this module. A plain import of the plugin changes no LeRobot policy.
"""

from functools import wraps
from typing import Any

from lerobot.policies import get_policy_class

from vlachunk.policies.accelerating import accelerate
from vlachunk.policies.families import flow_layouts


def _accelerate_when_loaded(policy_class: Any) -> None:
    load = policy_class.from_pretrained.__func__

    @wraps(load)
    def from_pretrained(cls: type, *arguments: Any, **settings: Any) -> Any:
        policy = load(cls, *arguments, **settings)
        # A subclass is another policy, or `load_policy`'s own, which needs LeRobot's code as it is.
        return accelerate(policy) if cls is policy_class else policy

    policy_class.from_pretrained = classmethod(from_pretrained)


for _kind in flow_layouts():
    _accelerate_when_loaded(get_policy_class(_kind))
