"""Runs on the other machine, before anything is installed there: so the standard library alone, of Python 3.8.

It lies in JOB/<bundle>/, beside our wheel and the campaign. It installs the wheel, runs the campaign apart from any
connection, and sends back what appears in JOB/results.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MARK = b"@sweepfit "
SPARE_TOKEN = "SPARE_HF_TOKEN"  # of the caller's `hf auth login`, for a machine that has none
BUNDLE = Path(__file__).absolute().parent
JOB = BUNDLE.parent
HOME = JOB.parent.parent
RESULTS, LOG, OUTCOME, WORKER = (JOB / name for name in ("results", "job.log", "outcome.json", "worker.json"))
# A scheduler may take a while to begin a job that it has accepted.
BEGIN_S = 600
LOGIN_S = 15
INSTALL_S = 1800
# `ssh host command` reads none of the files in which providers say where the large disk is. Should one of them exit or
# hang, what was set before it still counts.
LOGIN = "[ -r /etc/rp_environment ] && . /etc/rp_environment; env -0 >&{0}; exec bash -ic 'env -0 >&{0}'"


class Outcome(NamedTuple):
    """How a job ended."""

    errors: list[str]
    notes: list[str]


class Status(NamedTuple):
    """One message to the caller, which sets the fields of one kind. `size` bytes follow it."""

    size: int
    running: str | None = None  # the id of a campaign that is at work already
    log_bytes: int | None = None  # how much of the log has been sent, with the lines that follow
    file: str | None = None  # of the results, whose content follows
    stamp: str = ""  # changes when that file does
    ended: bool = False  # an Outcome follows, as JSON


def send(status: Status, payload: bytes = b"") -> None:
    """The mark tells our messages from whatever a login script prints."""
    sys.stdout.buffer.write(b"\n" + MARK + json.dumps(status._asdict()).encode() + b"\n" + payload)
    sys.stdout.buffer.flush()


def as_json(outcome: Outcome) -> str:
    return json.dumps(outcome._asdict())


def log_in() -> None:
    """Takes the variables that a terminal here would have. A token that was sent stays."""
    found: dict[str, str] = {}
    with suppress(OSError), tempfile.TemporaryFile() as file:
        quiet, argv = subprocess.DEVNULL, ["bash", "-lc", LOGIN.format(file.fileno())]
        shell = subprocess.Popen(
            argv, stdin=quiet, stdout=quiet, stderr=quiet, pass_fds=[file.fileno()], start_new_session=True
        )
        try:
            shell.wait(LOGIN_S)
        except subprocess.TimeoutExpired:
            os.killpg(shell.pid, signal.SIGKILL)
        file.seek(0)
        entries = (entry.partition("=") for entry in os.fsdecode(file.read()).split("\0"))
        found = {name: value for name, _, value in entries if name}
    found["PATH"] = os.pathsep.join(filter(None, [found.get("PATH"), os.environ.get("PATH")]))
    os.environ.update(found, **{name: value for name, value in os.environ.items() if name.endswith(("_TOKEN", "_KEY"))})
    spare, own = os.environ.pop(SPARE_TOKEN, ""), Path(os.environ.get("HF_HOME") or "~/.cache/huggingface", "token")
    if spare and not (os.environ.get("HF_TOKEN") or os.access(own.expanduser(), os.R_OK)):
        os.environ["HF_TOKEN"] = spare
    # RunPod moves these two to its volume, and vLLM's install belongs with them.
    with suppress(KeyError, ValueError):
        volume = os.path.commonpath([os.environ["HF_HOME"], os.environ["UV_CACHE_DIR"]])
        if volume.endswith("/.cache"):
            os.environ.setdefault("XDG_CACHE_HOME", volume)


def probe() -> None:
    order = json.load(sys.stdin)
    os.environ.update(order["env"])
    log_in()
    argv, questions = [sys.executable, str(BUNDLE / "probe.py")], json.dumps(order["questions"]).encode()
    facts = subprocess.run(argv, input=questions, stdout=subprocess.PIPE).stdout
    send(Status(len(facts)), facts)


def running() -> None:
    send(Status(0, running=json.loads(WORKER.read_text())["campaign"] if working() else None))


def start() -> None:
    """Secrets come on stdin, and live only in the worker's environment."""
    order = json.load(sys.stdin)
    if working():
        return running()
    for path in (OUTCOME, WORKER):
        path.unlink(missing_ok=True)
    # The two machines' clocks may differ, so the budget's start is set by this one.
    argv = [sys.executable, __file__, "work", str(time.time() - order["spent_s"])]
    quiet = subprocess.DEVNULL
    env = {**os.environ, **order["env"]}
    worker = subprocess.Popen(argv, stdin=quiet, stdout=quiet, stderr=quiet, env=env, start_new_session=True)
    while not WORKER.exists() and worker.poll() is None:
        time.sleep(0.05)
    if not WORKER.exists():
        sys.exit(f"cannot write to {JOB}")
    send(Status(0))


def work(began_at: str) -> None:
    lock = (JOB / "lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    OUTCOME.unlink(missing_ok=True)
    with LOG.open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    draft = WORKER.with_suffix(".tmp")
    draft.write_text(json.dumps({"pid": os.getpid(), "campaign": (BUNDLE / "id").read_text()}))
    draft.replace(WORKER)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that an installer ends with us
    try:
        log_in()
        python = install()
    except KeyboardInterrupt:
        return
    except (OSError, subprocess.SubprocessError):
        advice = "It needs uv, or python3 with pip or venv, 1 GB at home, and a package index in reach."
        OUTCOME.write_text(as_json(Outcome([f"sweepfit could not be installed there. {advice}"], [])))
        return
    os.set_inheritable(lock.fileno(), True)
    os.execv(python, (python, "-P", "-m", "sweepfit.commands.job", BUNDLE, RESULTS, OUTCOME, began_at))


def install() -> str:
    wheel = next(BUNDLE.glob("wheel-*/*.whl"))
    venv = HOME / wheel.parent.name.replace("wheel", "client")
    with (HOME / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (venv / "ready").exists():
            print(f"Installing sweepfit into {venv}.", flush=True)
            uv = [find_uv(), "--quiet"]
            shutil.rmtree(venv, ignore_errors=True)
            python = sys.executable if sys.version_info >= (3, 11) else "3.12"
            subprocess.run([*uv, "venv", "--python", python, str(venv)], cwd=HOME, check=True, timeout=INSTALL_S)
            subprocess.run([*uv, "pip", "install", "--python", venv, wheel], cwd=HOME, check=True, timeout=INSTALL_S)
            (venv / "ready").touch()
    return str(venv / "bin" / "python")


def find_uv() -> str:
    tools = HOME / "tools"
    places = os.pathsep.join([*os.get_exec_path(), str(Path.home() / ".local/bin"), str(tools / "bin")])
    if found := shutil.which("uv", path=places):
        return found
    # Images come with pip and no venv, or the other way round.
    pip = ["-m", "pip", "install", "--quiet", "uv"]
    if subprocess.run(
        [sys.executable, *pip, "--target", str(tools)], capture_output=True, timeout=INSTALL_S
    ).returncode:
        subprocess.run([sys.executable, "-m", "venv", str(tools)], check=True)
        subprocess.run([str(tools / "bin" / "python"), *pip], check=True, timeout=INSTALL_S)
    return str(tools / "bin" / "uv")


def working() -> bool:
    with (JOB / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def stop() -> None:
    with suppress(OSError):
        if working():
            os.kill(json.loads(WORKER.read_text())["pid"], signal.SIGTERM)
    send(Status(0))


def follow() -> None:
    """Sends what the other side lacks, until the worker has ended."""
    log_bytes, stamps = json.load(sys.stdin)
    give_up = time.monotonic() + BEGIN_S
    while True:
        ended = (WORKER.exists() or time.monotonic() > give_up) and not working()
        text = LOG.read_bytes()[log_bytes:] if LOG.exists() else b""
        text = text[: text.rfind(b"\n") + 1]
        log_bytes += len(text)
        send(Status(len(text), log_bytes=log_bytes), text)
        send_results(stamps, ended)
        if ended:
            outcome = Outcome(["the job was killed there. Run the same command to go on."], [])
            with suppress(OSError, ValueError):
                outcome = Outcome(**json.loads(OUTCOME.read_text()))
            text = as_json(outcome).encode()
            send(Status(len(text), ended=True), text)
            return
        time.sleep(0.5)


def send_results(stamps: dict[str, str], ended: bool) -> None:
    """The points are read first and sent last, so that each arrives after its requests.

    A saved point's requests may still be staged. They only ever move from there into place, so looking in that order
    finds them, and the receiver adopts a staged file as any reader does.
    """
    points = read_if_new(RESULTS / "points.parquet", stamps)
    if points or ended:
        for pattern in ("requests/.*.staged", "requests/[!.]*", "logs/[!.]*"):
            for path in RESULTS.glob(pattern):
                if found := read_if_new(path, stamps):
                    send(*found)
    if points:
        send(*points)


def read_if_new(path: Path, stamps: dict[str, str]) -> tuple[Status, bytes] | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        name, stat = str(path.relative_to(RESULTS)), os.fstat(file.fileno())
        stamp = f"{stat.st_mtime_ns} {stat.st_size}"
        if stamps.get(name) != stamp:
            stamps[name], content = stamp, file.read()
            return Status(len(content), file=name, stamp=stamp), content
    return None


if __name__ == "__main__":
    actions: list[Callable[..., None]] = [probe, running, start, work, stop, follow]
    {action.__name__: action for action in actions}[sys.argv[1]](*sys.argv[2:])
