"""What a tool's file says of how the run was made, and logs that pass through a collector."""

import json
import math

import pytest

from sweepfit.api import InputError, check, fit
from tests.support import SAMPLES
from tests.support import tool_samples as tools
from tests.support.tool_samples import save

RAMP = SAMPLES / "faults/ramp.json"
BARE_CONSOLE = tools.VLLM_CONSOLE.partition("\n")[2]


def guidellm(strategy=(), **data):
    report = tools.guidellm() | {"config": {"spec": {"data": [data]}}}
    report["benchmarks"][0]["config"]["strategy"].update(strategy)
    return report


def aiperf(*phases, **dataset):
    phases = [{"concurrency": 4} | phase for phase in phases or [{}]]
    return tools.aiperf() | {"input_config": {"phases": phases, "datasets": [dataset]}}


def test_a_ramp_has_no_users_and_no_knee(cli):
    (point,) = json.loads(cli("check", RAMP, "--format", "json").stdout)
    (flag,) = point["flags"]
    assert (flag["code"], flag["severity"]) == ("irregular_load", "warning")
    assert "ramp from 2 to 20 requests/s" in flag["evidence"]
    assert (point["valid"], point["concurrency"], point["knee"]) == (True, None, None)


@pytest.mark.slow
def test_a_ramp_is_not_fitted(tmp_path):
    with pytest.raises(InputError, match="can be fitted"):
        fit(RAMP, gpu="H100", rate=7.5, out=tmp_path / "c.json")


@pytest.mark.parametrize(
    ("content", "words", "users"),
    [
        (tools.sglang_json() | {"request_rate": "trace"}, "trace", None),
        (tools.sglang_json() | {"dataset_name": "generated-shared-prefix"}, "shared a prefix", 4),
        (tools.vllm_json(request_rate=4, max_concurrency=None, burstiness=0.2), "bursts", None),
        (tools.vllm_json(max_concurrency=None, request_throughput=0.8), "not sent at once", None),
        ("Traffic ramp-up strategy: linear.\nWill increase RPS from 2 to 20 RPS\n" + BARE_CONSOLE, "2 to 20", None),
        ("Self timing is set, using the timestamps from the trace file.\n" + BARE_CONSOLE, "trace", None),
        (BARE_CONSOLE.replace("Successful", "Traffic request rate:    trace\nSuccessful"), "trace", None),
        ("Traffic request rate: 4.0\nBurstiness factor: 0.5 (Gamma distribution)\n" + BARE_CONSOLE, "bursts", None),
        (guidellm({"rampup_duration": 1.5}), "ramping", None),
        (guidellm({"type_": "trace"}), "trace", None),
        (guidellm(turns=3), "conversations", 4),
        (aiperf({"concurrency_ramp": {"duration": 9}}), "ramped", None),
        (aiperf({"type": "fixed_schedule"}), "trace", None),
        (aiperf({"type": "gamma", "rate": 4, "smoothness": 0.3}), "bursts", None),
        (aiperf({"cancellation": {"rate": 10}}), "cancelled", 4),
        (aiperf({}, {"concurrency": 8}), "2 phases", 4),
        (aiperf(turns={"mean": 3}), "conversations", 4),
    ],
)
def test_an_uneven_run_says_why(tmp_path, content, words, users):
    (point,) = check(save(tmp_path, "run", content))
    assert [(flag["code"], words in flag["evidence"]) for flag in point["flags"]] == [("irregular_load", True)]
    assert (point["valid"], point["concurrency"]) == (True, users)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("load: {stages: [{rate: 1}, {rate: 4}]}", "2 stages"),
        ("load: {type: trace_replay}", "trace"),
        ("data: {type: shared_prefix, shared_prefix: {enable_multi_turn_chat: true}}", "conversations"),
    ],
)
def test_an_uneven_run_of_inference_perf_says_why(tmp_path, config, words):
    save(tmp_path, "config.yaml", config)
    assert words in check(save(tmp_path, "summary.json", tools.inference_perf()))[0]["irregular_load"]


@pytest.mark.parametrize(
    ("content", "column", "value"),
    [
        (tools.VLLM_CONSOLE.replace("--model", "--random-prefix-len 60 --model"), "cache_hit", 0.6),
        (guidellm(turns=1, prefix_buckets=[{"prefix_tokens": 60}]), "cache_hit", 0.6),
        (aiperf(turns={"mean": 1}, prefix_prompts={"length": 60}), "cache_hit", 0.6),
        (tools.LLAMA_BENCH_MARKDOWN.replace("440", "140"), "cache_hit", 0.75),
        (tools.vllm_json(spec_decode_num_drafts=10, spec_decode_draft_tokens=30), "spec_decode", "tokens=3"),
        (BARE_CONSOLE.replace("Mean TPOT", "Drafts: 10\nDraft tokens: 30\nMean TPOT"), "spec_decode", "tokens=3"),
        (tools.vllm_json(burstiness=0.2), "concurrency", 4),  # it has no effect without a rate
        (tools.vllm_json(request_rate=4, max_concurrency=None, burstiness=5), "request_rate", 4),
        (aiperf({"kind": "warmup", "concurrency_ramp": 9}, {}), "concurrency", 4),
    ],
)
def test_a_setting_that_the_model_knows_becomes_a_label(tmp_path, content, column, value):
    point = check(save(tmp_path, "run", content))[-1]
    assert (point[column], point["valid"]) == (value, True)


def test_requests_are_not_taken_for_users_against_the_latencies(tmp_path):
    run = {name: value for name, value in json.loads(RAMP.read_text()).items() if "ramp" not in name}
    assert check(save(tmp_path, "r.json", run), concurrency=14)[0]["valid"]
    assert check(save(tmp_path, "r.json", run | {"request_rate": None}), rate=math.inf)[0]["concurrency"] is None
    assert (
        check(save(tmp_path, "r.json", tools.vllm_json(max_concurrency=None, request_rate=math.nan)))[0]["concurrency"]
        is None
    )


def test_a_log_with_timestamps():
    (point,) = check(SAMPLES / "faults/ts.log")
    assert (point["concurrency"], point["duration_s"], point["ttft_p99_ms"], point["valid"]) == (32, 96, 1072.7, True)


@pytest.mark.parametrize(
    "prefix",
    [
        "2026-10-01T10:00:00.123456789Z ",
        "[2026-10-01 10:00:00,123] ",
        "2026-10-01T10:00:00.1+02:00 stdout F ",
        "bench-1  | ",
        "[pod/bench-x7k/main] 2026-10-01T10:00:00Z ",
        "Bench\tRun the sweep\t2026-10-01T10:00:00.1234567Z ",
        "\x1b[36m(Worker pid=123, ip=10.0.0.1)\x1b[0m ",
    ],
)
@pytest.mark.parametrize(
    "text",
    [
        tools.VLLM_CONSOLE,
        tools.GUIDELLM_CONSOLE,
        tools.GUIDELLM_NEW_CONSOLE,
        tools.AIPERF_CONSOLE,
        tools.LLAMA_BENCH_MARKDOWN,
    ],
    ids=["vllm", "guidellm", "new guidellm", "aiperf", "llama-bench"],
)
def test_what_a_collector_puts_before_each_line_changes_nothing(tmp_path, prefix, text):
    plain = check(save(tmp_path, "run.log", text))
    assert check(save(tmp_path, "run.log", "".join(f"{prefix}{line}\n" for line in text.splitlines()))) == plain


@pytest.mark.parametrize(
    "prefix", ["INFO 10-01 10:00:00 [serve.py:12] ", "Oct 01 10:00:00 Host bench[12]: ", "0: ", "INFO "]
)
def test_vllms_figures_are_found_behind_any_prefix(tmp_path, prefix):
    plain = check(save(tmp_path, "run.log", tools.VLLM_CONSOLE))
    assert check(save(tmp_path, "run.log", prefix + tools.VLLM_CONSOLE.replace("\n", f"\n{prefix}"))) == plain
