"""The pooled, robust least-squares problem: an offset for each coefficient in each group, shrunk toward a prior."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg

from sweepfit.predict.arrays import log_metrics, with_slopes
from sweepfit.predict.coefficients import Array

# Student's t for the errors of points, and for the offsets of groups: outliers of either kind lose their pull.
POINT_FREEDOM = 3
GROUP_FREEDOM = 8
_DAMPING = 0.3
_SETTLED = 1e-3  # a step that lowers the cost by a smaller share than this is the last


@dataclass
class Problem:
    cases: Array  # [point, field of Case]
    logs: Array  # [point, metric], NaN where not measured
    noise: Array  # [point, metric]
    prior: Array  # [point, coefficient]: the offsets to start from
    members: Sequence[Sequence[int]]  # each point's groups, finest last. Points of one finest group share them all.
    spreads: Array  # [group, coefficient]


def point_weights(errors: Array, noise: Array) -> Array:
    """1 for a typical error, towards 0 for an outlier, and 0 for what was not measured."""
    return np.nan_to_num((POINT_FREEDOM + 1) / (POINT_FREEDOM + (errors / noise) ** 2))


class Solver:
    """Gauss-Newton with reweighting. The finest groups are eliminated first, and conjugate gradients do the rest."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        paths = {members[-1]: members[:-1] for members in problem.members}
        self.leaves = np.array(list(paths))
        position = {leaf: i for i, leaf in enumerate(paths)}
        self.leaf_of = np.array([position[members[-1]] for members in problem.members])
        self.rows = [np.flatnonzero(self.leaf_of == i) for i in range(len(paths))]
        ancestors = np.zeros((len(paths), len(problem.spreads)))
        for i, path in enumerate(paths.values()):
            ancestors[i, list(path)] = 1
        self.ancestors, self.descendants = csr_array(ancestors), csr_array(ancestors.T)

    def solve(self, steps: int = 30) -> Array:
        """The offsets [group, coefficient] to add to the prior."""
        offsets = np.zeros_like(self.problem.spreads)
        for step in range(steps):
            # At first everything is far off, and nothing can yet be called an outlier.
            noise = self.problem.noise * max(1.0, 6 * 0.6**step)
            logs, slopes = with_slopes(self.problem.cases, self.at_points(offsets))
            errors = self.problem.logs - logs[:, :3]
            before = self._cost(errors, noise, offsets)
            direction = self._newton(np.nan_to_num(errors), point_weights(errors, noise) / noise**2, slopes, offsets)
            for length in (1, 0.5, 0.25, 0.1, 0.03):
                trial = offsets + length * direction
                after = self._cost(self.errors(trial), noise, trial)
                if after < before:
                    offsets = trial
                    break
            if step > 3 and before - after < _SETTLED * before:
                break
        return offsets

    def at_points(self, offsets: Array) -> Array:
        total: Array = self.problem.prior + (self.ancestors @ offsets + offsets[self.leaves])[self.leaf_of]
        return total

    def errors(self, offsets: Array) -> Array:
        return self.problem.logs - log_metrics(self.problem.cases, self.at_points(offsets)[:, None])[:, 0, :3]

    def _sizes(self, offsets: Array) -> Array:
        sizes: Array = ((offsets / np.maximum(self.problem.spreads, 1e-9)) ** 2).sum(axis=1)
        return sizes

    def _cost(self, errors: Array, noise: Array, offsets: Array) -> float:
        points = (POINT_FREEDOM + 1) * np.nansum(np.log1p((errors / noise) ** 2 / POINT_FREEDOM))
        return float(points + (2 * GROUP_FREEDOM) * np.log1p(self._sizes(offsets) / (2 * GROUP_FREEDOM)).sum())

    def _newton(self, errors: Array, weights: Array, slopes: Array, offsets: Array) -> Array:
        spreads = self.problem.spreads * np.sqrt(1 + self._sizes(offsets) / (2 * GROUP_FREEDOM))[:, None]
        slopes, count = slopes[:, :3], spreads.shape[1]
        # The errors that the linearised model would have with no offsets at all.
        targets = errors + np.einsum("pmc,pc->pm", slopes, self.at_points(offsets) - self.problem.prior)
        design, targets = slopes * np.sqrt(weights)[..., None], targets * np.sqrt(weights)
        blocks = [design[rows].reshape(-1, count) for rows in self.rows]
        curvature = np.array([block.T @ block for block in blocks])
        pull = np.array([block.T @ targets[rows].ravel() for block, rows in zip(blocks, self.rows, strict=True)])
        scale = spreads[self.leaves][:, :, None] * spreads[self.leaves][:, None, :]
        covariance = scale * np.linalg.inv(np.eye(count) + scale * curvature)
        left = np.eye(count) - curvature @ covariance

        best = self._shared(left @ curvature, (left @ pull[..., None])[..., 0], spreads, offsets)
        shared = (self.ancestors @ best)[..., None]
        best[self.leaves] = (covariance @ (pull[..., None] - curvature @ shared))[..., 0]
        return best - offsets

    def _shared(self, curvature: Array, pull: Array, spreads: Array, guess: Array) -> Array:
        """Solves for the shared groups' offsets, in units of their spreads, from each finest group's evidence."""
        shape, size = spreads.shape, spreads.size

        def times(flat: Array) -> Array:
            felt = curvature @ (self.ancestors @ (spreads * flat.reshape(shape)))[..., None]
            product: Array = flat + (spreads * (self.descendants @ felt[..., 0])).ravel()
            return product

        blocks = (self.descendants @ curvature.reshape(len(curvature), -1)).reshape(*shape, -1)
        inverses = np.linalg.inv(np.eye(shape[1]) + _DAMPING * blocks * spreads[:, :, None] * spreads[:, None, :])
        system = LinearOperator((size, size), times, dtype=float)
        rough = LinearOperator((size, size), lambda flat: (inverses @ flat.reshape(*shape, 1)).ravel(), dtype=float)
        start = (guess / np.maximum(spreads, 1e-9)).ravel()
        missing = (spreads * (self.descendants @ pull)).ravel() - times(start)
        best: Array = spreads * (start + cg(system, missing, rtol=1e-3, maxiter=200, M=rough)[0]).reshape(shape)
        return best
