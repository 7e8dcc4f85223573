"""The cheapest deployments for a demand, and what stands in the way where there is none."""

import heapq
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from sweepfit.common.values import GIB
from sweepfit.predict.answer import answers
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Load
from sweepfit.predict.sizing.demand import Demand
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.predict.sizing.replica import Replica

STAGES = (1, 2, 4, 8)
MOST_SIMULATED = 12
REMEDIES = {
    "weight bandwidth": "fewer bits for each weight, a higher tp, speculative decoding or faster memory",
    "KV bandwidth": "kv_dtype fp8, shorter prompts, a higher tp or faster memory",
    "compute": "shorter prompts, more cache hits, fp8 weights, a higher tp or a faster GPU",
    "interconnect": "a lower tp, or GPUs with NVLink",
}


def layouts(base: Replica, demand: Demand, tp: int | None, pp: int | None) -> list[Replica]:
    """Those that hold a request; or, if none does, the largest. Pipelines come in only where one node is too small."""
    sizes = [tp] if tp else base.tp_sizes
    for stages in [pp] if pp else [1] if tp else [count for count in STAGES if count <= base.model.layers]:
        replicas = [replace(base, tp=size, pp=stages) for size in sizes]
        if roomy := [replica for replica in replicas if not replica.missing_bytes(demand.context)]:
            return roomy
    return replicas[-1:]


def cheapest(
    replicas: Iterable[Replica], demand: Demand, calibration: Calibration, hourly: Mapping[str, float], count: int
) -> list[Fleet]:
    """The best layout of each GPU and precision, cheapest first. A GPU with no price is ranked by its number."""

    def cost(fleet: Fleet, wanted: Demand = demand) -> tuple[float, float]:
        """Of whole replicas; and, to break ties, of the part of them that is needed."""
        exact, each = fleet.replicas(wanted), fleet.replica.gpus * hourly.get(fleet.replica.gpu.name, 1)
        return (math.inf, math.inf) if exact is None else (each * wanted.whole_replicas(exact), each * exact)

    # Each round is slower to work out and can only raise a cost, so only the cheapest so far goes on to the next.
    fleets = [Fleet(replica, demand, calibration) for replica in replicas]
    relaxed = replace(demand, ttft_target_ms=None, tpot_target_ms=None)
    heap = sorted((cost(fleet, relaxed), "no targets", index) for index, fleet in enumerate(fleets))
    best: dict[tuple[str, str], Fleet] = {}
    simulated = 0
    while heap and heap[0][0][0] < math.inf and len(best) < count:
        _, done, index = heapq.heappop(heap)
        fleet = fleets[index]
        if (kind := (fleet.replica.gpu.name, fleet.replica.model.weight_dtype)) in best:
            continue
        if done == "no targets":
            heapq.heappush(heap, (cost(fleet), "means", index))
        elif done == "tails" or not demand.percentile:
            best[kind] = fleet
        elif (simulated := simulated + 1) <= MOST_SIMULATED:
            fleet.simulate_tails()
            heapq.heappush(heap, (cost(fleet), "tails", index))
    if not best and demand.percentile and (able := [fleet for fleet in fleets if fleet.highest_level(relaxed)]):
        # The cheap ones all miss in the tail, or all miss on the mean. The one with the most time to spare may not.
        nearest = min(able, key=Fleet.worst_miss)
        nearest.simulate_tails()
        return [nearest] if nearest.highest_level(demand) else []
    return sorted(best.values(), key=cost)


def obstacle(replicas: list[Replica], demand: Demand, calibration: Calibration) -> tuple[str, str]:
    """The limit that the nearest of these misses by, and a sentence on it."""
    context, model = demand.context, replicas[0].model
    if 0 < model.max_context < context:
        return "context", (
            f"A request of {context:,} tokens is longer than the {model.max_context:,} that the model's config allows, "
            "so vLLM would refuse it. Shorter requests would lift that. If you extend the context, say so: "
            f"model '{model.name},max_context={context}'."
        )
    fleets = [Fleet(replica, demand, calibration) for replica in replicas if replica.takes(context)]
    if not fleets:
        nearest = min(replicas, key=lambda replica: replica.missing_bytes(context))
        return "memory", (
            f"The model and one request of {context:,} tokens do not fit: {_name(nearest)} lacks "
            f"{nearest.missing_bytes(context) / GIB:,.1f} GiB. More GPUs in a replica (tp, pp), a GPU with more memory "
            "or a smaller weight_dtype would lift that."
        )

    fleet = min(fleets, key=Fleet.worst_miss)
    fleet.simulate_tails()
    _, name, latency_ms, target_ms = fleet.worst_miss()
    # With one output token, all of a request's time is its TTFT; with a long answer, nearly all is TPOT.
    alone = Load(demand.input_tokens, 1 if name == "TTFT" else demand.output_tokens, 1, cache_hit=demand.cache_hit)
    if name == "TPOT":
        alone = replace(alone, cache_hit=1)
    limit = answers(fleet.replica.deployment, [alone], calibration)[0]["limit"]
    return limit, (
        f"{name} cannot meet {target_ms:g} ms, however many replicas there are: the nearest, {_name(fleet.replica)}, "
        f"takes {latency_ms:,.1f} ms when idle. The limit is {limit}. A looser target would lift it, and so might "
        f"{REMEDIES.get(limit, 'a smaller model or speculative decoding')}."
    )


def _name(replica: Replica) -> str:
    return f"{replica.gpus} x {replica.gpu.name} in {replica.model.weight_dtype}"
