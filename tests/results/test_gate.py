import json
from statistics import NormalDist

import numpy as np
import pytest

from sweepfit.common.errors import InputError
from sweepfit.results.compare import compare_points
from sweepfit.results.gate import check_targets
from sweepfit.results.point import Point

SIGMA = 0.6
TRUE_P99_MS = 100 * np.exp(SIGMA * NormalDist().inv_cdf(0.99))


def sweep(rng, samples, tail=1.0):
    points = []
    for users in (1, 4, 16, 64):
        p50, p95, p99 = np.percentile(100 * rng.lognormal(0, SIGMA, samples), (50, 95, 99))
        tails = {"ttft_p50_ms": p50, "ttft_p95_ms": p95, "ttft_p99_ms": tail * p99}
        points.append(Point(valid=True, concurrency=users, ttft_samples=samples, ttft_mean_ms=120, **tails))
    return points


def share_failed(samples, tail):
    """Of 100 sweeps: against another, and against a target."""
    rng, worse, missed = np.random.default_rng(samples), 0, 0
    for _ in range(100):
        before, after = sweep(rng, samples), sweep(rng, samples, tail)
        worse += any(row.verdict == "worse" for row in compare_points(before, after, 0.05, ["ttft_p99_ms"]))
        missed += any(check.verdict == "missed" for check in check_targets(after, TRUE_P99_MS, None, 99))
    return worse / 100, missed / 100


@pytest.mark.slow
@pytest.mark.parametrize("samples", [10, 100, 1000])
def test_noise_seldom_fails_a_percentile(samples):
    assert max(share_failed(samples, 1)) <= 0.08


@pytest.mark.slow
@pytest.mark.parametrize(("samples", "tail"), [(200, 4), (2000, 1.5)])
def test_a_worse_tail_fails(samples, tail):
    assert min(share_failed(samples, tail)) >= 0.95


def test_a_median_over_the_target_proves_an_uncertain_tail_missed():
    def verdict(target_ms, valid=True):
        point = Point(valid=valid, concurrency=1, ttft_samples=10, ttft_p50_ms=1000, ttft_p99_ms=2000)
        return check_targets([point], target_ms, None, 99)[0].verdict

    assert [verdict(ms) for ms in (600, 1500, 3000)] == ["missed", "noise", "few_samples"]
    assert verdict(3000, valid=False) == "invalid"


def test_goodput_under_other_targets_is_not_compared():
    def run(target_ms):
        workload = json.dumps({"ttft_target_ms": target_ms, "tpot_target_ms": None})
        return [Point(valid=True, concurrency=1, req_s=1, goodput_req_s=0, workload=workload)]

    assert compare_points(run(100), run(100), 0.05, ["goodput_req_s"])[-1].verdict == "same"
    with pytest.raises(InputError, match="different targets"):
        compare_points(run(100), run(900), 0.05, ["goodput_req_s"])
