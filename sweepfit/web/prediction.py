"""The Predict view: a deployment at one load and along a curve, with the user's measurements of it."""

from collections.abc import Mapping
from typing import Any

from sweepfit.commands.predict import predict
from sweepfit.common.errors import InputError
from sweepfit.predict.calibration.file import Calibration, Curve
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.rows import WORKLOAD
from sweepfit.results.schema import Point
from sweepfit.results.sweeps import is_open, load_of, sweeps, title
from sweepfit.web.findings import predictions, shown_point
from sweepfit.web.forms import arguments
from sweepfit.web.runs import Run, hardware

USERS = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512]
SHARES_OF_CAPACITY = [0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95]
# A measured sweep is drawn on a curve whose lengths and hit rate are this near to its own.
SAME_WORKLOAD = 0.05


def prediction(given: dict[str, Any], calibration: Calibration, run: Run | None) -> dict[str, Any]:
    flag, axis = ("rate", "request_rate") if "rate" in given else ("concurrency", "concurrency")
    regressions = _regressions(given, calibration)
    for name in (name for name in ("model", "gpu") if name not in given and not regressions):
        raise InputError(f"name the {name}.", name)
    asked = dict(given) if regressions else arguments(given)
    asked[flag] = [asked[flag]]
    [row] = predict(**asked, calibration=calibration)
    if regressions:
        loads = [
            load for curve in regressions if curve.axis == axis and _alike(curve.labels, row) for load in curve.levels
        ]
    else:
        loads = [share * row["capacity_req_s"] for share in SHARES_OF_CAPACITY] if flag == "rate" else list(USERS)
    asked[flag] = sorted({*loads, row[axis]})
    rows = predict(**asked, calibration=calibration, tails=False)
    found: list[list[Point]] = []
    if run and regressions:
        fitted = {curve.labels.get("sweep_id") for curve in regressions}
        found = sweeps(point for point in run.points if point["sweep_id"] in fitted)
    elif run:
        found = run.by_hardware.get(hardware(deployment_of(asked)), [])
    return {
        "row": row,
        "axis": axis,
        "curve": [{axis: one[axis]} | predictions(one) for one in rows if one.get("stable", True)],
        "measured": [
            {"name": f"Measured: {title(sweep)}", "points": list(map(shown_point, sorted(sweep, key=load_of)))}
            for sweep in found
            if is_open(sweep[0]) == (flag == "rate") and _alike(sweep[0], row)
        ],
    }


def own_example(calibration: Calibration) -> dict[str, str] | None:
    """The form, filled in with something that the user measured."""
    if calibration.measured:
        first = calibration.measured[0]
        point = first.labels | first.points[len(first.points) // 8]
        names = ["model", "gpu", "tp", "pp", "weight_dtype", "kv_dtype", *WORKLOAD]
    elif calibration.curves:
        curve = calibration.curves[0]
        point, names = curve.labels | {curve.axis: curve.levels[len(curve.levels) // 2]}, ["model", "gpu", *WORKLOAD]
    else:
        return None
    typed = {name: point.get(name) for name in names}
    typed |= {"demand": load_of(point), "demand_unit": "rate" if is_open(point) else "concurrency"}
    return {name: value if isinstance(value, str) else f"{value:.6g}" for name, value in typed.items() if value}


def _regressions(given: Mapping[str, Any], calibration: Calibration) -> list[Curve]:
    """The calibration's curves for a model or device with no description, if the form names it as they do."""
    named = [c for c in calibration.curves if all(given.get(name) == c.labels.get(name) for name in ("model", "gpu"))]
    # With any other setting no curve would match, and `predict` would look for the model in files and on the Hub.
    for name in sorted(given.keys() - {"model", "gpu", "concurrency", "rate", *WORKLOAD}) if named else ():
        raise InputError("this deployment has no description, so only what was measured can be asked. Clear it.", name)
    return named


def _alike(measured: Mapping[str, Any], row: Mapping[str, Any]) -> bool:
    pairs = ((measured.get(name) or 0, row.get(name) or 0) for name in WORKLOAD)
    return all(abs(theirs - ours) <= SAME_WORKLOAD * max(ours, 1) for theirs, ours in pairs)
