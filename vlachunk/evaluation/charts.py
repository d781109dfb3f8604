"""The results' charts, as SVG, and the look that every chart and page shares."""

import base64
import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from vlachunk.evaluation.results import SUCCESS_LEVEL, Results, has_reward, latency_of, latency_unit
from vlachunk.files import Json
from vlachunk.types import printable

COLORS = ("#6b7280", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STYLE: Any = {
    "text.parse_math": False,  # names are the user's, and may hold dollar signs
    "svg.fonttype": "none",
    "svg.hashsalt": "vlachunk",
    "font.family": "sans-serif",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8eaed",
    "legend.frameon": False,
}
type ConditionSummary = Json
type Spread = tuple[float | None, float | None, float | None]
"""A value, and the ends of the band around it."""

_MARKERS = "sDo^v<>P"
_WIDE = (8.6, 4.4)
_NARROW = (5.4, 3.9)
_MAX_TICKS = 14
_WIDEST_LINEAR_RATIO = 20


@contextmanager
def drawing(size: tuple[float, float]) -> Iterator[tuple[Figure, io.StringIO]]:
    """Yield a figure of this size in inches, and the buffer that gets its SVG when the block ends."""
    svg = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure = Figure(size, layout="constrained")
        yield figure, svg
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def render(template: str, **values: object) -> str:
    """Render a template from `vlachunk/templates`, escaping every value."""
    loader = jinja2.PackageLoader("vlachunk")
    strict = jinja2.StrictUndefined
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=strict, trim_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template(template).render(**values)


def success_chart(results: Results) -> str:
    with _chart(_WIDE if _latencies(results)[1:] else _fit(results, _WIDE)) as (axes, svg):
        axis = _draw(axes, results, "success, with 95% intervals", _success_spread)
        axis.set_major_formatter(PercentFormatter(1))
        if axis is axes.yaxis:
            axes.set_ylim(-0.02, 1.02)
            axes.axhline(SUCCESS_LEVEL, color="#9aa0a6", linewidth=0.8, linestyle=":")
        else:
            axes.set_xlim(-0.02, 1.02)
        seeds = results["settings"]["episodes"] * len(results["conditions"][0]["envs"])
        time = "Simulated latency" if results["simulated"] else "Real time"
        axes.set_title(f"{time}, {seeds} episodes a point", loc="left", color="#5f6368", fontsize=10)
    return svg.getvalue()


def _success_spread(condition: ConditionSummary) -> Spread:
    return condition["success_rate"], *(condition["success_interval"] or (None, None))


def reward_chart(results: Results, key: str, label: str) -> str | None:
    """Draw the mean of one of the episodes' rewards, with its interval. Return None if the scene has none."""
    if not has_reward(results):
        return None

    def spread(condition: ConditionSummary) -> Spread:
        return condition[f"avg_{key}"], *(condition[f"avg_{key}_interval"] or (None, None))

    with _chart(_NARROW if _latencies(results)[1:] else _fit(results, _NARROW)) as (axes, svg):
        _draw(axes, results, label, spread, legend=False)
    return svg.getvalue()


def compute_chart(results: Results) -> str | None:
    """Draw each mode's compute at its lowest latency. Return None without a cost profile."""
    if not results["compute_ms_per_action"]:
        return None
    with _chart(_WIDE) as (axes, svg):
        lines = {}
        for index, (mode, conditions) in enumerate(_by_mode(results).items()):
            fastest = conditions[0]
            style = _line_style(index, conditions)
            if fastest["compute_ms_per_action"] and (rate := fastest["success_rate"]) is not None:
                style |= {"marker": style["marker"] or "o", "linestyle": "none", "markersize": 7}
                ends = [[abs(end - rate)] for end in fastest["success_interval"]]
                bars = axes.errorbar(fastest["compute_ms_per_action"], rate, ends, capsize=3, **style)
                lines[mode] = bars.lines[0]
        axes.set(xscale="log", ylim=(-0.02, 1.02), ylabel="success, with 95% intervals")
        axes.set_xlabel("simulated compute for each executed action, ms")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        _legend(axes, lines)
    return svg.getvalue()


def acceptance_chart(results: Results) -> str | None:
    """Draw each mode's acceptance over all latencies. Return None if nothing was drafted."""
    if not results["acceptance"]["by_step"]:
        return None
    with _chart((_WIDE[0], 3.4)) as (axes, svg):
        lines = {}
        for index, (mode, conditions) in enumerate(_by_mode(results).items()):
            kept, judged = np.zeros((2, len(results["acceptance"]["by_step"])))
            for acceptance in (condition["acceptance"] for condition in conditions):
                for step, count in enumerate(acceptance["judged_by_step"]):
                    judged[step] += count
                    kept[step] += count * (acceptance["by_step"][step] or 0)
            if len(steps := np.flatnonzero(judged)):
                (lines[mode],) = axes.plot(
                    steps + 1, kept[steps] / judged[steps], **_line_style(index, conditions)
                )
        axes.set(xlabel="step of the chunk", ylabel="hit rate of the draft")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        _legend(axes, lines)
    return svg.getvalue()


def band_chart(results: Results, label: str, key: str, names: tuple[str, ...] = ("p50", "p25", "p75")) -> str:
    """Draw a value with a band. `names` are the keys of the value and of the band's ends under `key`."""

    def spread(condition: ConditionSummary) -> Spread:
        return tuple(condition[key][name] for name in names)

    with _chart(_NARROW if _latencies(results)[1:] else _fit(results, _NARROW)) as (axes, svg):
        axis = _draw(axes, results, label, spread, legend=False)
        lowest, highest = axis.get_data_interval()
        if axis is axes.yaxis and 0 < lowest * _WIDEST_LINEAR_RATIO < highest:
            axes.set_yscale("log")
            axis.set_major_formatter("{x:g}")
        else:
            (axes.set_ylim if axis is axes.yaxis else axes.set_xlim)(0, None)
    return svg.getvalue()


def _draw(
    axes: Axes,
    results: Results,
    label: str,
    spread: Callable[[ConditionSummary], Spread],
    legend: bool = True,
) -> Axis:
    """Draw each mode against the latency, or as a row if there is one latency. Return the value axis."""
    latencies = _latencies(results)
    modes = _by_mode(results)
    lines = {}
    for index, (mode, conditions) in enumerate(modes.items()):
        style = _line_style(index, conditions)
        values, lows, highs = np.array([spread(condition) for condition in conditions], float).T
        costs = list(map(latency_of, conditions))
        if latencies[1:] and conditions[1:]:
            axes.fill_between(costs, lows, highs, color=style["color"], alpha=0.13, linewidth=0)
            (lines[mode],) = axes.plot(costs, values, **style)
            continue
        style |= {"marker": style["marker"] or "o", "linestyle": "none", "markersize": 6}
        ends = np.abs([values - lows, highs - values])
        if latencies[1:]:
            lines[mode] = axes.errorbar(costs, values, yerr=ends, capsize=3, **style).lines[0]
        else:
            axes.errorbar(values, [index], xerr=ends, capsize=3, **style)
    if not latencies[1:]:
        axes.set_yticks(range(len(modes)), [_wrapped(mode) for mode in modes])
        axes.set(xlabel=label, ylim=(len(modes) - 0.5, -0.5))
        return axes.xaxis
    lowest = min(filter(None, latencies))
    if latencies[0]:
        axes.set_xscale("log")
    else:
        axes.set_xscale("symlog", linthresh=lowest, linscale=0.25)
    ticks = latencies[:: -(-len(latencies) // _MAX_TICKS)]
    axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    limits = (0.9 * latencies[0] or -lowest / 8, 1.1 * latencies[-1])
    axes.set(xlabel=f"latency of a {latency_unit(results)}, ms", ylabel=label, xlim=limits)
    if legend:
        _legend(axes, lines)
    return axes.yaxis


@contextmanager
def _chart(size: tuple[float, float]) -> Iterator[tuple[Axes, io.StringIO]]:
    with drawing(size) as (figure, svg):
        yield figure.subplots(), svg


def _legend(axes: Axes, lines: Mapping[str, Line2D]) -> None:
    names = map(_wrapped, lines)
    axes.legend(lines.values(), names, loc="center left", bbox_to_anchor=(1.01, 0.5), labelspacing=0.9)


def _line_style(index: int, conditions: list[ConditionSummary]) -> Json:
    style = {"color": COLORS[index % len(COLORS)], "marker": _MARKERS[index % len(_MARKERS)], "markersize": 4}
    return style | ({"marker": "", "linestyle": "--"} if conditions[0]["decoding"] == "draft" else {})


def _by_mode(results: Results) -> dict[str, list[ConditionSummary]]:
    modes = defaultdict(list)
    for condition in results["conditions"]:
        modes[condition["mode"]].append(condition)
    return modes


def _latencies(results: Results) -> list[float]:
    return sorted(set(map(latency_of, results["conditions"])))


def _fit(results: Results, size: tuple[float, float]) -> tuple[float, float]:
    return size[0], 1.0 + 0.45 * len(_by_mode(results))


def _wrapped(name: str) -> str:
    return textwrap.fill(printable(name), 24, max_lines=3, placeholder="...")
