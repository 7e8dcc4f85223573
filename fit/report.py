"""How a fit went. The fields are keys of the command's JSON, and of a calibration's `about`."""

from dataclasses import dataclass, field
from typing import NamedTuple


class LeftOut(NamedTuple):
    """A point that the fit did not use, or gave little weight."""

    point_id: str | None
    model: str | None
    gpu: str | None
    load: str  # such as "32 users"
    reason: str


class Score(NamedTuple):
    """One metric's errors on held-out points, as shares of what was measured."""

    method: str  # "step-time model" or "curve"
    metric: str
    points: int
    median_error: float
    p90_error: float
    uncalibrated_median_error: float | None


class Advice(NamedTuple):
    """A steady load that is worth measuring."""

    model: str | None
    gpu: str | None
    tp: int
    concurrency: int | None
    input_tokens: float
    output_tokens: float
    narrows_by: float  # the intervals, as a share


@dataclass
class Findings:
    held_out: list[Score] = field(default_factory=list)
    shipped_has_seen: bool = False  # one of these deployments, which may flatter the scores
    left_out: list[LeftOut] = field(default_factory=list)
    outliers: list[LeftOut] = field(default_factory=list)
    measure_next: list[Advice] = field(default_factory=list)
    windows: int = 0  # of production, that were pooled into some of the fitted points
