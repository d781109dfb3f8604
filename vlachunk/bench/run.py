"""`vlachunk bench` for actions: which benchmarks run, and bench.json.

Imports are late, since the cost of a pass needs only torch, and the bundled policy only transformers too.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import torch

from vlachunk.bench import FULL_SIZE_POLICIES
from vlachunk.bench.pass_cost import DECODERS, TooLargeError, format_pass_costs, measure_pass_cost
from vlachunk.bench.timer import begin_results, large_observations
from vlachunk.errors import InputError, VlachunkError, require_choice
from vlachunk.files import Fields, Json, make_folder, write_json
from vlachunk.models.devices import resolve_device_and_dtype, resolve_dtype
from vlachunk.sim import DEFAULT_POLICY

_SETTINGS = ("policy", "env", "dataset", "tolerance", "dtype", "fixed_shapes", "seed")
NEEDS = ("numpy", "safetensors", "tqdm")  # which come with transformers
_SCENES_NEED = ("gymnasium", "mujoco", "pydantic")

type Measure = Callable[[Namespace, torch.device], Iterator[Fields]]
"""Prints its table, and yields its part of bench.json as that grows."""


def run_benchmarks(options: Namespace) -> None:
    if options.dtype == "int8":
        options.dtype = None  # it is timed beside the default, wherever it runs
    device, _ = resolve_device_and_dtype(options.device, options.dtype or "float32")
    options.fixed_shapes |= device.type == "cuda"
    for name in options.decoders or ():
        require_choice("decoder", name, DECODERS)
    path = make_folder(options.out) / "bench.json"
    parts, on_one_thread = _plan(options, device)
    if options.threads or on_one_thread:
        torch.set_num_threads(options.threads or 1)
    settings = {name: getattr(options, name) for name in _SETTINGS} | {"dtype": options.dtype or "float32"}
    results: Json = begin_results("vlachunk.bench", device, settings) | {"actions": [], "pass_cost": []}
    for found in (found for measure in parts for found in measure(options, device)):
        results |= found
        write_json(path, results)  # a later part that fails loses nothing
    print(f"Wrote {path}")
    if wrong := [cost["decoder"] for cost in results["pass_cost"] if cost.get("same_logits") is False]:
        raise VlachunkError(f"On {device}, fixed-shape rounds give other logits for {', '.join(wrong)}.")
    for name, rows in results.get("flow_cost", {}).items():
        if faults := [f"{row['mode']}: {row['fault']}" for row in rows if "fault" in row]:
            raise VlachunkError(f"On {device}, {name} failed. {'; '.join(faults)}.")


def _plan(options: Namespace, device: torch.device) -> tuple[list[Measure], bool]:
    """Return what to measure, and whether that is on one thread by default."""
    if options.what == "serve":
        from vlachunk.bench.serving import measure_serving
        from vlachunk.remote.process import inference_threads

        options.threads = options.threads or inference_threads()
        return [measure_serving], False
    if options.engines:
        return [_measure_engines], True
    if options.control:
        return [_measure_control], True
    if missing := ", ".join(name for name in NEEDS if not find_spec(name)):
        if options.flow:
            raise InputError(f"--flow needs these, which are not installed: {missing}.")
        print(f"Measuring only the cost of a pass, as these are not installed: {missing}.\n")
    if options.flow:
        return [_measure_flow_costs], False
    if missing or options.cost_only:
        return [_measure_pass_costs], True
    measure, decodes_tokens = _choose(options)
    if not decodes_tokens:
        return [measure], False
    return [measure, _measure_pass_costs, *([_measure_flow_costs] if device.type == "cuda" else [])], True


def _measure_engines(options: Namespace, device: torch.device) -> Iterator[Fields]:
    from vlachunk.bench.engines import benchmark_engines, format_engines

    engines = benchmark_engines(options.engines, options.seed)
    print(format_engines(engines), end="\n\n")
    yield {"engines": engines}


def _measure_control(options: Namespace, device: torch.device) -> Iterator[Fields]:
    from vlachunk.bench.control import benchmark_control, format_control

    rows = benchmark_control(options.control, options.seed)
    print(format_control(rows), end="\n\n")
    yield {"control": rows}


def _measure_pass_costs(options: Namespace, device: torch.device) -> Iterator[Fields]:
    on_cuda = device.type == "cuda"
    costs = []
    dtype = resolve_dtype(options.dtype or ("bfloat16" if on_cuda else "float32"))
    for name in options.decoders or (list(DECODERS) if on_cuda else [DEFAULT_POLICY]):
        try:
            costs.append(measure_pass_cost(name, device, dtype, fixed_shapes=options.fixed_shapes))
        except TooLargeError as error:
            if options.decoders or not costs:
                raise
            print(f"Skipped: {error}")
            break
        yield {"pass_cost": costs}
    print(format_pass_costs(costs), end="\n\n")


def _measure_flow_costs(options: Namespace, device: torch.device) -> Iterator[Fields]:
    from vlachunk.bench.flow import measure_flow_cost
    from vlachunk.bench.random_act_diffusion import measure_random_policy
    from vlachunk.bench.random_flow import SIZES
    from vlachunk.bench.stages import format_stage_rows

    dtype = resolve_dtype(options.dtype) if options.dtype else None
    costs = {}
    count = large_observations(options, device)
    profiles: list[Fields] = []
    for name in options.flow or FULL_SIZE_POLICIES:
        try:
            if name in SIZES:
                costs[name], profile = measure_flow_cost(name, device, dtype, count, options.seed)
                profiles.append(profile)
            else:
                costs[name] = measure_random_policy(name, device, dtype, count, options.seed)
        except TooLargeError as error:
            if options.flow:
                raise
            print(f"Skipped: {error}")
            break
        print(f"\nFull-size {name} with random weights:\n{format_stage_rows(costs[name])}\n")
        yield {"flow_cost": costs, "flow_profiles": profiles}


def _choose(options: Namespace) -> tuple[Measure, bool]:
    """Return how to time --policy, and whether it decodes tokens."""
    if missing := ", ".join(name for name in _SCENES_NEED if not find_spec(name)):
        if options.policy != DEFAULT_POLICY or options.dataset:
            raise InputError(f"Without {missing}, only the policy {DEFAULT_POLICY} can be timed.")
        print(f"Using recorded frames, as these are not installed: {missing}.\n")
        from vlachunk.bench.native import measure_bundled

        return measure_bundled, True

    from vlachunk.bench.families import choose_measure

    return choose_measure(options)
