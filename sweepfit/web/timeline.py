"""A sample of one level's requests, small enough to draw."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sweepfit.common.errors import InputError
from sweepfit.results import store
from sweepfit.results.request import FAILURES
from sweepfit.results.sweeps import group

MAX_DRAWN = 200
_COLUMNS = ("request", "outcome", "error", "sent_s", "first_token_s", "last_token_s", "end_s")


class Timeline(NamedTuple):
    requests: list[dict[str, object]]  # as the page draws them
    total: int


def results_folders(paths: Iterable[Path]) -> list[Path]:
    """Those among or below `paths`."""
    files = (file for path in paths for file in (sorted(path.rglob(store.POINTS_FILE)) if path.is_dir() else [path]))
    return [file.parent for file in files if file.name == store.POINTS_FILE]


def requests_files(paths: Iterable[Path]) -> dict[str | None, list[Path]]:
    """By point_id, which two runs of one sweep share."""
    files = (file for folder in results_folders(paths) for file in folder.glob("requests/*.parquet") if file.is_file())
    return {same[0].stem: same for same in group(files, lambda file: file.stem)}


def timeline(path: Path) -> Timeline | None:
    """Raises InputError if the file is damaged."""
    table = store.read_table(path, _COLUMNS)
    if table.num_columns < len(_COLUMNS):
        raise InputError(f"{path} lacks the columns of a requests file.")
    table = table.sort_by("sent_s")
    failed = pc.is_in(table["outcome"], pa.array(list(FAILURES))).to_numpy()
    # A few failures among thousands of requests must not be sampled away.
    failures = evenly(np.flatnonzero(failed), max(MAX_DRAWN // 4, round(MAX_DRAWN * failed.sum() / max(1, len(table)))))
    chosen = np.union1d(failures, evenly(np.flatnonzero(~failed), MAX_DRAWN - len(failures)))
    requests = [
        {name: round(value, 4) if isinstance(value, float) else value for name, value in row.items()}
        | {"failed": row["outcome"] in FAILURES, "error": (row["error"] or FAILURES.get(row["outcome"], ""))[:200]}
        for row in table.take(chosen).to_pylist()
    ]
    return Timeline(requests, len(table)) if requests else None


def evenly(values: NDArray[Any], count: int) -> NDArray[Any]:
    """At most `count` of them, the first and the last included."""
    return values.take(np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(np.intp))
