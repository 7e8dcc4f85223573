"""A fleet from the calibrated model: the cheapest of a search, with the runners-up."""

from dataclasses import replace

from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.answer import answers
from sweepfit.predict.calibration.gaps import gap_notes
from sweepfit.predict.load import MAX_USERS, Load
from sweepfit.predict.memory.caveats import model_caveats, release_note, vllm_caveats
from sweepfit.predict.sizing.demand import Demand
from sweepfit.predict.sizing.explain import fleet_notes, fleet_working, search_notes
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.predict.sizing.records import SizedFleet, Sizing
from sweepfit.predict.sizing.search import Search, obstacle
from sweepfit.predict.sizing.sensitivity import what_ifs

OPTIONS_LISTED = 8
ASSUMED_TOKENS = 1000
SAFE_CONTEXT = 2048  # every model takes this many


def size_by_model(demand: Demand, search: Search) -> Sizing:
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
    options = [
        _with_pool_error(fleet, fleet.sized(search.prices.get(fleet.deployment.gpu.name), checkpoint))
        for fleet in fleets
    ]
    fleet, best = fleets[0], options[0]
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
    return Sizing("calibrated", demand.effective_tokens, best, notes, working, moves, options if listed else ())


def _with_pool_error(fleet: Fleet, sized: SizedFleet) -> SizedFleet:
    """Where a KV pool that is only counted decides the users of a replica, they are as unsure as its throughput."""
    demand, deployment, level = fleet.demand, fleet.deployment, fleet.highest_level(fleet.demand)
    if not fleet.closed or deployment.kv_cache_tokens or level < fleet.ceiling(demand):
        return sized
    users = min(2 * round(level), MAX_USERS)
    overload = Load(demand.input_tokens, demand.output_tokens, users, cache_hit=demand.cache_hit)
    (full,) = answers(deployment, [overload], fleet.calibration)
    if full.limit != "KV capacity" or not (speed := full.figures["output_tok_s"]):
        return sized

    def gpus(tok_s: float) -> int:
        each = max(1, level * tok_s / speed.value)
        return deployment.gpus * demand.whole_replicas((fleet.replicas(demand) or 0) * level / each)

    # With a target, a larger pool may be of no use.
    low = sized.gpus_lo if demand.ttft_target_ms or demand.tpot_target_ms else gpus(speed.high)
    return replace(sized, gpus_lo=low, gpus_hi=sized.gpus_hi and max(sized.gpus_hi, gpus(speed.low)))


def _for_model(demand: Demand, model: ModelSpec, notes: list[str]) -> Demand:
    """With lengths that the model takes. Adds a note for each assumption."""
    demand = replace(demand, tokens_per_gpu_s=None)
    if not demand.output_tokens:
        demand = replace(demand, input_tokens=ASSUMED_TOKENS, output_tokens=ASSUMED_TOKENS)
        notes.append("No lengths were given, so 1,000 tokens in and 1,000 out are assumed. They matter: give yours.")
    if not model.max_context and demand.context > SAFE_CONTEXT:
        notes.append(f"The model's own limit on context is not known. Check that it takes {demand.context:,} tokens.")
    if 0 < model.max_context < demand.longest_tokens:
        demand = replace(demand, longest_tokens=model.max_context)
        notes.append(f"vLLM will refuse the trace's requests of over {model.max_context:,} tokens, the model's limit.")
    return demand
