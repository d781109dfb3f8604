"""From a folder or a Hub id to a text model."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from vlachunk.hub import SMALL_FILES, find_folder

if TYPE_CHECKING:
    import torch

    from vlachunk.models.pretrained import Decoder
    from vlachunk.text.checkpoint import TextCheckpoint
    from vlachunk.text.model import TextModel

_TEXT_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")  # the oldest, such as gpt2, have no owner
_TEXT_FILES = ("model*.safetensors", *SMALL_FILES)
_FOLDER_OR_HUB_ID = "a folder or a Hub id (owner/name)"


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
    from vlachunk.models.devices import resolve_place
    from vlachunk.text.model import TextModel
    from vlachunk.text.speculator import LOOKUP, Speculator, require_speculation

    require_speculation(depth, max_speculative_batch)
    place = resolve_place(device, dtype)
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
