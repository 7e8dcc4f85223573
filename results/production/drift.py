"""Windows against a calibration: what it predicts for each, and whether the fleet has left it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.model.number import Array
from sweepfit.predict.prediction import Prediction, Unanswered
from sweepfit.predict.rows import predict_rows
from sweepfit.results.point import Point
from sweepfit.results.production.demand import end_s, iso, pool_tokens, start_s
from sweepfit.results.sweeps import group

METRICS = {"tpot_mean_ms": "TPOT", "ttft_mean_ms": "TTFT"}
PREDICTED = 300  # windows that the predictor is asked about
FALSE_ALARMS = 0.05
LASTING_S, LASTING_WINDOWS = 3600, 4
NOT_MEASURED = ("specifications", "transferred")
_UPGRADES = ("engine_version", "date", "kv_dtype", "spec_decode")  # the date stands for a version that is not stated
_NAMED = 5


@dataclass(frozen=True)
class Drift:
    metric: str
    change: float  # the median of measured over predicted, less one
    since: str
    replicas: list[str]
    fleet_wide: bool

    def __str__(self) -> str:
        more = f" and {len(self.replicas) - _NAMED} more" if len(self.replicas) > _NAMED else ""
        where = ("across the fleet: " if self.fleet_wide else "on ") + ", ".join(self.replicas[:_NAMED]) + more
        side = "above" if self.change > 0 else "below"
        return f"{METRICS[self.metric]} is {abs(self.change):.0%} {side} the prediction since {self.since}, {where}"


@dataclass(frozen=True)
class Comparison:
    windows: list[Point]  # the valid ones, in order of time
    measured: Array  # [window, metric]
    predicted: Array  # [window, metric, value then the ends of its interval]
    calibrated: bool  # whether the calibration has measured what runs now


def compare(windows: Sequence[Point], calibration: Calibration) -> Comparison:
    if not (valid := sorted((one for one in windows if one.valid), key=start_s)):
        raise InputError("no window is steady and busy enough to set against a prediction.")
    predicted, calibrated = np.full((len(valid), len(METRICS), 3), np.nan), True
    for rows in group(range(len(valid)), lambda row: (valid[row].sweep_id, valid[row].gpu, valid[row].tp)):
        count = max(20, PREDICTED * len(rows) // len(valid))
        predicted[rows], answers = _predict([valid[row] for row in rows], calibration, count)
        if len(valid) - 1 in rows:
            if not (known := [one for one in answers if isinstance(one, Prediction)]):
                assert isinstance(answers[0], Unanswered)
                raise InputError(f"the windows cannot be predicted: {answers[0].error}", answers[0].field)
            calibrated = known[0].basis not in NOT_MEASURED
    measured = np.array([[getattr(one, name) or np.nan for name in METRICS] for one in valid])
    return Comparison(valid, measured, predicted, calibrated)


def _predict(alike: list[Point], calibration: Calibration, count: int) -> tuple[Array, list[Prediction | Unanswered]]:
    """For `count` windows across the range of load. Each other one takes the nearest's, moved along their trend."""
    rate, *others = np.array(
        [(w.request_rate, w.input_tokens or 1, w.output_tokens or 1, 1.1 - (w.cache_hit_measured or 0)) for w in alike]
    ).T
    places, tokens = np.log([rate, *others]).T, rate * others[1]
    sample = np.argsort(tokens)[np.unique(np.linspace(0, len(alike) - 1, count).round().astype(int))]
    # Replicas' pools differ by a few blocks, which would make each a deployment to work out afresh.
    usual = sorted(alike, key=lambda one: one.kv_cache_tokens or 0)[(len(alike) - 1) // 2]
    same: dict[str, Any] = {"kv_cache_tokens": pool_tokens(usual), **_as_calibrated(usual, calibration)}
    answers = predict_rows([replace(alike[row], **same) for row in sample], calibration)
    figures = [one.figures if isinstance(one, Prediction) else {} for one in answers]
    logs = np.log([[found.get(name) or [np.nan] * 3 for name in METRICS] for found in figures])
    near = places[sample]
    nearest = np.array([((near - place) ** 2).sum(axis=1).argmin() for place in places])
    terms = np.c_[np.ones(len(alike)), places, tokens / tokens.max()]
    whole = np.isfinite(logs).all(axis=(1, 2))
    trend = terms @ np.linalg.lstsq(terms[sample][whole], logs[whole, :, 0], rcond=1e-4)[0]
    return np.exp(logs[nearest] + (trend - trend[sample][nearest])[..., None]), answers


def _as_calibrated(window: Point, calibration: Calibration) -> dict[str, Any]:
    """The labels to leave out. After an upgrade it would be a deployment that nobody measured, whose wide intervals
    would hide what the upgrade did."""
    blanks: dict[str, Any]
    for blanks in ({}, dict.fromkeys(_UPGRADES[:2]), dict.fromkeys(_UPGRADES)):
        (answer,) = predict_rows([replace(window, **blanks)], calibration)
        if isinstance(answer, Prediction) and answer.basis not in NOT_MEASURED:
            return blanks
    return {}


def drifts(comparison: Comparison) -> list[Drift] | None:
    """Those that still last, the fleet's first. None if there is too little to tell.

    A window shares its errors with its neighbours, so a stretch of any length is held to one window's interval.
    """
    windows = comparison.windows
    starts, ends = np.array([(start_s(one), end_s(one)) for one in windows]).T
    names, window_s = np.array([str(one.replica) for one in windows]), float(np.median(ends - starts))
    lasting_s = max(min(LASTING_S, (ends.max() - starts[0]) / 2), (LASTING_WINDOWS - 0.5) * window_s)
    if len(windows) < LASTING_WINDOWS or ends.max() - starts[0] < lasting_s:
        return None
    serving = np.unique(names[ends > ends.max() - lasting_s]).tolist()
    found = []
    for column, metric in enumerate(METRICS):
        value, low, high = np.log(comparison.predicted[:, column]).T
        errors = np.log(comparison.measured[:, column]) - value
        scores = errors / np.where(errors > 0, high - value, value - low)  # 1 is the end of the 80% interval
        fleet = None
        for replica in [None, *serving]:
            rows = np.flatnonzero(np.isfinite(scores) & (names == replica if replica else True))
            rows = rows[_departure(scores[rows], len(METRICS) * (len(serving) if replica else 1)) :]
            if len(rows) < LASTING_WINDOWS or ends[rows[-1]] - starts[rows[0]] < lasting_s:
                continue
            change = float(np.expm1(np.median(errors[rows])))
            if not replica:
                fleet = change
            elif fleet is not None and abs((1 + change) / (1 + fleet) - 1) < 0.1:
                continue  # it moved with the fleet
            each = {name: scores[rows][names[rows] == name] for name in serving}
            moved = [name for name, own in each.items() if len(own) and abs(np.median(own)) > 1]
            found.append(Drift(metric, change, iso(starts[rows[0]]), moved, not replica and len(moved) > 1))
    return sorted(found, key=lambda drift: (not drift.fleet_wide, -abs(drift.change)))


def verdict(comparison: Comparison, found: Sequence[Drift] | None) -> str:
    if found is None:
        return f"Drift cannot be judged yet: it takes {LASTING_WINDOWS} steady windows in a row."
    lines = [f"Drift: {drift}." for drift in found[: 2 * _NAMED]]
    lines += [f"And {len(found) - len(lines)} smaller drifts."] * (len(found) > len(lines))
    if not found:
        ratios = zip(METRICS.values(), (comparison.measured / comparison.predicted[..., 0]).T, strict=True)
        errors = [f"{name} {np.nanmedian(ratio) - 1:+z.0%}" for name, ratio in ratios if np.isfinite(ratio).any()]
        lines.append(f"No drift. The median window against its prediction: {', '.join(errors)}.")
    if not comparison.calibrated:
        lines.append("The calibration has not measured this deployment, so its intervals are wide and hide a lot.")
    return "\n".join(lines)


def _departure(scores: Array, tests: int) -> int:
    """Where the last stretch starts that lies outside the intervals, on one side; or else the end.

    It is the one with the greatest sum of score - 1, as in Page's test. Three quarters of it must be outside, and its
    median so far out that none of `tests` such windows would get there by chance.
    """
    limit = NormalDist().inv_cdf(1 - FALSE_ALARMS / 2 / tests) / NormalDist().inv_cdf(0.9)
    for signed in (scores, -scores) if len(scores) else ():
        first = int((signed.clip(-3, 3) - 1)[::-1].cumsum()[::-1].argmax())
        quartile, middle = np.quantile(signed[first:], [0.25, 0.5])
        if quartile > 1 and middle > limit and np.median(signed[-LASTING_WINDOWS:]) > 1:
            return first
    return len(scores)
