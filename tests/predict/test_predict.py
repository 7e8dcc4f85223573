"""The predictor's physics, on the shipped calibration."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sweepfit.common.errors import InputError
from sweepfit.fit.ship import OWN_POINTS
from sweepfit.predict.answer import answers, capacity, means
from sweepfit.predict.calibration.coefficients import COEFFICIENTS, values
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.calibration.intervals import most_informative
from sweepfit.predict.deployment import Load, deployment_of, load_of
from sweepfit.predict.memory.vllm import weight_bytes
from sweepfit.predict.model.arrays import stack, with_slopes
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.roofline import ceiling_tok_s, max_output_tok_s
from sweepfit.predict.model.serving import kv_room, prompt_room
from sweepfit.predict.rows import predict_rows

SHIPPED = load_calibration()
MODELS = ["Llama-3.1-8B", "Qwen3-30B-A3B", "gpt-oss-120b", "gemma-3-27b-it", "DeepSeek-R1", "Qwen3.5-27B", "1B"]


def deployment(model="Llama-3.1-8B", gpu="H100", **columns):
    return deployment_of({"model": model, "gpu": gpu, "kv_dtype": "auto", **columns})


def mean(load, **columns):
    return means(deployment(**columns), load, SHIPPED)


def answer(load, tails=False, **columns):
    return answers(deployment(**columns), [load], SHIPPED, tails)[0]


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


def fitting(d, load):
    try:
        return means(d, load, SHIPPED)
    except InputError:
        assume(False)


@settings(max_examples=200)
@given(deployments, users | rates | runs | finite_rates)
def test_never_above_the_roofline(d, load):
    found = fitting(d, load)
    assert 0 < found.output_tok_s <= ceiling_tok_s(case_of(d, load))
    if not d.speculation:
        assert found.tpot_ms >= weight_bytes(d.model).dense / d.tp / d.gpu.bandwidth_gb_s / 1e6


@settings(max_examples=200)
@given(deployments, users | rates, st.sampled_from([1.05, 2]))
def test_never_faster_with_more_load(d, load, factor):
    more = {"rate": load.rate * factor} if load.rate else {"concurrency": int(load.concurrency * factor) + 1}
    before, after = fitting(d, load), fitting(d, replace(load, **more))
    for name in ("ttft_ms", "tpot_ms", "e2e_ms"):
        assert getattr(after, name) >= getattr(before, name) * (1 - 1e-9)


@settings(max_examples=200)
@given(deployments, users | rates, st.sampled_from([1.05, 2]))
def test_never_faster_with_a_longer_context(d, load, factor):
    longer = replace(load, input_tokens=load.input_tokens * factor)
    before, after = fitting(d, load), fitting(d, longer)
    assert after.output_tok_s <= before.output_tok_s * (1 + 1e-9)
    assert after.ttft_ms >= before.ttft_ms
    assert after.e2e_ms >= before.e2e_ms
    # A full cache or prompt budget admits fewer requests, and those few do decode faster while the rest wait.
    case, k = case_of(d, longer), SHIPPED.settle(d)[1]
    if after.running / d.dp < 0.999 * min(kv_room(case, k), prompt_room(case, k)):
        assert after.tpot_ms >= before.tpot_ms * (1 - 1e-9)


@given(deployments, users)
def test_littles_law_holds_in_steady_state(d, load):
    found = fitting(d, load)
    assert found.req_s * found.e2e_ms / 1000 == pytest.approx(load.concurrency, rel=1e-6)


@settings(max_examples=25)
@given(deployments, users | rates | runs | finite_rates)
def test_intervals_and_percentiles_are_in_order(d, load):
    fitting(d, load)
    found = answers(d, [load], SHIPPED, tails=True)[0]
    for name in (key.removesuffix("_lo") for key, value in found.items() if key.endswith("_lo") and value is not None):
        assert 0 < found[f"{name}_lo"] < found[name] <= found[f"{name}_hi"]
    if found["pred_e2e_mean_ms"]:
        assert found["pred_e2e_p50_ms"] <= found["pred_e2e_p95_ms"] <= found["pred_e2e_p99_ms"]


@given(deployments, users | rates | runs | finite_rates)
def test_the_fit_and_the_answers_use_one_model(d, load):
    found = fitting(d, load)
    assume(found.stable)
    logs = with_slopes(stack([case_of(d, load)]), SHIPPED.total_offsets(d)[None])[0][0]
    assert np.exp(logs) == pytest.approx([found.output_tok_s, found.tpot_ms, found.ttft_ms, found.e2e_ms], rel=1e-6)


@pytest.mark.parametrize("offset", [-1e6, 1e6])
def test_no_offset_takes_a_coefficient_past_its_bounds(offset):
    for name, value in vars(values(np.full(len(COEFFICIENTS), offset))).items():
        assert COEFFICIENTS[name].low <= value <= COEFFICIENTS[name].high


def test_the_shipped_answer_agrees_with_our_h200():
    with OWN_POINTS.open() as file:
        rows = [{k: v for k, v in row.items() if v} for row in csv.DictReader(file) if not row["suspect"]]
    found = predict_rows(rows, SHIPPED)
    for name, typical, worst in (
        ("output_tok_s", 0.03, 0.15),
        ("tpot_mean_ms", 0.03, 0.08),
        ("ttft_mean_ms", 0.1, 0.5),
    ):
        errors = [abs(a[f"pred_{name}"] / float(r[name]) - 1) for r, a in zip(rows, found, strict=True) if name in r]
        assert np.median(errors) < typical
        assert max(errors) < worst


def test_warns_where_our_api_process_saturated():
    assert "API process" in answer(Load(200, 200, 512), gpu="H200")["assumed"]
    assert "API process" in answer(Load(1000, 1000, 256), gpu="H200")["assumed"]
    assert answer(Load(1000, 1000, 64), gpu="H200")["assumed"] is None


def test_a_cached_token_is_not_free():
    cold, warm = (mean(Load(2500, 300, 128, cache_hit=hit), gpu="H200").output_tok_s for hit in (0, 0.7))
    assert warm / cold == pytest.approx(1.86, rel=0.1)


def test_past_capacity_an_open_load_is_unstable():
    most = capacity(deployment(), Load(1000, 200, rate=1), SHIPPED)
    below, above = (answer(Load(1000, 200, rate=most * share)) for share in (0.9, 1.1))
    assert below["stable"]
    assert below["pred_req_s"] == pytest.approx(0.9 * most)
    assert not above["stable"]
    assert above["pred_ttft_mean_ms"] is None
    assert above["pred_req_s"] == pytest.approx(most) == above["capacity_req_s"]


def test_a_finite_overload_waits_in_proportion_to_its_length():
    most = capacity(deployment(), Load(4000, 200, rate=1), SHIPPED)
    found = mean(Load(4000, 200, rate=2 * most, num_requests=10_000))
    assert found.ttft_ms / 1000 == pytest.approx(10_000 / most / 4, rel=0.05)


def test_in_a_burst_the_mean_request_waits_for_half_of_the_prompts():
    alone, burst = mean(Load(8000, 200, 1)), mean(Load(8000, 200, 32, mode="closed", num_requests=32))
    assert burst.ttft_ms == pytest.approx(16.5 * alone.ttft_ms, rel=0.15)
    assert mean(Load(8000, 200, 32)).ttft_ms < mean(Load(8000, 200, 32, mode="closed")).ttft_ms < burst.ttft_ms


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


def test_settings_move_the_answer_the_right_way():
    one, busy = Load(1000, 1000, 1), Load(8000, 1000, 200)
    plain = mean(one).tpot_ms
    assert plain / 2 < mean(one, tp=2).tpot_ms < plain <= mean(one, pp=2).tpot_ms
    assert mean(one, weight_dtype="fp8").tpot_ms < 0.8 * plain
    assert mean(one, spec_decode="acceptance=0.8").tpot_ms < 0.6 * plain < mean(one, spec_decode="acceptance=0").tpot_ms
    assert mean(busy, kv_dtype="fp8").running == pytest.approx(2 * mean(busy).running)
    assert mean(busy, kv_cache_tokens=85_000).running == pytest.approx(10)
    assert mean(busy, pp=2).output_tok_s > 1.3 * mean(busy).output_tok_s
    assert mean(replace(busy, concurrency=400), dp=2).output_tok_s == pytest.approx(2 * mean(busy).output_tok_s)
    short = Load(8000, 10, 32)
    assert mean(short, max_num_batched_tokens=512).tpot_ms < mean(short, max_num_batched_tokens=8192).tpot_ms / 4


def test_ranks_beyond_one_machine_lose_its_fast_link():
    inside, beyond = (answer(Load(8000, 100, 1), model="Llama-3.1-70B", tp=tp) for tp in (8, 16))
    assert beyond["pred_ttft_mean_ms"] > 2 * inside["pred_ttft_mean_ms"]
    assert "PCIe" in beyond["assumed"]


def test_experts_spread_over_replicas_make_room():
    with pytest.raises(InputError, match="does not fit"):
        mean(Load(1000, 1000, 64), model="DeepSeek-R1", gpu="H200", dp=8)
    assert mean(Load(1000, 1000, 64), model="DeepSeek-R1", gpu="H200", dp=8, ep=8).running == 64


def test_random_arrivals_have_a_long_tail_and_one_user_has_none():
    alone, crowd = answer(Load(4000, 200, 1), tails=True), answer(Load(4000, 200, rate=4), tails=True)
    assert alone["pred_ttft_p99_ms"] == pytest.approx(alone["pred_ttft_mean_ms"], rel=0.02)
    assert crowd["pred_ttft_p50_ms"] < crowd["pred_ttft_mean_ms"] < crowd["pred_ttft_p99_ms"] / 2
    assert crowd == answer(Load(4000, 200, rate=4), tails=True)


def test_intervals_widen_for_hardware_that_nobody_measured():
    known, new = (answer(Load(1000, 1000, 32), gpu=gpu) for gpu in ("H100", "Gaudi 3"))
    assert np.divide(*(a["pred_tpot_mean_ms_hi"] / a["pred_tpot_mean_ms"] for a in (new, known))) > 1
    assert "Gaudi 3" in new["assumed"]


def test_informative_points_are_spread_out():
    candidates = [(deployment(), Load(1000, 1000, users)) for users in (1, 2, 3, 4, 128, 129, 130)]
    assert sorted(index >= 4 for index in most_informative(candidates, SHIPPED, 2)) == [False, True]


def test_the_hardware_limit_is_the_data_sheets():
    point = {"model": "Llama-3.1-8B", "gpu": "H100", "concurrency": 1, "input_tokens": 10, "output_tokens": 100}
    assert max_output_tok_s(point) == pytest.approx(3350 / 15.01, rel=0.01)
    assert max_output_tok_s(point | {"gpu": "CPU"}) is None


def test_reads_the_columns_of_public_data():
    row = {"nominal_input": 1024, "nominal_output": 128, "load_mode": "burst", "num_requests": 50}
    assert load_of(row) == Load(1024, 128, 50, mode="closed", num_requests=50, nominal=True)
    assert load_of({"input_tokens": 9, "output_tokens": 9, "concurrency": 4, "load_mode": "closed"}).requests == 40
    assert deployment(spec_decode='{"method": "eagle", "num_speculative_tokens": 5}').speculation.tokens == 5
    assert (deployment(gpu_count=4).tp, deployment(gpu_count=4, tp=2).dp) == (4, 2)
