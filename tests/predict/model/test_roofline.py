"""What the data sheet allows."""

from dataclasses import replace

import pytest

from sweepfit.configs.labels import Labels
from sweepfit.predict.load import Load
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.roofline import max_output_tok_s, power_share
from tests.support.predicting import deployment


def test_the_hardware_limit_is_the_data_sheets():
    labels = Labels(model="Llama-3.1-8B", gpu="H100", concurrency=1, input_tokens=10, output_tokens=100)
    assert max_output_tok_s(labels) == pytest.approx(3350 / 15.01, rel=0.01)
    assert max_output_tok_s(replace(labels, gpu="CPU")) is None


def test_power_rises_from_idle_to_the_rating():
    case = case_of(deployment(gpu="H200"), Load(1000, 1000, concurrency=1))
    idle, one_user, full = (power_share(case, *load) for load in ((0, 0), (1, 203), (256, 20_000)))
    assert 700 * one_user == pytest.approx(504.7, rel=0.1)  # as our H200 drew
    assert 0 < idle < one_user / 2 < full == 1
