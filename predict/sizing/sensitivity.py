"""What moves a fleet's size: the hit rate, and each input in turn. The deployment stays the same."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from sweepfit.configs.prices import Price
from sweepfit.predict.sizing.demand import MONTH_HOURS, Demand

STEP = 0.25  # each input moves this far down and up, as a share of itself
CACHE_STEP = 0.2
CACHE_HITS = (0.0, 0.5, 0.9)
_LIMITS = {"input_tokens": (1, 1e7), "output_tokens": (1, 1e7), "peak_to_mean": (1, 1e9), "utilization": (0, 1)}

# The replicas that a demand needs, before rounding and spares, or None if no number of them will do.
Sizer = Callable[[Demand], float | None]


class AtCacheHit(NamedTuple):
    cache_hit: float
    gpus: int | None
    usd_per_month: float | None


class Sensitivity(NamedTuple):
    input: str
    low: float
    high: float
    gpus_at_low: int | None
    gpus_at_high: int | None


class WhatIfs(NamedTuple):
    cache: Sequence[AtCacheHit] = ()
    cache_saves_gpus: int | None = None  # against no cache
    cache_saves_usd_per_month: float | None = None
    sensitivity: Sequence[Sensitivity] = ()  # the largest effect first


def what_ifs(demand: Demand, sizer: Sizer, gpus_each: int, price: Price | None) -> WhatIfs:
    def gpus(exact: float | None) -> int | None:
        return None if exact is None else gpus_each * demand.whole_replicas(exact)

    def monthly_usd(count: int | None) -> float | None:
        return count * price.usd_per_gpu_hour * MONTH_HOURS if price and count is not None else None

    hits = sorted({*CACHE_HITS, demand.cache_hit}) if demand.input_tokens and not demand.turns else []
    by_hit = {hit: gpus(sizer(replace(demand, cache_hit=hit, trace_hit=None))) for hit in hits}
    without, with_cache = by_hit.get(0), by_hit.get(demand.cache_hit)
    saved = without - with_cache if without and with_cache else None
    # Ranked before rounding, which would tie every input of a small fleet.
    swings = {}
    for name, ends in _ranges(demand).items():
        low, high = (sizer(replace(demand, **{name: end})) for end in ends)  # type: ignore[arg-type]
        row = Sensitivity(demand.kind if name == "amount" else name, *ends, gpus(low), gpus(high))
        swings[row] = math.inf if low is None or high is None else abs(high - low)
    cache = [AtCacheHit(hit, count, monthly_usd(count)) for hit, count in by_hit.items()]
    return WhatIfs(cache, saved, monthly_usd(saved), sorted(swings, key=lambda row: -swings[row]))


def _ranges(demand: Demand) -> dict[str, tuple[float, float]]:
    names = ["amount", *_LIMITS, "tokens_per_gpu_s"]
    if demand.turns:
        names = [*(name for name in names if name != "input_tokens"), "turns", "turn_tokens", "think_s"]
    if not demand.tokens_per_gpu_s or demand.kind == "concurrency":
        names += ["ttft_target_ms", "tpot_target_ms"]
    ranges = {}
    for name in names:
        if value := getattr(demand, name):
            minimum, maximum = _LIMITS.get(name, (0, math.inf))
            ranges[name] = max(minimum, value * (1 - STEP)), min(maximum, value * (1 + STEP))
    if demand.turns:
        ranges["turns"] = max(round(ranges["turns"][0]), 1), round(ranges["turns"][1])
    elif demand.input_tokens and not demand.trace_hit:
        ranges["cache_hit"] = max(0, demand.cache_hit - CACHE_STEP), min(1, demand.cache_hit + CACHE_STEP)
    return {name: (round(low, 9), round(high, 9)) for name, (low, high) in ranges.items()}
