"""A fleet from the calibrated model: the cheapest of a search, with the runners-up."""

import math
from dataclasses import replace

from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.calibration.gaps import gap_notes
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.caveats import model_caveats, release_note, vllm_caveats
from sweepfit.predict.memory.vllm import KV_BYTES
from sweepfit.predict.reuse import conversation_notes, replica_cache_tokens
from sweepfit.predict.sizing.demand import Demand
from sweepfit.predict.sizing.explain import fleet_notes, fleet_working, search_notes
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.predict.sizing.records import Headroom, Lever, Sizing
from sweepfit.predict.sizing.search import Search, obstacle
from sweepfit.predict.sizing.sensitivity import what_ifs
from sweepfit.predict.sizing.sized import level_factors, sized
from sweepfit.predict.trace import TraceProfile

OPTIONS_LISTED = 8
ASSUMED_TOKENS = 1000
HOST_GIB_FOR_EACH_GPU = 192  # three quarters of what a server of eight with 2 TiB has
SAFE_CONTEXT = 2048  # every model takes this many


def size_by_model(demand: Demand, search: Search, trace: TraceProfile | None = None) -> Sizing:
    checkpoint, calibration, first = search.checkpoint, search.calibration, search.candidates[0]
    notes = model_caveats(checkpoint, first.speculation, first.draft)
    demand = _for_model(demand, checkpoint, notes)
    deployments = search.layouts(demand.context)
    fleets = search.cheapest(deployments, demand, 1 if search.gpu else OPTIONS_LISTED)
    if not fleets:
        why = obstacle(deployments, demand, calibration)._replace(gpu=search.gpu.name if search.gpu else None)
        return Sizing("calibrated", demand.effective_tokens, why, [*notes, release_note(deployments[-1])])
    # What the user has measured is always in the list, however dear, so that the guesses can be set against it.
    if not any(calibration.find(fleet.deployment) for fleet in fleets):
        fleets += search.cheapest(list(filter(calibration.find, deployments)), demand, 1)
    options = [sized(fleet, search.prices.get(fleet.deployment.gpu.name), checkpoint) for fleet in fleets]
    fleet, best = fleets[0], options[0]
    demand = fleet.demand
    if demand.turns:
        load = fleet.load(demand, 1)
        notes += conversation_notes(fleet.deployment, load, calibration.case(fleet.deployment, load)[0])
    if trace and demand.trace_hit:
        held = best.replicas * replica_cache_tokens(fleet.deployment, demand.input_tokens, demand.kv_offload_gib)
        notes.append(
            f"Its caches give {demand.cache_hit:.0%} hits, where endless ones would give {trace.hit(math.inf):.0%}."
        )
        notes += filter(None, [trace.cold_cache_note(held * trace.req_s / demand.amount)])
    listed = not search.gpu or len(options) > 1
    notes += fleet_notes(demand, best)
    notes += search_notes(fleets, options, checkpoint) if listed else vllm_caveats(fleet.deployment)
    notes += [release_note(fleet.deployment), *gap_notes(fleet.deployment, calibration)]
    gpus = dict.fromkeys(fleet.deployment.gpu.name for fleet in fleets)
    # A version-1 calibration has an offset for each card that was measured.
    measured = {*calibration.about.get("gpus", ()), *calibration.offsets.get("gpu", ())}
    measured |= {name for name in gpus for one in calibration.measured if f"| {name} " in f"{one.hardware} "}
    if unmeasured := [name for name in gpus if name not in measured]:
        notes.append(f"No measurement at all covers {', '.join(unmeasured)}: only the data sheet does.")
    moves = what_ifs(demand, fleet.replicas, fleet.deployment.gpus, best.price)
    working = fleet_working(fleet, best.replicas)
    hit = best.operating_point.cache_hit if best.operating_point and demand.turns else demand.cache_hit
    effective_tokens = replace(demand, cache_hit=hit).effective_tokens
    answer = Sizing("calibrated", effective_tokens, best, notes, working, moves, options if listed else ())
    exact = (fleet.replicas(demand) or 0) / demand.peak_to_mean
    hourly = [
        None if load is None else fleet.deployment.gpus * demand.whole_replicas(exact * load)
        for load in demand.hourly_to_mean
    ]
    answer = replace(answer, gpus_by_hour=hourly)
    if demand.turns or (demand.trace_hit and demand.cache_hit):
        return replace(answer, levers=_levers(fleet, best.gpus))
    if demand.cache_hit and demand.shared_tokens == math.inf:
        unshared = _gpus(fleet.deployment, replace(demand, shared_tokens=0), calibration) or 0
        return replace(answer, gpus_if_unshared=unshared)
    return answer


def headroom(deployment: Deployment, demand: Demand, calibration: Calibration, replicas: int) -> Headroom:
    """Of so many replicas, under today's demand."""
    fleet = Fleet(deployment, demand := replace(demand, tokens_per_gpu_s=None), calibration)
    fleet.simulate_tails()
    growths = [0.0] * 3
    if exact := fleet.replicas(demand):
        growths = [max(replicas - demand.spares, 0) / exact * factor for factor in (1, *level_factors(fleet))]
    return Headroom(replicas, replicas * deployment.gpus, demand.amount * demand.peak_to_mean, *growths)


def _gpus(deployment: Deployment, demand: Demand, calibration: Calibration) -> int | None:
    fleet = Fleet(deployment, demand, calibration)
    if fleet.takes(demand.context):
        fleet.simulate_tails()
    exact = fleet.replicas(demand)
    return None if exact is None else deployment.gpus * demand.whole_replicas(exact)


def _levers(fleet: Fleet, gpus: int) -> list[Lever]:
    demand, deployment = replace(fleet.demand, scattered_over=1), fleet.deployment
    fp8, offloaded, sticky = (
        KV_BYTES[deployment.kv_dtype or "auto"] < 2,
        bool(demand.kv_offload_gib),
        demand.routing != "random",
    )
    gib = demand.kv_offload_gib or HOST_GIB_FOR_EACH_GPU * deployment.gpus
    # Each one, whether it is in use, and the deployment and the demand the other way.
    others = [
        ("kv_dtype fp8", fp8, replace(deployment, kv_dtype="auto" if fp8 else "fp8", kv_cache_tokens=None), demand),
        (f"kv_offload_gib {gib:g}", offloaded, deployment, replace(demand, kv_offload_gib=0 if offloaded else gib)),
        ("routing affinity", sticky, deployment, replace(demand, routing="random" if sticky else "affinity")),
    ]
    levers = []
    for name, in_use, *other in others[2 * deployment.stands_in :]:  # a stand-in's bytes are made up
        otherwise = _gpus(*other, fleet.calibration)  # type: ignore[call-arg, arg-type]
        levers.append(Lever(name, in_use, *((gpus, otherwise) if in_use else (otherwise, gpus))))
    return levers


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
