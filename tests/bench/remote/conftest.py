"""A real sshd on loopback, with a stand-in for the `sky` command in front of it."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import uv

from sweepfit.bench.engine.process import free_port
from tests.support import SUPPORT
from tests.support.campaigning import (
    TOKEN,
    eventually,
    program,
)

SSHD = "/usr/sbin/sshd"
PASSED_ON = ("PIP_", "UV_", "SSL_CERT", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


@pytest.fixture(scope="session")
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
    program(tools / "ssh", f'echo "$@" >> {root}/calls; exec {shutil.which("ssh")} -F {root}/ssh_config "$@"')
    program(tools / "sky", f'exec {shlex.join([sys.executable, str(SUPPORT / "fake_sky.py")])} "$@"')
    (tools / "uv").symlink_to(uv.find_uv_bin())
    (tools / "python3").symlink_to(Path(sys.executable).resolve())
    cache = subprocess.run(
        [uv.find_uv_bin(), "cache", "dir"], capture_output=True, text=True, check=True
    ).stdout.strip()
    env = {name: value for name, value in os.environ.items() if name.upper().startswith(PASSED_ON)}
    env |= {"HOME": home, "UV_CACHE_DIR": cache, "PATH": f"{tools}:/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": ""}
    # A login script that prints, as many do. A test may put a `gate` before the command, as a proxy does.
    exports = shlex.join(f"{name}={value}" for name, value in env.items())
    program(
        root / "login",
        f'printf Welcome; export {exports}; [ -e ~/gate ] && . ~/gate; exec sh -c "$SSH_ORIGINAL_COMMAND"',
    )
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
def no_real_sky(monkeypatch):
    """A test puts its own `sky` first on PATH. The pauses between tries at a teardown are cut short."""
    if (Path(sys.executable).parent / "sky").exists():
        pytest.skip("the real SkyPilot beside this Python would be found first")
    monkeypatch.setattr(time, "sleep", lambda seconds, real=time.sleep: real(min(seconds, 0.2)))


@pytest.fixture
def box(sshd, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{sshd.tools}:{os.environ['PATH']}")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("BOX", str(sshd.home))
    monkeypatch.setenv("UV_CACHE_DIR", sshd.cache)
    monkeypatch.setenv("SKY_CALLS", str(tmp_path / "sky-calls"))
    yield sshd
    for name in ("gate", ".bashrc"):
        (sshd.home / name).unlink(missing_ok=True)
    for worker in sshd.home.glob(".sweepfit/jobs/*/worker.json"):
        if not worker.with_name("outcome.json").exists():
            subprocess.run([sys.executable, next(worker.parent.glob("*/agent.py")), "stop"], check=True)
