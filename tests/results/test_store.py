import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.results import store


def test_a_truncated_file_is_named(tmp_path):
    store.write_points(tmp_path, [{"model": "m", "concurrency": 4}])
    assert store.read_points(tmp_path)[0]["concurrency"] == 4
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


def test_one_writer_at_a_time(tmp_path):
    with store.locked(tmp_path), pytest.raises(SweepfitError, match="another run"), store.locked(tmp_path):
        pass
    with store.locked(tmp_path):
        pass
