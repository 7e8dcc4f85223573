"""Sorts audited points into those that the step-time model can learn from, those for curves, and those left out."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.predict.calibration.coefficients import Array
from sweepfit.predict.deployment import Deployment, Load, deployment_of, load_of
from sweepfit.predict.model.arrays import METRICS
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.step import Case
from sweepfit.results.schema import Point
from sweepfit.results.sweeps import describe_load


class Observation(NamedTuple):
    point: Point
    deployment: Deployment
    load: Load
    case: Case
    logs: Array  # of the first three METRICS, NaN where not measured


class Sorted(NamedTuple):
    described: list[Observation]
    undescribed: list[tuple[Point, str]]  # each with why the step-time model cannot take it
    left_out: list[dict[str, Any]]


def sort_points(points: Iterable[Point], source: str | None = None, offline: bool = True) -> Sorted:
    """`source` is given to the points that name none."""
    result = Sorted([], [], [])
    for point in points:
        logs = np.log([point.get(name) or np.nan for name in METRICS[:3]])
        if reason := _objection(point, logs):
            result.left_out.append(left_out(point, reason))
            continue
        if point.get("engine") == "llama.cpp":
            result.undescribed.append((point, "llama.cpp does not batch as the step-time model assumes."))
            continue
        try:
            d, load = deployment_of(point, offline), load_of(point)
        except InputError as error:
            result.undescribed.append((point, str(error)))
            continue
        d = replace(d, source=d.source or source)
        try:
            result.described.append(Observation(point, d, load, case_of(d, load), logs))
        except InputError as error:
            result.left_out.append(left_out(point, f"its labels cannot be right: {error}"))
    return result


def _objection(point: Point, logs: Array) -> str | None:
    if point.get("valid") is False:
        errors = [flag for flag in point.get("flags") or () if flag["severity"] == "error"]
        return "invalid: " + ("; ".join(flag["evidence"] for flag in errors) or "marked so")
    if str(point.get("suspect") or "").lower() not in ("", "0", "false", "no"):
        return f"suspect: {point['suspect']}"
    if not np.isfinite(logs).any():
        return f"it has none of {', '.join(METRICS[:3])}"
    return None


def left_out(point: Point, reason: str) -> dict[str, Any]:
    names = {name: point.get(name) for name in ("point_id", "model", "gpu")}
    return names | {"load": describe_load(point), "reason": reason}
