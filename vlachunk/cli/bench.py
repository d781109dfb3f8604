"""Time every way to decode a chunk of actions, or text, and the cost of a pass against its tokens."""

from argparse import ArgumentParser, Namespace

from vlachunk.cli import bench_text
from vlachunk.cli.arguments import (
    SCENE_HELP,
    add_dataset,
    add_out,
    add_policy,
    add_seed,
    chosen_dataset,
    prepare_scenes,
    whole_number,
)
from vlachunk.errors import InputError
from vlachunk.sim.scenes import DEFAULT_SCENE


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("what", nargs="?", choices=("serve",), help="serve: how many robots a server carries")
    add_policy(parser, needs_files=True)
    parser.add_argument(
        "--observations",
        type=whole_number(1, 20_000),
        help="(default: 200; for a flow policy 5, or 30 on a GPU)",
    )
    parser.add_argument(
        "--env",
        nargs="+",
        default=[DEFAULT_SCENE],
        help=f"{SCENE_HELP} to observe (default: the conveyor; random frames for LeRobot's policies)",
    )
    add_dataset(parser, "a folder or Hub id whose frames stand in for --env's")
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
        choices=("smolvla", "pi05"),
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
    parser.add_argument(
        "--control",
        type=whole_number(1, 86_400),
        nargs="?",
        const=30,
        metavar="SECONDS",
        help="only the control loop's own cost, with and without a trace, for this long each (default: 30)",
    )
    add_out(parser, "outputs/bench")
    add = parser.add_argument_group("serve").add_argument
    add("--robots", nargs="+", type=whole_number(1, 256), metavar="N", help="(default: from 1 to 32)")
    add("--seconds", type=whole_number(1, 3600), help="for each server and number of robots (default: 10)")
    bench_text.add_arguments(parser)


def run(options: Namespace) -> None:
    if (options.robots or options.seconds) and not options.what:
        raise InputError("--robots and --seconds are for `vlachunk bench serve`.")
    if bench_text.is_wanted(options):
        return bench_text.run(options)

    from vlachunk.bench.run import run_benchmarks

    if options.env != [DEFAULT_SCENE] and not options.dataset:
        prepare_scenes(options.env)
    options.source = chosen_dataset(options)
    run_benchmarks(options)
