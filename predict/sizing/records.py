"""The answer of `size`, and its parts. docs/sizing.md lists the keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sweepfit.configs.prices import Price
from sweepfit.predict.sizing.demand import Cost, Demand
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.predict.sizing.sensitivity import WhatIfs

_PRICE_KEYS = ("usd_per_gpu_hour", "price_provider", "price_as_of", "price_source")
# Every answer has all of these, in the order of its CSV.
_KEYS = (
    *("feasible", "method", "gpus", "gpus_lo", "gpus_hi", "replicas", "gpu", "tp", "pp", "weight_dtype", "basis"),
    *("basis_note", "limit", "obstacle", "effective_tokens_per_request", "demand", "operating_point", *_PRICE_KEYS),
    *(*Cost._fields[1:], "command", "cache_saves_gpus", "cache_saves_usd_per_month", "calibrated", "gpus_if_unshared"),
    *("changes_answers", "settings"),
)
_LISTS = (
    "cache",
    "sensitivity",
    "options",
    "working",
    "notes",
    "levers",
    "headroom",
    "gpus_by_hour",
    "warnings",
    "frontier",
)


class OperatingPoint(NamedTuple):
    """One replica's, at the peak, with the spares out of service."""

    req_s: float
    running: float
    output_tok_s: float
    output_tok_s_per_gpu: float
    ttft_ms: float
    tpot_ms: float | None
    percentile: float | None  # of the two latencies; None is the mean
    share_of_highest_load: float
    cache_hit: float
    users: float | None  # in conversation, thinking ones included
    cliff_users: float | None  # at which a tenth of their history is evicted


class Lever(NamedTuple):
    """A choice that may save GPUs, and the cheapest fleet of the same GPU with and without it."""

    lever: str
    in_use: bool
    gpus_with: int | None  # None where the targets are then out of reach
    gpus_without: int | None
    caveat: str | None


class FrontierPoint(NamedTuple):
    """The cheapest fleet that gives each user so many tokens a second, on average."""

    request_tok_s: float
    gpu: str
    weight_dtype: str
    tp: int
    pp: int
    settings: dict[str, object]
    gpus: int
    usd_per_month: float | None


class Headroom(NamedTuple):
    """Of the fleet that served production at its peak."""

    replicas: int
    gpus: int
    peak_req_s: float
    growth: float  # the multiple of today's peak that it would carry; 0 if it misses the targets even when idle
    growth_lo: float
    growth_hi: float


@dataclass(frozen=True, kw_only=True)
class SizedFleet:
    """What has a default is unknown to arithmetic."""

    gpu: str | None
    tp: int
    pp: int
    weight_dtype: str | None = None
    settings: dict[str, object] = field(default_factory=dict)  # the other flags that fix this replica
    changes_answers: bool = False  # its weights or its cache are narrower than the checkpoint's
    feasible: bool = True
    gpus: int
    gpus_lo: int | None
    gpus_hi: int | None  # None where the targets are out of reach at the slow end
    replicas: int
    basis: str
    basis_note: str | None = None
    limit: str | None = None
    operating_point: OperatingPoint | None = None
    cost: Cost
    price: Price | None
    command: str | None = None
    # For a budget, and not in the row.
    model: str | None = None
    asked: Demand
    exact_replicas: tuple[float, float, float]  # unrounded and with no spares; then the range's ends, or 0

    def as_row(self) -> dict[str, object]:
        apart = "cost", "price", "command", "model", "asked", "exact_replicas"
        row = {name: value for name, value in vars(self).items() if name not in apart}
        price = dict(zip(_PRICE_KEYS, self.price or [None] * len(_PRICE_KEYS), strict=True))
        return row | self.cost._asdict() | price | {"command": self.command}


class Obstacle(NamedTuple):
    """Why no fleet meets a demand."""

    limit: str
    obstacle: str  # a sentence, with what would lift the limit
    gpu: str | None = None  # where one was named


@dataclass(frozen=True)
class Sizing:
    method: str  # calibrated or arithmetic
    effective_tokens_per_request: float | None
    outcome: SizedFleet | Obstacle
    notes: list[str]
    working: Sequence[str] = ()
    what_ifs: WhatIfs = field(default_factory=WhatIfs)
    options: Sequence[SizedFleet] = ()  # cheapest first, where there was a choice
    calibrated: "Sizing | None" = None  # the model's answer, beside that of arithmetic
    gpus_if_unshared: int | None = None  # if a stated hit rate is of each request's own history; 0 is no number
    levers: Sequence[Lever] = ()
    headroom: Headroom | None = None
    gpus_by_hour: Sequence[int | None] = ()  # of the day; budget.py fills it in
    warnings: Sequence[str] = ()  # of the notes, those that could void the answer
    frontier: Sequence[FrontierPoint] = ()
    fleet: Fleet | None = None  # to ask more of; not in the row

    def as_row(self) -> dict[str, object]:
        outcome = self.outcome.as_row() if isinstance(self.outcome, SizedFleet) else self.outcome._asdict()
        values = {"feasible": False} | outcome | self.what_ifs._asdict() | vars(self)
        return {key: values.get(key) for key in (*_KEYS, *_LISTS)}
