"""The JSON of `vllm bench serve`, of the older benchmark_serving.py, of vllm-rs and of SGLang's bench_serving."""

import math
from pathlib import Path
from typing import Any

from sweepfit.results.importers.fields import set_latency
from sweepfit.results.importers.proof import Request
from sweepfit.results.importers.run import SHARED_PREFIXES, TRACE, Run, prefix_share
from sweepfit.results.point import Point
from sweepfit.results.sweeps import e2e_ms

_LATENCIES = {"ttft": "ttft", "tpot": "tpot", "itl": "itl", "e2el": "e2e", "e2e_latency": "e2e"}
# Labels that people add with --metadata.
_LABELS = ("gpu", "gpu_count", "tp", "weight_dtype", "kv_dtype", "max_num_seqs", "engine", "engine_version")
_PREFIX_DATASETS = ("prefix_repetition", "generated-shared-prefix", "mooncake", "timed_trace")
_BINDING_SHARE = 0.85  # of a cap on requests in flight


def read(path: Path, records: list[Any]) -> list[Run]:
    return [to_run(record) for record in records]


def to_run(result: dict[str, Any]) -> Run:
    run = Run(_point(result))
    if lengths := result.get("output_lens"):
        errors = result.get("errors") or [None] * len(lengths)
        run.requests = [
            Request(length, error=error and str(error)) for length, error in zip(lengths, errors, strict=True)
        ]
    _add_load(run, result)
    if result.get("dataset_name") in _PREFIX_DATASETS:
        run.irregular = run.irregular or SHARED_PREFIXES
    run.cache_hit = prefix_share(float(result.get("random_prefix_len") or 0), run.point)
    if drafts := result.get("spec_decode_num_drafts"):
        run.spec_decode = f"tokens={max(1, round(result['spec_decode_draft_tokens'] / drafts))}"
    if probes := result.get("probe_completed"):
        run.remark = f"the server also answered {probes:g} probe requests"
    return run


def _point(result: dict[str, Any]) -> Point:
    done, backend, server = result["completed"], result.get("backend") or "", result.get("server_info") or {}
    sent = max(result.get("num_prompts") or len(result.get("errors") or ()), done + (result.get("failed") or 0))
    point = Point(
        source="sglang bench_serving" if "mean_e2e_latency_ms" in result else "vllm bench serve",
        model=result.get("model_id") or server.get("model_path"),
        gpu=result.get("gpu_name"),
        tp=result.get("tensor_parallel_size") or server.get("tp_size"),
        engine=next((name for name in ("vllm", "sglang", "tgi", "lmdeploy") if backend.startswith(name)), None),
        date=result.get("date"),
        num_requests=sent,
        succeeded=done,
        failed=sent - done if result.keys() & {"num_prompts", "failed", "errors"} else None,
        duration_s=result["duration"],
        req_s=result["request_throughput"],
        output_tok_s=result["output_throughput"],
        goodput_req_s=result.get("request_goodput") or result.get("request_goodput:"),
        input_tokens=result["total_input_tokens"] / done if done else None,
        output_tokens=result["total_output_tokens"] / done if done else None,
    )
    for theirs, ours in _LATENCIES.items():
        set_latency(point, ours, result, f"{{}}_{theirs}_ms")
    vars(point).update({name: result[name] for name in _LABELS if result.get(name)})
    return point


def _add_load(run: Run, result: dict[str, Any]) -> None:
    point, traced = run.point, result.get("request_rate") == "trace"
    rate, cap = 0 if traced else float(result.get("request_rate") or 0), int(result.get("max_concurrency") or 0)
    in_flight = (point.req_s or 0) * (e2e_ms(point) or 0) / 1000
    # With both a rate and a cap, the one that binds is the load.
    if 0 < rate < math.inf and not (cap and in_flight > _BINDING_SHARE * cap):
        point.load_mode, point.request_rate = "open", rate
        # The shape of the gamma distribution of the gaps: 1 is Poisson, which the model assumes.
        if (burstiness := float(result.get("burstiness") or 1)) < 1:
            run.irregular = f"requests came in bursts (burstiness {burstiness:g})"
        elif burstiness > 1:
            run.remark = f"requests came more evenly than at random (burstiness {burstiness:g})"
    elif cap or rate > 0 or point.num_requests == 1:
        point.load_mode, point.concurrency, run.users_assumed = "closed", cap or point.num_requests, not cap
    if result.get("ramp_up_strategy"):
        first, last = (str(result.get(f"ramp_up_{end}_rps", "?"))[:20] for end in ("start", "end"))
        run.own_schedule, run.irregular = True, f"the load was a ramp from {first} to {last} requests/s"
    elif traced:
        run.own_schedule, run.irregular = True, TRACE
