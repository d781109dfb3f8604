"""From a bundled name, a folder or a Hub id to a policy or a text model."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vlachunk.control.runners import Blueprint
from vlachunk.errors import InputError, describe_unknown, require_choice
from vlachunk.files import bundled
from vlachunk.policy.config import CONFIG_FILE, PolicyConfig, read_config
from vlachunk.types import DECODINGS, Chunk, Observation

if TYPE_CHECKING:
    import torch

    from vlachunk.models.pretrained import Decoder
    from vlachunk.policy.vla import VlaPolicy
    from vlachunk.text.checkpoint import TextCheckpoint
    from vlachunk.text.model import TextModel

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_TEXT_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")  # the oldest, such as gpt2, have no owner
_TEXT_FILES = ("model*.safetensors", "*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")


def load_policy(
    source: str | os.PathLike[str],
    decoding: str = "exact",
    *,
    tolerance: int | None = None,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype" = "float32",
    depth: int | str = "dynamic",
) -> "LoadedPolicy":
    """Load and check a policy from a bundled name, a folder or a Hub id.

    `decoding` is "exact" (speculative, with plain decoding's tokens), "plain" (token by token), or one of
    the lossy "relaxed" (draft tokens within `tolerance` bins are kept) and "draft" (nothing is verified).
    `device` defaults to the best present. `depth` is the tokens to draft a round: a number, or "dynamic".
    """
    policy = LoadedPolicy(source, decoding, tolerance, device, dtype, depth)
    policy.resident()
    return policy


def find_policy(source: str | os.PathLike[str]) -> Path:
    """The checkpoint's folder. One in the working directory wins over a bundled policy of the same name."""
    names = {path.parent.name: path.parent for path in sorted(bundled("policies").glob(f"*/{CONFIG_FILE}"))}
    unknown = (
        f"{describe_unknown('policy', str(source), names)} A folder or a Hub id (owner/name) also works."
    )
    if isinstance(source, str) and source in names and not (Path(source) / CONFIG_FILE).exists():
        return names[source]
    return _find(source, _HUB_ID, unknown, allow_patterns=["*.json", "*.safetensors"])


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
    choices: str = "a folder or a Hub id (owner/name)",
) -> "TextCheckpoint":
    from vlachunk.text.checkpoint import TextCheckpoint

    files = [*_TEXT_FILES, *(["*.py"] if trust_remote_code else [])]
    unknown = f"Unknown {role} {str(source)!r}. Give {choices}."
    folder = _find(source, _TEXT_HUB_ID, unknown, allow_patterns=files, ignore_patterns=["*/*"])
    return TextCheckpoint(folder, trust_remote_code)


def _find(source: object, hub_id: re.Pattern[str], unknown: str, **patterns: Any) -> Path:
    """The folder of that name, or else the Hub's files that match `patterns`."""
    if not isinstance(source, str | os.PathLike) or not str(source).strip():
        raise InputError(unknown)
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if not isinstance(source, str) or not hub_id.fullmatch(source):
        raise InputError(unknown)

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, **patterns))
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
    ) -> None:
        require_choice("decoding", decoding, DECODINGS)
        folder = find_policy(source)
        self._arguments: dict[str, Any] = {
            "source": str(folder),
            "decoding": decoding,
            "tolerance": tolerance.item() if isinstance(tolerance, np.generic) else tolerance,
            "device": None if device is None else str(device),
            "dtype": str(dtype),
            "depth": depth,
        }
        self._resident: VlaPolicy | None = None
        config, _ = read_config(folder, "vlachunk", PolicyConfig)
        self.joints, self.cameras, self.rate_hz = config.joints, config.cameras, config.rate_hz
        self.chunk_steps = config.architecture.chunk_steps
        self._warmed_for: str | None = None

    def predict(self, observation: Observation, task: str, committed: np.ndarray | None = None) -> Chunk:
        return self.resident().predict(observation, task, committed)

    def stream(
        self, observation: Observation, task: str, committed: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        return self.resident().stream(observation, task, committed)

    def reset(self) -> None:
        """Nothing to forget: a chunk's actions depend on its request alone."""

    def assume_cost(self, pass_cost: Callable[[int], float] | None) -> None:
        if pass_cost or self._resident:
            self.resident().assume_cost(pass_cost)

    def warm_up(self, task: str) -> None:
        """Pay the first call's costs, embedding the instruction among them, before the clock runs."""
        if task != self._warmed_for:
            pixels = {name: np.zeros(shape, np.uint8) for name, shape in self.cameras.items()}
            self.predict({"pixels": pixels, "agent_pos": np.zeros(len(self.joints))}, task)
            self._warmed_for = task

    def hand_over(self) -> Blueprint:
        self._resident = self._warmed_for = None
        return Blueprint(f"{__name__}:LoadedPolicy", self._arguments)

    def resident(self) -> "VlaPolicy":
        if self._resident is None:
            self._resident = _build(**self._arguments)
        return self._resident


def _build(
    source: str, decoding: str, tolerance: int | None, device: str | None, dtype: str, depth: int | str
) -> "VlaPolicy":
    from vlachunk.models.devices import resolve_device, resolve_dtype
    from vlachunk.policy.checkpoint import load_checkpoint
    from vlachunk.policy.model import VlaModel
    from vlachunk.policy.vla import VlaPolicy

    model = VlaModel(load_checkpoint(Path(source)), resolve_device(device), resolve_dtype(dtype))
    return VlaPolicy(model, decoding, tolerance, depth=depth)
