"""What the tests of campaigns share."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import psutil
import pynvml

from sweepfit.results import store
from tests.support.fake_vllm import FAKE_VLLM, QUICK

TOKEN = "hf_NeverToBeSeen0123456789"


def program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def plug_in_gpus(monkeypatch, names, driver="580.95.05"):
    """Stands in for NVML. The cards that it returns are idle until a test changes them."""
    cards = [
        SimpleNamespace(name=name, uuid=f"GPU-{index}abc", milliwatts=70_000, used=0, reasons=0x1)
        for index, name in enumerate(names)
    ]

    def power(card):
        if card.milliwatts is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return card.milliwatts

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, function in {
        "Init": lambda: None,
        "SystemGetDriverVersion": lambda: driver,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": cards.__getitem__,
        "DeviceGetName": lambda card: card.name,
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetMemoryInfo": lambda card: card,
        "DeviceGetPowerUsage": power,
        "DeviceGetCurrentClocksEventReasons": lambda card: card.reasons,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    return cards


def nvidia_smi(folder, driver="580.95.05", used_mib=(4,), name="NVIDIA H100 80GB HBM3"):
    rows = [f"{index}, GPU-{index}abc, {name}, {driver}, {used}, 81559" for index, used in enumerate(used_mib)]
    return program(folder / "nvidia-smi", "\n".join(f"echo '{row}'" for row in rows))


@contextmanager
def stand_in_hub():
    """Its address. `org/gated` needs TOKEN, `org/huge` takes a petabyte, and `org/missing` is not there."""

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            gated = "/gated/" in self.path and self.headers["Authorization"] != f"Bearer {TOKEN}"
            self.send_response(401 if gated or "/missing/" in self.path else 503 if "/down/" in self.path else 307)
            self.send_header(*("X-Error-Code", "GatedRepo") if gated else ("Location", "/elsewhere"))
            self.end_headers()

        def do_GET(self):
            size = 10**15 if "/huge/" in self.path else 10**6
            names = ["model-1.safetensors", "consolidated.safetensors", "original/model.safetensors"]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"siblings": [{"rfilename": name, "size": size} for name in names]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def assert_token_arrived_unseen(box, tmp_path):
    assert all(f"token: *** {len(TOKEN)}" in log.read_text() for log in tmp_path.glob("out/logs/*fake*.log"))
    files = [*tmp_path.rglob("*"), *box.home.glob(".sweepfit/jobs/**/*"), box.root / "calls"]
    assert not [path for path in files if path.is_file() and TOKEN.encode() in path.read_bytes()]


def write_campaign(folder, deployments=({},), workloads=({},), **settings):
    """Each deployment is a fake engine, unless it has a url. They add their process ids to `folder/pids`."""
    fake = {"model": "fake", "command": f"{FAKE_VLLM} --pids '{folder}/pids'"}
    deployments = [entry if "url" in entry else fake | entry for entry in deployments]
    workloads = [QUICK | {"concurrency": [1, 2]} | entry for entry in workloads]
    (path := folder / "campaign.yaml").write_text(
        json.dumps({"deployments": deployments, "workloads": workloads} | settings, indent=1)
    )
    return path


def starts(folder):
    path = folder / "pids"
    return path.read_text().splitlines() if path.exists() else []


def engines_alive(folder):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for line in starts(folder) for pid in map(int, line.split()) if alive(pid)]


def levels(folder):
    return [point.concurrency for point in store.read_points(folder)] if folder.exists() else []


def eventually(condition, timeout_s=90):
    give_up = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.03)


@contextmanager
def in_background(folder, *args, env=None):
    """The real command, with all that it prints in `folder/said`."""
    with (folder / "said").open("w") as said:
        command = [sys.executable, "-m", "sweepfit", *map(str, args)]
        process = subprocess.Popen(command, cwd=folder, env=os.environ | (env or {}), stdout=said, stderr=said)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
