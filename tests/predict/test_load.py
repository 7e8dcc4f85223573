"""From a point's labels to a load."""

import pytest

from sweepfit.configs.labels import Labels
from sweepfit.predict.load import Load, load_of


def test_reads_the_columns_of_public_data():
    labels = Labels(load_mode="burst", num_requests=50, extra={"nominal_input": 1024, "nominal_output": 128})
    assert load_of(labels) == Load(1024, 128, 50, mode="closed", num_requests=50, nominal=True, may_repeat_prompts=True)
    assert load_of(Labels(input_tokens=9, output_tokens=9, concurrency=4, load_mode="closed")).requests == 40


@pytest.mark.parametrize(("mode", "users", "rate"), [(None, None, 2), ("open", None, 2), ("steady", 4, None)])
def test_the_mode_decides_between_users_and_a_rate(mode, users, rate):
    load = load_of(Labels(input_tokens=9, output_tokens=9, concurrency=4, request_rate=2, load_mode=mode))
    assert (load.concurrency, load.rate) == (users, rate)
