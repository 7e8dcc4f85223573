"""The ways to pay for a sized demand: a fixed fleet, an autoscaled one, or an API. And several workloads' totals."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.predict.sizing.demand import MONTH_HOURS
from sweepfit.predict.sizing.records import SizedFleet, Sizing

START_MINUTES = 10  # assumed, from asking for a replica's GPUs to its first token
MAX_REPLICAS = 1e6


class ApiPrice(NamedTuple):
    """Dollars for a million tokens."""

    input: float
    output: float
    cached: float


class Plan(NamedTuple):
    """A way to pay. The high end is None where the targets are then out of reach, or it never breaks even."""

    plan: str  # fixed, autoscaled or API
    gpu_hours_per_day: float | None
    usd_per_month: float | None
    usd_per_month_lo: float | None
    usd_per_month_hi: float | None
    break_even: float | None = None  # the least multiple of the demand at which it costs no more than the API
    break_even_lo: float | None = None
    break_even_hi: float | None = None
    break_even_tokens_per_month: float | None = None


@dataclass(frozen=True)
class Planned(Sizing):
    plans: Sequence[Plan] = ()  # the fixed fleet first
    plan_notes: Sequence[str] = ()

    def as_row(self) -> dict[str, object]:
        return super().as_row() | {"plans": self.plans, "plan_notes": self.plan_notes}


class Budget(NamedTuple):
    workloads: Mapping[str, Planned]
    gpus: dict[str, int]  # by the GPU's name
    gpus_lo: int | None
    gpus_hi: int | None
    plans: list[Plan]  # the totals
    left_out: list[str]  # of those
    notes: list[str]


def planned(answer: Sizing, api: ApiPrice | None) -> Planned:
    answer = replace(Planned(**vars(answer)), calibrated=answer.calibrated and planned(answer.calibrated, api))
    if not isinstance(fleet := answer.outcome, SizedFleet):
        return answer
    notes: list[str] = []
    demand, by_hour = fleet.asked, []
    api_usd = _api_usd(fleet, api, notes) if api else None
    plans = [_plan("fixed", fleet, [1.0], api_usd)]
    if known := [load for load in demand.hourly_to_mean if load is not None]:
        # The busiest hour takes the whole fleet, so each hour has as much room for bursts as that one.
        busiest = max(known) or 1
        shares = [1 if load is None else load / busiest for load in demand.hourly_to_mean]
        plans.append(_plan("autoscaled", fleet, shares, api_usd))
        hours = zip(_gpus(fleet, shares, fleet.exact_replicas[0]), demand.hourly_to_mean, strict=True)
        by_hour = [None if load is None else count for count, load in hours]
        notes += _autoscaling_notes(demand.peak_to_mean / busiest, len(shares) - len(known))
    if api_usd:
        plans.append(Plan("API", None, api_usd, api_usd, api_usd))
    if fleet.price and len(plans) > 1:
        notes.insert(0, _verdict(plans))
    return replace(answer, plans=plans, plan_notes=notes, gpus_by_hour=by_hour)


def _verdict(plans: list[Plan]) -> str:
    """The fleets are fast or slow together, so only the API's place is in doubt."""
    fleets = [plan for plan in plans if plan.plan != "API"]
    best, fleet = (min(some, key=lambda plan: plan.usd_per_month or 0) for some in (plans, fleets))
    ends = fleet.usd_per_month_lo or 0, fleet.usd_per_month_hi or math.inf
    unsettled = plans != fleets and ends[0] < (plans[-1].usd_per_month or 0) < ends[1]
    doubt = f", but the API's cost is inside the {fleet.plan} fleet's range: measure before you choose"
    return f"The {best.plan} plan is the cheapest{doubt * unsettled}."


def _gpus(fleet: SizedFleet, shares: Sequence[float], exact: float) -> list[int]:
    return [fleet.gpus // fleet.replicas * fleet.asked.whole_replicas(exact * share) for share in shares]


def _plan(name: str, fleet: SizedFleet, shares: Sequence[float], api_usd: float | None) -> Plan:
    """`shares` of the peak load, over equal parts of a day."""

    def mean_gpus(exact: float) -> float:
        counts = _gpus(fleet, shares, exact)
        started = sum(max(count - counts[hour - 1], 0) for hour, count in enumerate(counts))
        return (sum(counts) + started * START_MINUTES / 60) / len(counts)

    def usd(exact: float) -> float:
        return mean_gpus(exact) * MONTH_HOURS * fleet.price.usd_per_gpu_hour if fleet.price else 0

    ends = fleet.exact_replicas
    cost, cost_lo, cost_hi = ((exact and usd(exact)) or None for exact in ends)
    even, lo, hi = (_break_even(usd, exact, api_usd) if exact and cost and api_usd else None for exact in ends)
    tokens = even and even * fleet.cost.demand.tok_s * 3600 * MONTH_HOURS
    return Plan(name, 24 * mean_gpus(ends[0]), cost, cost_lo, cost_hi, even, lo, hi, tokens)


def _break_even(usd: Callable[[float], float], exact: float, api_usd: float) -> float | None:
    """At x times the demand, the API costs x * api_usd, and the fleet usd(x * exact), which rises in steps. So none
    breaks even before the x at which the API costs what the fleet costs now: go there, until the fleet has not grown.
    """
    growth = 0.0
    for _ in range(2000):
        if (reached := usd(growth * exact) / api_usd) <= growth:
            return growth
        if (growth := reached) * exact > MAX_REPLICAS:
            break
    return None


def _api_usd(fleet: SizedFleet, api: ApiPrice, notes: list[str]) -> float:
    demand, point = fleet.asked, fleet.operating_point
    if not (req_s := fleet.cost.demand.req_s):
        raise InputError("an API prices prompts and outputs apart: give input_tokens and output_tokens.", "api_price")
    hit, requests = point.cache_hit if point and demand.turns else demand.cache_hit, req_s * 3600 * MONTH_HOURS
    prompt = demand.input_tokens * ((1 - hit) * api.input + hit * api.cached)
    cached = f" ({hit:.0%} of them at ${api.cached:g}, if its cache hits as the fleet's does)"
    notes += [
        f"The API bills {requests:,.0f} requests a month, each of {demand.input_tokens:,.0f} tokens in at "
        f"${api.input:g} a million{cached * bool(hit and api.cached != api.input)} and {demand.output_tokens:,.0f} out "
        f"at ${api.output:g}. Its latency, rate limits and quality are not checked.",
        "A fleet breaks even at the least demand at which it costs no more than the API, with the same replica and "
        "the same peaks. Just past that, one more replica can tip it back.",
    ]
    return requests * (prompt + demand.output_tokens * api.output) / 1e6


def _autoscaling_notes(burst: float, unseen_hours: int) -> Iterator[str]:
    yield (
        "The autoscaled fleet has whole replicas in each hour: at least one, and the spares. Each is asked for, and "
        f"paid for, {START_MINUTES} minutes before its hour. That assumes that it starts in that time, that GPUs can "
        "be had at once at the same price, and that they are billed by the minute. Reserved GPUs save nothing this way."
    )
    if burst > 1.005:
        yield f"Each hour has room for bursts of {burst:.2f} times its mean, as the busiest has."
    else:
        yield "The load is taken as even within each hour. For bursts, give a peak_to_mean above the curve's."
    if unseen_hours:
        yield f"{unseen_hours} hours of the day were never seen, and are paid for at the whole fleet."


def budget_of(workloads: Mapping[str, Planned]) -> Budget:
    """The ends of the ranges are added. Adding in quadrature would take the errors as independent."""
    priced = {name: one for name, one in workloads.items() if one.plans and one.plans[0].usd_per_month}
    left_out = [name for name in workloads if name not in priced]
    notes = [
        f"The totals leave out {name}: {getattr(workloads[name].outcome, 'obstacle', 'its GPU has no price.')}"
        for name in left_out
    ]
    gpus: Counter[str] = Counter()
    for fleet in (fleets := [one.outcome for one in priced.values() if isinstance(one.outcome, SizedFleet)]):
        gpus[fleet.gpu or "GPU"] += fleet.gpus
    totals = []
    for kind, lacks in (("fixed", ""), ("autoscaled", "a daily curve"), ("API", "an API's price")):
        own = {name: plan for name, one in priced.items() for plan in one.plans if plan.plan == kind}
        if own:
            columns = zip(*(own.get(name, one.plans[0])[1:5] for name, one in priced.items()), strict=True)
            hours, usd, lo, hi = map(_total, columns)
            totals.append(Plan(kind, hours, usd, lo, hi))
        if own and (fixed := ", ".join(name for name in priced if name not in own)):
            notes.append(f"The {kind} total has {fixed} on a fixed fleet, for want of {lacks}.")
    if guessed := ", ".join(name for name, one in priced.items() if one.method == "arithmetic"):
        notes.append(f"The range has no doubt in it for {guessed}: your own tokens_per_gpu_s is taken as exact.")
    notes.append(
        "Each workload has its own fleet. A total's range adds up the ends of theirs: one predictor made them all, so "
        "its errors do not cancel, least of all on the same GPU."
    )
    lo, hi = _total([one.gpus_lo for one in fleets]), _total([one.gpus_hi for one in fleets])
    return Budget(workloads, dict(gpus), lo, hi, totals, left_out, notes)


def _total(values: Sequence[Any]) -> Any:
    return None if None in values else sum(values)
