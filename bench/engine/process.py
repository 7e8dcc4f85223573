"""An engine's process: started, waited for, and always stopped."""

import json
import math
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from sweepfit.bench.engine import log as engine_log
from sweepfit.common.errors import SweepfitError
from sweepfit.common.files import write_error
from sweepfit.configs.campaign import SECRET_NAME

# vLLM's usage reports would send the deployment's details away, and wake a thread in mid-level.
ENV = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
# Once its HTTP server is up, an engine has at most some kernels left to compile.
LISTENING = "Application startup complete"
FIRST_TOKEN_S = 300.0


class StartFailed(SweepfitError):
    pass


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    port: int
    env: dict[str, str] = field(default_factory=dict)
    stop_argv: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Engine:
    url: str
    log: Path
    guard: subprocess.Popen[bytes]

    def wait_until(self, ready: Callable[[], bool], timeout_s: float) -> None:
        give_up, listening_at = time.monotonic() + timeout_s, math.inf
        while not ready():
            if self.guard.poll() is not None:
                raise StartFailed(f"the engine did not start: {self.why_dead()}")
            if time.monotonic() > give_up:
                raise StartFailed(f"the engine did not generate in {timeout_s:.0f} s. Raise start_s, or see {self.log}")
            if listening_at == math.inf and LISTENING in engine_log.read(self.log):
                listening_at = time.monotonic()
            if time.monotonic() > listening_at + FIRST_TOKEN_S:
                raise StartFailed(
                    f"the engine is up, yet {self.url} gave no token in {FIRST_TOKEN_S:.0f} s. Check that it listens "
                    f"there, takes VLLM_API_KEY and has a model that generates. Its log: {self.log}"
                )
            time.sleep(0.25)

    def stop(self) -> None:
        """Returns at once: the guard does the rest."""
        assert self.guard.stdin
        self.guard.stdin.close()

    def why_dead(self) -> str:
        return f"{engine_log.cause(engine_log.read(self.log), self.guard.poll())}. Its log: {self.log}"


def free_port(port: int = 0) -> int:
    """That port, or any. Were it taken, we would measure a stranger's server under our own labels."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            raise StartFailed(f"port {port} is in use or barred. Stop what holds it, or give another port.") from error
        return int(probe.getsockname()[1])


@contextmanager
def started(launch: Launch, log: Path) -> Iterator[Engine]:
    env = ENV | dict(os.environ) | launch.env
    secrets = [name for name, value in env.items() if SECRET_NAME.search(name) and len(value) >= 8]
    order = {"argv": launch.argv, "stop_argv": launch.stop_argv, "secret_names": secrets, "lock_path": str(log.parent)}
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        output = log.open("ab")
    except OSError as error:
        raise write_error(log, error) from error
    with output:
        command = [sys.executable, "-P", "-m", "sweepfit.bench.engine.guard"]
        guard = subprocess.Popen(
            command, 0, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env, start_new_session=True
        )
    try:
        assert guard.stdin
        with guard.stdin:
            guard.stdin.write(json.dumps(order).encode() + b"\n")
            yield Engine(f"http://127.0.0.1:{launch.port}", log, guard)
    finally:
        with suppress(subprocess.TimeoutExpired):
            guard.wait(timeout=100)
