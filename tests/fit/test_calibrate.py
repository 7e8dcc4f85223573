"""Fitting the step-time model, and predicting from the fit."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.reference import OWN_POINTS
from sweepfit import api
from sweepfit.fit.calibrate import fit_points
from sweepfit.results.load import load_points
from sweepfit.results.point import Point
from tests.support.predicting import FIGURES, LEVELS, LLAMA, ask, calibrated, point, write

pytestmark = pytest.mark.slow


def width(answer):
    return np.log(answer["pred_tpot_mean_ms_hi"] / answer["pred_tpot_mean_ms_lo"])


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    return api.fit(write(folder / "six.csv", [point(users) for users in LEVELS]), out=folder / "calibration.json")


def test_six_points_are_enough(fitted):
    truth, before, after = point(48), ask(**LLAMA), ask(fitted["calibration"])
    assert before["pred_tpot_mean_ms"] < 0.75 * truth["tpot_mean_ms"]
    for name, tolerance in zip(FIGURES, (0.04, 0.04, 0.12), strict=True):
        assert after[f"pred_{name}"] == pytest.approx(truth[name], rel=tolerance)
        assert after[f"pred_{name}_lo"] < truth[name] < after[f"pred_{name}_hi"]
    assert width(after) < width(before) / 2
    assert all(score["median_error"] < score["uncalibrated_median_error"] / 3 for score in fitted["held_out"])


def test_every_answer_names_its_basis(fitted):
    file = fitted["calibration"]
    asked = [ask(file, concurrency=32), ask(file), ask(file, input_tokens=8000), ask(file, **LLAMA, tp=2), ask(**LLAMA)]
    assert [a["basis"] for a in asked] == ["measured", "interpolated", "extrapolated", "transferred", "specifications"]
    assert width(asked[2]) > 1.5 * width(asked[1])
    assert ask(**LLAMA, tp=2)["pred_tpot_mean_ms"] < asked[3]["pred_tpot_mean_ms"]
    assert ask(file, model="Llama-3.1-8B-Instruct", gpu="NVIDIA H100 80GB HBM3")["basis"] == "interpolated"


def test_advises_what_the_sweep_did_not_cover(fitted):
    best = fitted["measure_next"][0]
    assert best["input_tokens"] != 1000 or best["concurrency"] not in LEVELS
    assert best["narrows_by"] > 0.05


@pytest.mark.parametrize("bad_level", [1, 32, 128])
def test_one_bad_point_does_no_harm(bad_level):
    points = [point(users) for users in (*LEVELS, 8)]
    bad = points[LEVELS.index(bad_level)]
    bad |= {"output_tok_s": bad["output_tok_s"] / 3, "tpot_mean_ms": bad["tpot_mean_ms"] * 3}
    calibration, _, findings = fit_points([Point(**row) for row in points], validate=bad_level == 32)
    assert ask(calibration)["pred_tpot_mean_ms"] == pytest.approx(point(48)["tpot_mean_ms"], rel=0.06)
    assert [found.load for found in findings.outliers] == ["32 users"] * (bad_level == 32)


def test_real_points_calibrate_an_unknown_card():
    """Our H200's points, labelled as an unknown card whose data sheet overstates it."""
    points = [p for p in load_points(OWN_POINTS) if "Llama" in p.model and not p.extra.get("suspect")]
    faster = "bandwidth_gb_s=6000,memory_gib=140,tflops=1500"
    calibration = fit_points([replace(p, gpu=faster) for p in points[::5]]).calibration
    rest = [p for i, p in enumerate(points) if i % 5 and p.tpot_mean_ms and p.load_mode == "steady"]
    loads = ("concurrency", "input_tokens", "output_tokens", "cache_hit")
    found = [
        ask(calibration, **{name: getattr(p, name) for name in loads})["pred_tpot_mean_ms"] / p.tpot_mean_ms
        for p in rest
    ]
    assert np.median(abs(np.log(found))) < 0.04


def test_no_points_give_the_shipped_answer():
    assert ask(calibrated([]), **LLAMA) == ask(**LLAMA)


def test_two_settings_of_one_deployment_stay_apart():
    slow = [point(u, engine_flags="--enforce-eager", tpot_mean_ms=30 + u / 10, output_tok_s=None) for u in LEVELS]
    calibration = calibrated([point(users) for users in LEVELS] + slow)
    assert ask(calibration)["pred_tpot_mean_ms"] == pytest.approx(point(48)["tpot_mean_ms"], rel=0.05)


def test_a_question_that_states_no_lengths_is_about_those_that_were_measured():
    """Users who start together stay in step if their answers are equal, which triples this TTFT."""
    run = LLAMA | {"load_mode": "closed", "input_tokens": 1000, "output_tokens": 200}
    figures = {4: (520, 7.4, 55), 16: (1650, 9.1, 95), 64: (3400, 17.5, 200)}
    rows = [run | dict(zip(FIGURES, own, strict=True), concurrency=users) for users, own in figures.items()]
    own = calibrated([row | {"extra": {"lengths": "jitter"}} for row in rows])
    unstated, fixed = (ask(own, **run, concurrency=64, **lengths) for lengths in ({}, {"lengths": "fixed"}))
    assert unstated["pred_ttft_mean_ms"] == pytest.approx(200, rel=0.1)
    assert (unstated["basis"], fixed["basis"]) == ("measured", "extrapolated")


def test_a_fleet_is_sized_for_the_lengths_that_were_measured():
    own = calibrated([point(users, extra={"lengths": "lognormal"}) for users in LEVELS])
    asked = LLAMA | {"tp": 1, "rate": 500, "input_tokens": 1000, "output_tokens": 1000, "calibration": own}
    unstated, lognormal, fixed = (api.size(**asked, lengths=one)["gpus"] for one in (None, "lognormal", "fixed"))
    assert unstated == lognormal > fixed


def test_even_arrivals_do_not_count_as_a_measurement_of_random_ones(tmp_path):
    rows = [point(8, concurrency=None, request_rate=rate, output_tok_s=1000 * rate) for rate in (0.5, 1, 2)]
    for burstiness, basis in (("inf", "extrapolated"), (1, "measured")):
        api.fit(write(tmp_path / "rates.csv", [row | {"burstiness": burstiness} for row in rows]), out=tmp_path / "c")
        assert ask(tmp_path / "c", concurrency=None, rate=1)["basis"] == basis


def test_flags_that_a_file_gives_in_columns_of_its_own_are_the_deployments():
    rows = [point(users, extra={"enforce_eager": True}) for users in (1, 16)]
    assert calibrated(rows).measured[0].labels.engine_flags == "--enforce-eager"
