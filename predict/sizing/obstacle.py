"""What stands in the way where no fleet meets a demand."""

from dataclasses import replace

from sweepfit.common.values import GIB
from sweepfit.predict.answer import answers
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import Load
from sweepfit.predict.memory.budget import missing_for_one
from sweepfit.predict.sizing.demand import Demand
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.predict.sizing.records import Obstacle, SizedFleet

REMEDIES = {
    "weight bandwidth": "fewer bits for each weight, a higher tp, speculative decoding or faster memory",
    "KV bandwidth": "kv_dtype fp8, shorter prompts, a higher tp or faster memory",
    "compute": "shorter prompts, more cache hits, fp8 weights, a higher tp or a faster GPU",
    "interconnect": "a lower tp, or GPUs with NVLink",
}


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
            f"{max(missing_for_one(nearest, context) / GIB, 0.01):,.2f} GiB. More GPUs in a replica (tp, pp), "
            "a GPU with more memory, a lower max_num_seqs or a smaller weight_dtype would lift that.",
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


def too_large(fleet: SizedFleet) -> Obstacle:
    remedy = "Check the demand's unit and its peak_to_mean" + ", and loosen the targets" * (fleet.gpus_hi is None)
    return Obstacle("demand", f"It would take over a million GPUs, more than anyone can rent. {remedy}.")


def _name(deployment: Deployment) -> str:
    return f"{deployment.gpus} x {deployment.gpu.name} in {deployment.model.weight_dtype}"
