"""The closed list of flags: for each, its severity, the likely cause and what to try."""

from collections.abc import Iterable

from sweepfit.results.point import Flag, FlagCode, Severity

FLAGS: dict[FlagCode, tuple[Severity, str, str]] = {
    "nothing_measured": (
        "error",
        "no request gave a usable answer, or the window was shorter than the wait for a first token",
        "read the server's log; if it was only slow, use a longer --duration or fewer users",
    ),
    "failures": (
        "error",
        "the server dropped work, which makes the rest look faster than it is",
        "read the server's log; lower the load or --max-num-seqs, or raise the timeout",
    ),
    "missing_tokens": (
        "error",
        "requests that were cut short or came back empty were counted as successes",
        "send ignore_eos, check --max-model-len, and measure with a client that checks each stream",
    ),
    "concurrency_not_reached": (
        "error",
        "the client stalled, or had too few connections or requests, so the server saw fewer users than stated",
        "lift the client's connection limit and `ulimit -n`, give it a core of its own, and send more requests",
    ),
    "littles_law": (
        "error",
        "throughput and latency describe different requests: dropped work, a stall, or a column in the wrong unit",
        "check the units, and measure again with a longer window",
    ),
    "beyond_hardware": (
        "error",
        "tokens were counted that were not generated, or the model, GPU, GPU count or precision is mislabelled",
        "check the labels (--gpu, --tp, --weight-dtype), and look for empty or cut responses",
    ),
    "client_lag": (
        "error",
        "the client could not keep up, so its own delays are in the latencies",
        "give the client idle cores or a machine of its own",
    ),
    "server_pauses": (
        "error",
        "the whole server froze, as it does while it compiles kernels; this says nothing of the GPU",
        "warm up for longer (--warmup), look for compilation in the server's log, and measure again",
    ),
    "superlinear": (
        "error",
        "the server probably dropped or cut requests that were counted as done; or the lower level ran cold",
        "check the output lengths and the server's log, and measure both levels again",
    ),
    "slow_level": (
        "error",
        "this level was probably slow, as after a cold start, and the next one is right",
        "measure it again, with a longer --warmup",
    ),
    "irregular_load": (
        "warning",
        "the run was not one even load of independent requests, so its figures hold for that traffic alone",
        "`fit` needs a fixed rate or number of users; if the file only lacks its load, give --concurrency or --rate",
    ),
    "buffered": (
        "error",
        "a gateway, or the server's tool parser, holds the stream back, so TTFT reads too long and TPOT too short",
        "measure the server directly, or turn off the gateway's buffering (nginx: proxy_buffering off)",
    ),
    "few_turns": (
        "warning",
        "a few random pauses set the throughput, so `fit` leaves this level out",
        "use a longer --duration, or more users",
    ),
    "drift": (
        "warning",
        "the server had not settled: it was warming up or throttling, or a queue was growing",
        "use a longer --warmup and --duration",
    ),
    "cache_hits": (
        "warning",
        "prompts were repeated, so the server skipped prefill work",
        "use new prompts or another --seed, or serve with --no-enable-prefix-caching",
    ),
    "cache_misses": (
        "warning",
        "prefix caching is off, the prefix was evicted, or it is shorter than a cache block",
        "serve with --enable-prefix-caching, and use a longer prompt or fewer users",
    ),
    "prompt_length": (
        "warning",
        "a chat template or another tokenizer changed the prompt, or the server truncated it",
        "use --endpoint completions for exact lengths, and check --max-model-len",
    ),
    "random_tokens": (
        "warning",
        "random tokens pick other experts than real text does, and their drafts are accepted at another rate",
        "confirm a level or two with your own --prompts",
    ),
    "preemption": (
        "warning",
        "the KV cache was full, so requests were evicted and computed again",
        "lower --max-num-seqs, or raise --gpu-memory-utilization, or use --kv-cache-dtype fp8",
    ),
    "other_traffic": (
        "warning",
        "someone else was using the server, so it looks slower than it is",
        "measure again when the server is yours alone",
    ),
    "server_counter": (
        "warning",
        "the server restarted, or /metrics comes from one replica of several",
        "read the server's log, and point --url at a single server",
    ),
    "client_busy": (
        "warning",
        "the client was near its own limit, which lengthens TTFT first",
        "give the client idle cores or a machine of its own",
    ),
    "outside_engine": (
        "warning",
        "the server's API process, or a proxy before it, is probably the limit, and not the GPU",
        "serve with a higher --api-server-count or --stream-interval",
    ),
    "throttled": (
        "warning",
        "the GPU lowered its clock because of heat or its power limit",
        "check cooling and the power limit; another machine may be faster",
    ),
    "overloaded": (
        "warning",
        "requests arrived faster than the server finished them, so latency depends on how long the run was",
        "read this point as the server's capacity, and use a lower --rate for latencies",
    ),
    "collapse": (
        "warning",
        "past its limit the server wastes work: preemption, pauses, or a saturated API process",
        "cap the load at the peak, with --max-num-seqs or in the router",
    ),
    "cache_cliff": (
        "warning",
        "the measurement is sound: the conversations no longer fit in the KV cache, so turns read their history anew",
        "keep to fewer users a replica, or add cache with --kv-cache-dtype fp8 or --kv-offloading-size",
    ),
    "recovery": (
        "warning",
        "a saturated server does not speed up: work was dropped here, or the levels below were disturbed",
        "measure this level and the one below again",
    ),
    "latency_falls": (
        "warning",
        "requests ended early or hit a cache here, or the lower level ran cold",
        "compare the output lengths, and measure both levels again",
    ),
    "repeats_disagree": (
        "warning",
        "the machine is shared or was still warming up, or the runs differ in a setting that is not recorded",
        "measure more --repeats with a longer --duration, or label the runs apart",
    ),
    "requests_file": (
        "warning",
        "the file was deleted, or copied in part; the point's own figures are not affected",
        "copy the file again or measure into a new --out, if you need each request's record",
    ),
}

_LOG = "read the server's log"
# What to try, by the outcome of the failed requests.
OUTCOME_ADVICE = {
    "empty": f"{_LOG} for a crash or a full KV cache, and lower --max-num-seqs",
    "error_event": f"{_LOG}; if it ran out of memory, lower --max-num-seqs or --gpu-memory-utilization",
    "cut": f"{_LOG} for a crash, and raise the timeout of any proxy before it",
    "dropped": f"{_LOG} for a crash, and raise the timeout of any proxy before it",
    "aborted": f"{_LOG} for a shutdown or a full KV cache, and lower --max-num-seqs",
    "clipped": "raise --max-model-len or the server's cap on new tokens, or ask for fewer tokens",
    "short": "use a server that honours ignore_eos, or prompts that draw long answers",
    "overrun": "check that the server honours max_tokens",
    "unproven": "use a server that honours stream_options.include_usage",
    "malformed": "check that the URL speaks OpenAI's API, and that no proxy rewrites the stream",
    "refused": "lower the load, or raise the server's or the gateway's limit on requests",
    "http_error": f"{_LOG}; for a 400, compare the lengths with --max-model-len",
    "unreachable": f"{_LOG} to see whether it died, and check `ulimit -n` on both sides",
    "stalled": f"{_LOG} for a hang or for preemption; lower --max-num-seqs, or raise the stall limit",
    "timeout": "lower the load, or raise the timeout",
}


def flag(code: FlagCode, evidence: str, severity: Severity | None = None) -> Flag:
    usual_severity, cause, advice = FLAGS[code]
    return Flag(code, severity or usual_severity, evidence, cause, advice)


def has_error(flags: Iterable[Flag] | None) -> bool:
    return any(one.severity == "error" for one in flags or ())
