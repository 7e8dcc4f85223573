"""vLLM in environments of its own, which uv makes in the user's cache on first use."""

import fcntl
import logging
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import uv

from sweepfit.common.errors import SweepfitError

log = logging.getLogger(__name__)

DEFAULT_VERSION = "0.35.0"


class InstallFailed(SweepfitError):
    pass


class Environment:
    def __init__(self, name: str, deadline: float = math.inf) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.home = cache / "sweepfit" / f"{name}-py{sys.version_info.major}.{sys.version_info.minor}"
        self.python = self.home / "venv/bin/python"
        self.vllm = self.home / "venv/bin/vllm"
        self._deadline = deadline  # a time.monotonic()

    def ready(self) -> bool:
        return (self.home / "ready").exists() and self.python.exists()

    def ensure(self, fill: Callable[["Environment"], None]) -> None:
        """Has `fill` install into a new environment, unless that was done before, to the end."""
        if self.ready():
            return
        try:
            self.home.mkdir(parents=True, exist_ok=True)
            with (self.home / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not self.ready():
                    (self.home / "ready").unlink(missing_ok=True)
                    shutil.rmtree(self.home / "venv", ignore_errors=True)
                    self._uv("venv", "--python", sys.executable, self.home / "venv")
                    fill(self)
                    (self.home / "ready").touch()
        except OSError as error:
            raise InstallFailed(f"cannot write {self.home}: {error.strerror}. Set XDG_CACHE_HOME.") from error

    def install(self, *arguments: str | Path) -> None:
        self._uv("pip", "install", "--python", self.python, *arguments)

    def _uv(self, *arguments: str | Path) -> None:
        # uv does not read pip's settings.
        pips = {"UV_FIND_LINKS": ",".join(os.environ.get("PIP_FIND_LINKS", "").split())}
        pips["UV_DEFAULT_INDEX"] = os.environ.get("PIP_INDEX_URL", "")
        done = subprocess.run(
            [uv.find_uv_bin(), "--quiet", *arguments],
            cwd=self.home,  # away from any project, whose uv settings would apply
            env={name: value for name, value in pips.items() if value} | dict(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=self._deadline - time.monotonic() if self._deadline < math.inf else None,
        )
        if done.returncode:
            raise InstallFailed(f"uv says: {' '.join(done.stderr.split())[:400].rstrip('.')}.")


def install_gpu_vllm(version: str, deadline: float) -> Path:
    """The `vllm` program of that release, in its CUDA build."""

    def fill(environment: Environment) -> None:
        log.info(f"Downloading vLLM {version} with PyTorch and CUDA (several GB) into {environment.home}.")
        environment.install(f"vllm=={version}")

    environment = Environment(f"vllm-{version}", deadline)
    try:
        environment.ensure(fill)
    except InstallFailed as error:
        raise InstallFailed(f"cannot install vLLM {version}: {error} Give another vllm_version or a command.") from None
    return environment.vllm
