import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.results import store
from sweepfit.results.point import Point
from sweepfit.results.schema import POINTS, REQUESTS
from tests.support import SAMPLES


def test_a_truncated_file_is_named(tmp_path):
    store.write_points(tmp_path, [Point(model="m", concurrency=4)])
    assert store.read_points(tmp_path)[0].concurrency == 4
    path = tmp_path / "points.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"points\.parquet: it is truncated"):
        store.read_points(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    pq.write_table(pa.table({"format_version": [99]}), tmp_path / "points.parquet")
    with pytest.raises(InputError, match="format version 99"):
        store.read_points(tmp_path)


def test_someone_elses_points_are_not_written_over(tmp_path):
    pq.write_table(pa.table({"req_s": [1.0]}), tmp_path / "points.parquet")
    with pytest.raises(InputError, match="not written by sweepfit"):
        store.read_points(tmp_path)


def test_the_schemas_are_those_of_version_1():
    folder = SAMPLES / "results-v1"
    released = list(POINTS)[: POINTS.names.index("format_version") + 1]  # later columns follow these
    assert released == list(pq.read_schema(folder / "points.parquet"))[: len(released)]
    assert (
        list(pq.read_schema(next(folder.glob("requests/*")))) == list(REQUESTS)[: REQUESTS.names.index("conversation")]
    )


def test_requests_of_version_1_are_matched_to_their_point():
    folder = SAMPLES / "results-v1"
    (point,) = store.read_points(folder)
    assert store.damaged_requests(folder, point) is None
    assert "another measurement" in store.damaged_requests(folder, point | Point(mean_in_flight=0.9))
    assert store.damaged_requests(folder, point | Point(point_id="elsewhere", origin="their.csv")) is None


def test_one_writer_at_a_time(tmp_path):
    with store.locked(tmp_path), pytest.raises(SweepfitError, match="another run"), store.locked(tmp_path):
        pass
    with store.locked(tmp_path):
        pass


def test_the_lock_sweeps_away_old_drafts_and_nothing_else(tmp_path):
    stale = [".report.html.0123456789ab.tmp", "logs/.engine.log.0123456789ab.tmp"]
    in_use, users_own = ".calibration.json.0123456789ab.tmp", ".notes.tmp"
    (tmp_path / "logs").mkdir()
    for name in (*stale, in_use, users_own):
        (tmp_path / name).touch()
        if name != in_use:
            os.utime(tmp_path / name, (0, 0))
    with store.locked(tmp_path):
        assert {path.name for path in tmp_path.rglob("*.tmp")} == {in_use, users_own}
