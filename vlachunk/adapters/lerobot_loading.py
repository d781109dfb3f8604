"""A LeRobot policy and its processors, loaded whole or not at all."""

from pathlib import Path
from typing import Any

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import get_policy_class, make_pre_post_processors
from lerobot.utils.import_utils import register_third_party_plugins
from safetensors import SafetensorError, safe_open

from vlachunk.errors import CheckpointError
from vlachunk.models.devices import resolve_device


def load_lerobot_policy(
    folder: Path, device: str | None, trust_remote_code: bool, dtype: torch.dtype | None
) -> tuple[Any, Any, Any]:
    """The policy, its preprocessor and its postprocessor."""
    place = str(resolve_device(device))
    _require_weights(folder)
    register_third_party_plugins()
    try:
        config = PreTrainedConfig.from_pretrained(
            folder, cli_overrides=[f"--device={place}"], trust_remote_code=trust_remote_code
        )
        if dtype:
            config.dtype = dtype
        if getattr(config, "pretrained_backbone_weights", None):
            config.pretrained_backbone_weights = None  # a pickle to download, which the checkpoint overwrites
        policy = _with_every_tensor(get_policy_class(config.type), folder, config)
        overrides = {
            "device_processor": {"device": place},
            "rename_observations_processor": {"rename_map": {}},
        }
        before, after = make_pre_post_processors(config, str(folder), preprocessor_overrides=overrides)
    except Exception as error:  # each policy fails in its own way
        raise CheckpointError(f"LeRobot cannot load the policy in {folder}: {_cause(error)}") from error
    for name, weight in policy.named_parameters():
        if not weight.isfinite().all():
            raise CheckpointError(f"In {folder}, the tensor {name} holds NaN or infinity.")
    return policy.eval(), before, after


def _cause(error: Exception) -> str:
    """LeRobot wraps a tokenizer's failure, and advises flags of its own."""
    if "trust_remote_code" not in str(error):
        return f"{error} {error.__cause__ or ''}".strip()
    return (
        f"its tokenizer did not load. If that runs Python of its own, as FAST's does, read the code, then "
        f"give --trust-remote-code or trust_remote_code=True. The cause: {error.__cause__ or error}"
    )


def _require_weights(folder: Path) -> None:
    paths = sorted(folder.glob("model*.safetensors"))
    if not paths:
        raise CheckpointError(
            f"{folder} has no model.safetensors. Pickles and unmerged adapters do not load."
        )
    for path in paths:
        try:
            with safe_open(path, "pt"):
                pass
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{path} is cut short or damaged: {error}") from error


def _with_every_tensor(policy_class: Any, folder: Path, config: Any) -> Any:
    """The pi0 family catches a failure to load, and returns random weights. So watch the loading itself."""
    outcomes: list[Exception | None] = []

    def load_state_dict(self: Any, *arguments: Any, **settings: Any) -> Any:
        try:
            result = policy_class.load_state_dict(self, *arguments, **settings)
        except Exception as error:
            outcomes.append(error)
            raise
        outcomes.append(None)
        return result

    watched: Any = type(policy_class.__name__, (policy_class,), {"load_state_dict": load_state_dict})
    policy = watched.from_pretrained(folder, config=config, strict=True)
    if error := next(filter(None, outcomes), None):
        raise error
    if not outcomes and config.type.startswith("pi0"):
        raise CheckpointError("its weights were not read")
    return policy
