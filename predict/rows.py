"""Answers for the labels of points. A calibration fills in what they leave out, where it is clear."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.common.values import number
from sweepfit.configs.accelerators import load_accelerator
from sweepfit.configs.labels import Labels
from sweepfit.configs.models.lookup import load_model
from sweepfit.configs.models.spec import weight_format
from sweepfit.predict.answer import answers
from sweepfit.predict.calibration.file import Calibration, Curve
from sweepfit.predict.calibration.pooling import shape_name
from sweepfit.predict.deployment import HARDWARE, IDENTITY, SETTINGS, Deployment, deployment_of
from sweepfit.predict.load import WORKLOAD, Load, load_of
from sweepfit.predict.model.case import case_of
from sweepfit.predict.prediction import BASES, Estimate, Prediction, Unanswered

_UNSTATED = {"gpu_count": 1, "tp": 1, "pp": 1, "ep": 1, "dp": 1, "cache_hit": 0, "kv_dtype": "auto"}
_SWEPT = (*WORKLOAD, "load_mode", "max_num_seqs")  # what tells the curves of one deployment apart
_SAME_WORKLOAD = 0.05  # lengths and hit rates agree within this share
_LISTED = 4  # choices, in a message


def predict_rows(
    rows: Iterable[Labels],
    calibration: Calibration,
    tails: bool = False,
    describe: Callable[[Labels], Deployment] = deployment_of,
) -> list[Prediction | Unanswered]:
    """An answer for each row. The loads of one deployment are answered together, which is faster."""
    found: dict[int, Prediction | Unanswered] = {}
    loads: dict[Deployment, dict[int, Load]] = defaultdict(dict)
    usual_spread = cache(calibration.usual_spread)
    for index, row in enumerate(rows):
        try:
            if curve := find_curve(row, calibration):
                found[index] = _from_curve(curve, row)
                continue
            if not (row.model and (row.gpu or row.sweep_id)):
                row = implied(row, calibration) | select(row, Labels.__dataclass_fields__)
            stand_in = find_stand_in(row, calibration)
            deployment, load = stand_in or describe(row), load_of(row)
            ran = row.source if stand_in else deployment.measured
            if not (ran or load.spread or row.extra.get("lengths")):
                usual = usual_spread(deployment)
                load = replace(load, spread=usual.output, input_spread=usual.input)
            if load.shared_tokens == np.inf and (seen := calibration.find(deployment)) and seen.in_production:
                load = replace(load, shared_tokens=0)  # what is cached is each user's own, as it was in the fit
            case_of(calibration.settle(deployment)[0], load)  # one that does not fit must not fail the others
            loads[deployment][index] = load
        except InputError as error:
            found[index] = Unanswered(str(error), error.field)
    for deployment, own in loads.items():
        found.update(zip(own, answers(deployment, list(own.values()), calibration, tails), strict=True))
    return [found[index] for index in sorted(found)]


def select(labels: Labels, names: Iterable[str]) -> Labels:
    return Labels(**{name: getattr(labels, name) for name in names})


def implied(row: Labels, calibration: Calibration) -> Labels:
    """The labels and lengths of the one deployment or curve in the calibration that the row can mean, if any."""
    if curve := find_curve(row, calibration):
        return curve.labels
    fitting = [measured for measured in calibration.measured if _agrees(row, measured.labels)]
    if len({measured.hardware for measured in fitting}) != 1:
        if fitting and not (row.model and row.gpu):
            raise _ambiguous([select(measured.labels, HARDWARE) for measured in fitting])
        return Labels()
    hardware = select(fitting[0].labels, HARDWARE)
    first, *others = (select(point, WORKLOAD) for measured in fitting for point in measured.points)
    return hardware | first if all(other == first for other in others) and _agrees(row, first, WORKLOAD) else hardware


def find_stand_in(row: Labels, calibration: Calibration) -> Deployment | None:
    """The measured deployment with no description that the row names. Any other of that model must have one."""
    named = [one for one in calibration.measured if one.stand_in and row.model and _agrees(row, one.labels, ["model"])]
    asked = replace(row, kv_dtype=None) if named and row.kv_dtype == "auto" else row
    if not (fitting := [one for one in named if _agrees(asked, one.labels)]):
        try:
            if named:
                deployment_of(row)
        except InputError as error:
            ran = "; ".join(_describe(one.labels, IDENTITY[:-2]) for one in named[:_LISTED])
            raise InputError(f"with no description, only what you measured is known: {ran}.", error.field) from error
        return None
    if not (row.gpu or row.sweep_id):
        implied(asked, calibration)  # which refuses if the model was measured on several devices
    best = max(fitting, key=lambda one: (one.labels.gpu == row.gpu, one.precedence))
    assert best.stand_in
    return best.stand_in.deployment(best.labels | select(best.points[0], SETTINGS) | select(row, SETTINGS))


def find_curve(row: Labels, calibration: Calibration) -> Curve | None:
    """A curve answers only for the very deployment and workload that it was fitted to."""

    def own_sweep(curves: list[Curve]) -> list[Curve]:
        """A row that is a curve's own point, blanks and all, means that curve."""
        return [curve for curve in curves if row.sweep_id and curve.labels.sweep_id == row.sweep_id] or curves

    same = [curve for curve in calibration.curves if _agrees(row, curve.labels)]
    if not same:
        return None
    if not (row.model and row.gpu) and (others := [m.labels for m in calibration.measured if _agrees(row, m.labels)]):
        if row.sweep_id is None:
            raise _ambiguous([curve.labels for curve in same] + others)
        same = own_sweep(same)
    axis = "request_rate" if row.concurrency is None else "concurrency"
    fitting = own_sweep([curve for curve in same if curve.axis == axis and _agrees(row, curve.labels, _SWEPT)])
    if len(fitting) > 1:
        raise _ambiguous([curve.labels for curve in fitting])
    if not fitting:
        swept = "; ".join(dict.fromkeys(f"{c.axis} at {_describe(c.labels, WORKLOAD)}" for c in same[:_LISTED]))
        raise InputError(
            f"the calibration has a regression curve for this, which answers only for what was swept: {swept}. "
            "Ask for that, or measure this load.",
            "input_tokens",
        )
    return fitting[0]


def _agrees(row: Labels, stored: Labels, names: Sequence[str] = IDENTITY) -> bool:
    asked, known = row.known(), _UNSTATED | stored.known()
    for name, nominal in (("input_tokens", "nominal_input"), ("output_tokens", "nominal_output")):
        if name in known and nominal in asked:
            asked.setdefault(name, asked[nominal])
    return all(_same(name, asked[name], known.get(name)) for name in names if name in asked)


def _same(name: str, asked: Any, stored: Any) -> bool:
    if isinstance(asked, int | float) and isinstance(stored, int | float):
        return abs(asked - stored) <= (_SAME_WORKLOAD * stored if name in WORKLOAD else 0)
    if str(getattr(asked, "name", asked)).casefold() == str(stored).casefold():
        return True
    with suppress(InputError):
        if name == "gpu":
            return load_accelerator(asked).name == load_accelerator(stored).name
        if name == "model":
            models = (load_model(model, offline=True) for model in (asked, stored))
            return len({(shape_name(model), model.params, model.weight_dtype) for model in models}) == 1
        if name == "weight_dtype":
            return weight_format(asked) == weight_format(stored)
    return False


def _describe(labels: Labels, names: Iterable[str]) -> str:
    return ", ".join(f"{name} {value}" for name in names if (value := getattr(labels, name)) is not None) or "unstated"


def _ambiguous(choices: Sequence[Labels]) -> InputError:
    names = [name for name in (*IDENTITY, *_SWEPT, "sweep_id") if len({getattr(one, name) for one in choices}) > 1]
    listed = list(dict.fromkeys(_describe(choice, names[:3]) for choice in choices))
    if len(listed) > _LISTED:
        listed[_LISTED:] = ["and more"]
    return InputError(f"the calibration holds several: {'; '.join(listed)}. Say which.", names[0] if names else None)


def _from_curve(curve: Curve, row: Labels) -> Prediction:
    hint = ", near what was measured (a regression curve says nothing further out)"
    load = number(curve.axis, getattr(row, curve.axis), curve.grid[0], curve.grid[-1], hint)
    figures: dict[str, Estimate | None] = {}
    for name, band in curve.metrics.items():
        low, middle, high = (float(np.exp(np.interp(np.log(load), np.log(curve.grid), np.log(end)))) for end in band)
        figures[name] = Estimate(middle, low, high)
    inside = min(curve.levels) < load < max(curve.levels)
    basis = "measured" if load in curve.levels else "interpolated" if inside else "extrapolated"
    device = curve.labels.gpu or "an unnamed device"
    note = f"a regression curve through your points on {device}, which says nothing of any other hardware"
    return Prediction(figures, basis, f"{note}; {BASES[basis]}")
