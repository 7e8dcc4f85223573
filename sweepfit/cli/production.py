"""A fleet's windows for people, in one screen."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from sweepfit.cli.output import cell, print_line, print_table
from sweepfit.results.point import Point
from sweepfit.results.production.demand import ProductionDemand
from sweepfit.results.production.overview import Overview

_COLUMNS = {
    "req/s": "request_rate",
    "tok/s": "output_tok_s",
    "running": "engine_running",
    "waiting": "engine_waiting",
    "KV used": "kv_usage",
    "TTFT ms": "ttft_mean_ms",
    "TPOT ms": "tpot_mean_ms",
}
_BANDS = {"quietest tenth": (0, 0.1), "middle half": (0.25, 0.75), "busiest tenth": (0.9, 1)}
_SHOWN = ("beyond_hardware", "failures", "overloaded", "preemption")
_LISTED = 4


def print_overview(overview: Overview) -> None:
    windows, valid = overview.windows, [one for one in overview.windows if one.valid]
    print_line(f"{overview.title}, in production: {_count(len({one.replica for one in windows}), 'replica')}")
    print_line(_traffic(overview.demand) if overview.demand else "No request arrived.")
    left_out = ", ".join(f"{count:,} {why}" for why, count in overview.left_out.items())
    others = f" The rest count as demand only: {left_out}." if left_out else ""
    print_line(f"Windows: {len(valid):,} of {len(windows):,} are steady enough to fit.{others}")
    if overview.left_out.get("few requests", 0) > len(valid):
        print_line("For traffic this light, give a longer --window, and a new --out.")
    restarts, changes = _count(overview.restarts, "restart"), _count(overview.changes, "change")
    print_line(f"Seen: {restarts}, {changes} of version or settings.")
    for setup in overview.setups[-_LISTED:]:
        print_line(f"  {setup.name}: {setup.start} to {setup.end}, {_count(setup.replicas, 'replica')}")
    if len(overview.setups) > _LISTED:
        print_line(f"  and {len(overview.setups) - _LISTED:,} earlier set-ups")
    if valid:
        print_table(["one replica, median", *_COLUMNS], _by_load(valid))
    found = [(flag, one) for one in windows for flag in one.flags or () if flag.code in _SHOWN]
    last = {flag.code: (flag, one) for flag, one in found}
    for code, count in Counter(flag.code for flag, _ in found).items():
        flag, one = last[code]
        print_line(f"{flag.severity} {code} in {_count(count, 'window')}, last on {one.replica} at {one.date}:")
        print_line(f"  {flag.evidence}; try: {flag.advice}")
    print_line()


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _traffic(demand: ProductionDemand) -> str:
    gaps = ""
    if demand.gaps:
        gaps = f" Nothing is known in {_count(len(demand.gaps), 'gap')}, the last from {' to '.join(demand.gaps[-1])}."
    return (
        f"From {demand.start} to {demand.end}, in windows of {demand.window_s:,.0f} s.{gaps}\n"
        f"Traffic: {cell(demand.mean_req_s)} req/s on average. The peak was {cell(demand.peak_req_s)}, at "
        f"{demand.peak_at}, on {_count(demand.replicas_at_peak, 'replica')}; {demand.replicas_now:,} served last.\n"
        f"A request: {demand.input_tokens:,.0f} tokens in, {demand.cache_hit:.0%} of them cached, and "
        f"{demand.output_tokens:,.0f} out."
    )


def _by_load(valid: Sequence[Point]) -> list[list[object]]:
    ordered, rows = sorted(valid, key=lambda one: one.output_tok_s or 0), list[list[object]]()
    for name, (low, high) in (_BANDS if len(valid) >= 10 else {"all windows": (0, 1)}).items():
        band = ordered[int(low * len(valid)) : int(high * len(valid))]
        columns = ([v for one in band if (v := getattr(one, column)) is not None] for column in _COLUMNS.values())
        rows.append([name, *(float(np.median(values)) if values else None for values in columns)])
    return rows
