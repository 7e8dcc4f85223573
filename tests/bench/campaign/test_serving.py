import json
import os

import pytest

from sweepfit import api
from sweepfit.bench.client.server import connect
from sweepfit.bench.engine.identity import other_model
from sweepfit.commands.run import measure_campaign
from sweepfit.common.errors import SweepfitError
from tests.bench.test_two_runs import serving
from tests.support.campaigning import plug_in_gpus, program, write_campaign
from tests.support.fake_vllm import FAKE_VLLM
from tests.support.plain_server import plain_server  # noqa: F401

ONE_LEVEL = [{"concurrency": 1}]


@pytest.mark.slow
def test_another_model_is_never_measured_under_the_name_asked_for(tmp_path, out):
    def campaign(root):
        deployment = {"model": "Qwen/Qwen3-32B", "flags": f"--root {root}", "env": {"HF_HUB_OFFLINE": "1"}}
        return write_campaign(tmp_path, [deployment], ONE_LEVEL)

    with pytest.raises(SweepfitError, match="runs Qwen/Qwen3-32B-FP8, not Qwen/Qwen3-32B"):
        measure_campaign(campaign("Qwen/Qwen3-32B-FP8"), out)
    assert measure_campaign(campaign("/hub/models--Qwen--Qwen3-32B/snapshots/9216db"), out)


@pytest.mark.slow
@pytest.mark.parametrize(("root", "noted"), [("/mnt/models", False), ("/runs/7/step-900", True)])
def test_a_running_server_s_folder_may_have_any_name(tmp_path, out, plain_server, root, noted):  # noqa: F811
    url = serving(plain_server, id="Qwen/Qwen3-32B", root=root)
    result = api.run(write_campaign(tmp_path, [{"url": url, "model": "Qwen/Qwen3-32B"}], ONE_LEVEL), out=out)
    assert result["points"] and (f"loaded {root}" in str(result["notes"])) == noted


@pytest.mark.vllm
def test_real_vllm_gives_the_root_of_its_model(vllm):
    server = connect(vllm.url)
    assert other_model(server, "tiny") is None and other_model(server, "Qwen/Qwen3-32B").endswith("/tiny")


@pytest.mark.slow
def test_a_campaign_starts_sglang_and_records_what_it_took(tmp_path, out, monkeypatch):
    program(tmp_path / "bin" / "sglang", f'[ "$1" = serve ] && shift && exec {FAKE_VLLM} "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    plug_in_gpus(monkeypatch, ["NVIDIA H200"] * 2)
    path = write_campaign(tmp_path, [{"command": None, "tp": 2, "flags": "--max-model-len 8192"}], ONE_LEVEL)
    (point,) = api.run(path, out=out, engine="sglang")["points"]
    expected = {"engine": "sglang", "engine_version": "1.0.1", "gpu_driver": "580.95.05", "attention_backend": "fa3"}
    expected |= {"kv_cache_tokens": 654321, "max_num_seqs": 4096, "max_num_batched_tokens": 8192, "gpu_count": 2}
    expected |= {"weight_dtype": "fp8", "kv_dtype": "fp8"}
    assert {name: point[name] for name in expected} == expected
    assert json.loads(point["engine_settings"])["mem_fraction_static"] == "0.85" and "sk-Never" not in str(point)
    assert "--context-length 8192" in point["command"]
