"""`vlachunk bench --text`."""

import random
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from vlachunk.cli.arguments import DEFAULT_TEXT_MODEL, whole_number
from vlachunk.errors import InputError, require_choice

_FORMAT_VERSION = 1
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
    import torch

    from vlachunk.evaluation.machine import describe_machine, format_machine
    from vlachunk.evaluation.pass_cost import format_pass_costs
    from vlachunk.evaluation.text import batches, length, plots, speed
    from vlachunk.evaluation.text.rig import Rig
    from vlachunk.files import make_folder, write_json
    from vlachunk.models.devices import resolve_device, resolve_dtype
    from vlachunk.models.linear import KERNELS
    from vlachunk.models.pretrained import load_transformers
    from vlachunk.text.loading import find_text_model

    settings = {name: getattr(options, name) or default for name, default in _DEFAULTS.items()}
    require_choice("kernel", settings["kernel"], KERNELS)
    parts = options.text or _PARTS
    device, dtype = resolve_device(options.device), resolve_dtype(options.dtype)
    path = make_folder(options.out) / "text_bench.json"
    torch.set_num_threads(options.threads or torch.get_num_threads())
    target, draft = find_text_model(settings["model"]), find_text_model(settings["draft"], role="draft")
    target.require_same_vocabulary(draft)
    decoders = [each.load(device, dtype, settings["kernel"]) for each in (target, draft)]
    rig = Rig(target, decoders[0], decoders[1], settings["max_new_tokens"], random.Random(options.seed))

    machine = describe_machine(device)
    print(format_machine(machine), end="\n\n")
    title = f"{Path(settings['model']).name}, {options.dtype}"
    results: dict[str, Any] = {
        "format": "vlachunk.text_bench",
        "format_version": _FORMAT_VERSION,
        "machine": machine,
        "settings": settings | {"dtype": options.dtype, "seed": options.seed, "backend": rig.target.backend},
    }

    def record(part: str, result: Any, show: Any) -> None:
        results[part] = result
        write_json(path, results)  # a later part that fails loses nothing
        print(show(result), end="\n\n", flush=True)

    if "length" in parts:
        record("length", length.benchmark_length(rig, dtype), length.format_length)
    if "batch" in parts:
        record("batch", batches.benchmark_batches(rig, settings["batches"]), batches.format_batches)
        plots.plot_batches(results["batch"], title, options.out / "batch_speed_up.png")
    if "speed" in parts or "cost" in parts:
        peer = load_transformers(target.folder, device, dtype)
    if "speed" in parts:
        peer_draft = load_transformers(draft.folder, device, dtype)
        record("speed", speed.benchmark_speed(rig, peer, peer_draft, settings["prompts"]), speed.format_speed)
    if "cost" in parts:
        record("cost", speed.benchmark_pass_cost(rig, peer), format_pass_costs)
        plots.plot_pass_cost(results["cost"], title, options.out / "pass_cost.png")
    print(f"Wrote {path}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
