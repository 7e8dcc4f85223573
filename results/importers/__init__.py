"""Other tools' result files: one module to a format, and here the choice between them."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sweepfit.common.errors import InputError
from sweepfit.common.files import read_text
from sweepfit.results.importers import (
    aiperf,
    gpu_conc,
    guidellm,
    guidellm_console,
    inference_perf,
    inferencemax,
    llama_bench,
    llmperf,
    table,
    vllm_console,
    vllm_json,
)
from sweepfit.results.importers.fields import MAX_MB, UnknownFormat, read_records
from sweepfit.results.importers.run import Run
from sweepfit.results.production import dumps

# A reader of JSON, by the keys that its records have.
_BY_KEYS: dict[tuple[str, ...], Callable[[Path, list[Any]], list[Run]]] = {
    ("completed", "request_throughput"): vllm_json.read,
    ("benchmarks",): guidellm.read_json,
    ("request_latency", "request_throughput"): aiperf.read_json,
    ("error_summary", "input_config"): aiperf.read_json,
    ("metadata", "metrics"): aiperf.read_requests,
    ("successes", "failures"): inference_perf.read_summary,
    ("start_time", "request", "info"): inference_perf.read_requests,
    ("num_concurrent_requests",): llmperf.read_json,
    ("n_prompt", "avg_ts"): llama_bench.read_json,
    ("conc", "output_tput_per_gpu"): inferencemax.read,
    ("test_info", "results"): gpu_conc.read,
    ("point_id", "sweep_id"): table.read_own,
    ("offsets", "widths"): table.read_calibration,
}
# A reader of text, by a pattern that the text holds.
_BY_MARK: dict[str, Callable[[Path, str], list[Run]]] = {
    "Serving Benchmark Result": vllm_console.read,
    "Benchmarks Stats:": guidellm_console.read_old,
    "Run Summary Info": guidellm_console.read_new,
    r"(Metric|Statistic) *[┃│|] *avg": aiperf.read_console,
    r'Metric"? *[,;\t] *"?avg': aiperf.read_csv,
    "first-time-to-token": llmperf.read_csv,
    "avg_ts": llama_bench.read_csv,
    r" t/s \|": llama_bench.read_markdown,
}
# What collectors put before each line: a time (docker, kubectl, CI jobs), a pod, a ray worker or a compose service.
_LOG_PREFIX = re.compile(
    r"^(?:(?:[^\t\n]{1,80}\t[^\t\n]{1,80}\t)?\[?\d{4}-\d\d-\d\d[T ][\d:.,]+(?:Z|[+-][\d:]+)?\]?(?: std\w+ F)?(?: |$)"
    r"|\[pod/\S+\] ?|\([^()\n]{0,80}pid=[^()\n]{1,80}\) ?|[\w.-]{1,80}[-_]\d+ +\|(?: |$))+",
    re.MULTILINE,
)


def read_file(path: Path, time_unit: str | None = None, in_folder: bool = False) -> list[Run]:
    if path.suffix == ".parquet":
        return table.read_parquet(path, time_unit)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".zip", ".gz"):
        raise UnknownFormat(f"{path} is a workbook or an archive. Save it as CSV, or unpack it.")
    text = read_text(path, MAX_MB)
    try:
        read = _reader(path, text, time_unit)
        # A calibration that lies beside results holds copies of them, or of some that were since thrown out.
        return [] if in_folder and read.func is table.read_calibration else read()
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        detail = f"it has no {error}" if isinstance(error, KeyError) else "a value is missing or of the wrong kind"
        raise InputError(f"cannot import {path}: {detail}. Give the whole file, as its tool wrote it.") from error


def _reader(path: Path, text: str, time_unit: str | None) -> partial[list[Run]]:
    try:
        records = read_records(text)
    except json.JSONDecodeError as error:
        if path.suffix.lower() in (".json", ".jsonl") and "Serving Benchmark Result" not in text:
            raise InputError(f"{path}, line {error.lineno}: the JSON is cut short or broken. Copy it again.") from error
        text = re.sub(r"\x1b\[[\d;]*m", "", text).replace("\xa0", " ")  # a terminal's colours, a web page's spaces
        by_mark = next((read for mark, read in _BY_MARK.items() if re.search(mark, text)), None)
        if not by_mark and re.search(dumps.MARK, text):
            raise UnknownFormat(f"{path} is a dump of /metrics. Give two or more to `sweepfit import`.") from None
        return (
            partial(by_mark, path, _LOG_PREFIX.sub("", text))
            if by_mark
            else partial(table.read_csv, path, text, time_unit)
        )
    for keys, read in _BY_KEYS.items():
        if records and isinstance(records[0], dict) and records[0].keys() >= set(keys):
            return partial(read, path, records)
    raise UnknownFormat(f"{path} is not the JSON of a benchmark tool that sweepfit knows. Save its figures as a CSV.")
