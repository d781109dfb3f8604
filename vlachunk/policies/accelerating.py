"""`accelerate`: the flow engine inside a LeRobot policy object."""

import logging
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from vlachunk.errors import InputError, require_choice
from vlachunk.policies.families import FAMILIES, flow_layouts
from vlachunk.policies.session import Options
from vlachunk.types import DECODINGS

if TYPE_CHECKING:
    import torch


def accelerate[Policy](
    policy: Policy,
    *,
    dtype: "str | torch.dtype | None" = None,
    decoding: str = "exact",
    tolerance: float | None = None,
    refresh: int | None = None,
) -> Policy:
    """Make a SmolVLA, pi0 or pi0.5 object sample its chunks on our engine, and return that same object.

    The engine is compared with LeRobot's code first, and follows later changes to the policy. The other
    arguments are as for `load_policy`. The lossy decodings use the draft in the folder that the policy came
    from. Any other LeRobot policy comes back unchanged, with a line that says so.
    """
    from lerobot.policies import PreTrainedPolicy

    from vlachunk.models.devices import resolve_dtype
    from vlachunk.policies.lerobot.accelerate import install

    given: Any = policy
    inner = given.get_base_model() if hasattr(given, "get_base_model") else given  # PEFT's wrapper
    if not isinstance(inner, PreTrainedPolicy):
        raise InputError(
            f"accelerate takes a LeRobot policy, not {type(policy).__name__}. For a folder, use load_policy."
        )
    kind, layouts = inner.config.type, flow_layouts()
    require_choice("decoding", decoding, [each for each in DECODINGS if each != "plain"])
    options = Options(decoding, tolerance, refresh=refresh)
    if kind not in layouts and options != Options():
        raise InputError(f"Only {', '.join(layouts)} can be given a draft here, and this is a {kind} policy.")
    if kind not in layouts:
        logging.getLogger("vlachunk").warning(
            f"This {kind} policy runs as it is: accelerate speeds up only {', '.join(layouts)}."
        )
        return policy
    if dtype is not None:
        require_choice("dtype", str(dtype).removeprefix("torch."), FAMILIES[kind].dtypes)
    FAMILIES[kind].require_options(options)
    layout = resolve_name(layouts[kind])(inner)
    install(layout, None if dtype is None else resolve_dtype(dtype), options)
    return policy
