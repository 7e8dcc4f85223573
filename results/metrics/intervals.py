"""Confidence intervals and drift, for series whose neighbouring values are not independent."""

import numpy as np
from numpy.typing import ArrayLike

# A window is cut into this many batches, whose means are nearly independent.
BATCHES = 8
# Student's t at 97.5%, for 2 to BATCHES batches.
_T = dict(enumerate((12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365), 2))
DRIFT_STANDARD_ERRORS = 4


def batch_means(values: ArrayLike, batches: int = BATCHES) -> list[float]:
    series = np.asarray(values, float)
    return [float(batch.mean()) for batch in np.array_split(series, batches) if len(batch)]


def relative_half_width(values: ArrayLike) -> float | None:
    """Half the 95% interval of a series' mean, as a share of that mean."""
    means = np.array(batch_means(values))
    if len(means) < 2 or means.mean() <= 0:
        return None
    return float(_T[len(means)] * means.std(ddof=1) / np.sqrt(len(means)) / means.mean())


def drift(values: ArrayLike) -> float | None:
    """The second half of a series over its first, less one; 0 where noise explains the difference."""
    means = np.array(batch_means(values))
    if len(means) < BATCHES:
        return None
    first, second = np.split(means, 2)
    standard_error = np.sqrt((first.var(ddof=1) + second.var(ddof=1)) / len(first))
    if first.mean() <= 0 or abs(second.mean() - first.mean()) <= DRIFT_STANDARD_ERRORS * standard_error:
        return 0.0
    return float(second.mean() / first.mean() - 1)
