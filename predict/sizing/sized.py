"""A fleet in full: its operating point, its cost, and its range over the draws of the coefficients."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from sweepfit.configs.labels import LAYOUT
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.configs.prices import Price
from sweepfit.predict.answer import answers
from sweepfit.predict.calibration.coefficients import Coefficients
from sweepfit.predict.calibration.intervals import belief_about, drawn_noise, interval_ranks
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import MAX_USERS
from sweepfit.predict.memory.draft import MTP
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.conversations import FLAT, for_users
from sweepfit.predict.model.number import Array
from sweepfit.predict.model.serving import capacity_per_ms, serve
from sweepfit.predict.model.step import Case, as_run
from sweepfit.predict.prediction import BASES
from sweepfit.predict.sizing.demand import cost_of
from sweepfit.predict.sizing.fleet import Fleet
from sweepfit.predict.sizing.records import OperatingPoint, SizedFleet
from sweepfit.predict.sizing.serve import serve_command
from sweepfit.predict.sizing.variants import changes_answers

_SETTINGS = ("ep", "dp", *LAYOUT, "kv_dtype", "max_num_seqs", "max_num_batched_tokens")
TRUST = list(BASES)  # the best first
# The levels that each draw is tried at, over the usual highest one: the closest together around it. A target that
# leaves less than the lowest is as good as out of reach.
_TRIED = (10 ** (np.linspace(-1, 1, 41) * abs(np.linspace(-1, 1, 41))))[:, None]


def sized(fleet: Fleet, price: Price | None, checkpoint: ModelSpec, with_range: bool = True) -> SizedFleet:
    """For a demand that it can meet."""
    demand, deployment = fleet.demand, fleet.deployment
    highest, exact = fleet.highest_level(demand), fleet.replicas(demand) or 0
    count = demand.whole_replicas(exact)
    peak = demand.level * demand.peak_to_mean / (count - demand.spares)
    peak = min(math.ceil(peak - 1e-9), highest) if fleet.closed else peak
    found, mean_load = fleet.means(demand, peak), fleet.load(demand, demand.level / count)
    # A rate counts as measured where its batch was, as users.
    users = found.req_s * (demand.think_s + found.e2e_ms / 1000) if demand.turns else found.running
    as_users = replace(mean_load, mode="steady", rate=None, concurrency=max(1, round(min(users, MAX_USERS))))
    at_peak, at_mean, peak_as_users = answers(
        deployment, [fleet.load(demand, peak), mean_load, as_users], fleet.calibration, intervals=False
    )
    trusted = min(at_peak, peak_as_users, key=lambda prediction: TRUST.index(prediction.basis))
    req_s = demand.level * demand.requests_each
    if mean_load.concurrency and (served := at_mean.figures["req_s"]):
        req_s = demand.level * served.value / mean_load.concurrency
    ttft_ms, tpot_ms = fleet.latencies_ms(demand, peak, fleet.ceiling(demand))
    slow, fast = level_factors(fleet) if with_range else (0, 1)
    power = at_mean.power_w
    return SizedFleet(
        gpu=deployment.gpu.name,
        tp=deployment.tp,
        pp=deployment.pp,
        weight_dtype=deployment.model.weight_dtype,
        settings=settings_of(deployment),
        changes_answers=changes_answers(deployment, checkpoint),
        gpus=count * deployment.gpus,
        gpus_lo=deployment.gpus * demand.whole_replicas(exact / fast) if with_range else None,
        gpus_hi=deployment.gpus * demand.whole_replicas(exact / slow) if slow else None,
        replicas=count,
        basis=trusted.basis,
        basis_note=trusted.basis_note,
        limit=at_peak.limit,
        operating_point=OperatingPoint(
            req_s=found.req_s,
            running=found.running,
            output_tok_s=found.output_tok_s,
            output_tok_s_per_gpu=found.output_tok_s / deployment.gpus,
            ttft_ms=ttft_ms,
            tpot_ms=tpot_ms or None,
            percentile=demand.percentile,
            share_of_highest_load=peak / highest,
            cache_hit=found.cache_hit,
            users=users if demand.turns else None,
            cliff_users=at_peak.cliff_users if at_peak.cliff_users != math.inf else None,
        ),
        cost=cost_of(demand, req_s, count * deployment.gpus, price, count * power.value if power else None),
        price=price,
        model=checkpoint.name,
        asked=demand,
        exact_replicas=(exact, with_range * exact / fast, slow and exact / slow),
        command=serve_command(deployment, checkpoint, demand.context, demand.kv_offload_gib),
    )


def settings_of(deployment: Deployment) -> dict[str, object]:
    """As `size` and `predict` take them: those beside tp, pp and the weights that are not the default."""
    found = {name: getattr(deployment, name) for name in _SETTINGS}
    if deployment.draft:
        found["draft_model"] = "mtp" if deployment.draft.model.name == MTP else deployment.draft.model.name
    elif deployment.speculation:
        found["spec_decode"] = str(deployment.speculation)
    return {
        name: value for name, value in found.items() if value not in (None, 0, "auto") and (value != 1 or "_" in name)
    }


def level_factors(fleet: Fleet) -> tuple[float, float]:
    """The ends of the 80% interval of the highest level, over it. 0 where the targets are out of reach."""
    demand, calibration, highest = fleet.demand, fleet.calibration, fleet.highest_level(fleet.demand)
    deployment, load = calibration.settle(fleet.deployment)[0], fleet.load(demand, highest)
    coef: Coefficients[Any] = belief_about(deployment, calibration).drawn_coefficients
    case: Case[Any] = as_run(case_of(deployment, load), coef)
    speed, tpot_noise, ttft_noise, _ = np.exp(drawn_noise(deployment, [load], calibration)[0].T)

    # What each draw makes of each level [level, draw], and its ceiling, as `Fleet` finds them.
    levels: Array
    if demand.turns:
        usual = fleet.means(demand, highest)
        users = np.maximum(_TRIED * usual.req_s * (demand.think_s + usual.e2e_ms / 1000), 1)
        users = np.maximum(_TRIED * highest, 1).round() if fleet.closed else users
        outcome = for_users(case, coef, np.maximum(users / case.replicas, 1))
        levels = users + 0 * speed if fleet.closed else highest * outcome.output_tok_s / usual.output_tok_s
        peak = (outcome.output_tok_s / users**FLAT).argmax(axis=0)
        levels = levels * (np.arange(len(users))[:, None] <= peak)
        ceilings = levels.max(axis=0) * (1 if fleet.closed else fleet.share_of_capacity)
    elif fleet.closed:
        ceilings = np.floor(serve(case._replace(users=MAX_USERS), coef).batch.running * case.replicas + 1e-6)
        levels = np.clip((_TRIED * highest).round(), 1, ceilings)
        outcome = serve(case._replace(users=np.maximum(levels / case.replicas, 1)), coef)
    else:
        ceilings = fleet.share_of_capacity * 1000 * case.replicas * capacity_per_ms(case, coef)
        levels = np.minimum(_TRIED * highest, ceilings)
        outcome = serve(case._replace(requests_per_ms=levels / 1000 / case.replicas), coef)

    ttft_ratio, tpot_ratio = fleet.known_tail_ratios(levels / ceilings)
    met = outcome.ttft_ms * ttft_ratio * ttft_noise <= (demand.ttft_target_ms or math.inf)
    slowness = outcome.ttft_ms[0] / fleet.means(demand, highest * _TRIED[0, 0]).ttft_ms
    met &= outcome.ttft_ms <= fleet.unqueued_ttft_ms(demand) * slowness
    met &= outcome.tpot_ms * tpot_ratio * tpot_noise * (demand.output_tokens > 1) <= (demand.tpot_target_ms or math.inf)
    reached = (np.minimum(levels, ceilings) * met).max(axis=0) * (1 if fleet.closed else speed)
    slow, fast = (np.sort(reached)[interval_ranks(deployment, calibration)[0]] / highest).tolist()
    return min(slow, 1), max(fast, 1)
