import json
import shutil

import pytest

from sweepfit.api import InputError, check, import_results
from tests.support import SAMPLES

GEMMA = "model,concurrency,req_s\n" + "".join(
    f"Gemma 3 {size},{users},{rate}\n"
    for size, rates in (("12B", (1.00, 1.98, 2.96, 8.19)), ("27B", (1.05, 1.97, 4.00, 4.12)))
    for users, rate in zip((16, 32, 64, 128), rates, strict=True)
)


def test_check_tells_a_jump_from_a_plateau(cli, tmp_path):
    (tmp_path / "gemma.csv").write_text(GEMMA)
    points = check(tmp_path / "gemma.csv")
    assert [point["valid"] for point in points] == [True, True, True, False, True, True, True, True]
    assert [point["shape"] for point in points[4:]] == ["rising", "rising", "knee", "plateau"]
    table = cli("check", "gemma.csv", status=3).stdout
    assert "2.77x for 2x the users" in table
    assert "plateau: the knee is at 64 users. Highest trusted level: 128 users" in table


def test_the_table_shows_what_is_uncertain_or_derived(cli, tmp_path):
    columns = "concurrency,output_tok_s,output_tok_s_hi,e2e_mean_ms,latency_basis"
    (tmp_path / "points.csv").write_text(f"{columns}\n4,100,117,900,derived\n")
    lines = cli("check", "points.csv").stdout.splitlines()
    assert lines[2].split() == ["4", "100", "17", "900", "ok"]
    assert lines[3].startswith("At 4 users: E2E is derived")


@pytest.mark.slow
def test_the_public_sweeps(shared):
    points = check(shared / "data/public/sweeps.csv")
    stalled = [point for point in points if point["source"] == "sariekr" and point["concurrency"] >= 64]
    assert len(stalled) == 20
    assert all("concurrency_not_reached" in str(point["flags"]) for point in stalled)
    sound = [point for point in points if not point.get("suspect") and point["source"] != "sariekr"]
    assert sum(not point["valid"] for point in sound) <= 0.02 * len(sound)


def test_our_h200_points(shared):
    points = check(shared / "data/measured/h200.csv")
    for point in points:
        suspect, flags = point.get("suspect", ""), [flag["code"] for flag in point["flags"]]
        assert point["valid"] == ("stalls" not in suspect)
        assert ("outside_engine" in flags) == ("outside" in suspect)
    collapsed = [p["concurrency"] for p in points if "gpt-oss" in p["model"] and "collapse" in str(p["flags"])]
    assert collapsed == [256, 512]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:200]), "cut short"),
        (lambda file: file.unlink(), "missing"),
        (lambda file: shutil.rmtree(file.parent), "missing"),
    ],
)
def test_a_damaged_requests_file_is_named_and_spoils_nothing(cli, tmp_path, damage, words):
    folder = shutil.copytree(SAMPLES / "results-v1", tmp_path / "run")
    assert "requests_file" not in cli("check", folder).stdout
    (file,) = (folder / "requests").iterdir()
    damage(file)
    (point,) = check(tmp_path)
    (flag,) = (flag for flag in point["flags"] if flag["code"] == "requests_file")
    assert point["valid"] and file.name in flag["evidence"] and words in flag["evidence"]


def test_an_imported_point_is_not_expected_to_have_its_requests(cli, tmp_path):
    import_results(SAMPLES / "results-v1", out=tmp_path / "all")
    assert "requests_file" not in cli("check", "all").stdout


@pytest.mark.parametrize("rate", [-1, 0, "x", True, 1e99])
def test_a_bad_rate_is_blamed_on_its_column(rate):
    with pytest.raises(InputError) as refusal:
        check(SAMPLES / "results-v1", rate=rate)
    assert refusal.value.field == "request_rate"


@pytest.mark.parametrize("column", ["output_tok_s", "tp", "seed"])
def test_true_is_not_a_number(tmp_path, column):
    (tmp_path / "run.json").write_text(json.dumps({"point_id": "a", "sweep_id": "b", "req_s": 1, column: True}))
    with pytest.raises(InputError) as refusal:
        check(tmp_path / "run.json")
    assert refusal.value.field == column
