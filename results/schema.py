"""The columns of `points.parquet` and `requests/`. docs/results.md explains each."""

from typing import Any

import pyarrow as pa

FORMAT_VERSION = 1

Point = Any  # TRANSITION: the record is sweepfit.results.point.Point

# `unfinished` was healthy when the window closed. Every other outcome but `ok` is a failure.
TIMEOUTS = ("stalled", "timeout")
FAILURES = {
    "empty": "the server answered 200 and sent no tokens",
    "error_event": "the stream carried an error event",
    "cut": "the stream ended before its finish reason or [DONE]",
    "dropped": "the connection closed in mid-stream",
    "aborted": "the server aborted the request",
    "clipped": "the output was cut off at a length limit below the one asked",
    "short": "the model stopped before the length asked",
    "overrun": "the server sent more tokens than were asked",
    "unproven": "the server sent no token count, and the chunks do not prove the length",
    "malformed": "the response was not a valid event stream",
    "refused": "the server refused the request as too busy (429 or 503)",
    "http_error": "the server answered with an HTTP error",
    "unreachable": "no connection could be made",
    "stalled": "the stream went silent for longer than the stall limit",
    "timeout": "the request ran past its time limit",
}

LATENCIES = ("ttft", "tpot", "itl", "e2e")
PERCENTILES = (50, 95, 99)
# These have a 95% confidence interval, in `<name>_lo` and `<name>_hi`.
WITH_INTERVAL = ("output_tok_s", "tpot_mean_ms", "ttft_mean_ms")

FLAG = pa.struct([(name, pa.string()) for name in ("code", "severity", "evidence", "cause", "advice")])


def _columns(kind: pa.DataType, names: str) -> list[tuple[str, pa.DataType]]:
    return [(name, kind) for name in names.split()]


POINTS = pa.schema(
    [
        # The deployment.
        *_columns(pa.string(), "model gpu weight_dtype kv_dtype spec_decode engine engine_version engine_flags"),
        *_columns(
            pa.int64(), "gpu_count tp pp ep dp max_num_seqs max_num_batched_tokens max_model_len kv_cache_tokens"
        ),
        ("random_weights", pa.bool_()),
        ("usd_per_gpu_hour", pa.float64()),
        # The load.
        *_columns(pa.string(), "load_mode endpoint prompt_source"),
        *_columns(pa.float64(), "input_tokens output_tokens cache_hit request_rate"),
        *_columns(pa.int64(), "concurrency repeat"),
        # The verdict.
        ("valid", pa.bool_()),
        ("flags", pa.list_(FLAG)),
        # Speed.
        *_columns(pa.float64(), "output_tok_s request_tok_s req_s goodput_req_s"),
        *[
            (f"{name}_{stat}_ms", pa.float64())
            for name in LATENCIES
            for stat in ("mean", *(f"p{p}" for p in PERCENTILES))
        ],
        *[(f"{name}_{end}", pa.float64()) for name in WITH_INTERVAL for end in ("lo", "hi")],
        *_columns(pa.int64(), "ttft_samples e2e_samples"),
        ("latency_basis", pa.string()),
        # Outcomes.
        *_columns(pa.int64(), "num_requests succeeded unfinished failed timeouts errors reconnects"),
        ("success_rate", pa.float64()),
        ("outcomes", pa.list_(pa.struct([("outcome", pa.string()), ("count", pa.int64()), ("example", pa.string())]))),
        # The client's evidence for the audit.
        *_columns(pa.float64(), "duration_s warmup_s mean_in_flight client_lag_ms client_cpu_share"),
        *_columns(pa.float64(), "pause_share longest_pause_ms throughput_drift ttft_drift"),
        *_columns(pa.float64(), "input_tokens_measured cache_hit_measured"),
        ("tokens_each_s", pa.list_(pa.float64())),
        # The server's and the GPU's.
        *_columns(pa.int64(), "client_output_tokens server_output_tokens preemptions"),
        ("server_restarted", pa.bool_()),
        *_columns(pa.float64(), "engine_running engine_waiting kv_usage api_cpu_share"),
        *_columns(pa.float64(), "power_w joules_per_token gpu_memory_gib throttled_share"),
        # How it was measured.
        *_columns(pa.string(), "point_id sweep_id source origin date client_version workload command note"),
        *_columns(pa.int64(), "seed format_version"),
    ]
)

# Times are seconds since the level began; the point's window opens at its `warmup_s`.
REQUESTS = pa.schema(
    [
        ("point_id", pa.string()),
        *_columns(pa.int64(), "concurrency request"),
        *_columns(pa.string(), "outcome error finish_reason"),
        *_columns(pa.float64(), "scheduled_s sent_s first_token_s last_token_s end_s"),
        *_columns(pa.int64(), "http_status asked_input_tokens asked_output_tokens"),
        *_columns(pa.int64(), "input_tokens output_tokens cached_tokens"),
        *_columns(pa.bool_(), "part_way reconnected"),
        ("chunk_times_s", pa.list_(pa.float64())),
        ("chunk_tokens", pa.list_(pa.int32())),
    ]
)
