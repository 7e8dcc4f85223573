"""Fits the step-time model's offsets to observations, starting from another calibration."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sweepfit.fit.observations import Observation
from sweepfit.fit.solve import Problem, Solver, point_weights
from sweepfit.predict.calibration.coefficients import LEVELS, NAMES, Array, groups, hardware_name
from sweepfit.predict.calibration.file import SETTINGS, Calibration, Measured
from sweepfit.predict.calibration.intervals import NOISE, covariance, deviations, slopes_at
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.model.arrays import stack
from sweepfit.predict.rows import LABELS

_SMALLEST_OFFSET = 0.002
# Throughput alone cannot tell prefill from decoding from the harness's own time. What is odd in such points is put
# down to their set-up, rather than to the GPU or the model, by this much more room for these groups.
_SET_UP, _BLIND_ROOM = ("source", "machine"), 3
# A deployment's points share the model's faults, so many of them say less than as many independent ones would.
_INDEPENDENT_POINTS, _CROWDING = 5, 0.4


def fit_offsets(observations: Sequence[Observation], start: Calibration) -> Calibration:
    """`start`, moved toward the observations, which become its measured deployments."""
    index: dict[tuple[str, str], int] = {}
    spreads, before, members, priors = [], [], {}, {}
    timed = {o.deployment.source for o in observations if np.isfinite(o.logs[1:]).any()}
    for d in dict.fromkeys(o.deployment for o in observations):
        path = []
        for level, key, spread, known in zip(LEVELS, groups(d), start.spreads(d), start.group_offsets(d), strict=True):
            if key and (level, key) not in index:
                index[level, key] = len(index)
                spreads.append(spread * (_BLIND_ROOM if level in _SET_UP and d.source not in timed else 1))
                before.append(known or {})
            path += [index[level, key]] if key else []
        members[d], priors[d] = path, start.total_offsets(d)
    finest = np.array([members[o.deployment][-1] for o in observations])
    crowding = np.maximum(1, np.bincount(finest)[finest] / _INDEPENDENT_POINTS) ** _CROWDING
    problem = Problem(
        stack([o.case for o in observations]),
        np.array([o.logs for o in observations]),
        np.array([_noise(o) for o in observations]) * crowding[:, None],
        np.array([priors[o.deployment] for o in observations]),
        [members[o.deployment] for o in observations],
        np.array(spreads),
    )
    solver = Solver(problem)
    moves = solver.solve()
    offsets = {level: dict(start.offsets.get(level, {})) for level in LEVELS}
    for (level, key), known, move in zip(index, before, moves.tolist(), strict=True):
        total = {name: known.get(name, 0.0) + change for name, change in zip(NAMES, move, strict=True)}
        offsets[level][key] = {name: round(x, 3) for name, x in total.items() if abs(x) >= _SMALLEST_OFFSET}
    weights = point_weights(solver.errors(moves), problem.noise) * (NOISE / problem.noise) ** 2
    return replace(start, offsets=offsets, measured=_measured(observations, weights))


def _noise(o: Observation) -> Array:
    """A mean over a handful of requests, or one inferred from Little's law, is less sure."""
    noise = NOISE.copy()
    if samples := o.point.get("ttft_samples"):
        noise[2] = np.hypot(noise[2], 0.15 / np.sqrt(samples))
    if o.point.get("latency_basis") == "little":
        noise *= 2
    return noise


def _measured(observations: Sequence[Observation], weights: Array) -> list[Measured]:
    found: dict[str, Measured] = {}
    for o, weight in zip(observations, weights.round(3).tolist(), strict=True):
        d, load, group = o.deployment, o.load, groups(o.deployment)[-1] or ""
        if group not in found:
            labels = {name: o.point.get(name) for name in LABELS} | {"source": d.source, "kv_dtype": d.kv_dtype}
            found[group] = Measured(_stated(labels), hardware_name(d), group, [])
        point = {"load_mode": load.mode, "concurrency": load.concurrency, "request_rate": load.rate}
        point |= {"input_tokens": load.input_tokens, "output_tokens": load.output_tokens, "cache_hit": load.cache_hit}
        point |= {"num_requests": load.requests, **{name: getattr(d, name) for name in SETTINGS}}
        found[group].points.append(_stated(point | {"weights": weight}))
    return list(found.values())


def _stated(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if value is not None}


def errors_of(observations: Sequence[Observation], calibration: Calibration) -> tuple[Array, Array]:
    """Predicted minus measured logs [point, metric], and the standard deviations that the model expected."""
    rows: dict[Deployment, list[int]] = {}
    for row, o in enumerate(observations):
        rows.setdefault(calibration.settle(o.deployment)[0], []).append(row)
    errors, expected = np.empty((2, len(observations), 3))
    for d, own in rows.items():
        logs, slopes = slopes_at(d, [observations[row].load for row in own], calibration)
        errors[own] = logs[:, :3] - [observations[row].logs for row in own]
        expected[own] = deviations(slopes[:, :3], covariance(d, calibration))
    return errors, expected
