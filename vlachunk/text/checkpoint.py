"""A text model's folder, before its weights are read: its tokenizer, config and stop rules."""

import operator
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from vlachunk.errors import CheckpointError, InputError, logger
from vlachunk.hub import SMALL_FILES, find_folder
from vlachunk.models.linear import KERNELS
from vlachunk.models.pretrained import Decoder, load_decoder, read_model_config, reading

type Prompt = str | Sequence[int] | Sequence[Mapping[str, object]]
"""Text, token ids, or a conversation of {"role": ..., "content": ...} messages."""

_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
_MAX_CHARS_A_TOKEN = 256  # no tokenizer packs more, so a longer prompt is refused without being read
_MAX_LEAD_TOKENS = 16
_PART_OF_A_CHARACTER = "\ufffd"
# Settings by which `transformers` would change even greedy tokens, with the values at which they do nothing.
_NOT_APPLIED = {
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}
_TEXT_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")  # the oldest, such as gpt2, have no owner
_TEXT_FILES = ("model*.safetensors", *SMALL_FILES)
_FOLDER_OR_HUB_ID = "a folder or a Hub id (owner/name)"


class Tokenizer:
    """A folder's tokenizer. A folder without one takes token ids only, and its output has no text."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.wrapped: Any = None
        if any((folder / name).is_file() for name in _FILES):
            with reading("tokenizer", folder):
                self.wrapped = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)

    @property
    def has_chat_template(self) -> bool:
        return bool(getattr(self.wrapped, "chat_template", None))

    def vocabulary(self) -> dict[str, int] | None:
        return None if self.wrapped is None else self.wrapped.get_vocab()

    def encode(self, prompt: Prompt, chat: bool, context: int | None) -> list[int]:
        """Return a prompt's token ids.

        With `chat` a string is a user's message, and otherwise text to continue.
        """
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise InputError(f"it is {type(prompt).__name__}, not a string, token ids or messages.")
        if not prompt:
            raise InputError("it is empty.")
        if isinstance(prompt, str):
            if chat:
                return self.encode([{"role": "user", "content": prompt}], chat, context)
            return self._tokenize(prompt, context, add_special_tokens=True)
        if isinstance(prompt[0], Mapping):
            return self._tokenize(self._render(prompt), context, add_special_tokens=False)
        try:
            return [operator.index(token) for token in prompt]  # type: ignore[arg-type]
        except TypeError as error:
            raise InputError(f"token ids must be whole numbers, and {error}.") from error

    def decode(self, tokens: Sequence[int]) -> str:
        if self.wrapped is None:
            return ""
        return self.wrapped.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _render(self, messages: Sequence[Any]) -> str:
        if not self.has_chat_template:
            raise InputError("the model has no chat template. Give it plain text to continue.")
        if not all(
            isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in messages
        ):
            raise InputError("each message needs a 'role' and a 'content'.")
        try:
            conversation = list(messages)
            return self.wrapped.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template raises what it likes
            raise InputError(f"the chat template refused it: {error}") from error

    def _tokenize(self, text: str, context: int | None, add_special_tokens: bool) -> list[int]:
        if self.wrapped is None:
            raise InputError("the model has no tokenizer, so it takes token ids only.")
        if context and len(text) > context * _MAX_CHARS_A_TOKEN:
            raise InputError(f"its {len(text)} characters are past the model's context of {context} tokens.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"it is not valid Unicode at character {error.start}.") from error
        return self.wrapped(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]


class TextStream:
    """One output's text as its tokens arrive. A character that spans tokens waits until it is whole."""

    def __init__(self, tokenizer: Tokenizer, continues: Sequence[int] = ()) -> None:
        """Start after the prompt that it `continues`, because some tokenizers drop a text's first space."""
        self._tokenizer = tokenizer
        self._tokens: list[int] = []
        self._shown = 0
        for count in range(1, min(len(continues), _MAX_LEAD_TOKENS) + 1):
            lead = tokenizer.decode(continues[-count:])
            if lead and _PART_OF_A_CHARACTER not in lead:
                self._tokens = list(continues[-count:])
                self._shown = len(lead)
                break

    def add(self, tokens: Sequence[int], last: bool) -> str:
        self._tokens += tokens
        text = self._tokenizer.decode(self._tokens)
        new = (text if last else text.rstrip(_PART_OF_A_CHARACTER))[self._shown :]
        self._shown += len(new)
        return new


class TextCheckpoint:
    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.folder = folder
        self._trust_remote_code = trust_remote_code
        self.config = read_model_config(folder, trust_remote_code)
        self.tokenizer = Tokenizer(folder, trust_remote_code)
        with reading("generation config", folder):
            if (folder / "generation_config.json").is_file():
                self._generation = GenerationConfig.from_pretrained(folder)
            else:
                self._generation = GenerationConfig.from_model_config(self.config)
        stops = self._generation.eos_token_id
        self.stop_tokens = frozenset([stops] if isinstance(stops, int) else stops or ())
        self.repetition_penalty: float = self._generation.repetition_penalty or 1.0

    def load(self, device: torch.device, dtype: torch.dtype, kernel: str = KERNELS[0]) -> Decoder:
        return load_decoder(self.folder, self.config, device, dtype, self._trust_remote_code, kernel)

    def warn_of_settings_not_applied(self) -> None:
        settings = self._generation.to_dict()
        if names := [name for name, idle in _NOT_APPLIED.items() if settings.get(name) not in (None, idle)]:
            logger.warning("The generation config in %s sets %s, which is not applied.", self.folder, names)

    def require_same_vocabulary(self, draft: "TextCheckpoint") -> None:
        """Check that ids mean the same tokens. The heads may differ in size, as they are often padded."""
        ours = self.tokenizer.vocabulary()
        theirs = draft.tokenizer.vocabulary()
        if ours is None or theirs is None:
            size, draft_size = (model.config.get_text_config().vocab_size for model in (self, draft))
            if size == draft_size:
                return
            detail = f"it has {draft_size} ids against {size}, and there are not two tokenizers to compare"
        elif ours == theirs:
            return
        else:
            token = min(ours.items() ^ theirs.items(), key=lambda item: (item[1], item[0]))[0]
            detail = (
                f"the token {token!r} has the id {ours.get(token)} in the target and {theirs.get(token)} "
                f"in the draft, of {len(ours)} and {len(theirs)} tokens"
            )
        raise CheckpointError(
            f"The draft in {draft.folder} has another vocabulary than the target: {detail}. "
            'Use a draft of the same family, or "lookup".'
        )


def find_text_model(
    source: str | os.PathLike[str],
    trust_remote_code: bool = False,
    role: str = "model",
    choices: str = _FOLDER_OR_HUB_ID,
) -> "TextCheckpoint":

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
