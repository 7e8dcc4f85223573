"""Calibrating on production windows."""

import json
from dataclasses import replace

import pytest

from sweepfit import api
from sweepfit.fit.calibrate import fit_points
from sweepfit.fit.windows import POOLS
from sweepfit.results import store
from sweepfit.results.audit import audit
from sweepfit.results.point import Point
from tests.support.predicting import LLAMA, ask, write
from tests.support.production import made_up_windows
from tests.support.unseen_server import Case, Server, at_full_load, concave, imported, linear, observe

pytestmark = pytest.mark.slow
LENGTHS = {"input_tokens": 1000, "output_tokens": 250, "cache_hit": 0.3}
SLOWER = 1.3


@pytest.fixture(scope="module")
def day():
    return made_up_windows(slowdown=lambda *_: SLOWER, peak_req_s=6)


def fitted(windows):
    return fit_points(audit(windows))


def at_rate(calibration, rate):
    return ask(calibration, **LLAMA, **LENGTHS, concurrency=(), rate=rate)


def width(answer):
    return answer["pred_tpot_mean_ms_hi"] / answer["pred_tpot_mean_ms_lo"] - 1


def test_light_traffic_predicts_full_load(tmp_path):
    server = Server("Qwen3-32B", "H200", 250_000, 1024, 8192, linear(22, 0.12, 0.1, 4e-5))
    case = Case(server, "ramp", 800, 400, seed=7)
    truth, scrapes = observe(case)
    result = api.fit(imported(case, scrapes, tmp_path), out=tmp_path / "calibration.json")
    answer = at_full_load(case, result["calibration"])
    for name, value in truth.items():
        assert answer[f"pred_{name}"] == pytest.approx(value, rel=0.07)
        assert answer[f"pred_{name}_lo"] < value < answer[f"pred_{name}_hi"]
    assert answer["basis"] == "extrapolated"
    assert "max_num_seqs" in answer["assumed"]
    assert [score["metric"] for score in result["held_out"]] == ["tpot_mean_ms", "ttft_mean_ms"]


def test_experts_whose_cost_never_levels_off_are_inside_the_interval(tmp_path):
    server = Server("Qwen3-30B-A3B", "H200", 250_000, 256, 2048, concave(7, 1.2, 0.7, 0.06, 5e-5))
    case = Case(server, "flat", 600, 300, seed=31)
    truth, scrapes = observe(case)
    answer = at_full_load(case, fitted(store.read_points(imported(case, scrapes, tmp_path))).calibration)
    for name, value in truth.items():
        assert answer[f"pred_{name}_lo"] < value < answer[f"pred_{name}_hi"] < 1.7 * value


def test_more_of_the_same_windows_do_not_narrow_the_intervals_and_unseen_loads_widen_them(day):
    few, many = fitted(day).calibration, fitted(day * 30).calibration
    assert width(at_rate(many, 4)) == pytest.approx(width(at_rate(few, 4)), rel=0.15)
    assert 0.05 < width(at_rate(many, 4)) < width(at_rate(many, 12)) / 1.5 < width(at_rate(many, 24)) / 2


def test_the_file_is_small_names_no_replica_and_can_be_fitted_again(day, tmp_path, cli):
    unsteady = [
        replace(one, unsteady="restart", point_id=f"{one.point_id}r", date=f"2026-11-01T{n // 60:02}:{n % 60:02}:00Z")
        for n, one in enumerate(day)
    ]
    path, first = write(tmp_path / "windows.csv", [one.known() for one in day + unsteady]), tmp_path / "first.json"
    printed = cli("fit", path, "--out", first).stdout
    assert f"{len(day)} of the windows: invalid: restart" in printed
    assert len(printed.splitlines()) < 25
    assert "pod-" not in first.read_text()
    assert len(json.loads(first.read_text())["observations"]) == POOLS
    again = api.fit(first, out=tmp_path / "again.json")["calibration"]
    expected = at_rate(first, 4)["pred_tpot_mean_ms"]
    assert at_rate(again, 4)["pred_tpot_mean_ms"] == pytest.approx(expected, rel=0.005)
    assert expected == pytest.approx(SLOWER * at_rate(None, 4)["pred_tpot_mean_ms"], rel=0.05)


def test_throughput_is_no_evidence_and_the_running_batch_is(day):
    expected = at_rate(fitted(day).calibration, 4)["pred_tpot_mean_ms"]
    halved = [replace(one, output_tok_s=one.output_tok_s / 2) for one in day]
    assert at_rate(fitted(halved).calibration, 4)["pred_tpot_mean_ms"] == expected
    untimed = [
        replace(one, tpot_mean_ms=None, engine_running=one.output_tok_s * one.tpot_mean_ms / 1000) for one in day
    ]
    assert at_rate(fitted(untimed).calibration, 4)["pred_tpot_mean_ms"] == pytest.approx(expected, rel=0.01)


def test_a_sick_replica_is_left_out_and_counted():
    windows = made_up_windows(replicas=5, slowdown=lambda replica, _: 3 if replica == 4 else 1)
    calibration, _, findings = fitted(windows)
    assert [one.load for one in findings.left_out] == [f"{len(windows) // 5} of the windows"]
    assert at_rate(calibration, 5)["pred_tpot_mean_ms"] == pytest.approx(
        at_rate(None, 5)["pred_tpot_mean_ms"], rel=0.05
    )


@pytest.mark.parametrize(("tp", "deployments"), [(1, 1), (2, 2)])
def test_a_benchmark_and_the_windows_of_one_deployment_are_fitted_as_one(day, tp, deployments):
    answer = ask(**LLAMA, **LENGTHS, concurrency=64)
    speeds = {
        "tpot_mean_ms": SLOWER * answer["pred_tpot_mean_ms"],
        "output_tok_s": answer["pred_output_tok_s"] / SLOWER,
    }
    level = Point(
        **LLAMA, **LENGTHS, **speeds, concurrency=64, tp=tp, engine_flags="--max-num-seqs 96", max_num_seqs=96
    )
    assert len(fitted([*day, level]).calibration.measured) == deployments


@pytest.mark.parametrize(("before", "now"), [("0.34.0", "0.35.0"), ("0.35.0", "0.34.0")])
def test_after_an_upgrade_or_a_rollback_answers_are_of_what_runs_now(day, before, now):
    old = made_up_windows(peak_req_s=6, engine_version=before, sweep_id="old")
    new = [replace(one, engine_version=now, date=one.date.replace("-14T", "-15T")) for one in day[20:30]]
    tpot_ms = at_rate(fitted(old + new).calibration, 5)["pred_tpot_mean_ms"]
    assert tpot_ms == pytest.approx(SLOWER * at_rate(None, 5)["pred_tpot_mean_ms"], rel=0.05)


def test_a_question_takes_the_cached_tokens_as_each_users_own_as_the_fit_did():
    traffic = {"input_tokens": 20_000, "output_tokens": 250}
    windows = made_up_windows(days=0.5, replicas=1, peak_req_s=2, cache_hit_measured=0.9, **traffic)
    calibration = fitted(windows).calibration
    assert {point.load.shared_tokens for point in calibration.measured[0].points} == {0}
    assert ask(calibration, **LLAMA, **traffic, cache_hit=0.9, concurrency=60)["limit"] == "KV capacity"


def test_a_queue_beside_a_roomy_cache_reveals_the_schedulers_cap(day):
    full = replace(day[30], engine_running=32, engine_waiting=40, kv_usage=0.1, ttft_mean_ms=9000)
    answer = ask(fitted([*day, full]).calibration, **LLAMA, **LENGTHS, concurrency=100)
    assert answer["limit"] == "scheduler cap"


def test_windows_with_no_description_get_the_small_step_model(day, caplog):
    calibration = fitted([replace(one, model="ours") for one in day]).calibration
    assert "ours gets only a small step model, since" in caplog.text
    answer = ask(calibration, model="ours", **LENGTHS, concurrency=(), rate=4)
    assert answer["pred_tpot_mean_ms"] == pytest.approx(SLOWER * at_rate(None, 4)["pred_tpot_mean_ms"], rel=0.05)
