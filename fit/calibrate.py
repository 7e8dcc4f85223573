"""Points in, calibration out, with its error on points that it did not see."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.common.records import plain
from sweepfit.configs.engine import engine_of
from sweepfit.configs.labels import Labels
from sweepfit.fit.observations import Observation, left_out, sort_points
from sweepfit.fit.pool_from_hits import with_pools_from_hits
from sweepfit.fit.pooled import fit_offsets
from sweepfit.fit.report import Findings
from sweepfit.fit.stand_ins import with_stand_in
from sweepfit.fit.validate import advice, cross_validate, mean_errors, outliers
from sweepfit.fit.windows import pool_windows
from sweepfit.predict.calibration.file import Calibration, Measured, load_calibration
from sweepfit.predict.calibration.pooling import hardware_name
from sweepfit.predict.deployment import HARDWARE, IDENTITY, OWN_SOURCE
from sweepfit.results.point import Point
from sweepfit.results.sweeps import group

log = logging.getLogger(__name__)

MAX_POINTS = 20_000
_STAND_IN_MISS = 0.15  # the mean error in tokens/s and TPOT, in logs, past which a curve is used
_NOT_KEPT = ("server_url", "command", "origin", "note", "deployment", "outcomes", "flags", "valid", "tokens_each_s")


class Fit(NamedTuple):
    calibration: Calibration
    points: int  # those that it rests on
    findings: Findings


def fit_points(points: Iterable[Point], validate: bool = False, offline: bool = True) -> Fit:
    """Moves the shipped calibration toward audited points. `validate` takes several fits more."""
    shipped, given = load_calibration(), list(points)
    benchmarks = [point for point in given if not point.from_production]
    pooled, unpooled = pool_windows([point for point in given if point.from_production], benchmarks)
    points = benchmarks + pooled
    described, undescribed, unusable = sort_points(points, OWN_SOURCE, offline)
    if len(described) + len(undescribed) > MAX_POINTS:
        raise InputError(f"a fit takes at most {MAX_POINTS:,} points. Fit fewer deployments at once.", "paths")
    described = with_pools_from_hits(described, shipped)
    calibration = fit_offsets(described, shipped) if described else shipped
    seen = not {hardware_name(one.deployment) for one in described}.isdisjoint(shipped.about.get("hardware", ()))
    findings = Findings(shipped_has_seen=seen, left_out=unusable)
    if validate and described:
        widths, findings.held_out = cross_validate(described, shipped)
        calibration = replace(calibration, widths=widths)
        findings.outliers, findings.measure_next = outliers(described, calibration), advice(described, calibration)
    for_curves = []
    for same in group(undescribed, lambda pair: (attrgetter(*IDENTITY)(pair[0]), engine_of(pair[0]))):
        own = with_stand_in([point for point, _ in same])
        if own and (alone := _fit_stand_in(own, shipped, findings if validate else None)):
            leaves = calibration.offsets.get("deployment", {}) | alone.offsets["deployment"]
            offsets = calibration.offsets | {"deployment": leaves}
            calibration = replace(calibration, offsets=offsets, measured=calibration.measured + alone.measured)
            if same[0][0].from_production:  # their labels are typed by hand, or are an alias
                log.warning(f"{same[0][0].model} gets only a small step model, since {same[0][1]}")
            continue
        for_curves += [(point, why) for point, why in same if not point.from_production]
        lack = "no small step model fits these windows, and the step-time model cannot be used"
        findings.left_out += [left_out(point, f"{lack}: {why}") for point, why in same if point.from_production]
    if for_curves:
        from sweepfit.fit.curves import fit_curves  # scikit-learn takes a second to load

        curves, scores, unfitted = fit_curves(for_curves, validate)
        calibration = replace(calibration, curves=curves)
        findings.held_out += scores
        findings.left_out += unfitted
    unused = {one.point_id for one in findings.left_out}
    findings.windows = sum(point.extra["windows"] for point in pooled if point.point_id not in unused)
    fitted = len(points) - len(findings.left_out)
    findings.left_out += unpooled
    about = {"points": fitted, **plain(findings)} | {name: shipped.about.get(name, []) for name in ("gpus", "credit")}
    alike = {_hardware(same[0]): same for same in group(points, _hardware)}
    measured = [replace(one, broke_at=_broke_at(one, alike[_hardware(one.labels)])) for one in calibration.measured]
    observations = [_kept(point) for point in points if point.point_id not in unused]
    return Fit(replace(calibration, about=about, measured=measured, observations=observations), fitted, findings)


def _fit_stand_in(own: Sequence[Observation], shipped: Calibration, findings: Findings | None) -> Calibration | None:
    """None if the model misses the very points that it was fitted to. Adds to `findings` how it does on others."""
    alone = fit_offsets(own, shipped)
    if np.nanmean(abs(mean_errors(own, alone)[:, :2])) > _STAND_IN_MISS:
        return None
    if findings is None:
        return alone
    widths, scores = cross_validate(own, shipped)
    findings.held_out += scores
    findings.outliers += outliers(own, alone)
    findings.measure_next += advice(own, alone)
    return replace(alone, measured=[replace(one, widths=widths.measured) for one in alone.measured])


def _hardware(labels: Labels) -> tuple[object, ...]:
    return *(getattr(labels, name) for name in HARDWARE), engine_of(labels).flags, labels.run_label


def _kept(point: Point) -> dict[str, object]:
    """A calibration is passed around, so it holds no address, path or server's message."""
    return {name: value for name, value in point.known().items() if name not in _NOT_KEPT}


def _broke_at(measured: Measured, same: Sequence[Point]) -> int | None:
    """The fewest users, past all that were fitted, at which a point of this deployment had to be left out."""
    highest = max(point.concurrency or 0 for point in measured.points)
    return min((users for point in same if (users := point.concurrency or 0) > highest > 0), default=None)
