"""Time every way to decode a chunk of actions, or text, and the cost of a pass against its tokens."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from vlachunk.cli import bench_policy, bench_text
from vlachunk.cli.arguments import add_out, add_policy, add_seed, whole_number
from vlachunk.errors import InputError, VlachunkError, require_choice

if TYPE_CHECKING:
    import torch

_FORMAT_VERSION = 1
_FLOW_MODELS = ("smolvla", "pi05")
_SETTINGS = ("policy", "env", "dataset", "tolerance", "dtype", "fixed_shapes", "seed")


def add_arguments(parser: ArgumentParser) -> None:
    add_policy(parser)
    parser.add_argument(
        "--observations",
        type=whole_number(1, 20_000),
        help="(default: 200; for a flow policy 5, or 30 on a GPU)",
    )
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
        "--threads",
        type=whole_number(1, 1024),
        help="torch's CPU threads (default: 1 for a token policy, else all)",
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
        "--flow",
        nargs="+",
        choices=_FLOW_MODELS,
        help="only the cost of these at full size, with random weights (on cuda, both are timed by default)",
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


def run(options: Namespace) -> None:
    if bench_text.is_wanted(options):
        options.dtype = options.dtype or "float32"
        return bench_text.run(options)

    import torch

    from vlachunk.evaluation.machine import describe_machine, format_machine
    from vlachunk.evaluation.pass_cost import DECODERS
    from vlachunk.files import make_folder, write_json
    from vlachunk.models.devices import resolve_place

    device, _ = resolve_place(options.device, options.dtype or "float32")
    options.fixed_shapes |= device.type == "cuda"
    for name in options.decoders or ():
        require_choice("decoder", name, DECODERS)
    path = make_folder(options.out) / "bench.json"
    parts, on_one_thread = _plan(options, device)
    if options.threads or on_one_thread:
        torch.set_num_threads(options.threads or 1)
    machine = describe_machine(device)
    print(format_machine(machine), end="\n\n")
    results: dict[str, Any] = {
        "format": "vlachunk.bench",
        "format_version": _FORMAT_VERSION,
        "machine": machine,
        "settings": {name: getattr(options, name) for name in _SETTINGS}
        | {"dtype": options.dtype or "float32"},
        "actions": [],
        "pass_cost": [],
    }
    for found in (found for measure in parts for found in measure(options, device)):
        results |= found
        write_json(path, results)  # a later part that fails loses nothing
    print(f"Wrote {path}")
    if wrong := [cost["decoder"] for cost in results["pass_cost"] if cost.get("same_logits") is False]:
        raise VlachunkError(f"On {device}, fixed-shape rounds give other logits for {', '.join(wrong)}.")


def _plan(options: Namespace, device: "torch.device") -> tuple[list[bench_policy.Measure], bool]:
    """What to measure, and whether that is on one thread by default."""
    if options.engines:
        return [_measure_engines], True
    if missing := ", ".join(name for name in bench_policy.NEEDS if not find_spec(name)):
        if options.flow:
            raise InputError(f"--flow needs these, which are not installed: {missing}.")
        print(f"Measuring only the cost of a pass, as these are not installed: {missing}.\n")
    if options.flow:
        return [_measure_flow_costs], False
    if missing or options.cost_only:
        return [_measure_pass_costs], True
    measure, decodes_tokens = bench_policy.choose(options)
    if not decodes_tokens:
        return [measure], False
    return [measure, _measure_pass_costs, *([_measure_flow_costs] if device.type == "cuda" else [])], True


def _measure_engines(options: Namespace, device: "torch.device") -> Iterator[dict[str, Any]]:
    from vlachunk.evaluation.engines import benchmark_engines, format_engines

    engines = benchmark_engines(options.engines, options.seed)
    print(format_engines(engines), end="\n\n")
    yield {"engines": engines}


def _measure_pass_costs(options: Namespace, device: "torch.device") -> Iterator[dict[str, Any]]:
    from vlachunk.evaluation.pass_cost import DECODERS, TooLargeError, format_pass_costs, measure_pass_cost
    from vlachunk.models.devices import resolve_dtype

    on_cuda, costs = device.type == "cuda", []
    dtype = resolve_dtype(options.dtype or ("bfloat16" if on_cuda else "float32"))
    for name in options.decoders or (list(DECODERS) if on_cuda else ["conveyor"]):
        try:
            costs.append(measure_pass_cost(name, device, dtype, fixed_shapes=options.fixed_shapes))
        except TooLargeError as error:
            if options.decoders or not costs:
                raise
            print(f"Skipped: {error}")
            break
        yield {"pass_cost": costs}
    print(format_pass_costs(costs), end="\n\n")


def _measure_flow_costs(options: Namespace, device: "torch.device") -> Iterator[dict[str, Any]]:
    from vlachunk.evaluation.flow_cost import measure_flow_cost
    from vlachunk.evaluation.pass_cost import TooLargeError
    from vlachunk.evaluation.stage_bench import format_stage_rows
    from vlachunk.models.devices import has_fast_bfloat16, resolve_dtype

    precision, costs = options.dtype or ("bfloat16" if has_fast_bfloat16(device) else "float32"), {}
    count = bench_policy.large_observations(options, device)
    for name in options.flow or _FLOW_MODELS:
        try:
            costs[name] = measure_flow_cost(name, device, resolve_dtype(precision), count, options.seed)
        except TooLargeError as error:
            if options.flow:
                raise
            print(f"Skipped: {error}")
            break
        print(f"\nFull-size {name} with random weights, in {precision}:\n{format_stage_rows(costs[name])}\n")
        yield {"flow_cost": costs}
