"""`sweepfit bench` against a server with known timing and faults."""

import json
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import duckdb
import pandas as pd
import pytest
from pytest import approx

from sweepfit import api
from sweepfit.bench.client.generator import raise_file_limit
from sweepfit.bench.client.server import base_url
from sweepfit.bench.search import meets_target, search
from sweepfit.configs.workload import Level
from sweepfit.results.point import Point

QUICK = ("--input-tokens", 128, "--output-tokens", 20, "--duration", 1.5, "--warmup", 0.3, "--out", "out")
FAULTS = {
    "empty": "empty",
    "error": "error_event",
    "error0": "error_event",
    "cut": "cut",
    "drop": "dropped",
    "abort": "aborted",
    "short": "short",
    "hang": "stalled",
    "http500": "http_error",
}
KEY = "sk-never-show-this"


def stats(url):
    with urllib.request.urlopen(f"{url}/stats") as response:
        return json.load(response)


@pytest.fixture
def plain_server():
    """Starts a server whose `answer(path, headers, body)` gives a status and a text."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
                status, text = answer(self.path, self.headers, body)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(text.encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def stream(tokens, reason="length"):
    time.sleep(0.02)
    chunk = {"choices": [{"text": "a", "finish_reason": reason}], "usage": {"completion_tokens": tokens}}
    return 200, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"


MODELS = 200, json.dumps({"data": [{"id": "m", "max_model_len": 2048}]})


def test_a_sweep_is_saved_for_pandas_and_duckdb_and_resumes(sweepfit, timed_server, tmp_path):
    url = timed_server()
    first = sweepfit("bench", "--url", f"{url}/v1/", "--concurrency", "1,4", *QUICK, env={"OPENAI_API_KEY": KEY})
    assert "[2/2] 4 users" in first.stderr
    before = pd.read_parquet(tmp_path / "out/points.parquet")
    again = sweepfit("bench", "--url", url, "--concurrency", "1,4,8", *QUICK, "--format", "json")
    assert [point["concurrency"] for point in json.loads(again.stdout)] == [1, 4, 8]
    points = pd.read_parquet(tmp_path / "out/points.parquet")
    assert list(points["output_tok_s"][:2]) == list(before["output_tok_s"])
    assert points[["model", "seed", "format_version", "client_version", "workload"]].notna().all(axis=None)
    assert "--input-tokens 128 --output-tokens 20 --duration 1.5" in points["command"][0]

    requests = pd.read_parquet(tmp_path / "out/requests")
    assert len(requests) == stats(url)["requests"] - 2  # each run's test request
    query = f"""select sum(n) / any_value(duration_s) from '{tmp_path}/out/points.parquet' join
        (select point_id, unnest(chunk_times_s) t, unnest(chunk_tokens) n from '{tmp_path}/out/requests/*.parquet')
        using (point_id) where t >= warmup_s and t < warmup_s + duration_s group by concurrency order by concurrency"""
    assert [rate for (rate,) in duckdb.sql(query).fetchall()] == approx(list(points["output_tok_s"]))
    assert KEY not in first.stdout + first.stderr + points.to_json() + requests.to_json()


@pytest.mark.parametrize(
    ("endpoint", "flags"),
    [
        ("completions", ["--tokens-per-chunk", 4]),
        ("completions", ["--tokens-per-chunk", 2, "--no-continuous-usage"]),
        ("chat", ["--role-chunk", "early", "--reasoning-tokens", 8]),
        ("chat", ["--reasoning-tokens", 8, "--reasoning-field", "reasoning_content", "--no-continuous-usage"]),
    ],
)
def test_known_timing_is_recovered(timed_server, tmp_path, endpoint, flags):
    url = timed_server("--ttft-ms", 500, "--itl-ms", 40, *flags)
    load = {"concurrency": 8, "output_tokens": 24, "lengths": "fixed", "duration_s": 3, "warmup_s": 0}
    (point,) = api.bench(url=url, out=tmp_path, endpoint=endpoint, **load)
    assert (point["ttft_p50_ms"], point["tpot_p50_ms"]) == (approx(500, rel=0.05), approx(40, rel=0.05))
    assert point["failed"] == 0
    assert "prompt_length" in {flag["code"] for flag in point["flags"]}  # this server always claims 128


def test_every_fault_spoils_its_level_alone(sweepfit, timed_server):
    def run(fault):
        url = timed_server("--fault", fault, "--fault-above", 6, "--itl-ms", 40)
        flags = ("--concurrency", "4,16", "--stall", 2, "--out", fault, "--format", "json")
        return json.loads(sweepfit("bench", "--url", url, *QUICK, "--duration", 2.5, *flags, status=3).stdout)

    with ThreadPoolExecutor(3) as pool:
        runs = dict(zip(FAULTS, pool.map(run, FAULTS), strict=True))
    for fault, (clean, faulty) in runs.items():
        assert (clean["valid"], faulty["valid"]) == (True, False), (fault, clean["flags"])
        assert {row["outcome"] for row in faulty["outcomes"]} - {"ok", "unfinished"} == {FAULTS[fault]}
        assert faulty["timeouts" if fault == "hang" else "errors"] == faulty["failed"]
        assert faulty["req_s"] < 4.4 * clean["req_s"]


def test_a_hang_is_found_after_the_window_even_with_no_token(timed_server, tmp_path):
    url = timed_server("--fault", "hang", "--fault-above", 6, "--fault-tokens", 0)
    (point,) = api.bench(url=url, out=tmp_path, concurrency=16, output_tokens=20, duration_s=1, stall_s=2)
    assert (point["valid"], point["timeouts"] > 0) == (False, True)


def test_a_request_past_its_time_limit_is_a_timeout(timed_server, tmp_path):
    (point,) = api.bench(url=timed_server(), out=tmp_path, concurrency=2, duration_s=2, warmup_s=0, timeout_s=1)
    assert point["outcomes"][0]["outcome"] == "timeout"
    assert (point["valid"], point["errors"]) == (False, 0)


@pytest.mark.parametrize("processes", [1, 2])
def test_thousands_of_users_all_reach_the_server(timed_server, tmp_path, processes):
    if raise_file_limit() < 5000:
        pytest.skip("too few open files are allowed")
    url = timed_server("--itl-ms", 1000)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))  # the usual default
    load = {"concurrency": 4096, "input_tokens": 16, "output_tokens": 16, "duration_s": 2, "warmup_s": 1}
    (point,) = api.bench(url=url, out=tmp_path, processes=processes, **load)
    assert (point["failed"], point["mean_in_flight"]) == (0, approx(4096, rel=0.15))
    assert 4000 < stats(url)["peak"] <= 4096


def test_a_busy_client_spreads_over_processes(timed_server, tmp_path, monkeypatch):
    monkeypatch.setattr("sweepfit.bench.sweep.BUSY_CPU_SHARE", 0)
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    (point,) = api.bench(
        url=timed_server(), out=tmp_path, rate=20, arrivals="constant", output_tokens=9, duration_s=2, warmup_s=0.5
    )
    assert "2 processes" in point["note"]
    assert point["req_s"] == approx(20, rel=0.15)


def test_ctrl_c_keeps_the_finished_levels(timed_server, tmp_path):
    flags = map(str, ("--url", timed_server(), "--concurrency", "1,2,3,4", *QUICK))
    command = [sys.executable, "-m", "sweepfit", "bench", *flags]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("[1/4]"))
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().strip().startswith("Interrupted")
    assert process.returncode == 130
    assert list(pd.read_parquet(tmp_path / "out/points.parquet")["concurrency"]) == [1]


def test_a_server_that_dies_ends_the_sweep(sweepfit, timed_server):
    url = timed_server()

    def kill_in_mid_level():
        while stats(url)["requests"] < 8:
            time.sleep(0.05)
        timed_server.processes[0].kill()

    threading.Thread(target=kill_in_mid_level, daemon=True).start()
    done = sweepfit("bench", "--url", url, "--concurrency", "4,8", *QUICK, "--duration", 200, status=3)
    assert "no longer generates" in done.stderr
    assert "0 of 1 points are valid" in done.stdout


def test_a_server_that_dies_after_a_valid_level_is_no_success(timed_server, tmp_path, monkeypatch):
    monkeypatch.setattr("sweepfit.bench.sweep.Sweep.measure", lambda *_: Point(failed=1, valid=True))
    monkeypatch.setattr("sweepfit.bench.sweep.generates", lambda _: False)
    with pytest.raises(api.SweepfitError, match="no longer generates"):
        api.bench(url=timed_server(), out=tmp_path)


def test_the_search_finds_the_highest_load_that_meets_the_target():
    tried = []

    def measure(level):
        tried.append(level.concurrency)
        return {"valid": True, "req_s": 10, "goodput_req_s": 10 if level.concurrency <= 45 else 9}

    search([Level(users) for users in (1, 4, 16, 64, 256)], measure)
    assert tried == [1, 4, 16, 64, 40, 52, 46, 43]
    assert not meets_target({"valid": False, "req_s": 10, "goodput_req_s": 10})


def test_the_search_from_the_command_line(sweepfit, timed_server):
    url = timed_server("--fault", "error", "--fault-above", 3, "--fault-rate", 1)
    done = sweepfit(
        "bench", "--url", url, *QUICK, "--concurrency", "2,4,64", "--search", "--tpot-target-ms", 99, status=3
    )
    assert "Highest load that met the target: 3 users" in done.stderr


def test_a_strict_server_with_no_extras_is_still_measured(plain_server, tmp_path):
    def answer(path, _, body):
        if path != "/v1/completions":
            return 404, ""
        return (400, "") if "ignore_eos" in body or not isinstance(body["prompt"], str) else stream(body["max_tokens"])

    (point,) = api.bench(url=plain_server(answer), model="m", out=tmp_path, concurrency=1, duration_s=0.5, warmup_s=0)
    assert (point["prompt_source"], point["failed"], point["engine_running"]) == ("random_text", 0, None)


def test_a_server_with_other_flags_does_not_resume_the_sweep(plain_server, tmp_path):
    model = {"id": "m", "max_model_len": 2048}
    url = plain_server(lambda _, __, body: stream(body["max_tokens"]) if body else (200, json.dumps({"data": [model]})))
    run = {"url": url, "out": tmp_path, "concurrency": 1, "duration_s": 0.5, "warmup_s": 0}
    assert api.bench(**run) == api.bench(**run)
    model["max_model_len"] = 1024
    with pytest.raises(api.InputError, match="max_model_len 2,048, which is now 1,024"):
        api.bench(**run)


PROMPTS = '{"prompt": "Hi"}\n{"prompt": "Ho", "output_tokens": 3}\n'
TRACE = """{"timestamp": 0, "input_length": 9, "output_length": 3, "hash_ids": [1]}
{"timestamp": 100, "input_length": 9, "output_length": 3}"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "point_id"),
    [
        (
            "--gpu H100 --weight-dtype fp8 --tp 2 --max-num-seqs 64 --concurrency 2 --output-tokens 8 --cache-hit 0.5 "
            "--duration 0.3 --warmup 0.0 --ttft-target-ms 500.0",
            "5601e910fdd0-c2-0",
        ),
        ("--rate 2.5 --prompts p.jsonl --duration 0.3 --warmup 0.0", "0ed7d2c46fa0-r2p5-0"),
        ("--trace t.jsonl --duration 0.3 --warmup 0.0", "53dee9d8f965-r0-0"),
    ],
)
def test_ids_and_commands_are_those_of_release_0_1(timed_server, tmp_path, flags, point_id):
    """A folder resumes by its ids."""
    (tmp_path / "p.jsonl").write_text(PROMPTS)
    (tmp_path / "t.jsonl").write_text(TRACE)
    url = timed_server("--ttft-ms", 5, "--itl-ms", 2)
    subprocess.run([sys.executable, "-m", "sweepfit", "bench", "--url", url, "--out=out", *flags.split()], cwd=tmp_path)
    (point,) = pd.read_parquet(tmp_path / "out/points.parquet").itertuples()
    assert point.point_id == point_id
    assert point.command == f"sweepfit bench --url {url} --model openai-community/gpt2 {flags}"


def test_the_client_has_no_tokenizer_to_run():
    code = "import sys, sweepfit.commands.bench; sys.exit('tokenizers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("answer", "flags", "status", "words"),
    [
        (lambda headers: (401, headers["Authorization"]), [], 2, "refused the API key"),
        (lambda headers: (400, headers["Authorization"]), [], 2, "Bearer [key]"),
        (lambda _: stream(3, "stop"), [], 1, "must honour ignore_eos"),
        (lambda _: (200, ""), [], 1, "sent no tokens"),
        (None, ["--model", "other"], 2, "does not serve 'other'. Give --model one of: m"),
        (None, ["--input-tokens", 3000], 2, "over the model's limit of 2,048"),
        (None, ["--concurrency", "1,x"], 2, "concurrency"),
        (None, ["--duration", "nan"], 2, "duration"),
        (None, ["--cache-hit", 70], 2, "cache_hit"),
        (None, ["--search"], 2, "needs --ttft-target-ms"),
        (None, ["--out", "/dev/null/results"], 2, "cannot write /dev/null/results"),
    ],
)
def test_bad_input_gets_one_line(sweepfit, plain_server, answer, flags, status, words):
    url = plain_server(lambda path, headers, _: answer(headers) if path.endswith("completions") else MODELS)
    done = sweepfit("bench", "--url", url, *flags, status=status, env={"VLLM_API_KEY": KEY})
    assert words in done.stderr
    assert done.stderr.count("\n") == 1
    assert KEY not in done.stderr


def test_a_server_that_is_down(sweepfit):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = sweepfit("bench", "--url", f"127.0.0.1:{unused.getsockname()[1]}", status=1)
    assert "cannot reach" in done.stderr


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_url_may_have_v1(path):
    assert base_url(f"http://127.0.0.1:8000/proxy{path}") == "http://127.0.0.1:8000/proxy"


@pytest.mark.parametrize(
    "url", [f"http://me:{KEY}@127.0.0.1", f"http://127.0.0.1?key={KEY}", f"ftp://{KEY}", "http://"]
)
def test_a_bad_url_is_refused_and_not_echoed(url):
    with pytest.raises(api.InputError) as error:
        base_url(url)
    assert KEY not in str(error.value)
