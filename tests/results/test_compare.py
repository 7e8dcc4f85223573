import random

import pytest

from sweepfit.results.audit import audit
from sweepfit.results.compare import compare_points
from sweepfit.results.point import Point


def run(speed=1.0, noise=0.0, repeats=1, levels=(1, 8), rng=None, **columns):
    rng = rng or random.Random(speed)
    return [
        {"concurrency": users, "output_tok_s": 100 * users**0.5 * speed * rng.lognormvariate(0, noise)} | columns
        for users in levels
        for _ in range(repeats)
    ]


def verdicts(baseline, candidate):
    runs = (audit(map(Point.from_row, rows)) for rows in (baseline, candidate))
    return [row.verdict for row in compare_points(*runs, 0.05)]


def test_the_direction_of_a_change():
    assert verdicts(run(), run(0.8)) == ["worse"] * 2
    assert verdicts(run(), run(1.2)) == ["better"] * 2
    assert verdicts(run(), run(0.97)) == ["same"] * 2
    assert verdicts(run(tpot_mean_ms=10), run(tpot_mean_ms=13)) == ["same", "worse"] * 2


def test_a_change_inside_the_intervals_is_noise():
    def point(value, width):
        return [
            {
                "concurrency": 1,
                "output_tok_s": value,
                "output_tok_s_lo": value - width,
                "output_tok_s_hi": value + width,
            }
        ]

    assert verdicts(point(100, 12), point(90, 12)) == ["noise"]
    assert verdicts(point(100, 1), point(90, 1)) == ["worse"]


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [2, 3])
def test_noise_rarely_fails_a_sweep_and_a_real_loss_does(repeats):
    rng, levels = random.Random(0), (1, 4, 16, 64, 256, 1024)

    def failures(speed, noise):
        return sum("worse" in verdicts(*(run(s, noise, repeats, levels, rng) for s in (1, speed))) for _ in range(200))

    assert failures(1, 0.08) <= 16
    assert failures(0.9, 0.02) >= 195


def test_sweeps_pair_by_workload_and_by_the_closest_deployment():
    before = (
        run(model="a", engine_version="1")
        + run(3, model="b", engine_version="1")
        + run(model="a", input_tokens=9, load_mode="open")
    )
    after = run(3, model="b", engine_version="2") + run(0.5, levels=(1, 2), model="a", engine_version="2")
    assert verdicts(before, after) == ["worse", "unmatched", "unmatched", "same", "same", "unmatched"]


def test_a_run_that_dropped_work_is_not_better():
    assert verdicts(run(), run(1.3, num_requests=100, failed=30)) == ["invalid"] * 2
