"""The text benchmark's two plots."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from vlachunk.files import atomic_file
from vlachunk.speculation.depth import DYNAMIC


def plot_pass_cost(costs: list[dict[str, Any]], title: str, path: Path) -> None:
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    for cost in costs:
        axes.plot(cost["tokens"], cost["ms"], marker="o", markersize=4, label=cost["decoder"])
    tokens, ms = costs[0]["tokens"], costs[0]["ms"]
    token_ms = ms[-1] / tokens[-1]
    knee = min(max(1, ms[0] / token_ms), tokens[-1])
    axes.plot([1, knee], [ms[0]] * 2, ":", color="grey", label="memory-bound: flat")
    axes.plot(
        [knee, tokens[-1]], [knee * token_ms, ms[-1]], "--", color="grey", label="compute-bound: linear"
    )
    axes.set(xlabel="new tokens in a pass", ylabel="ms", title=title)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    _finish(axes, [count for count in tokens if count.bit_count() == 1])
    _save(figure, path)


def plot_batches(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    panels: dict[str, dict[int | str, dict[int, float]]] = {}
    for row in rows:
        lines = panels.setdefault(f"{row['draft']}, on {row['prompts']}", {})
        lines.setdefault(row["depth"], {})[row["batch"]] = row["against_plain"]
    figure = Figure((3.6 * len(panels), 3.8), layout="constrained")
    figure.suptitle(title)
    for axes, (name, lines) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.axhline(1, color="grey", linestyle=":")
        for depth, points in lines.items():
            style = {"color": "black", "linewidth": 2.5} if depth == DYNAMIC else {"linewidth": 1}
            axes.plot(
                list(points), list(points.values()), marker="o", markersize=4, label=f"depth {depth}", **style
            )
        axes.set(xlabel="batch size", ylabel="speed-up over plain decoding", title=name, ylim=(0, None))
        _finish(axes, list(points))
    _save(figure, path)


def _finish(axes: Any, ticks: list[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _save(figure: Figure, path: Path) -> None:
    with atomic_file(path) as staging:
        figure.savefig(staging, dpi=100)
