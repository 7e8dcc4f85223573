import time

import pytest

from sweepfit.bench.campaign.run import CampaignRun
from sweepfit.bench.remote import agent
from sweepfit.bench.remote.inbox import Inbox
from sweepfit.bench.remote.ssh import RESULT_FILE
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


@pytest.mark.parametrize("moved_at_look", [1, 2, 3, None])
def test_a_point_arrives_whenever_its_staged_requests_are_moved_into_place(tmp_path, monkeypatch, moved_at_look):
    there, out = tmp_path / "there", tmp_path / "out"
    (point,) = measure_campaign(write_campaign(tmp_path, workloads=[{"concurrency": 2}]), there)
    placed = store.requests_path(there, point.point_id)
    staged = placed.rename(placed.with_name(f".{point.point_id}.staged"))
    out.mkdir()
    inbox, looks, read = Inbox(CampaignRun(out, 0), tmp_path / "inbox", {point.sweep_id}), [], agent.read_if_new

    def read_while_saving(path, stamps):
        looks.append(path)
        if len(looks) == moved_at_look:
            staged.rename(placed)
        return read(path, stamps)

    monkeypatch.setattr(agent, "RESULTS", there)
    monkeypatch.setattr(agent, "read_if_new", read_while_saving)
    monkeypatch.setattr(agent, "send", lambda status, data: inbox.keep(RESULT_FILE.fullmatch(status.file)[0], data))
    agent.send_results({}, ended=False)
    assert not inbox.refused and [kept.point_id for kept in store.read_points(out)] == [point.point_id]
    assert not store.damaged_requests(out, point)
