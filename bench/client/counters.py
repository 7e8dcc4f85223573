"""vLLM's `/metrics`, under one set of names across its releases."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families

from sweepfit.configs.labels import Labels
from sweepfit.results.point import Point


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


_NAMES = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "vllm:gpu_cache_usage_perc": "kv_usage",
    "vllm:generation_tokens_total": "output_tokens",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:prefix_cache_queries_total": "cache_queries",
    "vllm:gpu_prefix_cache_queries_total": "cache_queries",
    "vllm:prefix_cache_hits_total": "cache_hits",
    "vllm:gpu_prefix_cache_hits_total": "cache_hits",
    "process_cpu_seconds_total": "api_cpu_s",
    "process_start_time_seconds": "started_s",
}


def _samples(text: str, names: Sequence[str]) -> list[tuple[str, dict[str, str], float]]:
    # Parsing the whole page would hold up the streams for 10 ms and more, so pick the lines first.
    lines = re.findall(rf"\n((?:{'|'.join(names)})[{{ ].*)", "\n" + text)
    try:
        families = list(text_string_to_metric_families("\n".join(lines)))
    except (ValueError, IndexError):
        return []
    return [(s.name, s.labels, s.value) for family in families for s in family.samples if math.isfinite(s.value)]


def parse_reading(text: str, at_s: float) -> Reading | None:
    """Releases that export both an old and a new name count once."""
    series = defaultdict(list)
    for name, _, value in _samples(text, list(_NAMES)):
        series[name].append(value)
    totals = {_NAMES[name]: fmean(values) if name.endswith("_perc") else sum(values) for name, values in series.items()}
    return Reading(at_s, **totals) if totals else None


def parse_cache_config(text: str) -> Labels:
    engines = [labels for _, labels, _ in _samples(text, ["vllm:cache_config_info"])]

    def tokens(labels: dict[str, str]) -> int:
        size, blocks, block = (
            labels.get(name, "") for name in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size")
        )
        if size.isdecimal():
            return int(size)
        if labels.get("mamba_block_size", "None") != "None":  # a hybrid model's blocks hold states as well as tokens
            return 0
        return int(blocks) * int(block) if blocks.isdecimal() and block.isdecimal() else 0

    dtype = engines[0].get("cache_dtype", "auto") if engines else "auto"
    return Labels(kv_cache_tokens=sum(map(tokens, engines)) or None, kv_dtype=None if dtype == "auto" else dtype)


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
