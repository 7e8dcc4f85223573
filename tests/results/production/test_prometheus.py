"""`import --prometheus`, against a real Prometheus that holds a made-up history whose true figures are known."""

import json
from base64 import b64encode

import numpy as np
import pytest

from sweepfit import api
from sweepfit.results import store
from sweepfit.results.production.demand import iso, production_demand, requests_in
from sweepfit.results.production.overview import overviews
from tests.support.production import MONDAY_S
from tests.support.prometheus import OPEN, Server, backfill, gateway, prometheus

pytestmark = pytest.mark.slow
HOUR, END = 3600, 7300
MODEL = "meta-llama/Llama-3.1-8B"


def server(job, start_s=-900, end_s=END, instance=None, labels=None, **more):
    return Server({"job": job, "instance": instance or f"{job}:8000"} | (labels or {}), start_s, end_s, **more)


def old_names(name):
    name = name.replace("kv_cache_u", "gpu_cache_u").replace(":prefix", ":gpu_prefix")
    return name.replace("inter_token_latency", "time_per_output_token")


def wavy(at_s):
    return 5 + np.sin(at_s / 200)


SERVERS = [
    server("plain"),
    server("slow-scrapes", scrape_s=45),
    server("old", rename=old_names),
    server("underscores", rename=lambda name: name.replace(":", "_")),
    *(server("dp", engine=engine) for engine in "01"),
    *(server("restart", *span) for span in [(-900, 1000), (1040, END)]),
    *(server("overtaken", *span) for span in [(880, 910), (915, END)]),
    *(server("back-later", *span) for span in [(-900, 1000), (5000, END)]),
    server("gap", unseen=(1000, 4000)),
    server("idle", rate=lambda at_s: np.where(at_s < HOUR, 0, 5.0)),
    server("burst", rate=lambda at_s: np.where((at_s > 1000) & (at_s < 1080), 30, 5.0)),
    server("scaled", instance="a:8000"),
    server("scaled", 2030, 5030, instance="b:8000"),
    server("twice-a", instance="twice:8000", rate=wavy),
    server("twice-b", instance="twice:8000", rate=wavy, offset_s=7),
    server("alike", labels={"site": "east"}),
    server("alike", labels={"site": "west"}, rate=lambda at_s: 5.2 + 0 * at_s),
    *(server("in-step", instance=pod, labels={"pod": pod}) for pod in ("p0", "p1")),
    server("windowed", config={"kv_cache_size_tokens": "1234567", "kv_cache_max_concurrency": "9.419005"}),
    server("settings", end_s=HOUR + 50),
    server("settings", HOUR + 80, config={"cache_dtype": "fp8", "num_gpu_blocks": "56000"}),
    server("upgrade", end_s=HOUR + 50, labels={"vllm_version": "0.34.0"}),
    server("upgrade", HOUR + 80, labels={"vllm_version": "0.35.0"}),
    *(server("models", instance=name, labels={"model_name": name}) for name in ("big", "small")),
    server("dropped", rename=lambda name: None if "latency" in name else name),
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with prometheus(tmp_path_factory.mktemp("prometheus")) as url:
        backfill(url, [series for one in SERVERS for series in one.series()])
        yield url


@pytest.fixture
def imported(url, out):
    def run(job, hours=2, **more):
        given = {"since": iso(MONDAY_S), "until": iso(MONDAY_S + hours * HOUR), "window": "5m", "prometheus": url}
        api.import_results(out=out, **given | {"selector": f'job=~"{job}"'} | more)
        return store.read_points(out)

    return run


@pytest.mark.parametrize("job", ["plain", "slow-scrapes", "old", "underscores"])
def test_a_steady_server_gives_its_true_figures(imported, job):
    windows = imported(job, model=MODEL, gpu="H100")
    assert len(windows) == 24 and all(window.valid for window in windows)
    truth = {"request_rate": 5, "req_s": 5, "output_tok_s": 1250, "input_tokens": 1000, "output_tokens": 250}
    truth |= {"tpot_mean_ms": 8.5, "ttft_mean_ms": 45.5, "e2e_mean_ms": 2162, "engine_running": 10.81}
    truth |= {"cache_hit_measured": 0.3, "kv_usage": 10.81 / 400, "kv_cache_tokens": 448_000, "preemptions": 0}
    truth |= {"ttft_p50_ms": 40, "ttft_p99_ms": 250}  # the tops of the buckets that hold 38 and 153
    for window in windows:
        assert {name: getattr(window, name) for name in truth} == pytest.approx(truth)
        assert (window.input_spread, window.output_spread) == pytest.approx((0.66, 0.66), abs=0.08)
    assert (window.model, window.served_name, window.replica, window.num_requests) == (
        MODEL,
        "chat",
        f"{job}:8000",
        None,
    )


def test_the_context_limit_follows_from_the_pool_and_its_concurrency(imported):
    assert {window.max_model_len for window in imported("windowed")} == {131_072}


def test_data_parallel_engines_are_one_replica(imported):
    window = imported("dp")[0]
    assert (window.dp, window.kv_cache_tokens) == (2, 448_000)
    assert (window.request_rate, window.tpot_mean_ms, window.kv_usage) == pytest.approx((10, 8.5, 10.81 / 400))


@pytest.mark.parametrize(
    ("job", "requests", "left_out", "restarts", "changes", "gaps"),
    [
        ("restart", 5 * 7160, {"restart": 1}, 1, 0, 0),
        ("overtaken", 5 * 6315, {"restart": 1, "partial": 1}, 1, 0, 0),
        ("back-later", 5 * 3200, {"restart": 1, "partial": 1}, 1, 0, 1),
        ("gap", 5 * 7200, {"gap": 1, "partial": 1}, 0, 0, 0),
        ("idle", 5 * 3600, {"idle": 12}, 0, 0, 0),
        ("burst", 5 * 7200 + 25 * 80, {"uneven": 1}, 0, 0, 0),
        ("scaled", 5 * 10_200, {"partial": 1}, 0, 0, 0),
        ("twice-.", 5 * 7200 + 380, {}, 0, 0, 0),
        ("alike", 10.2 * 7200, {}, 0, 0, 0),
        ("in-step", 10 * 7200, {}, 0, 0, 0),
        ("settings", 5 * 7170, {"changed": 1}, 1, 1, 0),
        ("upgrade", 5 * 7170, {"partial": 2}, 0, 1, 1),
    ],
)
def test_interruptions_are_counted_and_so_is_all_traffic(imported, job, requests, left_out, restarts, changes, gaps):
    (seen,) = overviews(windows := imported(job))
    assert sum(map(requests_in, windows)) == pytest.approx(requests, abs=160)  # what two scrapes can miss
    assert (seen.left_out, seen.restarts, seen.changes, len(seen.demand.gaps)) == (left_out, restarts, changes, gaps)
    assert len(seen.setups) == 1 + changes
    assert all(4 < window.request_rate < 6.1 for window in windows if window.valid)


def test_the_peak_is_of_the_replicas_together(imported):
    demand = production_demand(imported("scaled"))
    assert (demand.peak_req_s, demand.replicas_at_peak, demand.replicas_now) == (pytest.approx(10, rel=0.02), 2, 1)


def test_importing_again_adds_what_is_new_and_keeps_or_corrects_labels(imported):
    first = imported("plain", hours=1, model=MODEL, gpu="A100")
    later = imported("plain", window=None)
    assert (len(first), len(later), later[:12]) == (12, 24, first)
    assert {(window.model, window.gpu) for window in later} == {(MODEL, "A100")}
    again = imported("plain", gpu="H100", window="1m")
    assert [window.point_id for window in again] == [window.point_id for window in later]
    assert {(window.gpu, window.sweep_id) for window in again} == {("H100", again[0].sweep_id)}


def test_more_steps_than_prometheus_gives_at_once(imported, url):
    paged = imported("plain", since=iso(MONDAY_S - 276 * HOUR))  # the first page ends inside the history
    assert [window.request_rate for window in paged if window.valid] == pytest.approx([5] * 26)


def test_one_alias_cannot_name_two_models(imported):
    with pytest.raises(api.InputError, match="these serve big, small"):
        imported("models", model=MODEL)
    windows = imported("", model=MODEL, selector="{job=models, model_name='big'}")
    assert {(window.served_name, window.kv_cache_tokens) for window in windows} == {("big", 448_000)}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"selector": "job=none"}, 'with job="none" from .* Check --selector'),
        ({"selector": "job=dropped"}, "dropped:8000 has no vllm:inter_token_latency_seconds_sum"),
        ({"selector": 'job=~"("'}, r"refused the request \(HTTP 400\).*regexp"),
        ({"selector": 'job="a"} or up{'}, "selector takes label matchers"),
        ({"since": "2020-01-01", "until": "2020-01-02"}, "has no vllm:num_requests_running .* Check --since"),
        ({"since": "yesterday"}, "since should be a time ago"),
        ({"since": "2030-01-01"}, "must be before"),
        ({"since": "2026-01-01", "window": "3s"}, "the limit is 100,000"),
        ({"window": "1d"}, "no window of 86400 s is whole yet"),
        ({"rate": 3}, "--rate goes only with"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(imported, out, given, words):
    with pytest.raises(api.SweepfitError, match=words):
        imported("plain", **given)
    assert not (out / "points.parquet").exists()


@pytest.mark.parametrize("login", ["", "me:s3cret@"])
def test_a_token_is_sent_and_never_stored_or_printed(url, cli, out, monkeypatch, login):
    monkeypatch.setenv("PROMETHEUS_TOKEN", "s3cret")
    with gateway(lambda request: (200, {}, OPEN(url + request.path).read())) as (host, requests):
        span = ["--since", iso(MONDAY_S), "--until", iso(MONDAY_S + HOUR), "--selector", "job=plain"]
        done = cli("import", "--prometheus", f"http://{login}{host}/graph", *span, "--out", out)
    expected = f"Basic {b64encode(b'me:s3cret').decode()}" if login else "Bearer s3cret"
    assert {(method, path[:8], header) for method, path, header in requests} == {("GET", "/api/v1/", expected)}
    assert "s3cret" not in done.stdout + done.stderr + repr(store.read_rows(out))
    assert "60 of 60 are steady" in done.stdout and "--gpu" in done.stderr


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (401, "s3cret", "refused the token (HTTP 401). Put the right one in PROMETHEUS_TOKEN"),
        (404, "", "has no /api/v1/label/__name__/values"),
        (503, json.dumps({"error": "no room for s3cret"}), "(HTTP 503): no room for [secret]"),
        (200, "<html>", "does not answer as Prometheus does"),
        (200, "[]", "does not answer as Prometheus does"),
        (302, "", "redirects to another server"),
    ],
)
def test_a_refusal_is_named_and_the_token_goes_nowhere_else(cli, out, monkeypatch, status, body, words):
    monkeypatch.setenv("PROMETHEUS_TOKEN", "s3cret")
    with (
        gateway(lambda _: (200, {}, b"")) as (elsewhere, followed),
        gateway(lambda _: (status, {"Location": f"http://{elsewhere}/?key=s3cret"}, body.encode())) as (host, _),
    ):
        done = cli("import", "--prometheus", host, "--out", out, status=None)
    assert done.returncode and words in done.stderr and "s3cret" not in done.stderr and not followed
    closed = cli("import", "--prometheus", f"me:s3cret@{host}", "--out", out, status=1)
    assert f"cannot reach http://{host}: Connection refused" in closed.stderr
    assert "s3cret" not in cli("import", "--prometheus", f"{host}?key=s3cret", "--out", out, status=2).stderr
