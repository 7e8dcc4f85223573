"""A fleet's windows as the report shows them: a few hundred figures, however many windows there are."""

from dataclasses import asdict
from datetime import datetime

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.model.number import Array
from sweepfit.predict.prediction import Estimate
from sweepfit.predict.rows import find_stand_in
from sweepfit.predict.sizing.calibrated import headroom
from sweepfit.results.production.demand import end_s, start_s, traffic
from sweepfit.results.production.drift import METRICS, Comparison, compare, drifts, verdict
from sweepfit.results.production.overview import Overview
from sweepfit.web.shown import Shown
from sweepfit.web.timeline import evenly

STEPS, DOTS = 340, 150


def shown_fleet(overview: Overview, calibration: Calibration | None, judge_drift: bool) -> Shown:
    """A calibration that was fitted to these very windows has nothing to say of drift."""
    demand, fleet = overview.demand, traffic(overview.windows)
    slots = np.array_split(np.arange(len(fleet.req_s)), min(STEPS, len(fleet.req_s)))
    busiest = [own[np.nan_to_num(fleet.req_s[own], nan=-1).argmax()] for own in slots]  # a mean would hide the peak
    flags = (flag for window in overview.windows for flag in window.flags or ())
    middles_s = (fleet.edges_s[:-1] + fleet.edges_s[1:]) / 2
    shown: Shown = {
        "title": overview.title,
        "demand": demand and asdict(demand) | {"labels": None, "gaps": len(demand.gaps)},
        "windows": len(overview.windows),
        **{name: getattr(overview, name) for name in ("left_out", "restarts", "changes")},
        "setups": overview.setups[-20:],
        "impossible": next((flag.evidence for flag in flags if flag.code == "beyond_hardware"), None),
        "traffic": [[middles_s[slot], *_rounded(np.r_[fleet.req_s[slot], fleet.replicas[slot]])] for slot in busiest],
    }
    if not (calibration and demand):
        return shown
    try:
        comparison = compare(overview.windows, calibration)
    except InputError as error:
        return shown | {"unpredicted": str(error)}
    if judge_drift:
        shown |= {"drifted": bool(found := drifts(comparison)), "verdict": verdict(comparison, found)}
    peak_s = datetime.fromisoformat(demand.peak_at).timestamp() + demand.window_s / 2
    at_peak = [one for one in overview.windows if start_s(one) <= peak_s < end_s(one)]
    if len({(one.gpu, one.tp or 1, one.dp or 1) for one in [demand.labels, *at_peak]}) > 1:
        shown["unpredicted"] = "The replicas at the peak differ in hardware, from each other or from today's"
    else:
        today = find_stand_in(demand.labels, calibration) or deployment_of(demand.labels)
        growth = Estimate(*headroom(today, demand.as_demand(), calibration, demand.replicas_at_peak)[-3:])
        capacity = Estimate(*(end * demand.peak_req_s / demand.replicas_at_peak for end in growth))
        shown |= {"capacity": capacity, "headroom": growth._asdict()} if growth.value else {}
    shown["queued"] = any(one.flagged("overloaded") for one in at_peak)
    edges_s = fleet.edges_s[[own[0] for own in slots[1:]]]
    return shown | {"calibrated": comparison.calibrated, **_latencies(comparison, edges_s)}


def fleet_sentence(fleet: Shown) -> str:
    """Empty where there is no headroom to state."""
    if fleet["impossible"]:
        return f"{fleet['title']}: {fleet['impossible']}. Check --gpu and --tp."
    if not isinstance(room := fleet.get("headroom"), dict):
        return ""
    figures = "{value:.1f} times as much (80%: {low:.1f} to {high:.1f})".format(**room)
    caution = ", by a calibration that production has drifted from" if fleet.get("drifted") else ""
    caution += ". Requests queued then, so the demand may have been higher" if fleet["queued"] else ""
    return f"{fleet['title']}: the replicas at the peak could serve {figures}{caution}."


def _latencies(comparison: Comparison, edges_s: Array) -> Shown:
    """A step has its time, and then for its median window: measured, predicted, and the ends of that."""
    windows, figures = comparison.windows, np.dstack([comparison.measured, comparison.predicted])
    middles_s = np.array([start_s(one) + (one.duration_s or 0) / 2 for one in windows])
    steps, over_time = np.searchsorted(edges_s, middles_s), {}
    for column, metric in enumerate(METRICS):
        known = np.isfinite(figures[:, column]).all(axis=1)
        over_time[metric] = [
            [middles_s[rows].mean(), *_rounded(np.median(figures[rows, column], axis=0))]
            if (rows := known & (steps == step)).any()
            else [edges_s[step - 1]]
            for step in range(steps.min(), steps.max() + 1)
            if step or (known & (steps == step)).any()
        ]
    dots = []
    for row in evenly(np.argsort([one.output_tok_s or 0 for one in windows]), DOTS):
        dot = {"valid": True, "request_rate": float(f"{windows[row].request_rate:.3g}")}
        for metric, own in zip(METRICS, figures[row], strict=True):
            names = [metric, *(f"pred_{metric}{end}" for end in ("", "_lo", "_hi"))]
            dot |= dict(zip(names, _rounded(own), strict=True))
        dots.append(dot)
    return {"latencies": over_time, "points": dots}


def _rounded(values: Array) -> list[float]:
    return [float(f"{value:.4g}") for value in values]
