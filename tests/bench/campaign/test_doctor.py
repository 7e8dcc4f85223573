"""The machine is this one, with stand-ins for nvidia-smi and the Hub."""

import sys
import venv

import pytest

from sweepfit import api
from sweepfit.cli.main import run
from sweepfit.common.errors import InputError, SweepfitError
from tests.support.campaigning import TOKEN, nvidia_smi, plug_in_gpus, program, stand_in_hub, starts, write_campaign

pytestmark = pytest.mark.slow


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """All that is on PATH: a sound machine's, until a test changes it."""
    nvidia_smi(tmp_path / "bin")
    program(tmp_path / "bin" / "gcc", "")
    for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN", "CC", "CUDA_VISIBLE_DEVICES", "UV_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    with stand_in_hub() as hub:
        places = {"PATH": tmp_path / "bin", "HF_HOME": tmp_path / "hf", "XDG_CACHE_HOME": tmp_path, "HF_ENDPOINT": hub}
        for name, value in places.items():
            monkeypatch.setenv(name, str(value))
        for version in ("0.35.0", "0.19.1"):  # so that the room on this disk does not matter
            (home := tmp_path / f"sweepfit/vllm-{version}-py3").mkdir(parents=True)
            (home / "ready").touch()
        yield tmp_path / "bin"


def statuses(*campaign, **keys):
    return {row["check"]: row["status"] for row in api.doctor(*campaign, **keys)}


def test_a_sound_machine_passes(tools, capsys):
    assert statuses(model="org/open") == dict.fromkeys(["driver", "gpus", "compiler", "access", "disk"], "ok")
    assert run(["doctor"]) == 0 and "Give --model" in capsys.readouterr().out


def test_every_problem_is_told_at_once_with_its_remedy_and_nothing_is_downloaded(tools, tmp_path, out):
    nvidia_smi(tools, driver="570.195.03", used_mib=[70_000])
    (tools / "gcc").unlink()
    path = write_campaign(tmp_path, [{"model": ["org/gated", "org/huge"], "command": None, "vllm_version": "0.30.0"}])
    with pytest.raises(SweepfitError) as raised:
        api.run(path, out=out, on_finish=f": > {tmp_path}/finished")
    remedies = ["driver 580", "vllm_version: 0.19.1", "CUDA_VISIBLE_DEVICES", "build-essential", "set HF_TOKEN"]
    remedies += [f"org/huge (1,000,000.0 GB, in {tmp_path}/hf/hub)", "--skip-check driver,gpus,compiler,access,disk"]
    assert [remedy for remedy in remedies if remedy not in str(raised.value)] == []
    assert not list(tmp_path.glob("sweepfit/vllm-0.30*")) and (tmp_path / "finished").exists()
    assert run(["doctor", str(path)]) == 1


def test_a_problem_stops_only_its_own_deployment_and_can_be_overruled(tools, tmp_path, out):
    path = write_campaign(tmp_path, [{"model": ["org/gated", "org/huge", "org/open"]}], [{"concurrency": 1}])
    with pytest.raises(InputError, match="skip_checks"):
        api.run(path, out=out, skip_check="acess")
    result = api.run(path, out=out, skip_check=["access,gpus"])
    assert [point["model"] for point in result["points"]] == ["org/gated", "org/open"] and len(starts(tmp_path)) == 2
    assert "not ready for org/huge:\n- disk" in result["errors"][0]


def test_access_follows_the_token_and_the_cache(tools, tmp_path, monkeypatch):
    assert statuses(model="org/missing")["access"] == statuses(model="org/gated")["access"] == "problem"
    assert statuses(model=str(tmp_path / "on-my-laptop"))["access"] == "problem"
    assert statuses(model="org/gated:Q4_K_M")["access"] == "unknown"  # vLLM's name for a GGUF file
    (copied := tmp_path / "hf/hub/models--org--gated/snapshots/9216db").mkdir(parents=True)
    with (copied / "weights").open("w") as file:
        file.truncate(10**9)
    assert statuses(model="org/gated")["access"] == "unknown"
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert statuses(model="org/gated")["access"] == "ok"


def test_a_check_that_cannot_be_made_says_so_and_stops_nothing(tools, tmp_path):
    program(tools / "nvidia-smi", "echo what")
    assert statuses(model="org/down") == {"compiler": "ok"} | dict.fromkeys(
        ["driver", "gpus", "access", "disk"], "unknown"
    )
    nvidia_smi(tools, used_mib=[70_000])
    for command in ("docker run image", str(program(tmp_path / "on-the-idle-gpu.sh", ""))):
        assert (
            "problem" not in statuses(write_campaign(tmp_path, [{"model": "org/gated", "command": command}])).values()
        )


def test_only_the_gpus_that_the_engine_takes_need_be_idle(tools, tmp_path, monkeypatch):
    nvidia_smi(tools, used_mib=[4, 30_000])
    assert [statuses(model="org/open", tp=tp)["gpus"] for tp in (1, 2)] == ["ok", "problem"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    assert statuses(model="org/open")["gpus"] == "problem"
    assert statuses(write_campaign(tmp_path, [{"flags": "--gpu-memory-utilization 0.5"}]))["gpus"] == "note"
    nvidia_smi(tools, used_mib=[4, 3000])  # a desktop's
    assert statuses(model="org/open")["gpus"] == "note"


def test_an_installed_engine_is_judged_by_its_own_python(tools, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    packages = tmp_path / f"env/lib/python3.{sys.version_info.minor}/site-packages"
    program(packages / "torch" / "__init__.py", "raise ImportError")
    (packages / "torch/version.py").write_text("cuda = '13.0'")
    (packages / "no_headers.pth").write_text("import sysconfig; sysconfig.get_path = lambda _: '/nowhere'")
    program(tools / "sglang", "").write_text(f"#!{tmp_path}/env/bin/python\n")
    nvidia_smi(tools, driver="570.195.03")
    found = {row["check"]: row["message"] for row in api.doctor(engine="sglang") if row["status"] == "problem"}
    assert "needs CUDA 13" in found["driver"] and "no Python.h" in found["compiler"]
    compat = {"command": None, "engine": "sglang", "env": {"LD_LIBRARY_PATH": "/usr/local/cuda/compat"}}
    assert statuses(write_campaign(tmp_path, [compat]))["driver"] == "unknown"


def test_a_dry_run_predicts_for_the_vllm_that_an_old_driver_gets(tools, out, monkeypatch):
    def planned(driver):
        plug_in_gpus(monkeypatch, ["NVIDIA H100 80GB HBM3"], driver)
        plan = api.run("calibration", model="Qwen/Qwen3-32B", out=out, dry_run=True)
        return max(level["pred_output_tok_s"] or 0 for level in plan["levels"]), "0.19.1" in str(plan["notes"])

    (old_tok_s, old_noted), (new_tok_s, new_noted) = planned("570.195.03"), planned("580.95.05")
    assert old_tok_s < new_tok_s and old_noted and not new_noted  # its KV cache is smaller


def test_weights_are_counted_where_the_deployment_sends_them(tools, tmp_path):
    deployments = [{"model": "org/huge", "flags": f"--download-dir {tmp_path}/big"}]
    assert f"in {tmp_path}/big" in api.doctor(write_campaign(tmp_path, deployments))[-1]["message"]
    assert "disk" not in statuses(write_campaign(tmp_path, [{"model": "org/huge", "random_weights": True}]))
