"""Conversations, traces and production's demand, as `predict` and `size` take them."""

import json
from pathlib import Path

import pytest

from sweepfit import api
from sweepfit.common.errors import InputError
from tests.support.predicting import LLAMA, write

CHAT = {"turns": 6, "system_tokens": 2000, "turn_tokens": 1000, "output_tokens": 200, "think_s": 5}
AGENTS = {"workload": "agent", "concurrency": 500, "model": "llama-3.3-70b", "gpu": "h200", "tp": 8}


def test_the_hit_rate_falls_off_a_cliff_inside_its_interval():
    rows = api.predict(**LLAMA, **CHAT, concurrency=[24, 90, 160], tails=False)
    assert rows[0]["pred_cache_hit"] > 0.85 > rows[1]["pred_cache_hit"] > 0.3 > rows[2]["pred_cache_hit"]
    assert all(row["pred_cache_hit_lo"] < row["pred_cache_hit"] < row["pred_cache_hit_hi"] for row in rows)
    assert 24 < rows[0]["pred_cliff_users"] < 90
    assert rows[2]["limit"] == "KV capacity"


def test_points_take_the_same_names_and_a_preset(tmp_path):
    rows = [LLAMA | CHAT | {"concurrency": 90}, LLAMA | {"workload": "rag", "think_s": 1, "concurrency": 8}]
    found = api.predict(points=write(tmp_path / "points.csv", rows))
    assert [row["pred_cache_hit"] for row in found] == [
        api.predict(**row, tails=False)[0]["pred_cache_hit"] for row in rows
    ]


@pytest.mark.parametrize("own", [{"workload": "chat"}, {"workload": "summaries"}, {"turns": 3}])
def test_a_column_beside_a_prompt_s_length_is_only_a_label(tmp_path, own):
    plain = LLAMA | {"input_tokens": 500, "output_tokens": 50, "concurrency": 4}
    labelled, bare = api.predict(points=write(tmp_path / "points.csv", [plain | own, plain]))
    assert labelled["pred_output_tok_s"] == bare["pred_output_tok_s"]


def test_a_conversation_that_outgrows_the_context_is_ended_and_counted():
    [row] = api.predict(model="Qwen3-8B", gpu="h100", workload="agent", concurrency=2, tails=False)
    assert "92% of conversations would outgrow the 40,960 tokens" in row["assumed"]
    with pytest.raises(InputError, match="a first turn takes 52,918 tokens"):
        api.predict(model="Qwen3-8B", gpu="h100", workload="agent", system_tokens=50_000, concurrency=2)


@pytest.mark.slow
def test_conversations_calibrate_the_speed_and_the_cliff(tmp_path):
    """The made-up server is slower than the shipped answer, and has half of its cache without saying so."""
    slow = {"gpu": "H100,bandwidth_gb_s=2300,memory_gib=50"}
    truth = api.predict(**LLAMA | slow, **CHAT, concurrency=[4, 16, 32, 48, 64, 96, 56], tails=False)
    figures = ("output_tok_s", "tpot_mean_ms", "ttft_mean_ms")
    rows = [LLAMA | CHAT | {"concurrency": t["concurrency"]} | {f: t[f"pred_{f}"] for f in figures} for t in truth[:-1]]
    rows = [row | {"cache_hit_measured": t["pred_cache_hit"]} for row, t in zip(rows, truth, strict=False)]
    api.fit(write(tmp_path / "points.csv", rows), out=tmp_path / "fit.json")
    [before], [after] = (
        api.predict(**LLAMA, **CHAT, concurrency=56),
        api.predict(calibration=tmp_path / "fit.json", concurrency=56),
    )
    assert after["basis"] == "interpolated"
    assert after["pred_cache_hit"] == pytest.approx(truth[-1]["pred_cache_hit"], abs=0.08)
    assert after["pred_cache_hit_hi"] - after["pred_cache_hit_lo"] > 0.05  # on the cliff's face
    assert before["pred_cache_hit"] > after["pred_cache_hit"] + 0.2


@pytest.mark.slow
def test_an_agent_fleet_stays_before_the_cliff_and_says_what_would_save_gpus():
    fleet = api.size(**AGENTS, ttft_target_ms=2000, percentile=95)
    point, levers = fleet["operating_point"], {lever["lever"].split()[0]: lever for lever in fleet["levers"]}
    assert point["users"] < point["cliff_users"]
    assert point["cache_hit"] > 0.9
    assert point["ttft_ms"] <= 2000
    assert fleet["gpus_lo"] < fleet["gpus"] < fleet["gpus_hi"]
    same = AGENTS | {"ttft_target_ms": 2000, "percentile": 95, "pp": fleet["pp"]}
    assert api.size(**same, kv_dtype="fp8")["gpus"] <= levers["kv_dtype"]["gpus_with"] < fleet["gpus"]
    assert levers["kv_offload_gib"]["gpus_with"] < fleet["gpus"] == levers["routing"]["gpus_with"]


@pytest.mark.slow
def test_a_rate_of_conversations_and_its_tokens_a_day_are_one_demand():
    by_rate = api.size(**LLAMA, **CHAT, rate=10, tp=1)
    assert by_rate["demand"]["req_s"] == pytest.approx(60)
    assert api.size(**LLAMA, **CHAT, tokens_per_day=60 * 7200 * 86_400, tp=1)["gpus"] == by_rate["gpus"]
    assert api.size(**LLAMA, **CHAT, rate=10, tp=1, routing="random")["gpus"] > by_rate["gpus"]


@pytest.mark.slow
def test_a_stated_hit_rate_says_what_unshared_prefixes_would_take():
    asked = {"concurrency": 500, "input_tokens": 60_000, "output_tokens": 200, "cache_hit": 0.95, "tp": 1, "pp": 1}
    fleet = api.size(**LLAMA, **asked)
    assert fleet["gpus_if_unshared"] > 5 * fleet["gpus"]


def trace_of(path, lines):
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.mark.slow
def test_a_trace_s_hit_rate_is_that_of_the_real_cache(tmp_path):
    """Forty users in turn resend 20,480 tokens each: one H100 holds about twenty of them, and two H200s all."""
    lines = [
        {
            "timestamp": 2000 * i,
            "input_length": 20_480,
            "output_length": 20,
            "hash_ids": [100 * (i % 40) + b for b in range(40)],
        }
        for i in range(400)
    ]
    asked = {"trace": trace_of(tmp_path / "trace.jsonl", lines), "trace_time_unit": "ms", "model": LLAMA["model"]}
    assert api.predict(**asked, gpu="h100", tails=False)[0]["pred_cache_hit"] == 0
    assert api.predict(**asked, gpu="h200", dp=2, tails=False)[0]["pred_cache_hit"] == pytest.approx(0.9)
    assert api.size(**asked, gpu="h100", tp=1, pp=1)["operating_point"]["cache_hit"] == 0
    assert api.size(**asked, gpu="h100", tp=1, pp=1, kv_offload_gib=300)["operating_point"][
        "cache_hit"
    ] == pytest.approx(0.9)


@pytest.mark.slow
def test_a_trace_is_sized_for_its_peak(tmp_path):
    times_ms = [*range(0, 900_000, 500), *range(900_000, 1_020_000, 50)]
    lines = [{"timestamp": at, "input_length": 4000, "output_length": 300} for at in times_ms]
    asked = LLAMA | {"trace": trace_of(tmp_path / "trace.jsonl", lines), "trace_time_unit": "ms", "tp": 1, "pp": 1}
    at_peak = api.size(**LLAMA, rate=20, input_tokens=4000, output_tokens=300, tp=1, pp=1)["gpus"]
    assert api.size(**asked)["gpus"] == at_peak > api.size(**asked, peak_to_mean=1)["gpus"]
    assert [row["request_rate"] for row in api.predict(**asked, tails=False)] == pytest.approx([4.1, 20], rel=0.03)


@pytest.mark.parametrize(("name", "req_s"), [("bailian.jsonl", 2), ("ep.jsonl", 1)])
def test_a_trace_in_seconds_is_not_a_thousand_times_too_fast(name, req_s):
    fleet = api.size(**LLAMA, trace=Path(__file__).parents[1] / "samples/faults" / name)
    assert (fleet["demand"]["req_s"], fleet["gpus"]) == (pytest.approx(req_s), 1)


def test_a_hit_rate_in_a_row_of_conversations_is_not_ignored_in_silence(tmp_path, caplog):
    api.predict(points=write(tmp_path / "points.csv", [LLAMA | CHAT | {"concurrency": 4, "cache_hit": 0.1}]))
    assert "cache_hit has no effect" in caplog.text


def test_a_short_trace_may_miss_the_peak():
    [row] = api.predict(**LLAMA, trace=Path(__file__).parents[1] / "samples/faults/ep.jsonl", tails=False)
    assert "That covers 2 s, so the day's real peak may be missing" in row["assumed"]


@pytest.mark.slow
def test_a_rate_of_a_trace_s_conversations_keeps_their_requests(tmp_path, caplog):
    def chat(turns, size):
        return {"conversations": [{"from": who, "value": "x" * size} for who in ("human", "gpt") * turns]}

    trace = trace_of(tmp_path / "chats.jsonl", [*[chat(1, 100)] * 9, chat(31, 800)])
    asked = LLAMA | {"trace": trace, "rate": 0.5, "tp": 1, "pp": 1}
    [row] = api.predict(**asked, workload="chat", tails=False)
    assert (row["pred_req_s"], api.size(**asked)["demand"]["req_s"]) == pytest.approx((2, 2), rel=0.01)
    assert row["output_spread"] > 0.4 and "workload has no effect beside a trace" in caplog.text
    assert "output_spread" not in api.predict(**asked, lengths="fixed", tails=False)[0]


@pytest.mark.slow
def test_random_routing_never_saves_gpus():
    asked = LLAMA | {"workload": "agent", "think_s": 30, "concurrency": 100, "tp": 1, "pp": 1}
    assert api.size(**asked, routing="random")["gpus"] >= api.size(**asked)["gpus"]
