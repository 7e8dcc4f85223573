"""Fits the step-time model's offsets to observations, starting from another calibration."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sweepfit.fit.observations import Observation
from sweepfit.fit.solve import Problem, Solver, point_weights
from sweepfit.predict.calibration.coefficients import NAMES
from sweepfit.predict.calibration.file import Calibration, Measured, MeasuredPoint
from sweepfit.predict.calibration.intervals import NOISE
from sweepfit.predict.calibration.pooling import LEVELS, groups, hardware_name
from sweepfit.predict.deployment import IDENTITY, SETTINGS, Deployment
from sweepfit.predict.model.arrays import stack
from sweepfit.predict.model.number import Array
from sweepfit.predict.rows import select

_SMALLEST_OFFSET = 0.002
# Throughput alone cannot tell prefill from decoding from the harness's own time. What is odd in such points is put
# down to their set-up, rather than to the GPU or the model, by this much more room for these groups.
_SET_UP, _BLIND_ROOM = ("source", "machine"), 3
# A deployment's points share the model's faults, so many of them say less than as many independent ones would.
_INDEPENDENT_POINTS, _CROWDING = 5, 0.4
_TTFT_SCATTER = 0.15  # of one request, in logs


class Group(NamedTuple):
    """One that a deployment belongs to."""

    level: str
    key: str
    spreads: Array  # of its offsets, by coefficient


def fit_offsets(
    observations: Sequence[Observation], start: Calibration, regroup: Callable[[Deployment, Group], Group] | None = None
) -> Calibration:
    """`start`, moved toward the observations, which become its measured deployments."""
    index: dict[tuple[str, str], int] = {}  # of each level's groups, in the problem
    spreads, members, priors = [], defaultdict(list), {}
    timed = {one.deployment.source for one in observations if np.isfinite(one.logs[1:]).any()}
    for deployment in dict.fromkeys(one.deployment for one in observations):
        priors[deployment] = start.total_offsets(deployment)
        for level, key, spread in zip(LEVELS, groups(deployment), start.spreads(deployment), strict=True):
            if not key:
                continue
            group = Group(
                level, key, spread * (_BLIND_ROOM if level in _SET_UP and deployment.source not in timed else 1)
            )
            group = regroup(deployment, group) if regroup else group
            if group[:2] not in index:
                index[group.level, group.key] = len(index)
                spreads.append(group.spreads)
            members[deployment].append(index[group.level, group.key])
    finest = np.array([members[one.deployment][-1] for one in observations])
    crowding = np.maximum(1, np.bincount(finest)[finest] / _INDEPENDENT_POINTS) ** _CROWDING
    problem = Problem(
        stack([one.case for one in observations]),
        np.array([one.logs for one in observations]),
        np.array([_noise(one) for one in observations]) * crowding[:, None],
        np.array([priors[one.deployment] for one in observations]),
        [members[one.deployment] for one in observations],
        np.array(spreads),
    )
    solver = Solver(problem)
    moves = solver.solve()
    offsets = {level: dict(start.offsets.get(level, {})) for level in LEVELS}
    for (level, key), move in zip(index, moves.tolist(), strict=True):
        known = offsets[level].get(key, {})
        total = {name: known.get(name, 0.0) + change for name, change in zip(NAMES, move, strict=True)}
        offsets[level][key] = {name: round(x, 3) for name, x in total.items() if abs(x) >= _SMALLEST_OFFSET}
    weights = point_weights(solver.errors(moves), problem.noise) * (NOISE / problem.noise) ** 2
    return replace(start, offsets=offsets, measured=_measured(observations, weights))


def _noise(observation: Observation) -> Array:
    """A mean over a handful of requests, or one inferred from Little's law, is less sure."""
    noise = NOISE.copy()
    if samples := observation.point.ttft_samples:
        noise[2] = np.hypot(noise[2], _TTFT_SCATTER / np.sqrt(samples))
    if observation.point.latency_basis == "little":
        noise *= 2
    return noise


def _measured(observations: Sequence[Observation], weights: Array) -> list[Measured]:
    found: dict[str, Measured] = {}
    for (point, deployment, load, *_), weight in zip(observations, weights.round(3).tolist(), strict=True):
        group = groups(deployment)[-1] or ""
        if group not in found:
            labels = replace(select(point, IDENTITY), source=deployment.source, kv_dtype=deployment.kv_dtype)
            found[group] = Measured(labels, hardware_name(deployment), group, [])
        measured = MeasuredPoint(
            load_mode=load.mode,
            concurrency=load.concurrency,
            request_rate=load.rate,
            input_tokens=load.input_tokens,
            output_tokens=load.output_tokens,
            cache_hit=load.cache_hit,
            num_requests=load.requests,
            weights=weight,
            **{name: getattr(deployment, name) for name in SETTINGS},
        )
        found[group].points.append(measured)
    return list(found.values())
