"""Made-up files in other tools' formats. All tell of one run: 4 users, 8 requests in 2 s, 100 tokens in and 10 out."""

import json

RUN = {
    "output_tok_s": 40,
    "req_s": 4,
    "ttft_mean_ms": 100,
    "tpot_mean_ms": 100,
    "input_tokens": 100,
    "output_tokens": 10,
}
WHOLE = (10,) * 8


def vllm_json(lengths=WHOLE, **changes):
    run = {"model_id": "org/m", "num_prompts": 8, "request_rate": "inf", "max_concurrency": 4, "duration": 2.0}
    run |= {"completed": 8, "total_input_tokens": 800, "total_output_tokens": sum(lengths), "request_throughput": 4.0}
    run |= {"output_throughput": sum(lengths) / 2, "mean_ttft_ms": 100.0, "mean_tpot_ms": 100.0}
    return run | {"output_lens": list(lengths), "errors": [""] * 8} | changes


def sglang_json():
    run = vllm_json(backend="sglang", request_rate=float("inf"), mean_e2e_latency_ms=1000.0, concurrency=3.9)
    return {name: value for name, value in run.items() if name not in ("num_prompts", "model_id")}


VLLM_CONSOLE = """\
$ vllm bench serve --model org/m --num-prompts 8 --max-concurrency 4
============ Serving Benchmark Result ============
Successful requests:                     8
Benchmark duration (s):                  2.00
Total input tokens:                      800
Total generated tokens:                  80
Request throughput (req/s):              4.00
Output token throughput (tok/s):         40.00
---------------Time to First Token----------------
Mean TTFT (ms):                          100.00
-----Time per Output Token (excl. 1st token)------
Mean TPOT (ms):                          100.00
==================================================
"""


def guidellm(lengths=WHOLE):
    means = {"requests_per_second": 4, "output_tokens_per_second": sum(lengths) / 2, "request_concurrency": 4}
    means |= {"prompt_token_count": 100, "output_token_count": sum(lengths) / 8, "request_latency": 1}
    means |= {"time_to_first_token_ms": 100, "inter_token_latency_ms": 100, "time_per_output_token_ms": 111}
    metrics = {
        name: {kind: {"mean": v, "percentiles": {}} for kind in ("successful", "total")} for name, v in means.items()
    }
    metrics["request_totals"] = {"successful": 8, "errored": 0, "incomplete": 0, "total": 8}
    sent = json.dumps({"body": {"max_tokens": 10, "ignore_eos": True}})
    config = {"strategy": {"type_": "concurrent", "streams": 4}, "backend": {"model": "org/m", "api_key": "SECRET"}}
    requests = {"successful": [{"request_args": sent, "output_tokens": length} for length in lengths]}
    return {"benchmarks": [{"config": config, "metrics": metrics, "requests": requests, "duration": 2}]}


GUIDELLM_CONSOLE = """\
Benchmarks Info:
concurrent@4| 10:00:00| 10:00:02| 2.0| 8| 0| 0| 100.0|
0.0| 0.0| 10.0| 0.0| 0.0| 800| 0| 0| 80| 0| 0
=====
Benchmarks Stats:
Metadata | Request Stats || Out Tok/sec| Tot Tok/sec| Req Latency
(sec) ||| TTFT (ms) ||| ITL (ms) ||| TPOT (ms) ||
Benchmark| Per Second| Concurrency| mean| mean| mean| median|
p99| mean| median| p99| mean| median| p99| mean| median| p99
concurrent@4| 4.00| 4.00| 40.0| 440.0| 1.00| 1.00|
1.00| 100.0| 100.0| 100.0| 100.0| 100.0| 100.0| 90.0| 90.0| 90.0
=====
"""


GUIDELLM_NEW_CONSOLE = """\
Run Summary Info
| Benchmark    | Timings | Requests       ||| Input Tokens | Output Tokens |
| Strategy     | Dur     | Comp | Inc | Err | Comp         | Comp          |
|              | Sec     | Tot  | Tot | Tot | Tot          | Tot           |
|--------------|---------|------|-----|-----|--------------|---------------|
| concurrent@4 | 2.0     | 8    | 0   | 0   | 800.0        | 80.0          |

Request Latency Statistics
| Benchmark    | TTFT                || ITL   | TPOT |
| Strategy     | ms                  || ms    | ms   |
|              | Mean        | p95    | Mean  | Mean |
| concurrent@4 | 100.0 ± 2.0 | 104.0* | 100.0 | 90.0 |

Server Throughput Statistics
| Benchmark    | Input Tokens | Output Tokens |
| Strategy     | Per Sec      | Per Sec       |
|              | Mean                        ||
| concurrent@4 | 400.0        | 40.0          |
"""
AIPERF_CONSOLE = """\
┃                   Metric ┃      avg ┃      p99 ┃
│      Time to First Token │   100.00 │   100.00 │
│                     (ms) │          │          │
│     Request Latency (ms) │ 1,000.00 │ 1,000.00 │
│ Inter Token Latency (ms) │   100.00 │   100.00 │
│   Output Sequence Length │    10.00 │    10.00 │
│    Input Sequence Length │   100.00 │   100.00 │
│  Output Token Throughput │    40.00 │      N/A │
│       Request Throughput │     4.00 │      N/A │
"""


def aiperf(lengths=WHOLE):
    means = {"request_throughput": 4, "output_token_throughput": sum(lengths) / 2, "request_count": 8}
    means |= {"input_sequence_length": 100, "output_sequence_length": sum(lengths) / 8}
    times = {"request_latency": 1000, "time_to_first_token": 100, "inter_token_latency": 100}
    config = {"endpoint": {"model_names": ["org/m"], "extra": {"ignore_eos": True}}, "loadgen": {"concurrency": 4}}
    return {name: {"avg": v, "unit": "ms" if name in times else ""} for name, v in (means | times).items()} | {
        "input_config": config
    }


def aiperf_lines(lengths=WHOLE):
    def line(index, length):
        values = {
            "output_sequence_length": length,
            "input_sequence_length": 100,
            "osl_mismatch_diff_pct": 10 * length - 100,
        }
        times = {"request_latency": 1000, "time_to_first_token": 100, "inter_token_latency": 100}
        metrics = {name: {"value": v, "unit": "ms" if name in times else ""} for name, v in (values | times).items()}
        return {
            "metadata": {"request_start_ns": index // 4 * 10**9, "request_end_ns": (index // 4 + 1) * 10**9},
            "metrics": metrics,
        }

    return "".join(json.dumps(line(index, length)) + "\n" for index, length in enumerate(lengths))


GENAI_PERF_CSV = """\
Metric,avg,p99
Time To First Token (ns),"100,000,000","100,000,000"
Inter Token Latency (ms),100.00,100.00
Inter Token Latency (error-adjusted) (ms),inf,inf
Request Latency (ms),"1,000.00","1,000.00"
Output Sequence Length,10.00,10.00
Input Sequence Length,100.00,100.00

Metric,Value
Output Token Throughput (per sec),40.00
Request Throughput (per sec),4.00
"""


def inference_perf(lengths=WHOLE):
    times = {
        "request_latency": {"mean": 1},
        "time_to_first_token": {"mean": 0.1},
        "time_per_output_token": {"mean": 0.1},
    }
    good = {"count": 8, "latency": times, "prompt_len": {"mean": 100}, "output_len": {"mean": sum(lengths) / 8}}
    good["throughput"] = {"requests_per_sec": 4, "output_tokens_per_sec": sum(lengths) / 2}
    return {"successes": good, "failures": {"count": 0}}


def inference_perf_requests(lengths=WHOLE, ending='data: {"finish_reason":"length"}\n\ndata: [DONE]\n\n'):
    sent = json.dumps({"model": "org/m", "max_tokens": 10, "ignore_eos": True, "stream": True})
    return [
        {"start_time": i // 4, "end_time": i // 4 + 1, "request": sent, "response": ending, "error": None}
        | {
            "info": {
                "input_tokens": 100,
                "output_tokens": n,
                "output_token_times": [i // 4 + (k + 1) / 10 for k in range(n)],
            }
        }
        for i, n in enumerate(lengths)
    ]


def llmperf():
    results = {"num_requests_started": 8, "number_errors": 0, "number_input_tokens_mean": 100, "ttft_s_mean": 0.1}
    results |= {"number_output_tokens_mean": 10, "mean_output_throughput_token_per_s": 40}
    results |= {"num_completed_requests_per_min": 240, "end_to_end_latency_s_mean": 1}
    return {"model": "org/m", "num_concurrent_requests": 4} | {f"results_{name}": v for name, v in results.items()}


LLMPERF_CSV = """\
,4
concurrency,4.0
mean_input_token_length,100
mean_output_token_length,10
first-time-to-token_mean_in_ms_(ttft),100
throughput_token_per_s_(token/sec),40
requests_per_minute_(qpm),240
"""


def inferencemax():
    run = {"hw": "h200", "tp": 2, "conc": 4, "model": "org/m", "framework": "vllm", "precision": "fp8"}
    return [run | {"tput_per_gpu": 220, "output_tput_per_gpu": 20, "mean_ttft": 0.1, "mean_tpot": 0.1, "mean_e2el": 1}]


def gpu_conc():
    level = {"concurrency": 4, "model": "org/m", "gpu_info": {"model": "H100"}, "test_config": {"input_tokens": 100}}
    level |= {"total_requests_sent": 8, "successful_requests": 8, "failed_requests": 0, "test_duration_seconds": 2}
    level |= {"system_output_throughput": 40, "requests_per_second": 4, "average_latency_per_request": 1000}
    level |= {"average_ttft": 100, "error_summary": {"timeout_errors": 0}}
    return {"test_info": {"config": {"api_key": "SECRET"}}, "results": [level]}


HANDMADE_CSV = """\
Max Concurrency;ISL;OSL;Output Token Throughput (tok/s);Requests/s;Mean TTFT (s);TPOT (ms)
4;100;10;40,0;4;0,1;100
"""


def llama_bench():
    run = {"model_filename": "/m/tiny.Q4_K_M.gguf", "model_type": "llama 1B Q4_K - Medium", "model_size": 2**30}
    run |= {"model_n_params": 10**9, "n_gpu_layers": 99, "gpu_info": "RTX 4090", "n_depth": 512}
    return [run | {"n_prompt": 512, "n_gen": 0, "avg_ts": 2048.0}, run | {"n_prompt": 0, "n_gen": 128, "avg_ts": 50.0}]


LLAMA_BENCH_MARKDOWN = """\
  Device 0: RTX 4090, compute capability 8.9
| model                  |     size | params | ngl |         test |            t/s |
| ---------------------- | -------: | -----: | --: | -----------: | -------------: |
| llama 1B Q4_K - Medium | 1.00 GiB | 1.00 B |  99 | pp512 @ d512 | 2048.00 ± 1.00 |
| llama 1B Q4_K - Medium | 1.00 GiB | 1.00 B |  99 | tg128 @ d512 |   50.00 ± 0.10 |

|  PP | TG | B | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s |   T s |  S t/s |
|-----|----|---|------|--------|----------|--------|----------|-------|--------|
| 100 | 10 | 4 |  440 |  0.100 |  4000.00 |  0.400 |   100.00 | 0.500 | 880.00 |
"""

# A file's name, its content, and the columns of RUN that its format lacks.
SAMPLES = {
    "vllm.json": (vllm_json(), ()),
    "sglang.jsonl": (sglang_json(), ()),
    "vllm.txt": (VLLM_CONSOLE, ()),
    "guidellm.json": (guidellm(), ()),
    "guidellm.txt": (GUIDELLM_CONSOLE, ()),
    "guidellm_new.txt": (GUIDELLM_NEW_CONSOLE, ("req_s",)),
    "aiperf.txt": (AIPERF_CONSOLE, ()),
    "aiperf.json": (aiperf(), ()),
    "aiperf.jsonl": (aiperf_lines(), ()),
    "genai_perf.csv": (GENAI_PERF_CSV, ()),
    "summary.json": (inference_perf(), ()),
    "requests.json": (inference_perf_requests(), ()),
    "llmperf.json": (llmperf(), ()),
    "llmperf.csv": (LLMPERF_CSV, ("tpot_mean_ms",)),
    "inferencemax.json": (inferencemax(), ("req_s",)),
    "gpu_conc.json": (gpu_conc(), ("tpot_mean_ms",)),
    "handmade.csv": (HANDMADE_CSV, ()),
}


def save(folder, name, content):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder / name
