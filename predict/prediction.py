"""What the predictor says of one deployment under one load."""

import math
from dataclasses import dataclass
from typing import NamedTuple

BASES = {
    "measured": "you measured this deployment at this load",
    "interpolated": "you measured this deployment at loads on either side",
    "extrapolated": "you measured this deployment, but not around this load, in this load mode and with these settings",
    "transferred": "you did not measure this deployment: your measurements of others adjust the shipped efficiencies",
    "specifications": "specifications alone, with efficiencies fitted to public measurements and none of yours",
}


class Estimate(NamedTuple):
    """A figure, and the ends of its 80% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Prediction:
    # By the column of a point that each predicts, such as `ttft_mean_ms`. None has no finite value.
    figures: dict[str, Estimate | None]
    basis: str  # a key of BASES
    basis_note: str
    # A regression curve gives none of the rest.
    power_w: Estimate | None = None  # of all the GPUs
    stable: bool | None = None  # whether the server keeps up
    limit: str | None = None  # what makes requests queue, or else takes the most of their time
    assumed: str | None = None
    capacity_req_s: float | None = None  # for an open load
    gpus: int | None = None
    cliff_users: float | None = None  # for conversations; infinite where throughput peaks long before it

    @property
    def from_curve(self) -> bool:
        return self.limit is None

    def figure_columns(self) -> dict[str, float | None]:
        return {
            f"pred_{name}{end}": value
            for name, estimate in self.figures.items()
            for end, value in zip(("", "_lo", "_hi"), estimate or (None, None, None), strict=True)
        }

    def as_row(self) -> dict[str, object]:
        basis = {"basis": self.basis, "basis_note": self.basis_note}
        if self.from_curve:
            return {**self.figure_columns(), **basis}
        power_w, low_w, high_w = self.power_w or (None, None, None)
        state = {"pred_power_w": power_w, "stable": self.stable, "limit": self.limit}
        capacity: dict[str, object] = {} if self.capacity_req_s is None else {"capacity_req_s": self.capacity_req_s}
        power_ends = {"pred_power_w_lo": low_w, "pred_power_w_hi": high_w}
        if self.cliff_users:
            capacity |= {"pred_cliff_users": self.cliff_users if math.isfinite(self.cliff_users) else None}
        return {**self.figure_columns(), **state, **basis, "assumed": self.assumed, **capacity, **power_ends}


@dataclass(frozen=True)
class Unanswered:
    error: str
    field: str | None = None  # the label to blame

    def as_row(self) -> dict[str, object]:
        return {"error": self.error}
