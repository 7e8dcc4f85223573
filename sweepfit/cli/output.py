"""What every command prints: data on stdout as a table, JSON or CSV, and messages on stderr."""

import csv
import json
import logging
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Any

from sweepfit.common.records import plain

SOME_POINTS_INVALID = 3
MAX_TABLE_ROWS = 1000  # rich lays out about a thousand rows a second
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FORMULA = re.compile(r"'*[=+\-@\t]")


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


def printable(text: str) -> str:
    """Text from a file or a server, without the control codes that a terminal would obey."""
    return _CONTROL.sub("?", text)


def say(message: str) -> None:
    """Progress and warnings. Having nowhere to put them is no reason to stop the work."""
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


class Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")


def print_line(text: str = "") -> None:
    print(printable(text))


def print_data(data: object, format: Format) -> bool:
    """Prints records as JSON or CSV. Returns False for a table, which each command lays out itself."""
    if format is Format.json:
        print(json.dumps(_finite(plain(data)), indent=2, default=str))
    elif format is Format.csv:
        _print_csv(rows if isinstance(rows := plain(data), list) else [rows])
    return format is not Format.table


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped, whatever the terminal's width. Columns of numbers align right."""
    from rich.console import Console
    from rich.table import Table

    rows, table = list(rows), Table(box=None, pad_edge=False)
    for index, heading in enumerate(header):
        numeric = any(isinstance(row[index], int | float) for row in rows)
        table.add_column(printable(heading), justify="right" if numeric else "left")
    for row in rows[:MAX_TABLE_ROWS]:
        table.add_row(*(printable(cell(value)) for value in row))
    console = Console(width=100_000, height=1, markup=False, emoji=False, highlight=False)
    for line in console.render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())
    if len(rows) > MAX_TABLE_ROWS:
        print(f"and {len(rows) - MAX_TABLE_ROWS:,} more rows: see --format csv")


def cell(value: object) -> str:
    """A value for people: three significant digits, or all the whole ones."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and abs(value) < 100:
        return f"{value:.3g}"
    return f"{value:,.0f}" if isinstance(value, int | float) else str(value)


def _print_csv(rows: Sequence[Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    for row in rows:
        writer.writerow([None if value is None else _csv_cell(value) for value in map(row.get, columns)])


def _csv_cell(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(_finite(value), default=str)
    if isinstance(value, str):
        # The apostrophe keeps a spreadsheet from running the text as a formula. Reading a table takes it off again.
        return printable(f"'{value}" if _FORMULA.match(value) else value)
    return _finite(value)


def _finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: None if item is None else _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
