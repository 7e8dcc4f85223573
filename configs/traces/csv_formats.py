"""Azure's and BurstGPT's traces."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime
from itertools import islice
from operator import itemgetter
from pathlib import Path

from sweepfit.common.errors import InputError
from sweepfit.common.tables import LARGEST, Row, column_name, split_table, to_rows
from sweepfit.configs.conversations import MAX_TOKENS
from sweepfit.configs.traces.records import Line, Reading

_HEADINGS = {
    "Azure": ("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    "BurstGPT": ("Timestamp", "Request tokens", "Response tokens"),
}
_OPTIONAL = ("session_id", "elapsed_time")
_NAMES = ("timestamp", "context_tokens", "generated_tokens", "request_tokens", "response_tokens", *_OPTIONAL)
_SPELLINGS = {name.replace("_", joint): name for joint in ("_", "") for name in _NAMES}
_EPOCH, _EPOCH_UTC = datetime.fromisoformat("1970-01-01"), datetime.fromisoformat("1970-01-01T00:00Z")
_HEAD_CHARACTERS = 50_000


def read_csv(path: Path, text: str) -> Reading:
    """Plain rows are read directly. Any other goes to the table reader, which takes 50 times as long."""
    head = text[: text.find("\n", _HEAD_CHARACTERS) + 1 or None]
    ((header_line, headings), *body), delimiter = split_table(path, head, _SPELLINGS)
    names = [_SPELLINGS.get(name, name) for name in map(column_name, headings)]
    format = "BurstGPT" if {"request_tokens", "response_tokens"} & set(names) else "Azure"
    needed = [_SPELLINGS[column_name(heading)] for heading in _HEADINGS[format]]
    if missing := [heading for heading, name in zip(_HEADINGS[format], needed, strict=True) if name not in names]:
        known = ", or ".join(f"{', '.join(columns)} ({name})" for name, columns in _HEADINGS.items())
        raise InputError(f"{path}, line {header_line}: no column is named {missing[0]}. A trace needs {known}.")
    header = (header_line, names)
    first, *_ = to_rows(path, [header, *body], delimiter)
    filler = next(record for record in body if record[0] == first.line)  # as a table needs a row
    pick = itemgetter(*map(names.index, needed))
    session, elapsed = (names.index(name) if name in names else None for name in _OPTIONAL)
    time: Callable[[str], float] = _date_s if format == "Azure" else float
    plain = first.decimal_mark == "." or format == "Azure"
    lines: list[Line] = []
    for line, cells in _records(path, text, delimiter, header_line):
        try:
            stamp, prompt_cell, output_cell = pick(cells)
            at, prompt, output = time(stamp), int(prompt_cell), int(output_cell)
            answer_s = 0.0 if elapsed is None else float(cells[elapsed] or 0)
            in_range = 0 <= prompt <= MAX_TOKENS >= output >= 0 and 0 <= at <= LARGEST >= answer_s >= 0
            if plain and in_range and len(cells) == len(names):
                key = None if session is None else cells[session].strip() or None
                lines.append((at, prompt, output, (), key, answer_s, None))
                continue
        except (ValueError, IndexError):
            pass
        cells = [cell.strip().strip("\ufeff\u200b") for cell in cells]
        if any(cells) and cells != headings and not cells[0].startswith(("# ", "```")):
            rows = to_rows(path, [header, filler, (line, cells)], delimiter)[1:]
            lines += [_line(replace(row, decimal_mark=first.decimal_mark), format, needed) for row in rows]
    if format == "Azure":
        return Reading(format, lines)
    answered = [line for line in lines if line[2]]
    failed = len(lines) - len(answered)
    notes = [f"{failed:,} of its {len(lines):,} requests failed, with no response, and are left out."] * bool(failed)
    return Reading(format, answered, "s", notes=notes)


def _records(path: Path, text: str, delimiter: str, header_line: int) -> Iterator[tuple[int, list[str]]]:
    # In pieces, as all the lines at once would take several times the file's size.
    pieces = (piece[0].splitlines(keepends=True) for piece in re.finditer(r"(?s).{1,1000000}[^\n]*\n?", text))
    lines = islice((line for piece in pieces for line in piece), header_line, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield header_line + reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {header_line + reader.line_num}: {error}. Check the quotes.") from None


def _line(row: Row, format: str, names: list[str]) -> Line:
    prompt, output = (row.integer(name, 0, MAX_TOKENS) for name in names[1:])
    stamp = row.text("timestamp")
    if prompt is None or stamp is None or (output is None and format == "Azure"):
        raise row.error(f"a trace needs {', '.join(_HEADINGS[format])} in every row.")
    try:
        at = _date_s(stamp) if format == "Azure" else None
    except ValueError:
        raise row.error(f"TIMESTAMP is {stamp[:40]!r}. Write it as 2023-11-16 18:17:03.979.") from None
    at = row.number("timestamp", 0, 4e18) or 0.0 if at is None else at
    return at, prompt, output or 0, (), row.text("session_id"), row.number("elapsed_time") or 0.0, None


def _date_s(stamp: str) -> float:
    """A date with no zone is in UTC."""
    at = datetime.fromisoformat(stamp if "-" in stamp else "")  # digits alone would pass for a date
    return (at - (_EPOCH_UTC if at.tzinfo else _EPOCH)).total_seconds()
