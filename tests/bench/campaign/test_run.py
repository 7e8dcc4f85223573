import errno
import json
import math
import os
import random
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from sweepfit import api
from sweepfit.bench.campaign import runner as campaign
from sweepfit.bench.engine import telemetry
from sweepfit.bench.sweep import Sweep
from sweepfit.commands.run import measure_campaign
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.results import store
from tests.support.campaigning import engines_alive, eventually, in_background, levels, starts, write_campaign


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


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


def test_a_campaign_may_grow_but_not_change(tmp_path, out, capfd):
    first = measure_campaign(write_campaign(tmp_path, workloads=[{"concurrency": 1}]), out)
    assert measure_campaign(tmp_path / "campaign.yaml", out) == first
    assert len(starts(tmp_path)) == 1, "nothing is missing, so no engine starts"
    grown = measure_campaign(write_campaign(tmp_path), out)
    assert [point["output_tok_s"] for point in grown][:1] == [first[0]["output_tok_s"]] and levels(out) == [1, 2]
    for change in ({"deployments": [{"flags": "--new"}]}, {"workloads": [{"input_tokens": 17}]}):
        with pytest.raises(InputError, match="holds 2 points of other settings"):
            api.run(write_campaign(tmp_path, **change), out=out, on_finish=f"touch {tmp_path}/finished")
    assert store.read_points(out) == grown and not (tmp_path / "finished").exists()
    assert capfd.readouterr() == ("", "")


def test_a_running_server_is_measured_and_another_behind_its_url_is_refused(tmp_path, out, timed_server):
    url = timed_server("--model", "first", "--ttft-ms", 10, "--itl-ms", 10)
    (point,) = measure_campaign(write_campaign(tmp_path, [{"url": url, "tp": 2}], [{"concurrency": 1}]), out)
    assert (point["model"], point["tp"]) == ("first", 2)
    assert timed_server.processes[0].poll() is None
    store.write_points(out, [point | {"model": "earlier"}])
    with pytest.raises(SweepfitError, match="its model is now first, and was earlier"):
        measure_campaign(write_campaign(tmp_path, [{"url": url, "tp": 2}]), out)
    assert levels(out) == [1]


def test_a_crash_is_kept_as_evidence_and_higher_levels_are_left_out(tmp_path, out):
    workloads = [{"concurrency": [1, 16, 32]}, {"concurrency": 2, "output_tokens": 9}]
    points = measure_campaign(write_campaign(tmp_path, [{"flags": "--crash-above 8"}], workloads), out)
    assert [(point["concurrency"], point["failed"] > 0) for point in points] == [(1, False), (16, True), (2, False)]
    assert not points[1]["valid"] and "crashed at 16 users: it ran out of GPU memory" in points[1]["note"]
    assert "CUDA out of memory" in Path(points[1]["note"].split("Its log: ")[1]).read_text()
    assert len(starts(tmp_path)) == 2 and not engines_alive(tmp_path)
    assert [point["concurrency"] for point in campaign.finished(points)] == [1, 2]


@pytest.mark.parametrize("max_points", [None, 1])
def test_a_workload_that_the_server_refuses_does_not_stop_the_next(tmp_path, out, monkeypatch, max_points):
    def prepare(sweep, server, real=Sweep.prepare):
        if sweep.workload.input_tokens > 100:
            raise InputError("that is over the model's limit.")
        real(sweep, server)

    monkeypatch.setattr(Sweep, "prepare", prepare)
    path = write_campaign(tmp_path, workloads=[{"input_tokens": [9000, 16], "concurrency": 1}], max_points=max_points)
    with pytest.raises(SweepfitError, match="over the model's limit"):
        measure_campaign(path, out)
    assert levels(out) == [1] and len(starts(tmp_path)) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_stops_the_engine_and_keeps_the_levels(tmp_path, out, number):
    path = write_campaign(tmp_path, [{"flags": "--child plain"}], [{"concurrency": 1}, {"duration_s": 100}])
    with in_background(tmp_path, "run", path, "--out", out, "--on-finish", "touch finished") as process:
        eventually(lambda: levels(out))
        with pytest.raises(SweepfitError, match="another run is writing"):
            api.run(path, out=out)
        time.sleep(0.5)
        process.send_signal(number)
        assert process.wait(60) == 130
    said = (tmp_path / "said").read_text()
    assert "--on-finish was not run" in said and "Traceback" not in said
    assert levels(out) == [1] and not engines_alive(tmp_path) and not (tmp_path / "finished").exists()


def test_a_run_outlives_its_terminal_and_still_finishes(tmp_path, out):
    command = [sys.executable, "-m", "sweepfit", "run", write_campaign(tmp_path), "--out", out]
    ours, theirs = os.openpty()
    with subprocess.Popen(
        [*command, "--on-finish", "touch finished"],
        cwd=tmp_path,
        preexec_fn=lambda: (signal.signal(signal.SIGHUP, signal.SIG_DFL), os.login_tty(theirs)),
    ) as process:
        os.close(theirs)
        eventually(lambda: starts(tmp_path))
        os.close(ours)
        assert process.wait(120) in (0, 3)
    assert levels(out) == [1, 2] and (tmp_path / "finished").exists() and not engines_alive(tmp_path)
    assert "Report: " in (out / "run.log").read_text()


def test_another_gpu_is_refused_before_an_engine_starts(tmp_path, out, monkeypatch):
    monkeypatch.setattr(telemetry, "gpu_names", lambda: ["NVIDIA L4"])
    measure_campaign(write_campaign(tmp_path, workloads=[{"concurrency": 1}]), out)
    monkeypatch.setattr(telemetry, "gpu_names", lambda: ["NVIDIA H200"])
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
        now = {point["point_id"]: (point["date"], point["output_tok_s"]) for point in store.read_points(out)}
        assert kept.items() <= now.items()
        kept = now
    points = measure_campaign(path, out)
    assert levels(out) == list(range(1, 9))
    assert kept.items() <= {point["point_id"]: (point["date"], point["output_tok_s"]) for point in points}.items()
    assert set(pq.read_table(out / "requests")["point_id"].to_pylist()) == {point["point_id"] for point in points}


def test_a_full_disk_and_a_failed_fit_lose_nothing_and_still_finish(tmp_path, out, monkeypatch):
    def write_table(table, path, real=pq.write_table, **options):
        if "points" in Path(path).name and table.num_rows > 1:
            Path(path).write_bytes(b"PAR1 and no more")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(table, path, **options)

    path = write_campaign(tmp_path, [{"model": ["first", "second"]}])
    with monkeypatch.context() as patch:
        patch.setattr(pq, "write_table", write_table)
        patch.setattr(import_module("sweepfit.commands.fit"), "fit", lambda *_, **__: 1 / 0)
        result = api.run(path, out=out, on_finish=f"touch {tmp_path}/finished; exit 4")
    disk, fit, finish = result["errors"]
    assert "No space left" in disk and "ZeroDivisionError" in fit and "status 4" in finish
    assert (result["calibration"], levels(out), len(starts(tmp_path))) == (None, [1], 1)
    assert (tmp_path / "finished").exists() and not engines_alive(tmp_path)
    assert len(measure_campaign(path, out)) == 4


def test_a_budget_takes_the_ends_first_and_cuts_a_level_short(tmp_path, out, monkeypatch):
    def measure(sweep, level, folder, deadline, real=Sweep.measure):
        assert deadline - began == pytest.approx(3600 * 10 / (2.5 * 4), abs=30)
        return real(sweep, level, folder, time.monotonic() + 0.2 if len(levels(out)) == 3 else deadline)

    monkeypatch.setattr(Sweep, "measure", measure)
    path = write_campaign(tmp_path, [{"usd_per_gpu_hour": 2.5, "tp": 4}], [{"concurrency": [1, 2, 4, 8, 16]}])
    began = time.monotonic()
    result = api.run(path, out=out, budget_usd=10)
    assert levels(out) == [1, 16, 4] and not result["errors"] and not engines_alive(tmp_path)
    assert "The budget ran out with 2 levels left" in result["notes"][0]


@pytest.mark.parametrize("fault", ["--never-ready", "--freeze-at 2"])
def test_a_budget_stops_an_engine_that_hangs(tmp_path, out, fault):
    path = write_campaign(tmp_path, [{"flags": fault}], [{"stall_s": 10_000}])
    with pytest.raises(SweepfitError, match="budget ran out with 2 levels left"):
        api.run(path, out=out, budget_minutes=0.03, on_finish=f"touch {tmp_path}/finished")
    assert (tmp_path / "finished").exists() and not engines_alive(tmp_path)
    with pytest.raises(InputError, match="needs a price"):
        api.run(path, out=out, budget_usd=1)


def test_deployments_share_a_budget_and_pass_on_what_they_leave():
    clock = [0.0]
    given = []
    for item, until in campaign.turns("abc", lambda: clock[0], 90):
        given.append((item, until))
        clock[0] += 10
    assert given == [("a", 30), ("b", 50), ("c", 90), ("a", 90), ("b", 90), ("c", 90)]
    assert {until for _, until in campaign.turns("ab", time.monotonic, math.inf)} == {math.inf}


def test_points_never_carry_the_name_of_a_gpu_that_is_not_there(tmp_path, out, monkeypatch):
    path = write_campaign(tmp_path, [{"gpu": ["H100", "H200"]}], [{"concurrency": 1}])
    monkeypatch.setattr(telemetry, "gpu_names", list)
    with pytest.raises(InputError, match=r"names H100 SXM, H200 SXM\. Give --gpu"):
        measure_campaign(path, out)
    monkeypatch.setattr(telemetry, "gpu_names", lambda: ["NVIDIA L4"])
    with pytest.raises(InputError, match="this machine has L4"):
        measure_campaign(path, out)
    monkeypatch.setattr(telemetry, "gpu_names", lambda: ["NVIDIA H100 PCIe"])
    assert [point["gpu"] for point in measure_campaign(path, out)] == ["H100 PCIe"]
    assert api.run(path, out=out, gpu="H200", dry_run=True)["levels"], "the other GPU's part shares the folder"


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
