"""The summary of a whole sweep by the sariekr/gpu_conc client, which writes milliseconds."""

from pathlib import Path
from typing import Any

from sweepfit.results.importers.fields import set_latency
from sweepfit.results.importers.run import Run
from sweepfit.results.point import Point


def read(path: Path, records: list[Any]) -> list[Run]:
    return [Run(_point(level)) for summary in records for level in summary["results"]]


def _point(level: dict[str, Any]) -> Point:
    tokens, requests = level["system_output_throughput"], level["requests_per_second"]
    point = Point(
        source="gpu_conc",
        model=level["model"],
        gpu=level["gpu_info"]["model"],
        load_mode="closed",
        concurrency=level["concurrency"],
        input_tokens=level["test_config"]["input_tokens"],
        output_tokens=tokens / requests if requests else None,
        num_requests=level["total_requests_sent"],
        succeeded=level["successful_requests"],
        failed=level["failed_requests"],
        timeouts=level["error_summary"]["timeout_errors"],
        duration_s=level["test_duration_seconds"],
        output_tok_s=tokens,
        req_s=requests,
        e2e_mean_ms=level["average_latency_per_request"],
        note="this client counts words, not tokens",
    )
    set_latency(point, "ttft", level, "{}_ttft")
    set_latency(point, "e2e", level, "{}_end_to_end_latency")
    return point
