"""Time every way to decode a chunk of actions, or text, and the cost of a pass against its tokens."""

from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from typing import Any

from vlachunk.cli import bench_policy, bench_text
from vlachunk.cli.arguments import add_out, add_policy, add_seed, whole_number
from vlachunk.errors import VlachunkError, require_choice

_FORMAT_VERSION = 1
_SETTINGS = ("policy", "env", "dataset", "tolerance", "dtype", "fixed_shapes", "seed")


def add_arguments(parser: ArgumentParser) -> None:
    add_policy(parser)
    parser.add_argument("--observations", type=whole_number(1, 20_000), default=200, help="(default: 200)")
    parser.add_argument(
        "--env",
        nargs="+",
        default=["vlachunk/ConveyorSort-v0"],
        help="where the policy's observations come from, such as metaworld/mt10 (default: the conveyor)",
    )
    parser.add_argument("--dataset", help="a folder or Hub id whose frames stand in for --env's")
    add_seed(parser)
    parser.add_argument(
        "--fixed-shapes", action="store_true", help="run the GPU's fixed-shape rounds (always so on cuda)"
    )
    parser.add_argument(
        "--threads", type=whole_number(1, 1024), help="torch's CPU threads (default: 1; all for --text)"
    )
    parser.add_argument(
        "--cost-only", action="store_true", help="only the cost of a pass, which needs only torch"
    )
    parser.add_argument(
        "--decoders",
        nargs="+",
        metavar="NAME",
        help="to cost: conveyor, 0.5b, 3b, 7b (default: conveyor; on cuda all that fit, in bfloat16)",
    )
    parser.add_argument(
        "--engines",
        type=whole_number(2, 3600),
        nargs="?",
        const=15,
        metavar="SECONDS",
        help="only the executor beside LeRobot's sync and RTC engines, for this long each (default: 15)",
    )
    add_out(parser, "outputs/bench")
    bench_text.add_arguments(parser)
    parser.set_defaults(dtype=None)


def run(options: Namespace) -> None:
    has_dtype, options.dtype = options.dtype is not None, options.dtype or "float32"
    if bench_text.is_wanted(options):
        return bench_text.run(options)

    import torch

    from vlachunk.evaluation.machine import describe_machine, format_machine
    from vlachunk.evaluation.pass_cost import DECODERS, TooLargeError, format_pass_costs, measure_pass_cost
    from vlachunk.files import make_folder, write_json
    from vlachunk.models.devices import resolve_device, resolve_dtype

    device, dtype = resolve_device(options.device), resolve_dtype(options.dtype)
    decoders = options.decoders or (list(DECODERS) if device.type == "cuda" else ["conveyor"])
    options.fixed_shapes |= device.type == "cuda"
    for name in decoders:
        require_choice("decoder", name, DECODERS)
    path = make_folder(options.out) / "bench.json"
    torch.set_num_threads(options.threads or 1)
    machine = describe_machine(device)
    print(format_machine(machine), end="\n\n")
    results: dict[str, Any] = {
        "format": "vlachunk.bench",
        "format_version": _FORMAT_VERSION,
        "machine": machine,
        "settings": {name: getattr(options, name) for name in _SETTINGS},
        "actions": [],
        "pass_cost": [],
    }

    if options.engines:
        from vlachunk.evaluation.engines import benchmark_engines, format_engines

        results["engines"] = benchmark_engines(options.engines, options.seed)
        write_json(path, results)
        print(f"{format_engines(results['engines'])}\n\nWrote {path}")
        return
    if missing := [name for name in bench_policy.NEEDS if not find_spec(name)]:
        print(f"Measuring only the cost of a pass, as these are not installed: {', '.join(missing)}.\n")
    elif not options.cost_only:
        results |= bench_policy.measure(options, device, dtype)
        write_json(path, results)

    dtype = torch.bfloat16 if device.type == "cuda" and not has_dtype else dtype
    for name in decoders:
        try:
            cost = measure_pass_cost(name, device, dtype, fixed_shapes=options.fixed_shapes)
        except TooLargeError as error:
            if options.decoders or not results["pass_cost"]:
                raise
            print(f"Skipped: {error}")
            break
        results["pass_cost"].append(cost)
        write_json(path, results)  # a larger decoder that does not fit loses nothing
    print(f"{format_pass_costs(results['pass_cost'])}\n\nWrote {path}")
    if wrong := [cost["decoder"] for cost in results["pass_cost"] if cost.get("same_logits") is False]:
        raise VlachunkError(f"On {device}, fixed-shape rounds give other logits for {', '.join(wrong)}.")
