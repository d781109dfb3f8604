"""The results' tables as CSV, with numbers as they are and not as a page shows them."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from vlachunk.evaluation.report.tables import Results

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def csv_tables(results: Results) -> dict[str, str]:
    """A table with no rows is empty text."""
    conditions = results["conditions"]
    named = [
        {"condition": index, "mode": each["mode"], "pass_ms": each["pass_ms"]}
        for index, each in enumerate(conditions)
    ]
    rows = {
        "conditions": [name | each | {"envs": {}} for name, each in zip(named, conditions, strict=True)],
        "tasks": [
            name | {"env": env} | success
            for name, each in zip(named, conditions, strict=True)
            for env, success in each["envs"].items()
        ],
        "comparisons": [
            {"baseline_mode": conditions[each["baseline"]]["mode"]} | named[each["other"]] | each
            for each in results["comparisons"]
        ],
        "slowest_pass": results["slowest_pass"],
        "episodes": [named[each["condition"]] | each for each in results["episodes"]],
    }
    return {name: _as_csv([_cells(row) for row in each]) if each else "" for name, each in rows.items()}


def _cells(row: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for key, value in row.items():
        if key.endswith("interval"):
            value = dict(zip(("low", "high"), value or (None, None), strict=True))
        if isinstance(value, Mapping):
            cells |= _cells(value, f"{prefix}{key}_")
        elif not isinstance(value, list):
            # A spreadsheet would run a user's name or instruction as a formula.
            is_formula = isinstance(value, str) and value.startswith(_FORMULA_STARTS)
            cells[prefix + key] = f"'{value}" if is_formula else value
    return cells


def _as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
