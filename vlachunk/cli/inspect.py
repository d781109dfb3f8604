"""Explain a run: its worst jumps and their causes, and a page of plots by joint and time."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vlachunk.cli.arguments import POLICY_FLAGS, add_flags, chosen_policy, user_path, whole_number
from vlachunk.errors import InputError

_PAGE = "inspect.html"
_JUMPS = 10


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=user_path, metavar="RUN", help="a trace, a run's folder, or an --out for its latest")
    add("--episode", type=whole_number(0), metavar="N", help="only this one, counted from 0 (default: all)")
    add("--part", type=whole_number(1), metavar="N", help="of a long trace, from 1 (default: the last)")
    add("--out", type=user_path, help=f"an .html file or a folder (default: {_PAGE} beside the trace)")
    add("--dataset", "--dataset.root", type=user_path, metavar="DIR", help="(default: what the run recorded)")
    add("--requests", type=whole_number(1), default=500, metavar="N", help="the most to ask (default: 500)")
    add_flags(parser, *POLICY_FLAGS, "rename_map", policy="another one, to ask what it would have done")
    parser.set_defaults(policy=None)


def run(options: Namespace) -> None:
    from vlachunk.inspection.jumps import worst_jumps
    from vlachunk.inspection.page import jumps_table, write_page
    from vlachunk.inspection.trace import find_trace, read_trace
    from vlachunk.tables import format_table
    from vlachunk.types import decoding_label

    trace = read_trace(find_trace(options.source), options.episode, options.part)
    other = None
    other_name = ""
    if options.policy:
        if not (dataset := options.dataset or trace.header.get("settings", {}).get("dataset")):
            raise InputError(
                "--policy needs the run's frames. Record them with `vlachunk robot --dataset.root`."
            )
        from vlachunk.inspection.replay import replay

        policy = chosen_policy(options)
        other = replay(trace, policy, Path(dataset), options.requests, options.rename_map)
        other_name = f"{options.policy}, decoding {decoding_label(policy.decoding_name)}"
    jumps = worst_jumps(trace, _JUMPS)
    out = options.out or trace.path.parent
    write_page(path := out if out.suffix == ".html" else out / _PAGE, trace, jumps, other, other_name)

    header, rows = jumps_table(trace, jumps)
    lines = format_table(header[:-1], [row[:-1] for row in rows]).splitlines()
    causes = [header[-1], "-----", *(row[-1] for row in rows)]
    print("\n".join(map("  ".join, zip(lines, causes, strict=True))) if jumps else "Nothing jumped.")
    for episode, fault in trace.faults.items():
        print(f"Episode {episode} ended in a fault: {fault}")
    print(*filter(None, (trace.note_of_drivers, f"Wrote {path}", trace.note_of_parts)), sep="\n")
