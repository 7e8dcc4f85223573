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
