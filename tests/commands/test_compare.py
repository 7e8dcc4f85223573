import json

import pytest

from sweepfit.api import InputError, compare


def run(speed=1.0, **columns):
    return [{"concurrency": users, "output_tok_s": 100 * users**0.5 * speed} | columns for users in (1, 8)]


def save(path, points):
    path.write_text("\n".join(",".join(map(str, row)) for row in [points[0], *(point.values() for point in points)]))
    return path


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


TAILS = {"num_requests": 500, "ttft_p50_ms": 100, "ttft_p99_ms": 300, "tpot_p50_ms": 10, "tpot_p99_ms": 12}
GOOD = {"num_requests": 500, "req_s": 2, "goodput_req_s": 1.9}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "flags", "status", "word"),
    [
        (run(**TAILS), run(**TAILS | {"ttft_p99_ms": 1200}), "--percentile p99", 1, "WORSE"),
        (run(**TAILS), run(**TAILS | {"ttft_p99_ms": 600, "num_requests": 20}), "--percentile 99", 0, "few_samples"),
        (run(**TAILS), run(**TAILS), "--percentile 95", 3, "ABSENT"),
        (run(), run()[:1], "--all-levels", 1, "MISSING"),
        (run()[:1], run(), "--all-levels", 0, "unmatched"),
        (run(**GOOD), run(**GOOD | {"goodput_req_s": 1.2}), "--goodput", 1, "WORSE"),
        (run(**GOOD), run(**GOOD | {"goodput_req_s": 0}), "--goodput", 1, "-100.0%"),
        (run(**GOOD), run(), "--goodput", 3, "ABSENT"),
        (run(**TAILS), run(**TAILS), "--percentile 99 --ttft-target-ms 200", 1, "MISSED"),
        (run(**TAILS), run(**TAILS), "--percentile 99 --ttft-target-ms 290 --tpot-target-ms 20", 0, "2 noise, 2 met"),
        (run(**TAILS), run(**TAILS), "--tpot-target-ms 20", 3, "ABSENT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gate_fails_only_when_asked_for(tmp_path, cli, before, after, flags, status, word):
    paths = str(save(tmp_path / "a.csv", before)), str(save(tmp_path / "b.csv", after))
    assert not {row["verdict"] for row in compare(*paths)} - {"same", "unmatched"}
    assert word in cli("compare", *paths, *flags.split(), status=status).stdout


def test_a_percentile_that_results_do_not_hold_is_refused():
    with pytest.raises(InputError, match="50, 95 or 99"):
        compare("a", "b", percentile=90)
