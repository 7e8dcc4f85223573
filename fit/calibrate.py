"""Points in, calibration out, with its error on points that it did not see."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.fit.observations import Observation, left_out, sort_points
from sweepfit.fit.pooled import errors_of, fit_offsets
from sweepfit.predict.calibration.coefficients import Array
from sweepfit.predict.calibration.file import Calibration, Curve, Measured, load_calibration
from sweepfit.predict.calibration.intervals import narrowing
from sweepfit.predict.deployment import OWN_SOURCE, Deployment, Load
from sweepfit.predict.model.arrays import METRICS
from sweepfit.predict.model.case import case_of
from sweepfit.predict.rows import HARDWARE
from sweepfit.results.schema import Point
from sweepfit.results.sweeps import sweeps

MAX_POINTS = 20_000
OUTLIER_RATIO = 1.3
_FOLDS = 6
_POINTS_REFITTED = 2000  # over all folds: a larger set is validated on fewer of them
_PRIOR_POINTS = 8  # the shipped width of intervals counts as this many held-out points


def calibrate(points: Iterable[Point], validate: bool = False, offline: bool = True) -> Calibration:
    """Moves the shipped calibration toward audited points. `about` tells how it went."""
    shipped, points = load_calibration(), list(points)
    described, undescribed, dropped = sort_points(points, OWN_SOURCE, offline)
    if len(described) + len(undescribed) > MAX_POINTS:
        raise InputError(f"a fit takes at most {MAX_POINTS:,} points. Fit fewer deployments at once.", "paths")
    calibration = fit_offsets(described, shipped) if described else shipped
    curves, curve_errors, unfitted = _curves(undescribed) if undescribed else ([], {}, [])
    about = {"points": len(described) + len(undescribed) - len(unfitted), "left_out": dropped + unfitted}
    about |= {"outliers": [], "held_out": [], "measure_next": [], "starts_from": shipped.about}
    about["shipped_has_seen"] = any(shipped.group_offsets(d)[-1] for d in {o.deployment for o in described})
    if validate and described:
        calibration, about["held_out"] = _validated(described, shipped, calibration)
        about |= {"outliers": _outliers(described, calibration), "measure_next": _advice(described, calibration)}
    scores = [_score("curve", name, np.array(curve_errors[name])) for name in METRICS[:3] if name in curve_errors]
    about["held_out"] = [*about["held_out"], *scores]  # type: ignore[misc]
    measured = [replace(m, broke_at=_broke_at(m, points)) for m in calibration.measured]
    return replace(calibration, about=about, measured=measured, curves=curves)


def _broke_at(measured: Measured, points: Sequence[Point]) -> int | None:
    """The fewest users, past all that were fitted, at which a point of this deployment had to be left out."""
    highest = max(point.get("concurrency", 0) for point in measured.points)
    same = [p for p in points if all(p.get(name) == measured.labels.get(name) for name in (*HARDWARE, "engine_flags"))]
    return min((p["concurrency"] for p in same if (p.get("concurrency") or 0) > highest > 0), default=None)


def _curves(undescribed: list[tuple[Point, str]]) -> tuple[list[Curve], dict[str, list[float]], list[dict[str, Any]]]:
    from sweepfit.fit.curves import FEWEST_LEVELS, fit_curve  # scikit-learn takes a second to load

    curves, unfitted = [], []
    errors: dict[str, list[float]] = {}
    for sweep in sweeps(point | {"why": why} for point, why in undescribed):
        if found := fit_curve(sweep):
            curves.append(replace(found[0], reason=sweep[0]["why"]))
            errors |= {name: errors.get(name, []) + values for name, values in found[1].items()}
        else:
            reason = f"a curve needs {FEWEST_LEVELS} loads, and the step-time model cannot be used: "
            unfitted += [left_out(point, reason + point["why"]) for point in sweep]
    return curves, errors, unfitted


def _validated(
    observations: Sequence[Observation], shipped: Calibration, fitted: Calibration
) -> tuple[Calibration, list[dict[str, Any]]]:
    """Holds out loads in turn, with all their repeats, and widens or narrows the intervals by how that went."""
    keys = [
        (o.deployment, o.load.concurrency, o.load.rate, o.load.input_tokens, o.load.output_tokens) for o in observations
    ]
    distinct = list(dict.fromkeys(keys))
    if len(distinct) < 2:
        return fitted, []
    fold_of = dict(zip(distinct, np.random.default_rng(0).permutation(len(distinct)) % _FOLDS, strict=True))
    parts = []
    for fold in range(min(_FOLDS, len(distinct), max(1, _POINTS_REFITTED // len(observations)))):
        held = [o for o, key in zip(observations, keys, strict=True) if fold_of[key] == fold]
        kept = [o for o, key in zip(observations, keys, strict=True) if fold_of[key] != fold]
        parts.append((*errors_of(held, fit_offsets(kept, shipped)), errors_of(held, shipped)[0]))
    errors, expected, before = (np.vstack(part).T for part in zip(*parts, strict=True))
    scores, widths = [], list(shipped.widths["measured"])
    for i, name in enumerate(METRICS[:3]):
        if count := int((known := np.isfinite(errors[i])).sum()):
            scores.append(_score("step-time model", name, errors[i, known], before[i, known]))
            own = np.quantile(abs(errors[i, known] / expected[i, known]), 0.8)
            widths[i] = round(float((count * own + _PRIOR_POINTS * widths[i]) / (count + _PRIOR_POINTS)), 3)
    return replace(fitted, widths=shipped.widths | {"measured": widths}), scores


def _score(method: str, metric: str, errors: Array, before: Array | None = None) -> dict[str, Any]:
    def quantile(logs: Array, share: float) -> float:
        return round(float(np.quantile(abs(np.expm1(logs)), share)), 4)

    score = {"method": method, "metric": metric, "points": len(errors)}
    score |= {"median_error": quantile(errors, 0.5), "p90_error": quantile(errors, 0.9)}
    return score | {"uncalibrated_median_error": None if before is None else quantile(before, 0.5)}


def _outliers(observations: Sequence[Observation], calibration: Calibration) -> list[dict[str, Any]]:
    """Points that the audit passed, and that the fit could not reconcile with the rest."""
    found = []
    for o, errors in zip(observations, errors_of(observations, calibration)[0], strict=True):
        far = np.nan_to_num(abs(errors)) / [1, 1, 2.5]  # TTFT scatters more
        if far.max() > np.log(OUTLIER_RATIO):
            worst = int(far.argmax())
            found.append(left_out(o.point, f"{METRICS[worst]} is {np.exp(-errors[worst]):.2f} times the fitted figure"))
    return found


def _advice(observations: Sequence[Observation], calibration: Calibration) -> list[dict[str, Any]]:
    """The steady loads, near those measured or beyond them, that would narrow the intervals most."""
    by_deployment: dict[Deployment, list[Observation]] = {}
    for o in observations:
        by_deployment.setdefault(o.deployment, []).append(o)
    candidates, points = [], []
    for d, own in sorted(by_deployment.items(), key=lambda item: len(item[1]))[:8]:
        prompt, output = np.median([(o.load.input_tokens, o.load.output_tokens) for o in own], axis=0).round().tolist()
        for lengths in dict.fromkeys(
            [(prompt, output), (4 * prompt, max(output // 4, 1)), (max(prompt // 4, 1), output)]
        ):
            for load in (Load(*lengths, users) for users in (1, 4, 16, 64, 128, 256)):
                if _can_run(d, load):
                    candidates.append((d, load))
                    points.append(own[0].point)
    advice = []
    for index, gain in narrowing(candidates, calibration, 3):
        (d, load), point = candidates[index], points[index]
        row = {"model": point["model"], "gpu": point["gpu"], "tp": d.tp, "concurrency": load.concurrency}
        advice.append(
            row | {"input_tokens": load.input_tokens, "output_tokens": load.output_tokens, "narrows_by": round(gain, 3)}
        )
    return advice


def _can_run(d: Deployment, load: Load) -> bool:
    try:
        case_of(d, load)
    except InputError:
        return False
    return load.input_tokens + load.output_tokens <= (d.model.max_context or np.inf)
