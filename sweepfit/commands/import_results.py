"""`sweepfit import`: bring other tools' results into a results folder."""

from pathlib import Path

from sweepfit.results import store
from sweepfit.results.audit import audit
from sweepfit.results.load import Paths, conflict, digest, distinct, load_points, measurement_of
from sweepfit.results.schema import Point
from sweepfit.results.sweeps import group, name_sweeps
from sweepfit.results.values import SPEEDS, TYPES, with_all_columns


def import_results(
    paths: Paths,
    *,
    out: str | Path,
    model: str | None = None,
    gpu: str | None = None,
    tp: int | None = None,
    weight_dtype: str | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    time_unit: str | None = None,
) -> list[Point]:
    """Adds the files' points to the folder `out`, each once, and returns all of its points, audited."""
    incoming = load_points(**{name: value for name, value in locals().items() if name != "out"})
    folder = Path(out)
    with store.locked(folder):
        points = audit(
            name_sweeps(
                distinct(
                    _merged(
                        store.read_rows(folder),
                        [{n: v for n, v in p.as_row().items() if v is not None} for p in incoming],
                    )
                )
            )
        )
        store.write_points(folder, _one_type_to_a_column(points))
    return with_all_columns(points)


def _merged(stored: list[Point], incoming: list[Point]) -> list[Point]:
    """A point that was imported before takes the new labels, and keeps those that were not given again."""
    points = {point["point_id"]: {name: v for name, v in point.items() if v is not None} for point in stored}
    earlier = {measurement_of(alike[0]): alike for alike in group(points.values(), measurement_of)}
    for new in incoming:
        for old in earlier.get(measurement_of(new), ()):
            relabelled = measurement_of(new) != new["point_id"] and old.get("origin") == new.get("origin")
            same_speeds = measurement_of(new) != new["point_id"] or digest(old, SPEEDS) == digest(new, SPEEDS)
            if relabelled or (same_speeds and not conflict(old, new)):
                old |= new | {name: old[name] for name in ("point_id", "origin") if name in old}
                break
        else:
            if new["point_id"] in points:  # another run of the same level
                new["point_id"] += f"-{digest(new)[:6]}"
            points[new["point_id"]] = new
    return list(points.values())


def _one_type_to_a_column(points: list[Point]) -> list[Point]:
    """Parquet needs that of the users' own columns too."""
    extras = {name for point in points for name in point} - TYPES.keys()
    mixed = {name for name in extras if not all(isinstance(point.get(name), float | None) for point in points)}
    return [point | {name: str(point[name]) for name in mixed if point.get(name) is not None} for point in points]
