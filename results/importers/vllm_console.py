"""What `vllm bench serve` and SGLang's bench_serving print, alone or inside a log or a report."""

import re
from pathlib import Path
from typing import Any

from sweepfit.common.tables import column_name
from sweepfit.results.importers.fields import gpu_named_in, only
from sweepfit.results.importers.run import Run
from sweepfit.results.importers.vllm_json import to_run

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
    "drafts": "spec_decode_num_drafts",
    "draft_tokens": "spec_decode_draft_tokens",
    "probe_requests_completed": "probe_completed",
}
# What the command line, or the tool's echo of it, says of a run.
_SETTINGS = {
    "num_prompts": r"(?:--num-prompts[ =]|\bnum_prompts=)(\d+)",
    "max_concurrency": r"(?:--max-concurrency[ =]|Maximum request concurrency: )(\d+)",
    "request_rate": r"(?:--request-rate[ =]|Traffic request rate: )(inf|[\d.]+)",
    "tp": r"--(?:tensor-parallel-size|tp-size|tp)[ =](\d+)",
    "max_num_seqs": r"--max-num-seqs[ =](\d+)",
    "burstiness": r"(?:--burstiness[ =]|Burstiness factor: )(inf|\d[\d.]*)",
    "random_prefix_len": r"(?:--random-prefix-len[ =]|\brandom_prefix_len=)(\d+)",
}
_WORDS = {
    "dataset_name": r"(?:--dataset-name[ =]|\bdataset_name=')([\w-]+)",
    "ramp_up_strategy": r"(?:--ramp-up-strategy[ =]|ramp-up strategy: )(\w+)",
    "ramp_up_start_rps": r"(?:--ramp-up-start-rps[ =]|increase RPS from )(\d+)",
    "ramp_up_end_rps": r"(?:--ramp-up-end-rps[ =]|increase RPS from \d+ to )(\d+)",
    "request_rate": r"using the timestamps from the (trace)",
}
_MODEL = r"(?:--model[ =]|--model-path[ =]|, model=|vllm serve )['\"]?([\w/.][\w/.:-]*)"
_SERVERS = {
    "vllm serve": "vllm",
    "vllm/vllm-openai": "vllm",
    "sglang.launch_server": "sglang",
    "trtllm-serve": "trtllm",
}
# A label starts as a name does, unlike the INFO that a logger may put before it. Ray counts repeats after a line.
_FIGURE = re.compile(
    r"\b([A-Z][a-z\d][\w ()/-]{0,60}): +(\d[\d.]*|inf|nan|sglang|vllm|trace)[\w-]* *(?:\[repeated .*)?$", re.MULTILINE
)


def read(path: Path, text: str) -> list[Run]:
    before, *printed = text.expandtabs().split("Serving Benchmark Result")
    runs, engine = [], None
    whole_file = {"model_id": only(_MODEL, text), "gpu_name": gpu_named_in(text)}
    for table in printed:
        block, closed, after = table.partition("=" * 40)
        if not closed:
            raise KeyError("end to its last table")
        context = text if len(printed) == 1 else before
        if launches := re.findall("|".join(map(re.escape, _SERVERS)), context):
            engine = _SERVERS[launches[-1]]
        labels = whole_file | {"model_id": only(_MODEL, context) or whole_file["model_id"], "engine": engine}
        runs.append(to_run(labels | _figures(block, context)))
        before = after
    return runs


def _figures(block: str, context: str) -> dict[str, Any]:
    figures: dict[str, Any] = {key: float(value) for key, flag in _SETTINGS.items() if (value := only(flag, context))}
    figures |= {key: word for key, flag in _WORDS.items() if (word := only(flag, context))}
    for label, value in _FIGURE.findall(block):
        name = column_name(label)
        figures[_KEYS.get(name, name)] = value if name == "backend" or value == "trace" else float(value)
    # Versions that print the peak also print the rate, unless it was infinite.
    if "peak_concurrent_requests" in figures:
        figures.setdefault("request_rate", "inf")
    # The printed requests a second have only two decimals.
    return figures | {"request_throughput": figures["completed"] / figures["duration"] if figures["duration"] else 0}
