import json
import shlex

import pytest

from sweepfit.api import InputError, fit, size
from sweepfit.configs.accelerators import load_accelerator
from sweepfit.configs.models import load_model
from sweepfit.configs.prices import load_prices
from sweepfit.predict.answer import answers, means
from sweepfit.predict.calibration import load_calibration
from sweepfit.predict.deployment import Deployment, Load

CHAT = {"rate": 25, "input_tokens": 2500, "output_tokens": 300, "cache_hit": 0.7}
LLAMA = {"model": "Llama-3.1-8B", "gpu": "h100", "input_tokens": 1000, "output_tokens": 300}
TARGETS = {"ttft_target_ms": 500, "tpot_target_ms": 15}


def replica(answer):
    return Deployment(load_model("Llama-3.1-8B"), load_accelerator("h100"), tp=answer["tp"])


def test_the_worked_arithmetic(sweepfit):
    flags = "size --rate 25 --input-tokens 2500 --output-tokens 300 --cache-hit 0.7 --tokens-per-gpu-s 18000"
    answer = json.loads(sweepfit(*flags.split(), "--format", "json").stdout)
    assert (answer["effective_tokens_per_request"], answer["demand"]["effective_tok_s"]) == (1050, 26_250)
    assert (answer["gpus"], answer["cache_saves_gpus"]) == (2, 2)
    assert size(**CHAT | {"cache_hit": 1}, tokens_per_gpu_s=18_000)["effective_tokens_per_request"] == 300
    assert size(tokens_per_month="1T", tokens_per_gpu_s=1000, utilization=0.5)["gpus"] == 772
    assert size(**CHAT, tokens_per_gpu_s=26_250 / 3)["gpus"] == 3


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
    assert row["pred_tpot_p99_ms"] == pytest.approx(15, rel=0.05)


def test_the_calibrated_answer_stands_beside_the_arithmetic(sweepfit):
    answer = size(**CHAT | {"rate": 2500}, tokens_per_gpu_s=18_000, model="Llama-3.1-8B", gpu="h200")
    promised, expected = ({row["cache_hit"]: row["gpus"] for row in a["cache"]} for a in (answer, answer["calibrated"]))
    assert promised[0] / promised[0.7] == pytest.approx(2.67, abs=0.02)
    assert 1.2 < expected[0] / expected[0.7] < 2.4
    printed = sweepfit(*"size --tokens-per-day 1B --tokens-per-gpu-s 900 --model 8B --gpu l40s".split()).stdout  # noqa: SIM905
    assert "by arithmetic" in printed and "80% range" in printed


@pytest.mark.parametrize(
    ("changes", "limit", "remedy"),
    [
        ({"model": "Llama-3.1-405B", "tp": 1}, "memory", "smaller weight_dtype"),
        ({"model": "Qwen3-32B", "tp": 1, "tpot_target_ms": 5}, "weight bandwidth", "speculative decoding"),
        ({"input_tokens": 100_000, "tp": 1, "ttft_target_ms": 100}, "compute", "shorter prompts"),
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


def test_the_search_finds_what_trying_every_gpu_finds(sweepfit, tmp_path):
    asked = {"model": "Qwen3-32B", "weight_dtype": "bf16", "rate": 30, "input_tokens": 2000, "output_tokens": 300}
    asked["tpot_target_ms"] = 40
    each = sorted(filter(None, (size(**asked, gpu=name)["usd_per_month"] for name in load_prices())))
    assert [option["usd_per_month"] for option in size(**asked)["options"]] == each[:8]
    (tmp_path / "prices.csv").write_text("gpu,usd_per_gpu_hour\nh200,0.01\n")
    flags = "size --model Qwen3-32B --rate 30 --input-tokens 2000 --output-tokens 300 --prices prices.csv"
    printed = sweepfit(*flags.split()).stdout
    assert "H200 SXM" in printed.splitlines()[0]
    assert "vllm serve Qwen/Qwen3-32B --quantization fp8" in printed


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
        ("gpu", "h1000"), ("percentile", 90), ("spares", 1.5), ("peak_to_mean", 0.5), ("output_tokens", None),
        ("tokens", "both"), ("concurrency", 10), ("model", None), ("usd_per_gpu_hour", -2), ("tpot_target_ms", 0),
    ],
)  # fmt: skip
def test_nonsense_names_its_field(field, value):
    with pytest.raises(InputError, match=field) as raised:
        size(**LLAMA | {"rate": 1, field: value})
    assert raised.value.field == field
