import json
import random

import pytest

from sweepfit.api import InputError, compare
from sweepfit.results.audit import audit
from sweepfit.results.compare import compare_points


def run(speed=1.0, noise=0.0, repeats=1, levels=(1, 8), rng=None, **columns):
    rng = rng or random.Random(speed)
    return [
        {"concurrency": users, "output_tok_s": 100 * users**0.5 * speed * rng.lognormvariate(0, noise)} | columns
        for users in levels
        for _ in range(repeats)
    ]


def verdicts(baseline, candidate):
    return [row["verdict"] for row in compare_points(audit(baseline), audit(candidate), 0.05)]


def save(path, points):
    path.write_text("\n".join(",".join(map(str, row)) for row in [points[0], *(point.values() for point in points)]))
    return path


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


def test_runs_with_nothing_in_common_are_refused(tmp_path):
    with pytest.raises(InputError, match="no level to pair"):
        compare(save(tmp_path / "a.csv", run(input_tokens=100)), save(tmp_path / "b.csv", run(input_tokens=900)))


def test_the_exit_status(tmp_path, cli):
    runs = {"a": run(), "slow": run(0.8), "broken": run(num_requests=10, failed=5)}
    a, slow, broken = (str(save(tmp_path / f"{name}.csv", points)) for name, points in runs.items())
    assert "WORSE" in cli("compare", a, slow, status=1).stdout
    allowed = cli("compare", a, slow, "--threshold", "30%", "--format", "json")
    assert [row["change"] for row in json.loads(allowed.stdout)] == pytest.approx([-0.2, -0.2])
    cli("compare", a, broken, status=3)
    with pytest.raises(InputError, match="threshold"):
        compare(a, a, threshold=float("nan"))
