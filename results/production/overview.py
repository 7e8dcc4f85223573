"""Thousands of audited windows in a few figures: the traffic, what interrupted it, and the room that is left."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from sweepfit.common.errors import InputError
from sweepfit.results.point import Point
from sweepfit.results.production.demand import ProductionDemand, end_s, iso, production_demand, start_s
from sweepfit.results.production.rules import reason
from sweepfit.results.sweeps import group


@dataclass(frozen=True)
class Setup:
    """One release with one set of settings."""

    name: str
    start: str
    end: str
    replicas: int
    windows: int


@dataclass(frozen=True)
class Overview:
    """Of one model."""

    title: str
    windows: list[Point] = field(repr=False)  # in order of time
    demand: ProductionDemand | None  # None if no request ever came
    left_out: dict[str, int]  # of the fit, by reason
    restarts: int
    changes: int  # of one replica's version or settings
    setups: list[Setup]


def overviews(points: Iterable[Point]) -> list[Overview]:
    windows = sorted((point for point in points if point.from_production), key=start_s)
    return [_overview(own) for own in sorted(group(windows, lambda one: one.model), key=len, reverse=True)]


def _overview(windows: list[Point]) -> Overview:
    demand = None
    with suppress(InputError):
        demand = production_demand(windows)
    reasons = Counter(reason(one) or one.flags[0].code for one in windows if one.flags and not one.valid)
    steps = [pair for own in group(windows, lambda one: one.replica) for pair in pairwise(own)]
    setups = [
        Setup(_name(own[-1]), iso(start_s(own[0])), iso(end_s(own[-1])), len({w.replica for w in own}), len(own))
        for own in group(windows, lambda one: one.sweep_id)
    ]
    title = " on ".join(filter(None, [windows[-1].model or "An unnamed model", windows[-1].gpu]))
    changes = sum(before.server_settings != after.server_settings for before, after in steps)
    restarts = sum(bool(one.server_restarted) for one in windows)
    return Overview(title, windows, demand, dict(reasons.most_common()), restarts, changes, setups)


def _name(window: Point) -> str:
    parts = [" ".join(filter(None, [window.engine, window.engine_version])), window.gpu, window.weight_dtype]
    parts += [f"{name.upper()} {size}" for name in ("tp", "dp") if (size := getattr(window, name) or 0) > 1]
    parts += [window.kv_dtype and f"{window.kv_dtype} KV", window.spec_decode and "speculation"]
    parts += [f"{window.kv_cache_tokens:,} KV tokens" if window.kv_cache_tokens else None]
    return ", ".join(filter(None, [*parts, window.server_settings and f"settings {window.server_settings}"]))


def faulty(windows: Sequence[Point]) -> bool:
    """Idle time, restarts and failed requests are part of production. These mean that the import is of no use."""
    return any(one.flagged("beyond_hardware") for one in windows) or {one.valid for one in windows} == {False}
