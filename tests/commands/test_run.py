import errno
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from sweepfit import api
from sweepfit.commands.run import measure_campaign
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.results import store
from sweepfit.results.point import Point
from tests.support import SUPPORT
from tests.support.campaigning import (
    engines_alive,
    levels,
    program,
    starts,
    write_campaign,
)


@pytest.mark.slow
def test_a_matrix_goes_on_past_a_failed_start_and_ends_with_on_finish(tmp_path, out, sweepfit):
    gated = {"model": "gated", "flags": "--die-saying 'You are trying to access a gated repo.'"}
    good = {"random_weights": True, "usd_per_gpu_hour": 2, "gpu": "L4", "flags": "--child plain"}
    path = write_campaign(tmp_path, [gated, good], [{"output_tokens": [8, 12]}])
    finish = 'ls "$SWEEPFIT_OUT" | tee finished; cp "$SWEEPFIT_OUT/run.log" verdicts'
    done = sweepfit("run", path, "--out", out, "--on-finish", finish, "--format", "json", status=1)
    result = json.loads(done.stdout)
    assert [(p["output_tokens"], p["concurrency"]) for p in result["points"]] == [(8, 1), (8, 2), (12, 1), (12, 2)]
    recorded = {"model": "fake", "gpu": "L4", "random_weights": True, "kv_cache_tokens": 123_456, "usd_per_gpu_hour": 2}
    assert all(recorded.items() <= point.items() for point in result["points"])
    assert len(result["errors"]) == 1 and "the model is gated" in result["errors"][0]
    assert {"points.parquet", "report.html", "logs"} <= set((tmp_path / "finished").read_text().split())
    assert "the model is gated" in (tmp_path / "verdicts").read_text(), "on disk before the machine is shut down"
    assert done.stderr.index("the model is gated") < done.stderr.index("Starting fake"), "said when it happens"
    assert len(starts(tmp_path)) == len(list(out.glob("logs/*.log"))) == 2
    assert not engines_alive(tmp_path)


@pytest.mark.slow
def test_a_full_disk_and_a_failed_fit_lose_nothing_and_still_finish(tmp_path, out, monkeypatch):
    def write_table(table, path, real=pq.write_table, **options):
        if "points" in Path(path).name and table.num_rows > 1:
            Path(path).write_bytes(b"PAR1 and no more")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(table, path, **options)

    path = write_campaign(tmp_path, [{"model": ["first", "second"]}])
    with monkeypatch.context() as patch:
        patch.setattr(pq, "write_table", write_table)
        patch.setitem(sys.modules, "sweepfit.commands.fit", None)  # as if the install were broken
        result = api.run(path, out=out, on_finish=f"touch {tmp_path}/finished; exit 4")
    disk, fit, finish = result["errors"]
    assert "No space left" in disk and "the calibration failed" in fit and "status 4" in finish
    assert (result["calibration"], levels(out), len(starts(tmp_path))) == (None, [1], 1)
    assert (tmp_path / "finished").exists() and not engines_alive(tmp_path)
    assert len(measure_campaign(path, out)) == 4


@pytest.mark.slow
def test_only_our_own_calibration_and_report_are_replaced(tmp_path, out):
    out.mkdir()
    campaign = write_campaign(tmp_path, workloads=[{"concurrency": 1}], format_version=1)
    calibration, report = campaign.rename(out / "calibration.json"), out / "report.html"
    report.write_text("<title>My notes</title>")
    theirs = calibration.read_text(), report.read_text()
    result = api.run(calibration, out=out)
    assert (calibration.read_text(), report.read_text()) == theirs
    assert (result["calibration"], result["report"], result["errors"]) == (None, None, [])
    assert str(calibration) in result["notes"][0] and str(report) in result["notes"][1]

    calibration.rename(campaign)
    report.unlink()
    calibration.write_text(old := load_calibration(None).to_json())
    for _ in range(2):
        assert api.run(campaign, out=out)["report"] == str(report)
    assert not calibration.exists() or calibration.read_text() != old


@pytest.mark.slow
def test_a_level_between_those_measured_is_predicted(tmp_path, out, cli):
    path = write_campaign(tmp_path, workloads=[{"concurrency": [1, 4, 8, 16]}])
    # A busy machine can spoil levels, so each is given the figures of an ideal server.
    ideal = [
        Point(
            **{name: getattr(point, name) for name in ("point_id", "sweep_id", "model", "concurrency", "load_mode")},
            **{"input_tokens": 16, "output_tokens": 8, "ttft_mean_ms": 20, "tpot_mean_ms": 10, "valid": True},
            output_tok_s=point.concurrency * 8 / 0.09,
        )
        for point in measure_campaign(path, out)
    ]
    store.write_points(out, ideal)
    prediction = api.run(path, out=out)["prediction"]
    assert prediction["concurrency"] == 6 and prediction["pred_output_tok_s"] == pytest.approx(6 * 8 / 0.09, rel=0.1)
    assert "A calibrated prediction" in cli("run", path, "--out", out).stdout


@pytest.mark.parametrize(
    ("keywords", "folder"),
    [
        ({"model": "8B", "gpu": "H100", "tp": "2", "out": ""}, "runs/campaign-8B-H100-tp2"),
        ({"url": "http://127.0.0.1:1"}, "runs/campaign-127.0.0.1-1"),
    ],
)
def test_the_default_folder_is_named_after_what_was_asked(tmp_path, keywords, folder):
    assert api.run(write_campaign(tmp_path), dry_run=True, **keywords)["out"] == folder


@pytest.mark.slow
def test_a_checkout_that_is_not_installed_starts_engines_and_makes_its_wheel(tmp_path, out):
    venv.create(tmp_path / "bare", symlinks=True)
    (packages,) = tmp_path.glob("bare/lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "sweepfit" not in path.name:
            (packages / path.name).symlink_to(path)
    program(tmp_path / "bin" / "ssh", f"cat > {tmp_path}/bundle.tar; exit 9")
    env = os.environ | {"PYTHONPATH": "", "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}

    def run(*flags):
        command = [tmp_path / "bare/bin/python", "-m", "sweepfit", "run", write_campaign(tmp_path), *flags]
        return subprocess.run(command, cwd=SUPPORT.parents[1], env=env, capture_output=True, text=True).stderr

    said = run("--out", out)
    assert levels(out) == [1, 2], said
    assert "box says" in run("--out", tmp_path / "other", "--host", "box")
    shutil.unpack_archive(tmp_path / "bundle.tar", tmp_path / "bundle", filter="data")
    (wheel,) = tmp_path.glob("bundle/wheel-*/*.whl")
    with zipfile.ZipFile(wheel) as files:
        assert "sweepfit/bench/engine/data/cpu-engine/requirements.txt" in files.namelist()
        (metadata,) = (name for name in files.namelist() if name.endswith("METADATA"))
        assert b"Requires-Dist: aiohttp" in files.read(metadata)


@pytest.mark.vllm
def test_real_vllm_is_measured_fitted_and_predicted(tmp_path, vllm):
    workload = {"input_tokens": 32, "output_tokens": 16, "concurrency": [1, 4, 8, 16], "duration_s": 2, "warmup_s": 1}
    result = api.run(write_campaign(tmp_path, workloads=[workload]), out=tmp_path / "out", url=vllm.url, gpu="CPU")
    assert not result["errors"] and [point["failed"] for point in result["points"]] == [0] * 4
    assert Path(result["report"]).exists()
    # A busy machine can spoil levels, and the fit then has too few.
    if all(point["valid"] for point in result["points"]):
        prediction = result["prediction"]
        assert (prediction["model"], prediction["gpu"], prediction["concurrency"]) == ("tiny", "CPU", 6)
        speeds = [point["output_tok_s"] for point in result["points"]]
        assert min(speeds) / 2 < prediction["pred_output_tok_s"] < 2 * max(speeds)


def test_a_budget_of_1m_is_not_a_million_minutes():
    with pytest.raises(api.InputError, match="budget_minutes should be a number"):
        api.run("quickstart", budget_minutes="1m", dry_run=True)
