"""Regression curves, for points that can carry no step model."""

from dataclasses import replace

import pytest

from sweepfit import api
from sweepfit.common.errors import InputError
from sweepfit.fit.calibrate import fit_points
from sweepfit.predict.rows import predict_rows
from sweepfit.results.load import load_points
from tests.support import SAMPLES
from tests.support.predicting import FIGURES, LEVELS, LLAMA, ask, calibrated, point, write

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def curve(tmp_path_factory):
    folder = tmp_path_factory.mktemp("curve")
    points = [point(users, model="tiny", gpu="CPU", engine="llama.cpp") for users in LEVELS]
    return api.fit(write(folder / "cpu.csv", points), out=folder / "calibration.json")


def test_llama_cpp_gets_a_curve(curve):
    answer = ask(curve["calibration"])
    for name in FIGURES:
        assert answer[f"pred_{name}"] == pytest.approx(point(48)[name], rel=0.03)
        assert answer[f"pred_{name}_lo"] < point(48)[name] < answer[f"pred_{name}_hi"]
    assert (answer["gpu"], answer["basis"]) == ("CPU", "interpolated")
    assert "on CPU" in answer["basis_note"]
    assert [score["method"] for score in curve["held_out"]] == ["curve"] * 3


@pytest.mark.parametrize("flags", [{"input_tokens": 4000}, {"concurrency": 4000}, {"gpu": "H100"}, {"tp": 2}])
def test_a_curve_answers_only_for_what_was_swept(curve, flags):
    with pytest.raises(InputError):
        ask(curve["calibration"], **flags)


@pytest.mark.parametrize("labels", [{"gpu": "CPU"}, {"gpu": None}, {"engine": "llama.cpp"}])
def test_points_that_are_not_of_a_gpu_server_calibrate_none(labels):
    calibration = calibrated([point(users, **labels) for users in LEVELS[:3]])
    assert len(calibration.curves) + len(calibration.measured) == 1
    assert ask(calibration, **LLAMA, engine="vllm") == ask(**LLAMA, engine="vllm")


def test_a_sweep_of_hundreds_of_levels_is_thinned_and_still_follows_them_all():
    points = [replace(one, engine="llama.cpp") for one in load_points(SAMPLES / "faults" / "one300.csv")]
    found = predict_rows(points, fit_points(points).calibration)
    assert {prediction.basis for prediction in found} == {"measured"}
    for p, prediction in zip(points, found, strict=True):
        assert prediction.figures["tpot_mean_ms"].value == pytest.approx(p.tpot_mean_ms, rel=0.03)


def test_names_the_options_that_a_curve_ignores(curve, caplog):
    ask(curve["calibration"], max_num_batched_tokens=512)
    assert "max_num_batched_tokens has no effect" in caplog.text
