"""Run a scene's episodes through the executor, and write a per-tick trace."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from itertools import islice

from vlachunk.cli import arguments
from vlachunk.errors import InputError
from vlachunk.progress import stage

_SETTINGS = (*arguments.STORED_SETTINGS, "env", "clock", "pass_ms", "seed", "wording", "other_cube")
_RESET_OPTIONS = {"wording": "scene", "other_cube": False}  # with their defaults


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_flags(parser, *arguments.POLICY_FLAGS, *arguments.SCENE_FLAGS)
    add = parser.add_argument
    add("--episodes", type=arguments.whole_number(1), default=5, help="the number of episodes (default: 5)")
    add("--clock", choices=("wall", "virtual"), default="wall", help="real time (default), or simulated")
    add("--pass-ms", type=float, help="the time of one pass on the virtual clock (default: 0)")
    add("--wording", choices=("scene", "unseen"), default="scene", help="unseen rewords the instruction")
    add("--other-cube", action="store_true", help="keep each scene, but name another of its cubes")
    add("--view", action="store_true", help="watch in MuJoCo's viewer; needs a display")
    arguments.add_out(parser, "outputs/rollout")


def run(options: Namespace) -> None:
    from tqdm import tqdm

    from vlachunk.control.clocks import PassCost
    from vlachunk.control.trace import TRACE_FILE, TRACE_VERSION, Trace, run_folder
    from vlachunk.evaluation.rollouts import format_summaries, open_rollouts, summarize
    from vlachunk.files import atomic_file, write_json
    from vlachunk.sim.opengl import live_view, require_display

    simulated = options.clock == "virtual"
    if options.pass_ms is not None and not simulated:
        raise InputError("--pass-ms is a simulated cost, so it needs --clock virtual.")
    if options.view:
        require_display()
    cost = PassCost(options.pass_ms or 0.0)
    scene = arguments.chosen_scene(options)
    policy = arguments.chosen_policy(options)
    asked = {name: getattr(options, name) for name in _RESET_OPTIONS}
    changes = {name: value for name, value in asked.items() if value != _RESET_OPTIONS[name]}
    for name in changes.keys() - scene.reset_options:
        raise InputError(f"{options.env} has no use for {arguments.flag(name)}.")
    settings = {name: getattr(options, name) for name in _SETTINGS}
    settings |= {"simulated": simulated, "lossy": policy.is_lossy}

    results = []
    stopped_by: BaseException | None = None
    with ExitStack() as stack:
        trace = Trace(folder := stack.enter_context(run_folder(options.out)), settings)
        suite = arguments.scene_suite(options, clock=options.clock)
        with stage("Loading the policy and the scene"):
            trial = stack.enter_context(open_rollouts(policy, suite, cost, trace))
        refresh = stack.enter_context(live_view(*trial.simulation.physics())) if options.view else None
        try:
            for seed in tqdm(range(options.seed, options.seed + options.episodes), "rollout", unit="episode"):
                trace.labels = {"seed": seed}
                results.append(trial.run(seed, changes, on_tick=lambda _: refresh and refresh()))
        except (Exception, KeyboardInterrupt) as error:
            if not results:
                raise
            stopped_by = error  # raised again once the finished episodes are saved

    summary = summarize(results, policy.spec)
    header = {"format": "vlachunk.rollout", "format_version": TRACE_VERSION, "settings": settings}
    for place in (folder, options.out):
        write_json(place / "summary.json", header | summary)
    # The copy of the trace has only the finished episodes, as the summary does.
    with (
        atomic_file(options.out / TRACE_FILE) as staging,
        staging.open("wb") as copy,
        trace.path.open("rb") as lines,
    ):
        copy.writelines(islice(lines, 1 + summary["ticks"]))
    print(f"Simulated time, {options.pass_ms or 0:g} ms a pass" if simulated else "Real time")
    print(format_summaries({policy.decoding_name: summary}))
    print(f"Wrote trace.jsonl and summary.json to {folder}, and a copy to {options.out}")
    if stopped_by:
        raise stopped_by
