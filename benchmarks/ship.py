"""Fits the shipped calibration so that it holds for an author whom it has not seen.

    python -m benchmarks.ship ../shared/data configs/data/calibration.json

Whatever is particular to a card, a machine or a deployment is fitted for each author apart, and then thrown away. So a
shared offset moves only as far as independent authors agree, and no card is slower than its data sheet makes it.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.reference import is_scored, reference_points
from sweepfit.common.files import write_text
from sweepfit.fit.observations import Observation
from sweepfit.fit.pooled import Group, fit_offsets
from sweepfit.fit.validate import errors_of
from sweepfit.predict.calibration.coefficients import NAMES
from sweepfit.predict.calibration.file import Calibration, Widths
from sweepfit.predict.calibration.pooling import LEVELS, groups, hardware_name
from sweepfit.predict.calibration.scheduling import Scheduling
from sweepfit.predict.deployment import MODEL_VERSION, Deployment
from sweepfit.predict.model.number import Array

SHARED = ("all", "engine", "era", "vendor", "format", "model")
SCALES = (0.3, 0.6, 1.2)  # the candidates, as multiples of the shared levels' spreads
BLOCKS = 4  # of authors, which are held out in turn to choose the scale and the intervals' widths
ROWS_EACH = 70  # of an author's for one engine, at most: thousands of rows are still one set-up
OWN_POINTS = 6
UNFITTED = Calibration({}, Widths([1.28] * 3, [1.28] * 3), [], [], {}, MODEL_VERSION)

# benchmarks/scheduler.py sets these against the scheduler, of which public rows say little.
_PHYSICAL = np.array([name not in {field.name for field in fields(Scheduling)} for name in NAMES])
# A vendor's kernels may use less of the peaks. With latencies of its own too, its best card could lose to a poor one.
_EFFICIENCIES = np.array([name.endswith(("_bandwidth", "_flops")) for name in NAMES])


class HeldOut(NamedTuple):
    """One author's points under a fit that did not see them."""

    errors: Array  # predicted less measured logs [point, metric]
    scores: Array  # where each measurement fell among the draws, as a normal score


class Reference:
    """Fits to any set of authors, each made once."""

    def __init__(self, observations: Iterable[Observation]) -> None:
        self.scored, alike = defaultdict(list), defaultdict(list)
        for one in observations:
            alike[one.deployment.source, one.deployment.engine.name].append(one)
            if is_scored(one):
                self.scored[one.deployment.source].append(one)
        self.fitted = [one for rows in alike.values() for one in _sample(rows, ROWS_EACH)]
        authors = np.random.default_rng(0).permutation(sorted(self.scored)).tolist()
        self.blocks = [frozenset(authors[first::BLOCKS]) for first in range(BLOCKS)]
        self.fit = cache(self._fit)

    def _fit(self, without: frozenset[str], scale: float) -> Calibration:
        print(f"Fitting without {len(without)} authors, at a scale of {scale}.", file=sys.stderr)
        return fit_shared([one for one in self.fitted if one.deployment.source not in without], scale)

    def choose(self, without: frozenset[str] = frozenset()) -> tuple[float, Widths]:
        """The scale and the widths, by holding out each block in turn. Nothing of `without` is fitted or scored."""
        folds = [(block - without, block | without) for block in self.blocks if block - without]

        def held_out(scale: float) -> list[HeldOut]:
            pairs = ((author, self.fit(unseen, scale)) for authors, unseen in folds for author in sorted(authors))
            return [HeldOut(*errors_of(_sample(self.scored[author], ROWS_EACH), fit)) for author, fit in pairs]

        tried = {scale: held_out(scale) for scale in SCALES}
        scale = min(SCALES, key=lambda scale: np.nanmean(np.log([median_errors(one) for one in tried[scale]])))
        low, high = (quantile_over_authors([one.scores for one in tried[scale]], share) for share in (0.1, 0.9))
        own = [
            after_own_points(self.scored[author], self.fit(unseen, scale), 2)
            for authors, unseen in folds
            for author in sorted(authors)
        ]
        measured = quantile_over_authors([abs(one.scores) for one in own], 0.8)
        return scale, Widths(*(np.round(part, 2).tolist() for part in (measured, (high - low) / 2, (high + low) / 2)))


def fit_shared(observations: Sequence[Observation], scale: float) -> Calibration:
    def regroup(deployment: Deployment, group: Group) -> Group:
        if group.level not in SHARED:
            return group._replace(key=f"{deployment.source} | {groups(deployment)[2]} | {group.key}")
        free = _EFFICIENCIES if group.level == "vendor" else _PHYSICAL
        return group._replace(spreads=scale * group.spreads * free)

    authors = defaultdict(set)
    for deployment in {one.deployment for one in observations}:
        for level, key in zip(LEVELS, groups(deployment), strict=True):
            authors[level, key].add(deployment.source)
    offsets = fit_offsets(observations, UNFITTED, regroup).offsets
    # One author's word on an engine or a model cannot be told from that author's set-up.
    agreed = {
        level: {key: group for key, group in offsets[level].items() if len(authors[level, key]) > 1} for level in SHARED
    }
    return replace(UNFITTED, offsets=agreed)


def after_own_points(observations: Sequence[Observation], start: Calibration, deployments: int) -> HeldOut:
    """On some of an author's deployments with ten points or more: six at random are fitted, and the rest scored."""
    alike = defaultdict(list)
    for one in observations:
        alike[groups(one.deployment)[-1]].append(one)
    parts = [(np.empty((0, 3)),) * 2]
    for own in _sample([own for own in alike.values() if len(own) >= 10], deployments):
        own = _sample(own, len(own))
        parts.append(errors_of(own[OWN_POINTS:], fit_offsets(own[:OWN_POINTS], start)))
    return HeldOut(*map(np.vstack, zip(*parts, strict=True)))


def median_errors(held: HeldOut) -> list[float]:
    """For each metric, as a share of what was measured. NaN where there is none."""
    columns = (abs(np.expm1(errors[np.isfinite(errors)])) for errors in held.errors.T)
    return [float(np.median(errors)) if len(errors) else np.nan for errors in columns]


def quantile_over_authors(scores: Sequence[Array], share: float) -> Array:
    """For each metric, with every author weighing the same."""
    found = []
    for metric in range(3):
        known = [part for one in scores if len(part := one[np.isfinite(one[:, metric]), metric])]
        weights = np.concatenate([np.full(len(part), 1 / len(part)) for part in known])
        found.append(np.quantile(np.concatenate(known), share, weights=weights, method="inverted_cdf"))
    return np.array(found)


def _sample(items: Sequence, count: int) -> list:
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))[:count]]


def shipped(reference: Reference) -> Calibration:
    scale, widths = reference.choose()
    points = [one.point for one in reference.fitted if one.deployment.foreign]
    about = {
        "points": len(reference.fitted),
        "scale": scale,
        "credit": {str(point.origin).split(":")[0].split("@")[0]: point.extra.get("licence") for point in points},
        "gpus": sorted({one.deployment.gpu.name for one in reference.fitted}),
        "hardware": sorted({hardware_name(one.deployment) for one in reference.fitted}),
    }
    return replace(reference.fit(frozenset(), scale), about=about, widths=widths)


if __name__ == "__main__":
    write_text(Path(sys.argv[2]), shipped(Reference(reference_points(Path(sys.argv[1])).described)).to_json())
