"""The JSON of `vllm bench serve`, of the older benchmark_serving.py, of vllm-rs and of SGLang's bench_serving."""

import math
from pathlib import Path
from typing import Any

from sweepfit.results.importers.fields import latency
from sweepfit.results.importers.proof import Request
from sweepfit.results.schema import Point
from sweepfit.results.sweeps import e2e_ms

_LATENCIES = {"ttft": "ttft", "tpot": "tpot", "itl": "itl", "e2el": "e2e", "e2e_latency": "e2e"}
# Labels that people add with --metadata.
_LABELS = ("gpu", "gpu_count", "tp", "weight_dtype", "kv_dtype", "max_num_seqs", "engine", "engine_version")


def read(path: Path, records: list[Any]) -> list[Point]:
    return [to_point(record) for record in records]


def to_point(run: dict[str, Any]) -> Point:
    done, backend, server = run["completed"], run.get("backend") or "", run.get("server_info") or {}
    sent = max(run.get("num_prompts") or len(run.get("errors") or ()), done + (run.get("failed") or 0))
    point = {
        "source": "sglang bench_serving" if "mean_e2e_latency_ms" in run else "vllm bench serve",
        "model": run.get("model_id") or server.get("model_path"),
        "gpu": run.get("gpu_name"),
        "tp": run.get("tensor_parallel_size") or server.get("tp_size"),
        "engine": next((name for name in ("vllm", "sglang", "tgi", "lmdeploy") if backend.startswith(name)), None),
        "date": run.get("date"),
        "num_requests": sent,
        "succeeded": done,
        "failed": sent - done if run.keys() & {"num_prompts", "failed", "errors"} else None,
        "duration_s": run["duration"],
        "req_s": run["request_throughput"],
        "output_tok_s": run["output_throughput"],
        "goodput_req_s": run.get("request_goodput") or run.get("request_goodput:"),
        "input_tokens": run["total_input_tokens"] / done if done else None,
        "output_tokens": run["total_output_tokens"] / done if done else None,
    } | {name: run[name] for name in _LABELS if run.get(name)}
    for theirs, ours in _LATENCIES.items():
        point |= latency(ours, run, f"{{}}_{theirs}_ms")
    if lengths := run.get("output_lens"):
        errors = run.get("errors") or [None] * len(lengths)
        point["requests"] = [Request(length, error=error) for length, error in zip(lengths, errors, strict=True)]
    return point | _load(point, float(run.get("request_rate") or 0), int(run.get("max_concurrency") or 0))


def _load(point: Point, rate: float, cap: int) -> Point:
    in_flight = point["req_s"] * (e2e_ms(point) or 0) / 1000
    # With both a rate and a cap, the one that binds is the load.
    if 0 < rate < math.inf and not (cap and in_flight > 0.85 * cap):
        return {"load_mode": "open", "request_rate": rate}
    if cap or rate or point["num_requests"] == 1:
        return {"load_mode": "closed", "concurrency": cap or point["num_requests"]}
    return {}
