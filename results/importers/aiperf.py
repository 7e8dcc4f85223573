"""AIPerf and genai-perf: the summary as JSON, CSV or console text, and AIPerf's line for each request."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from sweepfit.common.tables import Row, column_name, split_table, to_rows
from sweepfit.results.headings import MS_PER
from sweepfit.results.importers.fields import find, records_beside, set_latency
from sweepfit.results.importers.proof import Request, summarize
from sweepfit.results.importers.run import CONVERSATIONS, TRACE, Run, prefix_share
from sweepfit.results.point import Point

# Their "inter-token latency" is a request's mean gap, which is our TPOT.
_LATENCIES = {
    "ttft": "time_to_first_token",
    "tpot": "inter_token_latency",
    "itl": "inter_chunk_latency",
    "e2e": "request_latency",
}
_MEANS = {
    "req_s": "request_throughput",
    "output_tok_s": "output_token_throughput",
    "input_tokens": "input_sequence_length",
    "output_tokens": "output_sequence_length",
    "duration_s": "benchmark_duration",
    "succeeded": "request_count",
    "mean_in_flight": "effective_concurrency",
}
# Settings under their new names and their old ones.
_RAMPS = ("concurrency_ramp", "rate_ramp", "concurrency_ramp_duration", "request_rate_ramp_duration")
_PREFIXES = ("prefix_prompts", "prefix_prompt")
_SUMMARY = "_aiperf.json"


def read_json(path: Path, records: list[Any]) -> list[Run]:
    lines = records_beside(path, path.name.removesuffix(_SUMMARY) + ".jsonl") if path.name.endswith(_SUMMARY) else []
    return [_run(summary, _measured(lines)) for summary in records]


def _run(summary: dict[str, Any], lines: Sequence[Any] = ()) -> Run:
    def average(metric: str) -> Any:
        return (summary.get(metric) or {}).get("avg")

    point = Point(source="aiperf", **{ours: average(theirs) for ours, theirs in _MEANS.items()})
    for ours, theirs in _LATENCIES.items():
        if values := summary.get(theirs):
            set_latency(point, ours, values, unit=values["unit"])
    config = summary.get("input_config") or {}
    forced = str(find(config, "ignore_eos")).lower() == "true" or "'ignore_eos', True" in str(config)
    if point.succeeded is not None or "error_summary" in summary:
        done = point.succeeded or 0
        failed = average("error_request_count") or sum(one["count"] for one in summary.get("error_summary") or ())
        failed = max(failed, (average("completed_request_count") or 0) - done)
        wrong = average("osl_mismatch_count") or 0 if forced and not lines else 0
        point.succeeded, point.failed, point.num_requests = done - wrong, failed + wrong, done + failed
        point.note = "failed includes wrong output lengths" if wrong else None
    model = find(config, "model_names", "model") or find(config.get("models"), "name")
    point.model = model[0] if isinstance(model, list) else model
    run = Run(point, [_request(line, forced) for line in lines])
    _add_load(run, config)
    return run


def _add_load(run: Run, config: dict[str, Any]) -> None:
    phases = [phase for phase in config.get("phases") or () if phase.get("kind") != "warmup"] or [config]
    # The share of requests to cancel is called a rate too.
    if rate := find([phase | {"cancellation": None} for phase in phases], "request_rate", "rate"):
        run.point.load_mode, run.point.request_rate = "open", rate
    elif users := find(phases, "concurrency"):
        run.point.load_mode, run.point.concurrency = "closed", users
    prefix, turns = find(config, *_PREFIXES), find(config, "turns", "turn")
    run.cache_hit = prefix_share(
        find(prefix, "shared_system_length", "shared_system_prompt_length") or find(prefix, "length"), run.point
    )
    if phases[0].get("type") == "fixed_schedule" or find(config, "fixed_schedule"):
        run.own_schedule, run.irregular = True, TRACE
    elif len(phases) > 1:
        run.irregular = f"it pools {len(phases)} phases"
    elif find(phases, *_RAMPS):
        run.own_schedule, run.irregular = True, "the load ramped up while it was measured"
    elif (find(turns, "mean", "value") or 1 if isinstance(turns, dict) else turns or 1) > 1:
        run.irregular = CONVERSATIONS
    elif (smoothness := find(phases, "smoothness", "arrival_smoothness") or 1) < 1:
        run.irregular = f"requests came in bursts (smoothness {smoothness:g})"
    elif find(find(phases, "cancellation"), "rate") or find(phases, "request_cancellation_rate"):
        run.irregular = "the client cancelled some requests on purpose"


def _measured(lines: Sequence[Any]) -> list[Any]:
    return [line for line in lines if line["metadata"].get("benchmark_phase") != "warmup"]


def _value(line: dict[str, Any], metric: str) -> Any:
    found = line["metrics"].get(metric)
    return found and found["value"] * MS_PER.get(found["unit"], 1)


def _request(line: dict[str, Any], forced: bool | None) -> Request:
    tokens, off_percent = _value(line, "output_sequence_length") or 0, _value(line, "osl_mismatch_diff_pct")
    asked = round(tokens / (1 + off_percent / 100)) if tokens and off_percent else None
    return Request(tokens, 0 if forced is False else asked, line.get("error") and str(line["error"]))


def read_requests(path: Path, records: list[Any]) -> list[Run]:
    lines = _measured(records)
    if summary := records_beside(path, path.stem + _SUMMARY):
        return [_run(summary[0], lines)]
    spans = [(line["metadata"]["request_start_ns"] / 1e9, line["metadata"]["request_end_ns"] / 1e9) for line in lines]
    good = [line for line in lines if not line.get("error")]
    requests = [_request(line, None) for line in lines]
    point = replace(summarize(requests, spans), source="aiperf")
    means = {f"{name}_mean_ms": _LATENCIES[name] for name in ("ttft", "tpot", "e2e")}
    for ours, theirs in (means | {"input_tokens": _MEANS["input_tokens"]}).items():
        values = [value for line in good if (value := _value(line, theirs))]
        setattr(point, ours, mean(values) if values else None)
    later_turns = any(line["metadata"].get("turn_index") for line in lines)
    return [Run(point, requests, irregular=CONVERSATIONS if later_turns else None)]


def read_csv(path: Path, text: str) -> list[Run]:
    """A table of statistics, and below it one of single values."""
    records, delimiter = split_table(path, text, ("metric", "avg", "p99"))
    width = len(records[0][1])
    return [_from_rows(path, to_rows(path, [(line, cells[:width]) for line, cells in records], delimiter))]


def read_console(path: Path, text: str) -> list[Run]:
    """A run's boxed tables, in which a long name wraps onto lines that have no figures."""
    rows: list[Row] = []
    header: list[str] = []
    for number, line in enumerate(text.splitlines(), 1):
        cells = [cell.strip() for cell in re.split("[┃│|]", line)[1:-1]]
        if cells[1:2] == ["avg"]:
            header = ["metric", *cells[1:]]
        elif len(cells) == len(header) > 0 and any(cells[1:]):
            rows.append(Row(path, number, dict(zip(header, cells, strict=True))))
        elif len(cells) == len(header) > 0 and rows:
            rows[-1].cells["metric"] += f" {cells[0]}"
    return [_from_rows(path, rows)]


def _from_rows(path: Path, rows: Sequence[Row]) -> Run:
    summary: dict[str, Any] = {}
    for row in rows:
        heading, unit = [*row.cells["metric"].rsplit(" (", 1), ""][:2]
        name = "completed_request_count" if heading.startswith("Completed Requests") else column_name(heading)
        if name in summary:
            raise row.error(f"{heading} comes twice. Put each run in a file of its own.")
        if name in (*_LATENCIES.values(), *_MEANS.values(), "error_request_count", "completed_request_count"):
            row = replace(row, decimal_mark=row.decimal_mark or ".")
            statistics = {stat: row.number(stat) for stat in ("avg", "p50", "p95", "p99")}
            summary[name] = {"unit": unit.rstrip(")"), **statistics}
    # These formats have no settings and no requests, but the files that AIPerf wrote beside them do.
    stem = re.sub(r"(_aiperf\.csv|_console\.txt)$", "", path.name)
    if whole := records_beside(path, stem + _SUMMARY):
        summary |= {name: whole[0].get(name) for name in ("input_config", "error_summary", "osl_mismatch_count")}
    elif "request_throughput" not in summary:
        raise KeyError("Request Throughput")
    return _run(summary, _measured(records_beside(path, f"{stem}.jsonl")))
