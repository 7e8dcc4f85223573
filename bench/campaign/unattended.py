"""What a run needs when nobody watches it: its folder locked, its signals handled and its verdicts on disk."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

from sweepfit.results import store

LOG_FILE = "run.log"


@contextmanager
def unattended(folder: Path, progress: bool) -> Iterator[None]:
    def interrupt(_: int, frame: FrameType | None) -> None:
        """SIGTERM acts as Ctrl-C does, so that engines and machines are stopped on the way out."""
        on_ctrl_c = signal.getsignal(signal.SIGINT)  # a running event loop has its own
        (on_ctrl_c if callable(on_ctrl_c) else signal.default_int_handler)(signal.SIGINT, frame)

    def carry_on(*_: object) -> None:
        """The terminal is gone. To die with it would leave the work undone and the machine billing."""
        with suppress(OSError), (folder / LOG_FILE).open("a") as file:
            for descriptor in (1, 2):
                if not Path(f"/dev/fd/{descriptor}").is_file():
                    os.dup2(file.fileno(), descriptor)

    with store.locked(folder), ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, interrupt))
            if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
                undo.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, carry_on))
        if progress:
            logger, handler = logging.getLogger("sweepfit"), logging.StreamHandler(sys.stderr)
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeHandler, handler)
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
        yield


def record(folder: Path, lines: Iterable[str]) -> None:
    with suppress(OSError), (folder / LOG_FILE).open("a", errors="replace") as file:
        file.writelines(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n" for line in lines)
