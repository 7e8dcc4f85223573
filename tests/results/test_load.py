import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sweepfit.api import InputError, check, compare, import_results
from sweepfit.results.load import load_points
from tests import support
from tests.support import tool_samples as tools
from tests.support.tool_samples import save

HIDDEN = (10, 10, 10, 10, 10, 10, 3, 0)


def test_a_unit_is_never_guessed(tmp_path):
    path = save(tmp_path, "t.csv", "concurrency,ttft_p50_median,throughput,ttft_p95_median\n1,0.25,40,0.5\n")
    with pytest.raises(InputError, match="ttft_p50_median has no unit"):
        check(path)
    (point,) = check(path, time_unit="s")
    assert (point["ttft_p50_ms"], point["output_tok_s"], point["throughput"]) == (250, None, "40")
    assert point["ttft_p95_ms"] == 500


def test_labels_fill_gaps_and_replace_only_a_served_name(tmp_path):
    table = save(tmp_path, "t.csv", "model,gpu,concurrency,req_s\na,H200,1,1\na,,2,2\n")
    points = load_points([table, save(tmp_path, "r.json", tools.vllm_json())], model="b", gpu="H100", concurrency=9)
    assert [(p.model, p.gpu, p.concurrency) for p in points] == [
        ("a", "H200", 1),
        ("a", "H100", 2),
        ("b", "H100", 4),
    ]


def test_own_columns_survive_and_tell_sweeps_apart(tmp_path):
    path = save(tmp_path, "t.csv", "variant,concurrency,req_s,suspect\nold,1,1,\nold,2,2,odd\nnew,1,3,\nnew,2,6,\n")
    import_results(path, out=tmp_path / "out")
    for points in (check(path), check(tmp_path / "out")):
        assert [point.get("suspect") for point in points] == [None, "odd", None, None]
        assert len({point["sweep_id"] for point in points}) == 2
        assert not any(point["flags"] for point in points)


def test_a_parquet_file_from_pandas_has_floats_and_nans(tmp_path):
    pq.write_table(
        pa.table({"concurrency": [1.0, 2.0], "req_s": [1.0, 2.0], "failed": [math.nan, 0]}), tmp_path / "p.parquet"
    )
    assert [(p["concurrency"], p["failed"], p["valid"]) for p in check(tmp_path / "p.parquet")] == [
        (1, None, True),
        (2, 0, True),
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"gpu": "A100"}, "--gpu A100 is ignored"),
        ({"rate": 5}, "which has 4 users"),
        ({"input_tokens": 2000}, "--input-tokens 2000"),
        ({"gpu": "h100", "input_tokens": 104, "concurrency": 4, "tp": 2, "model": "other"}, None),
    ],
)
def test_a_flag_that_the_file_overrules_is_named(tmp_path, caplog, flags, words):
    check(save(tmp_path, "r.json", tools.vllm_json(gpu_name="NVIDIA H100")), **flags)
    assert [words in message for message in caplog.messages] == ([True] if words else [])


def test_one_warning_names_the_columns_that_are_not_read(tmp_path, caplog):
    (point,) = check(save(tmp_path, "t.csv", "users,concurrency,req_s,colour,knee\n1,2,3,red,4\n"))
    (message,) = caplog.messages
    assert "users (means the same as concurrency" in message and "colour" in message and "knee" not in message
    assert (point["concurrency"], point["users"], point["colour"]) == (2, "1", "red")


def test_a_frame_is_read_through_the_same_headings():
    frame = pd.DataFrame(
        {
            "Hardware": pd.Categorical(["H100", None]),
            "Users": np.array([1, 2], dtype="int32"),
            "TP size": pd.array([2, pd.NA], dtype="Int64"),
            "Mean TTFT (s)": [0.25, np.nan],
            "req_s": pd.Series([np.float32(1), np.int64(2)], dtype=object),
            "mine": [1.5, np.nan],
        }
    )
    for given in (frame, [frame], frame.set_index("Users")):
        read = [(p.gpu, p.concurrency, p.tp, p.ttft_mean_ms, p.req_s, p.extra) for p in load_points(given)]
        assert read == [("H100", 1, 2, 250, 1, {"mine": 1.5}), (None, 2, None, None, 2, {})]
    assert {row["verdict"] for row in compare(frame[:1], frame[:1])} == {"same"}


def test_our_own_points_come_back_whole_from_a_frame(tmp_path):
    folder = support.SAMPLES / "results-v1"
    points = check(folder)
    assert check(pd.DataFrame(points)) == check(pd.read_parquet(folder / "points.parquet")) == points
    assert len(import_results([pd.DataFrame(points), folder], out=tmp_path)) == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (pd.DataFrame(), "no rows"),
        (pd.DataFrame({"req_s": [1, -1]}), "row 2: req_s"),
        (pd.DataFrame([[1, 2]], columns=["req_s", "Req/s"]), "two columns"),
        ([3], "type int"),
    ],
)
def test_what_is_no_table_of_results_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        check(given)
