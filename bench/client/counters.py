"""vLLM's `/metrics`, under one set of names across its releases."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families

from sweepfit.configs.labels import Labels
from sweepfit.results.schema import Point

# A reading of the metrics; `at_s` is when it was taken.
Reading = dict[str, float]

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


def parse_reading(text: str) -> Reading:
    """Sums over data-parallel engines. Releases that export both an old and a new name count once."""
    totals: dict[str, float] = {}
    series: Counter[str] = Counter()
    for name, _, value in _samples(text, list(_NAMES)):
        totals[name] = totals.get(name, 0.0) + value
        series[name] += 1
    return {_NAMES[name]: total / (series[name] if name.endswith("_perc") else 1) for name, total in totals.items()}


def parse_cache_config(text: str) -> Labels:
    engines = [labels for _, labels, _ in _samples(text, ["vllm:cache_config_info"])]

    def tokens(labels: dict[str, str]) -> int:
        size, blocks, block = (
            labels.get(name, "") for name in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size")
        )
        if size.isdecimal():
            return int(size)
        return int(blocks) * int(block) if blocks.isdecimal() and block.isdecimal() else 0

    dtype = engines[0].get("cache_dtype", "auto") if engines else "auto"
    return Labels(kv_cache_tokens=sum(map(tokens, engines)) or None, kv_dtype=None if dtype == "auto" else dtype)


def summarize_readings(readings: Sequence[Reading], start_s: float, end_s: float) -> Point:
    """The server's side of a point. The first reading is from before the level, and the last from after it."""
    inside = [reading for reading in readings if start_s <= reading["at_s"] <= end_s]
    counts = [reading["output_tokens"] for reading in readings if "output_tokens" in reading]
    starts_s = [reading["started_s"] for reading in readings if "started_s" in reading]
    restarted = counts != sorted(counts) or any(after - before > 2 for before, after in pairwise(starts_s))

    def mean(name: str) -> float | None:
        values = [reading[name] for reading in inside if name in reading]
        return fmean(values) if values else None

    def growth(name: str, span: Sequence[Reading]) -> float | None:
        if restarted or len(span) < 2 or name not in span[0] or name not in span[-1]:
            return None
        return span[-1][name] - span[0][name]

    def ratio(above: str, below: str) -> float | None:
        top, bottom = growth(above, inside), growth(below, inside)
        return top / bottom if top is not None and bottom else None

    whole_level = readings if readings and readings[0]["at_s"] <= 0 and readings[-1]["at_s"] >= end_s else []
    tokens, preemptions = growth("output_tokens", whole_level), growth("preemptions", readings)
    return {
        "engine_running": mean("running"),
        "engine_waiting": mean("waiting"),
        "kv_usage": mean("kv_usage"),
        "api_cpu_share": ratio("api_cpu_s", "at_s"),
        "cache_hit_measured": ratio("cache_hits", "cache_queries"),
        "server_output_tokens": None if tokens is None else round(tokens),
        "preemptions": None if preemptions is None else round(preemptions),
        "server_restarted": restarted if readings else None,
    }
