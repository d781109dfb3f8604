"""Measure success while latency counts, and write results and a report. Repeat it to resume or add more."""

from argparse import ArgumentParser, Namespace

from vlachunk.cli.arguments import HELP, LEROBOT_SPELLINGS, accept_lerobot_flags, add_out, flag, names, values
from vlachunk.errors import VlachunkError
from vlachunk.sim import LEROBOT_FIRST_SEED

_CROSSED = ("policy", "env", "decoding", "executor", "latency_ms", "pass_ms", "cost_profile")
_JSON = {"env_options": values, "rename_map": names}
_LISTS = {"action_names": "+", "differences": "*"}
_LEROBOT_DEFAULTS = {"episodes": 50, "seed": LEROBOT_FIRST_SEED}


def add_arguments(parser: ArgumentParser) -> None:
    """Add a flag for each key of a suite. A flag that is left out keeps the suite's value."""
    from vlachunk.evaluation.suite import Suite

    parser.add_argument("--suite", help="a YAML file or a bundled suite; flags override its keys")
    crossed = parser.add_argument_group("conditions: every combination of these values is run")
    for key, field in Suite.model_fields.items():
        if not (meaning := field.description or HELP.get(key)):
            continue
        default = field.default[0] if isinstance(field.default, tuple) else field.default
        if field.description and type(default) in (str, int):
            meaning += f" (default: {default})"
        spellings = flag(key), *LEROBOT_SPELLINGS.get(key, ())
        if key in _CROSSED:
            crossed.add_argument(*spellings, nargs="+", action="extend", help=meaning)
        elif key in _JSON:
            parser.add_argument(*spellings, type=_JSON[key], metavar="JSON", help=meaning)
        elif field.annotation is bool:
            parser.add_argument(flag(key), action="store_true", default=None, help=meaning)
        else:
            parser.add_argument(*spellings, nargs=_LISTS.get(key), help=meaning)
    add_out(parser, "outputs/eval")
    parser.add_argument("--overwrite", action="store_true", help="replace the run that is in --out")
    accept_lerobot_flags(parser, "policy", "env")


def run(options: Namespace) -> None:
    from vlachunk.evaluation import report
    from vlachunk.evaluation.run import evaluate
    from vlachunk.evaluation.suite import Suite
    from vlachunk.tables import format_table

    settings = {key: getattr(options, key, None) for key in Suite.model_fields}
    if options.is_lerobot_scene and not options.suite:  # so that the episodes are lerobot-eval's
        settings |= {key: value for key, value in _LEROBOT_DEFAULTS.items() if settings[key] is None}
    results = evaluate(out=options.out, suite=options.suite, overwrite=options.overwrite, **settings)
    print(report.describe_time(results))
    tables = report.conditions_table, report.compute_table, report.tasks_table, report.slowest_pass_table
    for build in tables:
        if (table := build(results)).rows:
            print(format_table(*table), end="\n\n")
    for warning, count in results["warnings"].items():
        print(f"{warning} Episodes: {count}.")
    print(f"Wrote results.json and report.html, with its tables and charts, to {options.out}")
    if crashes := [episode for episode in results["episodes"] if episode["error"]]:
        raise VlachunkError(
            f"{len(crashes)} of the episodes crashed, and count as neither successes nor failures. "
            f"Repeat the command to try them again. Seed {crashes[0]['seed']}: {crashes[0]['error']}"
        )
