"""`sweepfit check`: audit results, ours or another tool's."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from sweepfit.commands.shared import ResultFiles
from sweepfit.common.errors import InputError
from sweepfit.common.options import Option
from sweepfit.common.validation import AS_GIVEN
from sweepfit.predict.calibration.file import Calibration, load_calibration
from sweepfit.results.gate import thin_percentiles
from sweepfit.results.point import Flag, Point
from sweepfit.results.production.demand import iso, start_s
from sweepfit.results.production.drift import Drift, compare, drifts, verdict
from sweepfit.results.sweeps import group, load_of, summary, sweeps


class CheckOptions(ResultFiles):
    calibration: Annotated[Path | None, AS_GIVEN, Option("Say whether production has drifted from this one.")] = None


class Checked(NamedTuple):
    points: list[Point]
    drifts: list[Drift]
    verdicts: list[str]  # on drift, in words


def check(options: CheckOptions) -> list[Point]:
    """The audited points. Windows that have drifted from `calibration` get a warning `drift`. The other arguments fill
    in what a file does not say. Nothing is written."""
    return examine(options).points


def examine(options: CheckOptions) -> Checked:
    from sweepfit.results.audit import audit

    calibration = load_calibration(options.calibration) if options.calibration else None
    loaded = options.load(visit=_flag_requests_file)
    points = audit(loaded)
    for before, point in zip(loaded, points, strict=True):
        point.flags = [*(point.flags or ()), *(before.flags or ())]
    for sweep in sweeps(point for point in points if not point.from_production):
        about = summary(sweep)
        for point in sweep:
            point.extra |= {"shape": _shape(point, about.knee), "knee": about.knee}
            point.extra |= {"highest_trusted": about.highest_trusted, "few_samples": thin_percentiles(point)}
    return _against(points, calibration) if calibration else Checked(points, [], [])


def _against(points: list[Point], calibration: Calibration) -> Checked:
    if not (models := group((point for point in points if point.from_production), lambda point: point.model)):
        raise InputError("drift is judged on production windows, and these results hold none.", "calibration")
    checked, errors = Checked(points, [], []), []
    for windows in models:
        try:
            comparison = compare(windows, calibration)
        except InputError as error:
            errors.append(error)
            checked.verdicts.append(f"{windows[0].model}: Drift cannot be judged: {error}")
            continue
        checked.drifts.extend((found := drifts(comparison)) or ())
        checked.verdicts.append(f"{windows[0].model}: {verdict(comparison, found)}")
        for drift in found or ():
            flag = Flag("drift", "warning", str(drift), "the server or its traffic changed", "look why, and fit again")
            for window in comparison.windows:
                if window.replica in drift.replicas and iso(start_s(window)) >= drift.since:
                    window.flags = [*(window.flags or ()), flag]
    if len(errors) == len(models):
        raise errors[0]
    return checked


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
