"""`sweepfit check`: audit results, ours or another tool's."""

from pathlib import Path
from typing import Literal

from sweepfit.commands.shared import ResultFiles
from sweepfit.results.point import Point
from sweepfit.results.sweeps import load_of, summary, sweeps


def check(options: ResultFiles) -> list[Point]:
    """The audited points. The other arguments fill in what a file does not say. Nothing is written."""
    from sweepfit.results.audit import audit

    loaded = options.load(visit=_flag_requests_file)
    points = audit(loaded)
    for before, point in zip(loaded, points, strict=True):
        point.flags = [*(point.flags or ()), *(before.flags or ())]
    for sweep in sweeps(points):
        about = summary(sweep)
        for point in sweep:
            point.extra |= {"shape": _shape(point, about.knee), "knee": about.knee}
            point.extra["highest_trusted"] = about.highest_trusted
    return points


def _flag_requests_file(file: Path, point: Point) -> None:
    """The audit reads no files, so this flag is added apart."""
    from sweepfit.results import store
    from sweepfit.results.audit.flags import flag

    if file.name == store.POINTS_FILE and (damage := store.damaged_requests(file.parent, point)):
        point.flags = [flag("requests_file", damage)]


def _shape(point: Point, knee: float | None) -> Literal["rising", "knee", "plateau", "collapse"] | None:
    """Where the point lies on its sweep's curve."""
    if not point.valid or not load_of(point):
        return None
    if point.flagged("collapse", "cache_cliff"):
        return "collapse"
    return "rising" if not knee or load_of(point) < knee else "knee" if load_of(point) == knee else "plateau"
