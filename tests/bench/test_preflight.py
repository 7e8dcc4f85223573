import pytest

from sweepfit.bench.preflight import choose_lengths
from sweepfit.configs.workload import Workload


@pytest.mark.parametrize(
    ("given_lengths", "limit", "expected"),
    [
        ({}, None, (1000, 1000)),
        ({}, 2048, (1000, 1000)),
        ({}, 1024, (487, 487)),
        ({"input_tokens": 914}, 1024, (914, 99)),
    ],
)
def test_default_lengths(given_lengths, limit, expected):
    assert choose_lengths(Workload(**given_lengths), [], limit) == expected
