"""A trace's plots, as SVG: each joint against time, and the timing of the ticks."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from vlachunk.evaluation.inspection.jumps import Jump
from vlachunk.evaluation.inspection.traces import RunTrace
from vlachunk.evaluation.report.drawing import COLORS, drawing
from vlachunk.types import printable

_GREY, _RED, _BLUE, _GREEN, _, _AMBER = COLORS[:6]
_WIDE, _NARROW = (9.6, 2.1), (4.8, 2.4)
_CLOSE_UP_S = 1.0  # on each side
_LABEL_SHARE = 0.03  # of a plot's width
_MOST_BOUNDARIES = 120
_MOST_SHADES = 1000
_MOST_VECTOR_TICKS = 5000  # past which lines are drawn as pixels, to keep the page small


def apart(trace: RunTrace, jumps: Sequence[Jump], gap_s: float = _CLOSE_UP_S) -> list[tuple[int, Jump]]:
    """With their ranks, those that are not this near a worse one of their joint."""
    kept: list[tuple[int, Jump]] = []
    for rank, jump in enumerate(jumps, 1):
        others_s = [trace["run_s"][each.tick] for _, each in kept if each.joint == jump.joint]
        if all(abs(trace["run_s"][jump.tick] - each) > gap_s for each in others_s):
            kept.append((rank, jump))
    return kept


def joint_plot(trace: RunTrace, joint: str, jumps: Sequence[Jump], other: np.ndarray | None) -> str:
    with drawing(_WIDE) as (figure, svg):
        _draw_joint(axes := figure.subplots(), trace, joint, slice(None), "run_s", other)
        for rank, jump in apart(trace, jumps, _LABEL_SHARE * trace["run_s"][-1]):
            if jump.joint == joint:
                place = trace["run_s"][jump.tick], 1
                axes.annotate(
                    str(rank), place, xycoords=("data", "axes fraction"), ha="center", va="bottom", color=_RED
                )
        axes.legend(loc="center left", bbox_to_anchor=(1.01, 0.5))
    return svg.getvalue()


def close_up(trace: RunTrace, jump: Jump, other: np.ndarray | None) -> str:
    is_near = np.abs(trace["run_s"] - trace["run_s"][jump.tick]) <= _CLOSE_UP_S
    ticks = np.flatnonzero(is_near & (trace["episode"] == trace["episode"][jump.tick]))
    with drawing(_NARROW) as (figure, svg):
        _draw_joint(figure.subplots(), trace, jump.joint, slice(ticks[0], ticks[-1] + 1), "time_s", other)
    return svg.getvalue()


def timing_plot(trace: RunTrace) -> str:
    times_s, as_pixels = trace["run_s"], len(trace["run_s"]) > _MOST_VECTOR_TICKS
    with drawing(_WIDE) as (figure, svg):
        axes = figure.subplots()
        for key, label, color in (
            ("observation_age_s", "observation age", _GREY),
            ("lateness_s", "tick late by", _RED),
        ):
            axes.plot(
                times_s, 1000 * trace[key], label=label, color=color, linewidth=0.7, rasterized=as_pixels
            )
        if trace.latencies:
            ticks, seconds = map(np.array, zip(*trace.latencies, strict=True))
            axes.plot(
                times_s[ticks],
                1000 * seconds,
                ".",
                label="inference",
                color=_BLUE,
                markersize=2,
                rasterized=as_pixels,
            )
        _mark_time(axes, trace, slice(None), "run_s")
        axes.set_ylabel("ms")
        axes.legend(loc="center left", bbox_to_anchor=(1.01, 0.5))
    return svg.getvalue()


def _draw_joint(
    axes: Axes, trace: RunTrace, joint: str, ticks: slice, clock: str, other: np.ndarray | None
) -> None:
    times_s = trace[clock][ticks]
    as_pixels = len(times_s) > _MOST_VECTOR_TICKS

    def draw(values: np.ndarray, label: str, color: str, style: str = "-", width: float = 1.0) -> None:
        if np.isfinite(values).any():
            axes.plot(
                times_s,
                values,
                style,
                label=label,
                color=color,
                linewidth=width,
                markersize=4,
                rasterized=as_pixels,
            )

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
    starts = np.arange(0, len(times_s), 1 + len(times_s) // _MOST_SHADES)
    is_shaded = np.logical_or.reduceat(is_shaded, starts)
    where = is_shaded | np.append(False, is_shaded[:-1])
    along = axes.get_xaxis_transform()
    axes.fill_between(
        times_s[starts], 0, 1, where, transform=along, color=color, linewidth=0, label=label, zorder=0
    )


def _mark_time(axes: Axes, trace: RunTrace, ticks: slice, clock: str) -> None:
    """Holds, the draft's turns, and where chunks and episodes begin."""
    times_s, requests, along = trace[clock][ticks], trace["request"][ticks], axes.get_xaxis_transform()
    _shade(axes, times_s, trace["hold"][ticks] > 0, "hold", "#fdecc8")
    _shade(axes, times_s, trace.is_drafted[ticks], "the draft drove", "#dff3e6")
    boundaries_s = times_s[1:][(np.diff(requests) != 0) & np.isfinite(requests[1:])]
    if 0 < len(boundaries_s) <= _MOST_BOUNDARIES:
        axes.vlines(boundaries_s, 0, 0.07, _GREY, transform=along, linewidth=0.8, label="new chunk")
    axes.vlines(
        times_s[1:][np.diff(trace["episode"][ticks]) != 0], 0, 1, "black", ":", transform=along, linewidth=0.8
    )
    axes.set_xlabel(
        "s" if clock == "time_s" or len(set(trace["episode"][[0, -1]])) == 1 else "s, episodes end to end"
    )
    axes.margins(x=0)
