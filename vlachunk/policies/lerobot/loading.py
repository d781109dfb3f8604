"""A LeRobot policy and its processors, loaded whole or not at all."""

import json
import os
import shutil
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, get_args

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import PreTrainedPolicy, get_policy_class, make_pre_post_processors
from lerobot.processor import PolicyProcessorPipeline
from lerobot.utils.import_utils import register_third_party_plugins
from safetensors import SafetensorError, safe_open
from torch.overrides import TorchFunctionMode

from vlachunk.errors import CheckpointError, InputError, require_choice
from vlachunk.files import Json, read_json, write_json
from vlachunk.policies.folders import CONFIG_FILE, find_policy
from vlachunk.policies.lerobot.folder import RENAMED_STEPS, VLM_FOLDER
from vlachunk.policies.options import Options
from vlachunk.policies.weights import Weights

_PREPROCESSOR = "policy_preprocessor.json"
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_MAX_LINES = 3  # of an error
_LONGEST_LINE = 400
_SPARE_WEIGHTS = 2**31
_LARGE_WEIGHTS = 2**18  # pi0.5 may keep a smaller matrix as it was drawn
_RANDOM_FILLS = ("normal_", "uniform_", "kaiming_uniform_")


class WithoutRandomWeights(TorchFunctionMode):
    """Fills large matrices with NaN, which is quicker than drawing them and shows any that is not loaded."""

    def __torch_function__(
        self, function: Callable[..., object], types: object, arguments: tuple = (), named: dict | None = None
    ) -> object:
        named = named or {}
        target = arguments[0] if arguments else named.get("tensor")
        is_random = getattr(function, "__name__", "") in _RANDOM_FILLS
        if is_random and isinstance(target, torch.nn.Parameter) and target.numel() >= _LARGE_WEIGHTS:
            target.data.fill_(torch.nan)
            return target
        return function(*arguments, **named)


def load_weights(
    folder: Path,
    device: torch.device,
    options: Options,
    dtype: torch.dtype | None = None,
    on_built: Callable[[PreTrainedPolicy], None] = lambda policy: None,
    in_pieces: bool = False,
) -> PreTrainedPolicy:
    """Load the policy. `dtype` goes into its config, and `on_built` may change it before it is filled.

    Reading `in_pieces` halves the peak memory. It is for types whose file holds their parameters unchanged.
    """
    trust_remote_code = options.trust_remote_code
    is_adapter = (folder / _ADAPTER_CONFIG).is_file() and not any(folder.glob("model*.safetensors"))
    base = _base_of(folder, trust_remote_code) if is_adapter else folder
    _require_weights(base, "model*.safetensors")
    register_third_party_plugins()
    with as_checkpoint_error(folder):
        flags = [*_as_flags(folder, options.overrides or {}), f"--device={device}"]
        config = PreTrainedConfig.from_pretrained(
            folder, cli_overrides=flags, trust_remote_code=trust_remote_code
        )
        if dtype:
            config.dtype = dtype
        if getattr(config, "pretrained_backbone_weights", None):
            config.pretrained_backbone_weights = None  # a pickle to download, which the checkpoint overwrites
        if Path(getattr(config, "vlm_model_name", "")).name == VLM_FOLDER and (base / VLM_FOLDER).is_dir():
            config.vlm_model_name = str(base / VLM_FOLDER)  # LeRobot looks from the working directory
        if _is_missing_folder(backbone := getattr(config, "vlm_model_name", None)):
            raise CheckpointError(
                f"its vlm_model_name is {backbone}, a folder that this machine lacks. Give the Hub id or "
                "folder of that backbone, as in --policy.vlm_model_name=HuggingFaceTB/"
                'SmolVLM2-500M-Video-Instruct, or in Python, overrides={"vlm_model_name": ...}.'
            )
        if getattr(config, "compile_model", False):
            config.compile_model = False  # it would compile again for RTC's first prefix, with the arm live
        with _no_larger_than_its_files(base):
            policy = _with_every_tensor(get_policy_class(config.type), base, config, on_built, in_pieces)
        if is_adapter:
            _add_adapter(policy, folder)
    for name, weight in policy.named_parameters():
        if weight.numel() and not all(end.isfinite() for end in weight.detach().aminmax()):
            raise CheckpointError(f"In {folder}, the tensor {name} holds NaN or infinity.")
    return policy.eval()


def load_processors(
    folder: Path, config: PreTrainedConfig, device: torch.device
) -> tuple[PolicyProcessorPipeline, PolicyProcessorPipeline]:
    """Load the preprocessor and the postprocessor, whichever devices they were saved with."""
    wanted: dict[str, dict[str, Any]] = {
        "pre": {
            "device_processor": {"device": str(device)},
            "rename_observations_processor": {"rename_map": {}},
        },
        "post": {"device_processor": {"device": "cpu"}},
    }
    with as_checkpoint_error(folder), _with_current_step_names(folder) as source:
        overrides = {}
        for side, changes in wanted.items():
            stored = read_json(folder / f"policy_{side}processor.json")["steps"]
            steps = {step.get("registry_name"): step for step in stored}
            if tokenizer := steps.get("tokenizer_processor"):
                changes["tokenizer_processor"] = _moved_tokenizer(tokenizer["config"], config)
            overrides[f"{side}processor_overrides"] = {name: changes[name] for name in changes.keys() & steps}
        return make_pre_post_processors(config, str(source), **overrides)


@contextmanager
def _with_current_step_names(folder: Path) -> Iterator[Path]:
    """Yield the folder, or a stand-in for it if an older LeRobot named one of its steps differently."""
    stored = read_json(folder / _PREPROCESSOR)
    outdated = [step for step in stored["steps"] if step.get("registry_name") in RENAMED_STEPS]
    if not outdated:
        yield folder
        return
    for step in outdated:
        step["registry_name"] = RENAMED_STEPS[step["registry_name"]]
    with tempfile.TemporaryDirectory() as name:
        shutil.copytree(folder, name, ignore=shutil.ignore_patterns("*model*"), dirs_exist_ok=True)
        write_json(Path(name, _PREPROCESSOR), stored)
        yield Path(name)


def _moved_tokenizer(settings: Json, config: PreTrainedConfig) -> Json:
    """Have a tokenizer that was in a folder of the training machine follow the policy's backbone."""
    if _is_missing_folder(settings.get("tokenizer_name")) and hasattr(config, "vlm_model_name"):
        return {"tokenizer_name": config.vlm_model_name}
    return {}


def _is_missing_folder(name: object) -> bool:
    """Return whether this is a path that is not on this machine. A Hub id has one slash at most."""
    is_path = isinstance(name, str) and (name.count("/") > 1 or name.startswith(("/", ".", "~")))
    return is_path and not os.access(Path(str(name)).expanduser(), os.R_OK)


def _as_flags(folder: Path, overrides: Json) -> list[str]:
    """Check the overrides and return them as flags. For an unknown one, LeRobot would exit the program."""
    kind = PreTrainedConfig.get_known_choices().get(read_json(folder / CONFIG_FILE)["type"])
    for name in overrides if kind else ():
        owner = kind
        for part in name.split("."):
            hints = {field.name: field.type for field in fields(owner)} if is_dataclass(owner) else {}
            require_choice("--policy setting", part, hints)
            owner = next(filter(is_dataclass, (hints[part], *get_args(hints[part]))), None)
    return [
        f"--{name}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in overrides.items()
    ]


@contextmanager
def as_checkpoint_error(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each policy fails in its own way
        raise CheckpointError(f"LeRobot cannot load the policy in {folder}: {_cause(error)}") from error


@contextmanager
def _no_larger_than_its_files(folder: Path) -> Iterator[None]:
    """Stop LeRobot from building a model far larger than its files, before memory runs out."""
    stored = sum(path.stat().st_size for path in folder.glob("model*.safetensors"))
    total = 0

    def count(module: torch.nn.Module, name: str, weight: torch.Tensor) -> None:
        nonlocal total
        total += 0 if weight.is_meta else weight.numel()
        # With room for a backbone that is built whole and then cut down.
        if weight.numel() > stored + _SPARE_WEIGHTS // 8 or total > 4 * stored + _SPARE_WEIGHTS:
            raise CheckpointError(f"its config asks for far more weights than its {stored} bytes can hold.")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def _shortened(text: str) -> str:
    """Shorten an error's text, since torch lists every weight that does not fit."""
    lines = [textwrap.shorten(line, _LONGEST_LINE, placeholder=" ...") for line in text.splitlines()]
    more = len(lines) - _MAX_LINES
    return " ".join(lines[:_MAX_LINES]) + (f" ({more} more lines like these.)" if more > 0 else "")


def _cause(error: Exception) -> str:
    """Describe why loading failed, with our own flag in place of LeRobot's advice."""
    if "trust_remote_code" not in str(error):
        return _shortened(f"{error} {error.__cause__ or ''}".strip())
    return (
        f"its tokenizer did not load. If that runs Python of its own, as FAST's does, read the code, then "
        f"give --trust-remote-code or trust_remote_code=True. The cause: {error.__cause__ or error}"
    )


def _require_weights(folder: Path, pattern: str) -> None:
    paths = sorted(folder.glob(pattern))
    if not paths:
        raise CheckpointError(f"{folder} has no {pattern.replace('*', '')}. Pickles do not load.")
    for path in paths:
        try:
            with safe_open(path, "pt"):
                pass
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{path} is cut short or damaged: {error}") from error


def _base_of(folder: Path, trust_remote_code: bool) -> Path:
    """Return the folder of the policy on which a LoRA fine-tune is based."""
    _require_weights(folder, _ADAPTER_WEIGHTS)
    adapter = read_json(folder / _ADAPTER_CONFIG)
    try:
        return find_policy(adapter["base_model_name_or_path"], adapter.get("revision"), trust_remote_code)
    except (InputError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{folder} is an adapter, and the base named in its {_ADAPTER_CONFIG} was not found: {error}"
        ) from error


def _add_adapter(policy: PreTrainedPolicy, folder: Path) -> None:
    from peft import PeftConfig, get_peft_model

    config = PeftConfig.from_pretrained(str(folder))
    policy.name_or_path = config.base_model_name_or_path
    adapted = get_peft_model(policy, config)
    loaded = adapted.load_adapter(str(folder), "default", torch_device=policy.config.device)
    if wrong := [*loaded.missing_keys, *loaded.unexpected_keys]:
        raise CheckpointError(f"{_ADAPTER_WEIGHTS} and {_ADAPTER_CONFIG} differ in {', '.join(wrong)}.")


def _with_every_tensor(
    policy_class: Any,
    folder: Path,
    config: PreTrainedConfig,
    on_built: Callable[[PreTrainedPolicy], None],
    in_pieces: bool,
) -> Any:
    """Load a policy and raise any failure. The pi0 family would catch it and keep random weights."""
    outcomes: list[Exception | None] = []

    class Watched(policy_class):
        def __init__(self, *arguments: object, **settings: object) -> None:
            super().__init__(*arguments, **settings)
            on_built(self)

        def load_state_dict(self, tensors: Weights, *arguments: object, **settings: object) -> Any:
            try:
                if in_pieces:
                    tensors = tensors | _read_large_parameters(self, folder, tensors)
                result = super().load_state_dict(_as_uncompiled(tensors), *arguments, **settings)
            except Exception as error:
                outcomes.append(error)
                raise
            outcomes.append(None)
            return result

        def _fix_pytorch_state_dict_keys(self, tensors: Weights, *arguments: object) -> Any:
            return super()._fix_pytorch_state_dict_keys(_as_uncompiled(tensors), *arguments)

    Watched.__name__ = policy_class.__name__
    policy = Watched.from_pretrained(folder, config=config, strict=True)
    if error := next(filter(None, outcomes), None):
        raise error
    if not outcomes and config.type.startswith("pi0"):
        raise CheckpointError("its weights were not read")
    policy.__class__ = policy_class
    return policy


def _read_large_parameters(policy: PreTrainedPolicy, folder: Path, mapped: Weights) -> Weights:
    """Fill the large parameters from the file, and return them to replace the `mapped` tensors.

    A mapped file's pages count as the process's own until it is closed, so each tensor gets its own mapping.
    """
    path = folder / "model.safetensors"
    filled = {}
    for name, weight in policy.named_parameters() if path.is_file() else ():
        if name in mapped and mapped[name].shape == weight.shape and weight.numel() >= _LARGE_WEIGHTS:
            with safe_open(path, "pt") as file:
                filled[name] = weight.detach().copy_(file.get_tensor(name))
    return filled


def _as_uncompiled(tensors: Weights) -> Weights:
    """Remove the prefix that torch.compile adds to the names of the modules that it wraps."""
    return {name.replace("_orig_mod.", ""): value for name, value in tensors.items()}
