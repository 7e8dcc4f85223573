"""The predictor's physics, on the shipped calibration."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sweepfit.common.errors import InputError
from sweepfit.predict.answer import answers, capacity, means
from sweepfit.predict.calibration.coefficients import PRIORS
from sweepfit.predict.load import SPREADS, Load, Spread
from sweepfit.predict.memory.defaults import scheduler_limits
from sweepfit.predict.memory.vllm import weight_bytes
from sweepfit.predict.model.arrays import log_metrics, stack
from sweepfit.predict.model.batch import kv_room, prompt_room
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.roofline import ceiling_tok_s
from tests.support.predicting import SHIPPED, answer, deployment, mean

MODELS = ["Llama-3.1-8B", "Qwen3-30B-A3B", "gpt-oss-120b", "gemma-3-27b-it", "DeepSeek-R1", "Qwen3.5-27B", "1B"]
NUMERIC_INPUTS = {
    **{"input_tokens": (16, 20_000), "output_tokens": (2, 4000), "cache_hit": (0, 1), "rate": (0.01, 200)},
    **{"spread": (0, 1.5), "input_spread": (0, 1.5), "burstiness": (0.1, 10)},
    **{"max_num_seqs": (1, 1000), "max_num_batched_tokens": (256, 16_384), "kv_cache_tokens": (40_000, 200_000)},
}


def sizes(low, high):
    return st.floats(np.log(low), np.log(high)).map(lambda x: round(np.exp(x)))


deployments = st.builds(
    deployment,
    st.sampled_from(MODELS),
    st.sampled_from(["H100", "H200", "B200", "MI300X", "RTX PRO 6000"]),
    tp=st.sampled_from([1, 2, 4, 8]),
    dp=st.sampled_from([1, 3]),
    weight_dtype=st.sampled_from([None, "fp8", "awq"]),
    max_num_seqs=st.sampled_from([None, 16]),
    spec_decode=st.sampled_from([None, None, "mtp"]),
)
lengths = {"input_tokens": sizes(16, 30_000), "output_tokens": sizes(4, 4000), "cache_hit": st.sampled_from([0, 0.7])}
users = st.builds(Load, **lengths, concurrency=sizes(1, 2000))
rates = st.builds(Load, **lengths, rate=sizes(1, 5000).map(lambda x: x / 100))
runs = st.builds(
    Load,
    sizes(1, 30_000),
    sizes(1, 4000),
    concurrency=sizes(1, 2000),
    mode=st.just("closed"),
    num_requests=sizes(1, 5000),
    spread=st.sampled_from([0, 0.1, 1]),
)
finite_rates = st.builds(replace, rates, num_requests=sizes(1, 5000))
capped_rates = st.builds(replace, rates | finite_rates, concurrency=sizes(1, 500))
loads = st.builds(
    lambda load, spread, burstiness: replace(
        load, spread=spread.output, input_spread=spread.input, burstiness=burstiness
    ),
    users | rates | runs | finite_rates | capped_rates,
    st.sampled_from([*SPREADS.values(), Spread(1, 1)]),
    st.sampled_from([1, 0.25, np.inf]),
)


def fitting(deployed, load):
    try:
        return means(deployed, load, SHIPPED)
    except InputError:
        assume(False)


@pytest.mark.slow
@settings(max_examples=200)
@given(deployments, loads)
def test_never_above_the_roofline(deployed, load):
    found = fitting(deployed, load)
    assert 0 < found.output_tok_s <= ceiling_tok_s(case_of(deployed, load))
    if not deployed.speculation:
        assert found.tpot_ms >= weight_bytes(deployed.model).dense / deployed.tp / deployed.gpu.bandwidth_gb_s / 1e6


@pytest.mark.slow
@settings(max_examples=200)
@given(deployments, users | rates, st.sampled_from([1.05, 2]))
def test_never_faster_with_more_load(deployed, load, factor):
    more = {"rate": load.rate * factor} if load.rate else {"concurrency": int(load.concurrency * factor) + 1}
    before, after = fitting(deployed, load), fitting(deployed, replace(load, **more))
    for name in ("ttft_ms", "tpot_ms", "e2e_ms"):
        assert getattr(after, name) >= getattr(before, name) * (1 - 1e-9)


@pytest.mark.slow
@settings(max_examples=200)
@given(deployments, users | rates, st.sampled_from([1.05, 2]))
def test_never_faster_with_a_longer_context(deployed, load, factor):
    longer = replace(load, input_tokens=load.input_tokens * factor)
    before, after = fitting(deployed, load), fitting(deployed, longer)
    assert after.output_tok_s <= before.output_tok_s * (1 + 1e-9)
    assert after.ttft_ms >= before.ttft_ms
    assert after.e2e_ms >= before.e2e_ms
    # A full cache or prompt budget admits fewer requests, and those few do decode faster while the rest wait.
    case, coef = case_of(deployed, longer), SHIPPED.settle(deployed)[1]
    if after.running / deployed.dp < 0.999 * min(kv_room(case, coef), prompt_room(case, coef)):
        assert after.tpot_ms >= before.tpot_ms * (1 - 1e-9)


@given(deployments, users)
def test_littles_law_holds_in_steady_state(deployed, load):
    found = fitting(deployed, load)
    assert found.req_s * found.e2e_ms / 1000 == pytest.approx(load.concurrency, rel=1e-6)


@pytest.mark.slow
@settings(max_examples=25)
@given(deployments, loads)
def test_intervals_and_percentiles_are_in_order(deployed, load):
    fitting(deployed, load)
    found = answers(deployed, [load], SHIPPED, tails=True)[0].as_row()
    for name in (key.removesuffix("_lo") for key, value in found.items() if key.endswith("_lo") and value is not None):
        assert 0 < found[f"{name}_lo"] < found[name] <= found[f"{name}_hi"]
    if found["pred_e2e_mean_ms"]:
        assert found["pred_e2e_p50_ms"] <= found["pred_e2e_p95_ms"] <= found["pred_e2e_p99_ms"]


@pytest.mark.slow
@given(deployments, loads)
def test_the_fit_and_the_answers_use_one_model(deployed, load):
    found = fitting(deployed, load)
    assume(found.stable)
    logs = log_metrics(stack([case_of(deployed, load)]), SHIPPED.total_offsets(deployed)[None, None])[0, 0]
    assert np.exp(logs) == pytest.approx([found.output_tok_s, found.tpot_ms, found.ttft_ms, found.e2e_ms], rel=1e-6)


def largest_jump(figures_at, low, high):
    """In logs. It halves the range towards its larger change, which vanishes unless there is a step in it."""
    ends = [(x, figures_at(x)) for x in (low, high)]
    for _ in range(30):
        x = (ends[0][0] + ends[1][0]) / 2
        middle = x, figures_at(x)
        ends = max([ends[0], middle], [middle, ends[1]], key=lambda pair: abs(pair[0][1] - pair[1][1]).max())
    return abs(ends[0][1] - ends[1][1]).max()


@pytest.mark.slow
@settings(max_examples=300)
@given(deployments, loads, st.sampled_from([*NUMERIC_INPUTS]))
def test_an_answer_is_continuous_in_each_input(deployed, load, name):
    assume(load.rate or name not in ("rate", "burstiness"))
    if load.rate:  # an endless one has no finite wait past capacity
        load = replace(load, num_requests=load.num_requests or 10**5)

    def figures_at(x):
        found = fitting(
            *((deployed, replace(load, **{name: x})) if name in vars(load) else (replace(deployed, **{name: x}), load))
        )
        return np.log([found.output_tok_s, found.ttft_ms, found.e2e_ms])

    assert largest_jump(figures_at, *NUMERIC_INPUTS[name]) < 0.01


def test_the_wait_grows_without_a_step_up_to_capacity():
    most = capacity(deployment(), Load(1000, 1000, rate=1), SHIPPED)
    waits = [mean(Load(1000, 1000, rate=share * most)).ttft_ms for share in np.linspace(0.5, 0.995, 500)]
    assert all(1 <= after / before < 1.35 for before, after in pairwise(waits))


@pytest.mark.slow
@settings(max_examples=300)
@given(deployments, loads)
def test_no_load_beats_the_capacity(deployed, load):
    found = fitting(deployed, load)
    assert found.req_s <= capacity(deployed, replace(load, rate=1, concurrency=None), SHIPPED) * (1 + 1e-9)


@pytest.mark.slow
@settings(max_examples=200)
@given(deployments, loads)
def test_answers_are_finite_for_any_likely_coefficients(deployed, load):
    fitting(deployed, load)
    offsets = np.random.default_rng(0).uniform(-5, 5, (1, 100, len(PRIORS))) * [one.spread for one in PRIORS.values()]
    assert np.isfinite(log_metrics(stack([case_of(deployed, load)]), offsets)).all()


def test_stating_the_default_token_budget_changes_nothing():
    load, budget = Load(1000, 200, 64, mode="closed"), scheduler_limits(deployment())[1]
    assert mean(load, max_num_batched_tokens=budget) == mean(load)


def test_a_client_s_cap_makes_an_overload_a_closed_loop():
    closed, capped = mean(Load(1000, 200, 16)), mean(Load(1000, 200, 16, rate=20))
    assert capped.stable
    assert capped[:-1] == pytest.approx(closed[:-1], rel=0.15)


def test_bursty_arrivals_and_uneven_prompts_wait_longer():
    load = Load(4000, 200, rate=0.8 * capacity(deployment(), Load(4000, 200, rate=1), SHIPPED))
    even, bursty = (mean(replace(load, burstiness=shape)).ttft_ms for shape in (np.inf, 0.25))
    assert even < mean(load).ttft_ms < min(bursty, mean(replace(load, input_spread=1)).ttft_ms)


def test_a_cached_token_is_not_free():
    cold, warm = (mean(Load(2500, 300, 128, cache_hit=hit), gpu="H200").output_tok_s for hit in (0, 0.7))
    assert warm / cold == pytest.approx(1.86, rel=0.1)


def test_a_finite_overload_waits_in_proportion_to_its_length():
    most = capacity(deployment(), Load(4000, 200, rate=1), SHIPPED)
    found = mean(Load(4000, 200, rate=2 * most, num_requests=10_000))
    assert found.ttft_ms / 1000 == pytest.approx(10_000 / most / 4, rel=0.05)


def test_in_a_burst_the_mean_request_waits_for_half_of_the_prompts():
    alone, burst = mean(Load(8000, 200, 1)), mean(Load(8000, 200, 32, mode="closed", num_requests=32))
    assert burst.ttft_ms == pytest.approx(16.5 * alone.ttft_ms, rel=0.15)
    assert mean(Load(8000, 200, 32)).ttft_ms < mean(Load(8000, 200, 32, mode="closed")).ttft_ms < burst.ttft_ms


def test_settings_move_the_answer_the_right_way():
    one, busy = Load(1000, 1000, 1), Load(8000, 1000, 200)
    plain = mean(one).tpot_ms
    assert plain / 2 < mean(one, tp=2).tpot_ms < plain <= mean(one, pp=2).tpot_ms
    assert mean(one, weight_dtype="fp8").tpot_ms < 0.8 * plain
    assert mean(one, spec_decode="acceptance=0.8").tpot_ms < 0.6 * plain < mean(one, spec_decode="acceptance=0").tpot_ms
    assert mean(busy, kv_dtype="fp8").running == pytest.approx(2 * mean(busy).running, abs=1)
    assert mean(busy, kv_cache_tokens=85_000).running == pytest.approx(9.5, abs=0.5)
    assert mean(busy, pp=2).output_tok_s > 1.3 * mean(busy).output_tok_s
    assert mean(replace(busy, concurrency=400), dp=2).output_tok_s == pytest.approx(2 * mean(busy).output_tok_s)
    short = Load(8000, 10, 32)
    assert mean(short, max_num_batched_tokens=512).tpot_ms < mean(short, max_num_batched_tokens=8192).tpot_ms / 4


def test_ranks_beyond_one_machine_lose_its_fast_link():
    inside, beyond = (answer(Load(8000, 100, 1), model="Llama-3.1-70B", tp=tp) for tp in (8, 16))
    assert beyond["pred_tpot_mean_ms"] > inside["pred_tpot_mean_ms"]
    assert "50 GB/s" in beyond["assumed"]


def test_experts_spread_over_replicas_make_room():
    with pytest.raises(InputError, match="does not fit"):
        mean(Load(1000, 1000, 64), model="DeepSeek-R1", gpu="H200", dp=8)
    assert mean(Load(1000, 1000, 64), model="DeepSeek-R1", gpu="H200", dp=8, ep=8).running == 64
