"""Real vLLM on the CPU, serving the model `tiny` (2,048 tokens of context, 512 sequences)."""

import sys
import urllib.request
from contextlib import contextmanager

import pytest

from sweepfit.bench.engine.command import launch_for
from sweepfit.bench.engine.process import running_engine
from sweepfit.configs.server import ServerSpec


def answers(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


@contextmanager
def cpu_vllm(folder, flags=""):
    """An engine of a test's own, to kill or freeze: `.url`, `.log`, and `.guard.pid`, whose children are vLLM."""
    if sys.platform != "linux":
        pytest.skip("vLLM's wheels are for Linux")
    launch = launch_for(ServerSpec(model="tiny", gpu="CPU", flags=flags))
    with running_engine(launch, folder / "vllm.log") as running:
        running.wait_until(lambda: answers(running.url), 280)
        yield running


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    with cpu_vllm(tmp_path_factory.mktemp("vllm")) as running:
        yield running
