"""Answers for the labels of points."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.reference import OWN_POINTS
from sweepfit.common.errors import InputError
from sweepfit.configs.labels import Labels
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.rows import predict_rows
from sweepfit.results.load import load_points
from tests.support import SAMPLES
from tests.support.predicting import FIGURES, LLAMA, SHIPPED, ask, calibrated, point


@pytest.mark.slow
def test_an_ambiguous_calibration_asks_which():
    calibration = calibrated([point(4), point(4, tp=2)])
    with pytest.raises(InputError, match="several"):
        ask(calibration)
    assert ask(calibration, tp=2, concurrency=4)["basis"] == "measured"


def test_the_shipped_answer_agrees_with_our_h200():
    """Loosely: ours is one author among many, and the shipped calibration has no offset for a card."""
    points = [p for p in load_points(OWN_POINTS) if not p.extra.get("suspect")]
    pairs = list(zip(points, predict_rows(points, SHIPPED), strict=True))
    for name, typical, worst in zip(FIGURES, (0.08, 0.09, 0.15), (0.3, 0.3, 0.6), strict=True):
        errors = [abs(found.figures[name].value / getattr(p, name) - 1) for p, found in pairs if getattr(p, name)]
        assert np.median(errors) < typical
        assert max(errors) < worst


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input_tokens", 0),
        ("output_tokens", 1e9),
        ("concurrency", 10**9),
        ("num_requests", 0),
        ("pp", 0),
        ("dp", 10**9),
    ],
)
def test_a_row_that_a_file_allows_and_the_model_does_not_is_unanswered(name, value):
    good = Labels(**LLAMA, input_tokens=100, output_tokens=100, concurrency=4)
    bad, other = predict_rows([replace(good, **{name: value}), good], SHIPPED)
    assert (bad.field, other.basis) == (name, "specifications")


def test_nominal_lengths_are_not_replaced_by_the_calibrations():
    calibration = load_calibration(SAMPLES / "calibration-v1.json")
    row = Labels(gpu="H100", concurrency=16, extra={"nominal_input": 8000, "nominal_output": 200})
    assert predict_rows([row], calibration)[0].basis == "extrapolated"
