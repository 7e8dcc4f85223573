"""The server's side of a level, from its `/metrics`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from statistics import fmean

from sweepfit.configs.labels import Labels
from sweepfit.results.point import Point
from sweepfit.results.production.series import cache_labels, parse_page, totals


@dataclass
class Reading:
    """Summed over data-parallel engines. None is not exported."""

    at_s: float
    running: float | None = None  # requests
    waiting: float | None = None
    kv_usage: float | None = None  # a share, so the engines' mean
    output_tokens: float | None = None  # this and the next four count up from the server's start
    preemptions: float | None = None
    cache_queries: float | None = None  # prompt tokens
    cache_hits: float | None = None
    api_cpu_s: float | None = None
    started_s: float | None = None  # Unix time


_READ = [field.name for field in fields(Reading)[1:]]
_LLAMA_CPP = {
    "llamacpp:requests_processing": "vllm:num_requests_running",
    "llamacpp:requests_deferred": "vllm:num_requests_waiting",
}


def parse_reading(text: str, at_s: float) -> Reading | None:
    for theirs, ours in _LLAMA_CPP.items():
        text = text.replace(theirs, ours)
    samples = parse_page(text, [*_READ, "external_hits"])
    found = {name: float(total) for name, total in totals(samples).items() if name in _READ}
    return Reading(at_s, **found) if found else None


def parse_cache_config(text: str) -> Labels:
    """The KV cache is one data-parallel engine's, as the predictor counts it."""
    engines = [*{one.labels.get("engine"): one.labels for one in parse_page(text, ["cache_config"])}.values()]
    found = cache_labels(engines[:1])
    if len(engines) > 1:
        found.dp = len(engines)
        # vLLM gives each engine its own size in tokens, but the blocks of them all (v1/engine/core_client.py).
        if found.kv_cache_tokens and not engines[0].get("kv_cache_size_tokens", "").isdigit():
            found.kv_cache_tokens //= found.dp
    return found


def summarize_readings(readings: Sequence[Reading], start_s: float, end_s: float) -> Point:
    """The server's side of a point. The first reading is from before the level, and the last from after it."""
    inside = [reading for reading in readings if start_s <= reading.at_s <= end_s]
    counts = [reading.output_tokens for reading in readings if reading.output_tokens is not None]
    starts_s = [reading.started_s for reading in readings if reading.started_s is not None]
    restarted = counts != sorted(counts) or any(after - before > 2 for before, after in pairwise(starts_s))
    point = Point(
        engine_running=_mean([reading.running for reading in inside]),
        engine_waiting=_mean([reading.waiting for reading in inside]),
        kv_usage=_mean([reading.kv_usage for reading in inside]),
        server_restarted=restarted if readings else None,
    )
    if restarted or len(readings) < 2:
        return point
    first, last = readings[0], readings[-1]
    point.preemptions = _growth(first.preemptions, last.preemptions)
    if first.at_s <= 0 and last.at_s >= end_s:
        point.server_output_tokens = _growth(first.output_tokens, last.output_tokens)
    if len(inside) > 1:
        first, last = inside[0], inside[-1]
        hits, queries = _growth(first.cache_hits, last.cache_hits), _growth(first.cache_queries, last.cache_queries)
        if hits is not None and queries:
            point.cache_hit_measured = hits / queries
        if first.api_cpu_s is not None and last.api_cpu_s is not None:
            point.api_cpu_share = (last.api_cpu_s - first.api_cpu_s) / (last.at_s - first.at_s)
    return point


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _growth(before: float | None, after: float | None) -> int | None:
    return None if before is None or after is None else round(after - before)
