"""Run a scene's episodes through the executor, and write a per-tick trace."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from itertools import islice

from vlachunk.cli.arguments import (
    add_decoding,
    add_out,
    add_policy,
    add_scene,
    add_seed,
    chosen_policy,
    chosen_scene,
    whole_number,
)
from vlachunk.errors import InputError

_SETTINGS = (
    "policy",
    "env",
    "decoding",
    "tolerance",
    "refresh",
    "flow_steps",
    "depth",
    "dtype",
    "clock",
    "pass_ms",
    "seed",
    "wording",
    "other_cube",
)
_RESET_OPTIONS = {"wording": "scene", "other_cube": False}  # with their defaults


def add_arguments(parser: ArgumentParser) -> None:
    add_policy(parser)
    add_decoding(parser)
    add_scene(parser)
    parser.add_argument("--episodes", type=whole_number(1), default=5, help="(default: 5)")
    add_seed(parser)
    parser.add_argument("--clock", choices=("wall", "virtual"), default="wall", help="(default: wall)")
    parser.add_argument(
        "--pass-ms", type=float, help="a pass's cost on the virtual clock (default: 0, no latency)"
    )
    parser.add_argument(
        "--wording",
        choices=("scene", "unseen"),
        default="scene",
        help="unseen downloads the sentence encoder",
    )
    parser.add_argument(
        "--other-cube", action="store_true", help="keep each scene, but name another of its cubes"
    )
    parser.add_argument("--view", action="store_true", help="watch in MuJoCo's viewer; needs a display")
    add_out(parser, "outputs/rollout")


def run(options: Namespace) -> None:
    from tqdm import tqdm

    from vlachunk.control.clocks import PassCost, VirtualClock, WallClock
    from vlachunk.control.trace import FORMAT_VERSION, TRACE_FILE, Trace, run_folder
    from vlachunk.evaluation.rollouts import Rollouts, format_summaries, summarize
    from vlachunk.files import atomic_file, write_json
    from vlachunk.sim.viewer import live_view, require_display

    simulated = options.clock == "virtual"
    if options.pass_ms is not None and not simulated:
        raise InputError("--pass-ms is a simulated cost, so it needs --clock virtual.")
    if options.view:
        require_display()
    clock = VirtualClock(PassCost(options.pass_ms or 0.0)) if simulated else WallClock()
    scene, policy = chosen_scene(options), chosen_policy(options)
    changes = {
        name: value for name, usual in _RESET_OPTIONS.items() if (value := getattr(options, name)) != usual
    }
    for name in changes.keys() - scene.reset_options:
        raise InputError(f"{options.env} has no use for --{name.replace('_', '-')}.")
    settings = {name: getattr(options, name) for name in _SETTINGS}
    settings |= {"simulated": simulated, "lossy": policy.is_lossy}

    results = []
    stopped_by: BaseException | None = None
    with ExitStack() as stack:
        trace = Trace(folder := stack.enter_context(run_folder(options.out)), settings)
        rollouts = stack.enter_context(
            Rollouts(policy, scene, clock, options.task, options.rename_map, trace)
        )
        refresh = stack.enter_context(live_view(*rollouts.robot.physics())) if options.view else None
        try:
            for seed in tqdm(range(options.seed, options.seed + options.episodes), "rollout", unit="episode"):
                results.append(rollouts.run(seed, changes, refresh).result)
        except (Exception, KeyboardInterrupt) as error:
            if not results:
                raise
            stopped_by = error  # raised again once the finished episodes are saved

    summary = summarize(results, policy.chunk_steps)
    header = {"format": "vlachunk.rollout", "format_version": FORMAT_VERSION, "settings": settings}
    for place in (folder, options.out):
        write_json(place / "summary.json", header | summary)
    # Beside the summary, the latest run's finished episodes.
    with (
        atomic_file(options.out / TRACE_FILE) as staging,
        staging.open("wb") as copy,
        trace.path.open("rb") as lines,
    ):
        copy.writelines(islice(lines, 1 + summary["ticks"]))
    print(f"Simulated time, {options.pass_ms or 0:g} ms a pass" if simulated else "Real time")
    print(format_summaries({policy.decoding_name: summary}))
    print(f"Wrote trace.jsonl and summary.json to {options.out}, and for keeps to {folder}")
    if stopped_by:
        raise stopped_by
