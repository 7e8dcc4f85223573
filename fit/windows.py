"""Pools a deployment's production windows into a few points, each of the windows that had much the same load."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from sweepfit.fit.observations import objection
from sweepfit.fit.report import LeftOut
from sweepfit.predict.deployment import IDENTITY
from sweepfit.predict.model.number import Array
from sweepfit.results.point import Point
from sweepfit.results.production import rules
from sweepfit.results.sweeps import group

POOLS = 24  # at most, for each deployment
_ODD = 1.5  # a window whose TPOT is this many times that of its like, or less by as much, is left out
_ROOMY = 0.7  # of the KV cache in use
_DEPLOYMENT = (*IDENTITY, "max_num_seqs", "max_num_batched_tokens", "max_model_len")
_COLUMNS = (
    *("duration_s", "request_rate", "input_tokens", "output_tokens", "cache_hit_measured", "input_spread"),
    *("output_spread", "tpot_mean_ms", "ttft_mean_ms", "engine_running"),
)


def pool_windows(windows: Sequence[Point], benchmarks: Sequence[Point]) -> tuple[list[Point], list[LeftOut]]:
    """The pooled points, which name no replica, and a line for each reason that left windows out."""
    pooled: list[Point] = []
    lines = []
    by_date = sorted(windows, key=lambda window: window.date or "")
    for same in sorted(group(by_date, attrgetter(*_DEPLOYMENT)), key=lambda own: own[-1].date or "", reverse=True):
        reasons = [_objection(window) for window in same]
        if usable := [window for window, reason in zip(same, reasons, strict=True) if not reason]:
            labels, table = _labels(usable, benchmarks), np.array(list(map(attrgetter(*_COLUMNS), usable)), float)
            # The wait in a standing queue depends on how long it has stood.
            table[[window.flagged("overloaded") for window in usable], _COLUMNS.index("ttft_mean_ms")] = np.nan
            for rows in _alike(table):
                pooled.append(point := _pooled(replace(labels, point_id=f"pooled-{len(pooled)}"), table[rows]))
                odd = len(rows) - point.extra["windows"]
                reasons += [f"TPOT is over {_ODD} times from that of others at the same load"] * odd
        for reason, count in Counter(filter(None, reasons)).most_common():
            lines.append(LeftOut(None, same[0].model, same[0].gpu, f"{count:,} of the windows", reason))
    return pooled, lines


def _objection(window: Point) -> str | None:
    if window.flagged("beyond_hardware"):
        return "invalid: beyond the hardware. Import again with the right --gpu, --tp and --weight-dtype"
    if window.valid is False:  # by the flag, since its evidence differs from one window to the next
        flags = (flag for flag in window.flags or () if flag.severity == "error")
        return f"invalid: {rules.reason(window) or next((flag.code.replace('_', ' ') for flag in flags), 'marked so')}"
    if not (window.duration_s and window.request_rate and window.input_tokens and window.output_tokens):
        return "a window needs its duration, rate and lengths"
    if not (window.tpot_mean_ms or window.ttft_mean_ms or window.engine_running):
        return "a window needs TPOT, TTFT or the running batch"
    return objection(window)


def _labels(windows: Sequence[Point], benchmarks: Sequence[Point]) -> Point:
    """Metrics do not reveal flags or settings. A benchmark that contradicts none of theirs is of the same server."""
    names = (*_DEPLOYMENT, "kv_cache_tokens")
    stated = {name: value for name in _DEPLOYMENT if (value := getattr(windows[0], name)) is not None}
    fitting = {
        attrgetter(*names)(point)
        for point in benchmarks
        if _hardware(point) == _hardware(windows[0])
        and all(getattr(point, name) in (None, value) for name, value in stated.items())
    }
    point = Point(**(dict(zip(names, fitting.pop(), strict=True)) if len(fitting) == 1 else stated))
    point.load_mode, point.prompt_source, point.date = "open", "production", windows[-1].date
    if pools := [window.kv_cache_tokens for window in windows if window.kv_cache_tokens]:
        point.kv_cache_tokens = median_low(pools)
    # Requests that queue while the cache has room have met the scheduler's cap.
    fullest = max(windows, key=lambda window: window.engine_running or 0)
    if fullest.flagged("overloaded") and 0 < (fullest.kv_usage or 0) < _ROOMY and not point.max_num_seqs:
        point.max_num_seqs = max(1, round((fullest.engine_running or 0) / (point.dp or 1)))
    return point


def _hardware(point: Point) -> tuple[object, ...]:
    layout = (getattr(point, name) or 1 for name in ("tp", "pp", "dp"))
    return point.model, point.gpu, *layout, point.spec_decode, str(point.kv_dtype).startswith("fp8")


def _alike(table: Array) -> list[NDArray[np.intp]]:
    """Halves the set of windows that differ most, again and again, along that in which they do."""
    _, rate, prompt, output, hit = table.T[:5]
    work = np.array([rate * output, rate * (1 + prompt * (1 - np.nan_to_num(hit)))])  # decoded, and read
    places = np.vstack([work / work.mean(axis=1, keepdims=True), np.log([prompt, output])]).T

    def scatter(rows: NDArray[np.intp]) -> Array:
        """The root favours a small set of rare loads over one more of the usual load."""
        by_axis: Array = places[rows].var(axis=0) * len(rows) ** 0.5
        return by_axis

    sets: list[NDArray[np.intp]] = [np.arange(len(table))]
    while len(sets) < POOLS and (scatters := np.array(list(map(scatter, sets)))).max() > 1e-9:
        which, axis = np.unravel_index(scatters.argmax(), scatters.shape)
        rows = sets.pop(which)
        above = places[rows, axis] > places[rows, axis].mean()
        sets += [rows[above], rows[~above]]
    return sets


def _pooled(labels: Point, table: Array) -> Point:
    """As one long window."""
    seconds, rate, prompt, output, hit, input_spread, output_spread, tpot, ttft, running = table.T
    # By Little's law the running batch is the rate times a request's life, so it can stand in for the TPOT.
    tpot = np.where(tpot > 0, tpot, np.where(running > 0, 1000 * running / (rate * output), np.nan))
    usual = median_low(tpot[tpot > 0]) if (tpot > 0).any() else 1
    seconds = seconds * ~(abs(np.log(tpot / usual)) > np.log(_ODD))
    requests = seconds * rate

    def mean(values: Array, weights: Array) -> float | None:
        known = np.isfinite(values) & (weights > 0)
        return float(f"{np.average(values[known], weights=weights[known]):.5g}") if known.any() else None

    return replace(
        labels,
        extra={"windows": int((seconds > 0).sum())},
        duration_s=float(seconds.sum()),
        ttft_samples=round(requests.sum()),
        request_rate=mean(rate, seconds),
        input_tokens=mean(prompt, requests),
        output_tokens=mean(output, requests),
        cache_hit_measured=mean(np.nan_to_num(hit), requests * prompt),
        input_spread=mean(input_spread, requests),
        output_spread=mean(output_spread, requests),
        tpot_mean_ms=mean(tpot, requests * output),
        ttft_mean_ms=mean(ttft, requests),
        engine_running=mean(running, seconds),
    )
