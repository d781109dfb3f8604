"""A run as one HTML file, with its plots inside and no script."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import numpy as np

from vlachunk.control.report import Hold
from vlachunk.evaluation.inspection import plots
from vlachunk.evaluation.inspection.jumps import Jump
from vlachunk.evaluation.inspection.traces import HOLDS, RunTrace
from vlachunk.evaluation.report.drawing import render, write_text
from vlachunk.evaluation.report.tables import Table
from vlachunk.tables import format_number

_CLOSE_UPS = 4
_MOST_JOINTS = 64


def write_page(
    path: Path, trace: RunTrace, jumps: Sequence[Jump], other: np.ndarray | None, other_name: str
) -> None:
    """`other` is another policy's actions [ticks, joints], if it was asked."""
    header, joints = trace.header, list(dict.fromkeys([*trace.joints, *trace.state_joints]))
    settings = {**header.get("settings", {}), **header.get("weights", {})}
    page = render(
        "inspection/page.html.jinja",
        trace=trace,
        settings={key: value for key, value in settings.items() if value is not None},
        safety={key: value for key, value in header.get("safety", {}).items() if value not in (None, {})},
        jumps=jumps_table(trace, jumps),
        close_ups=[
            (rank, jump, plots.close_up(trace, jump, other))
            for rank, jump in plots.apart(trace, jumps)[:_CLOSE_UPS]
        ],
        joints={joint: plots.joint_plot(trace, joint, jumps, other) for joint in joints[:_MOST_JOINTS]},
        joints_left_out=len(joints[_MOST_JOINTS:]),
        timing=plots.timing_plot(trace),
        episodes=_episodes_table(trace),
        limits=_limits_table(trace, other),
        other_name=other_name,
    )
    write_text(path, page)


def jumps_table(trace: RunTrace, jumps: Sequence[Jump]) -> Table:
    rows = [
        [
            str(rank),
            jump.joint,
            f"{trace['episode'][jump.tick]:.0f}",
            f"{trace['time_s'][jump.tick]:.2f}",
            _time_of_day(trace["wall_time_s"][jump.tick]),
            f"{jump.source} {jump.size:+.3g}",
            jump.cause,
        ]
        for rank, jump in enumerate(jumps, 1)
    ]
    return Table(["", "joint", "episode", "s", "time of day", "jump", "cause"], rows)


def _episodes_table(trace: RunTrace) -> Table:
    rows = []
    for ticks in trace.episodes():
        number, holds = int(trace["episode"][ticks.start]), trace["hold"][ticks]
        tasks = [task for tick, task in trace.tasks.items() if ticks.start <= tick < ticks.stop]
        held = [f"{count} {hold}" for hold in Hold if (count := (holds == HOLDS.index(hold)).sum())]
        rows.append(
            [
                str(number),
                _time_of_day(trace["wall_time_s"][ticks.start]),
                f"{trace['run_s'][ticks.start]:.1f} to {trace['run_s'][ticks.stop - 1]:.1f}",
                str(int(np.nansum(trace["overrun"][ticks]))),
                ", ".join(held) or "-",
                " ".join(
                    [
                        " Then: ".join(tasks),
                        f"Fault: {trace.faults[number]}" if number in trace.faults else "",
                    ]
                ),
            ]
        )
    return Table(["episode", "time of day", "s on the plots", "overruns", "held ticks", "instruction"], rows)


def _limits_table(trace: RunTrace, other: np.ndarray | None) -> Table:
    header, rows = ["joint", "lowest", "highest", "largest step", "ticks cut"], []
    for index, joint in enumerate(trace.joints):
        limits = (trace.header.get("limits") or {}).get(joint, {})
        ends = [format_number(limits.get(name), 2) for name in ("low", "high", "max_step")]
        rows.append([joint, *ends, str(np.count_nonzero(trace["limited"][:, index]))])
        if other is not None:
            apart = np.abs(other[:, index] - trace["action"][:, index])
            rows[-1].append(f"{np.nanmean(apart):.3g}" if np.isfinite(apart).any() else "-")
    return Table(header + ["other policy, mean distance from sent"] * (other is not None), rows)


def _time_of_day(seconds: float) -> str:
    return "-" if np.isnan(seconds) else datetime.fromtimestamp(seconds).strftime("%H:%M:%S.%f")[:-4]
