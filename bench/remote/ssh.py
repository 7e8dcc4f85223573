"""A campaign on another machine, through the system's ssh. Its shell sees fixed words and our own hex names only."""

import hashlib
import io
import json
import logging
import math
import os
import re
import secrets
import select
import shlex
import subprocess
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from sweepfit.bench.client.http import KEY_VARIABLES
from sweepfit.bench.engine.probe import Facts, Question
from sweepfit.bench.engine.process import hub_token
from sweepfit.bench.remote.agent import MARK, SPARE_TOKEN, Outcome, Status
from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.files import read_text, write_text
from sweepfit.common.secrets import variables_in
from sweepfit.configs.campaign import Campaign

log = logging.getLogger(__name__)

RECONNECT_FOR_S = 1800.0
GRACE_S = 90.0
# A job that is followed speaks twice a second. This leaves time for a password, or for the checks.
SILENCE_S = 120.0
STOPPING_SILENCE_S = 10.0
PROXY_ADVICE = (
    "RunPod's proxy, ssh.runpod.io, discards commands: expose TCP port 22, and give --host ssh://root@IP:PORT."
)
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
    if re.search(r"(^|[@/])ssh\.runpod\.io(:|$)", host):
        raise InputError(PROXY_ADVICE, "host")


def job_name(folder: Path, machine: str) -> str:
    """Ties a job to a results folder: the same command finds it again, and a new folder gets new measurements."""
    path = folder / ".job"
    if not path.exists():
        write_text(path, secrets.token_hex(8))
    return hashlib.sha256(f"{read_text(path, 1)} {machine}".encode()).hexdigest()[:8]


def secrets_for(campaign: Campaign) -> dict[str, str]:
    """Only what the campaign can use leaves this machine."""
    token = hub_token() if any(not deployment.url for deployment in campaign.deployments) else {}
    if token and not os.environ.get("HF_TOKEN"):
        token = {SPARE_TOKEN: token["HF_TOKEN"]}
    names = KEY_VARIABLES if any(deployment.url for deployment in campaign.deployments) else ()
    own = [name for deployment in campaign.deployments for name in variables_in(deployment.headers)]
    return token | {name: os.environ[name] for name in (*names, *own) if os.environ.get(name)}


@dataclass
class RemoteJob:
    host: str
    name: str
    bundle: Path
    env: dict[str, str] = field(repr=False)  # the secrets that it is given
    keep: Callable[[str, bytes], None]  # takes each file of the results as it arrives, by its name in the folder
    stopping: threading.Event
    # A job that is still running keeps its own bundle.
    upload: str = field(default_factory=lambda: secrets.token_hex(4))

    @property
    def bundle_there(self) -> str:
        return f"~/.sweepfit/jobs/{self.name}/{self.upload}"

    def send_bundle(self) -> bool:
        """Whether its campaign is running there already."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path in self.bundle.iterdir():
                tar.add(path, path.name)
        there = self.bundle_there
        command = f"umask 077 && mkdir -p {there} && tar -xmof - -C {there} && python3 {there}/agent.py running"
        return self._is_ours(list(self._ssh(command, archive.getvalue()))[-1][0])

    def probe(self, questions: list[Question]) -> list[Facts]:
        _, facts = list(self._agent("probe", {"env": self.env, "questions": questions}))[-1]
        return TypeAdapter(list[Facts]).validate_json(facts or "[]")

    def start(self, began: float) -> None:
        order = {"env": self.env, "spent_s": time.monotonic() - began}
        self._is_ours(list(self._agent("start", order))[-1][0])

    def _is_ours(self, status: Status) -> bool:
        if status.running and status.running != (self.bundle / "id").read_text():
            raise InputError(f"{self.host} is still running this folder's earlier campaign. Run that one again.")
        if status.running:
            log.info(f"The campaign is still running on {self.host}: following it.")
        return bool(status.running)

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
                    else:
                        raise ConnectionLost(f"ssh {self.host} ended before the job did.")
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
                ssh = subprocess.Popen(argv, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
            except OSError as error:
                raise SweepfitError(f"cannot run ssh: {error.strerror}. Install an OpenSSH client.") from error
            assert ssh.stdin and ssh.stdout
            answered = False
            try:
                for message in _messages(self._exchange(ssh, stdin)):
                    answered = True
                    yield message
            finally:
                ssh.kill()
                ssh.wait()
                ssh.stdin.close()
                ssh.stdout.close()
            errors.seek(0)
            said = (errors.read().decode(errors="replace").strip().splitlines() or ["no reason given"])[-1].rstrip(".")
        if ssh.returncode == 255 or ssh.returncode < 0:
            raise ConnectionLost(f"ssh {self.host} failed: {said}. Check that it works by itself.")
        if ssh.returncode:
            raise SweepfitError(f"{self.host} says: {said}. It needs sh, tar, python3 and room in the home folder.")
        if not answered:
            raise SweepfitError(f"ssh {self.host} connects, but runs no command. {PROXY_ADVICE}")

    def _exchange(self, ssh: subprocess.Popen[bytes], stdin: bytes) -> Iterator[bytes]:
        """Feeds ssh, and gives its output until it ends. Nothing here blocks, so no silence lasts for ever."""
        assert ssh.stdin and ssh.stdout
        os.set_blocking(ssh.stdin.fileno(), False)
        unsent, heard, answering = memoryview(stdin), time.monotonic(), False
        while time.monotonic() - heard < (STOPPING_SILENCE_S if self.stopping.is_set() else SILENCE_S):
            ended = ssh.poll() is not None  # a ProxyCommand may hold the pipe open after that
            readable, writable, _ = select.select([ssh.stdout], [ssh.stdin] if unsent else [], [], 0 if ended else 0.2)
            if writable:
                try:
                    unsent = unsent[ssh.stdin.write(unsent[:0x10000]) or 0 :]
                except BrokenPipeError:
                    unsent = unsent[:0]
                if not unsent:
                    ssh.stdin.close()
            chunk = ssh.stdout.read(0x10000) if readable else b""
            if chunk:
                yield chunk
            elif ended:
                return
            elif readable:
                time.sleep(0.01)
            answering |= MARK in chunk  # a login script's chatter is no answer
            if (chunk and answering) or (writable and not self.stopping.is_set()):
                heard = time.monotonic()
        raise ConnectionLost(f"ssh {self.host} went silent. Check that `ssh {self.host} true` ends by itself.")


def _messages(chunks: Iterator[bytes]) -> Iterator[tuple[Status, bytes]]:
    """Whole ones only: the connection may drop in the middle of one."""
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while (end := buffer.find(b"\n") + 1) > 0:
            if buffer.startswith(MARK):
                status = Status(**json.loads(buffer[len(MARK) : end]))
                if len(buffer) < end + status.size:
                    break
                yield status, bytes(buffer[end : end + status.size])
                end += status.size
            del buffer[:end]
