"""A real Prometheus on loopback, and made-up servers whose history is written into it."""

import os
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import ndtr

from tests.support.production import MONDAY_S

OPEN = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
LENGTHS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000, 20000]
TTFT = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
TTFT += [160, 640, 2560]
ITL = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
E2E = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680]
SIGMA = 0.6  # of every distribution, in logs: a spread of 0.66


@contextmanager
def prometheus(folder, target=None):
    """Yields its address. It keeps its data in `folder`, and scrapes `target` (host:port) twice a second."""
    if not (program := shutil.which("prometheus")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no prometheus on PATH")
    folder.mkdir(exist_ok=True)
    job = f"{{job_name: vllm, scrape_interval: 500ms, static_configs: [{{targets: ['{target}']}}]}}"
    (folder / "config.yml").write_text(f"scrape_configs: [{job if target else ''}]")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [f"--web.listen-address={address}", "--config.file=config.yml", "--storage.tsdb.path=data"]
    flags += ["--web.enable-remote-write-receiver", "--storage.tsdb.retention.time=20y", "--log.level=error"]
    with subprocess.Popen([program, *flags], cwd=folder) as process:
        try:
            for _ in range(1200):
                with suppress(OSError), OPEN(f"http://{address}/-/ready", timeout=5):
                    break
                assert process.poll() is None
                time.sleep(0.1)
            yield f"http://{address}"
        finally:
            process.terminate()


@contextmanager
def gateway(answer):
    """`answer` gives the status, headers and body for a request. Yields the address, and the requests so far."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def log_request(self, *_):
            requests.append((self.command, self.path, self.headers["Authorization"]))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{http.server_port}", requests
        finally:
            http.shutdown()


@dataclass
class Server:
    """One engine of one process, up from `start_s` to `end_s` after MONDAY_S. Its counters are exact: requests of
    1,000 tokens in, 30% of them cached, and 250 out, with a TPOT of 7 ms plus 0.3 for each request a second."""

    labels: dict
    start_s: float
    end_s: float
    rate: object = lambda at_s: 5 + 0 * at_s
    scrape_s: float = 15
    offset_s: float = 0  # of the scrapes
    unseen: tuple = (0, 0)  # a time with no scrapes
    engine: str = "0"
    config: dict = field(default_factory=dict)
    rename: object = lambda name: name  # None drops a series

    def series(self, first_s=-np.inf, last_s=np.inf):
        """Each one's labels, times and values."""
        at_s = np.arange(self.start_s + self.offset_s + 1, self.end_s, self.scrape_s)
        rate = self.rate(at_s)
        new, tpot_s = rate * np.diff(at_s, prepend=self.start_s), (7 + 0.3 * rate) / 1000
        ttft_s, requests = 0.02 + 3 * tpot_s, new.cumsum()
        e2e_s = ttft_s + 249 * tpot_s
        values = {"num_requests_running": rate * e2e_s, "num_requests_waiting": 0 * rate}
        values |= {"kv_cache_usage_perc": rate * e2e_s / 400, "num_preemptions_total": 0 * rate}
        totals = {
            "prompt_tokens": 1000,
            "generation_tokens": 250,
            "prefix_cache_queries": 1000,
            "prefix_cache_hits": 300,
        }
        values |= {f"{name}_total": each * requests for name, each in totals.items()}
        found = [(name, {}, own) for name, own in values.items()]
        found += [("request_success_total", {"finished_reason": "stop"}, requests)]
        found += [("request_success_total", {"finished_reason": why}, 0 * rate) for why in ("length", "abort", "error")]
        for name, edges, mean, each in (
            ("request_prompt_tokens", LENGTHS, 1000, 1),
            ("request_generation_tokens", LENGTHS, 250, 1),
            ("time_to_first_token_seconds", TTFT, ttft_s, 1),
            ("inter_token_latency_seconds", ITL, tpot_s, 249),
            ("e2e_request_latency_seconds", E2E, e2e_s, 1),
        ):
            found += [(f"{name}_sum", {}, (each * new * mean).cumsum()), (f"{name}_count", {}, each * requests)]
            for edge in (*edges, np.inf):
                below = (each * new * ndtr(np.log(edge / mean) / SIGMA + SIGMA / 2)).cumsum().round()
                found.append((f"{name}_bucket", {"le": str(float(edge)).replace("inf", "+Inf")}, below))
        own = {"engine": self.engine, "model_name": "chat"}
        found = [(f"vllm:{name}", own | labels | self.labels, values) for name, labels, values in found]
        whole = {name: value for name, value in self.labels.items() if name != "model_name"}
        config = {"engine": self.engine, "block_size": "16", "num_gpu_blocks": "28000", "cache_dtype": "auto"}
        found.append(("vllm:cache_config_info", config | self.config | whole, 1 + 0 * rate))
        if self.engine == "0":
            found.append(("process_start_time_seconds", whole, MONDAY_S + self.start_s + 0 * rate))
        seen = (first_s <= at_s) & (at_s < last_s) & ~((self.unseen[0] < at_s) & (at_s < self.unseen[1]))
        named = ((self.rename(name), labels, values) for name, labels, values in found if seen.any())
        return [({"__name__": name} | rest, MONDAY_S + at_s[seen], own[seen]) for name, rest, own in named if name]

    def page(self, at_s):
        """Its /metrics at the first scrape from then on."""
        lines = []
        for labels, _, values in self.series(at_s):
            name, pairs = labels.pop("__name__"), ",".join(f'{key}="{value}"' for key, value in labels.items())
            lines.append(f"{name}{{{pairs}}} {values[0]}\n")
        return "".join(lines)


def backfill(url, series):
    """By the remote write protocol, half an hour at a time, as Prometheus takes nothing much older than its newest."""
    series = [(b"".join(map(_label, sorted(labels.items()))), *rest) for labels, *rest in series]
    for first_s in np.arange(min(one[1][0] for one in series), max(one[1][-1] for one in series) + 1, 1800):
        parts = []
        for labels, at_s, values in series:
            own = slice(*at_s.searchsorted([first_s, first_s + 1800]))
            samples = np.empty((len(at_s[own]), 18), np.uint8)  # a double, and milliseconds as a varint of six bytes
            samples[:, :3], samples[:, 11] = (0x12, 16, 0x09), 0x10
            samples[:, 3:11] = values[own].astype("<f8")[:, None].view(np.uint8)
            samples[:, 12:] = (1000 * at_s[own]).astype(int)[:, None] >> _SHIFTS & 0x7F | _CONTINUES
            parts.append(_field(1, labels + samples.tobytes()))
        OPEN(f"{url}/api/v1/write", pa.compress(b"".join(parts), "snappy", asbytes=True)).close()


_SHIFTS, _CONTINUES = 7 * np.arange(6), np.array([0x80] * 5 + [0])


def _label(pair):
    return _field(1, _field(1, pair[0].encode()) + _field(2, pair[1].encode()))


def _field(number, content):
    size, length = len(content), b""
    while size > 0x7F:
        size, length = size >> 7, length + bytes([size & 0x7F | 0x80])
    return bytes([number << 3 | 2]) + length + bytes([size]) + content
