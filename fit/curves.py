"""Plain regression over a sweep's load, for a model or a device with no description."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.stats import t as student
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, Matern, WhiteKernel

from sweepfit.fit.observations import left_out
from sweepfit.fit.report import LeftOut, Score
from sweepfit.fit.validate import score
from sweepfit.predict.calibration.file import CURVE_LABELS, Curve
from sweepfit.predict.load import WORKLOAD
from sweepfit.predict.model.arrays import FITTED_METRICS, METRICS
from sweepfit.predict.model.number import Array
from sweepfit.predict.rows import select
from sweepfit.results.point import Point
from sweepfit.results.sweeps import e2e_ms, is_open, levels, load_of, sweeps

MIN_LEVELS = 3
MAX_LEVELS = 50  # a Gaussian process costs the cube of its points, and more of them cannot show it finer bends
_HELD_OUT_LEVELS = 12  # at most
_REACH = 2  # how far past the measured loads a curve answers, as a factor
_MAX_LOG_WIDTH = 10


def fit_curves(
    undescribed: Sequence[tuple[Point, str]], validate: bool
) -> tuple[list[Curve], list[Score], list[LeftOut]]:
    """A curve for each sweep that has enough loads. Each point comes with why the step-time model cannot take it."""
    reasons = {id(point): reason for point, reason in undescribed}
    curves, unfitted = [], []
    errors: dict[str, list[float]] = defaultdict(list)
    for sweep in sweeps(point for point, _ in undescribed):
        if found := _fit_curve(sweep, reasons[id(sweep[0])], validate):
            curves.append(found[0])
            for metric, values in found[1].items():
                errors[metric] += values
        else:
            lack = f"a curve needs {MIN_LEVELS} loads, and the step-time model cannot be used"
            unfitted += [left_out(point, f"{lack}: {reasons[id(point)]}") for point in sweep]
    return curves, [score("curve", name, np.array(errors[name])) for name in FITTED_METRICS if name in errors], unfitted


def _fit_curve(sweep: Sequence[Point], reason: str, validate: bool) -> tuple[Curve, dict[str, list[float]]] | None:
    """The curve, and for each metric the errors, in logs, at inner levels held out one at a time."""
    sweep = [replace(point, e2e_mean_ms=e2e_ms(point)) for point in sweep]
    loads = sorted({float(load_of(point)) for point in sweep} - {0})
    if len(loads) < MIN_LEVELS:
        return None
    axis: Literal["concurrency", "request_rate"] = "request_rate" if is_open(sweep[0]) else "concurrency"
    lowest = loads[0] / _REACH if axis == "request_rate" else max(1, loads[0] / _REACH)
    grid = np.union1d(np.geomspace(lowest, loads[-1] * _REACH, 25).round(6), loads)
    metrics, errors = {}, {}
    for name in (*METRICS, "req_s"):
        logs = np.log([(load_of(at[0]), median(getattr(point, name) for point in at)) for at in levels(sweep, name)])
        if len(logs) >= MIN_LEVELS:
            logs = _thinned(logs)
            band, errors[name] = _regress(logs[:, :1], logs[:, 1], np.log(grid)[:, None], validate)
            metrics[name] = _rounded(np.exp(band))
    if not metrics:
        return None
    if "tpot_mean_ms" in metrics:
        metrics["request_tok_s"] = _rounded(1000 / np.array(metrics["tpot_mean_ms"][::-1]))
    labels = select(sweep[0], CURVE_LABELS)
    for name in WORKLOAD:
        values = [value for point in sweep if (value := getattr(point, name))]
        setattr(labels, name, median(values) if values else None)
    return Curve(labels, axis, loads, grid.tolist(), metrics, reason), errors


def _rounded(band: Array) -> list[list[float]]:
    return [[float(f"{value:.5g}") for value in series] for series in band]


def _thinned(logs: Array) -> Array:
    """Levels that are evenly spaced in the log of the load. Means of neighbours would hide the scatter of one point."""
    if len(logs) <= MAX_LEVELS:
        return logs
    nearest = np.searchsorted(logs[:, 0], np.linspace(logs[0, 0], logs[-1, 0], MAX_LEVELS // 2))
    # Half are evenly spaced in rank, lest a far level leave nearly all the others out.
    ranks = np.linspace(0, len(logs) - 1, MAX_LEVELS // 2).round().astype(int)
    return logs[np.union1d(nearest, ranks)]


def _regress(x: Array, y: Array, grid: Array, validate: bool) -> tuple[Array, list[float]]:
    """A Gaussian process in logs: a power law, with smooth bends and noise. Gives its 80% band and middle."""
    bends = ConstantKernel(0.3, (0.01, 30)) * Matern(3, (1.5, 10), nu=1.5)
    kernel = DotProduct(10, "fixed") + bends + WhiteKernel(1e-3, (4e-4, 0.1))

    def fitted(rows: NDArray[np.integer | np.bool], model: GaussianProcessRegressor) -> GaussianProcessRegressor:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return clone(model).fit(x[rows], y[rows])

    everything = np.arange(len(x))
    whole = fitted(everything, GaussianProcessRegressor(kernel))
    # Errors that are reported need the kernel tuned afresh without each level. For a band alone, that is too slow.
    again = whole if validate else GaussianProcessRegressor(whole.kernel_, optimizer=None)
    inner = everything[1:-1][:: 1 + len(x) // _HELD_OUT_LEVELS]
    guesses = np.array([np.ravel(fitted(everything != i, again).predict(x[[i]], return_std=True)) for i in inner])
    errors = guesses[:, 0] - y[inner]
    middle, deviation = whole.predict(grid, return_std=True)
    # Held-out errors can widen the band. They are too few to narrow it.
    width = student.ppf(0.9, len(x) - 1) * max(1, np.sqrt(np.mean((errors / guesses[:, 1]) ** 2))) * deviation
    return middle + np.outer([-1, 0, 1], np.minimum(width, _MAX_LOG_WIDTH)), errors.tolist()
