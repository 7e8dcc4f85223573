"""Answers for a deployment under a load: quick means, or in full with intervals, the basis and the limit."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sweepfit.predict.calibration.file import SETTINGS, Calibration
from sweepfit.predict.calibration.intervals import covariance, deviations, slopes_at
from sweepfit.predict.deployment import Deployment, Load, load_of
from sweepfit.predict.model import serving
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.roofline import ceiling_tok_s, power_share
from sweepfit.predict.model.scheduler import tail_ratios
from sweepfit.predict.model.step import Case, Coefficients, step

Answer = dict[str, Any]

BASES = {
    "measured": "you measured this deployment at this load",
    "interpolated": "you measured this deployment at loads on either side",
    "extrapolated": "you measured this deployment, but not around this load, in this load mode and with these settings",
    "transferred": "you did not measure this deployment: your measurements of others adjust the shipped efficiencies",
    "specifications": "specifications alone, with efficiencies fitted to public measurements and none of yours",
}
# Of the API process's fitted ceiling: our H200's fell behind from about here.
_API_AT_RISK = 0.52
# What a percentile's interval adds to its mean's, in logs, for the doubt about the shape.
_TAIL_DOUBT = {"ttft": {"p50": 0.25, "p95": 0.35, "p99": 0.35}, "other": {"p50": 0.03, "p95": 0.1, "p99": 0.15}}


class Means(NamedTuple):
    """Past capacity, an endless open load is not `stable`: it gets the most throughput, and infinite waits."""

    output_tok_s: float
    req_s: float
    ttft_ms: float
    tpot_ms: float
    e2e_ms: float
    running: float
    stable: bool


def means(deployment: Deployment, load: Load, calibration: Calibration) -> Means:
    d, k = calibration.settle(deployment)
    case = case_of(d, load)
    return _means(case, k, serving.serve(case, k))


def capacity(deployment: Deployment, load: Load, calibration: Calibration) -> float:
    """The most requests a second of these lengths that all replicas together can serve."""
    d, k = calibration.settle(deployment)
    return 1000 * d.dp * _capacity_per_ms(case_of(d, replace(load, mode="steady", num_requests=None)), k)


def _capacity_per_ms(case: Case, k: Coefficients) -> float:
    full = serving.full_batch(case._replace(requests=serving.ENDLESS), k)
    return float(full.running / full.life_ms)


def _means(case: Case, k: Coefficients, outcome: serving.Outcome) -> Means:
    tok_s, ttft, tpot, at = outcome
    stable = not case.requests_per_ms or case.requests_per_ms < _capacity_per_ms(case, k)
    if not stable and case.requests >= serving.ENDLESS:
        ttft = math.inf
    e2e = ttft + (case.output_tokens - 1) * tpot
    return Means(tok_s, tok_s / case.output_tokens, ttft, tpot, e2e, at.running * case.replicas, stable)


def answers(
    deployment: Deployment, loads: Sequence[Load], calibration: Calibration, tails: bool = False
) -> list[Answer]:
    """For each load, `pred_` figures with 80% intervals. What has no finite value is None."""
    d, k = calibration.settle(deployment)
    measured = calibration.find(d)
    scale = np.array(calibration.widths["measured" if measured else "unmeasured"])[[0, 1, 2, 1]]
    widths = deviations(slopes_at(d, loads, calibration)[1], covariance(d, calibration)) * scale
    known = (
        [load_of(p) for p in measured.points if all(p.get(n) == getattr(d, n) for n in SETTINGS)] if measured else []
    )
    results = []
    for load, (tok_s_width, tpot_width, ttft_width, e2e_width) in zip(loads, widths.tolist(), strict=True):
        case = case_of(d, load)
        outcome = serving.serve(case, k)
        mean = _means(case, k, outcome)
        tpot = mean.tpot_ms if load.output_tokens > 1 else math.nan
        most = max(ceiling_tok_s(case), mean.output_tok_s)
        latencies = {"ttft": (mean.ttft_ms, ttft_width), "tpot": (tpot, tpot_width), "e2e": (mean.e2e_ms, e2e_width)}
        answer = interval("output_tok_s", mean.output_tok_s, tok_s_width, most)
        answer |= interval("req_s", mean.req_s, tok_s_width, most / load.output_tokens)
        answer |= interval("request_tok_s", 1000 / tpot, tpot_width)
        for name, (value, width) in latencies.items():
            answer |= interval(f"{name}_mean_ms", value, width)
        for key, ratio in tail_ratios(d, load, calibration).items() if tails else ():
            name, percentile = key.split("_")
            value, width = latencies[name]
            doubt = _TAIL_DOUBT["ttft" if name == "ttft" else "other"][percentile]
            answer |= interval(f"{key}_ms", value * ratio, math.hypot(width, doubt))
        watts = d.gpus * d.gpu.tdp_w * power_share(case, outcome.batch.running, mean.output_tok_s)
        basis = _basis(load, known) if measured else "transferred" if calibration.measured else "specifications"
        answer |= {"pred_power_w": watts or None, "stable": mean.stable, "limit": _limit(case, k, outcome.batch)}
        streaming_share = mean.output_tok_s / case.replicas * k.api_token_us / 1e6
        answer |= {
            "basis": basis,
            "basis_note": BASES[basis],
            "assumed": _assumed(d, load, calibration, streaming_share),
        }
        if load.rate:
            answer["capacity_req_s"] = 1000 * d.dp * _capacity_per_ms(case, k)
        results.append(answer)
    return results


def interval(name: str, value: float, log_width: float, most: float = math.inf) -> Answer:
    factor = math.exp(min(log_width, 10))
    ends = {"": value, "_lo": value / factor, "_hi": min(value * factor, most)}
    return {f"pred_{name}{end}": x if math.isfinite(value) else None for end, x in ends.items()}


def _basis(load: Load, known: Sequence[Load]) -> str:
    def place(one: Load) -> list[float]:
        return [one.concurrency or one.rate or 0, one.input_tokens, one.output_tokens, 1.1 - one.cache_hit]

    here, places = np.log(place(load)), np.log([place(one) for one in known if one.mode == load.mode]).reshape(-1, 4)
    close = np.array([0.005, 0.05, 0.05, 0.05])
    if np.all(abs(places - here) <= close, axis=1).any():
        return "measured"
    inside = len(places) and np.all((places.min(axis=0) - close <= here) & (here <= places.max(axis=0) + close))
    return "interpolated" if inside else "extrapolated"


def _limit(case: Case, k: Coefficients, at: serving.Batch) -> str:
    """What makes requests queue, if any do, or else what takes the most of their time."""
    room = serving.room(case, k)
    if max(case.users, at.running * 1.001) > room and case.output_tokens > 1:
        if room == serving.kv_room(case, k):
            return "KV capacity"
        if room == case.max_sequences:
            return "scheduler cap"
    sequences, steps = max(at.running / case.stages, 1), (case.output_tokens - 1) / case.accepted_tokens
    parts, alone = (
        step(case, k, sequences, 0.0),
        step(case._replace(dense_math_ms=0, expert_math_ms=0), k, sequences, 0),
    )
    prompt_link = min(step(case, k, sequences, case.prefill_tokens).interconnect - parts.interconnect, at.prompt_ms)
    math_bound = parts.weights > 1.3 * alone.weights
    # Kernels' own latency is neither the host's nor any peak's fault, so it is no candidate.
    host = parts.total - sum(parts[:4]) + k.step_ms + sequences * k.sequence_us / 1000
    times = {
        "weight bandwidth": steps * parts.weights * (not math_bound),
        "KV bandwidth": steps * parts.kv,
        "compute": steps * parts.weights * math_bound + at.running * (at.prompt_ms - prompt_link),
        "interconnect": steps * parts.interconnect + at.running * prompt_link,
        "host": steps * host,
    }
    streaming = at.running * k.api_token_us / 1000
    return "host" if steps and streaming > 0.8 * at.tpot_ms else max(times, key=lambda name: times[name])


def _assumed(d: Deployment, load: Load, calibration: Calibration, streaming_share: float) -> str | None:
    notes = [d.model.note]
    measured = calibration.find(d)
    if measured and measured.broke_at and (load.concurrency or 0) >= measured.broke_at:
        notes.append(
            f"Your point at {measured.broke_at} users was left out of the fit. If its fault is the server's, "
            "expect worse than this interval."
        )
    if streaming_share > _API_AT_RISK:
        notes.append(
            "At this many tokens a second one API process may saturate, and then does far worse than this interval. "
            "Measure it, or raise vLLM's --api-server-count."
        )
    if d.engine.name not in calibration.offsets.get("engine", ()):
        notes.append(f"No measurement of the engine {d.engine.label!r} is known, so it is taken to be an average one.")
    if d.gpu.vendor not in calibration.offsets.get("vendor", ()):
        notes.append(f"No device like {d.gpu.name} has been measured, so it is taken to be as efficient as a GPU.")
    if d.gpu.link_gb_s and d.spans_machines:
        notes.append(f"The fast link joins at most {d.gpu.node_gpus}, so ranks are taken to talk at PCIe speed.")
    if load.mode == "closed" and not load.num_requests:
        notes.append("num_requests is not given, so each user is taken to send ten.")
    if d.speculation:
        notes.append(f"Speculation is taken as {d.speculation}; no measurement of it is in the shipped calibration.")
    if 0 < d.model.max_context < load.input_tokens + load.output_tokens:
        notes.append(f"The request is longer than the model's stated context of {d.model.max_context:,} tokens.")
    return " ".join(filter(None, notes)) or None
