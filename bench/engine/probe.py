"""Gathers the facts about a machine that decide whether an engine can start there. It downloads nothing.

It also runs on other machines before anything is installed there: so the standard library alone, of Python 3.8.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import HTTPRedirectHandler, Request, build_opener

WAIT_S = 15.0
GPU_QUERY = "--query-gpu=index,uuid,name,driver_version,memory.used,memory.total"
# Run by the engine's Python: whether it has headers, and the CUDA of its PyTorch, whose import would take seconds.
DESCRIBE_PYTHON = """
import importlib.util, os, runpy, sysconfig
print(os.path.exists(sysconfig.get_path("include") + "/Python.h"))
torch = importlib.util.find_spec("torch")
print(torch and runpy.run_path(os.path.dirname(torch.origin) + "/version.py").get("cuda"))
"""


class Question(NamedTuple):
    """About one deployment."""

    model: str
    revision: str
    download_dir: str | None
    program: str | None  # to look for
    env: dict[str, str]


class Gpu(NamedTuple):
    name: str
    driver: str
    used_gib: float | None
    total_gib: float | None


class Disk(NamedTuple):
    path: str
    device: int
    free_bytes: int
    writable: bool


class Facts(NamedTuple):
    gpus: list[Gpu] | None  # those visible, in CUDA's order. None is not known
    driver_error: str | None
    program: str | None
    cuda: str | None  # that the program was built for
    cuda_compat: bool  # NVIDIA's libraries that let an old driver run a newer CUDA are asked for
    python: str
    headers: bool | None
    compiler: str | None
    install_disk: Disk
    uv_disk: Disk
    installed: list[str]  # our environments
    weights_disk: Disk
    cached_bytes: int
    access: str  # ok, folder, offline, unreachable, NoFolder, or the Hub's code for its refusal
    has_token: bool
    weight_bytes: int | None


def find_program(name: str, path: str | None = None) -> str | None:
    """First beside our Python, where an extra installs it, and then on PATH."""
    return shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), path or os.getenv("PATH", "")]))


def cache_home(env: Mapping[str, str] = os.environ) -> Path:
    return Path(env.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def gather(questions: list[Question], secrets: Mapping[str, str]) -> list[Facts]:
    _output.cache_clear()
    deadline, answers = time.monotonic() + WAIT_S, {}
    facts: list[Facts] = []
    for question in questions:
        env = {**os.environ, **secrets, **question.env}
        hf_home = _expand(env.get("HF_HOME") or str(cache_home(env) / "huggingface"))
        cache = question.download_dir or env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE")
        weights = _expand(cache) if cache else hf_home / "hub"
        token = env.get("HF_TOKEN") or env.get("HUGGING_FACE_HUB_TOKEN") or ""
        with suppress(OSError, ValueError):
            token = token or Path(env.get("HF_TOKEN_PATH") or hf_home / "token").read_text()
        key = question.model, question.revision, str(question.env)
        if key not in answers:
            answers[key] = _ask_hub(question, env, token.strip(), deadline)
        program = question.program and find_program(question.program, env.get("PATH"))
        cuda, python, headers = _python(program)
        gpus, driver_error = _gpus(env.get("CUDA_VISIBLE_DEVICES"))
        facts.append(
            Facts(
                gpus=gpus,
                driver_error=driver_error,
                program=program,
                cuda=cuda,
                cuda_compat="compat" in env.get("LD_LIBRARY_PATH", "") or _on(env, "VLLM_ENABLE_CUDA_COMPATIBILITY"),
                python=python,
                headers=headers,
                compiler=shutil.which(env.get("CC", "gcc")) or shutil.which("clang"),
                install_disk=_disk(cache_home() / "sweepfit"),
                uv_disk=_disk(Path(env.get("UV_CACHE_DIR") or cache_home() / "uv")),
                installed=[path.parent.name for path in cache_home().glob("sweepfit/*/ready")],
                weights_disk=_disk(weights),
                cached_bytes=_size(weights / f"models--{question.model.replace('/', '--')}"),
                access=answers[key][0],
                has_token=bool(token),
                weight_bytes=answers[key][1],
            )
        )
    return facts


def _on(env: Mapping[str, str], *names: str) -> bool:
    return any(env.get(name, "").lower() in ("1", "on", "yes", "true") for name in names)


def _expand(path: str) -> Path:
    return Path(os.path.expandvars(os.path.expanduser(path)))  # noqa: PTH111 (never raises)


def _size(folder: Path) -> int:
    """A cache that was copied has files in place of its links to blobs/."""
    with suppress(OSError):
        return sum({path.stat().st_ino: path.stat().st_size for path in folder.rglob("*") if path.is_file()}.values())
    return 0


def _disk(path: Path) -> Disk:
    there = next(each for each in (path.absolute(), *path.absolute().parents) if os.path.exists(each))  # noqa: PTH110
    writable = there.is_dir() and os.access(there, os.W_OK)
    return Disk(str(path), there.stat().st_dev, shutil.disk_usage(there).free, writable)


@lru_cache(maxsize=None)  # noqa: UP033
def _output(*argv: str) -> tuple[int | None, str]:
    """The status is None if it cannot run or does not end. A call to a wedged driver outlives even SIGKILL."""
    with suppress(OSError), TemporaryFile("w+", errors="replace") as file:
        process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.DEVNULL)
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(WAIT_S)
            file.seek(0)
            return status, file.read(100_000).strip()
        process.kill()
    return None, ""


def _gpus(allowed: str | None) -> tuple[list[Gpu] | None, str | None]:
    status, text = _output("nvidia-smi", GPU_QUERY, "--format=csv,noheader,nounits")
    if status:
        return None, " ".join(text.split())[:200] or f"status {status}"
    if status is None and not shutil.which("nvidia-smi"):
        try:
            ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            return [], None
    rows = [row for row in (line.split(", ") for line in text.splitlines()) if len(row) == 6]
    if not rows or "MIG-" in (allowed or ""):
        return None, None
    if allowed is not None:
        names = [name.strip() for name in allowed.split(",") if name.strip()]
        rows = [row for name in names for row in rows if row[0] == name or row[1].startswith(name)]
    return [Gpu(row[2], row[3], *(int(mib) / 1024 if mib.isdigit() else None for mib in row[4:])) for row in rows], None


def _python(program: str | None) -> tuple[str | None, str, bool | None]:
    """The Python behind the program, or else the one that an install would take: its CUDA, path and headers."""
    python = sys.executable if sys.version_info >= (3, 11) else shutil.which("python3.12")
    if program:
        python = program
        with suppress(OSError), Path(program).open(errors="replace") as script:
            if script.read(2) == "#!":
                python = script.readline(500).strip()
    elif not python:
        return None, "the Python that uv fetches", True
    status, text = _output(python, "-c", DESCRIBE_PYTHON) if Path(python).name.startswith("python") else (None, "")
    if status != 0 or len(words := text.split()) < 2:
        return None, python, None
    return words[-1] if program and words[-1] != "None" else None, python, words[-2] == "True"


class _StayPut(HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """The token goes to the Hub alone."""


def _ask_hub(question: Question, env: Mapping[str, str], token: str, deadline: float) -> tuple[str, int | None]:
    if question.model.startswith(("/", ".", "~")) and not os.path.exists(_expand(question.model)):  # noqa: PTH110
        return "NoFolder", None
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", question.model) or os.path.exists(question.model):  # noqa: PTH110
        return "folder", None
    if _on(env, "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "VLLM_USE_MODELSCOPE", "SGLANG_USE_MODELSCOPE"):
        return "offline", None
    hub, headers = env.get("HF_ENDPOINT") or "https://huggingface.co", {"Authorization": f"Bearer {token}"}
    model, revision = question.model, quote(question.revision, safe="")
    found: list[tuple[str, int | None]] = [("unreachable", None)]

    def get(path: str, method: str) -> bytes:
        request = Request(f"{hub.rstrip('/')}/{path}", headers=headers if token else {}, method=method)
        with build_opener(_StayPut).open(request, timeout=WAIT_S) as response:
            return bytes(response.read(20_000_000))

    def ask() -> None:
        with suppress(OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError):
            try:
                get(f"{model}/resolve/{revision}/config.json", "HEAD")
            except HTTPError as error:
                # The Hub tells a stranger 401, with no code, of a model that is private or does not exist.
                code = error.headers.get("X-Error-Code") or {401: "RepoNotFound"}.get(error.code, "unreachable")
                if error.code >= 400 and code != "EntryNotFound":
                    return found.append((code, None))
            found.append(("ok", None))
            files = json.loads(get(f"api/models/{model}/revision/{revision}?blobs=true", "GET"))["siblings"]
            sizes = {file["rfilename"]: int(file["size"]) for file in files if "/" not in file["rfilename"]}
            # Some hold the weights twice, in two layouts.
            layouts = [
                sum(size for name, size in sizes.items() if name.endswith(".safetensors") and name.startswith(start))
                for start in ("model", "consolidated")
            ]
            found.append(("ok", max(layouts) or None))

    thread = threading.Thread(target=ask, daemon=True)  # a socket's timeout bounds neither DNS nor a slow answer
    thread.start()
    thread.join(deadline - time.monotonic())
    return found[-1]


if __name__ == "__main__":
    print(json.dumps(gather([Question(*question) for question in json.load(sys.stdin)], {})))
