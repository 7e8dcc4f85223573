import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from sweepfit import api
from sweepfit.commands.run import measure_campaign
from sweepfit.common.errors import InputError, SweepfitError
from tests.support.campaigning import (
    engines_alive,
    levels,
    starts,
    write_campaign,
)

pytestmark = pytest.mark.slow


def test_a_crash_is_kept_as_evidence_and_higher_levels_are_left_out(tmp_path, out):
    workloads = [{"concurrency": [1, 16, 32]}, {"concurrency": 2, "output_tokens": 9}]
    points = measure_campaign(write_campaign(tmp_path, [{"flags": "--crash-above 8"}], workloads), out)
    assert [(point.concurrency, point.failed > 0) for point in points] == [(1, False), (16, True), (2, False)]
    assert not points[1].valid and "crashed at 16 users: it ran out of GPU memory" in points[1].note
    assert "CUDA out of memory" in Path(points[1].note.split("Its log: ")[1]).read_text()
    assert len(starts(tmp_path)) == 2 and not engines_alive(tmp_path)
    assert [point.as_row()["engine_crashed"] for point in points] == [None, True, None]


@pytest.mark.parametrize("max_points", [None, 1])
def test_a_workload_that_the_server_refuses_does_not_stop_the_next(tmp_path, out, max_points):
    workloads = [{"input_tokens": [9000, 16], "concurrency": 1}]
    path = write_campaign(tmp_path, [{"flags": "--max-request-bytes 5000"}], workloads, max_points=max_points)
    with pytest.raises(SweepfitError, match="over the model's limit"):
        measure_campaign(path, out)
    assert levels(out) == [1] and len(starts(tmp_path)) == 1


def test_a_budget_takes_the_ends_first_and_is_spent_at_the_machine_s_price(tmp_path, out, monkeypatch):
    # Each level seems to take 20 minutes, and $10 buys an hour of the four GPUs.
    monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + 1200 * len(saved))
    saved = set()

    def write_table(table, path, real=pq.write_table, **options):
        saved.update(table["point_id"].to_pylist())
        real(table, path, **options)

    monkeypatch.setattr(pq, "write_table", write_table)
    path = write_campaign(tmp_path, [{"usd_per_gpu_hour": 2.5, "tp": 4}], [{"concurrency": [1, 2, 4, 8, 16]}])
    result = api.run(path, out=out, budget_usd=10)
    assert levels(out) == [1, 16, 4] and not result["errors"] and not engines_alive(tmp_path)
    assert "The budget ran out with 2 levels left" in result["notes"][0]


def test_a_budget_cuts_a_level_short(tmp_path, out):
    path = write_campaign(tmp_path, workloads=[{"concurrency": 1, "warmup_s": 1000}])
    with pytest.raises(SweepfitError, match=r"^The budget ran out with 1 levels left"):
        api.run(path, out=out, budget_minutes=0.05)
    assert not engines_alive(tmp_path)


@pytest.mark.parametrize("fault", ["--never-ready", "--freeze-at 2"])
def test_a_budget_stops_an_engine_that_hangs(tmp_path, out, fault):
    path = write_campaign(tmp_path, [{"flags": fault}], [{"stall_s": 10_000}])
    with pytest.raises(SweepfitError, match="budget ran out with 2 levels left"):
        api.run(path, out=out, budget_minutes=0.03, on_finish=f"touch {tmp_path}/finished")
    assert (tmp_path / "finished").exists() and not engines_alive(tmp_path)
    with pytest.raises(InputError, match="needs a price"):
        api.run(path, out=out, budget_usd=1)
