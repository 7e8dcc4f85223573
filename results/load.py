"""Points from wherever they are: results folders, Parquet, CSV, and other tools' files."""

import hashlib
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sweepfit.common.errors import InputError
from sweepfit.results import store
from sweepfit.results.audit.point_rules import MIN_OUTPUT_SHARE
from sweepfit.results.importers import inference_perf, read_file
from sweepfit.results.importers.fields import UnknownFormat
from sweepfit.results.importers.proof import recount
from sweepfit.results.point import Point as Record
from sweepfit.results.schema import Point
from sweepfit.results.sweeps import DEPLOYMENT, group, load_of, name_sweeps
from sweepfit.results.values import SPEEDS, TYPES, checked

Paths = str | Path | Iterable[str | Path]

MAX_FILES = 20_000
_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".log", ".out", ".md")
_STAGE = "stage_0_lifecycle_metrics.json"
_IDENTITY = (*DEPLOYMENT, "concurrency", "request_rate", "repeat", "failed")


def load_points(paths: Paths, *, time_unit: str | None = None, rate: float | None = None, **labels: Any) -> list[Point]:
    """Every point has a `point_id` and a `sweep_id`, and none is audited.

    `labels` are columns, such as gpu="H100", for the points that lack them. `time_unit` is for a CSV that has none.
    """
    if time_unit not in (None, "s", "ms"):
        raise InputError(f"the time unit is {time_unit!r}. Give s or ms.", "time_unit")
    labels = _checked_labels({"request_rate": rate} | labels)
    points: list[Point] = []
    for path in map(Path, [paths] if isinstance(paths, str | Path) else paths):
        found = [point for file in _files(path) for point in _read(file, time_unit, labels, given=file == path)]
        if not found:
            raise InputError(f"{path} holds no results. Give a results folder, a CSV or a benchmark tool's output.")
        points += found
    if not points:
        raise InputError("no path was given. Give a results folder, a CSV or a benchmark tool's output.", "paths")
    return [Record.from_row(point) for point in name_sweeps(distinct(points))]  # TRANSITION


def _checked_labels(labels: dict[str, Any]) -> Point:
    for name, value in labels.items():
        if isinstance(value, int | float) and not value > 0 and name not in ("cache_hit", "repeat", "seed"):
            raise InputError(f"{name} is {value:g}. Give a number above 0.", name)
    if labels.get("concurrency") and labels.get("request_rate"):
        raise InputError("concurrency is a closed loop, and rate an open one. Give one of them.", "rate")
    if labels.get("request_rate") == math.inf:
        labels = labels | {"request_rate": None, "load_mode": "burst"}
    return checked(labels, "the arguments")


def _files(path: Path) -> Iterator[Path]:
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        yield path
        return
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


def _read(path: Path, time_unit: str | None, labels: Point, given: bool) -> list[Point]:
    try:
        found = store.read_rows(path) if path.suffix == ".parquet" else read_file(path, time_unit)
    except UnknownFormat:
        if given:
            raise
        return []
    if path.suffix == ".parquet" and found and not found[0].keys() & SPEEDS:
        raise InputError(f"{path} has no throughput or latency. Give a results folder or its {store.POINTS_FILE}.")
    points, seen = [], Counter[str]()
    one_model = len({str(point.get("model")) for point in found}) == 1
    for index, raw in enumerate(found):
        requests = raw.pop("requests") if isinstance(raw.get("requests"), list) else None
        point = checked(raw, f"{path}, point {index + 1}" if len(found) > 1 else path)
        seen[content := digest(point)] += 1
        from_tool = "source" in point and not point.keys() & {"origin", "point_id", "sweep_id"}
        if requests:
            point = _recounted(point, requests, labels, path)
        point = _labelled(point, labels, from_tool and one_model)
        if not point.get("point_id", "").replace("-", "").isalnum():
            # The first part is the same whatever the labels, so that a second import can correct them.
            point["point_id"] = f"{content}x{seen[content]}-{digest(point)[:6]}"
            point.setdefault("origin", str(path))
        points.append(point)
    return points


def _recounted(point: Point, requests: list[Any], labels: Point, path: Path) -> Point:
    try:
        return checked(recount(point, requests, labels.get("output_tokens")), path)
    except (TypeError, KeyError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path}: a request's record is broken. Give the file as its tool wrote it.") from error


def _labelled(point: Point, labels: Point, from_tool: bool) -> Point:
    load = ("concurrency", "request_rate", "load_mode") if load_of(point) else ()
    labelled = {name: value for name, value in labels.items() if name not in load} | point
    # A tool knows the model only by its served name, and the output length only as it came out.
    if from_tool and "model" in labels:
        labelled["model"] = labels["model"]
    if from_tool and point.get("output_tokens", math.inf) < MIN_OUTPUT_SHARE * labels.get("output_tokens", 0):
        labelled["output_tokens"] = labels["output_tokens"]
    mode = labelled.get("load_mode", "").lower()
    if mode in ("offline_batch", "burst"):
        users = labelled.get("concurrency") or labelled.get("num_requests")
        return labelled | {
            "load_mode": "closed",
            "concurrency": users,
            "num_requests": point.get("num_requests", users),
        }
    if mode not in ("", "steady", "closed", "open"):
        raise InputError(f"a point's load_mode is {mode[:40]!r}. Give steady, closed or open.", "load_mode")
    if not mode and labelled.get("request_rate") and not labelled.get("concurrency"):
        mode = "open"
    elif not mode and from_tool and labelled.get("concurrency"):
        mode = "closed"
    return labelled | ({"load_mode": mode} if mode else {})


def measurement_of(point: Point) -> str:
    """The point's id, without the part that an import made of its labels."""
    return re.sub(r"^([0-9a-f]{12}x\d+)-.*", r"\1", point["point_id"])


def digest(point: Point, columns: Iterable[str] = TYPES.keys() - {"origin", "sweep_id", "format_version"}) -> str:
    known = sorted((name, point[name]) for name in columns if point.get(name) is not None)
    return hashlib.sha256(repr(known).encode()).hexdigest()[:12]


def conflict(a: Point, b: Point) -> bool:
    return any(a[name] != b[name] for name in _IDENTITY if None not in (a.get(name), b.get(name)))


def distinct(points: list[Point]) -> list[Point]:
    """Each measurement once, though it came in two copies of a file, or in two of a tool's formats."""
    unique = [copies[0] for copies in group(points, lambda point: (point["point_id"], digest(point, SPEEDS)))]
    dropped = set()
    for alike in group(unique, _fingerprint):
        fullest, *others = sorted(alike, key=lambda point: -sum(value is not None for value in point.values()))
        dropped |= {id(other) for other in others if _same_run(other, fullest)}
    return [point for point in unique if id(point) not in dropped]


def _fingerprint(point: Point) -> object:
    """Two runs never agree on both means to the two decimals that tools print, and on their throughput too."""
    ttft, tpot = point.get("ttft_mean_ms"), point.get("tpot_mean_ms")
    known = ttft and tpot and point.get("source") and point.get("output_tok_s")
    return (point["source"], f"{ttft:.2f} {tpot:.2f}") if known else id(point)


def _same_run(other: Point, fullest: Point) -> bool:
    """The fuller file may have shown failures that the other hides, and so have less throughput."""
    if other.get("origin") == fullest.get("origin"):
        return False
    if (
        fullest.get("outcomes")
        and not other.get("outcomes")
        and other.get("num_requests") == fullest.get("num_requests")
    ):
        return not conflict(other | {"failed": None}, fullest)
    return abs(other["output_tok_s"] - fullest["output_tok_s"]) < 0.01 and not conflict(other, fullest)
