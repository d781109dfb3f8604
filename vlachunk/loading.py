"""From a bundled name, a folder or a Hub id to a policy or a text model."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vlachunk.adapters.lerobot_folder import TOKEN_KINDS, is_lerobot_policy, read_lerobot_folder
from vlachunk.control.keeping_up import stand_in_observation
from vlachunk.control.runners import Blueprint
from vlachunk.errors import ChunkError, InputError, describe_unknown, require_choice
from vlachunk.files import bundled
from vlachunk.policy.config import CONFIG_FILE, PolicyConfig, read_config
from vlachunk.policy.ranges import read_training
from vlachunk.types import DECODINGS, LOSSY_DECODINGS, Chunk, Observation, Policy, decoding_label

if TYPE_CHECKING:
    import torch

    from vlachunk.models.pretrained import Decoder
    from vlachunk.policy.vla import VlaPolicy
    from vlachunk.text.checkpoint import TextCheckpoint
    from vlachunk.text.model import TextModel

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_TEXT_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")  # the oldest, such as gpt2, have no owner
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")  # settings and tokenizers
_FOLDER_OR_HUB_ID = "a folder or a Hub id (owner/name)"
_WITHOUT_SPECULATION = ". It runs asynchronously, without speculation."
_POLICY_FILES, _TEXT_FILES = ("*.safetensors", *_SMALL_FILES), ("model*.safetensors", *_SMALL_FILES)


def load_policy(
    source: str | os.PathLike[str],
    decoding: str = "exact",
    *,
    tolerance: int | None = None,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype" = "float32",
    depth: int | str = "dynamic",
    trust_remote_code: bool = False,
) -> "LoadedPolicy":
    """Load and check a policy from a bundled name, a folder or a Hub id. It may be one of LeRobot's own.

    `decoding` is "exact" (speculative, with plain decoding's tokens), "plain" (token by token), or one of
    the lossy "relaxed" (draft tokens within `tolerance` bins are kept) and "draft" (nothing is verified).
    `device` defaults to the best present. `depth` is the tokens to draft a round: a number, or "dynamic".
    `trust_remote_code` lets a checkpoint's own Python run, as pi0_fast's tokenizer needs.
    """
    policy = LoadedPolicy(source, decoding, tolerance, device, dtype, depth, None, trust_remote_code)
    policy.resident()
    if not policy.speculates:
        logging.getLogger("vlachunk").warning(policy.description)
    return policy


def find_policy(
    source: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
) -> Path:
    """The checkpoint's folder. One in the working directory wins over a bundled policy of the same name."""
    names = {path.parent.name: path.parent for path in sorted(bundled("policies").glob(f"*/{CONFIG_FILE}"))}
    unknown = (
        f"{describe_unknown('policy', str(source), names)} A folder or a Hub id (owner/name) also works."
    )
    if isinstance(source, str) and source in names and not (Path(source) / CONFIG_FILE).exists():
        return names[source]
    at = {"revision": revision} if revision else {}
    files = [*_POLICY_FILES, *(["*.py"] if trust_remote_code else [])]
    return find_folder(source, HUB_ID, unknown, allow_patterns=files, **at)


def is_token_policy(folder: Path) -> bool:
    """False for one of ours. Any other of LeRobot's is refused."""
    if not is_lerobot_policy(folder):
        return False
    if (kind := read_lerobot_folder(folder).kind) not in TOKEN_KINDS:
        raise InputError(
            f"A LeRobot {kind} policy writes no tokens that could be drafted and verified exactly. "
            f"These do: {', '.join(TOKEN_KINDS)}."
        )
    return True


def load_text_model(
    source: str | os.PathLike[str],
    draft: str | os.PathLike[str] | None = "lookup",
    *,
    depth: int | str = "dynamic",
    max_speculative_batch: int | None = None,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype" = "float32",
    trust_remote_code: bool = False,
) -> "TextModel":
    """Load a causal `transformers` model from a folder or a Hub id.

    `draft` is "lookup" (copy from the prompt and output), a smaller model with the same vocabulary, or None.
    `depth` is the tokens to draft a round: a number, or "dynamic" to choose it for each sequence and round.
    Nothing is drafted while more than `max_speculative_batch` sequences are unfinished.
    """
    from vlachunk.models.devices import resolve_device, resolve_dtype
    from vlachunk.text.model import TextModel
    from vlachunk.text.speculator import LOOKUP, Speculator, require_speculation

    require_speculation(depth, max_speculative_batch)
    place = resolve_device(device), resolve_dtype(dtype)
    checkpoint = find_text_model(source, trust_remote_code)
    checkpoint.warn_of_settings_not_applied()
    drafter: Decoder | str | None = None if draft is None else LOOKUP
    if draft is not None and draft != LOOKUP:
        smaller = find_text_model(
            draft, trust_remote_code, "draft", f"a folder, a Hub id, {LOOKUP!r} or none"
        )
        checkpoint.require_same_vocabulary(smaller)
        drafter = smaller.load(*place)
    return TextModel(checkpoint, Speculator(checkpoint.load(*place), drafter, depth, max_speculative_batch))


def find_text_model(
    source: str | os.PathLike[str],
    trust_remote_code: bool = False,
    role: str = "model",
    choices: str = _FOLDER_OR_HUB_ID,
) -> "TextCheckpoint":
    from vlachunk.text.checkpoint import TextCheckpoint

    return TextCheckpoint(find_text_model_folder(source, trust_remote_code, role, choices), trust_remote_code)


def find_text_model_folder(
    source: str | os.PathLike[str],
    trust_remote_code: bool = False,
    role: str = "model",
    choices: str = _FOLDER_OR_HUB_ID,
) -> Path:
    files = [*_TEXT_FILES, *(["*.py"] if trust_remote_code else [])]
    unknown = f"Unknown {role} {str(source)!r}. Give {choices}."
    return find_folder(source, _TEXT_HUB_ID, unknown, allow_patterns=files, ignore_patterns=["*/*"])


def find_folder(source: object, hub_id: re.Pattern[str], unknown: str, **download: Any) -> Path:
    """The folder of that name, or else the Hub's files, chosen by `download`."""
    if not isinstance(source, str | os.PathLike) or not str(source).strip():
        raise InputError(unknown)
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if not isinstance(source, str) or not hub_id.fullmatch(source):
        raise InputError(unknown)

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, **download))
    except Exception as error:  # HTTP, file and validation errors share no base class
        raise InputError(f"{unknown} There is no such folder, and the Hub said: {error}") from error


class LoadedPolicy:
    """A checkpoint's policy, which an executor can rebuild in a worker process.

    Its weights are read on first use, so a process that only hands it over never imports torch.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        decoding: str,
        tolerance: int | None = None,
        device: "str | torch.device | None" = None,
        dtype: "str | torch.dtype" = "float32",
        depth: int | str = "dynamic",
        plugin: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        """`plugin` is the module that registers a third party's policy type with LeRobot."""
        require_choice("decoding", decoding, DECODINGS)
        folder = find_policy(source, None, trust_remote_code)
        self.arguments: dict[str, Any] = {
            "source": str(folder),
            "decoding": decoding,
            "tolerance": tolerance.item() if isinstance(tolerance, np.generic) else tolerance,
            "device": None if device is None else str(device),
            "dtype": str(dtype),
            "depth": depth,
        }
        self._resident: Any = None
        self.from_lerobot = is_lerobot_policy(folder)
        self.speculates = True
        if self.from_lerobot:
            found = read_lerobot_folder(folder)
            self.speculates = found.kind in TOKEN_KINDS
            _require_own_decoding(found.kind, decoding, tolerance, str(dtype))
            self.arguments["plugin"] = plugin or _registering_module(found.kind)
            self.arguments["trust_remote_code"] = trust_remote_code
            self.cameras, self.rate_hz = found.cameras, found.rate_hz
            self.chunk_steps, self.training = found.chunk_steps, found.training
            how = f", with {decoding} decoding." if self.speculates else _WITHOUT_SPECULATION
            self.description = f"A LeRobot {found.kind} policy{how}"
        else:
            config, _ = read_config(folder, "vlachunk", PolicyConfig)
            self.joints = config.joints if config.names_its_joints else None
            self.cameras, self.rate_hz = config.cameras, config.rate_hz
            self.chunk_steps, self.training = config.architecture.chunk_steps, read_training(folder, config)
            self.description = f"A vlachunk policy, with {decoding_label(decoding)} decoding."
        self._warmed_for: str | None = None

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        return self.resident().predict(observation, task, committed)

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        return self.resident().stream(observation, task, committed)

    def reset(self) -> None:
        if self._resident:
            self._resident.reset()

    def assume_cost(self, pass_cost: Callable[[int], float] | None) -> None:
        if self.speculates and (pass_cost or self._resident):
            self.resident().assume_cost(pass_cost)

    def warm_up(self, task: str) -> None:
        """Pay the first call's costs, embedding the instruction among them, before the clock runs."""
        if task != self._warmed_for:
            with suppress(ChunkError):  # grey frames may well get nonsense for an answer
                self.predict(stand_in_observation(self), task)
            self._warmed_for = task

    def hand_over(self) -> Blueprint:
        self._resident = self._warmed_for = None
        return Blueprint(f"{__name__}:LoadedPolicy", self.arguments)

    def resident(self) -> Any:
        if self._resident is None:
            build: Callable[..., Policy] = _build
            if self.from_lerobot:
                build = _build_token_policy if self.speculates else _build_lerobots
            self._resident = build(**self.arguments)
        return self._resident


def _require_own_decoding(kind: str, decoding: str, tolerance: int | None, dtype: str) -> None:
    if decoding in LOSSY_DECODINGS or tolerance is not None:
        reason = (
            "has tokens whose neighbours are not nearby actions" if kind in TOKEN_KINDS else "has no draft"
        )
        raise InputError(f"A LeRobot {kind} policy {reason}, so it cannot decode relaxed or draft.")
    if kind not in TOKEN_KINDS and dtype.removeprefix("torch.") != "float32":
        raise InputError(f"A LeRobot {kind} policy runs in its checkpoint's own precision. Leave dtype out.")


def _registering_module(kind: str) -> str | None:
    """Where this process found the policy type, if LeRobot is loaded, so that a worker can find it too."""
    configs = sys.modules.get("lerobot.configs.policies")
    registered = configs and configs.PreTrainedConfig.get_known_choices().get(kind)
    return registered.__module__ if registered and registered.__module__ != "__main__" else None


def _build(
    source: str, decoding: str, tolerance: int | None, device: str | None, dtype: str, depth: int | str
) -> "VlaPolicy":
    from vlachunk.models.devices import resolve_device, resolve_dtype
    from vlachunk.policy.checkpoint import load_checkpoint
    from vlachunk.policy.model import VlaModel
    from vlachunk.policy.vla import VlaPolicy

    model = VlaModel(load_checkpoint(Path(source)), resolve_device(device), resolve_dtype(dtype))
    return VlaPolicy(model, decoding, tolerance, depth=depth)


def _build_lerobots(
    source: str, device: str | None, plugin: str | None, trust_remote_code: bool, **_: object
) -> Policy:
    from vlachunk.adapters.lerobot_policy import LeRobotPolicy

    if plugin:
        import_module(plugin)
    return LeRobotPolicy(Path(source), device, trust_remote_code)


def _build_token_policy(
    source: str,
    decoding: str,
    device: str | None,
    dtype: str,
    depth: int | str,
    trust_remote_code: bool,
    **_: object,
) -> Policy:
    from vlachunk.adapters.lerobot_tokens import LeRobotTokens
    from vlachunk.models.devices import resolve_dtype
    from vlachunk.token_policies.draft import load_token_draft
    from vlachunk.token_policies.policy import TokenPolicy

    tokens = LeRobotTokens(Path(source), device, resolve_dtype(dtype), trust_remote_code)
    tokens.draft = load_token_draft(Path(source))
    return TokenPolicy(tokens, decoding, depth=depth)
