"""A point: one deployment under one load, and what came of it. docs/results.md defines the figures."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from annotated_types import Interval

from sweepfit.configs.labels import LARGEST, Amount, Count, Fraction, Labels, Positive

Signed = Annotated[float, Interval(ge=-LARGEST, le=LARGEST)]
Severity = Literal["error", "warning"]
FlagCode = Literal[
    "nothing_measured", "failures", "missing_tokens", "concurrency_not_reached", "littles_law", "beyond_hardware",
    "client_lag", "server_pauses", "superlinear", "slow_level", "irregular_load", "few_samples", "drift", "cache_hits",
    "cache_misses", "prompt_length", "random_tokens", "preemption", "other_traffic", "server_counter", "client_busy",
    "outside_engine", "throttled", "overloaded", "collapse", "recovery", "latency_falls", "repeats_disagree",
    "requests_file", "cache_cliff", "buffered", "few_turns",
]  # fmt: skip


@dataclass(frozen=True)
class Flag:
    """One finding of the audit."""

    code: FlagCode
    severity: Severity  # an error makes the point invalid
    evidence: str
    cause: str
    advice: str


@dataclass(frozen=True)
class OutcomeCount:
    outcome: str
    count: Count
    example: str | None = None  # the error of one such request


@dataclass(kw_only=True)
class Point(Labels):
    """The fields are the columns of `points.parquet`, in order. A label that is repeated here stands in this place."""

    __pydantic_config__ = {"coerce_numbers_to_str": True}  # noqa: RUF012 (a version may be typed as a number)

    # The audit's verdict.
    valid: bool | None = None
    flags: list[Flag] | None = None

    # Speed, inside the window.
    output_tok_s: Amount | None = None
    request_tok_s: Amount | None = None  # of one request
    req_s: Amount | None = None
    goodput_req_s: Amount | None = None  # those that met the latency targets
    ttft_mean_ms: Amount | None = None
    ttft_p50_ms: Amount | None = None
    ttft_p95_ms: Amount | None = None
    ttft_p99_ms: Amount | None = None
    tpot_mean_ms: Amount | None = None
    tpot_p50_ms: Amount | None = None
    tpot_p95_ms: Amount | None = None
    tpot_p99_ms: Amount | None = None
    itl_mean_ms: Amount | None = None
    itl_p50_ms: Amount | None = None
    itl_p95_ms: Amount | None = None
    itl_p99_ms: Amount | None = None
    e2e_mean_ms: Amount | None = None
    e2e_p50_ms: Amount | None = None
    e2e_p95_ms: Amount | None = None
    e2e_p99_ms: Amount | None = None
    # The ends of 95% confidence intervals.
    output_tok_s_lo: Signed | None = None
    output_tok_s_hi: Amount | None = None
    tpot_mean_ms_lo: Signed | None = None
    tpot_mean_ms_hi: Amount | None = None
    ttft_mean_ms_lo: Signed | None = None
    ttft_mean_ms_hi: Amount | None = None
    ttft_samples: Count | None = None  # requests whose first token came in the window
    e2e_samples: Count | None = None  # those sent in the window before any that was left unfinished
    latency_basis: str | None = None  # measured, derived or little

    # How the requests ended.
    num_requests: Count | None = None
    succeeded: Count | None = None
    unfinished: Count | None = None  # healthy when the window closed
    failed: Count | None = None  # timeouts and errors
    timeouts: Count | None = None
    errors: Count | None = None
    reconnects: Count | None = None  # sent again as an idle connection had closed: no failures
    success_rate: Fraction | None = None
    outcomes: list[OutcomeCount] | None = None

    # The client's evidence for the audit.
    duration_s: Amount | None = None  # of the window
    warmup_s: Amount | None = None  # before it
    mean_in_flight: Amount | None = None  # open requests, averaged over time
    client_lag_ms: Amount | None = None  # the mean hold-up of its event loop, or of its sends
    client_cpu_share: Amount | None = None  # of one core
    pause_share: Fraction | None = None  # of the window, in which the whole server was silent
    longest_pause_ms: Amount | None = None
    throughput_drift: Signed | None = None  # the window's second half over its first, less one
    ttft_drift: Signed | None = None
    input_tokens_measured: Amount | None = None
    cache_hit_measured: Fraction | None = None
    tokens_each_s: list[Amount] | None = None

    # The server's and the GPU's.
    client_output_tokens: Count | None = None  # over the whole level, to set against the server's count
    server_output_tokens: Count | None = None
    preemptions: Count | None = None
    server_restarted: bool | None = None
    engine_running: Amount | None = None  # requests, on average
    engine_waiting: Amount | None = None
    kv_usage: Fraction | None = None
    api_cpu_share: Amount | None = None
    power_w: Amount | None = None  # of all the GPUs in use
    joules_per_token: Amount | None = None
    gpu_memory_gib: Amount | None = None  # the most that one GPU held
    throttled_share: Fraction | None = None  # of the samples, under a power or heat limit

    # How it was measured.
    point_id: str | None = None
    sweep_id: str | None = None
    source: str | None = None
    origin: str | None = None  # the file that it was imported from
    date: str | None = None
    client_version: str | None = None
    workload: str | None = None
    command: str | None = None
    note: str | None = None
    seed: Annotated[int, Interval(ge=-(2**63), lt=2**63)] | None = None
    format_version: Count | None = None
    engine_crashed: bool | None = None  # during this level, so a campaign measures it again

    # Conversations.
    turns: Positive | None = None
    system_tokens: Count | None = None
    turn_tokens: Amount | None = None
    think_s: Amount | None = None
    kv_offload_gib: Amount | None = None
    routing: str | None = None
    outgrew_context: Count | None = None  # conversations that were ended for that, in the window

    # Production.
    replica: str | None = None  # the server whose metrics these are
    served_name: str | None = None  # the model, as that server calls it
    server_settings: str | None = None  # a digest of those that its metrics reveal
    unsteady: str | None = None  # why the window is not one steady load: see results/production/rules.py
    input_spread: Amount | None = None
    output_spread: Amount | None = None

    # What a campaign found as it started the engine.
    gpu_driver: str | None = None
    attention_backend: str | None = None
    engine_settings: str | None = None  # JSON: prefix caching, CUDA graphs, other kernels

    # Separate pools, and several machines.
    prefill_gpus: Count | None = None
    decode_gpus: Count | None = None
    prefill_tp: Count | None = None
    prefill_ep: Count | None = None
    network_gb_s: Amount | None = None

    # Which server it was, and what lay between.
    run_label: str | None = None
    server_url: str | None = None  # without what may be a key
    server_id: str | None = None  # the same only for one start of one server
    first_burst_chunks: Amount | None = None  # that came in one piece with a request's first token: the median

    def flagged(self, *codes: FlagCode) -> bool:
        return any(flag.code in codes for flag in self.flags or ())

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        """From values that have the columns' types already, as Parquet's do."""
        extra = {name: value for name, value in row.items() if name not in COLUMNS}
        point = cls(**{name: value for name, value in row.items() if name in COLUMNS}, extra=extra)
        point.flags = row.get("flags") and [Flag(**flag) for flag in row["flags"]]
        point.outcomes = row.get("outcomes") and [OutcomeCount(**count) for count in row["outcomes"]]
        return point

    def as_row(self) -> dict[str, Any]:
        """Every column, in order, as plain values."""
        row = COLUMNS | vars(self)  # our values, in the order of its keys
        row.update(row.pop("extra"))
        for name in ("flags", "outcomes"):
            row[name] = row[name] and [dict(vars(item)) for item in row[name]]
        return row


_STATISTICS_MS = ("_mean_ms", "_p50_ms", "_p95_ms", "_p99_ms")
_LABELS = {name: kind for name, kind in Labels.__annotations__.items() if name not in (*Point.__annotations__, "extra")}
# Each column's name and type.
COLUMNS: dict[str, Any] = _LABELS | Point.__annotations__
SPEEDS = ("output_tok_s", "req_s", "request_tok_s", *(name for name in COLUMNS if name.endswith(_STATISTICS_MS)))
