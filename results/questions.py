"""The rows that `predict --points` is asked about."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.tables import Row, read_rows
from sweepfit.configs.labels import Labels
from sweepfit.results.headings import DETAILS, NOMINAL_LENGTHS, Meaning, is_answer
from sweepfit.results.point import SPEEDS
from sweepfit.results.table import (
    KINDS,
    KnownHeadings,
    frame_rows,
    is_frame,
    own_value,
    record_rows,
    understood,
    value_of,
)

# The labels that bear on an answer. A bad value in any other column spoils nothing.
_ASKED = {field.name for field in fields(Labels)} - {"random_weights", "usd_per_gpu_hour", "repeat"}
# These are read as the column that they stand in for, also where the table has that one too.
_STAND_INS = dict.fromkeys(NOMINAL_LENGTHS, "input_tokens") | {"rate": "request_rate"}


class Question(NamedTuple):
    labels: Labels  # `extra` may hold NOMINAL_LENGTHS, DETAILS and the speeds of a row that was measured
    cells: dict[str, Any]  # the row, to echo beside its answer
    error: str | None = None  # why the row cannot be answered


def read_questions(source: Any) -> list[Question]:
    """From a CSV, a Parquet file, a results folder or a DataFrame. Earlier answers are dropped."""
    if is_frame(source):
        rows = frame_rows(source)
    elif not isinstance(source, str | Path):
        raise InputError(f"points is a {type(source).__name__}. Give a path or a DataFrame.", "points")
    elif Path(source).suffix == ".parquet" or Path(source).is_dir():
        return _from_parquet(Path(source))
    else:
        rows = read_rows(Path(source), KnownHeadings(("model", "gpu", "concurrency", "input_tokens", "output_tokens")))
    return _from_rows(rows)


def _from_parquet(path: Path) -> list[Question]:
    from sweepfit.results import store
    from sweepfit.results.load import load_points

    records = [] if path.is_dir() else store.read_rows(path)
    if records and not records[0].keys() & SPEEDS:  # questions alone, and no results
        return _from_rows(record_rows(path, list(records[0]), [list(record.values()) for record in records]))
    rows = [point.as_row() for point in load_points(path)]
    asked = [{name: value for name, value in row.items() if value is not None and not is_answer(name)} for row in rows]
    return [Question(_labels(cells), cells) for cells in asked]


def _from_rows(rows: list[Row]) -> list[Question]:
    meanings = understood(rows)
    return [_read(row, meanings) for row in rows]


def _read(row: Row, meanings: Mapping[str, Meaning]) -> Question:
    cells = {heading: own_value(row, heading) for heading in row.cells if not is_answer(heading)}
    values: dict[str, Any] = {name: row.text(name) for name in DETAILS}
    values |= {meaning.column: row.text(heading) for heading, meaning in meanings.items() if meaning.column in SPEEDS}
    errors = []
    for heading in list(cells):
        column = meanings[heading].column if heading in meanings else None
        if column in _ASKED or heading in _STAND_INS:
            name = heading if heading in _STAND_INS else column or heading
            try:
                # Under our name too, which shows how a synonym was read.
                values[name] = cells[name] = cells[heading] = value_of(row, heading, _STAND_INS.get(name, name))
            except InputError as error:
                errors.append(str(error))
        elif heading.endswith(("_ms", "_s", "_w")):
            with suppress(InputError):
                cells[heading] = row.number(heading)
    return Question(_labels(values), cells, errors[0] if errors else None)


def _labels(values: Mapping[str, Any]) -> Labels:
    labels = Labels(**{name: value for name, value in values.items() if name in _ASKED and name in KINDS})
    if labels.request_rate is None:
        labels.request_rate = values.get("rate")
    labels.extra = {
        name: values[name] for name in (*NOMINAL_LENGTHS, *DETAILS, *SPEEDS) if values.get(name) is not None
    }
    return labels
