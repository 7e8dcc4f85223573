"""InferenceMAX's aggregate JSON: latencies in seconds, and throughput for each GPU."""

from pathlib import Path
from typing import Any

from sweepfit.results.importers.fields import set_latency
from sweepfit.results.importers.run import Run
from sweepfit.results.point import Point


def read(path: Path, records: list[Any]) -> list[Run]:
    return [Run(_point(run)) for run in records]


def _point(run: dict[str, Any]) -> Point:
    gpus = run["tp"]  # a disaggregated run has none, and is refused
    output_tokens = (run["mean_e2el"] - run["mean_ttft"]) / run["mean_tpot"] + 1
    input_rate = run["tput_per_gpu"] - run["output_tput_per_gpu"]
    point = Point(
        source="inferencemax",
        model=run["model"],
        gpu=run["hw"].split("-")[0].upper(),
        gpu_count=gpus,
        tp=gpus,
        ep=run.get("ep"),
        weight_dtype=run.get("precision"),
        engine={"trt": "trtllm"}.get(run["framework"], run["framework"]),
        engine_flags="dp_attention" if str(run.get("dp_attention")).lower() == "true" else None,
        spec_decode=None if run.get("spec_decoding") == "none" else run.get("spec_decoding"),
        load_mode="closed",
        concurrency=run["conc"],
        output_tok_s=run["output_tput_per_gpu"] * gpus,
        output_tokens=output_tokens,
        input_tokens=output_tokens * input_rate / run["output_tput_per_gpu"],
        note="lengths are worked out from the latencies and the throughputs",
    )
    for ours, theirs in (("ttft", "ttft"), ("tpot", "tpot"), ("itl", "itl"), ("e2e", "e2el")):
        set_latency(point, ours, run, f"{{}}_{theirs}", "s")
    return point
