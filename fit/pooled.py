"""Fits the step-time model's offsets to observations, starting from another calibration."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sweepfit.fit.observations import Observation
from sweepfit.fit.solve import Problem, Solver, point_weights
from sweepfit.predict.calibration.coefficients import NAMES
from sweepfit.predict.calibration.file import Calibration, Measured, MeasuredPoint
from sweepfit.predict.calibration.intervals import NOISE
from sweepfit.predict.calibration.pooling import LEVELS, groups, hardware_name
from sweepfit.predict.deployment import IDENTITY, SETTINGS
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
# As NOISE, for pooled windows; and what one request adds to it, since nobody controls their lengths or arrivals.
_WINDOW_NOISE, _WINDOW_SCATTER = np.array([0.01, 0.01, 0.05]), np.array([0.3, 0.3, 1])
# Windows alone start from other offsets, with these spreads. None keeps the usual start.
_LIGHT_TRAFFIC = {
    # It never reaches the roofline's knee. A sharp one would charge for arithmetic twice at full load: in the slope
    # that was seen, and again past the knee. This one is about 1.25.
    "sharpness": (-1.8, 1),
    "sequence_us": (None, 2.5),  # a slope that the data sheet cannot explain is taken to go on, and not to level off
    "routing": (-1.5, 1.5),  # about 0.6: a small batch that is cheap may only have touched few of the experts so far
}


def fit_offsets(observations: Sequence[Observation], start: Calibration) -> Calibration:
    """`start`, moved toward the observations, which become its measured deployments."""
    index: dict[tuple[str, str], int] = {}  # of each level's groups, in the problem
    spreads, before, members, priors = [], [], {}, {}
    timed = {one.deployment.source for one in observations if np.isfinite(one.logs[1:]).any()}
    for deployment in dict.fromkeys(one.deployment for one in observations):
        path, known_offsets = [], start.group_offsets(deployment)
        for level, key, spread, known in zip(
            LEVELS, groups(deployment), start.spreads(deployment), known_offsets, strict=True
        ):
            if key and (level, key) not in index:
                before.append(known or {})
                index[level, key] = len(index)
                spreads.append(spread * (_BLIND_ROOM if level in _SET_UP and deployment.source not in timed else 1))
            if key:
                path.append(index[level, key])
        members[deployment], priors[deployment] = path, start.total_offsets(deployment)
    benchmarked = {members[one.deployment][-1] for one in observations if not one.point.from_production}
    for deployment, (*_, leaf) in members.items():
        for name, (offset, spread) in _LIGHT_TRAFFIC.items() if leaf not in benchmarked else ():
            spreads[leaf][at := NAMES.index(name)] = spread
            if offset:
                before[leaf] = before[leaf] | {name: float(offset - priors[deployment][at])}
                priors[deployment][at] = offset
    finest = np.array([members[one.deployment][-1] for one in observations])
    crowding = np.maximum(1, np.bincount(finest)[finest] / _INDEPENDENT_POINTS) ** _CROWDING
    # Windows are fitted closely, as they are all timed alike, but in the intervals they count as a few points in all.
    windows = np.array([one.point.from_production for one in observations])
    crowding[windows] = 1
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
    for (level, key), known, move in zip(index, before, moves.tolist(), strict=True):
        total = {name: known.get(name, 0.0) + change for name, change in zip(NAMES, move, strict=True)}
        offsets[level][key] = {name: round(x, 3) for name, x in total.items() if abs(x) >= _SMALLEST_OFFSET}
    weights = point_weights(solver.errors(moves), problem.noise) * (NOISE / problem.noise) ** 2
    for leaf in set(finest[windows].tolist()):
        own = windows & (finest == leaf)
        weights[own] /= np.maximum(1, weights[own].sum(axis=0) / min(_INDEPENDENT_POINTS, own.sum()))
    return replace(start, offsets=offsets, measured=_measured(observations, weights))


def _noise(observation: Observation) -> Array:
    """A mean over a handful of requests, or one inferred from Little's law, is less sure."""
    noise = NOISE.copy()
    samples = observation.point.ttft_samples
    if samples and observation.point.from_production:
        return np.array(np.hypot(_WINDOW_NOISE, _WINDOW_SCATTER / np.sqrt(samples)))
    if samples:
        noise[2] = np.hypot(noise[2], _TTFT_SCATTER / np.sqrt(samples))
    if observation.point.latency_basis == "little":
        noise *= 2
    return noise


def _measured(observations: Sequence[Observation], weights: Array) -> list[Measured]:
    found: dict[str, Measured] = {}
    for (point, deployment, load, *_, stand_in), weight in zip(observations, weights.round(3).tolist(), strict=True):
        group = groups(deployment)[-1] or ""
        if group not in found:
            labels = replace(select(point, IDENTITY), source=deployment.source, kv_dtype=deployment.kv_dtype)
            labels.engine_flags = deployment.engine.flags
            labels.extra = {"date": point.date} if deployment.engine.dated_release else {}
            found[group] = Measured(labels, hardware_name(deployment), group, [], stand_in=stand_in)
        measured = MeasuredPoint(
            **load.as_labels().known(),
            weights=weight,
            prompt_source=point.prompt_source if point.from_production else None,
            spread=load.spread,
            input_spread=load.input_spread,
            burstiness=load.burstiness,
            **{name: getattr(deployment, name) for name in SETTINGS},
        )
        found[group].points.append(measured)
    return list(found.values())
