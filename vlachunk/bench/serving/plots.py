"""The serving benchmark's plot: four figures against the number of robots."""

from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from vlachunk.evaluation.report.drawing import COLORS, drawing, write_text

_PANELS = {
    "chunks_per_s": "chunks a second, asking flat out",
    "first_action_ms": "median ms to the first action",
    "starved_percent": "starved ticks, %",
    "depth": "tokens drafted in a round",
}


def plot_load(rows: list[dict[str, Any]], path: Path) -> None:
    counts = sorted({row["robots"] for row in rows})
    with drawing((9, 6)) as (figure, svg):
        for axes, (key, label) in zip(figure.subplots(2, 2).flat, _PANELS.items(), strict=True):
            for color, (server, own) in zip(COLORS, groupby(rows, itemgetter("server")), strict=False):
                points = [(row["robots"], row[key]) for row in own if row[key] is not None]
                axes.plot(
                    [x for x, _ in points], [y for _, y in points], "o-", ms=4, color=color, label=server
                )
            axes.set_xscale("log", base=2)
            axes.set_xticks(counts, map(str, counts))
            axes.set(xlabel="robots", ylabel=label, ylim=(0, None))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    write_text(path, svg.getvalue())
