import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from sweepfit.cli import main
from tests.support import SUPPORT
from tests.support.vllm_engine import vllm  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a slow fixture go to the same worker."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("vllm" if item.get_closest_marker("vllm") else item.path.stem))
        if item.get_closest_marker("vllm") or item.get_closest_marker("browser"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared():
    """Public measurements and other tools' files, which are not ours to ship."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the reference data in ../shared is not here")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def sweepfit(tmp_path):
    """Runs the real command in a scratch folder, and checks its exit status."""

    def run(*args, status=0, env=None):
        command = [sys.executable, "-m", "sweepfit", *map(str, args)]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | (env or {}), capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """As `sweepfit`, but in this process, which saves the start-up. `status=None` allows any."""
    monkeypatch.chdir(tmp_path)

    def run(*args, status=0):
        capsys.readouterr()
        ended = main.run(list(map(str, args)))
        done = subprocess.CompletedProcess(args, ended, *capsys.readouterr())
        assert status in (done.returncode, None), done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def timed_server():
    """Starts support/timed_server.py with the flags given, and returns its URL. `.processes` lists those started."""

    def start(*flags):
        command = [sys.executable, str(SUPPORT / "timed_server.py"), "--port", "0", *map(str, flags)]
        start.processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return start.processes[-1].stdout.readline().split()[-1]

    start.processes = []
    yield start
    for process in start.processes:
        process.kill()
        process.communicate()
