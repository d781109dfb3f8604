"""A language model as its user sees it: prompts in, verified text out."""

import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

from vlachunk.errors import InputError
from vlachunk.files import Json
from vlachunk.speculation.loop import Verified, validate
from vlachunk.speculation.types import DecodeRequest
from vlachunk.text.checkpoint import Prompt, TextCheckpoint, TextStream, find_text_model
from vlachunk.text.drafts import Speculator

if TYPE_CHECKING:
    import torch

    from vlachunk.models.pretrained import Decoder
    from vlachunk.text.checkpoint import TextCheckpoint

    pass

MAX_PROMPTS = 65_536

type Origin = Literal["accepted", "corrected", "plain"]


@dataclass(frozen=True)
class Generation:
    """The output for one prompt."""

    tokens: list[int]  # the new tokens, including the stop token
    text: str
    passes: int  # the target's passes, including the one that read the prompt
    drafted: int
    accepted: int
    finish: Literal["stop", "length", "context"]  # "stop", "length" or "context"
    seed: int  # the seed that repeats this output, if it was sampled


@dataclass(frozen=True)
class Piece:
    """The next verified tokens of one prompt's output."""

    row: int  # the prompt's index
    tokens: list[int]
    text: str
    origin: Origin  # "accepted" from the draft, "corrected" by the target, or "plain" if there was no draft
    result: Generation | None = None  # the whole output, with its last piece


class TextModel:
    """A language model with its draft."""

    def __init__(self, checkpoint: TextCheckpoint, speculator: Speculator) -> None:
        self._checkpoint = checkpoint
        self._speculator = speculator
        self.backend = speculator.target.backend
        self.context = speculator.target.context
        self.has_chat_template = checkpoint.tokenizer.has_chat_template

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        seed: int | Sequence[int] | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        chat: bool = False,
    ) -> list[Generation]:
        """Return an output for each prompt, which is a string, token ids or a list of chat messages.

        A string is continued as it is, or with `chat` is a user's message. Temperature 0 is greedy. One seed
        serves every prompt, so a prompt's output does not depend on the others; a list gives each its own.
        """
        pieces = self.stream(prompts, max_new_tokens, temperature, seed, top_k=top_k, top_p=top_p, chat=chat)
        results = {piece.row: piece.result for piece in pieces if piece.result}
        return [results[row] for row in range(len(results))]

    def stream(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        seed: int | Sequence[int] | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        chat: bool = False,
    ) -> Iterator[Piece]:
        """Yield each prompt's tokens as they are verified. The arguments are as for `generate`."""
        settings = sampling_request(max_new_tokens, temperature, top_k, top_p)
        checkpoint = self._checkpoint
        batch = _as_batch(prompts)
        settings = replace(
            settings, stop_tokens=checkpoint.stop_tokens, repetition_penalty=checkpoint.repetition_penalty
        )
        requests = []
        for index, (prompt, row_seed) in enumerate(zip(batch, _seeds(seed, len(batch)), strict=True)):
            try:
                tokens = self._encode(prompt, chat)
            except InputError as error:
                which = "the prompt" if len(batch) == 1 else f"the prompt at index {index}"
                raise InputError(f"Cannot use {which}: {error}") from error
            room = self.context - len(tokens) if self.context else settings.budget
            budget = min(settings.budget, room)
            requests.append(replace(settings, prompt=tokens, budget=budget, seed=row_seed))
        outputs = [
            _Output(checkpoint, request, request.budget < settings.budget, _is_answered(prompt, chat))
            for prompt, request in zip(batch, requests, strict=True)
        ]
        rounds = self._speculator.decode(requests)
        return (piece for verified in rounds for piece in outputs[verified.row].add(verified))

    def _encode(self, prompt: Prompt, chat: bool) -> list[int]:
        tokens = self._checkpoint.tokenizer.encode(_without_arrays(prompt), chat, self.context)
        vocabulary = self._speculator.target.vocabulary
        if not tokens:
            raise InputError("it is empty once tokenized.")
        if self.context and len(tokens) >= self.context:
            raise InputError(
                f"its {len(tokens)} tokens leave no room in the model's context of {self.context}."
            )
        if outside := [token for token in tokens if not 0 <= token < vocabulary]:
            raise InputError(f"the id {outside[0]} is outside the vocabulary, 0 to {vocabulary - 1}.")
        return tokens


def sampling_request(max_new_tokens: Any, temperature: Any, top_k: Any, top_p: Any) -> DecodeRequest:
    """Check the sampling settings, and return a request whose prompt is still to be replaced."""
    top_p = 1.0 if top_p is None else top_p
    _require_number("max_new_tokens", max_new_tokens, Integral)
    _require_number("top_k", 1 if top_k is None else top_k, Integral)
    _require_number("temperature", temperature, Real)
    _require_number("top_p", top_p, Real)
    if max_new_tokens < 0:
        raise InputError(f"max_new_tokens must be 0 or more, not {max_new_tokens}.")
    sampling: Json = {"temperature": float(temperature), "top_k": top_k, "top_p": float(top_p)}
    request = DecodeRequest([0], int(max_new_tokens), **sampling)
    validate(request)
    return request


class _Output:
    def __init__(
        self, checkpoint: TextCheckpoint, request: DecodeRequest, cut_by_context: bool, is_answer: bool
    ) -> None:
        self._request = request
        self._cut_by_context = cut_by_context
        self._text = TextStream(checkpoint.tokenizer, () if is_answer else request.prompt)
        self._pieces: list[str] = []
        self._rounds: list[Verified] = []

    def add(self, verified: Verified) -> Iterator[Piece]:
        self._rounds.append(verified)
        row = verified.row
        tokens = verified.tokens
        accepted = verified.accepted
        parts: list[tuple[list[int], Origin]] = [(tokens[:accepted], "accepted")] if accepted else []
        if len(tokens) > accepted or not parts:
            parts.append((tokens[accepted:], "corrected" if accepted < verified.drafted else "plain"))
        for count, (part, origin) in enumerate(parts, 1):
            last = verified.done and count == len(parts)
            self._pieces.append(self._text.add(part, last))
            yield Piece(row, part, self._pieces[-1], origin, self._result() if last else None)

    def _result(self) -> Generation:
        rounds = self._rounds
        tokens = [token for verified in rounds for token in verified.tokens]
        stopped = bool(tokens) and tokens[-1] in self._request.stop_tokens
        return Generation(
            tokens,
            "".join(self._pieces),
            passes=sum(verified.scored > 0 for verified in rounds),
            drafted=sum(verified.drafted for verified in rounds),
            accepted=sum(verified.accepted for verified in rounds),
            finish="stop" if stopped else "context" if self._cut_by_context else "length",
            seed=self._request.seed,
        )


def _is_answered(prompt: Prompt, chat: bool) -> bool:
    """Return whether the output is a new message, and not more of the same text."""
    return chat if isinstance(prompt, str) else isinstance(prompt[0], Mapping)


def _as_batch(prompts: object) -> list[Prompt]:
    prompts = _without_arrays(prompts)
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]  # type: ignore[list-item]
    batch = list(prompts)
    if batch and isinstance(batch[0], Integral | Mapping):
        return [batch]
    if len(batch) > MAX_PROMPTS:
        raise InputError(f"There are {len(batch)} prompts; the limit for one call is {MAX_PROMPTS}.")
    return batch


def _seeds(seed: object, count: int) -> list[int]:
    if seed is None:
        return [secrets.randbits(32) for _ in range(count)]
    seed = _without_arrays(seed)
    seeds = seed if isinstance(seed, list | tuple | range) else [seed] * count
    if len(seeds) != count:
        raise InputError(f"There are {len(seeds)} seeds for {count} prompts. Give one, or one for each.")
    for value in seeds:
        _require_number("seed", value, Integral)
    return [int(value) for value in seeds]


def _without_arrays(value: object) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _require_number(name: str, value: object, kind: type) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise InputError(f"{name} must be {'a whole' if kind is Integral else 'a'} number, not {value!r}.")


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
    `depth` is the number of tokens to draft in a round, or "dynamic" to choose it each time.
    Nothing is drafted while more than `max_speculative_batch` sequences are unfinished.
    """
    from vlachunk.models.devices import resolve_device_and_dtype
    from vlachunk.text.drafts import LOOKUP, Speculator, require_speculation

    require_speculation(depth, max_speculative_batch)
    place = resolve_device_and_dtype(device, dtype)
    checkpoint = find_text_model(source, trust_remote_code)
    checkpoint.warn_of_settings_not_applied()
    drafter: Decoder | str | None = None if draft is None else LOOKUP
    if draft is not None and draft != LOOKUP:
        choices = f"a folder, a Hub id, {LOOKUP!r} or none"
        smaller = find_text_model(draft, trust_remote_code, "draft", choices)
        checkpoint.require_same_vocabulary(smaller)
        drafter = smaller.load(*place)
    return TextModel(checkpoint, Speculator(checkpoint.load(*place), drafter, depth, max_speculative_batch))
