"""The demand that a trace of requests amounts to."""

import math
from dataclasses import replace

from sweepfit.predict.sizing.demand import DAY_S, Demand
from sweepfit.predict.trace import TraceProfile


def trace_demand(trace: TraceProfile) -> Demand:
    """Of one with a clock, at its peak. Until a fleet is known, its hit rate is that of an endless cache."""
    demand = Demand("rate", trace.req_s, trace.input_tokens, trace.output_tokens, longest_tokens=trace.longest_tokens)
    if hit := round(trace.hit(math.inf), 3):
        demand = replace(demand, cache_hit=hit, shared_tokens=trace.shared_tokens, trace_hit=trace.hit)
    return replace(demand, spread=trace.spread, peak_to_mean=round(trace.peak.to_mean, 2) if trace.peak else 1)


def trace_summary(trace: TraceProfile) -> str:
    summary = (
        f"The trace has {trace.requests:,} requests, {trace.req_s:.3g} a second, "
        f"of {trace.input_tokens:,.0f} in and {trace.output_tokens:,.0f} out."
    )
    if peak := trace.peak:
        summary += f" Its peak, for {peak.duration_s:,.0f} s from {peak.start_s:,.0f} s in, is {peak.to_mean:.2f}"
    summary += " times the mean work." if peak else " No stretch of it is busier than chance explains."
    return summary + short_of_a_day(trace.duration_s)


def short_of_a_day(span_s: float) -> str:
    span = f"{span_s / 3600:.2g} hours" if span_s >= 3600 else f"{span_s:,.0f} s"
    return f" That covers {span}, so the day's real peak may be missing." * (span_s < 0.99 * DAY_S)
