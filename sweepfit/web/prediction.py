"""The Predict view: a deployment at one load and along a curve, with the user's measurements of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from sweepfit.commands.predict import PredictOptions, predict
from sweepfit.common.errors import InputError
from sweepfit.configs.labels import Labels
from sweepfit.predict.calibration.file import Calibration, Curve
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import WORKLOAD
from sweepfit.predict.prediction import Prediction
from sweepfit.results.point import Point
from sweepfit.results.sweeps import is_open, load_of, sweeps, title
from sweepfit.web.forms import arguments
from sweepfit.web.runs import Run, hardware
from sweepfit.web.shown import Shown, shown_point, shown_prediction

USERS = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512]
SHARES_OF_CAPACITY = [0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95]
# A measured sweep is drawn on a curve whose lengths and hit rate are this near to its own.
SAME_WORKLOAD = 0.05


def prediction(given: dict[str, Any], calibration: Calibration, run: Run | None) -> Shown:
    flag, axis = ("rate", "request_rate") if "rate" in given else ("concurrency", "concurrency")
    regressions = _regressions(given, calibration)
    names = given.get("model"), given.get("gpu")
    own = [one.labels for one in calibration.measured if one.stand_in and (one.labels.model, one.labels.gpu) == names]
    for name in (name for name in ("model", "gpu") if name not in given and not (regressions or own)):
        raise InputError(f"name the {name}.", name)
    options = PredictOptions.of(**(given if regressions or own else arguments(given)) | {flag: [given[flag]]})
    [answer] = predict(options := options.model_copy(update={"calibration": calibration}))
    assert isinstance(answer.prediction, Prediction)
    loads: Sequence[float] = USERS
    found: list[list[Point]] = []
    if regressions:
        alike = [curve for curve in regressions if curve.axis == axis and _alike(curve.labels, answer.labels)]
        loads, fitted = [load for curve in alike for load in curve.levels], {c.labels.sweep_id for c in regressions}
        found = sweeps(point for point in run.points if point.sweep_id in fitted) if run else []
    else:
        if capacity := answer.prediction.capacity_req_s:
            loads = [share * capacity for share in SHARES_OF_CAPACITY]
        if run and own:
            found = sweeps(point for point in run.points if (point.model, point.gpu) == names)
        elif run:
            found = run.by_hardware.get(hardware(deployment_of(answer.labels)), [])
    along = predict(options.model_copy(update={flag: sorted({*loads, load_of(answer.labels)}), "tails": False}))
    stable = [one for one in along if isinstance(one.prediction, Prediction) and one.prediction.stable is not False]
    return {
        "row": answer.as_row(),
        "axis": axis,
        "curve": [{axis: load_of(one.labels)} | shown_prediction(one.prediction) for one in stable],
        "measured": [
            {"name": f"Measured: {title(sweep)}", "points": list(map(shown_point, sorted(sweep, key=load_of)))}
            for sweep in found
            if is_open(sweep[0]) == (flag == "rate") and _alike(sweep[0], answer.labels)
        ],
    }


def own_example(calibration: Calibration) -> dict[str, str] | None:
    """The form, filled in with something that the user measured."""
    if calibration.measured:
        first = calibration.measured[0]
        point = first.points[len(first.points) // 8] | first.labels
        names = ["model", "gpu", "tp", "pp", "weight_dtype", "kv_dtype", *WORKLOAD]
        typed = {name: getattr(point, name) for name in names} | {"demand": load_of(point)}
        typed["demand_unit"] = "rate" if is_open(point) else "concurrency"
    elif calibration.curves:
        curve = calibration.curves[0]
        typed = {name: getattr(curve.labels, name) for name in ("model", "gpu", *WORKLOAD)}
        typed |= {"demand": curve.levels[len(curve.levels) // 2], "demand_unit": curve.axis.removeprefix("request_")}
    else:
        return None
    return {name: value if isinstance(value, str) else f"{value:.6g}" for name, value in typed.items() if value}


def _regressions(given: Mapping[str, Any], calibration: Calibration) -> list[Curve]:
    """The calibration's curves for a model or device with no description, if the form names it as they do."""
    named = [c for c in calibration.curves if (c.labels.model, c.labels.gpu) == (given.get("model"), given.get("gpu"))]
    # With any other setting no curve would match, and `predict` would look for the model in files and on the Hub.
    for name in sorted(given.keys() - {"model", "gpu", "concurrency", "rate", *WORKLOAD}) if named else ():
        raise InputError("this deployment has no description, so only what was measured can be asked. Clear it.", name)
    return named


def _alike(measured: Labels, asked: Labels) -> bool:
    pairs = ((getattr(measured, name) or 0, getattr(asked, name) or 0) for name in WORKLOAD)
    return all(abs(theirs - ours) <= SAME_WORKLOAD * max(ours, 1) for theirs, ours in pairs)
