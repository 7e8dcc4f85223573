"""A demand, and what follows from it by arithmetic: effective tokens, whole GPUs, cost, and what moves them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

DAY_S = 86_400
MONTH_HOURS = 720  # 30 days
PERIOD_S = {"tokens_per_day": DAY_S, "tokens_per_month": 30 * DAY_S}
STEP = 0.25  # each input moves this far down and up, as a share of itself
CACHE_STEP = 0.2
CACHE_HITS = (0.0, 0.5, 0.9)


@dataclass(frozen=True)
class Demand:
    kind: str  # rate, concurrency, tokens_per_day or tokens_per_month
    amount: float
    input_tokens: float = 0  # both 0 where a count of tokens comes with no lengths
    output_tokens: float = 0
    tokens: str = "total"  # what a count of tokens counts: total (prompt and output) or output
    cache_hit: float = 0
    spread: float = 0
    longest_tokens: int = 0  # of a trace's requests, prompt and output together
    ttft_target_ms: float | None = None
    tpot_target_ms: float | None = None
    percentile: int | None = None
    utilization: float = 1
    peak_to_mean: float = 1
    spares: int = 0
    tokens_per_gpu_s: float | None = None

    @property
    def context(self) -> int:
        """The longest request that a replica must take."""
        return max(self.longest_tokens, math.ceil(self.input_tokens + self.output_tokens))

    @property
    def counted_tokens(self) -> float:
        """Of one request."""
        return self.output_tokens + self.input_tokens * (self.tokens == "total")

    @property
    def effective_tokens(self) -> float:
        return round(self.input_tokens * (1 - self.cache_hit) + self.output_tokens, 9)

    @property
    def level(self) -> float:
        """The mean load: users for a concurrency, and otherwise requests a second."""
        return self.amount / PERIOD_S[self.kind] / self.counted_tokens if self.kind in PERIOD_S else self.amount

    @property
    def nominal_req_s(self) -> float | None:
        """With no model to say how fast users are served, they are served at their targets."""
        if self.kind == "concurrency":
            return 1000 * self.amount / ((self.ttft_target_ms or 0) + self.output_tokens * (self.tpot_target_ms or 0))
        return self.level if self.output_tokens else None

    def tok_s(self, req_s: float | None, each: float) -> float:
        return self.amount / PERIOD_S[self.kind] if req_s is None else req_s * each

    def whole_replicas(self, exact: float) -> int:
        """The tolerance keeps an exact fit from rounding up to one more."""
        return max(1, math.ceil(exact * (1 - 1e-12))) + self.spares


# The replicas that a demand needs, before rounding and spares, or None if no number of them will do.
Sizer = Callable[[Demand], float | None]


def arithmetic_gpus(demand: Demand) -> float:
    assert demand.tokens_per_gpu_s
    needed = demand.tok_s(demand.nominal_req_s, demand.effective_tokens) * demand.peak_to_mean
    return needed / (demand.tokens_per_gpu_s * demand.utilization)


def usd_per_million(tok_s: float, usd_per_hour: float) -> float:
    return usd_per_hour / 3600 / tok_s * 1e6


def costs(demand: Demand, req_s: float | None, gpus: int, price: float | None, power_w: float | None) -> dict[str, Any]:
    """The whole fleet is paid for all month, and serves the mean demand."""
    tok_s, hourly = demand.tok_s(req_s, demand.counted_tokens), price and gpus * price
    output_tok_s = demand.tok_s(req_s, demand.output_tokens) if req_s or demand.tokens == "output" else None
    return {
        "demand": {"tokens": demand.tokens, "req_s": req_s, "tok_s": tok_s, "output_tok_s": output_tok_s},
        "usd_per_month": hourly and hourly * MONTH_HOURS,
        "usd_per_million_tokens": hourly and usd_per_million(tok_s, hourly),
        "usd_per_million_output_tokens": hourly and output_tok_s and usd_per_million(output_tok_s, hourly),
        "tok_s_per_usd_hour": hourly and tok_s / hourly,
        "tokens_per_joule": tok_s / power_w if power_w else None,
    }


def what_ifs(demand: Demand, sizer: Sizer, gpus_each: int, price: float | None) -> dict[str, Any]:
    """The fleet at other hit rates, and with each input moved in turn. The deployment stays the same."""

    def gpus(exact: float | None) -> int | None:
        return None if exact is None else gpus_each * demand.whole_replicas(exact)

    hits = sorted({*CACHE_HITS, demand.cache_hit}) if demand.input_tokens else []
    cache = {hit: gpus(sizer(replace(demand, cache_hit=hit))) for hit in hits}
    without, with_cache = cache.get(0), cache.get(demand.cache_hit)
    saved = without - with_cache if without and with_cache else None
    ranked = []
    for name, ends in _ranges(demand).items():
        changes: list[dict[str, Any]] = [{name: end} for end in ends]
        low, high = (sizer(replace(demand, **change)) for change in changes)
        row = {"input": demand.kind if name == "amount" else name, "low": ends[0], "high": ends[1]}
        # Ranked before rounding, which would tie every input of a small fleet.
        swing = math.inf if low is None or high is None else abs(high - low)
        ranked.append((swing, row | {"gpus_at_low": gpus(low), "gpus_at_high": gpus(high)}))
    return {
        "cache": [
            {"cache_hit": hit, "gpus": count, "usd_per_month": price and count and count * price * MONTH_HOURS}
            for hit, count in cache.items()
        ],
        "cache_saves_gpus": saved,
        "cache_saves_usd_per_month": None if saved is None or not price else saved * price * MONTH_HOURS,
        "sensitivity": [row for _, row in sorted(ranked, key=lambda pair: -pair[0])],
    }


def _ranges(demand: Demand) -> dict[str, tuple[float, float]]:
    limits = {"input_tokens": (1, 1e7), "output_tokens": (1, 1e7), "peak_to_mean": (1, 1e9), "utilization": (0, 1)}
    names = ["amount", *limits, "tokens_per_gpu_s"]
    if not demand.tokens_per_gpu_s or demand.kind == "concurrency":
        names += ["ttft_target_ms", "tpot_target_ms"]
    ranges = {}
    for name in names:
        if value := getattr(demand, name):
            least, most = limits.get(name, (0, math.inf))
            ranges[name] = max(least, value * (1 - STEP)), min(most, value * (1 + STEP))
    if demand.input_tokens:
        ranges["cache_hit"] = max(0, demand.cache_hit - CACHE_STEP), min(1, demand.cache_hit + CACHE_STEP)
    return {name: (round(low, 9), round(high, 9)) for name, (low, high) in ranges.items()}
