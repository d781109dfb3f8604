"""Write one page for a run: each episode with its verdict and frames, the worst jumps, and plots."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from vlachunk.cli.arguments import POLICY_FLAGS, add_flags, chosen_policy, user_path, whole_number
from vlachunk.errors import InputError
from vlachunk.progress import stage

if TYPE_CHECKING:
    from vlachunk.inspection.page import Inspection

_PAGE = "inspect.html"
_JUMPS = 10


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=user_path, metavar="RUN", help="a trace, a run's folder, or the --out of a run")
    add("--episode", type=whole_number(0), metavar="N", help="show only this episode, counted from 0")
    add("--part", type=whole_number(1), metavar="N", help="the part of a long trace (default: the last)")
    add("--out", type=user_path, help=f"an .html file or a folder (default: {_PAGE} beside the trace)")
    add("--dataset", "--dataset.root", type=user_path, metavar="DIR", help="the run's dataset, if it moved")
    add("--requests", type=whole_number(1), default=500, metavar="N", help="the most frames to give --policy")
    add_flags(parser, *POLICY_FLAGS, "rename_map", policy="plot what this policy would have done")
    parser.set_defaults(policy=None)


def run(options: Namespace) -> None:
    with stage("Reading the trace"):
        from vlachunk.inspection.episodes import read_episodes
        from vlachunk.inspection.jumps import worst_jumps
        from vlachunk.inspection.page import Inspection, jumps_table, write_page
        from vlachunk.inspection.trace import find_trace, read_trace
        from vlachunk.tables import format_table

        trace = read_trace(find_trace(options.source), options.episode, options.part)
        episodes = [
            episode for episode in read_episodes(trace.path) if options.episode in (None, episode.number)
        ]
        jumps = worst_jumps(trace, _JUMPS)
    inspection = _with_recording(Inspection(trace, jumps, episodes), options)
    out = options.out or trace.path.parent
    with stage("Drawing the page"):
        write_page(path := out if out.suffix == ".html" else out / _PAGE, inspection)

    header, rows = jumps_table(trace, jumps)
    lines = format_table(header[:-1], [row[:-1] for row in rows]).splitlines()
    causes = [header[-1], "-----", *(row[-1] for row in rows)]
    print("\n".join(map("  ".join, zip(lines, causes, strict=True))) if jumps else "Nothing jumped.")
    for episode in episodes:
        if episode.fault:
            print(f"Episode {episode.number} ended in a fault: {episode.fault}")
    print(*filter(None, (trace.note_of_drivers, f"Wrote {path}", trace.note_of_parts)), sep="\n")


def _with_recording(inspection: "Inspection", options: Namespace) -> "Inspection":
    """Add the run's frames, and what --policy makes of them. A missing dataset costs only the frames."""
    from vlachunk.inspection.page import with_frames
    from vlachunk.types import decoding_label

    dataset = options.dataset or inspection.trace.header.get("settings", {}).get("dataset")
    if not dataset:
        how = "Record them with `vlachunk robot --dataset.root`."
        if options.policy:
            raise InputError(f"--policy needs the run's frames. {how}")
        return replace(inspection, note_of_frames=f"This run has no camera frames. {how}")
    try:
        with stage("Reading the frames"):
            if not Path(dataset).is_dir():
                raise InputError(f"The dataset {dataset} is not there. If it has moved, give --dataset.")
            from vlachunk.inspection.frames import RecordedFrames

            inspection = with_frames(inspection, frames := RecordedFrames(Path(dataset)))
    except InputError as error:
        if options.policy or options.dataset:
            raise
        print(note := f"The page has no camera frames. {error}")
        return replace(inspection, note_of_frames=note)
    if not options.policy:
        return inspection
    from vlachunk.inspection.replay import replay

    policy = chosen_policy(options)
    other = replay(inspection.trace, policy, frames, options.requests, options.rename_map)
    name = f"{options.policy}, decoding {decoding_label(policy.decoding_name)}"
    return replace(inspection, other=other, other_name=name)
