import csv
import json
import shlex

import pytest

from sweepfit.api import InputError, fit, memory, size
from sweepfit.configs.prices import load_prices
from sweepfit.predict.answer import answers, means
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.load import Load
from tests.support.predicting import deployment

CHAT = {"rate": 25, "input_tokens": 2500, "output_tokens": 300, "cache_hit": 0.7}
LLAMA = {"model": "Llama-3.1-8B", "gpu": "h100", "input_tokens": 1000, "output_tokens": 300}
DEFAULT_CAPS = {"max_num_seqs": 1024, "max_num_batched_tokens": 8192}
TARGETS = {"ttft_target_ms": 500, "tpot_target_ms": 15}


def replica(answer):
    return deployment("Llama-3.1-8B", "h100", tp=answer["tp"], **answer.get("settings", {}))


def test_the_worked_arithmetic(cli):
    flags = "size --rate 25 --input-tokens 2500 --output-tokens 300 --cache-hit 0.7 --tokens-per-gpu-s 18000"
    answer = json.loads(cli(*flags.split(), "--format", "json").stdout)
    assert (answer["effective_tokens_per_request"], answer["demand"]["effective_tok_s"]) == (1050, 26_250)
    assert (answer["gpus"], answer["cache_saves_gpus"]) == (2, 2)
    assert size(**CHAT | {"cache_hit": 1}, tokens_per_gpu_s=18_000)["effective_tokens_per_request"] == 300
    assert size(tokens_per_month="1T", tokens_per_gpu_s=1000, utilization=0.5)["gpus"] == 772
    assert size(**CHAT, tokens_per_gpu_s=26_250 / 3)["gpus"] == 3


def test_a_share_may_be_a_percentage():
    assert size(tokens_per_month="1T", tokens_per_gpu_s=1000, utilization="50%")["gpus"] == 772
    assert size(**CHAT | {"cache_hit": "70%"}, tokens_per_gpu_s=1)["effective_tokens_per_request"] == 1050
    with pytest.raises(InputError, match="cache_hit should be at most 1"):
        size(**CHAT | {"cache_hit": "170%"}, tokens_per_gpu_s=1)


def test_counts_and_shares_are_typed_alike_in_every_flag(cli):
    flags = "size --model 8B --gpu h100 --tp 1 --rate 1K --input-tokens 2K --output-tokens 0.1K --max-num-seqs 1K"
    more = "--ttft-target-ms 1K --spares 1K --spec-decode mtp --acceptance 80% --format json"
    asked = {"rate": 1000, "input_tokens": 2000, "output_tokens": 100, "max_num_seqs": 1000, "ttft_target_ms": 1000}
    expected = size(model="8B", gpu="h100", tp=1, spares=1000, spec_decode="acceptance=0.8", **asked)
    assert json.loads(cli(*flags.split(), *more.split()).stdout) == expected


@pytest.mark.slow
def test_any_percentile_that_the_simulation_resolves():
    asked = LLAMA | DEFAULT_CAPS | {"rate": 2000, "tp": 1, "ttft_target_ms": 150}
    found = [size(**asked, percentile=percentile) for percentile in (50, "90", "p95", "99%", 99.9)]
    assert [answer["operating_point"]["percentile"] for answer in found] == [50, 90, 95, 99, 99.9]
    gpus = [answer["gpus"] for answer in found]
    assert gpus == sorted(set(gpus))


@pytest.mark.parametrize("percentile", [0.95, 100, "p99.99"])
def test_a_percentile_out_of_reach_is_told_the_limit(percentile):
    with pytest.raises(InputError, match=r"from 1 to 99\.9"):
        size(**LLAMA, rate=1, percentile=percentile)


@pytest.mark.parametrize(
    ("flags", "ignored"),
    [
        ("--model 8B --kv-dtype fp8 --percentile 99", ["model", "kv_dtype", "percentile"]),
        ("--calibration c.json --draft-model mtp", ["draft_model", "calibration"]),
        ("--draft-tokens 2", ["draft_tokens"]),
        ("--prices prices.csv --gpu h100", ["prices"]),
        ("--prices prices.csv --gpu h200 --usd-per-gpu-hour 2", ["prices"]),
        ("--prices prices.csv --gpu h200 --model 8B --kv-dtype fp8", []),
    ],
)
def test_an_option_with_no_effect_is_named(cli, tmp_path, flags, ignored):
    (tmp_path / "prices.csv").write_text("gpu,usd_per_gpu_hour\nh200,1\n")
    warnings = cli("size", "--tokens-per-day", "1B", "--tokens-per-gpu-s", 900, *flags.split()).stderr.splitlines()
    assert [warning.split()[1] for warning in warnings] == ignored


def test_a_quantised_copy_has_the_context_of_its_model():
    assert size(model="Qwen3-32B", rate=1, input_tokens=50_000, output_tokens=10)["limit"] == "context"


def test_peak_spares_whole_replicas_and_cost():
    answer = size(**CHAT, tokens_per_gpu_s=1000, peak_to_mean=2, spares=1, tp=4, gpu="h100", usd_per_gpu_hour=2)
    assert (answer["replicas"], answer["gpus"], answer["usd_per_month"]) == (15, 60, 60 * 2 * 720)
    assert answer["usd_per_million_tokens"] == pytest.approx(120 / (25 * 2800 * 3600) * 1e6)
    assert answer["usd_per_million_output_tokens"] == pytest.approx(120 / (25 * 300 * 3600) * 1e6)
    assert answer["tok_s_per_usd_hour"] == pytest.approx(25 * 2800 / 120)
    assert answer["tokens_per_joule"] == pytest.approx(25 * 2800 / (60 * 700))


def test_what_tokens_count():
    asked = {"tokens_per_day": 86_400 * 2800, "input_tokens": 2500, "output_tokens": 300, "tokens_per_gpu_s": 100}
    assert size(**asked)["demand"]["req_s"] == pytest.approx(1)
    assert size(**asked, tokens="output")["demand"]["output_tok_s"] == pytest.approx(2800)


def test_inputs_are_ranked_by_how_far_they_move_the_answer():
    ranked = size(**CHAT, tokens_per_gpu_s=100)["sensitivity"]
    assert ranked[0] == {"input": "cache_hit", "low": 0.5, "high": 0.9, "gpus_at_low": 388, "gpus_at_high": 138}
    assert ranked[-1]["input"] == "output_tokens"


def test_the_fleet_meets_the_targets_and_one_replica_fewer_does_not():
    answer = size(**LLAMA, **TARGETS, rate=200)
    enough, fewer = (
        means(replica(answer), Load(1000, 300, rate=200 / count), load_calibration(None))
        for count in (answer["replicas"], answer["replicas"] - 1)
    )
    assert enough.ttft_ms <= 500 and enough.tpot_ms <= 15
    assert fewer.ttft_ms > 500 or fewer.tpot_ms > 15
    assert answer["operating_point"]["tpot_ms"] == pytest.approx(enough.tpot_ms)
    assert answer["gpus_lo"] < answer["gpus"] < answer["gpus_hi"]


def test_the_range_is_open_only_where_a_slow_set_up_would_miss_the_target():
    asked = {"model": "llama-3.3-70b", "gpu": "h100", "weight_dtype": "fp8", "rate": 200, "ttft_target_ms": 2000}
    asked |= {"input_tokens": 1000, "output_tokens": 1000}
    nearly_full = size(**asked, tp=2, tpot_target_ms=50)
    assert nearly_full["gpus"] < nearly_full["gpus_hi"] < 4 * nearly_full["gpus"]
    assert size(**asked, tp=8, tpot_target_ms=12)["gpus_hi"] is None


def test_users_are_shared_among_the_fewest_replicas():
    answer = size(**LLAMA, **TARGETS, concurrency=1000)
    enough, fewer = (
        means(replica(answer), Load(1000, 300, -(-1000 // count)), load_calibration(None))
        for count in (answer["replicas"], answer["replicas"] - 1)
    )
    assert enough.tpot_ms <= 15 < fewer.tpot_ms


def test_a_percentile_is_met_in_the_simulation_and_costs_more():
    mean, tail = (size(**LLAMA, **TARGETS, rate=2000, tp=1, percentile=p) for p in (None, 99))
    assert tail["gpus"] > mean["gpus"]
    row = answers(replica(tail), [Load(1000, 300, rate=2000 / tail["replicas"])], load_calibration(None), tails=True)[0]
    assert row.figures["tpot_p99_ms"].value == pytest.approx(15, rel=0.08)  # `size` simulates fewer requests


@pytest.mark.slow
def test_a_tight_percentile_takes_more_gpus_and_is_refused_only_below_the_idle_latency():
    asked = LLAMA | DEFAULT_CAPS | {"tp": 1, "input_tokens": 4000, "rate": 1000, "percentile": 99}
    idle_ms = means(replica(asked), Load(4000, 300, rate=0.001), load_calibration(None)).ttft_ms
    gpus = [size(**asked, ttft_target_ms=times * idle_ms)["gpus"] for times in (1.2, 1.6, 2, 3, 5)]
    assert gpus == sorted(set(gpus), reverse=True)
    refusals = [size(**asked, ttft_target_ms=times * idle_ms)["obstacle"] for times in (0.5, 0.9)]
    assert len({refusal.partition(" takes ")[2] for refusal in refusals}) == 1


def test_the_calibrated_answer_stands_beside_the_arithmetic(cli):
    answer = size(**CHAT | {"rate": 2500}, tokens_per_gpu_s=18_000, model="Llama-3.1-8B", gpu="h200")
    promised, expected = ({row["cache_hit"]: row["gpus"] for row in a["cache"]} for a in (answer, answer["calibrated"]))
    assert promised[0] / promised[0.7] == pytest.approx(2.67, abs=0.02)
    assert 1.2 < expected[0] / expected[0.7] < 2.4
    printed = cli(*"size --tokens-per-day 1B --tokens-per-gpu-s 900 --model 8B --gpu l40s".split()).stdout  # noqa: SIM905
    assert "by arithmetic" in printed and "80% range" in printed


@pytest.mark.parametrize(
    ("changes", "limit", "remedy"),
    [
        ({"model": "Llama-3.1-405B", "tp": 1}, "memory", "smaller weight_dtype"),
        ({"model": "Qwen3-32B", "tp": 1, "tpot_target_ms": 5}, "weight bandwidth", "speculative decoding"),
        ({"input_tokens": 100_000, "tp": 1, "ttft_target_ms": 100}, "compute", "shorter prompts"),
        ({"input_tokens": 200_000}, "context", "max_context=200300"),
    ],
)
def test_an_impossible_target_names_the_limit(changes, limit, remedy):
    answer = size(**LLAMA | changes, rate=1)
    assert (answer["feasible"], answer["gpus"], answer["limit"]) == (False, None, limit)
    assert remedy in answer["obstacle"]


def test_speculation_can_lift_a_tpot_target():
    asked = {"model": "Llama-3.3-70B", "gpu": "h200", "tp": 2, "rate": 1, "input_tokens": 500, "output_tokens": 500}
    assert not size(**asked, tpot_target_ms=14)["feasible"]
    answer = size(**asked, tpot_target_ms=14, draft_model="Llama-3.2-1B", acceptance=0.85)
    assert json.loads(shlex.split(answer["command"])[-1])["model"] == "meta-llama/Llama-3.2-1B"


@pytest.mark.slow
def test_the_search_finds_what_trying_every_gpu_finds(cli, tmp_path):
    asked = {"model": "Qwen3-32B", "weight_dtype": "bf16", "rate": 30, "input_tokens": 2000, "output_tokens": 300}
    asked |= {"tpot_target_ms": 40, "kv_dtype": "auto", "tp": 2, "max_num_seqs": 256, "max_num_batched_tokens": 4096}
    each = sorted(filter(None, (size(**asked, gpu=name)["usd_per_month"] for name in load_prices())))
    assert [option["usd_per_month"] for option in size(**asked)["options"]] == each[:8]
    (tmp_path / "prices.csv").write_text("gpu,usd_per_gpu_hour\nh200,0.01\n")
    flags = "size --model Qwen3-32B --rate 30 --input-tokens 2000 --output-tokens 300 --prices prices.csv"
    printed = cli(*flags.split()).stdout
    assert "H200 SXM" in printed.splitlines()[0]
    assert "vllm serve Qwen/Qwen3-32B --quantization fp8" in printed
    as_csv = cli(*flags.split(), "--format", "csv")
    assert len(list(csv.DictReader(as_csv.stdout.splitlines()))) in (8, 9) and "measured none" in as_csv.stderr


@pytest.mark.slow
def test_a_guess_ranked_above_a_measurement_is_pointed_out(tmp_path):
    runs, calibration = tmp_path / "runs.csv", tmp_path / "calibration.json"
    runs.write_text(
        "model,gpu,tp,input_tokens,output_tokens,concurrency,output_tok_s,tpot_mean_ms\n"
        "Llama-3.1-8B,h100,1,1000,300,1,150,6.6\nLlama-3.1-8B,h100,1,1000,300,16,1800,8.6\n"
        "Llama-3.1-8B,h100,1,1000,300,64,4200,14.8\n"
    )
    fit(runs, out=calibration)
    answer = size(**LLAMA | {"gpu": None}, concurrency=2000, tpot_target_ms=12, calibration=calibration)
    assert [o["basis"] for o in answer["options"] if (o["gpu"], o["weight_dtype"]) == ("H100 SXM", "bf16")] == [
        "interpolated"
    ]
    assert any("Option 1 (transferred) is more of a guess" in note for note in answer["notes"])


def test_the_command_limits_the_context_where_vllm_would_refuse_to_start():
    command = size(**LLAMA | {"gpu": "4090"}, tp=1, rate=1)["command"].split()
    assert 1300 < int(command[command.index("--max-model-len") + 1]) < 60_000
    assert size(**LLAMA, tp=1, rate=1)["command"] == "vllm serve meta-llama/Llama-3.1-8B"
    assert size(**LLAMA | {"gpu": "4090", "model": "9B"}, tp=1, rate=1)["command"].endswith("-len auto")
    assert size(**LLAMA, tp=1, rate=1, weight_dtype="fp16")["command"].endswith("Llama-3.1-8B --dtype float16")


def test_the_command_takes_a_request_that_only_just_fits():
    longest = memory(model="Llama-3.1-8B", gpu="4090")["max_context"]
    answer = size(**LLAMA | {"gpu": "4090", "input_tokens": longest - 300}, tp=1, rate=0.01)
    assert answer["command"].endswith(f"--max-model-len {longest}")


@pytest.mark.parametrize(
    ("changes", "caveat"),
    [
        ({"gpu": "gh200", "tp": 2}, "across machines"),
        ({"gpu": "4090", "tp": 2}, "over PCIe"),
        ({"gpu": "mi250", "weight_dtype": "fp8"}, "or not at all"),
        ({"weight_dtype": "q4_k_m"}, "or not at all"),
    ],
)
def test_a_doubtful_deployment_is_pointed_out(changes, caveat):
    assert any(caveat in note for note in size(**LLAMA | changes, rate=1)["notes"])


def test_the_layout_suits_the_draft_too():
    asked = {"model": "Qwen2.5-72B-Instruct", "gpu": "A100 40GB", "rate": 1, "input_tokens": 500, "output_tokens": 500}
    assert size(**asked)["tp"] >= 4
    assert size(**asked, draft_model="Qwen2.5-0.5B-Instruct")["tp"] <= 2


def test_a_replica_holds_the_longest_request_of_a_trace(tmp_path):
    path = tmp_path / "trace.jsonl"
    lines = [{"timestamp": 9000 * i, "input_length": 100 if i else 100_000, "output_length": 50} for i in range(100)]
    path.write_text("\n".join(map(json.dumps, lines)))
    assert size(trace=path, model="Llama-3.1-8B", gpu="4090")["tp"] == 2
    assert any("outgrows the context" in note for note in size(trace=path, model="Qwen3-8B", gpu="h100")["notes"])


def test_a_trace_gives_the_rate_the_lengths_and_the_hit_rate(tmp_path):
    path = tmp_path / "trace.jsonl"
    lines = [
        {"timestamp": 500 * i, "input_length": 1024, "output_length": 76, "hash_ids": [0, 1 + i]} for i in range(5)
    ]
    path.write_text("\n".join(map(json.dumps, lines)))
    answer = size(trace=path, tokens_per_gpu_s=100)
    assert answer["demand"]["req_s"] == 2
    assert answer["effective_tokens_per_request"] == pytest.approx(1024 * 0.6 + 76)
    assert size(trace=path, cache_hit=0, tokens_per_gpu_s=100)["gpus"] == 22


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("rate", -1), ("rate", float("nan")), ("rate", "1Q"), ("cache_hit", 1.7), ("utilization", 0), ("tp", 3),
        ("gpu", "h1000"), ("percentile", 99.99), ("spares", 1.5), ("peak_to_mean", 0.5), ("output_tokens", None),
        ("tokens", "both"), ("concurrency", 10), ("model", None), ("usd_per_gpu_hour", -2), ("tpot_target_ms", 0),
        ("kv_dtype", "q4_0"),
    ],
)  # fmt: skip
def test_nonsense_names_its_field(field, value):
    with pytest.raises(InputError, match=field) as raised:
        size(**LLAMA | {"rate": 1, field: value})
    assert raised.value.field == field
