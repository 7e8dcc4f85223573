"""`sweepfit fit`."""

import os

import pandas as pd
import pytest

from sweepfit import api
from sweepfit.common.errors import InputError
from sweepfit.predict.calibration.file import load_calibration
from tests.support import SAMPLES
from tests.support.predicting import ask, point, write

FAULTS = SAMPLES / "faults"


@pytest.mark.slow
def test_names_what_it_leaves_out(cli, tmp_path):
    points = [point(1), point(4), point(8, suspect="noisy neighbour"), point(16, failed=30, num_requests=100)]
    write(tmp_path / "runs.csv", [*points, point(2, model="Llama-3.1-70B")])
    shown = cli("fit", "runs.csv", "--out", "fit.json", status=3).stdout
    for text in ("Fitted 2 points", "8 users: suspect: noisy neighbour", "16 users: invalid", "does not fit"):
        assert text in shown
    assert len(load_calibration(tmp_path / "fit.json").measured[0].points) == 2
    assert "point at 8 users was left out" in ask(tmp_path / "fit.json", concurrency=8)["assumed"]
    assert ask(tmp_path / "fit.json", concurrency=4)["assumed"] is None


def test_never_overwrites_results_or_writes_an_empty_fit(tmp_path):
    runs = write(tmp_path / "runs.csv", [point(1, suspect="cold")])
    with pytest.raises(InputError, match="is not a calibration"):
        api.fit(runs, out=runs)
    with pytest.raises(InputError, match="none of the 1 points"):
        api.fit(runs, out=tmp_path / "fit.json")
    assert [path.name for path in tmp_path.iterdir()] == ["runs.csv"]


@pytest.mark.parametrize("kind", ["campaign", "check", "cut"])
def test_a_file_that_only_looks_like_a_calibration_is_kept(cli, tmp_path, kind):
    texts = {
        "campaign": (FAULTS / "campaign.json").read_text(),
        "check": cli("check", FAULTS / "points.csv", "--format", "json").stdout,
        "cut": (SAMPLES / "calibration-v1.json").read_text()[:500],
    }
    (tmp_path / "kept.json").write_text(texts[kind])
    assert "is not a calibration" in cli("fit", FAULTS / "points.csv", "--out", "kept.json", status=2).stderr
    assert (tmp_path / "kept.json").read_text() == texts[kind]


def test_a_folder_or_a_pipe_is_not_replaced(cli, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for out in (tmp_path, "pipe"):
        assert "Give --out a file" in cli("fit", FAULTS / "points.csv", "--out", out, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", (SAMPLES / "calibration-v1.json").read_text()], ids=["empty", "calibration"])
def test_a_calibration_or_an_empty_file_is_replaced(tmp_path, before):
    (tmp_path / "fit.json").write_text(before)
    api.fit(FAULTS / "points.csv", out=tmp_path / "fit.json")
    assert load_calibration(tmp_path / "fit.json").measured[0].labels.gpu == "H200"


@pytest.mark.slow
def test_a_data_frame_fits_as_its_file_does(tmp_path):
    out = tmp_path / "fit.json"
    assert api.fit(pd.read_csv(FAULTS / "points.csv"), out=out) == api.fit(FAULTS / "points.csv", out=out)
