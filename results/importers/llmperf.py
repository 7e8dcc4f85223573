"""llmperf's summary, and the CSV that people make of several, with a column for each level.

Its "inter-token latency" is E2E over the tokens, first token included, so it is not read as TPOT or ITL.
"""

from pathlib import Path
from typing import Any

from sweepfit.common.tables import column_name, split_table, to_rows
from sweepfit.results.importers.fields import set_latency
from sweepfit.results.importers.run import Run
from sweepfit.results.point import Point

_ROWS = {
    "concurrency": "concurrency",
    "input_tokens": "mean_input_token_length",
    "output_tokens": "mean_output_token_length",
    "ttft_mean_ms": "first_time_to_token_mean_in_ms_ttft",
    "output_tok_s": "throughput_token_per_s_token_sec",
}


def read_json(path: Path, records: list[Any]) -> list[Run]:
    return [Run(_point(run)) for run in records]


def _point(run: dict[str, Any]) -> Point:
    point = Point(
        source="llmperf",
        load_mode="closed",
        model=run["model"],
        concurrency=run["num_concurrent_requests"],
        num_requests=run["results_num_requests_started"],
        failed=run["results_number_errors"],
        input_tokens=run.get("results_number_input_tokens_mean"),
        output_tokens=run.get("results_number_output_tokens_mean"),
        output_tok_s=run["results_mean_output_throughput_token_per_s"],
        req_s=run["results_num_completed_requests_per_min"] / 60,
    )
    for ours, theirs in (("ttft", "ttft"), ("e2e", "end_to_end_latency")):
        for key in (f"results_{theirs}_s_{{}}", f"results_{theirs}_s_quantiles_{{}}"):
            set_latency(point, ours, run, key, "s")
    if point.e2e_mean_ms and point.ttft_mean_ms is not None and point.output_tokens and point.output_tokens > 1:
        point.tpot_mean_ms = (point.e2e_mean_ms - point.ttft_mean_ms) / (point.output_tokens - 1)
    return point


def read_csv(path: Path, text: str) -> list[Run]:
    records, delimiter = split_table(path, text, ("concurrency",))
    columns = [list(column) for column in zip(*(cells for _, cells in records), strict=True) if any(column)]
    if missing := set(_ROWS.values()) - set(map(column_name, columns[0])):
        raise KeyError(min(missing))
    runs = []
    for row in to_rows(path, [(records[0][0], column) for column in columns], delimiter):
        per_minute = row.number("requests_per_minute_qpm")
        values: dict[str, Any] = {ours: row.number(theirs) for ours, theirs in _ROWS.items()}
        runs.append(Run(Point(source="llmperf", load_mode="closed", req_s=per_minute and per_minute / 60, **values)))
    return runs
