"""GuideLLM's JSON, old and new."""

import json
import re
from pathlib import Path
from typing import Any

from sweepfit.results.importers.fields import find, set_latency
from sweepfit.results.importers.proof import Request
from sweepfit.results.importers.run import CONVERSATIONS, TRACE, Run, prefix_share
from sweepfit.results.point import Point

# Its "inter-token latency" is a request's mean gap, which is our TPOT. Its own TPOT includes the first token.
_LATENCIES = (
    ("ttft", "time_to_first_token_ms", "ms"),
    ("tpot", "inter_token_latency_ms", "ms"),
    ("e2e", "request_latency", "s"),
)
MAX_RAMP_SHARE = 0.1  # of the measured time


def read_json(path: Path, records: list[Any]) -> list[Run]:
    return [_run(run, report) for report in records for run in report["benchmarks"]]


def _run(run: dict[str, Any], report: dict[str, Any]) -> Run:
    metrics, totals, strategy = run["metrics"], find(run, "request_totals"), find(run, "strategy")
    good = {
        name: value["successful"] for name, value in metrics.items() if isinstance(value, dict) and "total" in value
    }
    level = strategy.get("streams") or strategy.get("rate")
    result = counted_run(strategy["type_"], level, totals["successful"], totals["incomplete"], totals["errored"])
    point = result.point
    point.model = find(run.get("worker") or find(run, "backend"), "backend_model", "model")
    point.duration_s, point.mean_in_flight = run["duration"], metrics["request_concurrency"]["total"]["mean"]
    point.req_s, point.output_tok_s = good["requests_per_second"]["mean"], good["output_tokens_per_second"]["mean"]
    point.input_tokens, point.output_tokens = good["prompt_token_count"]["mean"], good["output_token_count"]["mean"]
    for ours, theirs, unit in _LATENCIES:
        set_latency(point, ours, good[theirs] | good[theirs]["percentiles"], unit=unit)
    kept = run.get("requests") or {}
    errors = [Request(0, error=str(find(one, "error") or "error")) for one in kept.get("errored") or ()]
    result.requests = [*map(_request, kept.get("successful") or ()), *errors]
    ramp_s = (strategy.get("rampup_duration") or 0) - (run.get("warmup_duration") or 0)
    if ramp_s > 0 and ramp_s > MAX_RAMP_SHARE * run["duration"]:
        result.own_schedule = True
        result.irregular = f"the load was still ramping up for {ramp_s:.3g} s of the {run['duration']:.3g} s measured"
    add_data_settings(result, str(find([run.get("request_loader"), report.get("config"), report.get("args")], "data")))
    return result


def add_data_settings(run: Run, data: str) -> None:
    """From the text of --data, which is `key=value` pairs or JSON."""
    settings = {name: int(value) for name, value in re.findall(r"\b(turns|prefix_tokens)\W{1,4}(\d{1,9})", data)}
    run.cache_hit = prefix_share(settings.get("prefix_tokens"), run.point)
    if settings.get("turns", 1) > 1:
        run.irregular = CONVERSATIONS


def _request(request: dict[str, Any]) -> Request:
    sent = request.get("request_args")
    body = find(json.loads(sent) if isinstance(sent, str) else sent, "body")
    asked = None if body is None else find(body, "max_completion_tokens", "max_tokens") if body.get("ignore_eos") else 0
    # For a stream with no tokens, it may report the length that it asked for.
    silent = find(request.get("info"), "token_iterations") == 0 and bool(body and body.get("stream"))
    return Request(0 if silent else request["output_tokens"] or 0, asked)


def counted_run(strategy: str, level: Any, done: Any, unfinished: Any, failed: Any) -> Run:
    point = Point(source="guidellm", succeeded=done, unfinished=unfinished, failed=failed)
    point.num_requests = done + unfinished + failed
    if strategy in ("constant", "poisson"):
        point.load_mode, point.request_rate = "open", level
    else:
        point.load_mode, point.concurrency = "closed", {"synchronous": 1, "concurrent": level}.get(strategy)
    return Run(point, own_schedule=True, irregular=TRACE) if strategy == "trace" else Run(point)
