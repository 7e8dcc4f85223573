"""The demand that a trace of requests amounts to."""

import math
from dataclasses import replace

from sweepfit.predict.load import Spread
from sweepfit.predict.sizing.demand import Demand
from sweepfit.predict.trace import TraceProfile


def trace_demand(trace: TraceProfile) -> Demand:
    """Of one with a clock, at its peak. Until a fleet is known, its hit rate is that of an endless cache."""
    demand = Demand("rate", trace.req_s, trace.input_tokens, trace.output_tokens, longest_tokens=trace.longest_tokens)
    if hit := round(trace.hit(math.inf), 3):
        demand = replace(demand, cache_hit=hit, shared_tokens=trace.shared_tokens, trace_hit=trace.hit)
    spread = Spread(*(min(one, 1) for one in trace.spread))
    return replace(demand, spread=spread, peak_to_mean=round(trace.peak.to_mean, 2) if trace.peak else 1)


def trace_summary(trace: TraceProfile) -> str:
    summary = (
        f"The trace has {trace.requests:,} requests, {trace.req_s:.3g} a second, "
        f"of {trace.input_tokens:,.0f} in and {trace.output_tokens:,.0f} out."
    )
    if not (peak := trace.peak):
        return f"{summary} No stretch of it is busier than chance explains."
    return (
        f"{summary} Its peak, for {peak.duration_s:,.0f} s from {peak.start_s:,.0f} s in, "
        f"is {peak.to_mean:.2f} times the mean work."
    )
