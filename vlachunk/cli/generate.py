"""Generate text with a language model, speculatively and with the model's own tokens."""

import os
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING

from vlachunk.cli.arguments import DEFAULT_TEXT_MODEL, MODEL_FLAGS, add_flags, whole_number
from vlachunk.errors import InputError

if TYPE_CHECKING:
    from vlachunk.text.checkpoint import Prompt
    from vlachunk.text.model import Generation, Piece

_ANSI_COLORS = {"accepted": 32, "corrected": 31}
_MAX_STDIN_BYTES = 2**26


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("prompts", nargs="+", metavar="PROMPT", help="one or more prompts; - reads one from stdin")
    add("--model", default=DEFAULT_TEXT_MODEL, help="the model: a folder or a Hub id (default: %(default)s)")
    add("--draft", default="lookup", help="the draft: a smaller model, lookup (default) or none")
    add("--max-speculative-batch", type=whole_number(0), metavar="N", help="the largest batch to draft for")
    add("--max-new-tokens", type=whole_number(0), default=256, help="the longest output (default: 256)")
    add(
        "--temperature",
        type=float,
        default=0.0,
        help="the sampling temperature (default: 0, which is greedy)",
    )
    add("--top-k", type=whole_number(1), help="sample from this many of the likeliest tokens")
    add("--top-p", type=float, help="sample from the likeliest tokens with this total probability")
    add("--seed", type=whole_number(0, 2**64), help="the seed for sampling (default: a random one)")
    add("--color", "--colour", action="store_true", help="show accepted tokens green, corrected red")
    add_flags(parser, "depth", *MODEL_FLAGS)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    form.add_argument("--system", metavar="TEXT", help="a system message for the chat template")


def run(options: Namespace) -> None:
    texts = [_read_stdin() if text == "-" else text for text in options.prompts]
    if not all(texts):
        raise InputError("A prompt is empty.")

    from vlachunk.text.model import load_text_model, sampling_request

    # Checked before the model takes its time to load.
    sampling_request(options.max_new_tokens, options.temperature, options.top_k, options.top_p)
    draft = None if options.draft == "none" else options.draft
    settings = {name: getattr(options, name) for name in ("depth", "max_speculative_batch", *MODEL_FLAGS)}
    settings["dtype"] = options.dtype or "float32"
    model = load_text_model(options.model, draft, **settings)
    prompts: list[Prompt] = [*texts]
    if options.system is not None:
        system = {"role": "system", "content": options.system}
        prompts = [[system, {"role": "user", "content": text}] for text in texts]
    started_s = time.perf_counter()
    chat = model.has_chat_template and not options.raw
    sampling = {name: getattr(options, name) for name in ("temperature", "seed", "top_k", "top_p")}
    pieces = model.stream(prompts, options.max_new_tokens, chat=chat, **sampling)
    try:
        results = _print_in_order(pieces, len(prompts), options.color)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    print(_summary(results, time.perf_counter() - started_s, options), file=sys.stderr)


def _read_stdin() -> str:
    data = sys.stdin.buffer.read(_MAX_STDIN_BYTES + 1)
    if len(data) > _MAX_STDIN_BYTES:
        raise InputError(f"The prompt on stdin is over the limit of {_MAX_STDIN_BYTES} bytes.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"The prompt on stdin is not UTF-8, at byte {error.start}.") from error


def _print_in_order(pieces: Iterable["Piece"], rows: int, color: bool) -> list["Generation"]:
    """Stream the first unfinished output, and hold the others back until their turn."""
    waiting = [f"==> prompt {row + 1} <==\n" if rows > 1 else "" for row in range(rows)]
    results: dict[int, Generation] = {}
    turn = 0
    for piece in pieces:
        code = _ANSI_COLORS.get(piece.origin) if color and piece.text else None
        waiting[piece.row] += f"\x1b[{code}m{piece.text}\x1b[0m" if code else piece.text
        if piece.result:
            results[piece.row] = piece.result
            waiting[piece.row] += "\n"
        while turn < rows:
            print(waiting[turn], end="", flush=True)
            waiting[turn] = ""
            if turn not in results:
                break
            turn += 1
    return [results[row] for row in range(rows)]


def _summary(results: list["Generation"], seconds: float, options: Namespace) -> str:
    tokens = sum(len(result.tokens) for result in results)
    passes = max(result.passes for result in results)
    accepted = sum(result.accepted for result in results)
    drafted = sum(result.drafted for result in results)
    parts = [f"{tokens} tokens in {passes} passes and {seconds:.1f} s ({tokens / seconds:.1f} tokens/s)"]
    if drafted:
        parts.append(f"{accepted} of {drafted} drafted tokens accepted")
    if options.temperature > 0 and options.seed is None:
        parts.append(f"seed {', '.join(str(result.seed) for result in results)}")
    limits = {"length": "--max-new-tokens", "context": "the model's context"}
    finishes = {result.finish for result in results}
    parts += [f"cut at {limit}" for finish, limit in limits.items() if finish in finishes]
    return "; ".join(parts)
