"""The report: one HTML file with its charts and videos inside, and no script."""

from pathlib import Path

from vlachunk.evaluation.journal import CHART_FILES, REPORT, TABLE_FILES
from vlachunk.evaluation.report import charts, tables
from vlachunk.evaluation.report.drawing import render, write_text
from vlachunk.evaluation.report.sheets import csv_tables

_MOST_ERRORS = 50


def write_report(results: tables.Results, folder: Path) -> None:
    """The page, and beside it its charts and tables as files."""
    drawn = {
        "success": charts.success_chart(results),
        "compute": charts.compute_chart(results),
        "time": charts.time_chart(results),
        "age": charts.age_chart(results),
        "roughness": charts.roughness_chart(results),
        "acceptance": charts.acceptance_chart(results),
    }
    names = [tables.condition_name(results, each) for each in results["conditions"]]
    page = render(
        "report/page.html.jinja",
        results=results,
        policies=", ".join(results["policies"]),
        envs=", ".join(results["settings"]["env"]),
        time=tables.describe_time(results),
        names=names,
        percent=tables.percent,
        charts=drawn,
        conditions=tables.conditions_table(results),
        compute=tables.compute_table(results),
        tasks=tables.tasks_table(results),
        slowest=tables.slowest_pass_table(results),
        comparisons=tables.comparisons_table(results),
        videos=[(video, (folder / video["file"]).read_bytes()) for video in results["videos"]],
        errors=[each for each in results["episodes"] if each["error"]][:_MOST_ERRORS],
        settings={
            key: _shown(value) for key, value in results["settings"].items() if value not in (None, {})
        },
    )
    files = {CHART_FILES[name]: svg for name, svg in drawn.items()}
    files |= {TABLE_FILES[name]: text for name, text in csv_tables(results).items()}
    for name, text in (files | {REPORT: page}).items():
        if text:
            write_text(folder / name, text)
        else:
            (folder / name).unlink(missing_ok=True)  # an earlier command's


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    if isinstance(value, dict):
        return f"({'; '.join(f'{key}: {_shown(each)}' for key, each in value.items() if each is not None)})"
    return f"{value:g}" if isinstance(value, float) else str(value)
