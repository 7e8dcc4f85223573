import errno
import logging
import os
import signal
import subprocess
import sys
import time

import pytest

from sweepfit import api
from sweepfit.common.errors import SweepfitError
from tests.support.campaigning import (
    engines_alive,
    eventually,
    in_background,
    levels,
    starts,
    write_campaign,
)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_stops_the_engine_and_keeps_the_levels(tmp_path, out, number):
    path = write_campaign(tmp_path, [{"flags": "--child plain"}], [{"concurrency": 1}, {"duration_s": 100}])
    with in_background(tmp_path, "run", path, "--out", out, "--on-finish", "touch finished") as process:
        eventually(lambda: levels(out))
        with pytest.raises(SweepfitError, match="another run is writing"):
            api.run(path, out=out)
        time.sleep(0.5)
        process.send_signal(number)
        assert process.wait(60) == 130
    said = (tmp_path / "said").read_text()
    assert "--on-finish was not run" in said and "Traceback" not in said
    assert levels(out) == [1] and not engines_alive(tmp_path) and not (tmp_path / "finished").exists()


@pytest.mark.slow
def test_a_run_outlives_its_terminal_and_still_finishes(tmp_path, out):
    command = [sys.executable, "-m", "sweepfit", "run", write_campaign(tmp_path), "--out", out]
    ours, theirs = os.openpty()
    with subprocess.Popen(
        [*command, "--on-finish", "touch finished"],
        cwd=tmp_path,
        preexec_fn=lambda: (signal.signal(signal.SIGHUP, signal.SIG_DFL), os.login_tty(theirs)),
    ) as process:
        os.close(theirs)
        eventually(lambda: starts(tmp_path))
        os.close(ours)
        assert process.wait(120) in (0, 3)
    assert levels(out) == [1, 2] and (tmp_path / "finished").exists() and not engines_alive(tmp_path)
    assert "Report: " in (out / "run.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("through", ["cli", "api"])
def test_a_warning_is_printed_once(tmp_path, cli, capsys, monkeypatch, through):
    def refuse(*_, **__):
        logging.getLogger("sweepfit.anything").warning("mind this")
        raise OSError(errno.ENOENT, "No such file")

    monkeypatch.setattr(subprocess, "Popen", refuse)  # the first that a run starts is ssh
    path = write_campaign(tmp_path)
    if through == "cli":
        said = cli("run", path, "--host", "box", status=1).stderr
    else:
        with pytest.raises(SweepfitError, match="cannot run ssh"):
            api.run(path, host="box", progress=True)
        said = capsys.readouterr().err
    assert said.count("mind this") == 1
