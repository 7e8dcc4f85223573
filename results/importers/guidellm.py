"""GuideLLM's JSON, old and new, and the console tables of its 0.2 and 0.3 releases."""

import json
import re
from pathlib import Path
from typing import Any

from sweepfit.results.importers.fields import find, latency, only
from sweepfit.results.importers.proof import Request
from sweepfit.results.schema import Point

# Its "inter-token latency" is a request's mean gap, which is our TPOT. Its own TPOT includes the first token.
_LATENCIES = (
    ("ttft", "time_to_first_token_ms", "ms"),
    ("tpot", "inter_token_latency_ms", "ms"),
    ("e2e", "request_latency", "s"),
)
_ROW = re.compile(r"(synchronous|throughput|concurrent|constant|poisson)(?:@([\d.]+))?((?:\|[\d.:]+){16,18})")
_STATS_HEADING = "Benchmark|PerSecond|Concurrency|mean|mean|" + "|".join(["mean|median|p99"] * 4)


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
    return point | _run(strategy["type_"], level, totals["successful"], totals["incomplete"], totals["errored"])


def _request(request: dict[str, Any]) -> Request:
    sent = request.get("request_args")
    body = find(json.loads(sent) if isinstance(sent, str) else sent, "body")
    asked = None if body is None else find(body, "max_completion_tokens", "max_tokens") if body.get("ignore_eos") else 0
    # For a stream with no tokens, it may report the length that it asked for.
    silent = find(request.get("info"), "token_iterations") == 0 and bool(body and body.get("stream"))
    return Request(0 if silent else request["output_tokens"] or 0, asked)


def _run(strategy: str, level: float | None, done: float, unfinished: float, failed: float) -> Point:
    point: Point = {"source": "guidellm", "succeeded": done, "unfinished": unfinished, "failed": failed}
    point["num_requests"] = done + unfinished + failed
    if strategy in ("constant", "poisson"):
        return point | {"load_mode": "open", "request_rate": level}
    return point | {"load_mode": "closed", "concurrency": {"synchronous": 1, "concurrent": level}.get(strategy)}


def read_console(path: Path, text: str) -> list[Point]:
    # The terminal wraps the rows at any space.
    info, _, stats = "".join(text.split()).partition("BenchmarksStats:")
    if _STATS_HEADING not in stats:
        raise KeyError("table of statistics in a known layout")
    points = []
    for (strategy, level, counts), (_, _, speeds) in zip(_ROW.findall(info), _ROW.findall(stats), strict=True):
        duration, done, unfinished, failed, prompt, _, _, output, *_ = map(float, counts.split("|")[3:])
        rate, in_flight, tokens, _, *times = map(float, speeds.split("|")[1:])
        point: Point = {"duration_s": duration, "input_tokens": prompt, "output_tokens": output}
        point["mean_in_flight"] = in_flight
        point |= {"model": only(r"backend_model='([^']+)'", info), "req_s": rate, "output_tok_s": tokens}
        for index, (name, unit) in enumerate((("e2e", "s"), ("ttft", "ms"), ("tpot", "ms"))):
            if unit == "ms" or "ReqLatency(sec)" in stats:
                point |= latency(
                    name, dict(zip(("mean", "median", "p99"), times[3 * index :], strict=False)), unit=unit
                )
        points.append(point | _run(strategy, float(level or 0) or None, done, unfinished, failed))
    return points
