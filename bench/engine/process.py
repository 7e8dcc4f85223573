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

from sweepfit.bench.engine.vllm_log import failure_cause, read_log
from sweepfit.common.errors import SweepfitError
from sweepfit.common.files import write_error
from sweepfit.configs.server import SECRET_NAME

# vLLM's usage reports would send the deployment's details away, and wake a thread in mid-level.
ENV = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
# Once its HTTP server is up, an engine has at most some kernels left to compile.
LISTENING = "Application startup complete"
FIRST_TOKEN_S = 300.0
# Run by its path, as another process may not find our package: a checkout need not be installed.
GUARD = Path(__file__).with_name("guard.py")


class StartFailed(SweepfitError):
    pass


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    port: int
    env: dict[str, str] = field(repr=False)
    stop_argv: list[str]  # removes what outlives the process, such as a container


@dataclass(frozen=True)
class EngineProcess:
    url: str
    log: Path
    guard: subprocess.Popen[bytes]

    def wait_until(
        self, ready: Callable[[], bool], timeout_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        give_up, listening_at = clock() + timeout_s, math.inf
        while not ready():
            if self.guard.poll() is not None:
                raise StartFailed(f"the engine did not start: {self.why_dead()}")
            if clock() > give_up:
                raise StartFailed(f"the engine did not generate in {timeout_s:.0f} s. Raise start_s, or see {self.log}")
            if listening_at == math.inf and LISTENING in read_log(self.log):
                listening_at = clock()
            if clock() > listening_at + FIRST_TOKEN_S:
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
        return f"{failure_cause(read_log(self.log), self.guard.poll())}. Its log: {self.log}"


def hub_token() -> dict[str, str]:
    """The variable that gives another machine or a container our access: HF_TOKEN, or that of `hf auth login`."""
    from huggingface_hub import constants, get_token

    token = os.environ.get("HF_TOKEN") or (not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN and get_token())
    return {"HF_TOKEN": token} if token else {}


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
def running_engine(launch: Launch, log: Path) -> Iterator[EngineProcess]:
    env = ENV | dict(os.environ) | launch.env
    secrets = [name for name, value in env.items() if SECRET_NAME.search(name) and len(value) >= 8]
    order = {"argv": launch.argv, "stop_argv": launch.stop_argv, "secret_names": secrets, "lock_path": str(log.parent)}
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        output = log.open("ab")
    except OSError as error:
        raise write_error(log, error) from error
    with output:
        command = [sys.executable, "-P", str(GUARD)]
        guard = subprocess.Popen(
            command, 0, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env, start_new_session=True
        )
    try:
        assert guard.stdin
        with guard.stdin:
            guard.stdin.write(json.dumps(order).encode() + b"\n")
            yield EngineProcess(f"http://127.0.0.1:{launch.port}", log, guard)
    finally:
        with suppress(subprocess.TimeoutExpired):
            guard.wait(timeout=100)
