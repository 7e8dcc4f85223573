"""Sorts audited points into those that the step-time model can learn from, those for curves, and those left out."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.fit.report import LeftOut
from sweepfit.predict.calibration.stand_in import StandIn
from sweepfit.predict.deployment import Deployment, deployment_of
from sweepfit.predict.load import Load, load_of
from sweepfit.predict.memory.pool import check_reported_pool
from sweepfit.predict.model.arrays import FITTED_METRICS
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.number import Array
from sweepfit.predict.model.step import Case
from sweepfit.results.point import Point
from sweepfit.results.sweeps import describe_load

log = logging.getLogger(__name__)


class Observation(NamedTuple):
    point: Point
    deployment: Deployment
    load: Load
    case: Case
    logs: Array  # of FITTED_METRICS, NaN where not measured
    stand_in: StandIn | None = None


class Sorted(NamedTuple):
    described: list[Observation]
    undescribed: list[tuple[Point, str]]  # each with why the step-time model cannot take it
    left_out: list[LeftOut]


def sort_points(points: Iterable[Point], source: str | None = None, offline: bool = True) -> Sorted:
    """`source` is given to the points that name none."""
    result = Sorted([], [], [])
    unknown: dict[tuple[str | None, str | None], str] = {}  # a failed look-up is slow, and may ask the Hub
    doubts: dict[str, str | None] = {}
    for point in points:
        logs = logs_of(point)
        nothing = None if np.isfinite(logs).any() else f"it has none of {', '.join(FITTED_METRICS)}"
        if reason := objection(point) or nothing:
            result.left_out.append(left_out(point, reason))
            continue
        if point.engine in ("llama.cpp", "llamacpp"):
            result.undescribed.append((point, "llama.cpp does not batch as the step-time model assumes."))
            continue
        if reason := unknown.get((point.model, point.gpu)):
            result.undescribed.append((point, reason))
            continue
        try:
            deployment, load = deployment_of(point, offline), load_of(point)
        except InputError as error:
            if error.field in ("model", "gpu"):
                unknown[point.model, point.gpu] = str(error)
            result.undescribed.append((point, str(error)))
            continue
        pool = check_reported_pool(deployment, load, point.max_model_len, running_of(point))
        doubts[f"{point.model} on {point.gpu}"] = pool.doubt or doubts.get(f"{point.model} on {point.gpu}")
        deployment = replace(deployment, source=deployment.source or source, kv_cache_tokens=pool.tokens)
        try:
            result.described.append(Observation(point, deployment, load, case_of(deployment, load), logs))
        except InputError as error:
            result.left_out.append(left_out(point, f"its labels cannot be right: {error}"))
    for name, doubt in doubts.items():
        if doubt:
            log.warning(f"{name}: {doubt}. The fit counts the cache itself.")
    return result


def logs_of(point: Point) -> Array:
    return np.log([getattr(point, name) or np.nan for name in FITTED_METRICS])


def running_of(point: Point) -> float:
    """The mean batch: as the server counted it, or by Little's law."""
    return point.engine_running or (point.output_tok_s or 0) * (point.tpot_mean_ms or 0) / 1000


def objection(point: Point) -> str | None:
    if point.valid is False:
        evidence = [flag.evidence for flag in point.flags or () if flag.severity == "error"]
        return "invalid: " + ("; ".join(evidence) or "marked so")
    for flag in point.flags or ():
        if flag.code == "irregular_load":
            return f"the model has no such load: {flag.evidence}"
        if flag.code == "few_turns":
            return flag.evidence
    if (suspect := str(point.extra.get("suspect") or "")).lower() not in ("", "0", "false", "no"):
        return f"suspect: {suspect}"
    return None


def left_out(point: Point, reason: str) -> LeftOut:
    return LeftOut(point.point_id, point.model, point.gpu, describe_load(point), reason)
