"""The cheapest deployments for a demand, and what stands in the way where there is none."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

from sweepfit.common.values import GIB
from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.models.catalog import shipped_models
from sweepfit.configs.models.spec import BITS, ModelSpec, with_precision
from sweepfit.configs.prices import Price
from sweepfit.predict.answer import answers
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import Load
from sweepfit.predict.memory.budget import missing_for_one, with_draft_counted
from sweepfit.predict.memory.caveats import has_kernels, linked_tp_sizes
from sweepfit.predict.sizing.demand import Demand
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.predict.sizing.records import Obstacle

PP_SIZES = (1, 2, 4, 8)
MAX_SIMULATED = 12
REMEDIES = {
    "weight bandwidth": "fewer bits for each weight, a higher tp, speculative decoding or faster memory",
    "KV bandwidth": "kv_dtype fp8, shorter prompts, a higher tp or faster memory",
    "compute": "shorter prompts, more cache hits, fp8 weights, a higher tp or a faster GPU",
    "interconnect": "a lower tp, or GPUs with NVLink",
}


class _Costed(IntEnum):
    """How far a fleet's cost has been worked out. At equal costs, the lower goes first."""

    ON_MEANS = 0
    WITHOUT_TARGETS = 1
    ON_TAILS = 2


@dataclass(frozen=True)
class Search:
    """What may be chosen from. What is None is left to the search."""

    checkpoint: ModelSpec  # the model as it was named
    candidates: list[Deployment]  # each GPU with each format, before tp and pp are chosen
    gpu: Accelerator | None
    tp: int | None
    pp: int | None
    prices: Mapping[str, Price]
    calibration: Calibration

    def layouts(self, context: int) -> list[Deployment]:
        candidates = list(filter(has_kernels, self.candidates)) or self.candidates
        return [layout for base in candidates for layout in self._layouts_of(base, context)]

    def _layouts_of(self, base: Deployment, context: int) -> list[Deployment]:
        """Those that hold a request; or else the largest. Pipelines come in only where one machine is too small."""
        pp_sizes = [1] if self.tp else [pp for pp in PP_SIZES if pp <= base.model.layers]
        for pp in [self.pp] if self.pp else pp_sizes:
            layouts = [replace(base, tp=tp, pp=pp) for tp in ([self.tp] if self.tp else linked_tp_sizes(base))]
            layouts = [self.calibration.settle(with_draft_counted(layout))[0] for layout in layouts]
            if roomy := [layout for layout in layouts if not missing_for_one(layout, context)]:
                return roomy
        return layouts[-1:]

    def cheapest(self, deployments: list[Deployment], demand: Demand, count: int) -> list[Fleet]:
        """The best layout of each GPU and precision, cheapest first. A GPU with no price is ranked by its number."""

        def cost(fleet: Fleet, wanted: Demand = demand) -> tuple[float, float]:
            """Of whole replicas; and, to break ties, of the part of them that is needed."""
            exact, price = fleet.replicas(wanted), self.prices.get(fleet.deployment.gpu.name, Price(1))
            each = fleet.deployment.gpus * price.usd_per_gpu_hour
            return (math.inf, math.inf) if exact is None else (each * wanted.whole_replicas(exact), each * exact)

        # Each round is slower to work out and can only raise a cost, so only the cheapest so far goes on to the next.
        fleets = [Fleet(deployment, demand, self.calibration) for deployment in deployments]
        relaxed = replace(demand, ttft_target_ms=None, tpot_target_ms=None)
        heap = sorted((cost(fleet, relaxed), _Costed.WITHOUT_TARGETS, index) for index, fleet in enumerate(fleets))
        best: dict[tuple[str, str], Fleet] = {}
        simulated = 0
        while heap and len(best) < count:
            (hourly, _), costed, index = heapq.heappop(heap)
            fleet = fleets[index]
            kind = fleet.deployment.gpu.name, fleet.deployment.model.weight_dtype
            if hourly == math.inf or kind in best:
                continue
            if costed is _Costed.WITHOUT_TARGETS:
                heapq.heappush(heap, (cost(fleet), _Costed.ON_MEANS, index))
            elif costed is _Costed.ON_TAILS or not demand.percentile:
                best[kind] = fleet
            elif (simulated := simulated + 1) <= MAX_SIMULATED:
                fleet.simulate_tails()
                heapq.heappush(heap, (cost(fleet), _Costed.ON_TAILS, index))
        if not best and demand.percentile and (able := [fleet for fleet in fleets if fleet.highest_level(relaxed)]):
            # The cheap ones all miss in the tail, or all miss on the mean. The one with the most time to spare may not.
            nearest = min(able, key=Fleet.worst_miss)
            nearest.simulate_tails()
            return [nearest] if nearest.highest_level(demand) else []
        return sorted(best.values(), key=cost)


def weight_formats(checkpoint: ModelSpec) -> list[ModelSpec]:
    """The checkpoint's own; FP8, which vLLM makes as it loads; and 4-bit copies that are known to exist."""
    found = [checkpoint]
    if BITS[checkpoint.weight_dtype] == 16:
        found.append(with_precision(checkpoint, "fp8"))
    stem = checkpoint.name.rpartition("/")[2].lower()
    for other in shipped_models().values():
        suffix = other.name.rpartition("/")[2].lower().removeprefix("meta-").removeprefix(stem)
        if other.params == checkpoint.params and suffix in ("-awq", "-nvfp4", "-quantized.w4a16", "-fp4-v2"):
            found.append(replace(other, max_context=other.max_context or checkpoint.max_context))
    return found


def obstacle(deployments: list[Deployment], demand: Demand, calibration: Calibration) -> Obstacle:
    """The limit that the nearest of these misses by."""
    context, model = demand.context, deployments[0].model
    if 0 < model.max_context < context:
        return Obstacle(
            "context",
            f"A request of {context:,} tokens is longer than the {model.max_context:,} that the model's config allows, "
            "so vLLM would refuse it. Shorter requests would lift that. If you extend the context, say so: "
            f"model '{model.name},max_context={context}'.",
        )
    fleets = [Fleet(deployment, demand, calibration) for deployment in deployments]
    if not (fleets := [fleet for fleet in fleets if fleet.takes(context)]):
        nearest = min(deployments, key=lambda deployment: missing_for_one(deployment, context))
        return Obstacle(
            "memory",
            f"The model and one request of {context:,} tokens do not fit: {_name(nearest)} lacks "
            f"{missing_for_one(nearest, context) / GIB:,.1f} GiB. More GPUs in a replica (tp, pp), a GPU with more "
            "memory, a lower max_num_seqs or a smaller weight_dtype would lift that.",
        )

    fleet = min(fleets, key=Fleet.worst_miss)
    fleet.simulate_tails()
    miss = fleet.worst_miss()
    demand = replace(fleet.demand, cache_hit=fleet.means(fleet.demand, 0).cache_hit)
    # With one output token, all of a request's time is its TTFT; with a cached prompt, nearly all is TPOT.
    if miss.latency == "TTFT":
        alone = Load(demand.input_tokens, 1, concurrency=1, cache_hit=demand.cache_hit)
    else:
        alone = Load(demand.input_tokens, demand.output_tokens, concurrency=1, cache_hit=1)
    limit = str(answers(fleet.deployment, [alone], calibration)[0].limit)
    return Obstacle(
        limit,
        f"{miss.latency} cannot meet {miss.target_ms:g} ms, however many replicas there are: the nearest, "
        f"{_name(fleet.deployment)}, takes {miss.idle_ms:,.1f} ms when idle. The limit is {limit}. A looser target "
        f"would lift it, and so might {REMEDIES.get(limit, 'a smaller model or speculative decoding')}.",
    )


def _name(deployment: Deployment) -> str:
    return f"{deployment.gpus} x {deployment.gpu.name} in {deployment.model.weight_dtype}"
