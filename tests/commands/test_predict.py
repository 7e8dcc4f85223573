"""`sweepfit predict`."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from sweepfit import api
from sweepfit.common.errors import InputError
from sweepfit.predict.load import load_of
from sweepfit.results.load import load_points
from tests.support import SAMPLES
from tests.support.predicting import LLAMA, ask, point, write

FAULTS = SAMPLES / "faults"
FLAGS = ("predict", "--model", LLAMA["model"], "--gpu", "H100", "--no-tails")


@pytest.mark.slow
def test_predicts_offline_without_the_heavy_libraries():
    code = (
        "import sys; from sweepfit import api; api.predict(model='Llama-3.1-8B', gpu='H100', concurrency=32);"
        "assert not {'pandas', 'pyarrow', 'scipy', 'sklearn', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_command_says_what_it_rests_on(cli):
    shown = cli("predict", "--model", LLAMA["model"], "--gpu", "H100", "--concurrency", 32).stdout
    assert "specifications alone" in shown
    assert "P99" in shown
    assert "unstable" in cli("predict", "--model", "8B", "--gpu", "H100", "--rate", "1,500").stdout


def test_a_bad_row_does_not_stop_the_others(cli, tmp_path):
    rows = [point(4, note="=1+1"), point(4, gpu="H1000"), point(4, concurrency="many"), point(4, tp=3), point(8)]
    write(tmp_path / "asked.csv", rows)
    found = json.loads(cli("predict", "--points", "asked.csv", "--format", "json").stdout)
    assert ["error" in row for row in found] == [False, True, True, True, False]
    assert (found[0]["note"], found[0]["tpot_mean_ms"]) == ("=1+1", 10.6)
    assert found[4]["pred_output_tok_s"] == ask(**LLAMA, concurrency=8)["pred_output_tok_s"]
    assert "line 4" in cli("predict", "--points", "asked.csv").stdout


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("concurrency", value) for value in (0, -1, 1.5, float("nan"), "a,b", 10**40, True)],
        *[("input_tokens", value) for value in (0, float("inf"), 5_000_000)],
        ("cache_hit", 1.7),
        ("tp", 3),
        ("ep", 2),
        ("gpu", "H1000"),
        ("kv_dtype", "fp7"),
        ("load_mode", "sideways"),
        ("max_num_seqs", 0),
        ("spec_decode", "accept=0.7"),
        ("spec_decode", "0.7"),
        ("rate", 1),
    ],
)
def test_nonsense_names_its_field(field, value):
    with pytest.raises(InputError) as caught:
        ask(**LLAMA | {field: value})
    assert caught.value.field == field


@pytest.mark.slow
def test_the_predictor_imports_no_library_but_numpy():
    code = (
        "import sys, sweepfit.predict.rows, sweepfit.predict.calibration.file as file; file.load_calibration();"
        "assert not {'pydantic', 'yaml', 'scipy', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_flags_take_percentages_and_thousands(cli):
    printed = cli(*FLAGS, "--concurrency", 2, "--cache-hit", "70%", "--input-tokens", "64K", "--format", "json").stdout
    assert json.loads(printed) == [ask(**LLAMA, concurrency=2, cache_hit=0.7, input_tokens=64_000)]


def test_a_comma_inside_a_number_is_refused(cli):
    assert "Write 1024" in cli(*FLAGS, "--concurrency", "1,024", status=2).stderr


@pytest.mark.parametrize("name", ["concurrency", "rate"])
def test_numpy_values_are_loads(name):
    listed = api.predict(**LLAMA, tails=False, **{name: [1, 4]})
    for loads in (np.array([1, 4]), np.array([1.0, 4.0]), list(np.array([1, 4])), pd.Series([1, 4])):
        assert api.predict(**LLAMA, tails=False, tp=np.int64(1), **{name: loads}) == [row | {"tp": 1} for row in listed]


def test_a_draft_model_speeds_up_one_user_and_takes_from_the_cache():
    qwen, draft = {"model": "Qwen3-32B", "gpu": "H200"}, {"draft_model": "Qwen3-0.6B"}
    tpots = [
        ask(**qwen, **more, concurrency=1)["pred_tpot_mean_ms"] for more in (draft | {"acceptance": "90%"}, draft, {})
    ]
    assert tpots == sorted(set(tpots))
    assert ask(**qwen, concurrency=150)["limit"] != ask(**qwen, **draft, concurrency=150)["limit"] == "KV capacity"


def test_speculation_is_described_one_way_at_a_time():
    assert "tokens=5," in ask(**LLAMA, spec_decode="mtp", draft_tokens=5)["assumed"]
    with pytest.raises(InputError, match="not both"):
        ask(**LLAMA, spec_decode="mtp", draft_model="1B")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("num_requests", {"concurrency": 4, "num_requests": 50}),
        ("load_mode", {"rate": 1, "load_mode": "closed"}),
        ("acceptance", {"concurrency": 4, "acceptance": 0.5}),
        ("ep", {"concurrency": 4, "tp": 2, "ep": 2}),
        ("input_tokens", {"points": FAULTS / "isl.csv", "input_tokens": 50}),
        (None, {"concurrency": 4, "num_requests": 50, "load_mode": "Closed"}),
        (None, {"rate": 1, "num_requests": 50}),
    ],
)
def test_names_an_option_that_has_no_effect(caplog, name, options):
    api.predict(**LLAMA, tails=False, **options)
    assert [message.split(" has no effect")[0] for message in caplog.messages] == ([name] if name else [])


@pytest.mark.parametrize(("file", "tp"), [("tp.csv", 4), ("isl.csv", None), ("doc.csv", None)])
def test_points_are_read_as_check_reads_them(file, tp):
    (row,) = api.predict(points=FAULTS / file, **LLAMA)
    asked = ask(**LLAMA, concurrency=32, input_tokens=8000, output_tokens=200, tp=tp)
    assert row["pred_output_tok_s"] == asked["pred_output_tok_s"]


def test_a_rows_own_lengths_are_not_replaced_by_the_calibrations():
    calibration = SAMPLES / "calibration-v1.json"
    (row,) = api.predict(points=FAULTS / "isl.csv", gpu="H100", calibration=calibration)
    asked = ask(calibration, gpu="H100", concurrency=32, input_tokens=8000, output_tokens=200)
    assert (row["pred_output_tok_s"], row["basis"]) == (asked["pred_output_tok_s"], "extrapolated")


def test_points_may_be_a_data_frame_whose_unread_columns_are_named(caplog):
    rows = api.predict(points=pd.DataFrame([point(4, shards=2), point(8, input_tokens=-1)]))
    assert rows[0]["pred_output_tok_s"] == ask(**LLAMA, concurrency=4)["pred_output_tok_s"]
    assert "input_tokens" in rows[1]["error"]
    assert "shards" in caplog.text


def test_lengths_come_from_a_flag_or_a_column_and_not_from_a_fraction():
    load = LLAMA | {"concurrency": 64, "load_mode": "closed", "input_tokens": 1000}
    rows = [load | {"output_tokens": 200}, load | {"output_tokens": 200.1}]
    rows.append(rows[0] | {"lengths": "lognormal"})
    whole, fractional, stated = (row["pred_ttft_mean_ms"] for row in api.predict(points=pd.DataFrame(rows)))
    assert fractional == pytest.approx(whole, rel=1e-3)
    assert stated < 0.8 * whole
    flagged = ask(**rows[0], lengths="lognormal"), api.predict(points=pd.DataFrame(rows[:1]), lengths="lognormal")[0]
    assert [(row["lengths"], row["pred_ttft_mean_ms"]) for row in flagged] == [("lognormal", stated)] * 2


def test_uneven_lengths_take_a_larger_fleet():
    demand = LLAMA | {"rate": 1000, "input_tokens": 4000, "output_tokens": 200, "ttft_target_ms": 400, "tp": 1}
    assert api.size(**demand, lengths="lognormal")["gpus"] > api.size(**demand)["gpus"]


def test_the_load_modes_of_public_results_are_answered_and_imported(tmp_path, caplog):
    details = {"dataset": "sonnet", "burstiness": 1, "enforce_eager": "false", "gpu_memory_utilization": 0.9}
    rows = [point(32, load_mode="open_capped", request_rate=10, num_requests=100, **details)]
    rows += [point(7.99, load_mode="steady_batch"), point(4, load_mode="trace", num_requests=100)]
    path = write(tmp_path / "public.csv", rows)
    answers = api.predict(points=path)
    assert [row.get("error") for row in answers] == [None] * 3
    assert [load_of(one).concurrency for one in load_points(path)] == [32, 8, 4]
    assert not caplog.text
