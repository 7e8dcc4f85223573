"""Judges a fit: its errors on points that it did not see, the points that it cannot explain, and what it lacks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.fit.observations import Observation, left_out
from sweepfit.fit.pooled import fit_offsets
from sweepfit.fit.report import Advice, LeftOut, Score
from sweepfit.predict.calibration.design import narrowing
from sweepfit.predict.calibration.file import Calibration, Widths
from sweepfit.predict.calibration.intervals import RANK_SCORES, drawn_logs
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import Load
from sweepfit.predict.model.arrays import FITTED_METRICS, log_metrics, stack
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.number import Array
from sweepfit.results.point import Point
from sweepfit.results.sweeps import group

MODEL = "step-time model"
_FOLDS, _STRETCHES = 6, 3
_POINTS_REFITTED = 2000  # over all folds: a larger set is validated on fewer of them
_PRIOR_POINTS = 8  # the shipped width of intervals counts as this many held-out points
_OUTLIER_LOGS = np.log(1.3) * np.array([1, 1, 2.5])  # for each of FITTED_METRICS: TTFT scatters more
_ADVISED_USERS = (1, 4, 16, 64, 128, 256)
_ADVISED_DEPLOYMENTS = 8  # those with the fewest points
_ADVISED_LOADS = 3


def errors_of(observations: Sequence[Observation], calibration: Calibration) -> tuple[Array, Array]:
    """Predicted minus measured logs [point, metric], and each measurement's normal score among the draws."""
    rows = defaultdict(list)
    for row, observation in enumerate(observations):
        rows[calibration.settle(observation.deployment)[0]].append(row)
    errors, scores = np.full((2, len(observations), len(FITTED_METRICS)), np.nan)
    for deployment, own in rows.items():
        logs, drawn = drawn_logs(deployment, [observations[row].load for row in own], calibration)
        for row, predicted, ordered in zip(own, logs[:, :3], drawn[:, :3], strict=True):
            errors[row] = predicted - (measured := observations[row].logs)
            scores[row] = [np.interp(one, among, RANK_SCORES) for one, among in zip(measured, ordered, strict=True)]
    return errors, scores


def mean_errors(observations: Sequence[Observation], calibration: Calibration) -> Array:
    """As `errors_of` without the draws, under a calibration that has no measured deployments."""
    offsets = np.array([[calibration.total_offsets(one.deployment)] for one in observations])
    logs = log_metrics(stack([one.case for one in observations]), offsets)
    errors: Array = logs[:, 0, :3] - [one.logs for one in observations]
    return errors


def cross_validate(observations: Sequence[Observation], start: Calibration) -> tuple[Widths, list[Score]]:
    """Holds out loads in turn, with all their repeats, and widens or narrows the intervals by how that went."""
    fold_of, folds = _folds(observations), []
    if len(set(fold_of)) < 2:
        return start.widths, []
    for fold in sorted(set(fold_of))[: max(1, _POINTS_REFITTED // len(observations))]:
        held = [one for one, own in zip(observations, fold_of, strict=True) if own == fold]
        kept = [one for one, own in zip(observations, fold_of, strict=True) if own != fold]
        folds.append((*errors_of(held, fit_offsets(kept, start)), mean_errors(held, start)))
    errors, normal_scores, uncalibrated = (np.vstack(part).T for part in zip(*folds, strict=True))
    scores, widths = [], list(start.widths.measured)
    for i, metric in enumerate(FITTED_METRICS):
        known = np.isfinite(errors[i])
        if count := int(known.sum()):
            method, before = ("small step model", None) if observations[0].stand_in else (MODEL, uncalibrated[i, known])
            scores.append(score(method, metric, errors[i, known], before))
            own = np.quantile(abs(normal_scores[i, known]), 0.8)
            widths[i] = round(float((count * own + _PRIOR_POINTS * widths[i]) / (count + _PRIOR_POINTS)), 3)
    if any(one.point.from_production for one in observations):  # their errors share too much to narrow anything
        widths = list(map(max, widths, start.widths.measured))
    return replace(start.widths, measured=widths), scores


def _folds(observations: Sequence[Observation]) -> list[int]:
    """Loads are dealt out at random. A deployment's windows go by whole stretches of load, lest neighbours vouch."""
    keys = [
        (o.deployment, o.load.concurrency, o.load.rate, o.load.input_tokens, o.load.output_tokens) for o in observations
    ]
    distinct = list(dict.fromkeys(keys))
    fold_of = dict(zip(distinct, (np.random.default_rng(0).permutation(len(distinct)) % _FOLDS).tolist(), strict=True))
    windows = (key for key, one in zip(keys, observations, strict=True) if one.point.from_production)
    for own in group(windows, lambda key: key[0]):
        for rank, key in enumerate(sorted(own, key=lambda key: (key[2] or 0) * key[-1])):
            fold_of[key] = rank * _STRETCHES // len(own)
    return [fold_of[key] for key in keys]


def score(method: str, metric: str, errors: Array, uncalibrated: Array | None = None) -> Score:
    def quantile(logs: Array, share: float) -> float:
        return round(float(np.quantile(abs(np.expm1(logs)), share)), 4)

    before = None if uncalibrated is None else quantile(uncalibrated, 0.5)
    return Score(method, metric, len(errors), quantile(errors, 0.5), quantile(errors, 0.9), before)


def outliers(observations: Sequence[Observation], calibration: Calibration) -> list[LeftOut]:
    """Points that the audit passed, and that the fit could not reconcile with the rest."""
    found = []
    for observation, errors in zip(observations, errors_of(observations, calibration)[0], strict=True):
        distances = np.nan_to_num(abs(errors)) / _OUTLIER_LOGS
        worst = int(distances.argmax())
        if distances[worst] > 1:
            reason = f"{FITTED_METRICS[worst]} is {np.exp(-errors[worst]):.2f} times the fitted figure"
            found.append(left_out(observation.point, reason))
    return found


def advice(observations: Sequence[Observation], calibration: Calibration) -> list[Advice]:
    """The steady loads, near those measured or beyond them, that would narrow the intervals most."""
    by_deployment = defaultdict(list)
    for observation in observations:
        by_deployment[observation.deployment].append(observation)
    candidates: list[tuple[Deployment, Load]] = []
    named: dict[Deployment, Point] = {}
    for deployment, own in sorted(by_deployment.items(), key=lambda item: len(item[1]))[:_ADVISED_DEPLOYMENTS]:
        prompt, output = np.median([(o.load.input_tokens, o.load.output_tokens) for o in own], axis=0).round().tolist()
        shapes = dict.fromkeys([(prompt, output), (4 * prompt, max(output // 4, 1)), (max(prompt // 4, 1), output)])
        loads = (Load(*lengths, users) for lengths in shapes for users in _ADVISED_USERS)
        candidates += [(deployment, load) for load in loads if _can_run(deployment, load)]
        named[deployment] = own[0].point
    found = []
    for index, gain in narrowing(candidates, calibration, _ADVISED_LOADS):
        deployment, load = candidates[index]
        point, lengths = named[deployment], (load.input_tokens, load.output_tokens)
        found.append(Advice(point.model, point.gpu, deployment.tp, load.concurrency, *lengths, round(gain, 3)))
    return found


def _can_run(deployment: Deployment, load: Load) -> bool:
    try:
        case_of(deployment, load)
    except InputError:
        return False
    return load.input_tokens + load.output_tokens <= (deployment.model.max_context or np.inf)
