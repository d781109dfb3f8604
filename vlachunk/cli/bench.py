"""Time every way to decode a chunk of actions, or text, and the cost of a pass against its tokens."""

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
from vlachunk.sim.scenes import DEFAULT_SCENE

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
    add("what", nargs="?", choices=("serve",), help="serve: how many robots a server carries")
    add_flags(parser, "tolerance", *MODEL_FLAGS, "seed", policy=FOLDER_HELP)
    add(
        "--observations",
        type=whole_number(1, 20_000),
        help="(default: 200 for tokens; else 5, or 30 on a GPU)",
    )
    meaning = f"{SCENE_HELP} to observe (default: the conveyor; random frames for LeRobot's policies)"
    add("--env", nargs="+", default=[DEFAULT_SCENE], help=meaning)
    add_dataset(parser, "a folder or Hub id whose frames stand in for --env's")
    add("--fixed-shapes", action="store_true", help="run the GPU's fixed-shape rounds (always so on cuda)")
    add("--threads", type=whole_number(1, 1024), help="torch's (default: 1 for a token policy, else all)")
    meaning = "to cost: conveyor, 0.5b, 3b, 7b (default: conveyor; on cuda all that fit, in bfloat16)"
    add("--decoders", nargs="+", metavar="NAME", help=meaning)
    add_out(parser, "outputs/bench")

    add = parser.add_argument_group("measure only").add_argument
    add("--cost-only", action="store_true", help="the cost of a pass, which needs only torch")
    meaning = "the cost of these at full size, with random weights (on cuda, all are timed by default)"
    add("--flow", nargs="+", choices=FULL_SIZE_POLICIES, help=meaning)
    meaning = "the executor beside LeRobot's sync and RTC engines, for this long each (default: 15)"
    add("--engines", type=whole_number(2, 3600), nargs="?", const=15, metavar="SECONDS", help=meaning)
    meaning = "the control loop's own cost, with and without a trace, for this long each (default: 30)"
    add("--control", type=whole_number(1, 86_400), nargs="?", const=30, metavar="SECONDS", help=meaning)

    add = parser.add_argument_group("serve").add_argument
    add("--robots", nargs="+", type=whole_number(1, 256), metavar="N", help="(default: from 1 to 32)")
    add("--seconds", type=whole_number(1, 3600), help="for each server and number of robots (default: 10)")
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
    group.add_argument("--text", nargs="*", choices=_PARTS, help="time these parts, or all, and no actions")

    def add(name: str, meaning: str, **settings: Any) -> None:
        group.add_argument(flag(name), help=f"{meaning} (default: {_DEFAULTS[name]})", **settings)

    add("model", "a folder or Hub id")
    add("draft", "a smaller model")
    add("max_new_tokens", "for each prompt", type=whole_number(1))
    add("prompts", "of each kind, for speed", type=whole_number(1, 16))
    add("batches", "sizes", type=whole_number(1, 1024), nargs="+", metavar="N")
    add("kernel", "the fastest to allow: half, packed or dense")


def _wants_text(options: Namespace) -> bool:
    if options.text is None and (stray := [name for name in _DEFAULTS if getattr(options, name) is not None]):
        raise InputError(f"{flag(stray[0])} is for the text benchmark, so it needs --text.")
    return options.text is not None


def _run_text(options: Namespace) -> None:
    from vlachunk.bench.text import run_text_benchmarks

    settings = {name: getattr(options, name) or default for name, default in _DEFAULTS.items()}
    options.dtype = options.dtype or "float32"
    run_text_benchmarks(options, settings, options.text or _PARTS)
