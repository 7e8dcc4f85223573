"""A table with a row for each point: our own column names, or headings that say what they hold and in what unit."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sweepfit.common.errors import InputError
from sweepfit.common.tables import NoHeader, Row, column_name, split_table, to_rows
from sweepfit.results import store
from sweepfit.results.headings import MS_PER, VERDICT, meaning_of
from sweepfit.results.importers.fields import UnknownFormat
from sweepfit.results.importers.run import Run
from sweepfit.results.point import COLUMNS, SPEEDS, Point
from sweepfit.results.table import KnownHeadings, own_value, record_rows, understood, value_of


def read_csv(path: Path, text: str, time_unit: str | None) -> list[Run]:
    try:
        records, delimiter = split_table(path, text, KnownHeadings(("concurrency", "output_tok_s", "ttft_mean_ms")))
    except NoHeader as error:
        raise UnknownFormat(f"{error} Or give a benchmark tool's own output.") from error
    _require_speed(path, map(column_name, records[0][1]))  # before its rows can be found fault with
    return from_rows(to_rows(path, records, delimiter), time_unit)


def read_parquet(path: Path, time_unit: str | None) -> list[Run]:
    records = store.read_rows(path)
    if records and "point_id" not in records[0]:
        return from_rows(record_rows(path, list(records[0]), [list(row.values()) for row in records]), time_unit)
    if records and "sweep_id" not in records[0]:
        _require_speed(path, records[0])
    return read_own(path, records)


def read_own(path: Path, records: Sequence[dict[str, Any]]) -> list[Run]:
    """Our own Parquet or `--format json`."""
    runs = []
    for record in records:
        columns = {name: value for name, value in record.items() if value is not None}
        extra = {name: columns.pop(name) for name in list(columns) if name not in COLUMNS}
        runs.append(Run(Point(**columns, extra=extra)))
    return runs


def read_calibration(path: Path, records: Sequence[dict[str, Any]]) -> list[Run]:
    """The points that a calibration was fitted to, so that a later model can be fitted to them too."""
    if not records[0].get("observations"):
        raise UnknownFormat(f"{path} is a calibration that holds no points. Give the results that it was fitted to.")
    return read_own(path, records[0]["observations"])


def from_rows(rows: Sequence[Row], time_unit: str | None) -> list[Run]:
    _require_speed(rows[0].path, rows[0].cells)
    meanings = understood(rows)
    columns = [(heading, meaning) for heading, meaning in meanings.items() if heading not in VERDICT]
    own = [heading for heading in rows[0].cells if heading not in meanings]
    runs = []
    for row in rows:
        point = Point(extra={heading: own_value(row, heading) for heading in own})
        for heading, (column, scale) in columns:
            if (value := value_of(row, heading, column)) is None:
                continue
            if not (scale := scale or MS_PER.get(time_unit or "")):
                raise InputError(
                    f"{row.path}: the column {heading} has no unit. "
                    "End its name in _ms or _s, or give --time-unit ms or --time-unit s to `import` or `check`."
                )
            setattr(point, column, value if scale == 1 else value * scale)
        runs.append(Run(point))
    return runs


def _require_speed(path: Path, headings: Iterable[str]) -> None:
    if not any(meaning and meaning.column in SPEEDS for meaning in map(meaning_of, headings)):
        raise UnknownFormat(
            f"{path} has no throughput or latency with a unit. Name one output_tok_s, req_s or ttft_mean_ms."
        )
