"""Which loads are worth measuring next: those that would narrow the intervals most, to first order."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.calibration.intervals import NOISE, belief_about, posterior
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import Load
from sweepfit.predict.model.arrays import stack, with_jacobian
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.number import Array


class Pick(NamedTuple):
    candidate: int  # its index
    narrows_by: float  # its deployment's intervals, as a share, after the picks before it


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
        centre, covariance, _ = belief_about(deployment, calibration)
        cases = stack([case_of(deployment, candidates[index][1]) for index in own])
        jacobian = with_jacobian(cases, np.tile(centre, (len(cases), 1)))[1][:, :3]
        left, ceiling = list(range(len(own))), np.inf
        for _ in range(min(count, len(own))):
            width = _log_width(jacobian, covariance)
            posteriors = [posterior(covariance, jacobian[index]) for index in left]
            gains = [width - _log_width(jacobian, after) for after in posteriors]
            best = int(np.argmax(gains))
            ceiling = min(ceiling, gains[best] * len(own))  # keeps a deployment's picks in their order
            covariance = posteriors[best]
            worth[Pick(own[left.pop(best)], float(1 - np.exp(-gains[best])))] = ceiling
    return sorted(worth, key=lambda pick: -worth[pick])[:count]


def _log_width(jacobian: Array, covariance: Array) -> float:
    """The mean log of the standard deviations, each of which is sqrt(J C J' + noise^2)."""
    return float(np.log(((jacobian @ covariance) * jacobian).sum(axis=2) + NOISE**2).mean() / 2)
