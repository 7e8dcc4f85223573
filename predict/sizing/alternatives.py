"""What other choices than the answer's would cost: each lever, and each speed for one user."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sweepfit.configs.models.spec import BITS
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import Load
from sweepfit.predict.memory.caveats import has_kernels
from sweepfit.predict.model.arrays import log_metrics, stack
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.step import Case
from sweepfit.predict.sizing.demand import MONTH_HOURS, Demand
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.predict.sizing.records import FrontierPoint, Lever
from sweepfit.predict.sizing.search import CAPS, Search
from sweepfit.predict.sizing.sized import settings_of
from sweepfit.predict.sizing.variants import has_fp8_cache, variants, with_fp8_cache, with_mtp

HOST_GIB_FOR_EACH_GPU = 192  # three quarters of what a server of eight with 2 TiB has
SPEEDS_TOK_S = (10, 20, 50, 100, 200)
_CHANGES = "can change the model's answers"
_BATCHES = 2.0 ** np.arange(11)
_TRIED = 3  # for each speed: so many in all, and the best of so many GPUs


def _kind(one: Deployment) -> tuple[object, ...]:
    return one.gpu, one.model, one.kv_dtype, one.speculation, one.pp > 1, one.ep > 1, bool(one.prefill_gpus)


def levers(search: Search, listed: Sequence[Fleet], demand: Demand) -> Iterator[Lever]:
    """Of the first that is listed. Another format may suit another layout, and other caps if those are quick to try."""
    ours, gpus = listed[0].deployment, listed[0].gpus(demand)
    search = replace(search, tunes=search.tunes and not (demand.percentile or demand.turns))

    def lever(name: str, in_use: bool, otherwise: int | None, caveat: str | None = None) -> Lever:
        return Lever(name, in_use, *((gpus, otherwise) if in_use else (otherwise, gpus)), caveat)

    def cheapest(deployments: list[Deployment]) -> int | None:
        found = [one for one in listed if _kind(one.deployment) in map(_kind, deployments)]
        found += search.cheapest(deployments, demand, quick=True)
        return min(filter(None, (one.gpus(demand) for one in found)), default=None)

    def searched(other: Deployment) -> int | None:
        return cheapest(search.layouts([other], demand))

    def asked(**changes: Any) -> int | None:
        return Fleet(ours, other := replace(demand, **changes), search.calibration).gpus(other)

    plain = next(base for base in search.bases if base.gpu.name == ours.gpu.name)
    base = replace(plain, model=ours.model, kv_dtype=ours.kv_dtype, speculation=ours.speculation, draft=ours.draft)
    base = replace(base, **{name: getattr(ours, name) for name in CAPS})
    if ours.gpus > ours.tp and plain.gpus == 1 and not (search.tp or search.pp):
        simple = [one for one in search.layouts([base], demand) if one.gpus == one.tp]
        name = "separate prefill" if ours.prefill_gpus else "a pipeline" if ours.pp > 1 else "data-parallel attention"
        yield lever(name, True, cheapest(simple), "is less surely predicted than tp alone")
    if BITS[ours.model.weight_dtype] < BITS[plain.model.weight_dtype]:
        yield lever(
            f"weight_dtype {ours.model.weight_dtype}", True, searched(replace(base, model=plain.model)), _CHANGES
        )
    else:
        for other in filter(has_kernels, variants(base, search.choices & {"weight_dtype"})[1:]):
            yield lever(f"weight_dtype {other.model.weight_dtype}", False, searched(other), _CHANGES)
    if not ours.stands_in:  # whose bytes are made up
        fp8 = has_fp8_cache(ours)
        yield lever(
            "kv_dtype fp8", fp8, searched(replace(base, kv_dtype="auto") if fp8 else with_fp8_cache(base)), _CHANGES
        )
    if "draft_model" in search.choices and ours.model.mtp_layers:
        other = replace(base, speculation=None, draft=None) if ours.draft else with_mtp(base)
        yield lever("draft_model mtp", bool(ours.draft), searched(other), "rests on an assumed acceptance")
    if demand.turns or demand.trace_hit:
        gib, sticky = demand.kv_offload_gib or HOST_GIB_FOR_EACH_GPU * ours.gpus, demand.routing != "random"
        if not ours.stands_in:
            otherwise = asked(kv_offload_gib=gib - demand.kv_offload_gib)
            yield lever(f"kv_offload_gib {gib:g}", bool(demand.kv_offload_gib), otherwise, "no measurement checks it")
        yield lever("routing affinity", sticky, asked(routing="random" if sticky else "affinity"))


def frontier(search: Search, deployments: Sequence[Deployment], chosen: Fleet, demand: Demand) -> list[FrontierPoint]:
    """Sizes only the few that are cheapest for a token at each speed, which one pass over batches of users finds."""
    asked, search = chosen.demand, replace(search, tunes=search.tunes and not demand.turns)
    load = Load(asked.input_tokens, asked.output_tokens, 1, cache_hit=chosen.means(asked, 0).cache_hit)
    load = replace(load, shared_tokens=asked.system_tokens if asked.turns else asked.shared_tokens)
    able = [one for one in deployments if Fleet(one, demand, search.calibration).takes(demand.context)]
    able = able or [chosen.deployment]
    cases = stack([case_of(one, replace(load, concurrency=one.gpus)) for one in able]).repeat(len(_BATCHES), axis=0)
    cases[:, Case._fields.index("users")] = np.tile(_BATCHES, len(able))
    offsets = np.array([search.calibration.total_offsets(one) for one in able]).repeat(len(_BATCHES), axis=0)
    tok_s, tpot_ms = np.exp(log_metrics(cases, offsets[:, None])[:, 0, :2]).T.reshape(2, len(able), -1)
    usd_per_token = np.array([search.hourly_usd(one) for one in able])[:, None] / tok_s
    points: list[FrontierPoint] = []
    for speed in SPEEDS_TOK_S:
        costs = np.where(tpot_ms <= 1000 / speed, usd_per_token, math.inf).min(axis=1)
        order = [able[index] for index in costs.argsort(kind="stable") if costs[index] < math.inf]
        of_each_gpu = {one.gpu.name: one for one in reversed(order)}
        tried = order[:_TRIED] + [one for one in order if of_each_gpu[one.gpu.name] is one][:_TRIED]
        wanted = replace(demand, tpot_target_ms=1000 / speed, percentile=None)
        for fleet in search.cheapest(dict.fromkeys([*tried, chosen.deployment]), wanted):
            if fleet.barely_meets(wanted):
                continue
            one, gpus = fleet.deployment, fleet.gpus(wanted) or 0
            usd = gpus * price.usd_per_gpu_hour * MONTH_HOURS if (price := search.prices.get(one.gpu.name)) else None
            points = [slower for slower in points if (slower.usd_per_month or slower.gpus) < (usd or gpus)]
            replica = one.gpu.name, one.model.weight_dtype, one.tp, one.pp, settings_of(one)
            points.append(FrontierPoint(speed, *replica, gpus, usd))
    return points
