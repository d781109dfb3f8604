"""A run as one HTML file, with its plots and frames inside and no script."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from vlachunk.control.trace import Hold
from vlachunk.evaluation.charts import COLORS, drawing, render
from vlachunk.files import write_text
from vlachunk.inspection.episodes import EpisodeSummary
from vlachunk.inspection.jumps import Jump
from vlachunk.inspection.trace import HOLDS, RunTrace
from vlachunk.tables import Table, format_number
from vlachunk.types import printable

if TYPE_CHECKING:
    from vlachunk.inspection.frames import RecordedFrames

_STRIP_FRAMES = 6
_JUMP_FRAMES = 5
_AROUND_A_JUMP_S = 0.3  # on each side
_VERDICT_WORDS = {None: "none", "discard": "discarded"}
_CLOSE_UPS = 4
_MAX_JOINTS = 64
_GREY, _RED, _BLUE, _GREEN, _, _AMBER = COLORS[:6]
_WIDE = (9.6, 2.1)
_NARROW = (4.8, 2.4)
_CLOSE_UP_S = 1.0  # on each side
_LABEL_SHARE = 0.03  # of a plot's width
_MAX_BOUNDARIES = 120
_MAX_SHADES = 1000
_MAX_VECTOR_TICKS = 5000  # past which lines are drawn as pixels, to keep the page small


@dataclass(frozen=True)
class Inspection:
    """Everything that the page shows."""

    trace: RunTrace
    jumps: Sequence[Jump]
    episodes: Sequence[EpisodeSummary]  # of all the trace's parts
    other: np.ndarray | None = None  # another policy's actions [ticks, joints], if it was asked
    other_name: str = ""
    episode_strips: Mapping[int, bytes | None] = field(default_factory=dict)  # JPEG, by attempt
    jump_strips: Mapping[int, bytes | None] = field(default_factory=dict)  # by rank
    note_of_frames: str = ""  # why there are none


def with_frames(inspection: Inspection, frames: "RecordedFrames") -> Inspection:
    """Add a strip of frames for each episode, and one around each jump."""
    trace = inspection.trace
    episode_strips = {
        episode.attempt: frames.strip(episode.started_s, episode.started_s + episode.seconds, _STRIP_FRAMES)
        for episode in inspection.episodes
    }
    jump_strips = {}
    for rank, jump in enumerate(inspection.jumps, 1):
        time_s = trace["wall_time_s"][jump.tick]
        jump_strips[rank] = frames.strip(time_s - _AROUND_A_JUMP_S, time_s + _AROUND_A_JUMP_S, _JUMP_FRAMES)
    return replace(inspection, episode_strips=episode_strips, jump_strips=jump_strips)


def write_page(path: Path, inspection: Inspection) -> None:
    trace = inspection.trace
    jumps = inspection.jumps
    other = inspection.other
    header = trace.header
    joints = list(dict.fromkeys([*trace.joints, *trace.state_joints]))
    settings = {**header.get("settings", {}), **header.get("weights", {})}
    page = render(
        "inspect.html.jinja",
        inspection=inspection,
        trace=trace,
        settings={key: value for key, value in settings.items() if value is not None},
        safety={key: value for key, value in header.get("safety", {}).items() if value not in (None, {})},
        jumps=jumps_table(trace, jumps),
        close_ups=[
            (rank, jump, close_up(trace, jump, other)) for rank, jump in apart(trace, jumps)[:_CLOSE_UPS]
        ],
        joints={joint: joint_plot(trace, joint, jumps, other) for joint in joints[:_MAX_JOINTS]},
        joints_left_out=len(joints[_MAX_JOINTS:]),
        timing=timing_plot(trace),
        episodes=_episodes_table(inspection.episodes),
        tally=Counter(episode.verdict for episode in inspection.episodes),
        holds=_holds_table(trace),
        limits=_limits_table(trace, other),
    )
    write_text(path, page)


def jumps_table(trace: RunTrace, jumps: Sequence[Jump]) -> Table:
    rows = []
    for rank, jump in enumerate(jumps, 1):
        place = f"{trace['episode'][jump.tick]:.0f}", f"{trace['time_s'][jump.tick]:.2f}"
        when = _time_of_day(trace["wall_time_s"][jump.tick])
        rows.append([str(rank), jump.joint, *place, when, f"{jump.source} {jump.size:+.3g}", jump.cause])
    return Table(["", "joint", "episode", "s", "time of day", "jump", "cause"], rows)


def _episodes_table(episodes: Sequence[EpisodeSummary]) -> Table:
    is_judged = any(episode.takeovers is not None for episode in episodes)
    is_compared = any(episode.candidate for episode in episodes)

    def describe(episode: EpisodeSummary) -> dict[str, str]:
        cells = {
            "episode": str(episode.number),
            "time of day": _time_of_day(episode.started_s),
            "s": f"{episode.seconds:.1f}",
        }
        if is_judged:
            cells["verdict"] = _VERDICT_WORDS.get(episode.verdict, str(episode.verdict))
            cells["takeovers"] = format_number(episode.takeovers, 0)
        if is_compared:
            cells["candidate"] = episode.candidate or "-"
        fault = f" Fault: {episode.fault}" if episode.fault else ""
        return cells | {"instruction": " Then: ".join(episode.tasks) + fault}

    return Table.of(map(describe, episodes))


def _holds_table(trace: RunTrace) -> Table:
    def describe(ticks: slice) -> dict[str, str]:
        counts = {hold: (trace["hold"][ticks] == HOLDS.index(hold)).sum() for hold in Hold}
        return {
            "episode": f"{trace['episode'][ticks.start]:.0f}",
            "s on the plots": f"{trace['run_s'][ticks.start]:.1f} to {trace['run_s'][ticks.stop - 1]:.1f}",
            "overruns": str(int(np.nansum(trace["overrun"][ticks]))),
            "held ticks": ", ".join(f"{count} {hold}" for hold, count in counts.items() if count) or "-",
        }

    return Table.of(map(describe, trace.episodes()))


def _limits_table(trace: RunTrace, other: np.ndarray | None) -> Table:
    header = ["joint", "lowest", "highest", "largest step", "ticks cut"]
    rows = []
    for index, joint in enumerate(trace.joints):
        limits = (trace.header.get("limits") or {}).get(joint, {})
        ends = [format_number(limits.get(name), 2) for name in ("low", "high", "max_step")]
        rows.append([joint, *ends, str(np.count_nonzero(trace["limited"][:, index]))])
        if other is not None:
            apart = np.abs(other[:, index] - trace["action"][:, index])
            rows[-1].append(f"{np.nanmean(apart):.3g}" if np.isfinite(apart).any() else "-")
    return Table(header if other is None else [*header, "other policy, mean distance from sent"], rows)


def _time_of_day(seconds: float) -> str:
    return "-" if np.isnan(seconds) else datetime.fromtimestamp(seconds).strftime("%H:%M:%S.%f")[:-4]


def apart(trace: RunTrace, jumps: Sequence[Jump], gap_s: float = _CLOSE_UP_S) -> list[tuple[int, Jump]]:
    """Return the jumps, with their ranks, that are not within `gap_s` of a worse one of the same joint."""
    kept: list[tuple[int, Jump]] = []
    for rank, jump in enumerate(jumps, 1):
        others_s = [trace["run_s"][worse.tick] for _, worse in kept if worse.joint == jump.joint]
        if all(abs(trace["run_s"][jump.tick] - other_s) > gap_s for other_s in others_s):
            kept.append((rank, jump))
    return kept


def joint_plot(trace: RunTrace, joint: str, jumps: Sequence[Jump], other: np.ndarray | None) -> str:
    with drawing(_WIDE) as (figure, svg):
        _draw_joint(axes := figure.subplots(), trace, joint, slice(None), "run_s", other)
        for rank, jump in apart(trace, jumps, _LABEL_SHARE * trace["run_s"][-1]):
            if jump.joint == joint:
                place = trace["run_s"][jump.tick], 1
                along = ("data", "axes fraction")
                axes.annotate(str(rank), place, xycoords=along, ha="center", va="bottom", color=_RED)
        axes.legend(loc="center left", bbox_to_anchor=(1.01, 0.5))
    return svg.getvalue()


def close_up(trace: RunTrace, jump: Jump, other: np.ndarray | None) -> str:
    is_near = np.abs(trace["run_s"] - trace["run_s"][jump.tick]) <= _CLOSE_UP_S
    ticks = np.flatnonzero(is_near & (trace["attempt"] == trace["attempt"][jump.tick]))
    with drawing(_NARROW) as (figure, svg):
        _draw_joint(figure.subplots(), trace, jump.joint, slice(ticks[0], ticks[-1] + 1), "time_s", other)
    return svg.getvalue()


def timing_plot(trace: RunTrace) -> str:
    times_s = trace["run_s"]
    with drawing(_WIDE) as (figure, svg):
        axes = figure.subplots()
        plot = partial(axes.plot, linewidth=0.7, markersize=2, rasterized=len(times_s) > _MAX_VECTOR_TICKS)
        plot(times_s, 1000 * trace["observation_age_s"], label="observation age", color=_GREY)
        plot(times_s, 1000 * trace["lateness_s"], label="tick late by", color=_RED)
        if trace.latencies:
            ticks, seconds = map(np.array, zip(*trace.latencies, strict=True))
            plot(times_s[ticks], 1000 * seconds, ".", label="inference", color=_BLUE)
        _mark_time(axes, trace, slice(None), "run_s")
        axes.set_ylabel("ms")
        axes.legend(loc="center left", bbox_to_anchor=(1.01, 0.5))
    return svg.getvalue()


def _draw_joint(
    axes: Axes, trace: RunTrace, joint: str, ticks: slice, clock: str, other: np.ndarray | None
) -> None:
    times_s = trace[clock][ticks]
    plot = partial(axes.plot, times_s, markersize=4, rasterized=len(times_s) > _MAX_VECTOR_TICKS)

    def draw(values: np.ndarray, label: str, color: str, style: str = "-", width: float = 1.0) -> None:
        if np.isfinite(values).any():
            plot(values, style, label=label, color=color, linewidth=width)

    if joint in trace.state_joints:
        draw(trace["state"][ticks, trace.state_joints.index(joint)], "measured", _GREY, width=1.8)
    if joint in trace.joints:
        index = trace.joints.index(joint)
        sent = trace["action"][ticks, index]
        draw(trace["proposed"][ticks, index], "proposed", _AMBER)
        draw(sent, "sent", _BLUE)
        draw(np.where(trace["limited"][ticks, index] > 0, sent, np.nan), "limited", _RED, "x")
        if other is not None:
            draw(other[ticks, index], "other policy", _GREEN, "--")
    _mark_time(axes, trace, ticks, clock)
    axes.set_ylabel(printable(joint)[:30])


def _shade(axes: Axes, times_s: np.ndarray, is_shaded: np.ndarray, label: str, color: str) -> None:
    if not is_shaded.any():
        return
    # Each stretch of shade is a polygon, so those that a pixel could not tell apart are joined.
    starts = np.arange(0, len(times_s), 1 + len(times_s) // _MAX_SHADES)
    is_shaded = np.logical_or.reduceat(is_shaded, starts)
    where = is_shaded | np.append(False, is_shaded[:-1])
    along = axes.get_xaxis_transform()
    axes.fill_between(times_s[starts], 0, 1, where, transform=along, color=color, lw=0, label=label, zorder=0)


def _mark_time(axes: Axes, trace: RunTrace, ticks: slice, clock: str) -> None:
    """Mark the holds, the draft's turns, and the starts of chunks and episodes."""
    times_s = trace[clock][ticks]
    requests = trace["request"][ticks]
    along = axes.get_xaxis_transform()
    _shade(axes, times_s, trace["hold"][ticks] > 0, "hold", "#fdecc8")
    _shade(axes, times_s, trace.is_drafted[ticks], "the draft drove", "#dff3e6")
    boundaries_s = times_s[1:][(np.diff(requests) != 0) & np.isfinite(requests[1:])]
    if 0 < len(boundaries_s) <= _MAX_BOUNDARIES:
        axes.vlines(boundaries_s, 0, 0.07, _GREY, transform=along, linewidth=0.8, label="new chunk")
    new_episodes_s = times_s[1:][np.diff(trace["attempt"][ticks]) != 0]
    axes.vlines(new_episodes_s, 0, 1, "black", ":", transform=along, linewidth=0.8)
    is_one_episode = clock == "time_s" or len(set(trace["attempt"][[0, -1]])) == 1
    axes.set_xlabel("s" if is_one_episode else "s, episodes end to end")
    axes.margins(x=0)
