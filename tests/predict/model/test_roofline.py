"""What the data sheet allows."""

from dataclasses import replace

import pytest

from sweepfit.configs.labels import Labels
from sweepfit.predict.model.roofline import max_output_tok_s


def test_the_hardware_limit_is_the_data_sheets():
    labels = Labels(model="Llama-3.1-8B", gpu="H100", concurrency=1, input_tokens=10, output_tokens=100)
    assert max_output_tok_s(labels) == pytest.approx(3350 / 15.01, rel=0.01)
    assert max_output_tok_s(replace(labels, gpu="CPU")) is None
