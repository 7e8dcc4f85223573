import io

import pytest

from sweepfit.bench.progress import Progress
from sweepfit.bench.resume import resume
from sweepfit.bench.sweep import Sweep
from sweepfit.configs.labels import Labels
from sweepfit.configs.workload import Workload
from tests.support.simulated_server import Engine, serving


class Terminal(io.StringIO):
    error = None

    def isatty(self):
        return True

    def write(self, text):
        if self.error:
            raise self.error
        return super().write(text)


def measure_on(terminal, folder, monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with serving(Engine()) as server:
        workload = Workload(concurrency=2, output_tokens=20, warmup_s=0, duration_s=1)
        return resume(Sweep(workload, Labels(), Progress(0, server.clock.now_s)), server, folder)


def test_the_live_line_gives_way_to_the_result(tmp_path, monkeypatch):
    measure_on(terminal := Terminal(), tmp_path, monkeypatch)
    live, _, result = terminal.getvalue().partition("\x1b[?25h")  # the cursor comes back
    assert "[1/1] 2 users: measuring" in live
    assert "TTFT" in result


@pytest.mark.parametrize("error", [OSError(5, "hung up"), BrokenPipeError()])
def test_a_terminal_that_has_gone_stops_nothing(tmp_path, monkeypatch, error):
    terminal = Terminal()
    terminal.error = error
    assert len(measure_on(terminal, tmp_path, monkeypatch)) == 1
