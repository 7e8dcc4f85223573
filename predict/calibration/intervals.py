"""Intervals by the delta method: the offsets' covariance, carried through the model's Jacobian."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import SETTINGS, Deployment
from sweepfit.predict.load import Load, load_of
from sweepfit.predict.model.arrays import stack, with_jacobian
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.number import Array

# The scatter of sound points around the model, in logs, for each of FITTED_METRICS.
NOISE = np.array([0.04, 0.04, 0.1])


class Pick(NamedTuple):
    candidate: int  # its index
    narrows_by: float  # its deployment's intervals, as a share, after the picks before it


def linearize(deployment: Deployment, loads: Sequence[Load], calibration: Calibration) -> tuple[Array, Array]:
    """The logs of a settled deployment's metrics, and their Jacobian."""
    cases = stack([case_of(deployment, load) for load in loads])
    return with_jacobian(cases, np.tile(calibration.total_offsets(deployment), (len(cases), 1)))


@lru_cache(maxsize=256)
def covariance_of(deployment: Deployment, calibration: Calibration) -> Array:
    """Of a settled deployment's offsets, given the user's points on it. The levels' variances add up."""
    prior: Array = np.diag((calibration.spreads(deployment) ** 2).sum(axis=0))
    measured = calibration.find(deployment)
    if not measured:
        return prior
    try:
        cases = [
            case_of(replace(deployment, **{name: getattr(point, name) for name in SETTINGS}), load_of(point))
            for point in measured.points
        ]
    except InputError:  # the same card with less memory cannot run them
        return prior
    jacobian = with_jacobian(stack(cases), np.tile(calibration.total_offsets(deployment), (len(cases), 1)))[1]
    weights = np.array([point.weights for point in measured.points])
    return _posterior(prior, jacobian[:, :3] * np.sqrt(weights)[..., None])


def _posterior(prior: Array, jacobian: Array) -> Array:
    """Precisions add: (prior^-1 + J'J / noise^2)^-1."""
    design = (jacobian / NOISE[:, None]).reshape(-1, len(prior))
    return np.linalg.inv(np.linalg.inv(prior) + design.T @ design)


def deviations(jacobian: Array, covariance: Array) -> Array:
    """Standard deviations of the logs [load, metric]: sqrt(J C J' + noise^2). E2E scatters as throughput does."""
    noise = np.append(NOISE, NOISE[0])[: jacobian.shape[1]]
    result: Array = np.sqrt(((jacobian @ covariance) * jacobian).sum(axis=2) + noise**2)
    return result


def most_informative(candidates: Sequence[tuple[Deployment, Load]], calibration: Calibration, count: int) -> list[int]:
    """The candidates whose measurement would narrow the intervals over all of them most, best first."""
    return [pick.candidate for pick in narrowing(candidates, calibration, count)]


def narrowing(candidates: Sequence[tuple[Deployment, Load]], calibration: Calibration, count: int) -> list[Pick]:
    """Picks greedily within each deployment, and then merges them by their gain over all its candidates."""
    indices = defaultdict(list)
    for index, (deployment, _) in enumerate(candidates):
        indices[calibration.settle(deployment)[0]].append(index)
    worth: dict[Pick, float] = {}
    for deployment, own in indices.items():
        jacobian = linearize(deployment, [candidates[index][1] for index in own], calibration)[1][:, :3]
        covariance, left, ceiling = covariance_of(deployment, calibration), list(range(len(own))), np.inf
        for _ in range(min(count, len(own))):
            width = np.log(deviations(jacobian, covariance)).mean()
            posteriors = [_posterior(covariance, jacobian[index]) for index in left]
            gains = [width - np.log(deviations(jacobian, posterior)).mean() for posterior in posteriors]
            best = int(np.argmax(gains))
            ceiling = min(ceiling, gains[best] * len(own))  # keeps a deployment's picks in their order
            covariance = posteriors[best]
            worth[Pick(own[left.pop(best)], float(1 - np.exp(-gains[best])))] = ceiling
    return sorted(worth, key=lambda pick: -worth[pick])[:count]
