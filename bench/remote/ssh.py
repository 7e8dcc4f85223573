"""A campaign on another machine, through the system's ssh. Its shell sees fixed words and our own hex names only."""

import hashlib
import io
import json
import logging
import math
import os
import re
import secrets
import shlex
import subprocess
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from sweepfit.bench.client.http import KEY_VARIABLES
from sweepfit.bench.remote.agent import MARK, Outcome, Status
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.files import read_text, write_text
from sweepfit.configs.campaign import Campaign

log = logging.getLogger(__name__)

RECONNECT_FOR_S = 1800.0
GRACE_S = 90.0
SSH = ("ssh", "-T", "-o", "ServerAliveInterval=15", "-o", "ServerAliveCountMax=4", "-o", "ConnectTimeout=30")
# The other machine may write these, and nothing else.
RESULT_FILE = re.compile(r"points\.parquet|(requests|logs)/\w[\w.-]{0,200}|requests/\.[\w-]{1,200}\.staged")


class ConnectionLost(SweepfitError):
    pass


def check_host(host: str) -> None:
    if not re.fullmatch(r"[\w\[][\w.@:%/\[\]-]{0,300}", host, re.ASCII):
        raise InputError(
            "the host is not valid. Give user@box, ssh://user@box:port or a name from ssh's config.", "host"
        )


def job_name(folder: Path, machine: str) -> str:
    """Ties a job to a results folder: the same command finds it again, and a new folder gets new measurements."""
    path = folder / ".job"
    if not path.exists():
        write_text(path, secrets.token_hex(8))
    return hashlib.sha256(f"{read_text(path, 1)} {machine}".encode()).hexdigest()[:8]


def secret_names(campaign: Campaign) -> list[str]:
    """Only what the campaign can use leaves this machine."""
    names = ["HF_TOKEN"] if any(not deployment.url for deployment in campaign.deployments) else []
    names += KEY_VARIABLES if any(deployment.url for deployment in campaign.deployments) else ()
    return [name for name in names if os.environ.get(name)]


@dataclass
class RemoteJob:
    host: str
    name: str
    bundle: Path
    secret_names: list[str]  # the variables that it is given
    keep: Callable[[str, bytes], None]  # takes each file of the results as it arrives, by its name in the folder
    stopping: threading.Event
    # A job that is still running keeps its own bundle.
    upload: str = field(default_factory=lambda: secrets.token_hex(4))

    @property
    def bundle_there(self) -> str:
        return f"~/.sweepfit/jobs/{self.name}/{self.upload}"

    def start(self, began: float) -> None:
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path in self.bundle.iterdir():
                tar.add(path, path.name)
        there = self.bundle_there
        list(self._ssh(f"umask 077 && mkdir -p {there} && tar -xmof - -C {there}", archive.getvalue()))
        order = {"env": {name: os.environ[name] for name in self.secret_names}, "spent_s": time.monotonic() - began}
        for status, _ in list(self._agent("start", order)):
            if status.running == (self.bundle / "id").read_text():
                log.info(f"The campaign is still running on {self.host}: following it.")
            else:
                raise InputError(f"{self.host} is still running this folder's earlier campaign. Run that one again.")

    def follow(self, deadline: float) -> Outcome:
        """Brings results back until the job ends. It ends the job on `stopping`, or if that overruns its deadline."""
        log_bytes, stamps = 0, dict[str, str]()  # what has arrived
        heard, stopped_at, pause_s = time.monotonic(), math.inf, 0.5

        def must_stop() -> bool:
            return stopped_at == math.inf and (self.stopping.is_set() or time.monotonic() > deadline + GRACE_S)

        while True:
            try:
                if must_stop():
                    stopped_at = time.monotonic()
                    list(self._agent("stop", None))
                with closing(self._agent("follow", [log_bytes, stamps])) as messages:
                    for status, payload in messages:
                        heard, pause_s = time.monotonic(), 0.5
                        if status.ended:
                            return Outcome(**json.loads(payload))
                        if status.log_bytes is not None:
                            log_bytes = status.log_bytes
                            for line in payload.decode(errors="replace").splitlines():
                                log.info(f"{self.host}: {''.join(filter(str.isprintable, line))}")
                        elif status.file and RESULT_FILE.fullmatch(status.file):
                            self.keep(status.file, payload)
                            stamps[status.file] = status.stamp
                        if heard > stopped_at + GRACE_S:
                            raise SweepfitError(f"the job on {self.host} did not stop when it was told to.")
                        if must_stop():
                            break
            except ConnectionLost as error:
                if stopped_at < math.inf or time.monotonic() > heard + RECONNECT_FOR_S:
                    raise ConnectionLost(f"{error} The job may still be running: the same command finds it.") from None
                if pause_s == 0.5 and not self.stopping.is_set():
                    log.info(f"The connection to {self.host} dropped. The job goes on; reconnecting.")
            self.stopping.wait(pause_s)
            pause_s = min(2 * pause_s, 30)

    def _agent(self, action: str, order: object) -> Generator[tuple[Status, bytes], None, None]:
        return self._ssh(f"python3 {self.bundle_there}/agent.py {action}", json.dumps(order).encode())

    def _ssh(self, command: str, stdin: bytes) -> Generator[tuple[Status, bytes], None, None]:
        argv = [*SSH, "--", self.host, f"sh -c {shlex.quote(command)}"]
        with tempfile.TemporaryFile() as errors:
            try:
                ssh = subprocess.Popen(argv, 0x10000, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
            except OSError as error:
                raise SweepfitError(f"cannot run ssh: {error.strerror}. Install an OpenSSH client.") from error
            assert ssh.stdin and ssh.stdout
            try:
                with suppress(BrokenPipeError), ssh.stdin:
                    ssh.stdin.write(stdin)
                for line in ssh.stdout:
                    # Whole messages only: the connection may drop in the middle of one.
                    if line.startswith(MARK) and line.endswith(b"\n"):
                        status = Status(**json.loads(line.removeprefix(MARK)))
                        if len(payload := ssh.stdout.read(status.size)) == status.size:
                            yield status, payload
                ssh.wait()
            finally:
                ssh.kill()
                ssh.wait()
                ssh.stdout.close()
            errors.seek(0)
            said = (errors.read().decode(errors="replace").strip().splitlines() or ["no reason given"])[-1].rstrip(".")
        if ssh.returncode == 255 or ssh.returncode < 0:
            raise ConnectionLost(f"ssh {self.host} failed: {said}. Check that it works by itself.")
        if ssh.returncode:
            raise SweepfitError(f"{self.host} says: {said}. It needs sh, tar, python3 and room in the home folder.")
