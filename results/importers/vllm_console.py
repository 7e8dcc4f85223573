"""What `vllm bench serve` and SGLang's bench_serving print, alone or inside a log or a report."""

import re
from pathlib import Path
from typing import Any

from sweepfit.common.tables import column_name
from sweepfit.results.importers.fields import gpu_named_in, only
from sweepfit.results.importers.vllm_json import to_point
from sweepfit.results.schema import Point

# A printed label, and its key in the tool's JSON. The latencies' labels are their keys already.
_KEYS = {
    "successful_requests": "completed",
    "failed_requests": "failed",
    "maximum_request_concurrency": "max_concurrency",
    "max_request_concurrency": "max_concurrency",
    "request_rate_configured_rps": "request_rate",
    "traffic_request_rate": "request_rate",
    "benchmark_duration_s": "duration",
    "total_generated_tokens": "total_output_tokens",
    "request_goodput_req_s": "request_goodput",
    "output_token_throughput_tok_s": "output_throughput",
}
# What the command line, or the tool's echo of it, says of a run.
_SETTINGS = {
    "num_prompts": r"(?:--num-prompts[ =]|\bnum_prompts=)(\d+)",
    "max_concurrency": r"(?:--max-concurrency[ =]|Maximum request concurrency: )(\d+)",
    "request_rate": r"(?:--request-rate[ =]|Traffic request rate: )(inf|[\d.]+)",
    "tp": r"--(?:tensor-parallel-size|tp-size|tp)[ =](\d+)",
    "max_num_seqs": r"--max-num-seqs[ =](\d+)",
}
_MODEL = r"(?:--model[ =]|--model-path[ =]|, model=|vllm serve )['\"]?([\w/.][\w/.:-]*)"
_SERVERS = {
    "vllm serve": "vllm",
    "vllm/vllm-openai": "vllm",
    "sglang.launch_server": "sglang",
    "trtllm-serve": "trtllm",
}
_FIGURE = re.compile(r"([A-Z][\w ()/-]{0,60}): +(\d[\d.]*|inf|nan|sglang|vllm)[\w-]* *$", re.MULTILINE)


def read(path: Path, text: str) -> list[Point]:
    before, *runs = text.expandtabs().split("Serving Benchmark Result")
    points, engine = [], None
    whole_file = {"model_id": only(_MODEL, text), "gpu_name": gpu_named_in(text)}
    for run in runs:
        block, closed, after = run.partition("=" * 40)
        if not closed:
            raise KeyError("end to its last table")
        context = text if len(runs) == 1 else before
        if launches := re.findall("|".join(map(re.escape, _SERVERS)), context):
            engine = _SERVERS[launches[-1]]
        labels = whole_file | {"model_id": only(_MODEL, context) or whole_file["model_id"], "engine": engine}
        points.append(to_point(labels | _figures(block, context)))
        before = after
    return points


def _figures(block: str, context: str) -> dict[str, Any]:
    figures: dict[str, Any] = {key: float(value) for key, flag in _SETTINGS.items() if (value := only(flag, context))}
    for label, value in _FIGURE.findall(block):
        name = column_name(label)
        figures[_KEYS.get(name, name)] = value if name == "backend" else float(value)
    # Versions that print the peak also print the rate, unless it was infinite.
    if "peak_concurrent_requests" in figures:
        figures.setdefault("request_rate", "inf")
    # The printed requests a second have only two decimals.
    return figures | {"request_throughput": figures["completed"] / figures["duration"] if figures["duration"] else 0}
