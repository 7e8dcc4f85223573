import random
import time
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from sweepfit import api
from sweepfit.commands.run import measure_campaign
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.results import store
from sweepfit.results.point import Point
from tests.support.campaigning import (
    engines_alive,
    eventually,
    in_background,
    levels,
    plug_in_gpus,
    starts,
    write_campaign,
)

pytestmark = pytest.mark.slow


def test_a_campaign_may_grow_but_not_change(tmp_path, out, capfd):
    first = measure_campaign(write_campaign(tmp_path, workloads=[{"concurrency": 1}]), out)
    assert measure_campaign(tmp_path / "campaign.yaml", out) == first
    assert len(starts(tmp_path)) == 1, "nothing is missing, so no engine starts"
    grown = measure_campaign(write_campaign(tmp_path), out)
    assert [point.output_tok_s for point in grown][:1] == [first[0].output_tok_s] and levels(out) == [1, 2]
    for change in ({"deployments": [{"flags": "--new"}]}, {"workloads": [{"input_tokens": 17}]}):
        with pytest.raises(InputError, match="holds 2 points of other settings"):
            api.run(write_campaign(tmp_path, **change), out=out, on_finish=f"touch {tmp_path}/finished")
    assert store.read_points(out) == grown and not (tmp_path / "finished").exists()
    assert capfd.readouterr() == ("", "")


def test_a_running_server_is_measured_and_another_behind_its_url_is_refused(tmp_path, out, timed_server):
    url = timed_server("--model", "first", "--ttft-ms", 10, "--itl-ms", 10)
    (point,) = measure_campaign(write_campaign(tmp_path, [{"url": url, "tp": 2}], [{"concurrency": 1}]), out)
    assert (point.model, point.tp) == ("first", 2)
    assert timed_server.processes[0].poll() is None
    store.write_points(out, [replace(point, model="earlier")])
    with pytest.raises(SweepfitError, match="its model is now first, and was earlier"):
        measure_campaign(write_campaign(tmp_path, [{"url": url, "tp": 2}]), out)
    assert levels(out) == [1]


def test_another_gpu_is_refused_before_an_engine_starts(tmp_path, out, monkeypatch):
    plug_in_gpus(monkeypatch, ["NVIDIA L4"])
    measure_campaign(write_campaign(tmp_path, workloads=[{"concurrency": 1}]), out)
    plug_in_gpus(monkeypatch, ["NVIDIA H200"])
    for concurrency in (1, 2):  # a finished folder must not pass for this machine's either
        with pytest.raises(InputError, match=r"this machine has H200 SXM, and .* is of L4"):
            measure_campaign(write_campaign(tmp_path, workloads=[{"concurrency": concurrency}]), out)
    assert len(starts(tmp_path)) == 1


def test_kills_at_random_moments_lose_nothing_and_leave_no_engine(tmp_path, out):
    path = write_campaign(tmp_path, [{"flags": "--child plain"}], [{"concurrency": list(range(1, 9))}])
    moments, kept = random.Random(6), {}
    for round_ in range(5):
        before = len(starts(tmp_path)), len(levels(out))
        with in_background(tmp_path, "run", path, "--out", out) as process:
            # Odd rounds die around the engine's start, and even ones around the next save.
            eventually(lambda: len(starts(tmp_path)) > before[0] if round_ % 2 else len(levels(out)) > before[1])  # noqa: B023
            time.sleep(moments.uniform(0, 0.7))
            process.kill()
        eventually(lambda: not engines_alive(tmp_path))
        now = {point.point_id: (point.date, point.output_tok_s) for point in store.read_points(out)}
        assert kept.items() <= now.items()
        kept = now
    points = measure_campaign(path, out)
    assert levels(out) == list(range(1, 9))
    assert kept.items() <= {point.point_id: (point.date, point.output_tok_s) for point in points}.items()
    assert set(pq.read_table(out / "requests")["point_id"].to_pylist()) == {point.point_id for point in points}


def test_a_level_whose_requests_are_cut_or_deleted_is_named_and_measured_again(tmp_path, out):
    path = write_campaign(tmp_path, workloads=[{"concurrency": [1, 2, 3]}])
    cut, deleted, whole = (store.requests_path(out, point.point_id) for point in measure_campaign(path, out))
    cut.write_bytes(cut.read_bytes()[:-20])
    deleted.unlink()
    before = whole.read_bytes()
    planned = api.run(path, out=out, dry_run=True)
    assert [level["action"] for level in planned["levels"]] == ["done", "measure", "measure"]
    for result in (planned, api.run(path, out=out)):
        assert str(cut) in result["notes"][0] and "1 more" in result["notes"][0]
    assert not any(store.damaged_requests(out, point) for point in store.read_points(out))
    assert sorted(levels(out)) == [1, 2, 3] and whole.read_bytes() == before


@pytest.mark.parametrize(
    "mark",
    [
        Point(note="in other words", engine_crashed=True),
        Point(note="the engine crashed at 2 users: it stopped generating"),
    ],
    ids=["column", "release 0.1"],
)
def test_a_level_that_crashed_is_tried_again(tmp_path, out, mark):
    first, second = measure_campaign(path := write_campaign(tmp_path), out)
    store.write_points(out, [first, second | mark])
    kept, again = measure_campaign(path, out)
    assert kept.output_tok_s == first.output_tok_s and again.note is None
    measure_campaign(path, out)
    assert len(starts(tmp_path)) == 2
