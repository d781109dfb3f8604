"""The report: one HTML file with its charts and videos inside, and no script."""

import base64
from importlib.resources import files
from pathlib import Path

import jinja2

from vlachunk.evaluation.journal import FIGURE, REPORT
from vlachunk.evaluation.report import charts, tables
from vlachunk.files import atomic_file

_MOST_ERRORS = 50


def write_report(results: tables.Results, folder: Path) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = environment.from_string(files(__package__).joinpath("page.html.jinja").read_text("utf-8"))
    figure, conditions = charts.success_chart(results), results["conditions"]
    names = [tables.condition_name(results, each) for each in conditions]
    page = template.render(
        results=results,
        policies=", ".join(results["policies"]),
        envs=", ".join(results["settings"]["env"]),
        time=tables.describe_time(results),
        names=names,
        percent=tables.percent,
        success_chart=figure,
        time_chart=charts.time_chart(results),
        age_chart=charts.age_chart(results),
        acceptance_chart=charts.acceptance_chart(results),
        conditions=tables.conditions_table(results),
        tasks=tables.tasks_table(results),
        slowest=tables.slowest_pass_table(results),
        comparisons=tables.comparisons_table(results),
        videos=[(video, (folder / video["file"]).read_bytes()) for video in results["videos"]],
        errors=[each for each in results["episodes"] if each["error"]][:_MOST_ERRORS],
        settings={
            key: _shown(value) for key, value in results["settings"].items() if value not in (None, {})
        },
    )
    for name, text in ((FIGURE, figure), (REPORT, page)):
        with atomic_file(folder / name) as staging:
            staging.write_text(text, "utf-8", errors="replace")


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    if isinstance(value, dict):
        return f"({'; '.join(f'{key}: {_shown(each)}' for key, each in value.items() if each is not None)})"
    return f"{value:g}" if isinstance(value, float) else str(value)
