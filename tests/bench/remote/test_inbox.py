import time

import pytest

from sweepfit.bench.campaign.run import CampaignRun
from sweepfit.bench.remote.inbox import Inbox
from sweepfit.commands.run import measure_campaign
from sweepfit.results import store
from tests.support.campaigning import (
    write_campaign,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def tries(tmp_path):
    """Two folders with the same level, the first of them measured before the other."""
    path = write_campaign(tmp_path, workloads=[{"concurrency": 2}])
    measure_campaign(path, tmp_path / "old")
    time.sleep(1)  # a date is to the second
    measure_campaign(path, tmp_path / "new")
    return tmp_path / "old", tmp_path / "new"


def deliver(folder, requests_from, points_from):
    (point,) = store.read_points(points_from)
    folder.mkdir(exist_ok=True)
    run = CampaignRun(folder, 0, finished=store.read_points(folder))
    inbox, name = Inbox(run, folder.with_suffix(".inbox"), {point.sweep_id}), f"requests/{point.point_id}.parquet"
    inbox.keep(name, (requests_from / name).read_bytes())
    inbox.keep("points.parquet", (points_from / "points.parquet").read_bytes())
    assert not any(store.damaged_requests(folder, point) for point in store.read_points(folder))
    return [point.date for point in store.read_points(folder)], inbox.refused


def test_a_point_comes_only_with_its_own_requests_and_never_replaces_a_later_one(tmp_path, tries):
    (old, new), out = tries, tmp_path / "out"
    earlier, later = (store.read_points(folder)[0].date for folder in tries)
    dates, (refusal,) = deliver(out, old, new)
    assert not dates and "without its requests" in refusal
    assert deliver(out, old, old) == ([earlier], [])
    assert deliver(out, new, new) == ([later], [])
    assert deliver(out, old, old) == deliver(out, old, new) == ([later], [])
