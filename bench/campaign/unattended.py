"""What a run needs when nobody watches it: its folder locked, its signals handled and its verdicts on disk."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

from sweepfit.bench.campaign.run import CampaignRun
from sweepfit.common.errors import SweepfitError
from sweepfit.results import store

log = logging.getLogger(__name__)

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
            if logger.handlers:  # the command line's, which prints the warnings
                handler.addFilter(lambda record: record.levelno < logging.WARNING)
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeHandler, handler)
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
        yield


def finish(run: CampaignRun, on_finish: str | None) -> None:
    """Writes the verdicts down first, as the command may end this machine before anything more is printed."""
    lines = [*(f"error: {error}" for error in run.errors), *run.notes]
    with suppress(OSError), (run.folder / LOG_FILE).open("a", errors="replace") as file:
        file.writelines(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n" for line in lines)
    if on_finish:
        log.info("The results are saved. Running the --on-finish command.")
        env = os.environ | {"SWEEPFIT_OUT": str(run.folder.absolute())}
        if status := subprocess.run(on_finish, shell=True, stdin=subprocess.DEVNULL, stdout=2, env=env).returncode:
            run.errors.append(SweepfitError(f"--on-finish exited with status {status}. The machine may still be up."))
