"""What is known of a coefficient before any fit.

A coefficient is `low + (high - low) * sigmoid(z)`, where z is that of its usual value plus a fitted offset.
"""

from dataclasses import field
from typing import Any, NamedTuple


class Prior(NamedTuple):
    low: float
    usual: float  # the value before any fit
    high: float
    spread: float  # the standard deviation of its offsets
    kind: str  # decides which deployments share an offset: see `pooling`
    version1: float  # what the offsets of a version-1 calibration start from, or what turns off a term that it lacked


def prior(low: float, usual: float, high: float, spread: float, kind: str, version1: float | None = None) -> Any:
    """A field of a dataclass."""
    return field(metadata={"prior": Prior(low, usual, high, spread, kind, usual if version1 is None else version1)})
