"""Answers for rows with the columns of a point. A calibration fills in what a row leaves out, where it is clear."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.common.values import number
from sweepfit.configs.accelerators import load_accelerator
from sweepfit.configs.models.lookup import load_model
from sweepfit.configs.models.spec import weight_format
from sweepfit.predict.answer import BASES, Answer, answers
from sweepfit.predict.calibration.coefficients import shape_name
from sweepfit.predict.calibration.file import Calibration, Curve
from sweepfit.predict.deployment import Deployment, Load, Row, deployment_of, load_of
from sweepfit.predict.model.case import case_of

# The columns that tell deployments apart, and those that tell one's workloads apart.
HARDWARE = ("model", "gpu", "weight_dtype", "gpu_count", "tp", "pp", "ep", "dp")
LABELS = (*HARDWARE, "kv_dtype", "spec_decode", "engine", "engine_version", "engine_flags", "source")
WORKLOAD = ("input_tokens", "output_tokens", "cache_hit")
_UNSTATED = {"gpu_count": 1, "tp": 1, "pp": 1, "ep": 1, "dp": 1, "cache_hit": 0, "kv_dtype": "auto"}


def predict_rows(
    rows: Iterable[Row], calibration: Calibration, offline: bool = True, tails: bool = False
) -> list[Answer]:
    """An answer for each row, or `error` and the `field` to blame."""
    results: list[Answer] = []
    asked: dict[Deployment, list[tuple[Answer, Load]]] = {}
    for row in rows:
        results.append({})
        try:
            if curve := find_curve(row, calibration):
                results[-1] |= _from_curve(curve, row)
                continue
            row = row if row.get("model") and row.get("gpu") else completed(row, calibration)
            d, load = deployment_of(row, offline), load_of(row)
            case_of(calibration.settle(d)[0], load)
            asked.setdefault(d, []).append((results[-1], load))
        except InputError as error:
            results[-1] |= {"error": str(error), "field": error.field}
    for d, waiting in asked.items():
        for (result, _), answer in zip(waiting, answers(d, [w[1] for w in waiting], calibration, tails), strict=True):
            result |= answer
    return results


def completed(row: Row, calibration: Calibration) -> dict[str, Any]:
    """The row, with the labels and lengths of the one deployment or curve in the calibration that it can mean."""
    stated = {name: value for name, value in row.items() if value is not None}
    if curve := find_curve(row, calibration):
        return curve.labels | stated
    fitting = [m for m in calibration.measured if _agrees(stated, m.labels)]
    if len({m.hardware for m in fitting}) != 1:
        if fitting and not ("model" in stated and "gpu" in stated):
            raise _ambiguous([{name: m.labels.get(name) for name in HARDWARE} for m in fitting])
        return stated
    hardware = {name: fitting[0].labels[name] for name in HARDWARE if name in fitting[0].labels}
    workloads = {tuple(point.get(name) for name in WORKLOAD) for m in fitting for point in m.points}
    lengths = dict(zip(WORKLOAD, workloads.pop(), strict=True)) if len(workloads) == 1 else {}
    return hardware | (lengths if _agrees(stated, lengths, WORKLOAD) else {}) | stated


def find_curve(row: Row, calibration: Calibration) -> Curve | None:
    """A curve answers only for the very deployment and workload that it was fitted to."""
    stated = {name: value for name, value in row.items() if value is not None}
    same = [curve for curve in calibration.curves if _agrees(stated, curve.labels)]
    if not same:
        return None
    if not ("model" in stated and "gpu" in stated) and (
        others := [m.labels for m in calibration.measured if _agrees(stated, m.labels)]
    ):
        # A row that is a curve's own point, blanks and all, means that curve.
        same = [curve for curve in same if curve.labels.get("sweep_id", "") == stated.get("sweep_id")] or same
        if "sweep_id" not in stated:
            raise _ambiguous([curve.labels for curve in same] + others)
    axis = "concurrency" if "concurrency" in stated else "request_rate"
    fitting = [
        c for c in same if c.axis == axis and _agrees(stated, c.labels, (*WORKLOAD, "load_mode", "max_num_seqs"))
    ]
    fitting = [curve for curve in fitting if curve.labels.get("sweep_id", "") == stated.get("sweep_id")] or fitting
    if len(fitting) > 1:
        raise _ambiguous([curve.labels for curve in fitting])
    if not fitting:
        swept = "; ".join(dict.fromkeys(f"{c.axis} at {_describe(c.labels, WORKLOAD)}" for c in same[:4]))
        raise InputError(
            f"the calibration has a regression curve for this, which answers only for what was swept: {swept}. "
            "Ask for that, or measure this load.",
            "input_tokens",
        )
    return fitting[0]


def _agrees(stated: Row, labels: Row, names: Sequence[str] = LABELS) -> bool:
    return all(_same(name, stated[name], labels.get(name, _UNSTATED.get(name))) for name in names if name in stated)


def _same(name: str, asked: Any, stored: Any) -> bool:
    if isinstance(asked, int | float) and isinstance(stored, int | float):
        return abs(asked - stored) <= 0.05 * stored * (name in WORKLOAD)
    if str(getattr(asked, "name", asked)).casefold() == str(stored).casefold():
        return True
    with suppress(InputError):
        if name == "gpu":
            return load_accelerator(asked).name == load_accelerator(stored).name
        if name == "model":
            one, other = (load_model(model, offline=True) for model in (asked, stored))
            return (shape_name(one), one.params, one.weight_dtype) == (
                shape_name(other),
                other.params,
                other.weight_dtype,
            )
        if name == "weight_dtype":
            return weight_format(asked) == weight_format(stored)
    return False


def _describe(labels: Mapping[str, Any], names: Iterable[str]) -> str:
    return ", ".join(f"{name} {labels[name]}" for name in names if labels.get(name) is not None) or "unstated"


def _ambiguous(options: Sequence[Mapping[str, Any]]) -> InputError:
    names = [
        n
        for n in (*LABELS, *WORKLOAD, "load_mode", "max_num_seqs", "sweep_id")
        if len({str(o.get(n)) for o in options}) > 1
    ]
    names = names[:3]
    listed = list(dict.fromkeys(_describe(option, names) for option in options))
    more = "; and more" * (len(listed) > 4)
    return InputError(f"the calibration holds several: {'; '.join(listed[:4])}{more}. Say which.", (*names, None)[0])


def _from_curve(curve: Curve, row: Row) -> Answer:
    hint = ", near what was measured (a regression curve says nothing further out)"
    load = number(curve.axis, row.get(curve.axis), curve.grid[0], curve.grid[-1], hint)
    answer: Answer = {}
    for name, ends in curve.metrics.items():
        low, middle, high = (float(np.exp(np.interp(np.log(load), np.log(curve.grid), np.log(e)))) for e in ends)
        answer |= {f"pred_{name}": middle, f"pred_{name}_lo": low, f"pred_{name}_hi": high}
    inside = min(curve.levels) < load < max(curve.levels)
    basis = "measured" if load in curve.levels else "interpolated" if inside else "extrapolated"
    device = curve.labels.get("gpu") or "an unnamed device"
    note = f"a regression curve through your points on {device}, which says nothing of any other hardware"
    return answer | {"basis": basis, "basis_note": f"{note}; {BASES[basis]}"}
