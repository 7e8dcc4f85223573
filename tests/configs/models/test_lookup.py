import json
import subprocess
import sys
import threading
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sweepfit.common.errors import InputError
from sweepfit.configs.models import lookup
from sweepfit.configs.models.catalog import shipped_models
from sweepfit.configs.models.huggingface import parse_config
from sweepfit.configs.models.lookup import load_model
from sweepfit.predict.memory.vllm import kv_layout

SMALL = {
    "model_type": "llama", "num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 8,
    "num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 1024, "vocab_size": 1000,
    "max_position_embeddings": 4096,
}  # fmt: skip


def small(**changes):
    return parse_config(SMALL | changes, "small")


def test_a_folder_a_file_and_a_format_stated_beside_it(tmp_path):
    path = tmp_path / "lr=3,seed=1" / "config.json"
    path.parent.mkdir()
    path.write_text(json.dumps({"text_config": SMALL}), encoding="utf-16")
    assert load_model(path.parent).params == load_model(str(path)).params == small().params
    path.with_name("hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert load_model(path).weight_dtype == "fp8"
    with pytest.raises(InputError):
        load_model(str(path), files=False)
    path.write_text("[" * 100_000)
    with pytest.raises(InputError, match="not valid JSON"):
        load_model(path)


def test_counts_and_edits():
    moe = load_model("30B-A3B")
    assert (moe.params, moe.active_params) == (30e9, 3e9)
    assert "assumed" in moe.note
    assert load_model("Qwen3-8B,layers=40") == load_model({"base": "Qwen3-8B", "layers": 40})
    assert load_model("Qwen3-8B,params=10B").active_params == 10e9
    typed = load_model("params=8B,layers=32,kv_heads=8,head_dim=128")
    assert kv_layout(typed).at(8192) == 2**30
    for bad, field in (("Qwen3-8B,kv_heads=5", "kv_heads"), ("3B-A30B", "active_params"), ("8B,colour=red", "model")):
        with pytest.raises(InputError) as raised:
            load_model(bad)
        assert raised.value.field == field
    with pytest.raises(InputError, match="Did you mean Qwen/Qwen3-32B"):
        load_model("Qwen3-33B")


def test_every_preset_survives_being_typed_back_in():
    for model in shipped_models().values():
        assert load_model(asdict(model)) == load_model({"base": model.name} | asdict(model)) == model


@pytest.mark.slow
def test_a_hub_id_is_fetched_and_then_works_offline(sweepfit, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = json.dumps(SMALL).encode()
            self.send_response(200 if self.path.startswith("/acme/small/") else 404)
            for header in (("Content-Length", len(body)), ("ETag", '"abc"'), ("X-Repo-Commit", "a" * 40)):
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "NO_PROXY": "127.0.0.1"}
        online = sweepfit("memory", "--model", "acme/small", "--format", "json", env=env).stdout
        hub.shutdown()
    assert json.loads(online)["params"] == small().params
    env["HF_HUB_OFFLINE"] = "1"
    assert sweepfit("memory", "--model", "acme/small", "--format", "json", env=env).stdout == online
    assert "offline" in sweepfit("memory", "--model", "acme/other", env=env, status=2).stderr


@pytest.mark.slow
def test_a_hub_that_hangs_is_given_up_on(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: released.wait(60))
    monkeypatch.setattr(lookup, "HUB_TIMEOUT_S", 0.05)
    with pytest.raises(InputError, match="cannot be reached"):
        load_model("acme/hangs")
    released.set()


@pytest.mark.slow
def test_shipped_names_need_neither_pydantic_nor_yaml():
    code = """import sys
from sweepfit.configs.accelerators import load_accelerator
from sweepfit.configs.models.lookup import load_model
load_model("llama-4-scout", weight_dtype="Q4"), load_accelerator("M2 Ultra 64GB")
assert not {"pydantic", "yaml"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)
