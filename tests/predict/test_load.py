"""From a point's labels to a load."""

import math

import pytest

from sweepfit.bench.prompts import BURSTY_SHAPE, JITTER, LOGNORMAL_SIGMA
from sweepfit.common.errors import InputError
from sweepfit.configs.labels import Labels
from sweepfit.predict.load import SPREADS, Load, load_of


def test_reads_the_columns_of_public_data():
    labels = Labels(load_mode="burst", num_requests=50, extra={"nominal_input": 1024, "nominal_output": 128})
    assert load_of(labels) == Load(1024, 128, 50, mode="closed", num_requests=50, nominal=True, may_repeat_prompts=True)
    assert load_of(Labels(input_tokens=9, output_tokens=9, concurrency=4, load_mode="closed")).requests == 40


@pytest.mark.parametrize(("mode", "users", "rate"), [(None, None, 2), ("open", None, 2), ("steady", 4, None)])
def test_the_mode_decides_between_users_and_a_rate(mode, users, rate):
    load = load_of(Labels(input_tokens=9, output_tokens=9, concurrency=4, request_rate=2, load_mode=mode))
    assert (load.concurrency, load.rate) == (users, rate)


def load(**columns):
    extra = {name: columns.pop(name) for name in list(columns) if name not in vars(Labels())}
    return load_of(Labels(**{"input_tokens": 1000, "output_tokens": 200} | columns, extra=extra))


@pytest.mark.parametrize(
    ("columns", "spreads", "guessed"),
    [
        ({"output_tokens": 200.1, "input_tokens": 999.5}, (0, 0), False),
        ({"output_tokens": 200.1, "input_tokens": 999.5, "source": "someone"}, (1, 1), True),
        ({"output_tokens": 200.1, "output_tok_s": 50}, (0, 0.058), True),
        ({"output_tokens": 200.1, "source": "someone", "lengths": "fixed"}, (0, 0), False),
        ({"workload": '{"lengths": "lognormal"}'}, (0.658, 0.658), False),
        ({"dataset": "ShareGPT_V3.json"}, (1, 1), False),
        ({"nominal_input": 1250, "nominal_output": 250}, (0.144, 0.144), False),
        ({"nominal_input": 1250, "nominal_output": 200}, (0, 0), False),
    ],
)
def test_the_spread_is_guessed_only_for_a_measurement_that_does_not_state_it(columns, spreads, guessed):
    found = load(concurrency=8, **columns)
    assert (found.input_spread, found.spread) == pytest.approx(spreads, abs=1e-3)
    assert found.spread_is_guess == guessed


@pytest.mark.parametrize("lengths", SPREADS)
def test_the_spreads_are_those_that_bench_draws(lengths):
    half_widths = {"fixed": (0, 0), "jitter": (0, JITTER), "uniform": (0.5, 0.5)}
    expected = [width / 3**0.5 for width in half_widths.get(lengths, ())] or [math.expm1(LOGNORMAL_SIGMA**2) ** 0.5] * 2
    assert SPREADS[lengths] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"load_mode": "open_capped", "concurrency": 32, "request_rate": 10}, (32, 10, None, 1)),
        ({"request_rate": 10, "client_cap": "440", "burstiness": "inf"}, (440, 10, None, 1e15)),
        ({"load_mode": "closed", "concurrency": 4, "client_cap": 4, "offered_rate": "1.5"}, (4, 1.5, 40, 1)),
        ({"load_mode": "closed", "concurrency": 4, "client_cap": 4, "offered_rate": "inf"}, (4, None, 40, 1)),
        ({"load_mode": "steady_batch", "concurrency": 8, "num_requests": 50}, (8, None, None, 1)),
        ({"load_mode": "trace", "num_requests": 50}, (50, None, 50, 1)),
        ({"request_rate": 2, "workload": '{"arrivals": "bursty"}'}, (None, 2, None, BURSTY_SHAPE)),
    ],
)
def test_reads_loads_as_public_results_state_them(columns, expected):
    found = load(**columns)
    assert (found.concurrency, found.rate, found.requests, found.burstiness) == expected


@pytest.mark.parametrize("name", ["lengths", "burstiness", "client_cap"])
def test_a_bad_detail_is_named(name):
    with pytest.raises(InputError, match=name):
        load(request_rate=1, **{name: "some"})
