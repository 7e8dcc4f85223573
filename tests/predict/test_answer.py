"""What an answer says beside its figures."""

from dataclasses import replace

import pytest

from sweepfit.predict.answer import answers, capacity
from sweepfit.predict.load import Load
from tests.support.predicting import SHIPPED, answer, deployment


def test_warns_where_our_api_process_saturated():
    assert "API process" in answer(Load(200, 200, 512), gpu="H200")["assumed"]
    assert "API process" in answer(Load(1000, 1000, 256), gpu="H200")["assumed"]
    assert "API process" not in answer(Load(1000, 1000, 64), gpu="H200")["assumed"]


def test_an_answer_says_which_vllm_it_assumes():
    assert "vLLM 0.35" in answer(Load(1000, 1000, 64))["assumed"]
    assert "vLLM 0.11" in answer(Load(1000, 1000, 64), engine_version="vllm 0.11.0")["assumed"]


def test_past_capacity_an_open_load_is_unstable():
    most = capacity(deployment(), Load(1000, 200, rate=1), SHIPPED)
    below, above = (answer(Load(1000, 200, rate=most * share)) for share in (0.9, 1.1))
    assert below["stable"]
    assert below["pred_req_s"] == pytest.approx(0.9 * most)
    assert not above["stable"]
    assert above["pred_ttft_mean_ms"] is None
    assert above["capacity_req_s"] == pytest.approx(most)
    assert 0.9 * most < above["pred_req_s"] <= most  # an overload pays for preemption


@pytest.mark.parametrize(
    ("limit", "load", "columns"),
    [
        ("weight bandwidth", Load(200, 200, 1), {}),
        ("KV bandwidth", Load(4000, 8000, 40), {}),
        ("compute", Load(8000, 20, 16), {}),
        ("KV capacity", Load(8000, 1000, 200), {}),
        ("scheduler cap", Load(1000, 1000, 64), {"max_num_seqs": 8}),
        ("interconnect", Load(4000, 50, 16), {"gpu": "RTX 4090", "tp": 8}),
        ("host", Load(20, 200, 512), {"model": "Qwen3-0.6B", "gpu": "B200"}),
    ],
)
def test_names_the_limit(limit, load, columns):
    assert answer(load, **columns)["limit"] == limit


def test_random_arrivals_have_a_long_tail_and_one_user_has_none():
    alone, crowd = answer(Load(4000, 200, 1), tails=True), answer(Load(4000, 200, rate=4), tails=True)
    assert alone["pred_ttft_p99_ms"] == pytest.approx(alone["pred_ttft_mean_ms"], rel=0.02)
    assert crowd["pred_ttft_p50_ms"] < crowd["pred_ttft_mean_ms"] < crowd["pred_ttft_p99_ms"] / 2
    assert crowd == answer(Load(4000, 200, rate=4), tails=True)


def test_equal_requests_of_one_user_take_equally_long():
    row = answer(Load(1000, 1000, 1), tails=True)
    assert row["pred_e2e_p99_ms"] == pytest.approx(row["pred_e2e_mean_ms"], rel=0.01)


@pytest.mark.parametrize(
    ("columns", "words", "said"),
    [
        ({"model": "Qwen3.5-27B-FP8"}, "give it --max-num-seqs", True),
        ({"gpu": "TPU v6e", "weight_dtype": "awq"}, "or not at all", True),
        ({"dp": 16}, "across machines", False),
        ({"engine": "sglang"}, "as in vLLM, not sglang", True),
        ({"engine_version": "0.50.0"}, "as in vLLM 0.50", False),
        ({"model": "DeepSeek-V3.2", "tp": 8, "gpu": "H200", "kv_dtype": "fp8"}, "fp8_ds_mla", True),
        ({"model": "DeepSeek-V3.2", "tp": 8, "gpu": "B200", "kv_dtype": "fp8"}, "fp8_ds_mla", False),
    ],
)
def test_a_note_is_given_only_where_it_holds(columns, words, said):
    assert (words in answer(Load(1000, 1000, 1), **columns)["assumed"]) == said


def test_a_server_that_is_slower_in_every_step_has_the_same_limit():
    slow = replace(SHIPPED, offsets={"all": {"all": {"slowdown": 2.0}}})
    assert answers(deployment(), [Load(1000, 1000, 1)], slow)[0].limit == "weight bandwidth"
