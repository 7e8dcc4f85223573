"""GuideLLM's JSON, old and new."""

import json
from pathlib import Path
from typing import Any

from sweepfit.results.importers.fields import find, latency
from sweepfit.results.importers.proof import Request
from sweepfit.results.schema import Point

# Its "inter-token latency" is a request's mean gap, which is our TPOT. Its own TPOT includes the first token.
_LATENCIES = (
    ("ttft", "time_to_first_token_ms", "ms"),
    ("tpot", "inter_token_latency_ms", "ms"),
    ("e2e", "request_latency", "s"),
)


def read_json(path: Path, records: list[Any]) -> list[Point]:
    return [_point(run) for report in records for run in report["benchmarks"]]


def _point(run: dict[str, Any]) -> Point:
    metrics, totals, strategy = run["metrics"], find(run, "request_totals"), find(run, "strategy")
    good = {
        name: value["successful"] for name, value in metrics.items() if isinstance(value, dict) and "total" in value
    }
    point = {
        "model": find(run.get("worker") or find(run, "backend"), "backend_model", "model"),
        "duration_s": run["duration"],
        "req_s": good["requests_per_second"]["mean"],
        "output_tok_s": good["output_tokens_per_second"]["mean"],
        "input_tokens": good["prompt_token_count"]["mean"],
        "output_tokens": good["output_token_count"]["mean"],
        "mean_in_flight": metrics["request_concurrency"]["total"]["mean"],
    }
    for ours, theirs, unit in _LATENCIES:
        point |= latency(ours, good[theirs] | good[theirs]["percentiles"], unit=unit)
    kept = run.get("requests") or {}
    point["requests"] = [_request(one) for one in kept.get("successful") or ()] + [
        Request(0, error=str(find(one, "error") or "error")) for one in kept.get("errored") or ()
    ]
    level = strategy.get("streams") or strategy.get("rate")
    return point | run_columns(strategy["type_"], level, totals["successful"], totals["incomplete"], totals["errored"])


def _request(request: dict[str, Any]) -> Request:
    sent = request.get("request_args")
    body = find(json.loads(sent) if isinstance(sent, str) else sent, "body")
    asked = None if body is None else find(body, "max_completion_tokens", "max_tokens") if body.get("ignore_eos") else 0
    # For a stream with no tokens, it may report the length that it asked for.
    silent = find(request.get("info"), "token_iterations") == 0 and bool(body and body.get("stream"))
    return Request(0 if silent else request["output_tokens"] or 0, asked)


def run_columns(strategy: str, level: float | None, done: float, unfinished: float, failed: float) -> Point:
    point: Point = {"source": "guidellm", "succeeded": done, "unfinished": unfinished, "failed": failed}
    point["num_requests"] = done + unfinished + failed
    if strategy in ("constant", "poisson"):
        return point | {"load_mode": "open", "request_rate": level}
    return point | {"load_mode": "closed", "concurrency": {"synchronous": 1, "concurrent": level}.get(strategy)}
