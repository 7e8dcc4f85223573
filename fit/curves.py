"""Plain regression over a sweep's load, for a model or a device with no description."""

import warnings
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np
from scipy.stats import t as student
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, Matern, WhiteKernel

from sweepfit.predict.calibration.coefficients import Array
from sweepfit.predict.calibration.file import Curve
from sweepfit.predict.model.arrays import METRICS
from sweepfit.predict.rows import LABELS, WORKLOAD
from sweepfit.results.schema import Point
from sweepfit.results.sweeps import e2e_ms, is_open, levels, load_of

FEWEST_LEVELS = 3
_REACH = 2  # how far past the measured loads a curve answers, as a factor


def fit_curve(sweep: Sequence[Point]) -> tuple[Curve, dict[str, list[float]]] | None:
    """The curve, and for each metric the errors, in logs, at inner levels held out one at a time."""
    sweep = [point | {"e2e_mean_ms": e2e_ms(point)} for point in sweep]
    loads = sorted({float(load_of(point)) for point in sweep} - {0})
    if len(loads) < FEWEST_LEVELS:
        return None
    lowest = loads[0] / _REACH if is_open(sweep[0]) else max(1, loads[0] / _REACH)
    grid = np.union1d(np.geomspace(lowest, loads[-1] * _REACH, 25).round(6), loads)
    metrics, errors = {}, {}
    for name in (*METRICS, "req_s"):
        found = np.log([(load_of(at[0]), median(point[name] for point in at)) for at in levels(sweep, name)])
        if len(found) >= FEWEST_LEVELS:
            ends, errors[name] = _regress(found[:, :1], found[:, 1], np.log(grid)[:, None])
            metrics[name] = [[float(f"{value:.5g}") for value in end] for end in np.exp(ends)]
    if not metrics:
        return None
    if "tpot_mean_ms" in metrics:
        metrics["request_tok_s"] = [[float(f"{1000 / ms:.5g}") for ms in end] for end in metrics["tpot_mean_ms"][::-1]]
    labels = {name: sweep[0].get(name) for name in (*LABELS, "load_mode", "max_num_seqs", "sweep_id")}
    labels |= {name: median(values) for name in WORKLOAD if (values := [p[name] for p in sweep if p.get(name)])}
    stated = {name: value for name, value in labels.items() if value is not None}
    return Curve(stated, "request_rate" if is_open(sweep[0]) else "concurrency", loads, grid.tolist(), metrics), errors


def _regress(x: Array, y: Array, grid: Array) -> tuple[Array, list[float]]:
    """A Gaussian process in logs: a power law, with smooth bends and noise. Gives its 80% band and middle."""
    bends = ConstantKernel(0.3, (0.01, 30)) * Matern(3, (1.5, 10), nu=1.5)
    kernel = DotProduct(10, "fixed") + bends + WhiteKernel(1e-3, (4e-4, 0.1))

    def fitted(rows: Any) -> GaussianProcessRegressor:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return GaussianProcessRegressor(kernel).fit(x[rows], y[rows])

    everything = np.arange(len(x))
    inner = everything[1:-1][:: 1 + len(x) // 12]
    guesses = np.array([np.ravel(fitted(everything != i).predict(x[[i]], return_std=True)) for i in inner])
    errors = guesses[:, 0] - y[inner]
    middle, deviation = fitted(everything).predict(grid, return_std=True)
    # Held-out errors can widen the band. They are too few to narrow it.
    width = student.ppf(0.9, len(x) - 1) * max(1, np.sqrt(np.mean((errors / guesses[:, 1]) ** 2))) * deviation
    return middle + np.outer([-1, 0, 1], np.minimum(width, 10)), errors.tolist()
