"""Answers for a deployment under a load: quick means, or in full with intervals, the basis and the limit."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sweepfit.predict.calibration.coefficients import Coefficients
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.calibration.gaps import gap_notes
from sweepfit.predict.calibration.intervals import interval_factors
from sweepfit.predict.deployment import SETTINGS, Deployment
from sweepfit.predict.load import Load
from sweepfit.predict.memory.caveats import release_note, vllm_caveats
from sweepfit.predict.model.batch import ENDLESS, Batch, Outcome, decode_steps, kv_room, room, served_per_ms
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.conversations import CLIFF_MISS, SAFE_SHARE, cache_hit, limits, with_misses
from sweepfit.predict.model.number import Array
from sweepfit.predict.model.pools import pools_of
from sweepfit.predict.model.roofline import POWER_FACTOR_80, ceiling_tok_s, min_tpot_ms, power_share
from sweepfit.predict.model.serving import capacity_per_ms, serve
from sweepfit.predict.model.simulation import tail_ratios
from sweepfit.predict.model.step import Case, as_run, step
from sweepfit.predict.prediction import BASES, Estimate, Prediction
from sweepfit.predict.reuse import conversation_notes, hit_estimate

_API_AT_RISK = 0.52  # of the API process's fitted ceiling: our H200's fell behind from about here
_LITTLE_SLACK = 0.85  # users' throughput may fall this far short of what their E2E implies
_API_BOUND = 0.8  # streaming sets the pace once it takes this share of the TPOT
_COMPUTE_BOUND = 1.3  # the matrix kernels' time, over that of their reading alone
_FULL = 0.9  # of what a pool can take
_QUEUEING = 5  # TTFT's interval reaches this many times further up than TPOT's only through a queue
# What a percentile's interval adds to its mean's, in logs, as the distribution's shape is not fitted.
_TTFT_TAIL_WIDTHS = {"p50": 0.25, "p95": 0.35, "p99": 0.35}
_TAIL_WIDTHS = {"p50": 0.03, "p95": 0.1, "p99": 0.15}
# Loads are the same within this, in logs: users or rate, input, output, the uncached share, and the pause.
_SAME_LOAD = np.array([0.005, 0.05, 0.05, 0.05, 0.05])


class Means(NamedTuple):
    """Past capacity, an endless open load is not `stable`: it gets the most throughput, and infinite waits."""

    output_tok_s: float
    req_s: float
    ttft_ms: float
    tpot_ms: float
    e2e_ms: float
    running: float
    stable: bool
    cache_hit: float


def means(deployment: Deployment, load: Load, calibration: Calibration) -> Means:
    case, coef = calibration.case(deployment, load)
    return _means(case, coef, serve(case, coef))


def capacity(deployment: Deployment, load: Load, calibration: Calibration) -> float:
    """The highest rate of this open load that all replicas together can serve: for conversations, in conversations."""
    case, coef = calibration.case(deployment, replace(load, rate=1, num_requests=None))
    requests_each = 1000 * case.requests_per_ms * case.replicas if load.conversations else 1
    return 1000 * deployment.dp * capacity_per_ms(case, coef) / requests_each


def _means(case: Case, coef: Coefficients, outcome: Outcome) -> Means:
    tok_s, ttft, tpot, at, *_ = outcome
    stable = (
        not case.requests_per_ms
        or case.client_cap < case.requests
        or case.requests_per_ms < capacity_per_ms(case, coef)
    )
    if not stable and case.requests >= ENDLESS:
        ttft = math.inf
    hit = cache_hit(case, outcome)
    e2e = ttft + (case.output_tokens - 1) * tpot
    return Means(tok_s, tok_s / case.output_tokens, ttft, tpot, e2e, at.running * case.replicas, stable, hit)


def answers(
    deployment: Deployment, loads: Sequence[Load], calibration: Calibration, tails: bool = False, intervals: bool = True
) -> list[Prediction]:
    """One for each load. `tails` adds percentiles, which take a simulation. Without `intervals`, they have no width."""
    deployment, coef = calibration.settle(deployment)
    measured = calibration.find(deployment)
    factors = (interval_factors(deployment, loads, calibration) if intervals else np.ones((len(loads), 4, 2))).tolist()
    points = [
        (point, point.load)
        for point in (measured.points if measured else ())
        if all(getattr(point, name) == getattr(deployment, name) for name in SETTINGS)
    ]
    places = {
        kind: np.log([ran.place for point, ran in points if ran.mode == load.mode and point.varies_as(load)])
        for kind, load in {(load.mode, load.spread, load.burstiness): load for load in loads}.items()
    }
    predictions = []
    for load, ends in zip(loads, factors, strict=True):
        case = as_run(case_of(deployment, load), coef)
        outcome = serve(case, coef)
        mean = _means(case, coef, outcome)
        ratios = tail_ratios(deployment, load, calibration) if tails else {}
        if deployment.stands_in and load.mode == "steady":
            # By Little's law. Under its wide priors, the draw that ends a wide interval can be a wild one.
            ends[0][0] = max(ends[0][0], min(_LITTLE_SLACK / ends[3][1], 1))
        basis = "transferred" if calibration.described else "specifications"
        if measured:
            basis = _basis(load, places[load.mode, load.spread, load.burstiness])
        figures, notes, cliff_users = _figures(case, mean, ends, ratios), [], None
        capacity_req_s = 1000 * deployment.dp * capacity_per_ms(case, coef) if load.rate else None
        if load.conversations:
            if intervals:
                figures["cache_hit"] = hit_estimate(deployment, load, calibration, mean.cache_hit)
            cliff_users = limits(case, coef).cliff_users * deployment.dp
            notes = conversation_notes(deployment, load, case)
            if capacity_req_s and mean.stable and mean.req_s > SAFE_SHARE * capacity_req_s * 1.001:
                notes.append("This near capacity, a rush can evict the histories, and the queue then never clears.")
            inside = mean.req_s / case.replicas * min(mean.e2e_ms, 1e12) / 1000
            case = with_misses(case, outcome.miss_share)._replace(users=inside)
        if case.pool_replicas:
            limit, notes = _pool_limit(case, coef, outcome), [_pool_note(deployment, case, coef)]
        else:
            limit = "KV capacity" if outcome.miss_share > CLIFF_MISS else _limit(case, coef, outcome.batch)
        share = power_share(case, outcome.batch.running, mean.output_tok_s)
        power_w = deployment.gpus * deployment.gpu.tdp_w * share or math.nan
        streaming_share = mean.output_tok_s / case.replicas * coef.api_token_us / 1e6
        may_queue = math.isfinite(mean.ttft_ms) and ends[2][1] > _QUEUEING * ends[1][1]
        prediction = Prediction(
            figures,
            basis,
            BASES[basis],
            power_w=_estimate(power_w, 1 / POWER_FACTOR_80, min(POWER_FACTOR_80, 1 / share)),
            stable=mean.stable,
            limit=limit,
            assumed=_assumed(deployment, load, calibration, streaming_share, may_queue, notes),
            capacity_req_s=capacity_req_s,
            gpus=deployment.gpus,
            cliff_users=cliff_users,
        )
        predictions.append(prediction)
    return predictions


def _figures(case: Case, mean: Means, ends: list[list[float]], ratios: dict[str, float]) -> dict[str, Estimate | None]:
    """`ends` are those of each of METRICS' intervals, over its value."""
    (low, high), tpot_ends, ttft_ends, e2e_ends = ends
    high = max(1, min(high, ceiling_tok_s(case) / mean.output_tok_s))
    tpot_ms = mean.tpot_ms if case.output_tokens > 1 else math.nan
    latencies = {"ttft": (mean.ttft_ms, *ttft_ends), "tpot": (tpot_ms, *tpot_ends), "e2e": (mean.e2e_ms, *e2e_ends)}
    quickest_ms = {"ttft": 0, "tpot": min_tpot_ms(case), "e2e": min_tpot_ms(case) * case.output_tokens}
    mean_of = {name: _estimate(ms, own[0], own[1], quickest_ms[name]) for name, (ms, *own) in latencies.items()}
    tpot = mean_of["tpot"]
    figures = {
        "output_tok_s": _estimate(mean.output_tok_s, low, high),
        "req_s": _estimate(mean.req_s, low, high),
        "request_tok_s": tpot and Estimate(1000 / tpot.value, 1000 / tpot.high, 1000 / tpot.low),
        **{f"{name}_mean_ms": figure for name, figure in mean_of.items()},
    }
    for key, ratio in ratios.items():
        name, percentile = key.split("_")
        ms, *factors = latencies[name]
        shape = (_TTFT_TAIL_WIDTHS if name == "ttft" else _TAIL_WIDTHS)[percentile]
        below, above = (math.hypot(math.log(factor), shape) for factor in factors)
        low, high = math.exp(-below), math.exp(above)
        if name == "ttft" and ratio < 1:
            # A median is far below the mean only while a few requests queue. With none or all, it is near it.
            low, high = min(max(low, factors[0] / ratio), math.exp(-shape)), max(high, factors[1] / ratio)
        figures[f"{key}_ms"] = _estimate(ms * ratio, low, high, quickest_ms[name] * min(ratio, 1))
    return figures


def _estimate(value: float, low: float, high: float, floor: float = 0) -> Estimate | None:
    return Estimate(value, max(value * low, min(floor, value)), value * high) if math.isfinite(value) else None


def _basis(load: Load, measured: Array) -> str:
    """`measured` has the log of the place of each load of this mode, spread and burstiness."""
    here = np.log(load.place)
    if not len(measured):
        return "extrapolated"
    if np.all(abs(measured - here) <= _SAME_LOAD, axis=1).any():
        return "measured"
    inside = (measured.min(axis=0) - _SAME_LOAD <= here) & (here <= measured.max(axis=0) + _SAME_LOAD)
    return "interpolated" if inside.all() else "extrapolated"


def _limit(case: Case, coef: Coefficients, at: Batch) -> str:
    """What makes requests queue, if any do, or else what takes the most of their time."""
    slots = room(case, coef)
    if max(case.users, at.running * 1.001) > slots and case.output_tokens > 1:
        if slots == kv_room(case, coef):
            return "KV capacity"
        if slots == case.max_sequences:
            return "scheduler cap"
    sequences, steps = max(at.running / case.stages, 1), decode_steps(case)
    if steps and at.running * coef.api_token_us / 1000 > _API_BOUND * at.tpot_ms:
        return "host"
    prompt_ms, coef = at.prompt_ms / coef.slowdown, replace(coef, slowdown=1)  # it slows every part alike
    decode = step(case, coef, sequences, 0.0)
    reading_ms = step(case._replace(dense_math_ms=0, expert_math_ms=0), coef, sequences, 0.0).weights
    prefill = step(case, coef, sequences, case.prefill_tokens)
    prompt_link_ms = min(prefill.interconnect - decode.interconnect, prompt_ms)
    # Kernels' own latency is neither the host's nor any peak's fault, so it is no candidate.
    gpu_ms = decode.weights + decode.kv + decode.overhead + decode.interconnect
    times_ms = {
        "weight bandwidth": 0.0,
        "KV bandwidth": steps * decode.kv,
        "compute": at.running * (prompt_ms - prompt_link_ms),
        "interconnect": steps * decode.interconnect + at.running * prompt_link_ms,
        "host": steps * (decode.total - gpu_ms + coef.step_ms + sequences * coef.sequence_us / 1000),
    }
    times_ms["compute" if decode.weights > _COMPUTE_BOUND * reading_ms else "weight bandwidth"] += (
        steps * decode.weights
    )
    return max(times_ms, key=lambda name: times_ms[name])


def _pool_limit(case: Case, coef: Coefficients, outcome: Outcome) -> str:
    """The part that is full, or else the decode pool, where a request spends its time."""
    pools, per_ms = pools_of(case, coef), served_per_ms(case, outcome)
    waits = outcome.ttft_ms > outcome.batch.life_ms or per_ms > _FULL * pools.feed_per_ms
    if waits and pools.feed_per_ms < pools.decode_per_ms:
        return "prefill pool" if pools.prefill_per_ms < pools.transfer_per_ms else "cache transfer"
    return f"decode pool: {_limit(case._replace(prefill_tokens=1), coef, outcome.batch)}"


def _pool_note(deployment: Deployment, case: Case, coef: Coefficients) -> str:
    pools = pools_of(case, coef)
    prefill, decode = 1000 * pools.prefill_per_ms * case.replicas, 1000 * pools.decode_per_ms * deployment.dp
    return (
        f"The prefill pool can take {prefill:,.1f} requests/s, and the decode pool {decode:,.1f}. "
        f"Moving a prompt's cache takes {pools.transfer_ms:,.1f} ms."
    )


def _assumed(
    deployment: Deployment,
    load: Load,
    calibration: Calibration,
    streaming_share: float,
    may_queue: bool,
    of_load: list[str],
) -> str | None:
    model = deployment.model
    notes, measured = [model.note, *of_load], calibration.find(deployment)
    if measured and measured.broke_at and (load.concurrency or 0) >= measured.broke_at:
        notes.append(
            f"Your point at {measured.broke_at} users was left out of the fit. If its fault is the server's, "
            "expect worse than this interval."
        )
    alike = calibration.by_hardware[measured.hardware].values() if measured else ()
    if others := sorted({one.labels.run_label or "" for one in alike} - {deployment.engine.run_label, ""}):
        run = f"the run {deployment.engine.run_label}" if deployment.engine.run_label else "the run with no label"
        notes.append(f"This is {run}. You also measured {', '.join(others[:10])}: give --label to choose.")
    if not measured:
        notes += [release_note(deployment), *vllm_caveats(deployment)]
    if streaming_share > _API_AT_RISK:
        notes.append(
            "At this many tokens a second one API process may saturate, and then does far worse than this interval. "
            "Measure it, or raise vLLM's --api-server-count."
        )
    notes += gap_notes(deployment, calibration)
    if may_queue:
        notes.append("Where TTFT's interval reaches far up, a server at its slow end is full, and requests queue.")
    if load.spread_is_guess:
        notes.append("The lengths are taken to vary, as their means are fractional. Give lengths to say how.")
    if load.mode == "closed" and not load.num_requests:
        notes.append("num_requests is not given, so each user is taken to send ten.")
    if speculation := deployment.speculation:
        notes.append(f"Speculation is taken as {speculation}. Acceptance depends on the prompts: measure it on yours.")
    if not load.conversations and 0 < model.max_context < load.input_tokens + load.output_tokens:
        notes.append(f"The request is longer than the model's stated context of {model.max_context:,} tokens.")
    return " ".join(filter(None, notes)) or None
