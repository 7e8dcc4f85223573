"""Cuts a replica's readings into windows. Each is a point under an open load."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.configs.labels import LARGEST
from sweepfit.predict.deployment import OWN_SOURCE
from sweepfit.predict.model.number import Array
from sweepfit.results.point import Point
from sweepfit.results.production.demand import iso
from sweepfit.results.production.history import START_JITTER_S, History, digest
from sweepfit.results.production.series import COUNTERS, GAUGES, LATENCIES

LENGTHS_S = (60, 300, 600, 900, 1800, 3600, 7200, 21_600)
USUAL_WINDOWS, MAX_WINDOWS = 20_000, 100_000
SHORT_SPAN_S = 7260  # two hours, and the moment that typing them takes
UNEVEN = 0.25  # the change in load, beyond three standard deviations of chance, that a steady window stays within
_TAILS = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
_COUNTS = ("succeeded", "failed", "preemptions", "ttft_samples", "e2e_samples")


def window_length_s(span_s: float, replicas: float, wanted_s: float | None) -> float:
    """A minute is for a short look. Otherwise five, or as many more as keep the commands that read them quick."""
    fitting = (s for s in LENGTHS_S[int(span_s > SHORT_SPAN_S) :] if replicas * span_s / s <= USUAL_WINDOWS)
    window_s = wanted_s or min(next(fitting, LENGTHS_S[-1]), max(3, int(span_s)))
    if (count := replicas * span_s / window_s) > MAX_WINDOWS:
        problem = f"that is {count:,.0f} windows of {window_s:g} s, and the limit is {MAX_WINDOWS:,}"
        raise InputError(f"{problem}. Give a longer --window, or a shorter time.", "window")
    return window_s


def windows(history: History, window_s: float, start_s: float = np.inf) -> list[Point]:
    """They follow each other from `start_s`, or else all is one. Each stretch between readings goes where it ends."""
    if len(history.due_s) < 2:
        return []
    due_s, scraped_s, requests = history.due_s, history["scraped_s"], history["requests"]
    # A server that has gone has no time of scrape, and may have stopped anywhere in the stretch.
    gone = (scraped_s == 0) & ("scraped_s" in history.values)
    at_s = np.where(scraped_s > 0, scraped_s, due_s)
    usual_s = float(np.median(np.diff(at_s))) if start_s < np.inf else 0.0
    begin_s = np.r_[at_s[0], at_s[:-1]]
    gap = (at_s - begin_s > max(2.5 * usual_s, window_s / 2)) | np.r_[False, gone[:-1]]

    counters = {key: history[key] for key in ["requests", *history.values] if key.split()[0] in COUNTERS}
    restart = (np.diff([requests, history.tokens], prepend=np.c_[[requests[0], history.tokens[0]]]) < 0).any(axis=0)
    restart |= history["resets"] > 0
    restart[1:] |= (np.diff(history["started_s"]) > START_JITTER_S) & (history["started_s"][:-1] > 0)
    # From here on, entry k is of the stretch that ends at reading k. The first is empty, unless the replica is new.
    afresh = restart.copy()
    afresh[0] = due_s[0] > start_s and history["increase"][0] > 0
    unseen = afresh & (gap | (begin_s == at_s))
    earliest_s = np.maximum(history["started_s"], np.where(history["increase"] > 0, at_s - usual_s, 0))
    begin_s = np.where(unseen & (earliest_s < at_s), np.maximum(earliest_s, np.r_[0, at_s[:-1]]), begin_s)
    # Counters that began again lack what came before. Prometheus saw that too, and the rest is scaled to its count.
    scale = np.where(history["increase"] > 0, history["increase"] / requests.clip(1), 1)
    growth = {key: np.where(afresh, v * scale, np.diff(v, prepend=v[0]).clip(0)) for key, v in counters.items()}
    growth["requests"] = np.where(afresh & (history["increase"] > 0), history["increase"], growth["requests"])

    seconds = at_s - begin_s
    slots = np.ceil((due_s - start_s) / window_s - 1e-6)
    firsts = np.unique(slots, return_index=True)[1]
    sums = {key: np.add.reduceat(values, firsts) for key, values in growth.items()}
    sums |= {key: np.add.reduceat(history[key] * seconds, firsts) for key in GAUGES if key in history.values}
    durations_s = np.maximum.reduceat(at_s, firsts) - begin_s[firsts]
    columns = {name: values.tolist() for name, values in _figures(sums, durations_s, history.engine).items()}

    points, setups, in_flight = [], history.setups(), history["running"] + history["waiting"]
    for number, (first, end) in enumerate(pairwise([*firsts.tolist(), len(at_s)])):
        if durations_s[number] < 0.1:
            continue
        own, setup = slice(first, end), setups[end - 1]
        causes = {
            "changed": setups[max(first - 1, 0)].server_settings != setup.server_settings,
            "restart": restart[own].any(),
            "partial": afresh[own].any() or (end == len(at_s) and gone[-1]) or durations_s[number] < window_s / 2,
            "gap": gap[own].any() or gone[own].any(),
            "uneven": _uneven(seconds[own], growth["requests"][own], in_flight[own]),
        }
        figures = {name: values[number] for name, values in columns.items() if 0 <= values[number] <= LARGEST}
        figures |= {name: round(figures[name]) for name in _COUNTS if name in figures}
        point = replace(setup, source=OWN_SOURCE, prompt_source="production", load_mode="open", extra={}, **figures)
        point.date, point.server_restarted = iso(begin_s[first]), bool(causes["restart"])
        point.unsteady = next((cause for cause, holds in causes.items() if holds), None)
        point.point_id = f"w{digest(point.replica, point.server_settings, point.date)[:15]}"
        points.append(point)
    return points


def _uneven(seconds: Array, requests: Array, in_flight: Array) -> bool:
    """Whether a third of the window had more or fewer requests than its share, or work piled up or drained."""
    thirds = (3 * (seconds.cumsum() - seconds / 2) / seconds.sum()).astype(int).clip(max=2)
    spans_s, total = np.bincount(thirds, seconds), requests.sum()
    expected = total * spans_s / seconds.sum()
    if (abs(np.bincount(thirds, requests) - expected) > UNEVEN * expected + 3 * np.sqrt(expected)).any():
        return True
    first, last = in_flight[0], in_flight[-1]
    return bool(abs(last - first) > UNEVEN * total + 3 * np.sqrt(first + last))


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _figures(sums: dict[str, Array], seconds: Array, engine: str) -> dict[str, Array]:
    """A point's columns, for each window. What is not finite is not known."""
    unknown = np.full(len(seconds), np.nan)

    def of(quantity: str, otherwise: float = np.nan) -> Array:
        return sums[quantity] if quantity in sums else np.full(len(seconds), otherwise)

    requests, tokens = of("requests", 0), of("output_tokens", 0) + of("finished_tokens", 0)
    # vLLM times each step, which yields several tokens under speculation. SGLang counts each token.
    decoded = np.maximum(tokens - requests, of("itl_count")) if engine == "vllm" else of("itl_count")
    figures = {
        "duration_s": seconds,
        "request_rate": requests / seconds,
        "req_s": of("succeeded", 0) / seconds,
        "output_tok_s": tokens / seconds,
        # These times the rate are the work that was done, that for requests which were given up included.
        "input_tokens": np.maximum(of("prompt_tokens") / requests, 1),
        "output_tokens": np.maximum(tokens / requests, 1),
        "cache_hit_measured": np.minimum(of("cache_hits", 0) / of("cache_queries", 0).clip(1), 1),
        "tpot_mean_ms": 1000 * of("itl_sum") / decoded,
        "engine_running": of("running") / seconds,
        "engine_waiting": of("waiting") / seconds,
        "kv_usage": np.minimum(of("kv_usage") / seconds, 1),
        "ttft_samples": of("ttft_count"),
        "e2e_samples": of("e2e_count"),
        **{name: of(name) for name in ("succeeded", "failed", "preemptions")},
    }
    for name in LATENCIES:
        figures[f"{name}_mean_ms"] = 1000 * of(f"{name}_sum") / of(f"{name}_count")
        edges, below = _buckets(sums, name)
        for tail, share in _TAILS.items() if len(edges) else ():
            # The top of the bucket that it is in, where there are enough to have that tail: nothing finer is known.
            top = edges[(below >= share * below[-1]).argmax(axis=0)]
            figures[f"{name}_{tail}_ms"] = np.where(below[-1] * (1 - share) >= 1, 1000 * top, unknown)
    for name in ("input", "output"):
        edges, below = _buckets(sums, name)
        figures[f"{name}_spread"] = _spread(edges, below) if len(edges) > 2 else unknown
    return figures


def _buckets(sums: dict[str, Array], histogram: str) -> tuple[Array, Array]:
    """The edges, and the counts up to each [edge, window]. A release that lacks an edge has none up to it."""
    keys = sorted((float(key.split()[1]), key) for key in sums if key.startswith(f"{histogram}_bucket "))
    return np.array([edge for edge, _ in keys]), np.maximum.accumulate([sums[key] for _, key in keys] or [0.0])


def _spread(edges: Array, below: Array) -> Array:
    """1 + spread^2 = E[x^2] / E[x]^2, with each length at its bucket's geometric middle.

    That rounding adds h^2 / 12 to the variance of log x, for buckets h wide in logs (Sheppard), and so is divided out.
    """
    logs = np.log(np.r_[edges[1] / 4, edges[:-1], 2 * edges[-2]].clip(0.5))[:, None]
    shares = np.diff(below, axis=0, prepend=0) / below[-1]
    middles, rounding = np.exp((logs[1:] + logs[:-1]) / 2), (shares * np.diff(logs, axis=0) ** 2 / 12).sum(axis=0)
    ratio = (shares * middles**2).sum(axis=0) / (shares * middles).sum(axis=0) ** 2
    spread: Array = np.sqrt((ratio / np.exp(rounding) - 1).clip(0))
    return spread
