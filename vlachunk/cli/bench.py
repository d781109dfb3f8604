"""Measure how much faster a policy or a language model runs here, and how far its output differs."""

from argparse import ArgumentParser, Namespace
from typing import Any

from vlachunk.bench import FULL_SIZE_POLICIES
from vlachunk.cli.arguments import (
    DEFAULT_TEXT_MODEL,
    FOLDER_HELP,
    MODEL_FLAGS,
    SCENE_HELP,
    add_dataset,
    add_flags,
    add_out,
    chosen_dataset,
    flag,
    prepare_scenes,
    whole_number,
)
from vlachunk.errors import InputError
from vlachunk.sim import DEFAULT_SCENE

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
    add = parser.add_argument
    add("what", nargs="?", choices=("serve",), help="with serve, measure how many robots a server can drive")
    add_flags(parser, "tolerance", *MODEL_FLAGS, "seed", policy=FOLDER_HELP)
    meaning = "the number of observations to time (default: 200 for a token policy; else 5, or 30 on a GPU)"
    add("--observations", type=whole_number(1, 20_000), help=meaning)
    meaning = f"take frames from {SCENE_HELP} (default: the conveyor, or random frames for a LeRobot policy)"
    add("--env", nargs="+", default=[DEFAULT_SCENE], help=meaning)
    add_dataset(parser, "take frames from this dataset: a folder or a Hub id")
    add("--fixed-shapes", action="store_true", help="use fixed tensor shapes, as is always done on CUDA")
    meaning = "the number of torch's threads (default: 1 for a token policy, and otherwise all cores)"
    add("--threads", type=whole_number(1, 1024), help=meaning)
    meaning = "random decoders to time: conveyor, 0.5b, 3b or 7b (default: conveyor; on CUDA, all that fit)"
    add("--decoders", nargs="+", metavar="NAME", help=meaning)
    add_out(parser, "outputs/bench")

    add = parser.add_argument_group("measure one thing only").add_argument
    add("--cost-only", action="store_true", help="time a decoder's pass, which needs only torch")
    meaning = "time these policies at full size, with random weights (on CUDA, all are timed by default)"
    add("--flow", nargs="+", choices=FULL_SIZE_POLICIES, help=meaning)
    meaning = "compare the executor with LeRobot's sync and RTC engines, for this long each (default: 15)"
    add("--engines", type=whole_number(2, 3600), nargs="?", const=15, metavar="SECONDS", help=meaning)
    meaning = "time the control loop itself, with and without a trace, for this long each (default: 30)"
    add("--control", type=whole_number(1, 86_400), nargs="?", const=30, metavar="SECONDS", help=meaning)

    add = parser.add_argument_group("serve").add_argument
    add("--robots", nargs="+", type=whole_number(1, 256), metavar="N", help="robot counts (default: 1 to 32)")
    add("--seconds", type=whole_number(1, 3600), help="the duration of each measurement (default: 10)")
    _add_text_arguments(parser)


def run(options: Namespace) -> None:
    if (options.robots or options.seconds) and not options.what:
        raise InputError("--robots and --seconds are for `vlachunk bench serve`.")
    if _wants_text(options):
        return _run_text(options)

    from vlachunk.bench.run import run_benchmarks

    if options.env != [DEFAULT_SCENE] and not options.dataset:
        prepare_scenes(options.env)
    options.source = chosen_dataset(options)
    run_benchmarks(options)


def _add_text_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("text")
    group.add_argument("--text", nargs="*", choices=_PARTS, help="run these text benchmarks, or all of them")

    def add(name: str, meaning: str, **settings: Any) -> None:
        group.add_argument(flag(name), help=f"{meaning} (default: {_DEFAULTS[name]})", **settings)

    add("model", "the language model: a folder or a Hub id")
    add("draft", "the draft: a smaller model")
    add("max_new_tokens", "the number of tokens to generate for each prompt", type=whole_number(1))
    add("prompts", "the number of prompts of each kind in the speed benchmark", type=whole_number(1, 16))
    add("batches", "the batch sizes", type=whole_number(1, 1024), nargs="+", metavar="N")
    add("kernel", "the fastest kernel to allow: half, packed or dense")


def _wants_text(options: Namespace) -> bool:
    if options.text is None and (stray := [name for name in _DEFAULTS if getattr(options, name) is not None]):
        raise InputError(f"{flag(stray[0])} is for the text benchmark, so it needs --text.")
    return options.text is not None


def _run_text(options: Namespace) -> None:
    from vlachunk.bench.text import run_text_benchmarks

    settings = {name: getattr(options, name) or default for name, default in _DEFAULTS.items()}
    options.dtype = options.dtype or "float32"
    run_text_benchmarks(options, settings, options.text or _PARTS)
