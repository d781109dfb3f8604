"""`vlachunk bench --text`."""

from argparse import ArgumentParser, Namespace
from typing import Any

from vlachunk.cli.arguments import DEFAULT_TEXT_MODEL, whole_number
from vlachunk.errors import InputError

_PARTS = ("length", "batch", "speed", "cost")
_DEFAULTS: dict[str, Any] = {
    "model": DEFAULT_TEXT_MODEL,
    "draft": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "max_new_tokens": 64,
    "prompts": 2,
    "batches": [1, 4, 16, 32],
    "kernel": "half",
}


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("text")
    group.add_argument(
        "--text", nargs="*", choices=_PARTS, help="time text instead of actions: these parts, or all of them"
    )

    def add(name: str, meaning: str, **settings: Any) -> None:
        group.add_argument(_flag(name), help=f"{meaning} (default: {_DEFAULTS[name]})", **settings)

    add("model", "a folder or Hub id")
    add("draft", "a smaller model")
    add("max_new_tokens", "for each prompt", type=whole_number(1))
    add("prompts", "of each kind, for speed", type=whole_number(1, 16))
    add("batches", "sizes", type=whole_number(1, 1024), nargs="+", metavar="N")
    add("kernel", "the fastest to allow: half, packed or dense")


def is_wanted(options: Namespace) -> bool:
    if options.text is None and (given := [name for name in _DEFAULTS if getattr(options, name) is not None]):
        raise InputError(f"{_flag(given[0])} is for the text benchmark, so it needs --text.")
    return options.text is not None


def run(options: Namespace) -> None:
    from vlachunk.bench.text.run import run_benchmarks

    settings = {name: getattr(options, name) or default for name, default in _DEFAULTS.items()}
    options.dtype = options.dtype or "float32"
    run_benchmarks(options, settings, options.text or _PARTS)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
