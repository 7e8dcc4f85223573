"""Intervals from seeded draws of the coefficients. Each end is one draw's answer, so it is finite."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sweepfit.common.errors import InputError
from sweepfit.predict.calibration.coefficients import NAMES, PRIORS, Coefficients, values_at
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.calibration.gaps import gaps
from sweepfit.predict.deployment import SETTINGS, Deployment
from sweepfit.predict.load import Load
from sweepfit.predict.model.arrays import METRICS, log_metrics, stack, with_jacobian
from sweepfit.predict.model.batch import HORIZON_S
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.number import Array

# The scatter of sound points around the model, in logs, for each of FITTED_METRICS.
NOISE = np.array([0.04, 0.04, 0.1])
DRAWS = 200
_GAP_WIDENING = 1.6  # of the spreads of the coefficients that no measurement bears on: a judgement, not a fit
# In logs, on the fast side: the published runs with separate pools are tuned, and beat the draws. Set on those runs.
_TUNED_POOLS = 0.4
_FARTHEST = 3  # in logs: a load further than this from those measured is no less known
# Light traffic cannot show where the experts' cost levels off, so past it the slow side grows this much faster.
_UNSEEN_EXPERTS, _SLOWER = np.array([3, 3, 1, 3]), np.array([-1, 1, 1, 1])  # for each of METRICS
_ANCHORS = 24  # of a deployment's points, those that each draw is held to
_AS_METRICS = [0, 1, 2, 1]  # from FITTED_METRICS to METRICS: E2E is mostly TPOT
# The draw of rank r stands for the normal quantile of (r + 1/2) / DRAWS.
RANK_SCORES = np.array([NormalDist().inv_cdf((rank + 0.5) / DRAWS) for rank in range(DRAWS)])


class Belief(NamedTuple):
    """About one deployment's offsets."""

    centre: Array
    covariance: Array
    draws: Array  # [draw, coefficient]

    @property
    def drawn_coefficients(self) -> Coefficients[Array]:
        return Coefficients(*values_at(self.draws).T)


@cache
def _standard_normals() -> Array:
    """[draw, coefficient then metric]. Mirrored and orthogonal, so that their covariance has no sampling error."""
    normals = np.random.default_rng(0).standard_normal((DRAWS // 2, len(NAMES) + len(NOISE)))
    half = np.linalg.qr(normals)[0] * math.sqrt(DRAWS / 2)
    return np.vstack([half, -half])


@lru_cache(maxsize=256)
def belief_about(deployment: Deployment, calibration: Calibration) -> Belief:
    """Of a settled deployment. The levels' variances add up, and the user's points on it then narrow them."""
    centre, normals = calibration.total_offsets(deployment), _standard_normals()[:, : len(NAMES)]
    unknown = {kind for gap in gaps(deployment, calibration) for kind in gap.kinds}
    widening = [_GAP_WIDENING if prior.kind in unknown else 1 for prior in PRIORS.values()]
    spreads = np.sqrt((calibration.spreads(deployment) ** 2).sum(axis=0)) * widening
    before = Belief(centre, np.diag(spreads**2), centre + normals * spreads)
    if not (measured := calibration.find(deployment)):
        return before
    try:
        settings = ({name: getattr(point, name) for name in SETTINGS} for point in measured.points)
        cases = stack(
            [case_of(replace(deployment, **s), p.load) for s, p in zip(settings, measured.points, strict=True)]
        )
    except InputError:  # the same card with less memory cannot run them
        return before
    logs, jacobian = (part[:, :3] for part in with_jacobian(cases, np.tile(centre, (len(cases), 1))))
    root_weights = np.sqrt([point.weights for point in measured.points])
    covariance = posterior(before.covariance, jacobian * root_weights[..., None])
    draws = centre + normals @ np.linalg.cholesky(covariance).T

    # That covariance is of the linearised model. Where the real one bends, a draw would miss the user's own points,
    # so Gauss-Newton steps take each back to what the linear model says there: x += C J' W (linear - f(x)).
    rows = np.unique(np.linspace(0, len(cases) - 1, _ANCHORS).round().astype(int))
    linear = logs[rows, None] + np.einsum("pmc,dc->pdm", jacobian[rows], draws - centre)
    scaled = jacobian[rows] * root_weights[rows, :, None]
    pull = scaled * (root_weights[rows] / NOISE**2)[..., None] @ posterior(before.covariance, scaled)
    for _ in range(2):
        missed = linear - log_metrics(cases[rows], _for_each(draws, len(rows)))[..., :3]
        draws = draws + np.einsum("pdm,pmc->dc", missed.clip(-0.5, 0.5), pull)  # one past a kink must not fly off
    return Belief(centre, covariance, draws)


def posterior(prior: Array, jacobian: Array) -> Array:
    """Precisions add: (prior^-1 + J'J / noise^2)^-1."""
    design = (jacobian / NOISE[:, None]).reshape(-1, len(prior))
    return np.linalg.inv(np.linalg.inv(prior) + design.T @ design)


def drawn_logs(deployment: Deployment, loads: Sequence[Load], calibration: Calibration) -> tuple[Array, Array]:
    """Of a settled deployment's METRICS: their logs [load, metric], and the draws' in order [load, metric, rank]."""
    centre, _, draws = belief_about(deployment, calibration)
    offsets = np.vstack([centre, draws])
    logs = log_metrics(stack([case_of(deployment, load) for load in loads]), _for_each(offsets, len(loads)))
    if endless := {
        row: load.rate for row, load in enumerate(loads) if load.rate and not (load.requests or load.conversations)
    }:
        runs = [replace(loads[row], num_requests=1 + round(rate * HORIZON_S)) for row, rate in endless.items()]
        bounded = log_metrics(stack([case_of(deployment, run) for run in runs]), _for_each(draws, len(runs)))
        waits = [METRICS.index("ttft_mean_ms"), METRICS.index("e2e_mean_ms")]
        for row, run in zip(endless, bounded, strict=True):
            logs[row][1:, waits] = np.minimum(logs[row][1:, waits], run[:, waits])
    noise = drawn_noise(deployment, loads, calibration)
    return logs[:, 0], np.sort((logs[:, 1:] + noise).swapaxes(1, 2))


def drawn_noise(deployment: Deployment, loads: Sequence[Load], calibration: Calibration) -> Array:
    """What the model itself misses, in logs [load, draw, metric], with one load for all where they do not differ."""
    noise: Array = (_standard_normals()[:, len(NAMES) :] * NOISE)[None, :, _AS_METRICS]
    if measured := calibration.find(deployment):
        distances = _distances(loads, [point.load for point in measured.points])[:, None, None]
        if deployment.model.experts and all(point.from_production for point in measured.points):
            distances = distances * (1 + _UNSEEN_EXPERTS * (noise * _SLOWER > 0))
        noise = noise * (1 + distances)
    elif deployment.prefill_gpus:
        noise = noise + _TUNED_POOLS * np.maximum(noise[..., :1] / NOISE[0], 0) * [1, -1, 0, -1]
    return noise


def _distances(loads: Sequence[Load], measured: Sequence[Load]) -> Array:
    """How far each lies outside the measured loads, in logs. The model's own faults grow with it, as no draw shows."""
    here, there = np.log([load.place for load in loads]), np.log([load.place for load in measured])
    same_kind = np.equal.outer([not load.rate for load in loads], [not load.rate for load in measured])
    outside = np.maximum(there.min(axis=0) - here, here - there.max(axis=0)).clip(0)
    # Users and rates are not on one scale.
    outside[:, 0] = np.where(same_kind.all(axis=1), outside[:, 0], ~same_kind.any(axis=1))
    distances: Array = np.linalg.norm(outside, axis=1).clip(max=_FARTHEST)
    return distances


def interval_ranks(deployment: Deployment, calibration: Calibration) -> NDArray[np.int_]:
    """Of the draws in rising order, those that end an 80% interval [metric, end]."""
    measured, widths = calibration.find(deployment), calibration.widths
    if measured and measured.widths:
        widths = replace(widths, measured=measured.widths)
    scores = widths.scores(measured=bool(measured))[_AS_METRICS]
    return np.interp(scores, RANK_SCORES, np.arange(DRAWS)).round().astype(int)


def interval_factors(deployment: Deployment, loads: Sequence[Load], calibration: Calibration) -> Array:
    """The ends of the 80% intervals of a settled deployment's METRICS, over their values [load, metric, end]."""
    logs, drawn = drawn_logs(deployment, loads, calibration)
    ranks = interval_ranks(deployment, calibration)
    low, high = (np.take_along_axis(drawn, ranks[None], axis=2) - logs[..., None]).T
    floor = NOISE[_AS_METRICS, None] / 2  # at a kink, nearly all the draws may fall on one side
    return np.exp([np.minimum(low, -floor), np.maximum(high, floor)]).T


def _for_each(offsets: Array, cases: int) -> Array:
    return np.broadcast_to(offsets, (cases, *offsets.shape))
