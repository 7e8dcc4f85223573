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
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

MARK = b"@sweepfit "
BUNDLE = Path(__file__).absolute().parent
JOB = BUNDLE.parent
HOME = JOB.parent.parent
RESULTS, LOG, OUTCOME, WORKER = (JOB / name for name in ("results", "job.log", "outcome.json", "worker.json"))
# A scheduler may take a while to begin a job that it has accepted.
BEGIN_S = 600


def send(payload: bytes = b"", **header: Any) -> None:
    """The mark tells our messages from whatever a login script prints."""
    sys.stdout.buffer.write(b"\n" + MARK + json.dumps({**header, "size": len(payload)}).encode() + b"\n" + payload)
    sys.stdout.buffer.flush()


def start() -> None:
    """Secrets come on stdin, and live only in the worker's environment."""
    order = json.load(sys.stdin)
    if working():
        send(running=json.loads(WORKER.read_text())["campaign"])
        return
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
    send()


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
    try:
        python = install()
    except (OSError, subprocess.CalledProcessError):
        advice = "It needs uv, or python3 with pip or venv, and a package index in reach."
        OUTCOME.write_text(json.dumps({"errors": [f"sweepfit could not be installed there. {advice}"], "notes": []}))
        return
    os.set_inheritable(lock.fileno(), True)
    os.execv(
        python, [python, "-P", "-m", "sweepfit.bench.remote.job", str(BUNDLE), str(RESULTS), str(OUTCOME), began_at]
    )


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
            subprocess.run([*uv, "venv", "--python", python, str(venv)], cwd=HOME, check=True)
            subprocess.run([*uv, "pip", "install", "--python", str(venv), str(wheel)], cwd=HOME, check=True)
            (venv / "ready").touch()
    return str(venv / "bin" / "python")


def find_uv() -> str:
    tools = HOME / "tools"
    places = os.pathsep.join([*os.get_exec_path(), str(Path.home() / ".local/bin"), str(tools / "bin")])
    if found := shutil.which("uv", path=places):
        return found
    # Images come with pip and no venv, or the other way round.
    pip = ["-m", "pip", "install", "--quiet", "uv"]
    if subprocess.run([sys.executable, *pip, "--target", str(tools)], capture_output=True).returncode:
        subprocess.run([sys.executable, "-m", "venv", str(tools)], check=True)
        subprocess.run([str(tools / "bin" / "python"), *pip], check=True)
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


def follow() -> None:
    """Sends what the other side lacks, until the worker has ended."""
    have = json.load(sys.stdin)
    give_up = time.monotonic() + BEGIN_S
    while True:
        ended = (WORKER.exists() or time.monotonic() > give_up) and not working()
        text = LOG.read_bytes()[have["log"] :] if LOG.exists() else b""
        text = text[: text.rfind(b"\n") + 1]
        have["log"] += len(text)
        send(text, log=have["log"])
        send_results(have["files"], ended)
        if ended:
            outcome = {"errors": ["the job was killed there. Run the same command to go on."], "notes": []}
            with suppress(OSError, ValueError):
                outcome = json.loads(OUTCOME.read_text())
            send(outcome=outcome)
            return
        time.sleep(0.5)


def send_results(have: dict[str, str], ended: bool) -> None:
    """The points are read first and sent last, so that each arrives after its requests."""
    points = RESULTS / "points.parquet"
    news = read_if_new(points, have)
    if news or ended:
        for path in [*RESULTS.glob("requests/[!.]*"), *RESULTS.glob("logs/[!.]*"), points]:
            if found := (news if path == points else read_if_new(path, have)):
                name = str(path.relative_to(RESULTS))
                have[name] = found[0]
                send(found[1], file=name, stamp=found[0])


def read_if_new(path: Path, have: dict[str, str]) -> tuple[str, bytes] | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        stamp = f"{status.st_mtime_ns} {status.st_size}"
        if have.get(str(path.relative_to(RESULTS))) != stamp:
            return stamp, file.read()
    return None


if __name__ == "__main__":
    actions: dict[str, Any] = {"start": start, "work": work, "stop": stop, "follow": follow}
    actions[sys.argv[1]](*sys.argv[2:])
