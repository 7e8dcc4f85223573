"""How wide intervals are, and what narrows them."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit import api
from sweepfit.common.errors import InputError
from sweepfit.configs.accelerators import shipped_accelerators
from sweepfit.configs.models.catalog import shipped_models
from sweepfit.predict.calibration.design import most_informative
from sweepfit.predict.calibration.intervals import HORIZON_S
from sweepfit.predict.load import Load
from tests.support.predicting import LEVELS, LLAMA, SHIPPED, answer, ask, calibrated, deployment, point


def width(row, name="tpot_mean_ms"):
    return row[f"pred_{name}_hi"] / row[f"pred_{name}_lo"]


@pytest.mark.parametrize(
    ("known", "new", "named"),
    [
        ({}, {"gpu": "Gaudi 3"}, "Gaudi 3"),
        ({}, {"engine": "lmdeploy"}, "lmdeploy"),
        ({"tp": 8}, {"tp": 16}, "beyond one machine"),
        ({}, {"engine_flags": "--enforce-eager"}, "eager"),
    ],
)
def test_what_has_no_data_gets_a_wider_interval_and_says_so(known, new, named):
    known, new = (answer(Load(1000, 1000, 32), **columns) for columns in (known, new))
    assert width(new) > width(known)
    assert named in new["assumed"] and named not in (known["assumed"] or "")


def test_ones_own_points_narrow_the_interval():
    own = calibrated([point(users) for users in LEVELS])
    near, far = (ask(own, **LLAMA, input_tokens=tokens) for tokens in (1000, 30_000))
    assert width(near) < min(1.25, width(far), width(ask(**LLAMA)))
    assert near["pred_tpot_mean_ms_lo"] < point(48)["tpot_mean_ms"] < near["pred_tpot_mean_ms_hi"]


@pytest.mark.parametrize("load", [{"concurrency": 300}, {"concurrency": 330}, {"rate": 5.5}, {"rate": 6.2}])
def test_an_interval_at_a_kink_stays_within_what_a_server_can_do(load):
    (row,) = api.predict(**LLAMA, **load, tails=False)
    assert 3 < row["pred_tpot_mean_ms_lo"] < row["pred_tpot_mean_ms_hi"] < 150
    assert 15 < row["pred_ttft_mean_ms_lo"] < row["pred_ttft_mean_ms_hi"] < 1000 * HORIZON_S


@pytest.mark.slow
@given(
    st.sampled_from(sorted(shipped_models())),
    st.sampled_from(sorted(shipped_accelerators())),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([Load(1000, 1000, 300), Load(8000, 100, 32, mode="closed"), Load(200, 2000, rate=0.5)]),
)
def test_every_interval_is_finite_and_holds_its_answer(model, gpu, tp, load):
    try:
        row = answer(load, model=model, gpu=gpu, tp=tp)
    except InputError:
        return
    for name in (name for name, value in row.items() if f"{name}_lo" in row and value is not None):
        assert 0 < row[f"{name}_lo"] <= row[name] <= row[f"{name}_hi"] < math.inf
    assert row["pred_tpot_mean_ms_lo"] > row["pred_tpot_mean_ms"] / 20
    assert width(row, "output_tok_s") < 10


def test_informative_points_are_spread_out():
    candidates = [(deployment(), Load(1000, 1000, users)) for users in (1, 2, 3, 4, 128, 129, 130)]
    assert sorted(index >= 4 for index in most_informative(candidates, SHIPPED, 2)) == [False, True]


def test_no_end_of_an_interval_beats_the_bandwidth():
    """An L4 reads 300 GB a second, and a token needs 15 GB of these weights."""
    row = answer(Load(1000, 1000, 1), tails=True, gpu="L4")
    assert min(row[f"pred_tpot_{name}_ms_lo"] for name in ("mean", "p99")) >= 50
    assert row["pred_request_tok_s_hi"] <= 20 and row["pred_e2e_mean_ms_lo"] >= 50_000


def test_the_median_of_an_overloaded_run_may_be_that_of_an_idle_server_or_of_a_queue():
    row = answer(Load(1000, 1000, rate=9, num_requests=1000), tails=True)
    assert row["pred_ttft_p50_ms_lo"] > answer(Load(1000, 1000, 1))["pred_ttft_mean_ms_lo"]
    assert row["pred_ttft_p50_ms_hi"] > row["pred_ttft_mean_ms_hi"] / 2


def test_an_interval_that_reaches_a_queue_says_so():
    light, heavy = (answer(Load(1000, 1000, rate=rate))["assumed"] for rate in (1, 6))
    assert "requests queue" in heavy and "requests queue" not in light


def test_a_rack_of_linked_gpus_is_one_machine():
    row = answer(Load(1000, 1000, 512), model="DeepSeek-R1", gpu="GB200 NVL72", dp=32, ep=32)
    assert "one machine" not in row["assumed"] and row["limit"] != "interconnect"


def test_size_and_memory_name_what_has_no_data_too():
    asked = LLAMA | {"gpu": "Gaudi 3"}
    for notes in (api.size(**asked, rate=1, input_tokens=9, output_tokens=9)["notes"], api.memory(**asked)["notes"]):
        assert any("no data covers a device like Gaudi 3" in note for note in notes)
