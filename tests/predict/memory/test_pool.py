"""One memory model for every command, and what is believed of a server's pool."""

import re
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sweepfit import api
from sweepfit.configs.accelerators import shipped_accelerators
from sweepfit.configs.models.catalog import shipped_models
from sweepfit.configs.models.lookup import load_model
from sweepfit.predict.load import Load
from sweepfit.predict.memory.budget import kv_pool_tokens, state_blocks, stored_layout
from sweepfit.predict.memory.pool import check_reported_pool
from sweepfit.predict.memory.vllm import tp_sizes
from tests.support.predicting import ask, deployment, mean

LENGTHS = {"input_tokens": 1000, "output_tokens": 1000}
HYBRID = {"model": "Qwen3.5-27B", "weight_dtype": "fp8", "gpu": "H100"}
GEMMA = {"model": "gemma-4-31B-it", "gpu": "H200", "engine_version": "0.24.0"}
ONE_USER = Load(1000, 1000, concurrency=1)


def verdicts(context=2000, **asked):
    lengths, predicted = {"input_tokens": context - 100, "output_tokens": 100}, False
    with suppress(api.InputError):
        predicted = bool(ask(**asked, **lengths, concurrency=1))
    sized = api.size(**asked, **lengths, concurrency=1)["feasible"]
    return {predicted, sized, api.memory(**asked, context=context, engine="vllm")["fits"]}


@pytest.mark.slow
@settings(max_examples=80, deadline=None)
@given(
    st.sampled_from([model.name for model in shipped_models().values()]),
    st.sampled_from(list(shipped_accelerators())),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([2000, 30_000, 250_000]),
    st.sampled_from([None, 16, 4096]),
)
@example("Llama-3.3-70B", "H200", 1, 2000, None)
def test_the_commands_agree_on_what_fits(name, gpu, tp, context, max_num_seqs):
    model = load_model(name)
    tp, context = tp if tp in tp_sizes(model) else 1, min(context, model.max_context or context)
    assert len(verdicts(context, model=name, gpu=gpu, tp=tp, max_num_seqs=max_num_seqs)) == 1


def test_what_does_not_fit_is_answered_only_if_someone_ran_it():
    cramped = {"model": "Llama-3.1-8B", "gpu": "H100", "tp": 1, "max_num_seqs": 32768}
    assert verdicts(**cramped) == {False}
    assert mean(ONE_USER, **cramped, source="someone").output_tok_s > 100


def test_a_hybrid_model_needs_a_block_for_each_sequence():
    logged = deployment(**HYBRID, engine_version="0.24", engine_flags="--gpu-memory-utilization 0.95")
    assert state_blocks(logged) == pytest.approx(856, rel=0.05)  # as vLLM said when it refused to start
    command = api.size(**HYBRID, **LENGTHS, tp=1, concurrency=1)["command"]
    cap = int(re.search(r"--max-num-seqs (\d+)", command)[1])
    assert f"--max-num-seqs {cap}." in " ".join(api.memory(**HYBRID)["notes"])
    assert [verdicts(**HYBRID, tp=1, max_num_seqs=seqs) for seqs in (cap, 1024)] == [{True}, {False}]


def test_a_tpu_keeps_every_token_of_gemmas_window_layers():
    tpu, gpu = (stored_layout(deployment("gemma-4-31B-it", gpu, tp=4)) for gpu in ("TPU v6e", "H100"))
    assert tpu.at(8000) == 8 * tpu.at(1000)
    assert gpu.at(8000) < 2 * gpu.at(1000)


def test_a_pool_that_is_reported_in_longest_requests_is_converted():
    reported, counted = deployment(**GEMMA, kv_cache_tokens=626_949), kv_pool_tokens(deployment(**GEMMA))
    assert check_reported_pool(reported, ONE_USER, 262_144, 1) == (pytest.approx(counted, rel=0.03), None)
    assert "max_model_len" in check_reported_pool(reported, ONE_USER, None, 1).doubt
    assert kv_pool_tokens(reported) == counted  # unchecked, it is more than the card holds


@pytest.mark.parametrize(
    ("labels", "running", "doubt"),
    [
        ({"kv_cache_tokens": 40_000}, 30, None),
        ({"kv_cache_tokens": 40_000}, 100, "100 requests that ran at once"),
        ({"kv_cache_tokens": 900_000}, 1, "110 GiB of each H100"),
        (HYBRID | {"kv_cache_tokens": 856 * 16, "engine_version": "0.19"}, 1, "miscounted"),
    ],
)
def test_a_reported_pool_must_suit_the_card_and_the_run(labels, running, doubt):
    checked = check_reported_pool(deployment(**labels), ONE_USER, None, running)
    assert checked == (labels["kv_cache_tokens"], None) if doubt is None else doubt in checked.doubt


def test_a_fleet_that_the_pool_decides_has_a_range():
    fleet = api.size(model="Qwen3-32B", gpu="H100", tp=1, concurrency=1000, **LENGTHS)
    assert fleet["gpus_lo"] < fleet["gpus"] < fleet["gpus_hi"]
