"""What a sweep comes to: the loads that matter, and what they cost."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from sweepfit.bench.search import MEETING_SHARE, meets_target
from sweepfit.common.errors import InputError
from sweepfit.common.values import number
from sweepfit.configs.accelerators import load_accelerator
from sweepfit.configs.prices import load_prices
from sweepfit.predict.sizing.demand import usd_per_million
from sweepfit.results.schema import Point
from sweepfit.results.sweeps import group, load_of, summary, throughput_column

# Where neither the user nor the run has set a target: a reply starts within 2 s, and outruns a fast reader.
USUAL_TARGETS_MS = {"ttft": 2000.0, "tpot": 50.0}


@dataclass(frozen=True)
class Terms:
    """What the reader wants and pays. What is None comes from the run."""

    ttft_target_ms: float | None = None
    tpot_target_ms: float | None = None
    usd_per_gpu_hour: float | None = None

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, number(name, getattr(self, name), 0.001, 1e9))


def verdict(sweep: Sequence[Point], terms: Terms) -> dict[str, Any]:
    """`trusted`, `knee` and `best` are points. Each point gains its cost, where there is a price."""
    about, column = summary(sweep), throughput_column(sweep)
    price = _add_costs(sweep, terms.usd_per_gpu_hour)
    meets, target = _target(sweep, terms)

    def typical(repeats: Sequence[Point]) -> Point | None:
        ranked = sorted((point for point in repeats if point["valid"]), key=lambda point: point.get(column) or 0)
        return ranked[(len(ranked) - 1) // 2] if ranked else None

    levels = {load_of(level[0]): level for level in group(sweep, load_of)}
    meeting = [
        point
        for load, level in levels.items()
        if load <= (about["highest_trusted"] or 0) and all(map(meets, level))
        if (point := typical(level))
    ]
    return {
        "trusted": typical(levels.get(about["highest_trusted"], ())),
        "knee": typical(levels.get(about["knee"], ())),
        "best": max(meeting, key=lambda point: point.get(column) or 0, default=None),
        "target": target,
        "price": price,
        "invalid": about["invalid"],
        "warned": sum(point["valid"] and bool(point["flags"]) for point in sweep),
    }


def workload_of(point: Point) -> dict[str, Any]:
    try:
        workload = json.loads(point.get("workload") or "")
    except (ValueError, RecursionError):
        return {}
    return workload if isinstance(workload, dict) else {}


def _target(sweep: Sequence[Point], terms: Terms) -> tuple[Callable[[Point], bool], str]:
    """The test of a point, and the same in words."""
    workload = workload_of(sweep[0])
    own = {name: ms for name in USUAL_TARGETS_MS if isinstance(ms := workload.get(f"{name}_target_ms"), int | float)}
    asked = own | {name: ms for name in USUAL_TARGETS_MS if (ms := getattr(terms, f"{name}_target_ms"))}
    targets = asked or USUAL_TARGETS_MS
    limits = " and ".join(f"{name.upper()} ≤ {ms:,.10g} ms" for name, ms in targets.items())
    if asked and asked == own and any(point.get("goodput_req_s") is not None for point in sweep):
        return meets_target, f"{limits} for {MEETING_SHARE:.0%} of requests"
    tails = [point.get(f"{name}_p95_ms") is not None for point in sweep if point["valid"] for name in targets]
    statistic = "Mean" if not any(tails) else "P95" if all(tails) else "P95 (or else mean)"
    return lambda point: _meets(point, targets), f"{statistic} {limits}{'' if asked else ' (the default)'}"


def _meets(point: Point, targets: dict[str, float]) -> bool:
    """A latency that was not measured is not met. A one-token answer has no TPOT to judge."""
    if not point["valid"] or any(flag["code"] == "overloaded" for flag in point["flags"]):
        return False
    for name, target_ms in targets.items():
        seen = [ms for statistic in ("mean", "p95") if (ms := point.get(f"{name}_{statistic}_ms"))]
        if max(seen) > target_ms if seen else not (name == "tpot" and point.get("output_tokens") == 1):
            return False
    return True


def _add_costs(sweep: Sequence[Point], usd_per_gpu_hour: float | None) -> str | None:
    """Returns the price in words."""
    first, source = sweep[0], ""
    price = usd_per_gpu_hour or first.get("usd_per_gpu_hour")
    if not price:
        try:
            listed = load_prices()[load_accelerator(first.get("gpu") or "", files=False).name]
        except (InputError, KeyError):
            return None
        price, source = listed.usd_per_gpu_hour, f" ({listed.provider}, {listed.as_of})"
    gpus = first.get("gpu_count") or (first.get("tp") or 1) * (first.get("pp") or 1) * (first.get("dp") or 1)
    for point in sweep:
        point["usd_per_hour"] = gpus * price
        if tok_s := point.get("output_tok_s"):
            point["tok_s_per_usd_hour"] = tok_s / (gpus * price)
            point["usd_per_million_output_tokens"] = usd_per_million(tok_s, gpus * price)
    return f"{gpus} \N{MULTIPLICATION SIGN} {first.get('gpu') or 'GPU'} at ${price:,.2f} an hour{source}"
