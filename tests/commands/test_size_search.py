"""What `size` searches, and the faults of its headline."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweepfit import api
from sweepfit.results.store import write_points
from tests.support.predicting import point, write
from tests.support.production import made_up_windows

CHAT = {"input_tokens": 2500, "output_tokens": 300}
LLAMA = {"model": "Llama-3.3-70B", "rate": 25, **CHAT}
CAPS = {"max_num_seqs": 1024, "max_num_batched_tokens": 8192}
DEMANDS = [
    {"model": "Qwen3-32B", "rate": 60, "input_tokens": 3000, "output_tokens": 400, "tpot_target_ms": 40},
    {"model": "Qwen3-30B-A3B", "concurrency": 3000, "input_tokens": 500, "output_tokens": 1500, "tpot_target_ms": 60},
    {"model": "Llama-3.1-8B", "rate": 400, "input_tokens": 200, "output_tokens": 200, "ttft_target_ms": 300},
]
SEARCHED = {}


@pytest.mark.slow
@settings(max_examples=25, deadline=None)
@given(
    st.sampled_from(range(len(DEMANDS))),
    st.fixed_dictionaries(
        {
            "gpu": st.sampled_from(["h100", "l40s"]),
            "weight_dtype": st.sampled_from(["fp8", "bf16"]),
            "kv_dtype": st.sampled_from(["fp8", "auto"]),
            "tp": st.sampled_from([1, 2, 4]),
            "pp": st.sampled_from([1, 2, 3]),
            "max_num_seqs": st.sampled_from([32, 128, 256, 512]),
            "max_num_batched_tokens": st.sampled_from([512, 1024, 2048, 8192]),
        }
    ),
)
def test_no_fixed_choice_is_cheaper_than_the_search(index, fixed):
    if index not in SEARCHED:
        SEARCHED[index] = min(one["usd_per_month"] for one in api.size(**DEMANDS[index], gpu="h100,l40s")["options"])
    assert SEARCHED[index] <= (api.size(**DEMANDS[index], **fixed)["usd_per_month"] or SEARCHED[index])


@pytest.mark.slow
def test_a_shortlist_marks_what_can_change_answers_and_each_option_can_be_asked_for():
    asked = LLAMA | {"tpot_target_ms": 50}
    found = api.size(**asked, gpu="h100,h200")
    assert {option["gpu"] for option in found["options"]} == {"H100 SXM", "H200 SXM"}
    assert found["changes_answers"] and "answers can change" in found["warnings"][0]
    assert all(lever["gpus_with"] <= lever["gpus_without"] and lever["caveat"] for lever in found["levers"])
    as_it_is = next(one for one in found["options"] if (one["gpu"], one["weight_dtype"]) == (found["gpu"], "bf16"))
    weights = next(lever for lever in found["levers"] if lever["lever"] == "weight_dtype fp8")
    assert found["gpus"] < weights["gpus_without"] == as_it_is["gpus"]
    for option in found["options"][:2]:
        same = {name: option[name] for name in ("gpu", "weight_dtype", "tp", "pp")} | option["settings"]
        assert api.size(**asked, **same)["gpus"] <= option["gpus"]
    speeds, costs = zip(*((at["request_tok_s"], at["usd_per_month"]) for at in found["frontier"]), strict=True)
    assert len(speeds) > 2 and list(speeds) == sorted(speeds) and list(costs) == sorted(set(costs))
    assert costs[speeds.index(20)] == pytest.approx(min(one["usd_per_month"] for one in found["options"]))


@pytest.mark.slow
def test_one_named_gpu_keeps_the_model_as_it_is_and_says_what_would_save():
    asked = {"model": "DeepSeek-R1", "rate": 20, "input_tokens": 4000, "output_tokens": 1000, "tpot_target_ms": 50}
    found = api.size(**asked, gpu="h200", tp=8)
    levers = {lever["lever"]: lever for lever in found["levers"]}
    assert not found["changes_answers"] and not any(lever["in_use"] for lever in levers.values())
    assert levers["draft_model mtp"]["gpus_with"] < found["gpus"] >= levers["kv_dtype fp8"]["gpus_with"]


@pytest.mark.slow
def test_a_pipeline_wins_where_cards_have_no_link():
    asked = {"model": "Llama-3.3-70B", "gpu": "l40s", "weight_dtype": "fp8", "tokens_per_day": "20B"}
    asked |= {"input_tokens": 8000, "output_tokens": 300}
    found = api.size(**asked)
    assert found["pp"] > 1 and found["gpus"] <= api.size(**asked, tp=1, pp=4)["gpus"]
    assert any("pipelines" in warning for warning in found["warnings"])


def test_stated_pools_are_the_unit_of_a_fleet():
    found = api.size(**LLAMA, **CAPS, gpu="h200", tp=2, prefill_gpus=4, decode_gpus=2)
    assert found["gpus"] == 6 * found["replicas"]
    assert (found["settings"]["prefill_gpus"], found["settings"]["decode_gpus"]) == (4, 2)


def test_with_no_ttft_target_requests_do_not_queue():
    asked = LLAMA | CAPS | {"gpu": "gh200", "weight_dtype": "fp8", "tp": 1, "rate": 500}
    found, patient = api.size(**asked), api.size(**asked, ttft_target_ms=1e6)
    assert found["operating_point"]["ttft_ms"] < 1500 < 10_000 < patient["operating_point"]["ttft_ms"]


def test_the_wrong_card_is_said_beside_the_headline(cli):
    flags = "size --model Llama-3.1-8B --gpu l40s --tp 1 --rate 100 --input-tokens 1000 --output-tokens 300"
    idle_ms = api.predict(model="Llama-3.1-8B", gpu="l40s", concurrency=1, output_tokens=300)[0]["pred_tpot_mean_ms"]
    lines = cli(*flags.split(), "--tpot-target-ms", 1.02 * idle_ms).stdout.splitlines()
    assert "the wrong GPU" in lines[1]


def test_an_absurd_demand_gets_no_number():
    found = api.size(**LLAMA | CAPS | {"rate": 1e9}, gpu="h100", tp=4)
    assert (found["feasible"], found["gpus"], found["limit"]) == (False, None, "demand")


def test_a_draft_that_engines_refuse_saves_nothing(caplog):
    asked = LLAMA | CAPS | {"gpu": "h200", "tp": 2, "tpot_target_ms": 30}
    assert api.size(**asked, draft_model="Qwen3-0.6B")["gpus"] == api.size(**asked)["gpus"]
    assert "another vocabulary" in caplog.text


def test_arithmetic_on_output_tokens_counts_only_those():
    asked = {"rate": 10, "input_tokens": 2200, "output_tokens": 1000, "tokens_per_gpu_s": 1000}
    assert (api.size(**asked)["gpus"], api.size(**asked, tokens="output")["gpus"]) == (32, 10)


@pytest.mark.slow
def test_a_guess_must_beat_a_measurement_by_more_than_a_hair(tmp_path):
    api.fit(write(tmp_path / "points.csv", [point(users) for users in (1, 8, 32, 64, 128)]), out=tmp_path / "fit.json")
    asked = {"model": "Llama-3.1-8B", "concurrency": 5000, "input_tokens": 1000, "output_tokens": 1000, "tp": 1}
    asked |= {"weight_dtype": "bf16", "kv_dtype": "auto", "tpot_target_ms": 20, "calibration": tmp_path / "fit.json"}
    known, guess = (api.size(**asked, gpu=gpu)["gpus"] for gpu in ("h100", "h200"))

    def winner(share):
        (tmp_path / "prices.csv").write_text(f"gpu,usd_per_gpu_hour\nh100,1\nh200,{share * known / guess}\n")
        return api.size(**asked, gpu="h100,h200", prices=tmp_path / "prices.csv")["gpu"]

    assert (winner(0.97), winner(0.5)) == ("H100 SXM", "H200 SXM")


@pytest.mark.slow
def test_production_gives_the_demand_the_calibration_and_the_headroom(tmp_path, cli):
    write_points(tmp_path / "prod", made_up_windows(replicas=4, slowdown=lambda replica, hours: 1.2))
    today = json.loads(cli("size", "--demand", "prod", "--tpot-target-ms", 20, "--format", "json").stdout)
    room = today["headroom"]
    assert (today["gpu"], room["replicas"], today["basis"] in ("extrapolated", "interpolated")) == ("H100 SXM", 4, True)
    assert room["peak_req_s"] == pytest.approx(40, rel=0.03)
    assert room["growth_lo"] < room["growth"] < room["growth_hi"]
    grown = [
        api.size(demand=tmp_path / "prod", tpot_target_ms=20, growth=room["growth"] * more) for more in (0.98, 1.02)
    ]
    assert [fleet["gpus"] for fleet in grown] == [4, 5]
    assert grown[0]["gpus_by_hour"][15] == 4 > grown[0]["gpus_by_hour"][3]


@pytest.mark.slow
def test_separate_pools_must_beat_single_servers_by_more_than_a_hair():
    asked = {"model": "Llama-3.1-8B", "gpu": "h100", "concurrency": 1000, "input_tokens": 1000, "output_tokens": 300}
    found = api.size(**asked, tpot_target_ms=15, ttft_target_ms=500)
    first, second = found["options"]
    assert not any("prefill_gpus" in at["settings"] for at in found["frontier"])
    assert "prefill_gpus" in second["settings"].keys() - first["settings"].keys()
    assert second["gpus"] < first["gpus"] < first["gpus_hi"] < second["gpus_hi"]


@pytest.mark.slow
def test_a_pipeline_need_not_be_a_power_of_two():
    asked = LLAMA | {"gpu": "l40s", "weight_dtype": "fp8", "kv_dtype": "fp8", "rate": 30, "input_tokens": 6000}
    assert api.size(**asked)["gpus"] <= api.size(**asked, tp=1, pp=3, max_num_batched_tokens=512)["gpus"]


@pytest.mark.slow
def test_pools_are_cut_to_the_demand():
    asked = {"model": "DeepSeek-R1", "gpu": "h200", "rate": 36, "input_tokens": 3000, "output_tokens": 800}
    asked |= {"tpot_target_ms": 50, "ttft_target_ms": 2000}
    found = api.size(**asked)
    assert "prefill_gpus" in found["settings"]
    assert found["levers"][0]["gpus_without"] == found["options"][1]["gpus"]
    for prefill_gpus in (24, 32):
        stated = {"prefill_gpus": prefill_gpus, "prefill_ep": 8, "decode_gpus": 32, "ep": 32}
        assert found["gpus"] <= api.size(**asked, **stated, max_num_batched_tokens=2048)["gpus"]


@pytest.mark.slow
def test_nothing_that_changes_answers_is_chosen_for_no_saving():
    found = api.size(model="Llama-3.1-8B", gpu="h100,h200", tokens_per_day="1M")
    assert (found["gpus"], found["weight_dtype"], found["changes_answers"]) == (1, "bf16", False)
    assert not any(option["settings"] for option in found["options"])


@pytest.mark.slow
def test_gaming_cards_get_no_separate_pools_unless_asked_and_users_do_not_queue_for_them():
    asked = {"model": "Qwen2.5-7B", "concurrency": 200, "input_tokens": 800, "output_tokens": 300, "tpot_target_ms": 40}
    found = api.size(**asked, gpu="rtx4090,rtx3090")
    assert not any("prefill_gpus" in one["settings"] for one in (*found["options"], *found["frontier"]))
    apart = api.size(**asked, gpu="rtx3090", prefill_gpus=2, decode_gpus=1, max_num_batched_tokens=16384)
    assert apart["operating_point"]["ttft_ms"] < 1000 and any("no RDMA" in warning for warning in apart["warnings"])


def test_what_a_missing_target_costs_stands_by_the_headline():
    def warnings(**asked):
        return " ".join(api.size(**CAPS | asked)["warnings"])

    slow = LLAMA | {"gpu": "h200", "tp": 4, "rate": 500}
    assert "give a TPOT target" in warnings(**slow, ttft_target_ms=20_000)
    assert "target" not in warnings(**slow, ttft_target_ms=1e6)
    assert "long TTFT target" in warnings(**LLAMA | {"model": "DeepSeek-R1"}, gpu="b200", dp=8, ep=8)


def test_an_older_calibration_does_not_call_a_gpu_something_else():
    old = Path(__file__).parents[1] / "samples/calibration-v1.json"
    assert "older calibration" in api.size(**LLAMA, **CAPS, gpu="h200", tp=4, calibration=old)["warnings"][-1]


def test_a_command_keeps_each_stage_of_a_pipeline_on_one_machine():
    assert "--nnodes 3" in api.size(**LLAMA, **CAPS, gpu="h100", tp=4, pp=3)["command"]


@pytest.mark.slow
def test_the_hair_holds_where_pools_turn_out_cheapest_only_once_they_are_cut():
    asked = {"model": "DeepSeek-R1", "rate": 50, "input_tokens": 4000, "output_tokens": 1000, "tpot_target_ms": 40}
    options = api.size(**asked, gpu="b200,mi300x")["options"]
    single = next(one for one in options if "prefill_gpus" not in one["settings"])
    assert single is options[0] or single["usd_per_month"] > 1.25 * options[0]["usd_per_month"]
