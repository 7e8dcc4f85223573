"""A results folder: `points.parquet`, and a file under `requests/` for each point."""

import fcntl
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.files import remove_stale_drafts, replacing, write_error
from sweepfit.results.point import Point
from sweepfit.results.request import Request
from sweepfit.results.schema import FORMAT_VERSION, POINTS, REQUESTS

POINTS_FILE = "points.parquet"
# The newest points of `watch`, which saves too often to write them all. They count as part of POINTS_FILE.
RECENT_FILE = "recent.parquet"
# Requests are written and read in groups of about this many chunks, which bounds the memory.
GROUP_CHUNKS = 100_000
_REQUESTS_NAME = re.compile(r"[0-9a-f]{12}-[cr].+-\d+\.parquet")
# Our hidden files, which a killed process leaves: staged requests, and the drafts of `replacing`.
_STAGED = "requests/.????????????-[cr]*.staged"
_DRAFTS = (f".{POINTS_FILE}.*.tmp", f".{RECENT_FILE}.*.tmp", "requests/.*????????????-[cr]*.tmp")


def requests_path(folder: Path, point_id: str) -> Path:
    if not point_id.replace("-", "").isalnum():
        raise InputError(f"{folder / POINTS_FILE} has a point_id that is not ours: {point_id[:40]!r}.")
    return folder / "requests" / f"{point_id}.parquet"


def read_table(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            return file.read(columns)
    except (OSError, pa.ArrowException) as error:
        reason = "there is no such file" if not path.exists() else "it is truncated, or is not a Parquet file"
        raise InputError(f"cannot read {path}: {reason}. Copy it again, or move it away and measure again.") from error


def read_points(path: Path) -> list[Point]:
    """The points of a results folder or of its Parquet file. A folder that has none yet gives none."""
    return [Point.from_row(row) for row in read_rows(path)]


def read_rows(path: Path) -> list[dict[str, Any]]:
    file = path / POINTS_FILE if path.is_dir() else path
    if file != path and not file.exists():
        return []
    recent = []
    if file.name == POINTS_FILE and (newest := file.with_name(RECENT_FILE)).exists():
        try:
            recent = _rows(read_table(newest))
        except InputError:
            if newest.exists():  # or else it has just been moved into the file that is read next
                raise
    rows = _rows(table := read_table(file))
    saved = {row.get("point_id") for row in rows} if recent else set()
    rows += [row for row in recent if row["point_id"] not in saved]
    versions = {str(row.get("format_version")).removesuffix(".0") for row in rows}
    if unknown := versions - {"None", str(FORMAT_VERSION)}:
        raise InputError(
            f"{file} has format version {max(unknown)[:20]}, and this sweepfit reads {FORMAT_VERSION}. Upgrade it."
        )
    if {"point_id", "sweep_id", "valid", "flags"} <= set(table.column_names):
        if file.name == POINTS_FILE:
            with suppress(OSError):  # a folder that is read-only still reads
                _adopt_staged(file.parent, rows)
    elif file != path:
        raise InputError(f"{file} was not written by sweepfit. Choose another --out.")
    return rows


def _rows(table: pa.Table) -> list[dict[str, Any]]:
    """Of our own points, without the columns that are all blank: half of them, in thousands of windows."""
    ours = "point_id" in table.column_names
    blank = [name for name in table.column_names if ours and table[name].null_count == len(table)]
    rows: list[dict[str, Any]] = table.drop_columns([name for name in blank if name != "point_id"]).to_pylist()
    return rows


def damaged_requests(folder: Path, point: Point) -> str | None:
    """What is wrong with the requests file of a point that was measured into `folder`, as a clause, if anything is."""
    if point.source != "sweepfit" or point.origin or not point.point_id or point.mean_in_flight is None:
        return None
    path = requests_path(folder, point.point_id)
    fault = _mismatch(path, point)
    return fault and f"{path} {fault}"


def _mismatch(path: Path, point: Point) -> str | None:
    """None if these requests gave the point: its date (which older files lack), tokens and time in flight agree."""
    start_s, duration_s = point.warmup_s or 0.0, point.duration_s or 0.0
    try:
        with pq.ParquetFile(path) as file:
            table = file.read(["scheduled_s", "end_s", "output_tokens"], use_threads=False)
        due_s, end_s, tokens = (column.to_numpy() for column in table.columns)
        in_flight_s = np.ptp(np.clip([due_s, end_s], start_s, start_s + duration_s), axis=0).sum()
    except (OSError, ValueError, TypeError, pa.ArrowException):
        return "is cut short or damaged" if path.exists() else "is missing"
    agrees = (
        (table.schema.metadata or {}).get(b"date") in (None, str(point.date).encode())
        and point.client_output_tokens in (None, tokens.sum())
        and math.isclose(in_flight_s, (point.mean_in_flight or 0.0) * duration_s)
    )
    return None if agrees else "is of another measurement"


def write_points(folder: Path, points: Sequence[Point], name: str = POINTS_FILE) -> None:
    """Replaces the folder's points, all or nothing. Call it inside `locked`."""
    others = sorted({key for point in points for key in point.extra} - set(POINTS.names))  # a file's own columns
    schema = pa.schema([*POINTS, *((key, pa.array([point.extra.get(key) for point in points]).type) for key in others)])
    parts = (points[first : first + 1000] for first in range(0, len(points), 1000))  # as dicts, all would fill memory
    rows = ([point.as_row() | {"format_version": FORMAT_VERSION} for point in part] for part in parts)
    table = pa.Table.from_batches((pa.RecordBatch.from_pylist(part, schema) for part in rows), schema)
    with replacing(folder / name) as draft:
        pq.write_table(table, draft, compression="zstd")
    if name == POINTS_FILE:
        (folder / RECENT_FILE).unlink(missing_ok=True)


def write_requests(path: Path, point: Point, requests: Iterable[Request]) -> None:
    schema = REQUESTS.with_metadata({"format_version": str(FORMAT_VERSION), "date": str(point.date)})
    options = {"compression": "zstd", "use_dictionary": ["point_id", "outcome", "chunk_tokens.list.element"]}
    with replacing(path) as draft, pq.ParquetWriter(draft, schema, **options) as writer:
        group, chunks = [], 0
        for number, request in enumerate(requests):
            request.point_id, request.concurrency, request.request = point.point_id, point.concurrency, number
            group.append(vars(request))
            chunks += len(request.chunk_tokens) + len(schema)
            if chunks >= GROUP_CHUNKS:
                writer.write_table(pa.Table.from_pylist(group, schema))
                group, chunks = [], 0
        writer.write_table(pa.Table.from_pylist(group, schema))


@contextmanager
def staging(folder: Path, point_id: str) -> Iterator[Path]:
    """Yields a hidden place for a new measurement's requests. Write them there, and then write its point.

    Writing the point is the one step that decides. Until then the old point and its requests stand. After it the
    staged requests take their place: here, or at the next read if this process is killed.
    """
    path = requests_path(folder, point_id)
    names = [file.name for file in path.parent.glob("[!.]*")]
    if path.parent.is_file() or (names and not any(map(_REQUESTS_NAME.fullmatch, names))):
        raise InputError(f"{path.parent} was not written by sweepfit. Choose another --out.")
    try:
        yield path.with_name(f".{point_id}.staged")
    finally:
        _tidy(folder)


def _staged(folder: Path) -> dict[str, Path]:
    return {path.stem[1:]: path for path in folder.glob(_STAGED)}


def _adopt_staged(folder: Path, rows: list[dict[str, Any]]) -> None:
    """Puts in place the staged requests whose point is saved. Any process may, as the outcome is the same."""
    staged = _staged(folder)
    for row in rows:
        if (path := staged.get(str(row["point_id"]))) and not _mismatch(path, Point.from_row(row)):
            with suppress(FileNotFoundError):
                path.replace(requests_path(folder, row["point_id"]))


def _tidy(folder: Path, drafts: Sequence[Path] = ()) -> None:
    """Finishes or undoes a save that was interrupted. Only the holder of the lock may."""
    try:
        if staged := _staged(folder):
            _adopt_staged(folder, read_rows(folder))
        for path in [*staged.values(), *drafts]:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise write_error(folder, error) from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder and keeps other writers out. The system frees the lock if the process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise write_error(folder, error) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SweepfitError(f"another run is writing to {folder}. Wait for it, or choose another --out.") from None
        _tidy(folder, [draft for pattern in _DRAFTS for draft in folder.glob(pattern)])
        remove_stale_drafts(folder)
        yield
