"""vLLM's and SGLang's metrics, under one set of names across their releases, and the text format that they come in."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from sweepfit.configs.labels import LARGEST, Labels

_HISTOGRAMS = {
    "ttft": "vllm:time_to_first_token_seconds sglang:time_to_first_token_seconds",
    "itl": "vllm:inter_token_latency_seconds vllm:time_per_output_token_seconds sglang:inter_token_latency_seconds",
    "e2e": "vllm:e2e_request_latency_seconds sglang:e2e_request_latency_seconds",
    "input": "vllm:request_prompt_tokens sglang:prompt_tokens_histogram",
    "output": "vllm:request_generation_tokens sglang:generation_tokens_histogram",
}
LATENCIES = ("ttft", "itl", "e2e")
GAUGES = {
    "running": "vllm:num_requests_running sglang:num_running_reqs",
    "waiting": "vllm:num_requests_waiting sglang:num_queue_reqs",
    "kv_usage": "vllm:kv_cache_usage_perc vllm:gpu_cache_usage_perc sglang:token_usage",
}
SETTINGS = {
    "cache_config": "vllm:cache_config_info",
    "kv_cache_tokens": "sglang:max_total_num_tokens",
    "draft_steps": "sglang:spec_num_steps",
    "started_s": "process_start_time_seconds",
}
COUNTERS = {
    # Those whose tokens are counted. vLLM counts tokens as they come, even if the client then hangs up, and SGLang
    # counts them when their request ends.
    "requests": "vllm:time_to_first_token_seconds_count sglang:num_requests_total",
    "prompt_tokens": "vllm:prompt_tokens_total sglang:prompt_tokens_total",
    "output_tokens": "vllm:generation_tokens_total",
    "finished_tokens": "sglang:generation_tokens_total",
    "succeeded": "vllm:request_success_total sglang:num_requests_total",
    "failed": "vllm:request_success_total",
    "preemptions": "vllm:num_preemptions_total sglang:num_retracted_requests_total",
    "cache_queries": "vllm:prefix_cache_queries_total vllm:gpu_prefix_cache_queries_total sglang:prompt_tokens_total",
    "cache_hits": "vllm:prefix_cache_hits_total vllm:gpu_prefix_cache_hits_total sglang:cached_tokens_total",
    "external_hits": "vllm:external_prefix_cache_hits_total",  # in an offload tier: `totals` adds them to the hits
    "drafts": "vllm:spec_decode_num_drafts_total",
    "draft_tokens": "vllm:spec_decode_num_draft_tokens_total",
    "api_cpu_s": "process_cpu_seconds_total",
} | {
    f"{quantity}_{part}": " ".join(f"{name}_{part}" for name in names.split())
    for quantity, names in _HISTOGRAMS.items()
    for part in (("sum", "count", "bucket") if quantity in LATENCIES else ("bucket",))
}
NAMES = {quantity: names.split() for quantity, names in (GAUGES | SETTINGS | COUNTERS).items()}
_QUANTITIES = {name: [q for q in NAMES if name in NAMES[q]] for names in NAMES.values() for name in names}
_ONLY: dict[str, Callable[[Mapping[str, str]], bool]] = {
    "succeeded": lambda labels: labels.get("finished_reason") not in ("abort", "error"),
    "failed": lambda labels: labels.get("finished_reason") == "error",
    # SGLang hears late of the first token of an answer that is not streamed.
    **{f"ttft_{part}": lambda labels: labels.get("is_streaming") != "false" for part in ("sum", "count", "bucket")},
}
# SGLang repeats a gauge for each rank of one engine, and gives the total beside each priority's part.
REPEATS = ("tp_rank", "pp_rank", "moe_ep_rank", "priority")
_EDGE = re.compile(r"[0-9]+(\.[0-9]+)?(e[+-]?[0-9]+)?|\+Inf")


class Sample(NamedTuple):
    name: str
    labels: dict[str, str]
    value: Any  # a number; or an array of them over time, with NaN where there is none
    at_s: Any = None  # Unix time, likewise


def pattern(quantities: Iterable[str] = NAMES) -> str:
    """Matches their series' names. Some collectors turn the colon into an underscore."""
    return "|".join(dict.fromkeys(name.replace(":", "[:_]") for quantity in quantities for name in NAMES[quantity]))


def usual_name(name: str) -> str:
    return re.sub("^(vllm|sglang)_", r"\1:", name)


def parse_page(text: str, quantities: Iterable[str] = NAMES) -> list[Sample]:
    """None of a broken page."""
    # Parsing the whole page would hold up a benchmark's streams for 10 ms and more, so pick the lines first.
    lines = re.findall(rf"\n((?:{pattern(quantities)})[{{ ].*)", "\n" + text)
    try:
        found = [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]
    except (ValueError, IndexError):
        return []
    return [Sample(usual_name(s.name), s.labels, s.value, s.timestamp) for s in found if 0 <= s.value <= LARGEST]


def totals(samples: Iterable[Sample]) -> dict[str, Any]:
    """One server's quantities, over its data-parallel engines. A bucket's key ends in its edge: `ttft_bucket 0.1`."""
    found: dict[tuple[str, str], dict[object, Any]] = defaultdict(dict)
    for name, labels, value, _ in samples:
        edge = _EDGE.fullmatch(labels.get("le", "")) and float(labels["le"])  # one may be written as 1 and as 1.0
        for quantity in _QUANTITIES.get(name, [name]):
            if quantity not in _ONLY or _ONLY[quantity](labels):
                parts = found[quantity if edge is None else f"{quantity} {edge}", name]
                ignored = ("le",) if quantity in COUNTERS else REPEATS
                part = tuple(item for item in labels.items() if item[0] not in ignored)
                parts[part] = np.fmax(value, parts.get(part, np.nan))
    result: dict[str, Any] = {}
    for (key, _), parts in found.items():
        engines = sum(np.isfinite(value) for value in parts.values())
        total = reduce(np.add, map(np.nan_to_num, parts.values()))
        total = total / np.maximum(engines, 1) if key in ("kv_usage", "draft_steps") else total
        result[key] = np.maximum(total, result.get(key, 0))  # some releases export both an old and a new name
        if key == "running":
            result["engines"] = np.maximum(engines, result.get("engines", 0))
    if "cache_hits" in result:
        result["cache_hits"] = result["cache_hits"] + result.pop("external_hits", 0)
    return result


def cache_labels(engines: Sequence[Mapping[str, str]]) -> Labels:
    """From the labels of each engine's `cache_config_info`."""

    def tokens(labels: Mapping[str, str]) -> int:
        texts = (labels.get(name, "") for name in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size"))
        size, blocks, block = (int(text) if re.fullmatch("[0-9]{1,12}", text) else 0 for text in texts)
        # A hybrid model's blocks hold states as well as tokens.
        return size or (blocks * block if labels.get("mamba_block_size", "None") == "None" else 0)

    dtype = engines[0].get("cache_dtype", "auto") if engines else "auto"
    pool = min(sum(map(tokens, engines)), LARGEST)
    return Labels(kv_cache_tokens=pool or None, kv_dtype=None if dtype == "auto" else dtype)
