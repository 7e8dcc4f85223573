"""A results folder: `points.parquet`, and a file under `requests/` for each point."""

import fcntl
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.files import replacing, write_error
from sweepfit.results.point import Point
from sweepfit.results.schema import FORMAT_VERSION, POINTS, REQUESTS

POINTS_FILE = "points.parquet"
# Requests are written and read in groups of about this many chunks, which bounds the memory.
GROUP_CHUNKS = 100_000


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
    points: list[dict[str, Any]]
    if path.is_dir():
        points = read_rows(path / POINTS_FILE) if (path / POINTS_FILE).exists() else []
        if points and not points[0].keys() >= {"point_id", "sweep_id", "valid", "flags"}:
            raise InputError(f"{path / POINTS_FILE} was not written by sweepfit. Choose another --out.")
        return points
    points = read_table(path).to_pylist()
    versions = {str(point.get("format_version")).removesuffix(".0") for point in points}
    if unknown := versions - {"None", str(FORMAT_VERSION)}:
        raise InputError(
            f"{path} has format version {max(unknown)[:20]}, and this sweepfit reads {FORMAT_VERSION}. Upgrade it."
        )
    return points


def damaged_requests(folder: Path, point: Point) -> str | None:
    """What is wrong with the requests file of a point that was measured into `folder`, as a clause, if anything is."""
    if point.source != "sweepfit" or not point.point_id or point.origin:
        return None
    path = requests_path(folder, point.point_id)
    if not path.exists():
        return f"{path} is missing"
    try:
        return None if _gave(path, point) else f"{path} is of another measurement"
    except InputError:
        return f"{path} is cut short or damaged"


def _gave(path: Path, point: Point) -> bool:
    """Whether these requests gave the point. No two measurements share their time in flight, which is cheap to sum."""
    table = read_table(path, ["scheduled_s", "end_s"])
    if table.num_columns < 2:
        return False
    if point.warmup_s is None or point.duration_s is None or point.mean_in_flight is None:
        return True
    due_s, end_s = (np.clip(times_s.to_numpy(), point.warmup_s, point.warmup_s + point.duration_s) for times_s in table)
    return math.isclose((end_s - due_s).sum(), point.mean_in_flight * point.duration_s)


def write_points(folder: Path, points: Sequence[Point]) -> None:
    """Replaces the folder's points, all or nothing. Call it inside `locked`."""
    rows = [Point.from_row(point).as_row() for point in points]  # type: ignore[arg-type]  # TRANSITION
    others = sorted({name for row in rows for name in row} - set(POINTS.names))  # an imported file's own columns
    schema = pa.schema([*POINTS, *((name, pa.array([row.get(name) for row in rows]).type) for name in others)])
    table = pa.Table.from_pylist([row | {"format_version": FORMAT_VERSION} for row in rows], schema=schema)
    with replacing(folder / POINTS_FILE) as draft:
        pq.write_table(table, draft, compression="zstd")


def write_requests(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    schema = REQUESTS.with_metadata({"format_version": str(FORMAT_VERSION)})
    options = {"compression": "zstd", "use_dictionary": ["point_id", "outcome", "chunk_tokens.list.element"]}
    with replacing(path) as draft, pq.ParquetWriter(draft, schema, **options) as writer:
        group, chunks = [], 0
        for row in rows:
            group.append(row)
            chunks += len(row["chunk_tokens"]) + len(schema)
            if chunks >= GROUP_CHUNKS:
                writer.write_table(pa.Table.from_pylist(group, schema))
                group, chunks = [], 0
        writer.write_table(pa.Table.from_pylist(group, schema))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder and keeps other writers out. The system frees the lock if the process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise write_error(folder, error) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SweepfitError(f"another run is writing to {folder}. Wait for it, or choose another --out.") from None
        yield
