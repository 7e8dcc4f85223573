"""A fleet from the calibrated model: the cheapest of a search, with the runners-up."""

from dataclasses import replace

from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.caveats import model_caveats, release_note
from sweepfit.predict.sizing.alternatives import frontier, levers
from sweepfit.predict.sizing.demand import Demand
from sweepfit.predict.sizing.explain import fleet_notes, fleet_warnings, fleet_working, search_notes
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.predict.sizing.obstacle import obstacle, too_large
from sweepfit.predict.sizing.records import Headroom, Sizing
from sweepfit.predict.sizing.search import Search
from sweepfit.predict.sizing.sensitivity import what_ifs
from sweepfit.predict.sizing.sized import level_factors, sized
from sweepfit.predict.sizing.variants import variants
from sweepfit.predict.trace import TraceProfile

OPTIONS_LISTED = 8  # half as many for conversations, which take longer
ASSUMED_TOKENS = 1000
_HAIR = 1.25  # a guess at an unmeasured GPU or layout is often off by more
MAX_GPUS = 1_000_000
SAFE_CONTEXT = 2048  # every model takes this many


def size_by_model(asked: Demand, search: Search, trace: TraceProfile | None = None) -> Sizing:
    notes: list[str] = []
    checkpoint, calibration, asked = search.checkpoint, search.calibration, _for_model(asked, search.checkpoint, notes)
    deployments = search.deployments(asked)
    ranked, headline = _ranked(search, deployments, asked), search.detail == "headline"
    options = [
        sized(one, search.prices.get(one.deployment.gpu.name), checkpoint, with_range=not headline)
        for one in (ranked[:1] if headline else ranked)
    ]
    if not options or options[0].gpus > MAX_GPUS:
        why = too_large(options[0]) if options else obstacle(deployments, asked, calibration)
        why = why._replace(gpu=search.gpu.name if search.gpu else None)
        notes += [*model_caveats(checkpoint, search.bases[0].speculation, None), release_note(deployments[-1])]
        return Sizing("calibrated", asked.effective_tokens, why, notes)
    fleet, best = ranked[0], options[0]
    demand, deployment, listed = fleet.demand, fleet.deployment, not headline and (not search.gpu or len(ranked) > 1)
    warnings = fleet_warnings(fleet, best, checkpoint)
    notes += fleet_notes(fleet, best, trace) + (search_notes(ranked, options) if listed else [])
    hit = best.operating_point.cache_hit if best.operating_point and demand.turns else demand.cache_hit
    answer = Sizing(
        "calibrated",
        replace(demand, cache_hit=hit).effective_tokens,
        best,
        list(dict.fromkeys([*warnings, *notes, release_note(deployment)])),
        fleet_working(fleet, best.replicas),
        options=options if listed else (),
        warnings=warnings,
        fleet=fleet,
    )
    if search.detail != "all":
        return answer
    unshared, if_unshared = replace(asked, shared_tokens=0), None
    if asked.all_share_the_cache:
        if_unshared = Fleet(deployment, unshared, calibration).gpus(unshared) or 0
    if _single(deployment) and any(search.cost(one, asked)[0] < search.cost(fleet, asked)[0] for one in ranked):
        # What lost to it by a hair must not come back as a saving.
        search, deployments = replace(search, large_layouts=False), list(filter(_single, deployments))
    return replace(
        answer,
        what_ifs=what_ifs(demand, fleet.replicas, deployment.gpus, best.price),
        gpus_if_unshared=if_unshared,
        levers=list(levers(search, ranked, asked)),
        frontier=frontier(search, deployments, fleet, asked),
    )


def _ranked(search: Search, deployments: list[Deployment], demand: Demand) -> list[Fleet]:
    """The cheapest first, unless it beats a better known fleet by a hair. That one is always in the list."""
    fleets = search.cheapest(deployments, demand, 1 if search.gpu else OPTIONS_LISTED // (2 if demand.turns else 1))
    fleets.sort(key=lambda fleet: search.cost(fleet, demand))  # pools may be cut by more than the search allowed for
    known = _better_known(search, deployments, demand, fleets[0]) if fleets else []
    plain = 1 if demand.percentile or demand.turns else len(fleets)  # those take too long for the whole list
    fleets[:plain] = [search.plainest(fleet, demand) for fleet in fleets[:plain]]
    fleets += [fleet for fleet in known if all(fleet.deployment != other.deployment for other in fleets)]
    usd = {fleet.deployment: search.cost(fleet, demand)[0] for fleet in fleets}
    first = [fleet.deployment for fleet in known if usd[fleet.deployment] <= _HAIR * min(usd.values())]
    return sorted(fleets, key=lambda fleet: (fleet.deployment not in first, usd[fleet.deployment]))


def _better_known(search: Search, deployments: list[Deployment], demand: Demand, cheapest: Fleet) -> list[Fleet]:
    """The cheapest that the user has measured, as it was run; or else the cheapest of single servers."""
    if search.calibration.measured:
        plain = [one for base in search.bases for one in variants(base, search.open - {"kv_dtype"})]
        as_run = filter(search.calibration.find, dict.fromkeys(search.layouts(plain, demand) + deployments))
        if measured := replace(search, tunes=False).cheapest(as_run, demand):
            return measured
    if _single(cheapest.deployment):
        return []
    found = search.cheapest(filter(_single, deployments), demand)
    return [search.plainest(fleet, demand) for fleet in found]


def _single(deployment: Deployment) -> bool:
    return deployment.gpus == deployment.tp * deployment.pp


def headroom(deployment: Deployment, demand: Demand, calibration: Calibration, replicas: int) -> Headroom:
    """Of so many replicas, under today's demand."""
    fleet = Fleet(deployment, demand := replace(demand, tokens_per_gpu_s=None), calibration)
    fleet.simulate_tails()
    growths = [0.0] * 3
    if exact := fleet.replicas(demand):
        growths = [max(replicas - demand.spares, 0) / exact * factor for factor in (1, *level_factors(fleet))]
    return Headroom(replicas, replicas * deployment.gpus, demand.amount * demand.peak_to_mean, *growths)


def _for_model(demand: Demand, model: ModelSpec, notes: list[str]) -> Demand:
    """With lengths that the model takes. Adds a note for each assumption."""
    demand = replace(demand, tokens_per_gpu_s=None)
    if not demand.output_tokens:
        demand = replace(demand, input_tokens=ASSUMED_TOKENS, output_tokens=ASSUMED_TOKENS)
        notes.append("No lengths were given, so 1,000 tokens in and 1,000 out are assumed. They matter: give yours.")
    if talk := demand.conversations:
        talk = talk.within(model.max_context)
        demand = replace(demand, max_context=talk.max_context, input_tokens=talk.prompt_tokens)
    if not model.max_context and demand.context > SAFE_CONTEXT:
        notes.append(f"The model's own limit on context is not known. Check that it takes {demand.context:,} tokens.")
    return demand
