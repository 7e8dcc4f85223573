"""Fits the shipped calibration so that it holds for an author whom it has not seen.

    python -m benchmarks.ship ../shared/data configs/data/calibration.json

Each author weighs the same, and has a bounded pull, so an offset moves only as far as independent authors agree.
Nothing is fitted to a card or a machine: where one author alone measured it, their quirks would become the card's.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.reference import is_scored, reference_points
from sweepfit.common.files import write_text
from sweepfit.fit.observations import Observation
from sweepfit.fit.pooled import fit_offsets
from sweepfit.fit.validate import errors_of, mean_errors
from sweepfit.predict.calibration.coefficients import NAMES, PRIORS
from sweepfit.predict.calibration.file import Calibration, Widths
from sweepfit.predict.calibration.pooling import LEVELS, SPREADS, groups, hardware_name
from sweepfit.predict.calibration.scheduling import Scheduling
from sweepfit.predict.deployment import MODEL_VERSION
from sweepfit.predict.model.arrays import stack, with_jacobian
from sweepfit.predict.model.number import Array

SHARED = ("all", "engine", "era", "vendor", "format", "architecture", "model")
TYPICAL = np.array([0.1, 0.1, 0.25])  # in logs: an error much over this has little more pull than one of this size
FEW_ROWS = 3  # an author with this many counts half
ROWS_EACH = 70  # of an author's for one engine, at most, which keeps a fit to seconds
STEPS = 6
SHARED_SLOWDOWN = 0.2  # the spread by which an engine, a format or a model may be slower in every step
BLOCKS = 4  # of authors, which are held out in turn to choose the recipe and the intervals' widths
OWN_POINTS = 6
UNFITTED = Calibration({}, Widths([1.28] * 3, [1.28] * 3), [], [], {}, MODEL_VERSION)

# benchmarks/scheduler.py sets the others against the scheduler, of which public rows say little.
_PHYSICAL = ~np.isin(NAMES, [field.name for field in fields(Scheduling)])
# Another vendor's kernels may use less of the peaks than NVIDIA's. With latencies of its own too, a vendor's best card
# could lose to a poor one.
_EFFICIENCIES = np.array([name.endswith(("_bandwidth", "_flops")) for name in NAMES])


class Recipe(NamedTuple):
    evidence: float  # the independent points that one author counts for, against the priors
    set_ups: bool  # whether each author has offsets of their own, for what went unrecorded


RECIPES = (Recipe(1.5, False), Recipe(3, True), Recipe(8, True))  # held-out authors choose one


class HeldOut(NamedTuple):
    """Points under a fit that did not see them."""

    observations: Sequence[Observation]
    errors: Array  # predicted less measured logs [point, metric]
    scores: Array  # where each measurement fell among the draws, as a normal score


class Reference:
    """Fits without any set of authors, each made once."""

    def __init__(self, observations: Iterable[Observation]) -> None:
        self.scored, alike = defaultdict(list), defaultdict(list)
        for one in observations:
            alike[one.deployment.source, one.deployment.engine.name].append(one)
            if is_scored(one):
                self.scored[one.deployment.source].append(one)
        self.fitted = [one for rows in alike.values() for one in sample(rows, ROWS_EACH)]
        authors = sample(sorted(self.scored), len(self.scored))
        self.blocks = [frozenset(authors[first::BLOCKS]) for first in range(BLOCKS)]
        self.fit = cache(self._fit)

    def _fit(self, without: frozenset[str], recipe: Recipe) -> Calibration:
        return fit_shared([one for one in self.fitted if one.deployment.source not in without], recipe)

    def choose(self, without: frozenset[str] = frozenset()) -> tuple[Recipe, Widths]:
        """The recipe and the widths, by holding out each block in turn. Nothing of `without` is fitted or scored."""
        folds = [(author, block | without) for block in self.blocks for author in sorted(block - without)]
        rows = {author: sample(self.scored[author], ROWS_EACH) for author, _ in folds}

        def loss(recipe: Recipe) -> float:
            errors = (mean_errors(rows[author], self.fit(unseen, recipe)) for author, unseen in folds)
            return float(np.mean([np.nanmean(np.log1p((part / TYPICAL) ** 2)) for part in errors]))

        recipe = min(RECIPES, key=loss)
        scores = [errors_of(rows[author], self.fit(unseen, recipe))[1] for author, unseen in folds]
        low, high = (quantile_over_authors(scores, share) for share in (0.1, 0.9))
        own = [after_own_points(self.scored[author], self.fit(unseen, recipe), 2) for author, unseen in folds]
        measured = quantile_over_authors([abs(one.scores) for one in own], 0.8)
        widths = (np.round(part, 2).tolist() for part in (measured, (high - low) / 2, (high + low) / 2))
        return recipe, Widths(*widths)


def fit_shared(observations: Sequence[Observation], recipe: Recipe) -> Calibration:
    """Minimises sum(weight * log(1 + (error / TYPICAL)^2)) and the priors' cost, by reweighted Gauss-Newton steps.

    The shared offsets' priors are normal. Those of an author's own, which keep a slow host from being put down to the
    physics, are Laplace's, so that the shared ones stay at the median author.
    """
    members, authors = defaultdict(list), defaultdict(set)
    for row, one in enumerate(observations):
        for group in zip(LEVELS, groups(one.deployment), strict=True):
            members[group].append(row)
            authors[group].add(one.deployment.source)
    # One author's word on an engine or a model cannot be told from that author's set-up.
    shared = [(level, key) for level, key in members if key and level in SHARED and len(authors[level, key]) > 1]
    fitted = shared + [(level, key) for level, key in members if level == "source" and recipe.set_ups]
    belongs = np.array([np.isin(range(len(observations)), members[group]) for group in fitted], float).T
    spreads = np.array([_spreads(*group) for group in fitted])
    group_of, coefficient_of = free = np.nonzero(spreads)
    ceiling = np.array([0 if fitted[group][0] == "vendor" else np.inf for group in group_of])

    cases, measured = stack([one.case for one in observations]), np.array([one.logs for one in observations])
    rows_of = Counter(one.deployment.source for one in observations)
    weights = np.array([[recipe.evidence / (rows_of[one.deployment.source] + FEW_ROWS)] for one in observations])
    offsets, moves = np.zeros_like(spreads), np.zeros(len(group_of))  # the second in units of the spreads
    for _ in range(STEPS):
        logs, jacobian = with_jacobian(cases, belongs @ offsets)
        errors = (measured - logs[:, :3]) / TYPICAL
        roots = np.sqrt(np.nan_to_num(weights / (1 + errors**2)))
        design = (jacobian[:, :3] * (roots / TYPICAL)[..., None])[..., coefficient_of]
        design = (design * (belongs[:, group_of] * spreads[free])[:, None])[roots > 0]
        stiffness = np.where(group_of < len(shared), 1, 0.5 / np.hypot(moves, 0.3))
        gradient = design.T @ (roots * errors)[roots > 0] - stiffness * moves
        step = np.linalg.solve(design.T @ design + np.diag(stiffness), gradient)
        moves = np.minimum(ceiling, moves + step.clip(-1, 1))
        offsets[free] = moves * spreads[free]

    table = {level: {} for level in SHARED}
    for (level, key), row in zip(shared, offsets.round(3).tolist(), strict=False):
        table[level][key] = {name: offset for name, offset in zip(NAMES, row, strict=True) if abs(offset) >= 0.005}
    return replace(UNFITTED, offsets=table)


def _spreads(level: str, key: str) -> Array:
    if level == "source":
        return np.array([prior.spread * (prior.kind == "unrecorded") for prior in PRIORS.values()])
    spreads = SPREADS[list(LEVELS).index(level)]
    if level == "vendor":
        return spreads * _EFFICIENCIES * (key != "NVIDIA")
    return np.where(np.equal(NAMES, "slowdown"), SHARED_SLOWDOWN, spreads * _PHYSICAL)


def after_own_points(observations: Sequence[Observation], start: Calibration, deployments: int) -> HeldOut:
    """On some of an author's deployments with ten points or more: six at random are fitted, and the rest scored."""
    alike = defaultdict(list)
    for one in observations:
        alike[groups(one.deployment)[-1]].append(one)
    held, parts = [], [(np.empty((0, 3)),) * 2]
    for own in sample([own for own in alike.values() if len(own) >= 10], deployments):
        own = sample(own, len(own))
        held += own[OWN_POINTS:]
        parts.append(errors_of(own[OWN_POINTS:], fit_offsets(own[:OWN_POINTS], start)))
    return HeldOut(held, *map(np.vstack, zip(*parts, strict=True)))


def quantile_over_authors(scores: Sequence[Array], share: float) -> Array:
    """For each metric, with every author weighing the same."""
    found = []
    for metric in range(3):
        known = [part for one in scores if len(part := one[np.isfinite(one[:, metric]), metric])]
        weights = np.concatenate([np.full(len(part), 1 / len(part)) for part in known])
        found.append(np.quantile(np.concatenate(known), share, weights=weights, method="inverted_cdf"))
    return np.array(found)


def sample(items: Sequence, count: int) -> list:
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))[:count]]


def shipped(reference: Reference) -> Calibration:
    recipe, widths = reference.choose()
    points = [one.point for one in reference.fitted if one.deployment.foreign]
    about = {
        "points": len(reference.fitted),
        "recipe": recipe._asdict(),
        "credit": {str(point.origin).split(":")[0].split("@")[0]: point.extra.get("licence") for point in points},
        "gpus": sorted({one.deployment.gpu.name for one in reference.fitted}),
        "hardware": sorted({hardware_name(one.deployment) for one in reference.fitted}),
    }
    return replace(reference.fit(frozenset(), recipe), about=about, widths=widths)


if __name__ == "__main__":
    write_text(Path(sys.argv[2]), shipped(Reference(reference_points(Path(sys.argv[1])).described)).to_json())
