"""What every page shares: its template engine, and the look of its charts."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from vlachunk.files import atomic_file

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


@contextmanager
def drawing(size: tuple[float, float]) -> Iterator[tuple[Figure, io.StringIO]]:
    """A figure of so many inches, and the SVG that it becomes as the block ends."""
    svg = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure = Figure(size, layout="constrained")
        yield figure, svg
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def render(template: str, **values: Any) -> str:
    """`template` is a path under `vlachunk/evaluation`. Every value is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vlachunk.evaluation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template(template).render(**values)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as staging:
        staging.write_text(text, "utf-8", errors="replace", newline="")
