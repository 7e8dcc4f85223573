"""Which of a point's columns a table's heading means, and in what unit. Every command reads headings here."""

import re
from functools import lru_cache
from typing import NamedTuple

from sweepfit.results.point import COLUMNS

MS_PER = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3, "secs": 1e3, "seconds": 1e3, "milliseconds": 1.0}

# What `check` and `predict` add to a table. It is worked out afresh when the table is read again.
VERDICT = ("valid", "flags", "few_samples", "shape", "knee", "highest_trusted")
ANSWERS = ("error", "field", "stable", "limit", "basis", "basis_note", "assumed", "capacity_req_s")
# These travel among a file's own columns, and are understood all the same.
NOMINAL_LENGTHS = ("nominal_input", "nominal_output")
IRREGULAR = "irregular_load"  # why a run was not one even load; the audit warns of it
# More of the load and of the server, which the predictor reads.
DETAILS = (
    *("lengths", "dataset", "offered_rate", "client_cap", "burstiness"),
    *("prefix_caching", "gpu_memory_utilization", "enforce_eager"),
)
KNOWN_EXTRAS = (*NOMINAL_LENGTHS, *DETAILS, "deployment", "suspect", "weights_gib", "params_b", "gpu_layers", IRREGULAR)

_PER_SECOND = "(per_)?(s|sec|second)"
_SYNONYMS = {
    "model": "model_(id|name)",
    "gpu": "hardware|gpu_(name|type|model)|accelerator",
    "gpu_count": "gpus|num_gpus",
    "tp": "tp_size|tensor_parallel(ism|_size)?",
    "concurrency": "users|conc|max(imum)?_(request_)?concurrency|(concurrent|num)_users|concurrent_requests",
    "request_rate": "rate|request_rate_(rps|req_s)",
    "input_tokens": "isl|(input|prompt)_(len|length)|prompt_tokens",
    "output_tokens": "osl|output_(len|length)|completion_tokens",
    "num_requests": "num_prompts|total_requests",
    "succeeded": "completed|successful_requests",
    "failed": "failed_requests|failures",
    "success_rate": "success_rate_(median|mean)",
    "req_s": f"rps|request_throughput|(request_throughput_|throughput_)?(req|reqs|requests)_{_PER_SECOND}",
    "output_tok_s": f"output_throughput|(output_)?(token_)?(throughput_)?(tok|token|tokens)_{_PER_SECOND}",
}
_LATENCIES = {
    "ttft": "ttft|time_to_first_token",
    "tpot": "tpot|time_per_output_token",
    "itl": "itl|inter_token_latency",
    "e2e": "(e2el?|end_to_end|request)_latency|e2el?|latency",
}
# In this order, as `ttft_p95_median` is the median of several runs' P95.
STATISTICS = {"p99": ("p99",), "p95": ("p95",), "p50": ("median", "p50"), "mean": ("mean", "avg", "average")}


class Meaning(NamedTuple):
    column: str
    scale: float | None = 1.0  # to the column's unit; None for a latency that states no unit


@lru_cache(maxsize=4096)
def meaning_of(heading: str) -> Meaning | None:
    """`heading` is as `tables.column_name` spells it."""
    if heading in COLUMNS:
        return Meaning(heading)
    for column, pattern in _SYNONYMS.items():
        if re.fullmatch(pattern, heading):
            return Meaning(column)
    for latency, pattern in _LATENCIES.items():
        if found := re.search(rf"(^|_)({pattern})(_|$)", heading):
            words = {*heading[: found.start()].split("_"), *heading[found.end() :].split("_")} - {"", "in"}
            if not words.difference(MS_PER, *STATISTICS.values()):
                statistic = next((name for name, spellings in STATISTICS.items() if words & {*spellings}), "mean")
                return Meaning(f"{latency}_{statistic}_ms", MS_PER.get(min(words & MS_PER.keys(), default="")))
    return None


def is_answer(heading: str) -> bool:
    return heading in ANSWERS or heading.startswith("pred_")
