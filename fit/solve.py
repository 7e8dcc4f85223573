"""The pooled, robust least-squares problem: an offset for each coefficient in each group, shrunk toward a prior."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg

from sweepfit.predict.model.arrays import log_metrics, with_jacobian
from sweepfit.predict.model.number import Array

# Errors follow Student's t, and so do the finest groups' offsets: an odd point or deployment loses its pull.
POINT_FREEDOM = 3
LEAF_FREEDOM = 8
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
    """Levenberg-Marquardt with reweighting. It eliminates the finest groups, then uses conjugate gradients."""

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
        offsets, damping = np.zeros_like(self.problem.spreads), 30.0
        for step in range(steps):
            # At first everything is far off, and nothing can yet be called an outlier.
            noise = self.problem.noise * max(1.0, 4 * 0.7**step)
            logs, jacobian = with_jacobian(self.problem.cases, self.at_points(offsets))
            errors = self.problem.logs - logs[:, :3]
            before, weights = self._costs(noise, offsets)[1], point_weights(errors, noise) / noise**2
            for _ in range(6):
                trial = self._newton(np.nan_to_num(errors), weights, jacobian, offsets, damping)
                trial = self._retreated(noise, offsets, trial)
                after = self._costs(noise, trial)[1]
                if after < before:
                    offsets, damping = trial, damping / 2.5
                    break
                damping = 4 * damping + 1
            if step > 4 and before - after < _SETTLED * before:
                break
        return offsets

    def at_points(self, offsets: Array) -> Array:
        total: Array = self.problem.prior + (self.ancestors @ offsets + offsets[self.leaves])[self.leaf_of]
        return total

    def errors(self, offsets: Array) -> Array:
        return self.problem.logs - log_metrics(self.problem.cases, self.at_points(offsets)[:, None])[:, 0, :3]

    def _sizes(self, offsets: Array) -> Array:
        """Each group's squared distance from its prior, in spreads."""
        sizes: Array = ((offsets / np.maximum(self.problem.spreads, 1e-9)) ** 2).sum(axis=1)
        return sizes

    def _costs(self, noise: Array, offsets: Array) -> tuple[Array, float]:
        """Of each finest group with its points, and of everything."""
        points = (POINT_FREEDOM + 1) * np.nansum(np.log1p((self.errors(offsets) / noise) ** 2 / POINT_FREEDOM), axis=1)
        sizes = self._sizes(offsets)
        leaves = np.bincount(self.leaf_of, points) + LEAF_FREEDOM * np.log1p(sizes[self.leaves] / LEAF_FREEDOM)
        return leaves, float(leaves.sum() + sizes.sum() - sizes[self.leaves].sum())

    def _retreated(self, noise: Array, offsets: Array, trial: Array) -> Array:
        """A deployment that stepped over a kink goes part of the way back, so that it does not hold up the rest."""
        move = self.ancestors @ (trial - offsets) + (trial - offsets)[self.leaves]
        options = np.tile(trial, (4, 1, 1))
        options[:, self.leaves] -= (
            np.array([0, 0.5, 0.8, 1])[:, None, None] * move * (self.problem.spreads[self.leaves] > 0)
        )
        best = np.argmin([self._costs(noise, option)[0] for option in options], axis=0)
        trial[self.leaves] = options[best, self.leaves]
        return trial

    def _newton(self, errors: Array, weights: Array, jacobian: Array, offsets: Array, damping: float) -> Array:
        """The Gauss-Newton step: minimises |sqrt(weights) (errors - J move)|^2 + |offsets / spreads|^2."""
        # Damping is a tighter prior, centred nearer to where we are.
        centre = offsets * damping / (1 + damping)
        spreads = self.problem.spreads / np.sqrt(1 + damping)
        spreads[self.leaves] *= np.sqrt(1 + self._sizes(offsets)[self.leaves] / LEAF_FREEDOM)[:, None]
        jacobian, count = jacobian[:, :3], spreads.shape[1]
        # The errors that the linearised model would have at the centre.
        targets = errors + np.einsum("pmc,pc->pm", jacobian, self.at_points(offsets) - self.at_points(centre))
        design, targets = jacobian * np.sqrt(weights)[..., None], targets * np.sqrt(weights)
        blocks = [design[rows].reshape(-1, count) for rows in self.rows]
        curvature = np.array([block.T @ block for block in blocks])
        gradient = np.array([block.T @ targets[rows].ravel() for block, rows in zip(blocks, self.rows, strict=True)])
        scale = spreads[self.leaves][:, :, None] * spreads[self.leaves][:, None, :]
        covariance = scale * np.linalg.inv(np.eye(count) + scale * curvature)
        # What each finest group leaves for the shared ones to explain: a Schur complement.
        left = np.eye(count) - curvature @ covariance

        best = self._shared(left @ curvature, (left @ gradient[..., None])[..., 0], spreads, offsets - centre)
        shared = (self.ancestors @ best)[..., None]
        best[self.leaves] = (covariance @ (gradient[..., None] - curvature @ shared))[..., 0]
        return centre + best

    def _shared(self, curvature: Array, gradient: Array, spreads: Array, guess: Array) -> Array:
        """Solves for the shared groups' offsets, in units of their spreads, from each finest group's evidence."""
        shape, size = spreads.shape, spreads.size

        def matvec(flat: Array) -> Array:
            response = curvature @ (self.ancestors @ (spreads * flat.reshape(shape)))[..., None]
            product: Array = flat + (spreads * (self.descendants @ response[..., 0])).ravel()
            return product

        blocks = (self.descendants @ curvature.reshape(len(curvature), -1)).reshape(*shape, -1)
        inverses = np.linalg.inv(np.eye(shape[1]) + 0.1 * blocks * spreads[:, :, None] * spreads[:, None, :])
        system = LinearOperator((size, size), matvec, dtype=float)
        preconditioner = LinearOperator(
            (size, size), lambda flat: (inverses @ flat.reshape(*shape, 1)).ravel(), dtype=float
        )
        start = (guess / np.maximum(spreads, 1e-9)).ravel()
        residual = (spreads * (self.descendants @ gradient)).ravel() - matvec(start)
        best: Array = spreads * (start + cg(system, residual, rtol=1e-3, maxiter=200, M=preconditioner)[0]).reshape(
            shape
        )
        return best
