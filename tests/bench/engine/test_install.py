import sys

import huggingface_hub
import pytest
import uv

from sweepfit.bench.engine.command import launch_for
from sweepfit.bench.engine.cpu import cpu_environment, install_cpu_vllm
from sweepfit.bench.engine.install import InstallFailed
from sweepfit.bench.engine.process import StartFailed
from sweepfit.configs.server import ServerSpec
from tests.support.campaigning import (
    plug_in_gpus,
    program,
)


@pytest.fixture
def uv_calls(tmp_path, monkeypatch):
    """uv is replaced by a script that fails wherever its arguments match $UV_FAILS."""
    script = f"""echo "$UV_FIND_LINKS $*" >> {tmp_path}/calls
    [ "$2" = venv ] && mkdir -p "$5/bin" && touch "$5/bin/python"
    if echo "$*" | grep -qE -- "${{UV_FAILS:-nothing}}"; then echo "no route" >&2; exit 1; fi"""
    monkeypatch.setattr(uv, "find_uv_bin", lambda: program(tmp_path / "uv", script))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: __file__)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("UV_FIND_LINKS", raising=False)
    return lambda: (tmp_path / "calls").read_text().splitlines()


@pytest.mark.skipif(sys.platform != "linux", reason="vLLM's wheels are for Linux")
@pytest.mark.parametrize(("fails", "tries"), [("", 1), ("no-index", 2), ("no-index|torch-backend", 3)])
def test_the_cpu_engine_takes_the_smallest_torch_in_reach_once(uv_calls, monkeypatch, fails, tries):
    monkeypatch.setenv("UV_FAILS", fails)
    monkeypatch.setenv("PIP_FIND_LINKS", "/a /b")
    assert install_cpu_vllm() == install_cpu_vllm()
    assert [call.split()[0] for call in uv_calls() if "torch==" in call] == ["/a,/b"] * tries


def test_a_failed_install_shows_the_url_command_and_is_not_taken_for_done(uv_calls, monkeypatch):
    monkeypatch.setenv("UV_FAILS", "requirements")
    with pytest.raises(InstallFailed, match=r"cannot install the CPU engine: .* quickstart --url"):
        install_cpu_vllm()
    assert not cpu_environment().ready()


def test_vllm_is_found_or_installed(uv_calls, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin" / "python"))
    plug_in_gpus(monkeypatch, [])
    with pytest.raises(StartFailed, match="no NVIDIA GPU"):
        launch_for(ServerSpec(model="m", vllm_version="0.26.0"))
    extra = program(tmp_path / "bin" / "vllm", "")
    assert launch_for(ServerSpec(model="m")).argv[:3] == [str(extra), "serve", "m"]
    plug_in_gpus(monkeypatch, ["NVIDIA H200"])
    assert "/vllm-0.26.0-py3" in launch_for(ServerSpec(model="m", vllm_version="0.26.0")).argv[0]
    assert uv_calls()[-1].endswith("vllm==0.26.0")
