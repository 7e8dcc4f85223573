"""`watch`, on made-up servers; and both ways of reading production, on real vLLM."""

import signal
import subprocess
import sys
import time

import pytest

from sweepfit import api
from sweepfit.results import store
from sweepfit.results.production.demand import requests_in
from tests.support.prometheus import Server, gateway, prometheus

pytestmark = pytest.mark.slow


def answering(pages):
    """Each scrape gets the next page, and then the last again. None is a server that is down."""

    def answer(request):
        if request.path == "/version":
            return 200, {}, b'{"version": "0.35.0"}'
        page = pages.pop(0) if len(pages) > 1 else pages[0]
        return (200, {}, page.encode()) if page else (503, {}, b"")

    return answer


def pages_of(start_s, count):
    """Five requests apart, and the first has five."""
    server = Server({}, start_s, start_s + count + 1, scrape_s=1)
    return [server.page(start_s + 1 + number) for number in range(count)]


def test_it_only_reads_and_goes_on_across_a_restart(cli, out):
    with gateway(answering([*pages_of(0, 4), None, *pages_of(100, 2)])) as (host, requests):
        done = cli("watch", "--url", f"{host}/v1", "--out", out, "--duration", 4, "--window", 2, status=None)
    assert {request[:2] for request in requests} == {("GET", "/metrics"), ("GET", "/version")}
    windows = store.read_points(out)
    assert sum(map(requests_in, windows)) == pytest.approx(15 + 10)
    assert (windows[0].engine_version, windows[0].replica) == ("0.35.0", host)
    assert "1 restart," in done.stdout and "Watching goes on" in done.stderr


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_nothing_is_lost_when_it_is_stopped(out, stop):
    with gateway(answering(pages_of(0, 3))) as (host, requests):
        command = [sys.executable, "-m", "sweepfit", "watch", "--url", host, "--out", out, "--window", "2"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            while len(requests) < 5 and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(stop)
            assert "Traceback" not in process.communicate()[0]
        assert (out / store.RECENT_FILE).exists() == (stop == signal.SIGKILL)
        assert sum(window["succeeded"] for window in api.check(out)) == 10
        if stop == signal.SIGKILL:
            assert sum(window["succeeded"] for window in api.watch(url=host, out=out, duration=1)) == 10
            assert not (out / store.RECENT_FILE).exists()


def test_a_load_balancer_and_a_server_with_no_metrics_are_refused(cli, out):
    with gateway(answering([pages_of(0, 1)[0], pages_of(50, 9)[-1]] * 4)) as (host, _):
        assert "load balancer" in cli("watch", "--url", host, "--out", out, "--duration", 2, status=2).stderr
    assert not store.read_points(out)
    with gateway(answering(["up 1"])) as (host, _):
        assert "--disable-log-stats" in cli("watch", "--url", host, "--out", out, status=2).stderr
    assert "cannot reach" in cli("watch", "--url", host, "--out", out, status=1).stderr


@pytest.mark.vllm
def test_real_vllm_under_load_by_a_real_prometheus_and_by_watch(vllm, tmp_path):
    watching = [sys.executable, "-m", "sweepfit", "watch", "--url", vllm.url, "--window", "3", "--out", "watched"]
    with prometheus(tmp_path / "prometheus", vllm.url.partition("://")[2]) as url:
        given = {"prometheus": url, "since": "5m", "window": 3}

        def imported(out):
            while True:
                try:
                    return api.import_results(out=tmp_path / out, **given)
                except api.InputError:  # its first scrape takes some seconds
                    time.sleep(1)

        with subprocess.Popen(watching, cwd=tmp_path, stdout=subprocess.DEVNULL) as watch:
            try:
                imported("idle")
                while not (tmp_path / "watched" / store.RECENT_FILE).exists():
                    assert watch.poll() is None
                    time.sleep(0.1)
                load = {"input_tokens": 64, "output_tokens": 16, "lengths": "fixed", "duration_s": 4, "warmup_s": 1}
                (client,) = api.bench(url=vllm.url, concurrency=4, out=tmp_path / "bench", **load)
                time.sleep(4)  # for the last window to close
            finally:
                watch.terminate()
        ways = imported("imported"), api.check(tmp_path / "watched")
    counts = []
    for windows in ways:
        busy = [window for window in windows if window["tpot_mean_ms"]]
        counts.append(
            [round(sum(one[name] * one["duration_s"] for one in windows)) for name in ("request_rate", "output_tok_s")]
        )
        busiest = max(busy, key=lambda window: window["output_tok_s"])
        assert busiest["tpot_mean_ms"] == pytest.approx(client["tpot_mean_ms"], rel=0.7)
        assert busiest["input_tokens"] == pytest.approx(64, rel=0.2)
        assert (busiest["kv_cache_tokens"], busiest["served_name"]) == (client["kv_cache_tokens"], "tiny")
    assert counts[0] == counts[1] and counts[0][1] >= client["server_output_tokens"] > 0
