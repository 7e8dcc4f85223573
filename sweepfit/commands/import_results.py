"""`sweepfit import`: bring other tools' results into a results folder."""

from pathlib import Path
from typing import Annotated

from sweepfit.commands.shared import ResultFiles
from sweepfit.common.options import Option
from sweepfit.results.grouping import name_sweeps
from sweepfit.results.identity import merged
from sweepfit.results.point import Point


class ImportOptions(ResultFiles):
    out: Annotated[Path, Option("The results folder to add to.")]


def import_results(options: ImportOptions) -> list[Point]:
    """Adds the files' points to the folder `out`, each once, and returns all of its points, audited."""
    from sweepfit.results import store
    from sweepfit.results.audit import audit

    incoming = options.load(visit=_record_origin)
    with store.locked(options.out):
        stored = store.read_points(options.out)
        for point in stored:
            point.extra = {name: value for name, value in point.extra.items() if value is not None}
        points = audit(name_sweeps(merged(stored, incoming)))
        store.write_points(options.out, _one_type_to_a_column(points))
    return points


def _record_origin(file: Path, point: Point) -> None:
    """Also for our own measurements, whose requests stay where they are."""
    point.origin = point.origin or str(file)


def _one_type_to_a_column(points: list[Point]) -> list[Point]:
    """Parquet needs that of the users' own columns too."""
    text = {name for point in points for name, value in point.extra.items() if not isinstance(value, float)}
    return [
        point | Point(extra={name: str(point.extra[name]) for name in text & point.extra.keys()}) for point in points
    ]
