"""A table with a row for each point or question, from a CSV or a DataFrame: its columns, and each cell's value."""

import json
import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

from sweepfit.common.errors import InputError
from sweepfit.common.tables import Row, column_name
from sweepfit.results.headings import KNOWN_EXTRAS, VERDICT, Meaning, is_answer, meaning_of
from sweepfit.results.point import COLUMNS

FRAME = Path("the DataFrame")  # its name in messages
_NAMED_AT_MOST = 20


class Kind(NamedTuple):
    """What a column holds."""

    type: type
    minimum: int = 0
    maximum: int = 0


def _kind(annotation: Any) -> Kind:
    known = get_args(annotation)[0]  # of `known | None`
    if not hasattr(known, "__metadata__"):
        return Kind(get_origin(known) or known)
    number, bounds = get_args(known)
    return Kind(number, bounds.ge, round(bounds.le or bounds.lt))


KINDS = {name: _kind(annotation) for name, annotation in COLUMNS.items()}


class KnownHeadings(tuple[str, ...]):
    """For `tables.split_table`: holds every heading that is understood, and lists a few as examples."""

    def __contains__(self, heading: object) -> bool:
        return meaning_of(str(heading)) is not None


@dataclass(frozen=True)
class RecordRow(Row):
    """A row whose values came typed. Its cells are their text, so that they are read just as a CSV's are."""

    values: dict[str, Any] = field(default_factory=dict)

    def error(self, message: str) -> InputError:
        return InputError(f"{self.path}, row {self.line}: {message}")


def is_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")  # whoever has a frame has imported it
    return pandas is not None and isinstance(value, pandas.DataFrame)


def frame_rows(frame: Any) -> list[Row]:
    if named_levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named_levels)  # as `groupby` leaves them
    values = frame.astype(object).where(frame.notna(), None)
    return record_rows(FRAME, list(frame.columns), values.to_numpy().tolist())


def record_rows(source: Path, headings: Sequence[object], records: Sequence[Sequence[Any]]) -> list[Row]:
    names = [column_name(str(heading)) for heading in headings]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"{source}: two columns are named {twice}. Remove or rename one.")
    rows: list[Row] = []
    for number, record in enumerate(records, 1):
        # NumPy's scalars and arrays become Python's.
        values = {name: v.tolist() if hasattr(v, "tolist") else v for name, v in zip(names, record, strict=True)}
        if any(value is not None for value in record):
            rows.append(RecordRow(source, number, {name: _text(v) for name, v in values.items()}, values=values))
    if not rows:
        raise InputError(f"{source} has no rows. Add at least one.")
    return rows


def _text(value: object) -> str:
    if isinstance(value, list):
        return json.dumps(value, default=str)
    return "" if value is None else str(value).strip()


def understood(rows: Sequence[Row]) -> Mapping[str, Meaning]:
    """What the headings mean. One warning names the rest. Of two that mean the same, ours wins, or else the first."""
    meanings: dict[str, Meaning] = {}
    read_from: dict[str, str] = {}
    ignored = []
    for heading in sorted(rows[0].cells, key=lambda heading: heading not in COLUMNS):
        if not (meaning := meaning_of(heading)):
            if heading not in (*KNOWN_EXTRAS, *VERDICT) and not is_answer(heading):
                ignored.append(heading[:60])
        elif meaning.column in read_from:
            ignored.append(f"{heading} (means the same as {read_from[meaning.column]}, which is read)")
        else:
            meanings[heading], read_from[meaning.column] = meaning, heading
    if ignored:
        more = f" and {len(ignored) - _NAMED_AT_MOST} more" if len(ignored) > _NAMED_AT_MOST else ""
        logging.getLogger(__name__).warning(
            f"{rows[0].path}: these columns are carried along and not read: {', '.join(ignored[:_NAMED_AT_MOST])}"
            f"{more}. If one is a setting or a figure, give it its name from docs/results.md."
        )
    return meanings


def own_value(row: Row, heading: str) -> Any:
    """A cell that is carried along."""
    return row.values[heading] if isinstance(row, RecordRow) else row.text(heading)


def value_of(row: Row, heading: str, column: str) -> Any:
    """The cell as `column` holds it, but still in the heading's unit. None if it is blank."""
    kind, cell = KINDS[column], row.text(heading)
    if cell is None or kind.type is str:
        return cell
    if column == "request_rate" and cell.lower() in ("inf", "infinity"):
        return None  # how vLLM's benchmark writes a closed loop
    if column == "concurrency" and row.text("load_mode") == "steady_batch":
        return round(row.number(heading, kind.minimum, kind.maximum) or 1)  # a batch's mean size
    if cell.isascii() and cell.isdigit() and len(cell) < 20 and kind.minimum <= int(cell) <= kind.maximum > 0:
        return kind.type(cell)  # the usual case, and a seed is too long to pass through a float
    if kind.type is float:
        return row.number(heading, kind.minimum, kind.maximum)
    if kind.type is int:
        return row.integer(heading, kind.minimum, kind.maximum)
    if kind.type is bool:
        return row.boolean(heading)
    try:
        return json.loads(cell) if cell[0] == "[" else [float(word) for word in cell.split()]
    except (ValueError, RecursionError):
        raise row.error(f"{heading} is {cell[:40]!r}. Give a list, as `check --format csv` writes it.") from None
