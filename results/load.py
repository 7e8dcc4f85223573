"""Points from wherever they are: results folders, Parquet, CSV, and other tools' files."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sweepfit.configs.errors import InputError
from sweepfit.configs.files import read_text
from sweepfit.results import store
from sweepfit.results.importers import table
from sweepfit.results.schema import Point
from sweepfit.results.sweeps import name_sweeps

MAX_MB = 500


def load_points(paths: str | Path | Iterable[str | Path], **labels: Any) -> list[Point]:
    """Every point has a `point_id` and a `sweep_id`. `labels`, such as gpu="H100", fill what a file lacks."""
    points: list[Point] = []
    for path in dict.fromkeys(map(Path, [paths] if isinstance(paths, str | Path) else paths)):
        if path.is_dir() or path.suffix == ".parquet":
            found = store.read_points(path)
        else:
            found = table.read(path, read_text(path, MAX_MB))
        if not found:
            raise InputError(f"{path} holds no points. Give a results folder or a result file.")
        for point in found:
            point["point_id"] = point.get("point_id") or hashlib.sha256(json.dumps(point).encode()).hexdigest()[:16]
            point |= {name: value for name, value in labels.items() if value is not None and point.get(name) is None}
            if point.get("load_mode") in ("offline_batch", "burst"):
                users = point.get("concurrency") or point.get("num_requests")
                point |= {
                    "load_mode": "closed",
                    "concurrency": users,
                    "num_requests": point.get("num_requests") or users,
                }
        points += found
    return name_sweeps(points)
