"""inference-perf's reports, in seconds: a summary or a stage, and the record of each request."""

import json
import re
from pathlib import Path
from statistics import mean
from typing import Any

from sweepfit.common.documents import Document
from sweepfit.results.importers.fields import find, records_beside, set_latency
from sweepfit.results.importers.proof import Request, summarize
from sweepfit.results.importers.run import CONVERSATIONS, SHARED_PREFIXES, TRACE, Run
from sweepfit.results.point import Point

_LATENCIES = {
    "ttft": "time_to_first_token",
    "tpot": "time_per_output_token",
    "itl": "inter_token_latency",
    "e2e": "request_latency",
}
SUMMARY, REQUESTS = "summary_lifecycle_metrics.json", "per_request_lifecycle_metrics.json"


def read_summary(path: Path, records: list[Any]) -> list[Run]:
    report = records[0]
    good, failed = report["successes"], report["failures"]["count"]
    rates, times = good.get("throughput") or {}, good.get("latency") or {}
    point = Point(
        num_requests=good["count"] + failed,
        succeeded=good["count"],
        failed=failed,
        duration_s=report.get("benchmark_time_seconds"),
        req_s=rates.get("requests_per_sec"),
        output_tok_s=rates.get("output_tokens_per_sec"),
        input_tokens=find(find(good, "prompt_tokens", "prompt_len"), "mean"),
        output_tokens=find(find(good, "output_tokens", "output_len"), "mean"),
    )
    for ours, theirs in _LATENCIES.items():
        set_latency(point, ours, times.get(theirs), unit="s")
    if rate := report.get("load_summary", {}).get("requested_rate"):
        point.load_mode, point.request_rate = "open", rate
    # The requests are those of all stages, in the order in which they were sent.
    requests = sorted(records_beside(path, REQUESTS), key=lambda request: request["start_time"])
    stage, first = _stage(path), 0
    for earlier in range(stage or 0):
        reports = records_beside(path, f"stage_{earlier}_lifecycle_metrics.json")
        first += reports[0]["successes"]["count"] + reports[0]["failures"]["count"] if reports else len(requests)
    return [_with_setup(path, point, list(map(_request, requests[first : first + good["count"] + failed])))]


def read_requests(path: Path, records: list[Any]) -> list[Run]:
    if path.name == REQUESTS and (summary := records_beside(path, SUMMARY)):
        return read_summary(path.with_name(SUMMARY), summary)
    requests = list(map(_request, records))
    point = summarize(requests, [(record["start_time"], record["end_time"]) for record in records])
    streams = [(r, times) for r in records if not r.get("error") and (times := find(r["info"], "output_token_times"))]
    if streams:
        gaps = [(times[-1] - times[0]) / (len(times) - 1) for _, times in streams if len(times) > 1]
        point.input_tokens = mean(find(request["info"], "input_tokens") for request, _ in streams)
        point.ttft_mean_ms = 1000 * mean(times[0] - request["start_time"] for request, times in streams)
        point.tpot_mean_ms = 1000 * mean(gaps) if gaps else None
        point.e2e_mean_ms = 1000 * mean(request["end_time"] - request["start_time"] for request, _ in streams)
    point.model = json.loads(records[0]["request"]).get("model")
    return [_with_setup(path, point, requests)]


def _stage(path: Path) -> int | None:
    found = re.match(r"stage_(\d{1,3})_", path.name)
    return int(found[1]) if found else None


def _with_setup(path: Path, point: Point, requests: list[Request]) -> Run:
    """The model and the load, which only the run's config.yaml records."""
    file = path.with_name("config.yaml")
    config = Document(file).data if file.is_file() else {}
    point.source, point.model = "inference-perf", find(config, "model_name") or point.model
    point.engine = find(find(config, "server"), "type")
    stages, index = find(config, "stages") or [], _stage(path)
    stage = stages[index or 0] if len(stages) == 1 or (index is not None and index < len(stages)) else {}
    if users := stage.get("concurrency_level"):
        point.load_mode, point.concurrency, point.request_rate = "closed", users, None
    elif stage.get("rate"):
        point.load_mode, point.request_rate = "open", stage["rate"]
    run = Run(point, requests)
    if find(find(config, "load"), "type") == "trace_replay":
        run.own_schedule, run.irregular = True, TRACE
    elif index is None and len({(stage.get("rate"), stage.get("concurrency_level")) for stage in stages}) > 1:
        run.irregular = f"it pools {len(stages)} stages, each of which has a file of its own"
    elif find(find(config, "data"), "type") == "shared_prefix":
        run.irregular = CONVERSATIONS if find(config, "enable_multi_turn_chat") else SHARED_PREFIXES
    return run


def _request(record: dict[str, Any]) -> Request:
    body, response = json.loads(record["request"]), record.get("response")
    outcome = None
    if body.get("stream") and isinstance(response, str) and "data:" in response:
        reasons = re.findall(r'"finish_reason": ?"(\w+)"', response)
        if re.search(r'^data: ?\{ ?"error"', response, re.MULTILINE):
            outcome = "error_event"
        elif not reasons or "[DONE]" not in response:
            outcome = "cut"
        elif reasons[-1] in ("abort", "error"):
            outcome = "aborted"
    tokens = find(record["info"], "completion_tokens") or find(record["info"], "output_tokens") or 0
    asked = find(body, "max_tokens", "max_completion_tokens") if body.get("ignore_eos") else 0
    return Request(tokens, asked, record.get("error") and str(record["error"]), outcome)
