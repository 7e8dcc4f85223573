"""`sweepfit check`: audit results, ours or another tool's."""

from sweepfit.results.audit import audit
from sweepfit.results.load import Paths, load_points
from sweepfit.results.schema import Point
from sweepfit.results.sweeps import load_of, summary, sweeps
from sweepfit.results.values import with_all_columns


def check(
    paths: Paths,
    *,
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
    """The audited points. The other arguments fill in what a file does not say. Nothing is written."""
    points = with_all_columns(audit(load_points(**locals())))
    for sweep in sweeps(points):
        about = summary(sweep)
        for point in sweep:
            point.extra |= {"shape": _shape(point, about["knee"])} | {
                key: about[key] for key in ("knee", "highest_trusted")
            }
    return points


def _shape(point: Point, knee: float | None) -> str | None:
    """Where the point lies on its sweep's curve."""
    if not point["valid"] or not load_of(point):
        return None
    if any(flag["code"] == "collapse" for flag in point["flags"]):
        return "collapse"
    return "rising" if not knee or load_of(point) < knee else "knee" if load_of(point) == knee else "plateau"
