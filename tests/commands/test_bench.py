"""`sweepfit bench` against a server with known timing and faults."""
# ruff: noqa: F811

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import duckdb
import pandas as pd
import psutil
import pytest
from pytest import approx

from sweepfit import api
from sweepfit.bench.client.clock import Clock
from sweepfit.bench.client.generator import raise_file_limit
from sweepfit.bench.client.server import connect
from sweepfit.bench.resume import resume
from sweepfit.bench.sweep import Sweep
from sweepfit.configs.labels import Labels
from sweepfit.configs.workload import Workload
from tests.support.plain_server import plain_server, stream  # noqa: F401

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

pytestmark = pytest.mark.slow


def stats(url):
    with urllib.request.urlopen(f"{url}/stats") as response:
        return json.load(response)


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
    load = {"concurrency": 4096, "input_tokens": 16, "output_tokens": 400, "duration_s": 2, "warmup_s": 1}
    (point,) = api.bench(url=url, out=tmp_path, processes=processes, **load)
    assert (point["failed"], point["mean_in_flight"]) == (0, approx(4096, rel=0.15))
    assert 4000 < stats(url)["peak"] <= 4096


class BusyClock(Clock):
    cpu_s = staticmethod(time.monotonic)


def test_a_busy_client_spreads_over_processes(timed_server, tmp_path, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    workload = Workload(rate=20, arrivals="constant", output_tokens=9, duration_s=2, warmup_s=0.5)
    (point,) = resume(Sweep(workload, Labels()), replace(connect(timed_server()), clock=BusyClock()), tmp_path)
    assert "2 processes" in point.note
    assert point.req_s == approx(20, rel=0.15)


def test_workers_run_an_unguarded_script_once_and_die_with_it(timed_server, tmp_path):
    url = timed_server()
    (tmp_path / "script.py").write_text(
        f"import sys; sys.path.insert(0, {str(Path(api.__file__).parents[1])!r}); print('began', flush=True)\n"
        "import pathlib; sys.path.append(pathlib.Path('lib'))\n"
        f"from sweepfit import api; api.bench(url={url!r}, out='out', concurrency=4, processes=2, duration_s=100)"
    )
    environment = os.environ | {"PYTHONPATH": ""}
    with subprocess.Popen(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment, stdout=subprocess.PIPE
    ) as script:
        while stats(url)["peak"] < 4 and script.poll() is None:
            time.sleep(0.1)
        assert len(psutil.Process(script.pid).children()) == 2
        script.kill()
        assert script.stdout.read() == b"began\n"  # the workers hold this pipe too, until they end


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
    code = "import sys, sweepfit.bench.resume; sys.exit('tokenizers' in sys.modules)"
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
        (None, ["--concurrency", "1,024"], 2, "Write 1024 for 1,024"),
        (None, ["--input-tokens", "8K"], 2, "8,000 tokens in"),
        (None, ["--duration", "nan"], 2, "duration"),
        (None, ["--cache-hit", 70], 2, "cache_hit"),
        (None, ["--search"], 2, "needs --ttft-target-ms"),
        (None, ["--out", "/dev/null/results"], 2, "cannot write /dev/null/results"),
    ],
)
def test_bad_input_gets_one_line(cli, monkeypatch, plain_server, answer, flags, status, words):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    url = plain_server(lambda path, headers, _: answer(headers) if path.endswith("completions") else MODELS)
    done = cli("bench", "--url", url, *flags, status=status)
    assert words in done.stderr
    assert done.stderr.count("\n") == 1
    assert KEY not in done.stderr


def test_a_server_that_is_down(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = cli("bench", "--url", f"127.0.0.1:{unused.getsockname()[1]}", status=1)
    assert "cannot reach" in done.stderr
