import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweepfit.configs.conversations import Conversations
from sweepfit.predict.load import Load
from tests.support.predicting import answer, mean
from tests.support.scenes import Scene, real

CHAT = Conversations(6, 2000, 1000, 200, 5)
SMALL = {"kv_cache_tokens": 200_000}
TALKS = st.builds(
    Conversations,
    st.integers(1, 60),
    st.integers(0, 20_000),
    st.integers(1, 3000),
    st.integers(1, 1000),
    st.floats(0, 600),
    st.just(0),
)
MODELS = st.sampled_from(["Llama-3.1-8B", "gemma-3-12b-it", "gpt-oss-20b", "Qwen3.5-9B"])


def load(users=None, talk=CHAT, **more):
    return Load(talk.prompt_tokens, talk.output_tokens, users, conversations=talk, **more)


def test_the_mean_prompt_is_that_of_the_mean_turn():
    assert CHAT.prompt_tokens == pytest.approx(7000)
    assert sum(CHAT.reach()) == pytest.approx(6)
    assert CHAT.within(4500).reach() == [1, 10 / 11]


def test_one_user_finds_all_but_the_new_tokens_and_half_a_block():
    assert mean(load(1)).cache_hit == pytest.approx((6000 - 8 * 5 / 6) / 7000)


@pytest.mark.parametrize("talk", [Conversations(turns=1), CHAT.within(4000)])
def test_single_turns_have_no_cliff_and_no_doubt(talk):
    found = answer(load(2000, talk._replace(system_tokens=0, turn_tokens=3000)))
    assert found["pred_cache_hit_hi"] == 0
    assert found.get("pred_cliff_users") in (None, math.inf)


def test_past_the_cliff_only_the_system_prompt_is_found():
    assert mean(load(400), **SMALL).cache_hit == pytest.approx(2000 / 7000)


@pytest.mark.slow
@pytest.mark.parametrize("scene", [(0,), (2,), (17,), (5, 100, False, 4)])
@pytest.mark.parametrize("share", [0.7, 2.5])
def test_it_agrees_with_a_real_cache_on_both_sides_of_the_cliff(scene, share):
    scene = Scene(*scene)
    users = round(share * scene.cliff_users())
    found, truth = scene.predicted(users), scene.simulated(users, 4000)
    assert found["hit"] == pytest.approx(truth["hit"], abs=0.05)
    assert found["tokens/s"] == pytest.approx(truth["tokens/s"], rel=0.1)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_agrees_with_vllm_s_own_cache(shared):
    truths = real(shared / "peers", [((0,), users, 600) for users in (28, 80)])
    assert truths[0]["hit"] > 0.8 > 0.4 > truths[1]["hit"]
    assert [Scene(0).predicted(users)["hit"] for users in (28, 80)] == pytest.approx(
        [t["hit"] for t in truths], abs=0.05
    )


@settings(max_examples=25)
@given(TALKS, MODELS, st.integers(1, 400))
def test_more_users_never_hit_more_or_finish_sooner(talk, model, users):
    few, many = (mean(load(count, talk), model=model) for count in (users, 2 * users))
    assert 0 <= many.cache_hit <= few.cache_hit + 1e-3 < 1.001
    assert few.e2e_ms <= many.e2e_ms * 1.01 < math.inf
    assert few.req_s * (talk.think_s + few.e2e_ms / 1000) == pytest.approx(users, rel=0.02)  # Little's law


@settings(max_examples=25)
@given(TALKS, MODELS, st.integers(1, 400))
def test_more_room_never_hits_less_and_scattering_never_hits_more(talk, model, users):
    plain = mean(asked := load(users, talk), model=model).cache_hit
    assert mean(replace(asked, kv_offload_gib=500), model=model).cache_hit >= plain - 0.01
    assert mean(replace(asked, scattered_over=8), model=model).cache_hit <= plain + 0.01


def test_an_offload_helps_only_beyond_the_gpu_s_own_cache():
    none, small, large = (answer(load(80, kv_offload_gib=gib), **SMALL) for gib in (0, 10, 200))
    assert small["pred_cache_hit"] == none["pred_cache_hit"] < 0.3 < 0.8 < large["pred_cache_hit"]
    assert "adds nothing" in small["assumed"]


@pytest.mark.parametrize("model", ["gemma-3-12b-it", "Qwen3.5-9B"])
def test_a_window_or_a_state_reads_the_last_answer_again(model):
    assert mean(load(1), model=model).cache_hit < (6000 - 200 * 5 / 6) / 7000


def test_a_rate_counts_conversations_and_is_like_as_many_users():
    closed = mean(load(20), **SMALL)
    opened = mean(load(rate=closed.req_s / 6), **SMALL)
    assert opened.req_s == pytest.approx(closed.req_s)
    assert opened.tpot_ms == pytest.approx(closed.tpot_ms, rel=0.05)
    assert not mean(load(rate=2), **SMALL).stable
