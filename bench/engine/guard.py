"""The process between us and an engine. It keeps the log, and stops the engine once its own stdin closes.

The system closes that pipe however we die, so even after SIGKILL no engine is left holding a GPU.
It is run as a script, and imports nothing of ours.
"""

import ctypes
import fcntl
import json
import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

import psutil

GRACE_S = 10
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
PR_SET_CHILD_SUBREAPER = 36


def guard(argv: list[str], stop_argv: list[str], secret_names: list[str], lock_path: str) -> int:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(1))
    if sys.platform == "linux":
        # Children that leave the engine's session, or outlive it, become ours and not init's.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # The engine of a run that was just killed may still be letting go of the GPU. The lock ends with this process.
    fcntl.flock(os.open(lock_path, os.O_RDONLY), fcntl.LOCK_EX)
    try:
        engine = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
    except OSError as error:
        print(f"sweepfit: cannot run {argv[0]}: {error.strerror}")
        return 127
    secrets = [os.environb[name.encode()] for name in secret_names]
    copier = threading.Thread(target=_copy_log, args=[engine.stdout, secrets], daemon=True)
    copier.start()
    try:
        while engine.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        status = engine.poll() or 0
        _stop(engine.pid, stop_argv)
        copier.join(timeout=2)
    return status if status >= 0 else 128 - status


def _copy_log(output: IO[bytes], secrets: list[bytes]) -> None:
    for line in output:
        for secret in secrets:
            line = line.replace(secret, b"***")
        with suppress(OSError):  # a full disk must not block the engine
            os.write(sys.stdout.fileno(), line)


def _stop(group: int, stop_argv: list[str]) -> None:
    family = psutil.Process().children(recursive=True)
    for process in family:
        with suppress(psutil.Error):
            process.terminate()
            process.resume()  # a frozen process acts on no signal but SIGKILL
    psutil.wait_procs(family, timeout=GRACE_S)
    with suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    family = psutil.Process().children(recursive=True)
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    # Last, so that a container that was still being made cannot appear after it.
    if stop_argv:
        try:
            subprocess.run(stop_argv, stdin=subprocess.DEVNULL, timeout=60)
        except (OSError, subprocess.TimeoutExpired) as error:
            print(f"sweepfit: the stop command failed: {error}")
    psutil.wait_procs(family, timeout=GRACE_S)


if __name__ == "__main__":
    sys.exit(guard(**json.loads(sys.stdin.readline())))
