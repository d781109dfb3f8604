"""Results for people: tables for the terminal and as CSV, and one HTML page with no script."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from vlachunk.evaluation import charts
from vlachunk.evaluation.charts import render
from vlachunk.evaluation.journal import CHART_FILES, REPORT, TABLE_FILES
from vlachunk.evaluation.results import Results, has_reward, latency_of, latency_unit
from vlachunk.files import Fields, Json, write_text
from vlachunk.tables import Table, format_number

_MAX_ERRORS = 50
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_report(results: Results, folder: Path) -> None:
    """Write the page, and its charts and tables as files beside it."""
    is_rough = results["roughness"]["p50"] is not None
    drawn = {
        "success": charts.success_chart(results),
        "max_reward": charts.reward_chart(results, "max_reward", "highest reward"),
        "sum_reward": charts.reward_chart(results, "sum_reward", "summed reward"),
        "compute": charts.compute_chart(results),
        "time": charts.band_chart(results, "seconds to success", "seconds_to_success"),
        "age": charts.band_chart(results, "observation age, ms", "observation_age_ms", ("p50", "p50", "p95")),
        "roughness": charts.band_chart(results, "roughness", "roughness") if is_rough else None,
        "acceptance": charts.acceptance_chart(results),
    }
    names = [condition_name(results, condition) for condition in results["conditions"]]
    page = render(
        "report.html.jinja",
        results=results,
        policies=", ".join(results["policies"]),
        envs=", ".join(results["settings"]["env"]),
        time=describe_time(results),
        names=names,
        percent=percent,
        charts=drawn,
        conditions=conditions_table(results),
        compute=compute_table(results),
        tasks=tasks_table(results),
        slowest=slowest_pass_table(results),
        comparisons=comparisons_table(results),
        videos=[(video, (folder / video["file"]).read_bytes()) for video in results["videos"]],
        errors=[episode for episode in results["episodes"] if episode["error"]][:_MAX_ERRORS],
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
        return f"({'; '.join(f'{key}: {_shown(item)}' for key, item in value.items() if item is not None)})"
    return f"{value:g}" if isinstance(value, float) else str(value)


def describe_time(results: Results) -> str:
    unit = latency_unit(results)
    if results["simulated"]:
        source = results["settings"].get("priced_as")
        compute = f". Compute is simulated too: each stage is priced as in {source}" if source else ""
        return f"Simulated time: physics runs on while each {unit} is charged its stated cost{compute}"
    slowed = any(map(latency_of, results["conditions"]))
    return f"Real time, with each {unit} slowed to its stated cost" if slowed else "Real time"


def conditions_table(results: Results) -> Table:
    rewards = ["avg_max_reward", "avg_sum_reward"] if has_reward(results) else []
    return Table.of(
        _success_cells(results, condition)
        | {
            "95% interval": describe_interval(condition["success_interval"]),
            **{name: format_number(condition[name], 3) for name in rewards},
            "roughness": "-" if (rough := condition["roughness"]["p50"]) is None else f"{rough:.3g}",
            "errors": str(condition["errors"]),
            "s to success": format_number(condition["seconds_to_success"]["p50"], 2),
            "latency p50/p99 ms": "/".join(
                format_number(condition["latency_ms"][p], 0) for p in ("p50", "p99")
            ),
            "obs. age ms": format_number(condition["observation_age_ms"]["mean"], 0),
            "starved": f"{condition['starved_ticks'] / condition['ticks']:.0%}"
            if condition["ticks"]
            else "-",
        }
        for condition in results["conditions"]
    )


def compute_table(results: Results) -> Table:
    """Tabulate the compute. There are no rows without a cost profile."""
    return Table.of(
        _success_cells(results, condition)
        | {
            "simulated compute, ms an action": f"{condition['compute_ms_per_action']:.3g}",
            "the draft drove": percent(condition["drafted_tick_share"]),
            "audits refused": f"{condition['refusals']}/{condition['audits']}"
            if condition["audits"]
            else "-",
        }
        for condition in results["conditions"]
        if condition["compute_ms_per_action"]
    )


def _success_cells(results: Results, condition: Json) -> dict[str, str]:
    return {"mode": condition["mode"], **_latency_cell(results, condition), "success": _count(condition)}


def _latency_cell(results: Results, condition: Json) -> dict[str, str]:
    return {f"{latency_unit(results)} ms": f"{latency_of(condition):.4g}"}


def tasks_table(results: Results) -> Table:
    """Tabulate success by task. There are no rows if there is one environment."""
    conditions = results["conditions"]
    envs = list(conditions[0]["envs"])
    rows = [[env, *(_count(condition["envs"][env]) for condition in conditions)] for env in envs]
    header = ["task", *(condition_name(results, condition) for condition in conditions)]
    return Table(header, rows if len(envs) > 1 else [])


def slowest_pass_table(results: Results) -> Table:
    """Tabulate only what the 95% intervals support."""
    unit = f"ms a {latency_unit(results)}"
    columns = {
        "above_ms": f"success is above 80% up to, {unit}",
        "below_ms": "is below 80% from",
        "crossing_ms": "crosses 80% at about",
    }
    falls = [fall for fall in results["slowest_pass"] if any(fall[key] is not None for key in columns)]
    shown = [key for key in columns if key == "above_ms" or any(fall[key] is not None for fall in falls)]
    rows = [
        [fall["mode"], *("-" if fall[key] is None else f"{fall[key]:.4g}" for key in shown)] for fall in falls
    ]
    return Table(["mode", *(columns[key] for key in shown)], rows)


def comparisons_table(results: Results) -> Table:
    modes = [condition["mode"] for condition in results["conditions"]]
    return Table.of(
        {
            "mode, against baseline": ", against ".join(
                modes[comparison[key]] for key in ("other", "baseline")
            ),
            **_latency_cell(results, results["conditions"][comparison["other"]]),
            "seeds": str(comparison["pairs"]),
            "gained": str(comparison["gained"]),
            "lost": str(comparison["lost"]),
            "change": percent(comparison["difference"], "+"),
            "95% interval": describe_interval(comparison["interval"], "+"),
            "p": f"{comparison['p_value']:.2g}",
            "same actions": str(comparison["same_actions"]),
        }
        for comparison in results["comparisons"]
        if comparison["pairs"]
    )


def condition_name(results: Results, condition: Json) -> str:
    if not any(map(latency_of, results["conditions"])):
        return condition["mode"]
    return f"{condition['mode']}, {latency_of(condition):.4g} ms a {latency_unit(results)}"


def _count(summary: Json) -> str:
    return f"{summary['successes']}/{summary['successes'] + summary['failures']}"


def percent(share: float, sign: str = "") -> str:
    """Format a share, with enough decimals that it reads as 0% or 100% only if it is."""
    decimals = next((count for count in range(5) if round(abs(share), count + 2) not in (0, 1)), 0)
    return f"{share:{sign}.{decimals}%}"


def describe_interval(ends: list[float] | None, sign: str = "") -> str:
    return " to ".join(percent(end, sign) for end in ends) if ends else "-"


def csv_tables(results: Results) -> dict[str, str]:
    """Return each table as CSV. A table with no rows is empty text."""
    conditions = results["conditions"]
    named = [
        {
            "condition": index,
            "mode": condition["mode"],
            "pass_ms": condition["pass_ms"],
            "chunk_ms": condition["chunk_ms"],
        }
        for index, condition in enumerate(conditions)
    ]
    rows = {
        "conditions": [
            name | condition | {"envs": {}} for name, condition in zip(named, conditions, strict=True)
        ],
        "tasks": [
            name | {"env": env} | success
            for name, condition in zip(named, conditions, strict=True)
            for env, success in condition["envs"].items()
        ],
        "comparisons": [
            {"baseline_mode": conditions[comparison["baseline"]]["mode"]}
            | named[comparison["other"]]
            | comparison
            for comparison in results["comparisons"]
        ],
        "slowest_pass": results["slowest_pass"],
        "episodes": [named[episode["condition"]] | episode for episode in results["episodes"]],
    }
    return {name: _as_csv([_cells(row) for row in table]) if table else "" for name, table in rows.items()}


def _cells(row: Json, prefix: str = "") -> Fields:
    cells: Fields = {}
    for key, value in row.items():
        if key.endswith("interval"):
            value = dict(zip(("low", "high"), value or (None, None), strict=True))
        if isinstance(value, dict):
            cells |= _cells(value, f"{prefix}{key}_")
        elif not isinstance(value, list):
            # A spreadsheet would run a user's name or instruction as a formula.
            is_formula = isinstance(value, str) and value.startswith(_FORMULA_STARTS)
            cells[prefix + key] = f"'{value}" if is_formula else value
    return cells


def _as_csv(rows: Sequence[Fields]) -> str:
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
