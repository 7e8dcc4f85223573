"""vLLM in environments of its own, which uv makes in the user's cache on first use."""

import fcntl
import logging
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import uv

from sweepfit.bench.engine.probe import cache_home
from sweepfit.common.errors import SweepfitError
from sweepfit.configs.engine import Engine, superseded_on

log = logging.getLogger(__name__)

DEFAULT_VERSION = "0.35.0"
LAST_CUDA_12_VERSION = "0.19.1"  # of those on PyPI
FIRST_DRIVERS = {12: 525, 13: 580}  # for each major release of CUDA
STEP_LIMIT_S = 3600.0


class InstallFailed(SweepfitError):
    pass


class Environment:
    def __init__(self, name: str, deadline: float = math.inf) -> None:
        self.home = cache_home() / "sweepfit" / f"{name}-py{sys.version_info.major}.{sys.version_info.minor}"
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
        env = {name: value for name, value in pips.items() if value} | dict(os.environ)
        self.run(uv.find_uv_bin(), "--quiet", *arguments, env=env)

    def run(self, program: str | Path, *arguments: str | Path, env: dict[str, str]) -> None:
        name, left_s = Path(program).name, self._deadline - time.monotonic()
        pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
        # Away from any project, whose uv settings would apply.
        with subprocess.Popen(
            [program, *arguments], cwd=self.home, env=env, stdin=quiet, stdout=quiet, stderr=pipe, errors="replace"
        ) as process:
            try:
                said = process.communicate(timeout=min(left_s, STEP_LIMIT_S))[1]
            except subprocess.TimeoutExpired:
                if left_s < STEP_LIMIT_S:
                    raise
                raise InstallFailed(f"{name} did not end in {STEP_LIMIT_S / 60:.0f} minutes.") from None
            finally:
                if process.poll() is None:
                    with suppress(psutil.Error):  # it may have started an installer of its own
                        for child in psutil.Process(process.pid).children(recursive=True):
                            child.kill()
                    process.kill()
        if process.returncode:
            raise InstallFailed(f"{name} says: {' '.join(said.split())[-400:].rstrip('.')}.")


def newest_cuda(gpu: str, driver: str) -> int:
    """The major release. CUDA 13 has dropped Volta."""
    number = int((re.findall(r"^\d+", driver) or [max(FIRST_DRIVERS.values())])[0])
    newest = max([11, *(cuda for cuda, first in FIRST_DRIVERS.items() if number >= first)])
    return min(newest, 12) if "V100" in gpu else newest


def cuda_of(version: str) -> int:
    return 12 if (Engine(version=version).release or (1, 0)) < (0, 20) else 13


def version_for(gpu: str, driver: str) -> str:
    return LAST_CUDA_12_VERSION if newest_cuda(gpu, driver) == 12 else DEFAULT_VERSION


def install_gpu_vllm(version: str, deadline: float) -> Path:
    """The `vllm` program of that release, in its CUDA build."""
    environment = Environment(f"vllm-{version}", deadline)
    try:
        environment.ensure(lambda _: _fill(environment, version))
    except InstallFailed as error:
        raise InstallFailed(f"cannot install vLLM {version}: {error} Give another vllm_version or a command.") from None
    return environment.vllm


def _fill(environment: Environment, version: str) -> None:
    log.info(f"Downloading vLLM {version} with PyTorch and CUDA (several GB) into {environment.home}.")
    release = Engine(version=version).release or (1, 0)
    # Building it would take hours. Up to 0.11.0 it accepts transformers 5, and cannot start with it.
    wanted = ["--only-binary", "vllm", *(["transformers<5"] if release <= (0, 11) else []), "pip", f"vllm=={version}"]
    try:  # an old release gets the libraries of its day, if the index knows their dates
        environment.install(*(["--exclude-newer", day] if (day := superseded_on(release)) else []), *wanted)
    except InstallFailed:
        if not day:
            raise
        environment.install(*wanted)
    if any(environment.home.glob("venv/lib/*/site-packages/vllm/entrypoints/cli/download_kernels.py")):
        log.info("Downloading FlashInfer's kernels.")
        path = os.pathsep.join([str(Path(uv.find_uv_bin()).parent), *os.get_exec_path()])  # it installs with uv
        try:
            environment.run(environment.vllm, "download-kernels", env=os.environ | {"PATH": path})
        except InstallFailed as error:
            advice = f"Without nvcc FlashInfer is then off. To try again: {environment.vllm} download-kernels"
            log.warning(f"FlashInfer's kernels did not download. {error} {advice}")
