import itertools
import math
import socket

import pytest

from sweepfit.bench.engine.command import launch_for
from sweepfit.bench.engine.process import StartFailed, running_engine
from sweepfit.configs.server import ServerSpec
from tests.support.campaigning import (
    engines_alive,
    eventually,
    program,
)
from tests.support.fake_vllm import FAKE_VLLM
from tests.support.vllm_engine import answers


def start(tmp_path, **keys):
    deployment = ServerSpec(**{"model": "m", "command": f"{FAKE_VLLM} --pids {tmp_path}/pids"} | keys)
    return running_engine(launch_for(deployment), tmp_path / "logs" / "engine.log")


@pytest.mark.slow
def test_a_child_that_leaves_the_session_and_ignores_sigterm_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    with start(tmp_path, flags="--child stubborn") as running:
        running.wait_until(lambda: answers(running.url), 60)
        assert len(engines_alive(tmp_path)) == 2
    assert not engines_alive(tmp_path)
    assert "token: *** 13" in running.log.read_text()


@pytest.mark.slow
def test_the_orphan_of_an_engine_that_died_is_stopped(tmp_path):
    with pytest.raises(StartFailed, match="status 1, and said: ValueError: odd"):  # noqa: SIM117
        with start(tmp_path, flags="--child plain --die-saying 'ValueError: odd'") as running:
            running.wait_until(lambda: False, 60)
    assert not engines_alive(tmp_path)


@pytest.mark.slow
def test_an_engine_that_never_generates_is_given_up(tmp_path):
    with start(tmp_path, flags="--never-ready") as running:
        eventually(lambda: engines_alive(tmp_path))
        with pytest.raises(StartFailed, match="Raise start_s"):
            running.wait_until(lambda: False, 0.1)
    assert not engines_alive(tmp_path)


@pytest.mark.slow
def test_a_missing_program_and_a_taken_port_are_named(tmp_path):
    with start(tmp_path, command="no-such-vllm serve") as running:  # noqa: SIM117
        with pytest.raises(StartFailed, match="cannot run no-such-vllm: No such file"):
            running.wait_until(lambda: False, 60)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartFailed, match="in use"):
        start(tmp_path, port=taken.getsockname()[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["", "--name mine", "--name=mine"])
def test_a_container_is_removed_by_a_name_of_ours(tmp_path, name):
    docker = program(tmp_path / "docker", f'echo "$@" >> {tmp_path}/calls; [ "$1" = rm ] || exec sleep 60')
    with start(tmp_path, command=f"{docker} run {name} image vllm serve"):
        eventually((tmp_path / "calls").exists)
    ran, removed = (tmp_path / "calls").read_text().splitlines()
    assert removed.startswith("rm --force sweepfit-")
    assert removed.split()[-1] in ran and "mine" not in ran


@pytest.mark.slow
def test_an_engine_that_is_up_but_out_of_reach_is_given_up_early(tmp_path):
    command = program(tmp_path / "serve", "echo 'INFO:     Application startup complete.'; exec sleep 120")
    with start(tmp_path, command=str(command)) as running, pytest.raises(StartFailed, match="is up, yet"):
        running.wait_until(lambda: False, math.inf, clock=itertools.count(step=200).__next__)
