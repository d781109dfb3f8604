"""From a bundled name, a folder or a Hub id to a policy."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vlachunk.control.runners import Blueprint
from vlachunk.errors import InputError, describe_unknown, require_choice
from vlachunk.files import bundled
from vlachunk.policy.config import PolicyConfig, read_config
from vlachunk.types import DECODINGS, Chunk, Observation

if TYPE_CHECKING:
    import torch

    from vlachunk.policy.vla import VlaPolicy

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load_policy(
    source: str | os.PathLike[str],
    decoding: str = "exact",
    *,
    tolerance: int | None = None,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype" = "float32",
) -> "LoadedPolicy":
    """Load and check a policy from a bundled name, a folder or a Hub id.

    `decoding` is "exact" (speculative, with plain decoding's tokens), "plain" (token by token), or one of
    the lossy "relaxed" (draft tokens within `tolerance` bins are kept) and "draft" (nothing is verified).
    `device` defaults to the best present.
    """
    policy = LoadedPolicy(source, decoding, tolerance, device, dtype)
    policy.resident()
    return policy


def find_policy(source: str | os.PathLike[str]) -> Path:
    """The checkpoint's folder. One in the working directory wins over a bundled policy of the same name."""
    names = {path.parent.name: path.parent for path in sorted(bundled("policies").glob("*/config.json"))}
    unknown = (
        f"{describe_unknown('policy', str(source), names)} A folder or a Hub id (owner/name) also works."
    )
    if not isinstance(source, str | os.PathLike) or not str(source).strip():
        raise InputError(unknown)
    folder = Path(source).expanduser()
    if source in names and not (folder / "config.json").exists():
        return names[str(source)]
    if folder.is_dir():
        return folder.resolve()
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise InputError(unknown)

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=["*.json", "*.safetensors"]))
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
    ) -> None:
        require_choice("decoding", decoding, DECODINGS)
        folder = find_policy(source)
        self._arguments: dict[str, Any] = {
            "source": str(folder),
            "decoding": decoding,
            "tolerance": tolerance.item() if isinstance(tolerance, np.generic) else tolerance,
            "device": None if device is None else str(device),
            "dtype": str(dtype),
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
        """Nothing to forget: a chunk depends on its request alone."""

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


def _build(source: str, decoding: str, tolerance: int | None, device: str | None, dtype: str) -> "VlaPolicy":
    from vlachunk.models.devices import resolve_device, resolve_dtype
    from vlachunk.policy.checkpoint import load_checkpoint
    from vlachunk.policy.model import VlaModel
    from vlachunk.policy.vla import VlaPolicy

    model = VlaModel(load_checkpoint(Path(source)), resolve_device(device), resolve_dtype(dtype))
    return VlaPolicy(model, decoding, tolerance)
