"""The load generator against real vLLM."""

import json
import signal
import threading
import time
import urllib.request
from contextlib import aclosing
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pandas as pd
import psutil
import pytest
from pytest import approx

from sweepfit import api
from sweepfit.bench.client.clock import Clock
from sweepfit.bench.client.counters import parse_reading
from sweepfit.bench.client.http import Call, Transport
from sweepfit.bench.client.stream import Stream
from tests.support.vllm_engine import cpu_vllm

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore:deprecated")]  # the SDK on /v1/completions
QUICK = {"input_tokens": 200, "output_tokens": 16, "duration_s": 2, "warmup_s": 0}


def page(url):
    with urllib.request.urlopen(f"{url}/metrics") as response:
        return response.read().decode()


def counter(url, name):
    return sum(float(line.split()[-1]) for line in page(url).splitlines() if line.startswith(f"vllm:{name}{{"))


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_our_totals_equal_the_servers_counters(vllm, tmp_path, endpoint):
    lines = [{"timestamp": 10 * n, "input_length": 100 + n, "output_length": 5 + n % 20} for n in range(64)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (point,) = api.bench(url=vllm.url, out=tmp_path, trace=tmp_path / "trace.jsonl", endpoint=endpoint)
    requests = pd.read_parquet(tmp_path / "requests")
    assert list(requests["outcome"]) == ["ok"] * 64
    tokens = sum(line["output_length"] for line in lines)
    assert point["server_output_tokens"] == point["client_output_tokens"] == tokens
    assert sum(map(sum, requests["chunk_tokens"])) == tokens
    assert list(requests["input_tokens"]) == approx(
        list(requests["asked_input_tokens"]), abs=0 if endpoint != "chat" else 1
    )
    assert (point["model"], point["engine"], point["engine_version"]) == ("tiny", "vllm", "0.35.0")


@pytest.mark.parametrize("chat", [False, True])
def test_our_reading_equals_the_openai_sdks(vllm, chat):
    """Both read the very same bytes, as two requests need not be split into the same chunks."""
    prompt = {"messages": [{"role": "user", "content": "Hi"}]} if chat else {"prompt": "Hi"}
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"model": "tiny", "max_tokens": 40, "stream": True, "stream_options": options, **prompt}
    received = []

    class Recording(Stream):
        def feed(self, data, now_s):
            received.append(data)
            super().feed(data, now_s)

    async def ask():
        async with aclosing(Transport()) as transport:
            await transport.send(f"{vllm.url}/v1/{'chat/' * chat}completions", request)

    request = Call(json.dumps(body | {"ignore_eos": True}).encode(), 0, Recording(40))
    Clock().run(ask())
    row = request.record(0)

    class Replay(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n" + b"".join(received))

    def read(url):
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as sdk:
            return list((sdk.chat if chat else sdk).completions.create(**body, extra_body={"ignore_eos": True}))

    with HTTPServer(("127.0.0.1", 0), Replay) as replay:
        threading.Thread(target=replay.handle_request, daemon=True).start()
        same_bytes = read(f"http://127.0.0.1:{replay.server_port}")
    totals = sorted({chunk.usage.completion_tokens for chunk in same_bytes} - {0})
    assert list(row.chunk_tokens.cumsum()) == totals
    for *_, last, final in (same_bytes, read(vllm.url)):
        theirs = ("ok", final.usage.prompt_tokens, final.usage.completion_tokens, last.choices[0].finish_reason)
        assert (row.outcome, row.input_tokens, row.output_tokens, row.finish_reason) == theirs


def test_no_level_repeat_or_run_hits_the_prefix_cache(vllm, tmp_path):
    hits = counter(vllm.url, "prefix_cache_hits_total")
    points = api.bench(url=vllm.url, out=tmp_path / "a", concurrency=[2, 4], repeats=2, **QUICK | {"duration_s": 0.7})
    points += api.bench(url=vllm.url, out=tmp_path / "b", concurrency=2, **QUICK)
    assert counter(vllm.url, "prefix_cache_hits_total") == hits
    assert [point["failed"] for point in points] == [0] * 5
    assert points[-1]["input_tokens_measured"] == 200
    # The counters are read as differences, and nothing is left running for the next level.
    assert points[-1]["server_output_tokens"] == approx(points[-1]["client_output_tokens"], abs=16)
    assert parse_reading(page(vllm.url), 0).running == 0


def test_a_shared_prefix_hits_as_asked(vllm, tmp_path):
    (point,) = api.bench(url=vllm.url, out=tmp_path, concurrency=4, cache_hit=0.5, **QUICK | {"input_tokens": 512})
    assert point["cache_hit_measured"] == approx(0.5)


def test_a_traces_shared_blocks_hit(vllm, tmp_path):
    line = {"input_length": 1024, "output_length": 2}
    lines = [line | {"timestamp": 0, "hash_ids": [0, 1]}, line | {"timestamp": 1500, "hash_ids": [0, 2]}]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    api.bench(url=vllm.url, out=tmp_path, trace=tmp_path / "trace.jsonl")
    assert list(pd.read_parquet(tmp_path / "requests")["cached_tokens"]) == [0, 512]


def test_own_prompts_do_not_hit_when_they_come_round_again(vllm, tmp_path):
    lines = [{"prompt": "Tell me a story. " * 30}, {"messages": [{"role": "system", "content": "Be brief. " * 30}]}]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    load = QUICK | {"input_tokens": None, "concurrency": 2, "endpoint": "chat"}
    (point,) = api.bench(url=vllm.url, out=tmp_path, prompts=tmp_path / "prompts.jsonl", **load)
    assert (point["prompt_source"], point["failed"], point["cache_hit_measured"]) == ("file", 0, 0)
    assert point["succeeded"] > 2
    assert 100 < point["input_tokens"] < 220


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_the_default_lengths_fit_the_models_limit(vllm, tmp_path, endpoint):
    (point,) = api.bench(url=vllm.url, out=tmp_path, concurrency=4, endpoint=endpoint, duration_s=2, warmup_s=0)
    assert (point["input_tokens"], point["output_tokens"], point["failed"]) == (1000, 1000, 0)


def test_someone_elses_traffic_is_flagged(vllm, tmp_path):
    def intrude():
        time.sleep(1.5)
        with openai.OpenAI(base_url=f"{vllm.url}/v1", api_key="none") as sdk:
            sdk.completions.create(model="tiny", prompt="Hi", n=8, max_tokens=40, extra_body={"ignore_eos": True})

    other = threading.Thread(target=intrude)
    other.start()
    (point,) = api.bench(url=vllm.url, out=tmp_path, concurrency=1, **QUICK | {"duration_s": 4})
    other.join()
    assert "other_traffic" in {flag["code"] for flag in point["flags"]}


def test_a_frozen_engine_and_a_killed_one_spoil_the_level_and_end_the_run(sweepfit, tmp_path):
    with cpu_vllm(tmp_path) as server:
        children = psutil.Process(server.guard.pid).children(recursive=True)
        (core,) = [child for child in children if "EngineCor" in child.name()]

        def strike_in_mid_level(how):
            while parse_reading(page(server.url), 0).running < 5:
                time.sleep(0.1)
            time.sleep(1)
            core.send_signal(how)

        for how, outcome in ((signal.SIGSTOP, "stalled"), (signal.SIGKILL, "error_event")):
            threading.Thread(target=strike_in_mid_level, args=[how], daemon=True).start()
            flags = (
                "--concurrency",
                "2,8,16",
                "--input-tokens",
                32,
                "--output-tokens",
                64,
                "--duration",
                4,
                "--stall",
                4,
            )
            done = sweepfit("bench", "--url", server.url, *flags, "--out", outcome, "--format", "json", status=3)
            clean, struck = json.loads(done.stdout)
            assert (clean["failed"], struck["valid"]) == (0, False)
            assert outcome in {row["outcome"] for row in struck["outcomes"]}
            if how == signal.SIGSTOP:
                core.resume()
                while parse_reading(page(server.url), 0).running:
                    time.sleep(0.1)
