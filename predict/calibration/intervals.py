"""Intervals: the doubt about each coefficient, carried through the model, and scaled to cover held-out errors."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.predict.calibration.coefficients import Array
from sweepfit.predict.calibration.file import SETTINGS, Calibration
from sweepfit.predict.deployment import Deployment, Load, load_of
from sweepfit.predict.model.arrays import stack, with_slopes
from sweepfit.predict.model.case import case_of

# The scatter of sound points around the model, in logs, for the first three of METRICS.
NOISE = np.array([0.04, 0.04, 0.1])


def slopes_at(d: Deployment, loads: Sequence[Load], calibration: Calibration) -> tuple[Array, Array]:
    """Of a settled deployment."""
    cases = stack([case_of(d, load) for load in loads])
    return with_slopes(cases, np.tile(calibration.total_offsets(d), (len(cases), 1)))


@lru_cache(maxsize=256)
def covariance(d: Deployment, calibration: Calibration) -> Array:
    """Of a settled deployment's offsets, given the user's points on it."""
    prior: Array = np.diag((calibration.spreads(d) ** 2).sum(axis=0))
    measured = calibration.find(d)
    if not measured:
        return prior
    try:
        cases = [case_of(d.changed({n: p.get(n) for n in SETTINGS}), load_of(p)) for p in measured.points]
    except InputError:  # the same card with less memory cannot run them
        return prior
    slopes = with_slopes(stack(cases), np.tile(calibration.total_offsets(d), (len(cases), 1)))[1]
    weights = np.array([point["weights"] for point in measured.points])
    return _informed(prior, slopes[:, :3] * np.sqrt(weights)[..., None])


def _informed(prior: Array, slopes: Array) -> Array:
    design = (slopes / NOISE[:, None]).reshape(-1, len(prior))
    return np.linalg.inv(np.linalg.inv(prior) + design.T @ design)


def deviations(slopes: Array, doubt: Array) -> Array:
    """Standard deviations of the logs [load, metric]."""
    noise = np.append(NOISE, NOISE[0])[: slopes.shape[1]]
    result: Array = np.sqrt(((slopes @ doubt) * slopes).sum(axis=2) + noise**2)
    return result


def most_informative(candidates: Sequence[tuple[Deployment, Load]], calibration: Calibration, count: int) -> list[int]:
    """The candidates whose measurement would narrow the intervals over all of them most, best first."""
    return [index for index, _ in narrowing(candidates, calibration, count)]


def narrowing(
    candidates: Sequence[tuple[Deployment, Load]], calibration: Calibration, count: int
) -> list[tuple[int, float]]:
    """Greedy picks, each with the share by which it narrows its deployment's intervals, after those before it."""
    indices: dict[Deployment, list[int]] = {}
    for index, (d, _) in enumerate(candidates):
        indices.setdefault(calibration.settle(d)[0], []).append(index)
    ranked: list[tuple[float, int, int, float]] = []
    for d, own in indices.items():
        slopes = slopes_at(d, [candidates[i][1] for i in own], calibration)[1][:, :3]
        doubt, left, ceiling = covariance(d, calibration), list(range(len(own))), np.inf
        for _ in range(min(count, len(own))):
            width = np.log(deviations(slopes, doubt)).mean()
            after = [_informed(doubt, slopes[i]) for i in left]
            gains = [width - np.log(deviations(slopes, one)).mean() for one in after]
            best = int(np.argmax(gains))
            ceiling = min(ceiling, gains[best] * len(own))  # keeps a deployment's picks in their order
            doubt = after[best]
            ranked.append((-ceiling, len(ranked), own[left.pop(best)], float(1 - np.exp(-gains[best]))))
    return [(index, gain) for _, _, index, gain in sorted(ranked)[:count]]
