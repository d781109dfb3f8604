"""`vlachunk bench --text`: its parts, and text_bench.json."""

import random
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from vlachunk.bench.machine import describe_machine, format_machine
from vlachunk.bench.pass_cost import format_pass_costs
from vlachunk.bench.text import batches, length, plots, speed
from vlachunk.bench.text.models import ModelPair
from vlachunk.errors import require_choice
from vlachunk.files import make_folder, write_json
from vlachunk.models.devices import resolve_device, resolve_dtype
from vlachunk.models.linear import KERNELS
from vlachunk.models.pretrained import load_transformers
from vlachunk.text.loading import find_text_model

_FORMAT_VERSION = 1


def run_benchmarks(options: Namespace, settings: dict[str, Any], parts: Collection[str]) -> None:
    require_choice("kernel", settings["kernel"], KERNELS)
    device, dtype = resolve_device(options.device), resolve_dtype(options.dtype)
    path = make_folder(options.out) / "text_bench.json"
    torch.set_num_threads(options.threads or torch.get_num_threads())
    target, draft = find_text_model(settings["model"]), find_text_model(settings["draft"], role="draft")
    target.require_same_vocabulary(draft)
    decoders = [each.load(device, dtype, settings["kernel"]) for each in (target, draft)]
    pair = ModelPair(
        target, decoders[0], decoders[1], settings["max_new_tokens"], random.Random(options.seed)
    )

    machine = describe_machine(device)
    print(format_machine(machine), end="\n\n")
    title = f"{Path(settings['model']).name}, {options.dtype}"
    results: dict[str, Any] = {
        "format": "vlachunk.text_bench",
        "format_version": _FORMAT_VERSION,
        "machine": machine,
        "settings": settings | {"dtype": options.dtype, "seed": options.seed, "backend": pair.target.backend},
    }

    def record(part: str, result: Any, show: Any) -> None:
        results[part] = result
        write_json(path, results)  # a later part that fails loses nothing
        print(show(result), end="\n\n", flush=True)

    if "length" in parts:
        record("length", length.benchmark_length(pair, dtype), length.format_length)
    if "batch" in parts:
        record("batch", batches.benchmark_batches(pair, settings["batches"]), batches.format_batches)
        plots.plot_batches(results["batch"], title, options.out / "batch_speed_up.png")
    if "speed" in parts or "cost" in parts:
        peer = load_transformers(target.folder, device, dtype)
    if "speed" in parts:
        peer_draft = load_transformers(draft.folder, device, dtype)
        record(
            "speed", speed.benchmark_speed(pair, peer, peer_draft, settings["prompts"]), speed.format_speed
        )
    if "cost" in parts:
        record("cost", speed.benchmark_pass_cost(pair, peer), format_pass_costs)
        plots.plot_pass_cost(results["cost"], title, options.out / "pass_cost.png")
    print(f"Wrote {path}")
