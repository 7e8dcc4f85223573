"""A server is never measured as another, two runs stay two runs, and a gate fails when it should."""
# ruff: noqa: F811

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

from sweepfit import api
from sweepfit.results import store
from sweepfit.results.audit import audit
from sweepfit.results.point import Point
from sweepfit.results.sweeps import summary
from tests.support.plain_server import plain_server, stream  # noqa: F401

SAMPLES = Path(__file__).parents[1] / "samples"
BRIEF = {"concurrency": 1, "output_tokens": 8, "duration_s": 0.2, "warmup_s": 0}
LLAMA = {"model": "meta-llama/Llama-3.1-8B", "gpu": "H100", "input_tokens": 1000, "output_tokens": 1000}

pytestmark = pytest.mark.slow


def serving(plain_server, **model):
    listed = 200, json.dumps({"data": [{"id": "m"} | model]})
    return plain_server(lambda _, __, body: stream(body["max_tokens"]) if body else listed)


def test_a_second_server_does_not_join_the_sweep(plain_server, tmp_path):
    (first,) = api.bench(url=serving(plain_server), out=tmp_path, **BRIEF)
    second = {"url": serving(plain_server), "out": tmp_path, **BRIEF}
    with pytest.raises(api.InputError, match="was measured at"):
        api.bench(**second)
    assert api.bench(**second, skip_checks="url") == [first]
    (labelled,) = api.bench(**second, label="new")
    assert (labelled["run_label"], labelled["sweep_id"] != first["sweep_id"]) == ("new", True)


@pytest.mark.parametrize("name", ["Qwen/Qwen3-32B", "Qwen3-32B"])
def test_a_model_under_the_name_of_another(plain_server, tmp_path, name):
    url = serving(plain_server, id=name, root="/models/Qwen3-8B")
    with pytest.raises(api.InputError, match="runs /models/Qwen3-8B"):
        api.bench(url=url, out=tmp_path, **BRIEF)
    assert api.bench(url=url, out=tmp_path, skip_checks=["model"], **BRIEF)[0]["model"] == name
    assert api.bench(url=serving(plain_server, id=name, root="/models/qwen3-32b"), out=tmp_path / "right", **BRIEF)


@pytest.mark.parametrize(
    ("root", "warns"), [("/mnt/models", False), ("/checkpoint-50", True), ("/Meta-Llama-3.1-8B", True)]
)
def test_a_path_that_names_no_other_model(plain_server, tmp_path, caplog, root, warns):
    assert api.bench(url=serving(plain_server, id="meta-llama/Llama-3.1-8B", root=root), out=tmp_path, **BRIEF)
    assert (root in caplog.text) == warns


def test_data_parallel_engines_are_counted_and_a_released_folder_of_them_resumes(plain_server, tmp_path):
    page = "".join(f'vllm:cache_config_info{{engine="{n}",kv_cache_size_tokens="9000"}} 1\n' for n in (0, 1))
    pages = {"/metrics": page, "/v1/models": '{"data": [{"id": "m"}]}'}
    url = plain_server(lambda path, _, body: stream(body["max_tokens"]) if body else (200, pages.get(path, "")))
    (point,) = api.bench(url=url, out=tmp_path, tp=4, **BRIEF)
    assert (point["dp"], point["gpu_count"], point["kv_cache_tokens"]) == (2, 8, 9000)
    (old,) = store.read_points(tmp_path)
    old.dp, old.server_url, old.kv_cache_tokens = None, None, 18_000
    store.write_points(tmp_path, [old])
    assert len(api.bench(url=url, out=tmp_path, tp=4, **BRIEF | {"concurrency": 2})) == 2


@pytest.mark.parametrize(("size", "flagged"), [(0, False), (16_384, True), (10**9, True)])
def test_a_gateway_that_buffers(timed_server, tmp_path, size, flagged):
    url = timed_server("--buffer-bytes", size, "--itl-ms", 8)
    (point,) = api.bench(url=url, out=tmp_path, concurrency=4, output_tokens=100, duration_s=1.5, warmup_s=0)
    assert (("buffered", "error") in [(flag["code"], flag["severity"]) for flag in point["flags"]]) == flagged


def test_a_tpot_of_zero():
    assert [point["valid"] for point in api.check(SAMPLES / "faults" / "tpot0.csv")] == [True, False, True]


def save(folder, slowdown, **columns):
    """A sweep as `bench` stores it, at the predictor's speeds over `slowdown`."""
    folder.mkdir()
    points = []
    for row in api.predict(**LLAMA, concurrency=[1, 8, 32], tails=False):
        point = Point(**LLAMA, concurrency=row["concurrency"], load_mode="steady", source="sweepfit", **columns)
        point.output_tok_s = row["pred_output_tok_s"] / slowdown
        point.tpot_mean_ms, point.ttft_mean_ms = (row[f"pred_{n}_mean_ms"] * slowdown for n in ("tpot", "ttft"))
        point.sweep_id, point.point_id, point.client_version = "a" * 12, f"{'a' * 12}-c{point.concurrency}-0", "0.1.0"
        points.append(point)
    store.write_points(folder, audit(points))
    return folder


@pytest.mark.parametrize(
    ("one", "other", "flag", "labels"),
    [
        ({}, {}, None, {"a", "b"}),  # as release 0.1 stored them
        ({"server_id": "1"}, {"server_id": "2"}, None, {"a", "b"}),
        ({"server_id": "1"}, {"server_id": "1"}, None, {None}),
        ({}, {}, "same", {"same"}),
        ({"command": "vllm serve"}, {"command": "vllm serve"}, None, {None}),
        ({"engine_settings": '{"x": 1}'}, {"engine_settings": '{"x": 2}'}, "same", {"same x 1", "same x 2"}),
    ],
)
def test_runs_are_joined_only_if_known_to_be_repeats(tmp_path, one, other, flag, labels):
    points = api.check([save(tmp_path / "a", 1, **one), save(tmp_path / "b", 1.02, **other)], run_label=flag)
    assert {point["run_label"] for point in points} == labels
    assert len({point["sweep_id"] for point in points}) == len(labels)


def test_fit_and_report_keep_two_runs(tmp_path, caplog):
    runs, file = [save(tmp_path / "fast", 1), save(tmp_path / "slow", 1.6)], tmp_path / "c.json"
    titles = [sweep["title"] for sweep in api.report(*runs, out=tmp_path / "r.html")["sweeps"]]
    assert sorted(title.split(",")[0] for title in titles) == ["fast", "slow"]
    api.fit(runs, out=file)
    for run in runs:
        (row,) = api.predict(calibration=file, concurrency=8, run_label=run.name, tails=False)
        assert row["pred_output_tok_s"] == approx(api.check(run)[1]["output_tok_s"], rel=0.08)
    assert "give --label" in api.predict(calibration=file, concurrency=8, tails=False)[0]["assumed"]
    with pytest.raises(api.InputError, match="It has: fast, slow"):
        api.predict(calibration=file, concurrency=8, run_label="other")
    api.size(**LLAMA, rate=1, tp=1, calibration=file)
    assert "only one of the runs fast, slow" in caplog.text


def test_a_copy_is_no_second_run_and_an_import_keeps_two(tmp_path):
    runs = [save(tmp_path / "a", 1), save(tmp_path / "b", 1.5)]
    assert {p["run_label"] for p in api.check([runs[0], shutil.copytree(runs[0], tmp_path / "copy")])} == {None}
    for run in runs:
        api.import_results(run, out=tmp_path / "all")
    assert len({point["sweep_id"] for point in api.check(tmp_path / "all")}) == 2


def test_gates(cli, timed_server):
    """TTFT is 100 ms, and over 6 users all fail. Each target is a sweep of its own, which is measured once."""
    url = timed_server("--fault", "error", "--fault-above", 6, "--fault-rate", 1)

    def status(target_ms, *flags, levels="4"):
        load = ("--output-tokens", 5, "--duration", 1, "--warmup", 0, "--start", "together", "--out", "out")
        done = cli(
            "bench", "--url", url, *load, "--concurrency", levels, "--ttft-target-ms", target_ms, *flags, status=None
        )
        assert ", closed" in done.stdout
        return done.returncode

    gates = [(), ("--percentile", 50), ("--percentile", "mean"), ("--goodput",), ("--all-levels",)]
    assert [status(5000, *gate) for gate in gates] == [0, 0, 0, 0, 0]
    assert [status(10, *gate) for gate in gates] == [0, 1, 1, 1, 0]
    assert status(10, "--search", "--goodput", levels="1") == 1
    assert [status(5000, *gate, levels="4,16") for gate in gates] == [3, 3, 3, 3, 1]


def test_a_thin_percentile_is_marked_and_not_warned_of(cli, tmp_path):
    (tmp_path / "p.csv").write_text("concurrency,num_requests,ttft_p99_ms\n1,40,71\n2,400,72\n")
    printed = cli("check", "p.csv").stdout
    assert ("*71" in printed, "*72" in printed, "warning" in printed) == (True, False, False)
    assert [point["few_samples"] for point in api.check(tmp_path / "p.csv")] == [["ttft_p99_ms"], []]


def test_many_sweeps_get_a_line_each(cli, tmp_path):
    rows = [f"model{n},{users},{100 * users}" for n in range(144) for users in (1, 2)]
    (tmp_path / "p.csv").write_text("\n".join(["model,concurrency,output_tok_s", *rows]))
    assert cli("check", "p.csv").stdout.count("\n") < 150


def test_the_knee_is_never_above_the_trusted_level():
    served = {1: 1, 2: 2, 4: 3, 8: 3.1, 16: 3.1}
    sweep = audit(Point(request_rate=rate, req_s=req_s, num_requests=1000) for rate, req_s in served.items())
    assert (summary(sweep).knee, summary(sweep).highest_trusted) == (2, 2)


def test_failures_are_not_also_blamed_on_the_client():
    (point,) = audit([Point(concurrency=64, num_requests=300, failed=200, mean_in_flight=5, output_tok_s=100)])
    assert [flag.code for flag in point.flags] == ["failures"]
