"""Reading a CSV file as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from sweepfit.common.errors import InputError
from sweepfit.common.files import read_text

MAX_MB = 50
MAX_ROWS = 200_000
MAX_COLUMNS = 1000
MAX_TITLE_ROWS = 50
LARGEST = 1e15

_BLANKS = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "n/a", "#n/a", "na", "<na>", "nan", "null", "none"}
_TOTALS = {"total", "totals", "grand total", "sum", "average"}
_TRUTHS = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}
# A number by its decimal mark. Thousands may be grouped with the other mark, a space or an apostrophe.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{group}\s'\u2019]\d{{3}})+|\d*)([{mark}]\d*)?(e[+-]?\d+)?", re.I
    )
    for mark, group in (".,", ",.")
}
_PLAIN_DECIMAL = re.compile(r"[0-9]{1,15}\.[0-9]{1,20}")
# `--format csv` puts an apostrophe before text that a spreadsheet would run as a formula.
_FORMULA_GUARD = re.compile(r"^'(?='*[=+\-@\t])")

Record = tuple[int, list[str]]  # a line number, and the cells that start there


class NoHeader(InputError):
    """No line of the file names a known column."""


@dataclass(frozen=True)
class Row:
    """A row's cells, under their `column_name`s. Each reader gives None for a blank cell or a missing column."""

    path: Path
    line: int
    cells: dict[str, str]
    decimal_mark: str | None = "."

    def error(self, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {message}")

    def text(self, column: str) -> str | None:
        cell = self.cells.get(column, "")
        return None if cell.lower() in _BLANKS else cell

    def number(self, column: str, minimum: float = 0, maximum: float = LARGEST) -> float | None:
        return self._number(column, minimum, maximum, self.decimal_mark)

    def integer(self, column: str, minimum: float = 0, maximum: float = LARGEST) -> int | None:
        # With nothing else to go by, the mark in a count such as 1,024 groups thousands.
        mark = self.decimal_mark or ("," if "." in self.cells.get(column, "") else ".")
        value = self._number(column, minimum, maximum, mark)
        if value is not None and not value.is_integer():
            raise self._wrong(column, "Give a whole number.")
        return None if value is None else int(value)

    def boolean(self, column: str) -> bool | None:
        cell = self.text(column)
        if cell is not None and cell.lower() not in _TRUTHS:
            raise self._wrong(column, "Give true or false.")
        return None if cell is None else _TRUTHS[cell.lower()]

    def _number(self, column: str, minimum: float, maximum: float, mark: str | None) -> float | None:
        cell = self.text(column)
        if cell is None:
            return None
        if mark == "." and _PLAIN_DECIMAL.fullmatch(cell) and minimum <= float(cell) <= maximum:
            return float(cell)  # the usual case, at a tenth of the cost
        share = maximum == 1 and cell.endswith("%")
        readings = _readings(cell.removesuffix("%") if share else cell.strip("$") if "usd" in column else cell)
        if not readings:
            raise self._wrong(column, "Give a finite number, with no unit.")
        if len(set(readings.values())) > 1 and mark is None:
            raise self._wrong(column, f"That is {readings['.']:g} or {readings[',']:g}: write the one that you mean.")
        value = readings.get(mark or ".", next(iter(readings.values()))) / (100 if share else 1)
        if not minimum <= value <= maximum:
            raise self._wrong(
                column, f"Give at least {minimum:g}." if value < minimum else f"Give at most {maximum:g}."
            )
        return value

    def _wrong(self, column: str, fix: str) -> InputError:
        return self.error(f"{column} is {self.cells[column][:40]!r}. {fix}")


def column_name(heading: str) -> str:
    """`Output tok/s` and `output_tok_s` are one column."""
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def read_rows(path: Path, columns: Collection[str]) -> list[Row]:
    """The rows below the header, which is the line that names the most of `columns`. Other columns are kept too."""
    return to_rows(path, *split_table(path, read_text(path, MAX_MB), columns))


def split_table(path: Path, text: str, columns: Collection[str]) -> tuple[list[Record], str]:
    """The records from the header on, and their delimiter."""
    best, header_line, delimiter = 0, 0, ","
    for candidate in ",;\t|":
        for line, cells in islice(_records(path, text[:1_000_000], candidate, strict=False), MAX_TITLE_ROWS):
            known = sum(name in columns for name in {column_name(cell[:200]) for cell in cells[:MAX_COLUMNS]})
            if known > best:
                best, header_line, delimiter = known, line, candidate
    if not best:
        cause = "has no header row" if text.strip() else "is empty"
        raise NoHeader(f"{path} {cause}. Give a CSV with columns such as {', '.join(islice(columns, 6))}.")
    records = list(islice(_records(path, text, delimiter, first_line=header_line), MAX_ROWS + 2))
    if len(records) > MAX_ROWS + 1 or len(records[0][1]) > MAX_COLUMNS:
        raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns. Split it.")
    return records, delimiter


def to_rows(path: Path, records: Sequence[Record], delimiter: str) -> list[Row]:
    (header_line, header), *body = records
    names = [column_name(heading) for heading in header]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{path}, line {header_line}: two columns are named {twice}. Remove or rename one.")
    mark = _decimal_mark(body, names, delimiter)
    rows = []
    for line, cells in body:
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under {len(names)} headings. "
                f"Put quotes around a value that holds {delimiter!r}."
            )
        is_note = len(names) > 2 and len(cells[0].split()) > 2 and not any(cells[1:])
        is_total = next(filter(None, cells)).lower().rstrip(":") in _TOTALS
        if cells != header and not is_note and not is_total:  # files that were joined repeat the header
            padded = zip(names, cells + [""] * len(names), strict=False)
            rows.append(Row(path, line, {name: cell for name, cell in padded if name}, mark))
    if not rows:
        raise InputError(f"{path} has a header and no rows. Add at least one.")
    return rows


def _records(path: Path, text: str, delimiter: str, first_line: int = 1, strict: bool = True) -> Iterator[Record]:
    """Without blank rows and comments."""
    reader = csv.reader(
        islice(io.StringIO(text), first_line - 1, None), delimiter=delimiter, skipinitialspace=True, strict=False
    )
    line, odd_quotes = first_line, strict and text.count('"') % 2
    try:
        for raw in reader:
            cells = [_FORMULA_GUARD.sub("", cell.strip().strip("\ufeff\u200b")) for cell in raw]
            if odd_quotes and raw and "\n" in raw[-1] and delimiter in raw[-1]:
                raise csv.Error("a quote is never closed")
            if any(cells) and not (cells[0].startswith(("# ", "```")) and line > first_line):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        if strict:
            raise InputError(f"{path}, line {line}: {error}. Check the quotes, or save it as CSV again.") from error


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes sense of it."""
    cell = unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-")
    return {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(",", "."))
        for mark, pattern in _NUMBER.items()
        if len(cell) < 100 and pattern.fullmatch(cell)
    }


def _decimal_mark(body: Sequence[Record], names: Sequence[str], delimiter: str) -> str | None:
    """The mark that the file's unambiguous numbers use, or None if 1,234 could be either."""
    marked = {
        cell
        for _, cells in body[:2000]
        for name, cell in zip(names, cells, strict=False)
        if ("." in cell or "," in cell) and not name.endswith(("version", "date", "model"))
    }
    readings = {cell: _readings(cell) for cell in marked}
    marks = {mark for values in readings.values() if len(values) == 1 for mark in values}
    if marks:
        return marks.pop() if len(marks) == 1 else None
    return "." if delimiter != ";" and not any("," in cell for cell in marked if readings[cell]) else None
