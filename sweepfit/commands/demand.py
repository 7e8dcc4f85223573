"""The demand that `size` is asked about: stated, or taken from a trace or from production."""

from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from sweepfit.commands.shared import CacheOptions, Lengths
from sweepfit.commands.speculation import warn_of_no_effect
from sweepfit.common.errors import InputError
from sweepfit.common.options import Option, Options
from sweepfit.common.validation import ANY_CASE, Number, Share, Whole
from sweepfit.configs.conversations import MAX_TOKENS, SETTINGS, Conversations
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.configs.traces import TraceOptions
from sweepfit.predict.load import SPREADS
from sweepfit.predict.model.simulation import MAX_PERCENTILE
from sweepfit.predict.sizing.demand import PERIOD_S, Demand
from sweepfit.predict.sizing.trace import short_of_a_day, trace_demand, trace_summary
from sweepfit.predict.trace import TraceProfile

if TYPE_CHECKING:
    from sweepfit.results.production.demand import ProductionDemand

KINDS = ("rate", "concurrency", "tokens_per_day", "tokens_per_month")


def _supported(percentile: float) -> float:
    if not 1 <= percentile <= MAX_PERCENTILE:
        raise ValueError(
            f"should be from 1 to {MAX_PERCENTILE}, as in 95 or p99: the simulation resolves no rarer tail"
        )
    return int(percentile) if percentile.is_integer() else percentile


Percentile = Annotated[
    Number,
    BeforeValidator(lambda text: text.strip().lower().removeprefix("p").rstrip("%") if isinstance(text, str) else text),
    AfterValidator(_supported),
]
Tokens = Annotated[Number, Field(ge=1, le=1e18)]
Length = Annotated[Number, Field(ge=1, le=MAX_TOKENS)]
Target = Annotated[Number, Field(ge=0.01, le=1e9)]


class _Amount(Options):
    rate: Annotated[Number | None, Field(ge=1e-6, le=1e9), Option("Demand: requests, or conversations, a second.")] = (
        None
    )
    concurrency: Annotated[Whole | None, Field(ge=1, le=10**9), Option("Demand: users, thinking ones included.")] = None
    tokens_per_day: Annotated[Tokens | None, Option("Demand: such as 500M or 2B.")] = None
    tokens_per_month: Annotated[Tokens | None, Option("Demand: such as 1T, in 30 days.")] = None
    demand: Annotated[Path | None, Option("Demand: production's, from a folder of `import` or `watch`.")] = None
    growth: Annotated[Number, Field(ge=0.001, le=1e6), Option("Multiplies the demand.")] = 1.0
    tokens: Annotated[
        Literal["total", "output"], ANY_CASE, Option("What tokens count: total (prompt and output) or output.")
    ] = "total"
    input_tokens: Annotated[Length | None, Option("The mean prompt length.")] = None
    output_tokens: Annotated[Length | None, Option("The mean output length.")] = None
    lengths: Lengths = None
    cache_hit: Annotated[Share | None, Option("The cached share of a prompt: 0.7 or 70%.")] = None
    ttft_target_ms: Annotated[Target | None, Option("The longest time to the first token.")] = None
    tpot_target_ms: Annotated[Target | None, Option("The longest time for each later token.")] = None
    percentile: Annotated[Percentile | None, Option(f"Of the targets, up to {MAX_PERCENTILE}. [the mean]")] = None
    utilization: Annotated[Share, Field(ge=0.001), Option("The share of a replica's highest load to use.")] = 1.0
    peak_to_mean: Annotated[Number, Field(ge=1, le=1000), Option("Size for a peak this many times the demand.")] = 1.0
    spares: Annotated[Whole, Field(ge=0, le=10**6), Option("Replicas to add.")] = 0


class DemandOptions(TraceOptions, CacheOptions, _Amount):
    """The bases' flags are listed from last to first."""


class Asked(NamedTuple):
    demand: Demand
    notes: list[str]
    trace: TraceProfile | None = None


def demand_of(options: DemandOptions, model: ModelSpec | None, production: "ProductionDemand | None") -> Asked:
    """Flags override what a trace or production says."""
    stated = options.model_dump(include={field.name for field in fields(Demand)}, exclude_unset=True, exclude_none=True)
    if options.lengths:
        stated["spread"] = SPREADS[options.lengths]
    trace = TraceProfile(read, model) if (read := options.read_trace()) else None
    notes, talk = trace.notes if trace else [], options.conversations
    kinds = [kind for kind in (*KINDS, "demand") if getattr(options, kind)]
    growth = options.growth
    if trace and trace.conversations:
        if not kinds:
            raise InputError(f"{options.trace} holds conversations but no rate. Give --concurrency or --rate.", "trace")
        talk = trace.conversations._replace(**{name: stated[name] for name in Conversations._fields if name in stated})
        stated.setdefault("spread", trace.spread)
        growth *= trace.rate_factor if options.rate and not options.turns else 1
        warn_of_no_effect(options, ["workload"], "beside a trace")
    elif trace:
        kinds.append("trace")
    if len(kinds) != 1:
        message = f"give exactly one demand: {', '.join(KINDS)}, trace, demand."
        raise InputError(message + " Scale a trace with growth." * ("trace" in kinds), kinds[-1] if kinds else "rate")
    if talk and kinds[0] not in KINDS:
        raise InputError(f"{kinds[0]} has its own requests: leave out workload and {', '.join(SETTINGS)}.", kinds[0])

    if talk:
        warn_of_no_effect(
            options, ["input_tokens", "cache_hit"], "on conversations, in which it follows from the turns"
        )
        stated |= talk._asdict() | {"input_tokens": talk.prompt_tokens, "cache_hit": 0}
    elif not trace:
        warn_of_no_effect(options, ["kv_offload_gib", "routing"], "without conversations or a trace")
        stated = {name: value for name, value in stated.items() if name not in ("kv_offload_gib", "routing")}
    if production:
        demand = production.as_demand()
        notes.append(_summary(production))
    elif trace and not talk:
        if not trace.req_s:
            raise InputError(f"{options.trace} spans no time, so it has no rate. Give different timestamps.", "trace")
        demand, hit = trace_demand(trace), trace.hit
        notes.insert(0, trace_summary(trace))
        if options.input_tokens or options.output_tokens:
            demand = replace(demand, longest_tokens=0)
        if demand.trace_hit:  # more traffic of the same kind fills a cache as much sooner
            scaled = None if "cache_hit" in stated else lambda tokens: hit(tokens / growth)
            demand = replace(demand, trace_hit=scaled)
    else:
        demand = Demand(kinds[0], getattr(options, kinds[0]))
        if demand.kind not in PERIOD_S or stated.keys() & {"input_tokens", "output_tokens"} or options.cache_hit:
            for name in sorted({"input_tokens", "output_tokens"} - stated.keys()):
                raise InputError(f"{name} is needed too: a request's mean length, from 1 to {MAX_TOKENS:,}.", name)
    return Asked(replace(demand, amount=demand.amount * growth, **stated), notes, trace)


def _summary(seen: "ProductionDemand") -> str:
    summary = (
        f"From {seen.start} to {seen.end}, production served {seen.mean_req_s:.3g} requests/s of "
        f"{seen.input_tokens:,.0f} in and {seen.output_tokens:,.0f} out, {seen.cache_hit:.0%} cached. Its peak was "
        f"{seen.peak_req_s:.3g}, over {seen.window_s:,.0f} s from {seen.peak_at}."
    )
    holds = " The hit rate is taken to hold: it falls if more users share a replica's cache."
    return summary + short_of_a_day(seen.covered_s) + holds * bool(seen.cache_hit)
