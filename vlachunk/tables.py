"""Plain-text tables."""

from collections.abc import Iterable, Mapping, Sequence
from string import Formatter
from typing import NamedTuple, Self


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, rows: Iterable[Mapping[str, str]]) -> Self:
        """Build a table from rows that map headings to cells."""
        rows = list(rows)
        return cls(list(rows[0]) if rows else [], [list(row.values()) for row in rows])


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format a table, with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    padded = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
    return "\n".join(map("  ".join, padded))


def format_number(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def format_rows(rows: Iterable[Mapping[str, object]], columns: Mapping[str, str]) -> str:
    """Format rows as a table. `columns` gives each heading a template, such as "{speed_up:.2f}x"."""
    cells = [[_CellFormatter().vformat(template, (), row) for template in columns.values()] for row in rows]
    return format_table(list(columns), cells)


class _CellFormatter(Formatter):
    def format_field(self, value: object, format_spec: str) -> str:
        return "-" if value is None else format(value, format_spec)
