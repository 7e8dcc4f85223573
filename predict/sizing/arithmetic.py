"""A fleet from the user's own tokens a second for each GPU, in which every effective token costs the same."""

from sweepfit.common.errors import InputError
from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.prices import Price
from sweepfit.predict.sizing.demand import Demand, arithmetic_gpus, cost_of
from sweepfit.predict.sizing.explain import arithmetic_notes, arithmetic_working
from sweepfit.predict.sizing.records import SizedFleet, Sizing
from sweepfit.predict.sizing.sensitivity import what_ifs


def size_by_arithmetic(demand: Demand, tp: int, pp: int, gpu: Accelerator | None, price: Price | None) -> Sizing:
    if demand.turns:
        raise InputError(
            "the hit rate of conversations takes a model to find: leave out tokens_per_gpu_s.", "tokens_per_gpu_s"
        )
    if demand.kind == "concurrency" and not demand.tpot_target_ms:
        raise InputError(
            "tpot_target_ms is needed: arithmetic on users must know how fast each is served.", "tpot_target_ms"
        )
    each, req_s = tp * pp, demand.nominal_req_s
    replicas = demand.whole_replicas(arithmetic_gpus(demand) / each)
    gpus = replicas * each
    fleet = SizedFleet(
        gpu=gpu.name if gpu else None,
        tp=tp,
        pp=pp,
        gpus=gpus,
        gpus_lo=gpus,
        gpus_hi=gpus,
        replicas=replicas,
        basis="your figure",
        cost=cost_of(demand, req_s, gpus, price, gpu.tdp_w * gpus if gpu else None),
        price=price,
        asked=demand,
        exact_replicas=(arithmetic_gpus(demand) / each,) * 3,
    )
    moves = what_ifs(demand, lambda changed: arithmetic_gpus(changed) / each, each, price)
    working = arithmetic_working(demand, replicas, each)
    return Sizing("arithmetic", demand.effective_tokens or None, fleet, arithmetic_notes(demand), working, moves)
