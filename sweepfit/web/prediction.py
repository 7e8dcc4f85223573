"""The Predict view: each GPU at one load and along a curve, with the user's measurements of it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from sweepfit.commands.predict import Answer, PredictOptions, predict, priced
from sweepfit.common.errors import InputError
from sweepfit.configs.labels import Labels
from sweepfit.configs.prices import load_prices
from sweepfit.predict.calibration.file import Calibration, Curve, Measured
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import MAX_RATE, MAX_USERS, MIN_RATE, WORKLOAD
from sweepfit.predict.prediction import Prediction
from sweepfit.results.point import Point
from sweepfit.results.sweeps import is_open, load_of, sweeps, title
from sweepfit.web.forms import arguments, find_gpu
from sweepfit.web.runs import Run, hardware
from sweepfit.web.shown import Shown, shown_point, shown_prediction

USERS = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512]
SHARES_OF_CAPACITY = [0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95]
AROUND_CLIFF = [0.5, 0.7, 0.85, 1, 1.15, 1.3, 1.5, 1.8, 2.3, 3]
# A measured sweep is drawn on a curve whose lengths and hit rate are this near to its own.
SAME_WORKLOAD = 0.05


def prediction(given: dict[str, Any], calibration: Calibration, run: Run | None, full: bool) -> Shown:
    """`rows` are the command's, priced. Unless `full`, there are no percentiles, and only a curve that is quick."""
    regressions = _regressions(given, calibration)
    names = given.get("model"), given.get("gpu")
    own = [one.labels for one in calibration.measured if one.stand_in and (one.labels.model, one.labels.gpu) == names]
    if (blank := [name for name in ("model", "gpu") if name not in given]) and not (regressions or own):
        raise InputError(f"name the {blank[0]}.", blank[0])
    load = {flag: [given[flag]] for flag in ("concurrency", "rate") if flag in given}
    options = PredictOptions.of(**(given if regressions or own else arguments(given)) | load)
    options = options.model_copy(update={"calibration": calibration, "tails": None if full else False})
    answers, prices = predict(options), load_prices(options.prices)
    # A trace is answered at its mean rate, and then at its peak.
    gpus = list(map(_gpu_name, answers))
    by_gpu = {name: one for name, one in zip(gpus, answers, strict=True) if isinstance(one.prediction, Prediction)}
    if not by_gpu:
        raise InputError(str(answers[0].as_row()["error"]), "gpu")
    first = next(iter(by_gpu.values()))
    # A rate of conversations has no steady state past the cliff, and so cannot show it.
    by_users = bool(options.concurrency or first.labels.turns)
    flag, axis = ("concurrency", "concurrency") if by_users else ("rate", "request_rate")

    def curve(answer: Answer) -> Iterator[Shown]:
        alike = [one for one in regressions if one.axis == axis and _alike(one.labels, answer.labels)]
        loads = [load_of(answer.labels), *(load for one in alike for load in one.levels)] if alike else _loads(answer)
        along = {"rate": (), flag: sorted(set(loads)), "tails": False, "gpu": answer.labels.gpu, "prices": None}
        for one in predict(options.model_copy(update=along)):
            if isinstance(one.prediction, Prediction) and one.prediction.stable is not False:
                cost = priced(one, options, prices).cost
                yield {axis: load_of(one.labels)} | shown_prediction(one.prediction) | (cost.as_row() if cost else {})

    def measured(answer: Answer) -> Iterator[list[Point]]:
        found: list[list[Point]] = []
        if run and regressions:
            found = sweeps(point for point in run.points if point.sweep_id in {c.labels.sweep_id for c in regressions})
        elif run and own:
            found = sweeps(point for point in run.points if (point.model, point.gpu) == names)
        elif run:
            found = run.by_hardware.get(hardware(deployment_of(answer.labels)), [])
        return (one for one in found if is_open(one[0]) != by_users and _alike(one[0], answer.labels))

    def row(name: str, answer: Answer) -> Shown:
        unit = "conversations/s" if answer.labels.turns else "req/s"
        if gpus.count(name) > 1:
            unit += " at the peak" if answer is by_gpu.get(name) else " on average"
        return priced(answer, options, prices).as_row() | {"name": name, "load_unit": unit}

    is_quick = options.concurrency and len(answers) == 1 and not (options.trace or first.labels.turns)
    drawn = by_gpu if full or is_quick else {}
    return {
        "row": first.as_row(),
        "rows": list(map(row, gpus, answers)),
        "axis": axis,
        "asked": _users(first) if first.labels.turns else load_of(first.labels),
        "curves": [{"name": name, "curve": list(curve(answer))} for name, answer in drawn.items()],
        "measured": [
            {"name": f"Measured: {title(sweep)}", "points": list(map(shown_point, sorted(sweep, key=load_of)))}
            for answer in drawn.values()
            for sweep in measured(answer)
        ],
    }


def around_cliff(users: float, cliff_users: float | None) -> list[int]:
    """Counts of users, from well below both to well above. They are closest together where the histories are lost."""
    cliff = cliff_users if cliff_users and cliff_users < math.inf else 2 * users
    near = [cliff * share for share in AROUND_CLIFF]
    powers = (2**power for power in range(20) if min(users, cliff) / 5 < 2**power < 2 * max(users, cliff))
    counts = [users, *near, *(count for count in powers if not 0.8 * near[0] < count < 1.2 * near[-1])]
    return sorted({min(max(round(count), 1), MAX_USERS) for count in counts})


def _users(answer: Answer) -> int | None:
    """In conversation, thinking ones included. For a rate, by Little's law."""
    row: dict[str, Any] = answer.as_row()
    if answer.labels.concurrency or not row["stable"]:
        return answer.labels.concurrency
    return max(1, round(float(row["pred_req_s"] * ((answer.labels.think_s or 0) + row["pred_e2e_mean_ms"] / 1000))))


def _loads(answer: Answer) -> list[float]:
    found, asked = answer.prediction, load_of(answer.labels)
    assert isinstance(found, Prediction)
    if answer.labels.turns:
        return [*around_cliff(_users(answer) or USERS[-1], found.cliff_users)]
    if capacity := found.capacity_req_s:
        return [asked, *(min(max(share * capacity, MIN_RATE), MAX_RATE) for share in SHARES_OF_CAPACITY)]
    return [asked, *USERS]


def _gpu_name(answer: Answer) -> str:
    """In full, unless it was typed with figures, or has no description."""
    gpu: object = answer.labels.gpu
    if isinstance(gpu, str) and "=" not in gpu:
        with suppress(InputError):
            gpu = find_gpu(gpu)
    return str(getattr(gpu, "name", gpu or "Predicted"))


def own_example(calibration: Calibration) -> dict[str, str] | None:
    """The form, filled in with something that the user measured."""
    if first := next(filter(_can_be_named, calibration.measured), None):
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


def _can_be_named(measured: Measured) -> bool:
    """The page reads no path, and fetches nothing unasked."""
    with suppress(InputError):
        return bool(measured.stand_in or arguments({"model": measured.labels.model, "gpu": measured.labels.gpu}))
    return False


def _regressions(given: Mapping[str, Any], calibration: Calibration) -> list[Curve]:
    """The calibration's curves for a model or device with no description, if the form names it as they do."""
    named = [c for c in calibration.curves if (c.labels.model, c.labels.gpu) == (given.get("model"), given.get("gpu"))]
    # With any other setting no curve would match, and `predict` would look for the model in files and on the Hub.
    if named and (others := given.keys() - {"model", "gpu", "concurrency", "rate", *WORKLOAD}):
        why = "this deployment has no description, so only what was measured can be asked. Clear it."
        raise InputError(why, min(others))
    return named


def _alike(measured: Labels, asked: Labels) -> bool:
    pairs = ((getattr(measured, name) or 0, getattr(asked, name) or 0) for name in WORKLOAD)
    return all(abs(theirs - ours) <= SAME_WORKLOAD * max(ours, 1) for theirs, ours in pairs)
