"""Measure success while latency counts, and write results and a report. Repeat it to resume or add more."""

from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import (
    DTYPE_HELP,
    FLOW_STEPS_HELP,
    REFRESH_HELP,
    REPLAN_HELP,
    TOLERANCE_HELP,
    add_out,
    add_trust,
    names,
    values,
)
from vlachunk.errors import VlachunkError

# Each is a key of a suite, which checks it. A flag that is left out keeps the suite's value, or the default.
_CROSSED = {
    "policy": "a bundled name, folder, Hub id, ws://HOST:PORT or module:function (default: conveyor)",
    "env": "a gymnasium id, module:id, metaworld/TASK or metaworld/mt10 (default: vlachunk/ConveyorSort-v0)",
    "decoding": "exact (default), plain, relaxed (lossy), draft (lossy)",
    "executor": "async (default), or sync, which stops to think",
    "pass_ms": "a pass's cost (default: 0, no latency)",
    "cost_profile": "a bench.json, or PATH:DECODER, whose measured costs stand in for --pass-ms",
}
_SINGLE = {
    "episodes": "for each condition and task (default: 20)",
    "seed": "the first episode's (default: 0)",
    "clock": "virtual (default) or wall, where a cost is really waited for",
    "workers": "processes, or actors on Ray (default: 1)",
    "ray": "the HOST:PORT of a running Ray cluster, or auto",
    "batch": "environments that share each policy call, without latency (default: 1)",
    "videos": "in the report (default: 4)",
    "tolerance": TOLERANCE_HELP,
    "refresh": REFRESH_HELP,
    "flow_steps": FLOW_STEPS_HELP,
    "priced_as": "a cost profile that prices compute, and whose times --pass-ms scales",
    "depth": "tokens to draft a round: a number, or dynamic (default)",
    "device": "cpu, cuda, cuda:N or mps (default: the best present)",
    "dtype": DTYPE_HELP,
    "replan_ticks": REPLAN_HELP,
    "max_ticks": "after which an episode has failed (default: 10000)",
    "task": "the instruction (default: the environment's)",
    "fps": "the environment's rate (default: its render_fps)",
}
_JSON = {
    "env_options": "arguments for the environment, as a JSON object",
    "rename_map": "from the environment's names to the policy's, as a JSON object",
}
_OTHERS = ("action_names", "differences", "any_view", "trust_remote_code")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--suite", help="a YAML file or a bundled name, whose keys these flags override")
    crossed = parser.add_argument_group("crossed with one another")
    for key, meaning in _CROSSED.items():
        crossed.add_argument(_flag(key), nargs="+", action="extend", help=meaning)
    for key, meaning in _SINGLE.items():
        parser.add_argument(_flag(key), help=meaning)
    for key, meaning in _JSON.items():
        parser.add_argument(
            _flag(key),
            f"--{key}",
            type=values if key == "env_options" else names,
            metavar="JSON",
            help=meaning,
        )
    parser.add_argument("--action-names", nargs="+", metavar="NAME", help="the environment's")
    parser.add_argument(
        "--differences",
        nargs="*",
        metavar="NAME",
        help="its velocities and changes, if it states no control mode",
    )
    parser.add_argument(
        "--any-view", action="store_true", default=None, help="run even if a camera looks turned or swapped"
    )
    add_trust(parser)
    parser.set_defaults(trust_remote_code=None)
    add_out(parser, "outputs/eval")
    parser.add_argument("--overwrite", action="store_true", help="replace the run that --out holds")


def run(options: Namespace) -> None:
    from vlachunk.evaluation.report import tables
    from vlachunk.evaluation.run import evaluate
    from vlachunk.tables import format_table

    settings = {key: getattr(options, key) for key in (*_CROSSED, *_SINGLE, *_JSON, *_OTHERS)}
    results = evaluate(out=options.out, suite=options.suite, overwrite=options.overwrite, **settings)
    print(tables.describe_time(results))
    for build in (
        tables.conditions_table,
        tables.compute_table,
        tables.tasks_table,
        tables.slowest_pass_table,
    ):
        if (table := build(results)).rows:
            print(format_table(*table), end="\n\n")
    for warning, count in results["warnings"].items():
        print(f"{warning} Episodes: {count}.")
    print(f"Wrote results.json and report.html, with its tables and charts, to {options.out}")
    if crashes := [each for each in results["episodes"] if each["error"]]:
        raise VlachunkError(
            f"{len(crashes)} of the episodes crashed, and count as neither successes nor failures. "
            f"Repeat the command to try them again. Seed {crashes[0]['seed']}: {crashes[0]['error']}"
        )


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"
