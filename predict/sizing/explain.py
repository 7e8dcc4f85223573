"""The sentences of `size`: its working, and what to beware of."""

import math
from itertools import chain, combinations

from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.calibration.gaps import gap_notes
from sweepfit.predict.memory.caveats import model_caveats, vllm_caveats
from sweepfit.predict.reuse import conversation_notes, ended_early, replica_cache_tokens
from sweepfit.predict.sizing.demand import PERIOD_S, Demand, arithmetic_gpus
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.predict.sizing.records import SizedFleet
from sweepfit.predict.sizing.sized import TRUST
from sweepfit.predict.sizing.variants import has_fp8_cache
from sweepfit.predict.trace import TraceProfile

_READING_MS = 100  # a token
_MANY_ENDED = 0.25  # of conversations: the fleet is then for other traffic than was asked about
_BATCH_JOB_MS = 60_000  # nobody is watching for a first token that may take this long


def arithmetic_working(demand: Demand, replicas: int, each: int) -> list[str]:
    req_s, exact = demand.nominal_req_s, arithmetic_gpus(demand)
    effective_tok_s = demand.tok_s(req_s, demand.effective_tokens)
    working = _demand_working(demand)
    if demand.kind == "concurrency":
        working.append(f"Served just within the targets, {demand.amount:,.0f} users send {req_s:,.4g} requests/s.")
    if req_s and demand.tokens == "total":
        working.append(
            f"{demand.input_tokens:,.0f} x (1 - {demand.cache_hit:g}) + {demand.output_tokens:,.0f} = "
            f"{demand.effective_tokens:,.0f} effective tokens a request, or {effective_tok_s:,.0f} a second."
        )
    working.append(
        f"{effective_tok_s:,.0f} tokens/s{_factors(demand)} / {demand.tokens_per_gpu_s:,.0f} a GPU = {exact:,.2f} GPUs,"
        f" so {_rounded(demand, replicas, each)}."
    )
    return working


def arithmetic_notes(demand: Demand) -> list[str]:
    counted = "output tokens alone" if demand.tokens == "output" else "uncached prompt tokens and output tokens alike"
    notes = [f"Arithmetic takes your tokens_per_gpu_s as exact, and as counting {counted}."]
    if demand.trace_hit:
        notes.append(f"The hit rate, {demand.cache_hit:.0%}, is that of a cache that forgets nothing.")
    if demand.kind != "concurrency" and (demand.ttft_target_ms or demand.tpot_target_ms):
        notes.append("Arithmetic cannot check a latency target: measure tokens_per_gpu_s within it.")
    return notes


def fleet_working(fleet: Fleet, replicas: int) -> list[str]:
    demand, replica, level = fleet.demand, fleet.deployment, fleet.highest_level(fleet.demand)
    unit = demand.unit
    if level < fleet.ceiling(demand) and not (demand.ttft_target_ms or demand.tpot_target_ms):
        bound = "before they start to queue"
    elif level < fleet.ceiling(demand):
        bound = f"within the targets ({f'P{demand.percentile}' if demand.percentile else 'means'})"
        bound += " and with no queue" * (fleet.unqueued_ttft_ms(demand) < math.inf)
    elif fleet.closed and demand.turns:
        bound = "before more of them stop adding throughput"
    else:
        bound = "with none of them queueing" if fleet.closed else f"at {fleet.share_of_capacity:.0%} of its capacity"
    return [
        *_demand_working(demand),
        f"One replica ({replica.gpus} x {replica.gpu.name}) carries {level:,.4g} {unit} {bound}.",
        f"{demand.level:,.{6 if demand.level < 1e6 else 10}g} {unit}{_factors(demand)} / {level:,.4g} = "
        f"{fleet.replicas(demand):,.2f} replicas, "
        f"so {_rounded(demand, replicas, replica.gpus)}.",
    ]


def _demand_working(demand: Demand) -> list[str]:
    counted = "prompt and output tokens, cached ones included" if demand.tokens == "total" else "output tokens only"
    lines = [f'"Tokens" are {counted}. A month is 30 days.']
    if demand.kind in PERIOD_S:
        period, tok_s = demand.kind.removeprefix("tokens_per_"), demand.amount / PERIOD_S[demand.kind]
        line = f"{demand.amount:,.0f} tokens a {period} are {tok_s:,.0f} a second"
        if demand.output_tokens:
            line += f", or {demand.level:,.5g} {demand.unit}"
            line += f" of {demand.input_tokens:,.0f} in and {demand.output_tokens:,.0f} out"
        lines.append(line + ".")
    if talk := demand.conversations:
        lines.append(
            f"A conversation averages {demand.requests_each:.3g} turns of {talk.turn_tokens:,.0f} new tokens and "
            f"{talk.output_tokens:,.0f} out, {talk.think_s:.3g} s apart, after {talk.system_tokens:,} shared ones: "
            f"the mean prompt is {talk.prompt_tokens:,.0f}."
        )
    elif demand.kind == "concurrency":
        lines.append("Each user sends a new request as soon as the last one ends.")
    return lines


def _factors(demand: Demand) -> str:
    peak = f" x {demand.peak_to_mean:.4g} at the peak" if demand.peak_to_mean > 1 else ""
    return f"{peak} / {demand.utilization:g} utilisation" if demand.utilization < 1 else peak


def _rounded(demand: Demand, replicas: int, each: int) -> str:
    count = f"{replicas:,} (with {demand.spares} spare)" if demand.spares else f"{replicas:,}"
    return f"{count} x {each} = {replicas * each:,} GPUs" if each > 1 else count


def fleet_warnings(fleet: Fleet, best: SizedFleet, checkpoint: ModelSpec) -> list[str]:
    """What could void the answer."""
    demand, deployment, warnings = fleet.demand, fleet.deployment, []
    if fleet.barely_meets(demand):
        warnings.append(
            "The targets leave each replica under a tenth of what it could carry, so this is the wrong GPU for them, "
            "or they are barely possible. Loosen them a little, or let the search choose the GPU and the layout."
        )
    elif not (demand.ttft_target_ms or demand.tpot_target_ms):
        share = fleet.highest_level(demand) / fleet.ceiling(demand)
        if share < 0.5 and best.replicas - demand.spares > 1:
            warnings.append(
                f"So that requests do not wait, each replica carries {share:.0%} of what it could. "
                "If they may wait, as in a batch job, give a long TTFT target."
            )
    if best.gpus_lo and not best.gpus_hi:
        warnings.append("At the slow end of the interval the targets are out of reach: measure before you buy.")
    if best.changes_answers:
        narrowed = [f"{best.weight_dtype} weights"] * (best.weight_dtype != checkpoint.weight_dtype)
        narrowed += ["an fp8 cache"] * has_fp8_cache(deployment)
        warnings.append(f"With {' and '.join(narrowed)}, the model's answers can change: check their quality.")
    tpot_ms = (best.operating_point and best.operating_point.tpot_ms) or 0
    if tpot_ms > _READING_MS and not demand.tpot_target_ms and (demand.ttft_target_ms or 0) < _BATCH_JOB_MS:
        warnings.append(f"A user gets {1000 / tpot_ms:.2g} tokens a second. If people read along, give a TPOT target.")
    if talk := demand.conversations:
        warnings += ended_early(deployment, talk, _MANY_ENDED)
    warnings += [*model_caveats(checkpoint, deployment.speculation, deployment.draft), *vllm_caveats(deployment)]
    return [*warnings, *_unmeasured([fleet]), *gap_notes(deployment, fleet.calibration)]


def _unmeasured(fleets: list[Fleet]) -> list[str]:
    calibration, gpus = fleets[0].calibration, dict.fromkeys(fleet.deployment.gpu.name for fleet in fleets)
    # A version-1 calibration has an offset for each card that was measured.
    measured = {*calibration.about.get("gpus", ()), *calibration.offsets.get("gpu", ())}
    measured |= {name for name in gpus for one in calibration.measured if f"| {name} " in f"{one.hardware} "}
    names = ", ".join(name for name in gpus if name not in measured)
    return [f"No measurement at all covers {names}: only the data sheet does."] if names else []


def fleet_notes(fleet: Fleet, best: SizedFleet, trace: TraceProfile | None) -> list[str]:
    demand, deployment, notes = fleet.demand, fleet.deployment, []
    if demand.turns:
        load = fleet.load(demand, 1)
        notes += conversation_notes(deployment, load, fleet.calibration.case(deployment, load)[0])
    if trace and demand.trace_hit:
        held = best.replicas * replica_cache_tokens(deployment, demand.input_tokens, demand.kv_offload_gib)
        notes.append(f"Its caches give {demand.cache_hit:.0%} hits, and endless ones {trace.hit(math.inf):.0%}.")
        notes += filter(None, [trace.cold_cache_note(held * trace.req_s / demand.amount)])
    if deployment.prefill_gpus:
        notes.append("Other demands and the range count whole copies of these pools, which could grow by a server.")
    if (demand.turns or demand.trace_hit) and demand.routing == "affinity" and best.replicas > 1:
        notes.append("Each conversation is taken to stay on one replica. That needs a router that keeps it there.")
    if best.price is None:
        notes.append(f"{best.gpu} has no listed price. Give usd_per_gpu_hour for costs.")
    return notes


def search_notes(fleets: list[Fleet], options: list[SizedFleet]) -> list[str]:
    notes = []
    caveats = [[], *(vllm_caveats(fleet.deployment) for fleet in fleets[1:])]
    for caveat in dict.fromkeys(chain(*caveats)):
        ranks = [str(rank) for rank, own in enumerate(caveats, 1) if caveat in own]
        notes.append(f"{'Options' if len(ranks) > 1 else 'Option'} {', '.join(ranks)}: {caveat}")
    if others := [fleet for fleet in fleets if fleet.deployment.gpu != fleets[0].deployment.gpu]:
        notes += _unmeasured(others)
    if any(option.changes_answers or "draft_model" in option.settings for option in options):
        notes.append("For the model as it is, name one gpu, or give weight_dtype, kv_dtype auto and spec_decode none.")
    costs = [option.cost.usd_per_month or option.gpus for option in options]
    if min(costs) < costs[0]:
        less = f"{1 - min(costs) / costs[0]:.0%}"
        notes.append(f"Option 2 costs {less} less, but is more of a guess. Measure it before you prefer it.")
    for (rank, above), (lower_rank, below) in combinations(enumerate(options, 1), 2):
        if TRUST.index(above.basis) > TRUST.index(below.basis):
            return [
                *notes,
                f"Option {rank} ({above.basis}) is more of a guess than the dearer option {lower_rank} "
                f"({below.basis}). Measure it before you prefer it.",
            ]
    if all(TRUST.index(option.basis) >= TRUST.index("transferred") for option in options):
        notes.append("You have measured none of these options. Where their ranges overlap, the order is not settled.")
    return notes
