"""What every command prints: data on stdout as a table, JSON or CSV, and messages on stderr."""

import csv
import json
import logging
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Annotated, Any

import typer

from sweepfit.common.records import plain

SOME_POINTS_INVALID = 3
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the answer.")]  # TRANSITION


def printable(text: str) -> str:
    """Text from a file or a server, without the control codes that a terminal would obey."""
    return _CONTROL.sub("?", text)


def say(message: str) -> None:
    """Progress and warnings."""
    print(printable(message), file=sys.stderr, flush=True)


class Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")


def print_line(text: str = "") -> None:
    print(printable(text))


def print_json(data: object) -> None:
    print(json.dumps(_finite(data), indent=2, default=str))


def print_csv(rows: Sequence[Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(row.get(name)) for name in columns] for row in rows)


def print_data(data: object, format: Format) -> bool:
    """Prints JSON or CSV. Returns False for a table, which each command lays out itself."""
    if format is Format.json:
        print_json(plain(data))
    elif format is Format.csv:
        print_csv(rows if isinstance(rows := plain(data), list) else [rows])
    return format is not Format.table


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never cut, whatever the terminal's width. Columns of numbers align right."""
    rows = list(rows)
    numeric = [any(isinstance(row[i], int | float) for row in rows) for i in range(len(header))]
    cells = [list(header), *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        padded = (t.rjust(w) if right else t.ljust(w) for t, w, right in zip(line, widths, numeric, strict=True))
        print_line("  ".join(padded).rstrip())


def cell(value: object) -> str:
    """A value for people: three significant digits, or all the whole ones."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and abs(value) < 100:
        return f"{value:.3g}"
    return f"{value:,.0f}" if isinstance(value, int | float) else str(value)


def _csv_cell(value: object) -> object:
    if isinstance(value, list | tuple | dict):
        return json.dumps(_finite(value), default=str)
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return _finite(value)


def _finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
