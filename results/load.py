"""Points from wherever they are: results folders, Parquet, CSV, DataFrames, and other tools' files."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sweepfit.common.errors import InputError
from sweepfit.common.values import is_file
from sweepfit.configs.labels import Labels
from sweepfit.results import store
from sweepfit.results.grouping import keep_runs_apart, name_sweeps
from sweepfit.results.identity import digest, distinct, imported_id
from sweepfit.results.importers import inference_perf, read_file, table
from sweepfit.results.importers.fields import UnknownFormat
from sweepfit.results.importers.proof import recount
from sweepfit.results.importers.run import Run
from sweepfit.results.labelling import add_setup, fill_in, settle_labels, warn_of_unused
from sweepfit.results.point import Point
from sweepfit.results.table import FRAME, frame_rows, is_frame
from sweepfit.results.values import checked

MAX_FILES = 20_000
_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".log", ".out", ".md")
_STAGE = "stage_0_lifecycle_metrics.json"
_WHAT_TO_GIVE = "Give a results folder, a CSV, a benchmark tool's output or a DataFrame."


def load_points(
    paths: object,
    *,
    time_unit: str | None = None,
    rate: float | None = None,
    visit: Callable[[Path, Point], None] | None = None,
    skip: Callable[[InputError], None] | None = None,
    as_repeats: bool = False,
    **columns: Any,
) -> list[Point]:
    """From a path, a DataFrame or a list of them. Every point has a `point_id` and a `sweep_id`, and none is audited.

    `columns`, such as gpu="H100", are for the points that lack them. `time_unit` is for a table that has none.
    `visit` is called with each point and the file that it is in. `as_repeats` joins several runs of one sweep.
    With `skip`, the error of a bad file or an empty folder goes to it, and is raised only if no file is good.
    """
    if rate and columns.get("concurrency"):
        raise InputError("concurrency is a closed loop, and rate an open one. Give one of them.", "rate")
    labels = checked(
        columns | ({"load_mode": "burst"} if rate == math.inf else {"request_rate": rate}), "the arguments"
    )
    points: list[Point] = []
    files: dict[int, Path] = {}
    faults: list[InputError] = []
    for source in sources_of(paths):
        before = len(points), len(faults)
        in_folder = not is_frame(source) and os.path.isdir(source)  # noqa: PTH112 (Path.is_dir raises on a long name)
        for file in files_in(source) if in_folder else [FRAME if is_frame(source) else source]:
            try:
                found = _points(_read(file if in_folder else source, time_unit, in_folder), labels, file)
            except InputError as error:
                if not (skip and is_file(file)):
                    raise
                found, faults = [], [*faults, error]
                skip(error)
            for point in found:
                points.append(point)
                files[id(point)] = Path(point.origin or file)
                if visit:
                    visit(file, point)
        if (len(points), len(faults)) == before:
            faults.append(InputError(f"{source} holds no results. {_WHAT_TO_GIVE}"))
            if not skip:
                raise faults[-1]
            skip(faults[-1])
    if not points:
        raise faults[0] if faults else InputError(f"no path was given. {_WHAT_TO_GIVE}", "paths")
    points = distinct(points)
    if not as_repeats:
        keep_runs_apart(points, files)
    return name_sweeps(points)


def sources_of(paths: object) -> list[Any]:
    """Each a Path or a DataFrame."""
    if isinstance(paths, str | os.PathLike):
        return [Path(paths)]
    if is_frame(paths):
        return [paths]
    if not isinstance(paths, Iterable):
        raise InputError(f"cannot read results from a value of type {type(paths).__name__}. {_WHAT_TO_GIVE}", "paths")
    return [source for item in paths for source in sources_of(item)]


def _read(source: Any, time_unit: str | None, in_folder: bool) -> list[Run]:
    if is_frame(source):
        return table.from_rows(frame_rows(source), time_unit)
    try:
        return read_file(source, time_unit, in_folder)
    except UnknownFormat:
        if not in_folder or source.name == store.POINTS_FILE:
            raise
        return []


def files_in(path: Path) -> Iterator[Path]:
    """Those that may hold results."""
    seen = 0
    for folder, subfolders, names in os.walk(path):
        ours = store.POINTS_FILE in names
        subfolders[:] = [] if ours else sorted(name for name in subfolders if not name.startswith("."))
        if (seen := seen + 1 + len(names)) > MAX_FILES:
            raise InputError(f"{path} holds over {MAX_FILES:,} files. Give the folder that has the results.")
        wanted = [store.POINTS_FILE] if ours else [n for n in names if n.lower().endswith(_SUFFIXES) and n[0] != "."]
        if _STAGE in names:  # these pool all of inference-perf's stages, each of which has a file of its own
            wanted = [name for name in wanted if name not in (inference_perf.SUMMARY, inference_perf.REQUESTS)]
        yield from (file for name in sorted(wanted) if (file := Path(folder, name)).is_file())


def _points(runs: list[Run], labels: Labels, file: Path) -> list[Point]:
    points, seen = [], Counter[str]()
    given = labels.known()
    one_model = len({str(run.point.model) for run in runs}) == 1
    for number, run in enumerate(runs, 1):
        point = checked(run.point.known(), f"{file}, point {number}" if len(runs) > 1 else file)
        has_id = (point.point_id or "").replace("-", "").isalnum()
        seen[content := "" if has_id else digest(point)] += 1
        from_tool = point.source is not None and not (point.origin or point.point_id or point.sweep_id)
        if run.requests:
            try:
                point = checked(recount(point, run.requests, labels.output_tokens).known(), file)
            except (TypeError, ArithmeticError) as error:
                raise InputError(f"{file}: a request's record is broken. Give it as its tool wrote it.") from error
        fill_in(point, given)
        settle_labels(point, labels, from_tool and one_model)
        if not has_id:
            point.point_id, point.origin = imported_id(content, seen[content], point), point.origin or str(file)
        add_setup(point, run, labels)  # after the id, which must stay as version 0.1 made it
        points.append(point)
    if points:
        warn_of_unused(labels, points, file)
    return points
