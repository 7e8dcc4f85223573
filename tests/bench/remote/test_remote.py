"""--host against a real sshd on loopback, and --sky with a stand-in for the `sky` command in front of that sshd."""

import json
import math
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from uv import find_uv_bin

from sweepfit import api
from sweepfit.bench.campaign.machines import machines_by_gpu
from sweepfit.bench.engine.process import free_port
from sweepfit.bench.remote import skypilot
from sweepfit.bench.remote.ssh import Remote
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.configs.campaign import load_campaign
from sweepfit.results import store
from tests.support import SAMPLES, SUPPORT
from tests.support.campaigning import engines_alive, eventually, in_background, levels, starts, write_campaign

SSHD = "/usr/sbin/sshd"
TOKEN = "hf_NeverToBeSeen0123456789"
PASSED_ON = ("PIP_", "UV_", "SSL_CERT", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    """With keys, a config and a home folder of its own. `ssh box` reaches it, and `ssh stranger` has a wrong key."""
    if not (Path(SSHD).exists() and shutil.which("ssh")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("openssh-server is not installed")
    root, port = tmp_path_factory.mktemp("ssh"), free_port()
    home, tools = root / "home", root / "bin"
    home.mkdir()
    tools.mkdir()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / key], check=True)
    (root / "known").write_text(f"box {(root / 'host.pub').read_text()}stranger {(root / 'user.pub').read_text()}")
    (root / "ssh_config").write_text(
        f"Host stranger\nHostKeyAlias stranger\nHost *\nHostName 127.0.0.1\nPort {port}\nHostKeyAlias box\n"
        f"IdentityFile {root}/user\nIdentitiesOnly yes\nIdentityAgent none\nBatchMode yes\n"
        f"UserKnownHostsFile {root}/known\nStrictHostKeyChecking yes\n"
    )
    script(tools / "ssh", f'echo "$@" >> {root}/calls; exec {shutil.which("ssh")} -F {root}/ssh_config "$@"')
    script(tools / "sky", f'exec {shlex.join([sys.executable, str(SUPPORT / "fake_sky.py")])} "$@"')
    (tools / "uv").symlink_to(find_uv_bin())
    (tools / "python3").symlink_to(Path(sys.executable).resolve())
    cache = subprocess.run([find_uv_bin(), "cache", "dir"], capture_output=True, text=True, check=True).stdout.strip()
    env = {name: value for name, value in os.environ.items() if name.upper().startswith(PASSED_ON)}
    env |= {"HOME": home, "UV_CACHE_DIR": cache, "PATH": f"{tools}:/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": ""}
    # A login script that prints, as many do.
    exports = shlex.join(f"{name}={value}" for name, value in env.items())
    script(root / "login", f'printf Welcome; export {exports}; exec sh -c "$SSH_ORIGINAL_COMMAND"')
    (root / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {root}/host\nAuthorizedKeysFile {root}/user.pub\nPidFile none\n"
        f"StrictModes no\nPasswordAuthentication no\nUsePAM no\nPermitUserRC no\nForceCommand {root}/login\n"
    )
    with suppress(OSError):
        Path("/run/sshd").mkdir(exist_ok=True)  # sshd insists on it when it runs as root
    with subprocess.Popen([SSHD, "-D", "-f", root / "sshd_config", "-E", root / "sshd.log"]) as server:

        def listening():
            assert server.poll() is None, (root / "sshd.log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(listening)
            yield SimpleNamespace(root=root, home=home, tools=tools, process=psutil.Process(server.pid), cache=cache)
        finally:
            server.kill()


@pytest.fixture
def box(sshd, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{sshd.tools}:{os.environ['PATH']}")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("BOX", str(sshd.home))
    monkeypatch.setenv("UV_CACHE_DIR", sshd.cache)
    monkeypatch.setenv("SKY_CALLS", str(tmp_path / "sky-calls"))
    monkeypatch.setattr(skypilot, "find_sky", lambda: str(sshd.tools / "sky"))  # never a real one
    monkeypatch.setattr(skypilot, "DOWN_PAUSE_S", 0)
    yield sshd
    for agent in sshd.home.glob(".sweepfit/jobs/*/*/agent.py"):
        subprocess.run([sys.executable, agent, "stop"], check=True)


def assert_token_arrived_unseen(box, tmp_path):
    assert all(f"token: *** {len(TOKEN)}" in log.read_text() for log in tmp_path.glob("out/logs/*fake*.log"))
    files = [*tmp_path.rglob("*"), *box.home.glob(".sweepfit/jobs/**/*"), box.root / "calls"]
    assert not [path for path in files if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_a_remote_run_outlives_its_connection_and_its_caller(box, tmp_path):
    out, odd = tmp_path / "out", f'it\'s $(touch {tmp_path}/ran); `x` "é"'
    (tmp_path / "my prompts.jsonl").write_text('{"prompt": "Hello"}\n')
    own = {"prompts": "my prompts.jsonl", "input_tokens": None, "concurrency": 9}
    workloads = [{"concurrency": [1, 2, 3, 4], "duration_s": 1.5}, own]
    path = write_campaign(tmp_path, [{"flags": shlex.join(["--odd", odd])}], workloads)
    with in_background(tmp_path, "run", path, "--out", out, "--host", "box"):
        eventually(lambda: levels(out), 240)
        for connection in box.process.children():
            connection.kill()
        assert len(levels(out)) < 5, "results come back as they are measured"
        eventually(lambda: "reconnecting" in (tmp_path / "said").read_text() and len(levels(out)) > 1)
        assert not any(TOKEN in " ".join(p.cmdline()) for p in map(psutil.Process, engines_alive(tmp_path)))
    result = api.run(path, out=out, host="box")
    assert not result["errors"] and "box is still up" in result["notes"][-1]
    assert levels(out) == [1, 2, 3, 4, 9]
    assert len(starts(tmp_path)) == 1 and not engines_alive(tmp_path)
    assert all(store.requests_path(out, point["point_id"]).exists() for point in store.read_points(out))
    (log,) = out.glob("logs/*.log")
    assert odd in log.read_text() and not (tmp_path / "ran").exists()
    assert "odd" not in (box.root / "calls").read_text()
    assert_token_arrived_unseen(box, tmp_path)


def test_a_signal_stops_the_job_there_and_a_new_machine_measures_only_the_rest(box, tmp_path):
    out = tmp_path / "out"
    path = write_campaign(tmp_path, workloads=[{"concurrency": 1}, {"concurrency": 2, "duration_s": 100}])
    with in_background(tmp_path, "run", path, "--out", out, "--host", "box") as process:
        eventually(lambda: levels(out), 240)
        process.send_signal(signal.SIGTERM)
        assert process.wait(90) == 130
    assert not engines_alive(tmp_path) and "box is still up" in (tmp_path / "said").read_text()
    (first,) = store.read_points(out)
    shutil.rmtree(box.home / ".sweepfit" / "jobs")  # as after a spot machine is taken back
    path = write_campaign(tmp_path, workloads=[{"concurrency": [1, 2]}])
    result = api.run(path, out=out, host="box", on_finish=f'ls "$SWEEPFIT_OUT/requests" > {tmp_path}/finished')
    assert levels(out) == [1, 2] and result["points"][0]["output_tok_s"] == first["output_tok_s"]
    assert len((tmp_path / "finished").read_text().split()) == 2
    assert not any("still up" in note for note in result["notes"])


def test_a_wrong_host_key_is_refused_and_on_finish_is_not_run(box, tmp_path):
    with pytest.raises(SweepfitError, match=r"Host key verification failed.* --on-finish was not run"):
        api.run(write_campaign(tmp_path), out=tmp_path / "out", host="stranger", on_finish=f"touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("host", ["", "-v", "two words", "box;ls"])
def test_a_host_is_never_an_option_or_a_command(tmp_path, host):
    with pytest.raises(InputError, match="host is not valid"):
        api.run(write_campaign(tmp_path), out=tmp_path / "out", host=host)


def test_sky_runs_a_job_for_each_gpu_and_tears_each_down_whatever_happened(box, tmp_path):
    path = write_campaign(tmp_path, [{"gpu": ["H100", "H200", "B200"]}], [{"concurrency": 1}])
    result = api.run(path, out=tmp_path / "out", sky="runpod")
    assert sorted(point["gpu"] for point in result["points"]) == ["H100 SXM", "H200 SXM"]
    launch, down = result["errors"]
    assert "Failed to provision" in launch and "MAY STILL BE UP" in down and "b200" in down
    calls = [line.split() for line in (tmp_path / "sky-calls").read_text().splitlines()]
    launched = {call[call.index("--cluster") + 1] for call in calls if call[0] == "launch"}
    assert len(launched) == 3 and launched == {call[-1] for call in calls if call[0] == "down"}
    assert_token_arrived_unseen(box, tmp_path)

    (tmp_path / "sky-calls").unlink()
    api.run(path, out=tmp_path / "out", sky="runpod")
    assert (tmp_path / "sky-calls").read_text().count("launch") == 1, "no machine is rented for finished work"


@pytest.mark.parametrize(
    ("infra", "accelerators"),
    [
        ("runpod", ["H100-SXM:2", "H200-SXM:2", "B200:2", "MI300X:2"]),
        ("any", ["H100:2", "H200:2", "B200:2", "MI300X:2"]),
    ],
)
def test_each_machine_gets_its_cloud_s_name_for_the_gpu_and_a_share_of_the_dollars(infra, accelerators):
    machines = machines_by_gpu(load_campaign("gpt-oss-20b", tp=2, budget_usd=20))
    asked = [skypilot.resources(m.campaign, m.gpu_of(m.campaign.deployments[0]), infra) for m in machines]
    assert [resources["accelerators"] for resources in asked] == accelerators
    assert all(resources["autostop"]["down"] for resources in asked)
    assert sum(machine.campaign.budget_usd for machine in machines) == pytest.approx(20)


def test_a_launch_that_outlasts_the_budget_is_not_taken_for_down_until_it_is(tmp_path, monkeypatch):
    down = f'[ -e {tmp_path}/asked ] && echo "$3...done" || echo "Cluster(s) not found"; echo >> {tmp_path}/asked'
    script(tmp_path / "sky", f'[ "$1" = launch ] && exec sleep 60; {down}')
    monkeypatch.setattr(skypilot, "find_sky", lambda: str(tmp_path / "sky"))
    monkeypatch.setattr(skypilot, "DOWN_PAUSE_S", 0)
    with pytest.raises(SweepfitError, match=r"before the machine was up\.$"):
        api.run(write_campaign(tmp_path, [{"gpu": "L4"}]), out=tmp_path / "out", sky="any", budget_minutes=0.01)
    assert (tmp_path / "asked").read_text() == "\n\n"


def test_no_machine_is_rented_for_a_container_that_it_cannot_start(tmp_path, monkeypatch):
    monkeypatch.setattr(skypilot, "find_sky", lambda: "/no/sky")
    with pytest.raises(InputError, match="runpod cannot start a container"):
        api.run("gpt-oss-20b", gpu="MI300X", out=tmp_path, sky="runpod")


PARSE = """
import json, sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise SystemExit(f"SkyPilot tried the network: {arguments}")

sys.addaudithook(refuse)
import sky
from sky.client.cli import command

for line in json.load(sys.stdin):
    parsed = command.cli.commands[line[0]].make_context(line[0], line[1:]).params
    if line[0] == "launch":
        task = sky.Task.from_yaml_config(sky.utils.yaml_utils.read_yaml(line[-1]), secrets_overrides=parsed["secret"])
        (wanted,) = task.resources
        print(json.dumps([str(wanted.cloud), wanted._accelerators, wanted.autostop_config.down, list(task.secrets)]))
"""


@pytest.mark.skipif("SKYPILOT_PYTHON" not in os.environ, reason="set SKYPILOT_PYTHON to a Python that has SkyPilot")
def test_skypilot_s_own_parsers_take_our_tasks_and_command_lines(tmp_path, monkeypatch):
    script(tmp_path / "sky", f'echo "$@" >> {tmp_path}/calls; echo "Cluster(s) not found"; exit 1')
    monkeypatch.setattr(skypilot, "find_sky", lambda: str(tmp_path / "sky"))
    campaign = load_campaign(SAMPLES / "campaign-v1.yaml", gpu="H200")
    clouds = {"runpod": "RunPod", "lambda": "Lambda", "aws/us-east-1": "AWS", "gcp": "GCP", "azure": "Azure"}
    clouds |= {"k8s": "Kubernetes", "any": "None"}
    for number, infra in enumerate(clouds):
        remote = Remote(f"sweepfit-h200-{number}", "0", tmp_path, tmp_path, print, threading.Event())
        task = skypilot.task(remote, skypilot.resources(campaign, "H200 SXM", infra), ["HF_TOKEN"], 0)
        skypilot.run_task(remote, task, math.inf)
    quiet = {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
    done = subprocess.run(
        [os.environ["SKYPILOT_PYTHON"], "-c", PARSE],
        input=json.dumps([line.split() for line in (tmp_path / "calls").read_text().splitlines()]),
        env=quiet | {"HOME": str(tmp_path), "HF_TOKEN": TOKEN},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        [cloud, {"H200-SXM" if cloud == "RunPod" else "H200": 4}, True, ["HF_TOKEN"]] for cloud in clouds.values()
    ]
