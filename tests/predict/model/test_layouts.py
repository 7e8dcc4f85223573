"""Data-parallel attention, several machines, and separate pools."""

import json
import shlex
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweepfit import api
from sweepfit.common.errors import InputError
from sweepfit.predict.answer import answers, capacity, means
from sweepfit.predict.load import Load
from sweepfit.predict.model.arrays import log_metrics, stack
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.pools import pools_of
from sweepfit.predict.sizing.layouts import layouts_for
from sweepfit.predict.sizing.serve import serve_command
from tests.support.predicting import SHIPPED, deployment

R1 = {"model": "DeepSeek-R1", "gpu": "H200"}
QWEN = {"model": "Qwen3-32B", "gpu": "H100", "tp": 2}


def apart(prefill_gpus=2, decode_gpus=2, **more):
    return deployment(**QWEN | more, prefill_gpus=prefill_gpus, decode_gpus=decode_gpus)


def test_data_parallel_attention_does_not_copy_the_latent_cache():
    tensor, data = api.memory(**R1, tp=8), api.memory(**R1, dp=8, ep=8)
    assert data["max_sequences"] > 4 * tensor["max_sequences"]
    wider = api.memory(**R1, dp=16, ep=16)["devices"][0]
    assert wider["count"] == 16
    # 58 layers of 256 experts, each three matrices of 7,168 x 2,048 bytes: a 16th in place of an 8th.
    saved = data["devices"][0]["weights_bytes"] - wider["weights_bytes"]
    assert saved == pytest.approx(58 * 256 * 3 * 7168 * 2048 / 16, rel=0.02)


def test_replicas_that_share_experts_wait_for_each_others_prompts():
    def stall_ms(**layout):
        one = deployment("Qwen3-30B-A3B", "H200", dp=8, **layout)
        fresh, cached = (means(one, Load(8000, 1000, 64, cache_hit=hit), SHIPPED).tpot_ms for hit in (0, 0.99))
        return fresh - cached

    assert stall_ms(ep=8) > 3 * stall_ms()


@pytest.mark.parametrize("layout", [{"tp": 16}, {"dp": 16, "ep": 16}, {"tp": 8, "pp": 2}])
def test_only_traffic_that_leaves_a_linked_domain_uses_the_network(layout):
    def ttft_ms(gpu, speed):
        return means(deployment("DeepSeek-R1", gpu, **layout, network_gb_s=speed), Load(8000, 9, 1), SHIPPED).ttft_ms

    assert ttft_ms("H200", 1) > ttft_ms("H200", 50) == ttft_ms("H200", None)
    assert ttft_ms("GB200", 1) == ttft_ms("GB200", 50)


def test_the_transfer_is_the_caches_bytes_over_the_network():
    case, coef = SHIPPED.case(apart(8, 8, network_gb_s=10), Load(8000, 100, 1))
    cache_bytes = 8000 * 64 * 2 * 8 * 128 * 2  # tokens, layers, keys and values, heads, their size, 16 bits
    assert pools_of(case, coef).transfer_ms == pytest.approx(cache_bytes / 2 / 10e6 / coef.link_bandwidth, rel=1e-3)


@pytest.mark.parametrize(
    ("pools", "lengths", "limit"),
    [
        ({}, (16_000, 20), "prefill pool"),
        ({}, (500, 4000), "decode pool: KV capacity"),
        ({"prefill_gpus": 8, "decode_gpus": 8, "network_gb_s": 0.2}, (8000, 100), "cache transfer"),
    ],
)
def test_the_answer_says_which_part_limits(pools, lengths, limit):
    assert answers(apart(**pools), [Load(*lengths, 2000)], SHIPPED)[0].limit == limit


@pytest.mark.parametrize("use", [0.3, 0.8])
def test_the_wait_for_prefill_is_that_of_a_simulated_queue(use):
    one = apart(2, 6)  # whose prompts fill a step each
    case, coef = SHIPPED.case(one, Load(8192, 2, rate=1))
    service_ms, free_ms, waits = pools_of(case, coef).alone_ms, 0, []
    for at_ms in np.random.default_rng(0).exponential(service_ms / use, 100_000).cumsum().tolist():
        waits.append(max(free_ms - at_ms, 0))
        free_ms = at_ms + waits[-1] + service_ms
    busy, idle = (means(one, Load(8192, 2, rate=u * 1000 / service_ms), SHIPPED).ttft_ms for u in (use, 1e-3))
    assert busy - idle == pytest.approx(np.mean(waits), rel=0.08)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.sampled_from([2, 6]), st.sampled_from([2, 8]), st.integers(10, 16_000), st.integers(2, 3000))
def test_pools_obey_littles_law_and_their_capacity(prefill_gpus, decode_gpus, prompt, output):
    one, levels = apart(prefill_gpus, decode_gpus), (4, 32, 256, 4096)
    found = [means(one, Load(prompt, output, users), SHIPPED) for users in levels]
    assert [mean.req_s * mean.e2e_ms / 1000 for mean in found] == pytest.approx(levels, rel=1e-3)
    assert all(a.ttft_ms <= b.ttft_ms * 1.001 and a.tpot_ms <= b.tpot_ms * 1.001 for a, b in pairwise(found))
    assert found[-1].req_s <= capacity(one, Load(prompt, output, rate=1), SHIPPED) * 1.001


@pytest.mark.parametrize("load", [Load(1000, 1, rate=1, cache_hit=1), Load(1, 1, 1), Load(9000, 9, 1, mode="closed")])
def test_pools_answer_extreme_requests_in_full(load):
    figures = answers(apart(2, 6), [load], SHIPPED, tails=True)[0].figures
    assert 0 < figures["ttft_p50_ms"].value <= figures["ttft_p99_ms"].value < 2000


def test_arrays_of_mixed_loads_agree_with_single_answers():
    loads = [Load(2000, 300, 64), Load(2000, 300, rate=2), Load(2000, 300, 64, mode="closed")]
    loads.append(Load(2000, 300, rate=50, num_requests=200))
    logs = log_metrics(
        stack([case_of(apart(), load) for load in loads]), np.array([[SHIPPED.total_offsets(apart())]] * 4)
    )
    single = [means(apart(), load, SHIPPED) for load in loads]
    assert np.exp(logs[:, 0, :3]) == pytest.approx(np.array([(m.output_tok_s, m.tpot_ms, m.ttft_ms) for m in single]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"prefill_gpus": 2}, "Give decode_gpus"),
        ({"decode_gpus": 2}, "Give prefill_gpus"),
        ({"prefill_gpus": 2, "decode_gpus": 3}, "decode_gpus must be tp x dp"),
        ({"prefill_gpus": 3, "decode_gpus": 2, "prefill_tp": 2}, "must divide prefill_gpus"),
        ({"prefill_gpus": 2, "decode_gpus": 4, "pp": 2}, "pp must be 1"),
        ({"prefill_gpus": 2, "decode_gpus": 2, "turns": 5}, "conversations are not modelled"),
        (R1 | {"tp": 8, "prefill_gpus": 2, "decode_gpus": 8}, "in the prefill pool .* does not fit"),
    ],
)
def test_pools_that_cannot_be_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        api.predict(**QWEN | flags, concurrency=8)


@pytest.mark.slow
def test_a_fit_learns_pools_and_tells_them_from_other_layouts(tmp_path):
    pools = QWEN | {"prefill_gpus": 2, "decode_gpus": 4, "input_tokens": 1000, "output_tokens": 500}
    lines = []
    for row in api.predict(**pools, concurrency=[2, 8, 16, 32, 64], tails=False):
        slow = row["pred_output_tok_s"] / 1.3, row["pred_ttft_mean_ms"] * 1.3, row["pred_tpot_mean_ms"] * 1.3
        lines.append(",".join(map(str, [*pools.values(), row["concurrency"], *slow])))
    header = ",".join([*pools, "concurrency,output_tok_s,ttft_mean_ms,tpot_mean_ms"])
    (tmp_path / "runs.csv").write_text("\n".join([header, *lines]))
    api.fit(tmp_path / "runs.csv", out=(fitted := tmp_path / "fitted.json"))

    def ask(**changes):
        return api.predict(**pools | changes, concurrency=64, calibration=fitted, tails=False)[0]

    assert ask()["basis"] == "measured"
    assert ask()["pred_tpot_mean_ms"] == pytest.approx(slow[2], rel=0.05)
    assert ask(prefill_gpus=4)["basis"] == "transferred"
    assert api.predict(**QWEN, dp=3, concurrency=64, calibration=fitted, tails=False)[0]["basis"] == "transferred"


def test_layouts_suit_the_model_and_balance_their_pools():
    def share_for_prefill(prompt, output):
        found = layouts_for(deployment(**QWEN), Load(prompt, output, rate=1), SHIPPED)
        assert all(one.ep == 1 for one in found)
        return found[-1].prefill_gpus / found[-1].gpus

    assert share_for_prefill(8000, 100) > 0.5 > share_for_prefill(500, 2000)
    found = layouts_for(deployment(**R1), load := Load(4000, 500, rate=1), SHIPPED)
    assert len(found) <= 8
    assert [(one.ep, bool(one.prefill_gpus)) for one in found if one.ep > 1] == [
        (8, False),
        (8, True),
        (16, True),
        (32, True),
    ]
    for one in (one for one in found if one.prefill_gpus):
        pools = pools_of(*SHIPPED.case(one, load))
        assert 2 / 3 < pools.prefill_per_ms / pools.decode_per_ms < 3 / 2


def test_commands_for_two_pools_on_several_machines():
    one = deployment(**R1, tp=1, ep=16, prefill_gpus=16, prefill_ep=8, decode_gpus=16, max_num_batched_tokens=4096)
    lines = serve_command(one, one.model, 5000).splitlines()
    prefill, first, other = (words for line in lines if (words := shlex.split(line, comments=True)))

    def value(words, flag):
        return words[words.index(flag) + 1]

    assert lines[0].startswith("# 2 x prefill server, each on 8")
    assert [value(words, "--data-parallel-size") for words in (prefill, first)] == ["8", "16"]
    assert [json.loads(value(words, "--kv-transfer-config"))["kv_role"] for words in (prefill, first)] == [
        "kv_producer",
        "kv_consumer",
    ]
    assert (value(first, "--nnodes"), value(first, "--max-num-batched-tokens")) == ("2", "4096")
    assert ["--headless" in words for words in (prefill, first, other)] == [False, False, True]


def test_a_command_names_no_folder_for_a_config_and_no_absurd_context():
    one = deployment("Llama-3.1-8B", "H200")
    one = replace(one, model=replace(one.model, name="cfg/next.json", max_context=10**7))
    assert serve_command(one, one.model, 62_000) == "vllm serve '<your model>' --max-model-len 131072"


def test_a_note_that_is_not_about_every_gpu_names_its_own(cli):
    printed = cli("predict", "--model", "Qwen3-32B", "--gpu", "h200,b200", "--concurrency", "8", "--no-tails").stdout
    assert "output tokens/$" in printed
    assert "b200: Memory and scheduling" in printed


def test_several_gpus_get_a_row_each_with_its_price_or_its_reason(tmp_path):
    (prices := tmp_path / "prices.csv").write_text("gpu,usd_per_gpu_hour\nH200,2\n")
    asked = {"model": "Qwen3-32B", "tp": 2, "concurrency": 8, "tails": False}
    small, edited, own = api.predict(**asked, gpu="l4,h100,memory_gib=60,h200", prices=prices)
    assert "does not fit" in small["error"]
    assert (edited["gpu"], own["usd_per_gpu_hour"]) == ("h100,memory_gib=60", 2)
    assert own["pred_output_tokens_per_usd"] == pytest.approx(own["pred_output_tok_s"] * 3600 / 4)
    assert len(api.predict(**asked, gpu="memory_gib=80,bandwidth_gb_s=3000,tflops=900")) == 1
    with pytest.raises(InputError, match="'h2000' is unknown"):
        api.predict(**asked, gpu="h100,h2000")
    with pytest.raises(InputError, match="one gpu's price"):
        api.predict(**asked, gpu="h100,h200", usd_per_gpu_hour=2)
