"""Explain a run: its worst jumps and their causes, and a page of plots by joint and time."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vlachunk.cli.arguments import (
    add_decoding,
    add_precision,
    add_rename_map,
    add_trust,
    chosen_policy,
    user_path,
    whole_number,
)
from vlachunk.errors import InputError

_PAGE = "inspect.html"
_JUMPS = 10


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        type=user_path,
        metavar="RUN",
        help="a trace, a run's folder, or an --out for its latest run",
    )
    add("--episode", type=whole_number(0), metavar="N", help="only this one, counted from 0 (default: all)")
    add(
        "--part",
        type=whole_number(1),
        metavar="N",
        help="of a long trace, counted from 1 (default: the last)",
    )
    add("--out", type=user_path, help=f"an .html file or a folder (default: {_PAGE} beside the trace)")
    add = parser.add_argument_group("what another policy would have done").add_argument
    add("--policy", "--policy.path", help="a bundled name, folder or Hub id")
    add("--dataset", "--dataset.root", type=user_path, metavar="DIR", help="(default: what the run recorded)")
    add(
        "--requests",
        type=whole_number(1),
        default=500,
        metavar="N",
        help="the most chunks to ask for (default: 500)",
    )
    add_rename_map(add, "{robot's name: policy's name}")
    add_decoding(parser)
    add_precision(parser)
    add_trust(parser)
    parser.set_defaults(tolerance=None)


def run(options: Namespace) -> None:
    from vlachunk.inspection.jumps import worst_jumps
    from vlachunk.inspection.page import jumps_table, write_page
    from vlachunk.inspection.trace import find_trace, read_trace
    from vlachunk.tables import format_table
    from vlachunk.types import decoding_label

    trace = read_trace(find_trace(options.source), options.episode, options.part)
    other, other_name = None, ""
    if options.policy:
        if not (dataset := options.dataset or trace.header.get("settings", {}).get("dataset")):
            raise InputError(
                "--policy needs the run's frames. Record them with `vlachunk robot --dataset.root`."
            )
        from vlachunk.inspection.replay import replay

        other = replay(
            trace, policy := chosen_policy(options), Path(dataset), options.requests, options.rename_map
        )
        other_name = f"{options.policy}, decoding {decoding_label(policy.decoding_name)}"
    jumps, out = worst_jumps(trace, _JUMPS), options.out or trace.path.parent
    write_page(path := out if out.suffix == ".html" else out / _PAGE, trace, jumps, other, other_name)

    header, rows = jumps_table(trace, jumps)
    lines = format_table(header[:-1], [row[:-1] for row in rows]).splitlines()
    causes = [header[-1], "-----", *(row[-1] for row in rows)]
    print("\n".join(map("  ".join, zip(lines, causes, strict=True))) if jumps else "Nothing jumped.")
    for episode, fault in trace.faults.items():
        print(f"Episode {episode} ended in a fault: {fault}")
    print(*filter(None, (trace.note_of_drivers, f"Wrote {path}", trace.note_of_parts)), sep="\n")
