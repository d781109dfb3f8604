"""Between text and tokens: prompts, chat templates, and text as it streams."""

import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from vlachunk.errors import InputError
from vlachunk.models.pretrained import reading

type Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or a conversation of {"role": ..., "content": ...} messages."""

_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
_MAX_CHARS_A_TOKEN = 256  # no tokenizer packs more, so a longer prompt is refused without being read
_MOST_LEAD_TOKENS = 16
_PART_OF_A_CHARACTER = "\ufffd"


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
        """With `chat`, a string is a user's message. Otherwise it is text to continue."""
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
        if not all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in messages):
            raise InputError("each message needs a 'role' and a 'content'.")
        try:
            return self.wrapped.apply_chat_template(
                list(messages), add_generation_prompt=True, tokenize=False
            )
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
        """Some tokenizers drop a text's first space, so a continuation is decoded after its prompt's end."""
        self._tokenizer = tokenizer
        self._tokens: list[int] = []
        self._shown = 0
        for count in range(1, min(len(continues), _MOST_LEAD_TOKENS) + 1):
            lead = tokenizer.decode(continues[-count:])
            if lead and _PART_OF_A_CHARACTER not in lead:
                self._tokens, self._shown = list(continues[-count:]), len(lead)
                break

    def add(self, tokens: Sequence[int], last: bool) -> str:
        self._tokens += tokens
        text = self._tokenizer.decode(self._tokens)
        new = (text if last else text.rstrip(_PART_OF_A_CHARACTER))[self._shown :]
        self._shown += len(new)
        return new
