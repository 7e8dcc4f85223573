import math
import sys

import huggingface_hub
import pytest
import uv

from sweepfit.bench.engine.command import launch_for
from sweepfit.bench.engine.cpu import cpu_environment, install_cpu_vllm
from sweepfit.bench.engine.install import InstallFailed, install_gpu_vllm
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


@pytest.mark.parametrize(("driver", "version"), [("570.195.03", "0.19.1"), ("580.95.05", "0.35.0")])
def test_the_release_is_one_that_the_driver_runs(uv_calls, tmp_path, monkeypatch, driver, version):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin" / "python"))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    plug_in_gpus(monkeypatch, ["NVIDIA H200"], driver)
    launch_for(ServerSpec(model="m"))
    assert uv_calls()[-1].endswith(f"vllm=={version}")
    assert ("--exclude-newer 2026-04-27" in uv_calls()[-1]) == (version == "0.19.1")


def test_an_old_release_never_gets_transformers_5(uv_calls, monkeypatch):
    monkeypatch.setenv("UV_FAILS", "exclude-newer")  # as with an index that gives no dates
    install_gpu_vllm("0.11.0", math.inf)
    assert "transformers<5" in uv_calls()[-1] and "exclude-newer" not in uv_calls()[-1]


def test_kernels_are_downloaded_and_a_failure_only_warns(uv_calls, tmp_path, monkeypatch, caplog):
    cli = "lib/python3/site-packages/vllm/entrypoints/cli"
    vllm = program(tmp_path / "vllm", f'echo "$1 $(command -v uv)" >> {tmp_path}/calls; echo no route >&2; exit 1')
    fill = f'mkdir -p "$5/bin" "$5/{cli}"; touch "$5/bin/python" "$5/{cli}/download_kernels.py"; cp {vllm} "$5/bin"'
    monkeypatch.setattr(uv, "find_uv_bin", lambda: program(tmp_path / "uv", f'[ "$2" = venv ] || exit 0; {fill}'))
    assert install_gpu_vllm("0.35.0", math.inf).exists()
    assert uv_calls() == [f"download-kernels {tmp_path}/uv"] and "no route" in caplog.text
