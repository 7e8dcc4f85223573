"""`check` on windows: its summary, and drift from a calibration."""

import re
from dataclasses import replace

import pytest

from sweepfit import api
from sweepfit.results import store
from tests.support.production import made_up_windows

pytestmark = pytest.mark.slow


def saved(folder, windows):
    store.write_points(folder, windows)
    return folder


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    folder = saved(tmp_path_factory.mktemp("calibrated"), made_up_windows(replicas=1, window_s=3600))
    return api.fit(folder, out=folder / "calibration.json")["calibration"]


@pytest.fixture
def check(cli, out, calibration):
    def run(slowdown, status, change=lambda window: window):
        saved(out, list(map(change, made_up_windows(days=2, replicas=4, slowdown=slowdown))))
        return cli("check", out, "--calibration", calibration, status=status).stdout

    return run


def test_it_is_quiet_through_noise_and_a_slow_spell_that_passed(check):
    text = check(lambda replica, hours: 1.5 if 10 < hours < 14 or (replica == 0 and hours > 47.5) else 1.02, status=0)
    assert "No drift" in text and "384 of 384 are steady" in text and len(text.splitlines()) < 24


def test_one_slow_replica_is_named_with_how_much_and_since_when(check, out, calibration):
    text = check(lambda replica, hours: 1.25 if replica == 2 and hours > 30 else 1, status=3)
    assert re.search(r"TPOT is 2[2-8]% above the prediction since 2026-12-15T06:00:00Z, on pod-2\.", text)
    flagged = [one for one in api.check(out, calibration=calibration) if one["flags"]]
    assert {one["replica"] for one in flagged} == {"pod-2"} and len(flagged) == 36


def test_an_upgrade_that_slows_the_fleet_is_one_finding(check):
    def upgraded(window):
        return replace(window, engine_version="0.36.0", sweep_id="new") if window.date >= "2026-12-15T12" else window

    text = check(lambda replica, hours: 1.2 if hours > 36 else 1, status=3, change=upgraded)
    assert re.search(r"TPOT is (1[7-9]|2[0-3])% above .* 2026-12-15T12:00:00Z, across the fleet: pod-0, pod-1, ", text)
    assert text.count("TPOT is") == 1


def test_too_little_to_judge_is_not_called_no_drift(cli, out, calibration):
    saved(out, made_up_windows(days=1 / 24, slowdown=lambda *_: 2))
    assert "cannot be judged yet" in cli("check", out, "--calibration", calibration).stdout
    saved(out, [replace(one, gpu=None, model="alias") for one in made_up_windows(days=0.1)])
    assert "cannot be predicted" in cli("check", out, "--calibration", calibration, status=2).stderr


def test_a_wrong_gpu_is_caught_and_idle_time_is_no_fault(cli, out):
    saved(out, [replace(one, gpu="L4") for one in made_up_windows(days=0.7, peak_req_s=20)])
    assert "error beyond_hardware" in cli("check", out, status=3).stdout
    saved(out, made_up_windows(peak_req_s=0.01))
    assert "few requests" in cli("check", out).stdout


@pytest.mark.parametrize(("model", "pool"), [("Llama-3.1-8B", 1_000_000), ("Llama-3.1-70B", 400_000)])
def test_a_cache_that_one_gpu_cannot_hold_gives_away_an_unstated_tp(cli, out, model, pool):
    windows = [replace(one, model=model, kv_cache_tokens=pool) for one in made_up_windows(days=0.2, peak_req_s=1)]
    assert "cannot fit beside the weights in 1 x H100" in cli("check", saved(out, windows), status=3).stdout
    assert "--tp" in cli("fit", out, status=2).stderr and "--tp" in cli("report", out).stdout
    assert all(one["valid"] for one in api.check(saved(out, [replace(one, tp=4) for one in windows])))


def test_windows_are_not_compared_as_levels(cli, out):
    assert "check --calibration" in cli("compare", saved(out, made_up_windows(days=0.1)), out, status=2).stderr
