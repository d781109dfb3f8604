"""Plain-text tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from vlachunk.files import Json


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


def format_rows(rows: Sequence[Json], columns: Mapping[str, str]) -> str:
    """Format rows as a table. `columns` gives each heading a template, such as "{speed_up:.2f}x"."""
    return format_table(list(columns), [[cell.format_map(row) for cell in columns.values()] for row in rows])
