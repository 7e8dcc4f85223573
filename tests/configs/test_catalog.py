import csv
import json
import threading
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit.common.errors import InputError
from sweepfit.configs.accelerators import load_accelerator, shipped_accelerators
from sweepfit.configs.models import lookup as models
from sweepfit.configs.models.huggingface import parse_config
from sweepfit.configs.models.lookup import load_model, shipped_models
from sweepfit.configs.prices import load_prices
from sweepfit.predict.memory.vllm import kv_layout, weight_bytes

SMALL = {
    "model_type": "llama", "num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 8,
    "num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 1024, "vocab_size": 1000,
    "max_position_embeddings": 4096,
}  # fmt: skip
ATTENTION, MLP, TABLE = 256 * 64 * (8 + 2 + 2 + 8), 3 * 256 * 1024, 256 * 1000
KV = 2 * 2 * 64 * 2  # for a token in one layer
MOE = {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
MLA = {
    "model_type": "deepseek_v3",
    "kv_lora_rank": 96,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
DELTA = {"model_type": "qwen3_next", "linear_num_value_heads": 4, "linear_num_key_heads": 2}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
MAMBA = {"model_type": "nemotron_h", "hybrid_override_pattern": "M-*-", "mamba_num_heads": 4, "mamba_head_dim": 16}
MAMBA |= {"ssm_state_size": 8, "n_groups": 2}
GEMMA4 = {"model_type": "gemma4_text", "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
GEMMA4 |= {"sliding_window": 100, "attention_k_eq_v": True}


def small(**changes):
    return parse_config(SMALL | changes, "small")


def test_parameters_of_dense_tied_and_moe_models():
    assert small().params == small().active_params == 4 * (ATTENTION + MLP) + 2 * TABLE
    assert small(tie_word_embeddings=True).params == small().params - TABLE
    moe, expert = small(**MOE, mlp_only_layers=[0]), 3 * 256 * 128
    assert moe.params == 4 * ATTENTION + MLP + 3 * 16 * (expert + 256) + 2 * TABLE
    assert moe.params - moe.active_params == 3 * 14 * expert
    assert moe.expert_params == pytest.approx(3 * 16 * expert)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 4 * KV * 1000),
        ({"sliding_window": 100}, 4 * KV * 100),
        ({"sliding_window": 100, "use_sliding_window": False}, 4 * KV * 1000),
        ({"sliding_window": 100, "model_type": "gemma2"}, 2 * KV * 1100),
        (MLA, 4 * (96 + 16) * 2 * 1000),
        (DELTA, KV * 1000 + 3 * (4 * 16 * 16 + 3 * (64 + 2 * 32)) * 2),
        (MAMBA, KV * 1000 + (64 * 8 + 3 * (64 + 2 * 16)) * 2),
        (GEMMA4 | {"global_head_dim": 256, "num_global_key_value_heads": 1}, 3 * KV * 100 + 2 * KV * 1000),
        (GEMMA4 | {"per_layer_config": {"3": {"head_dim": 256, "num_key_value_heads": 1}}}, 300 * KV + 2000 * KV),
    ],
)
def test_the_cache_goes_by_layer_type(changes, expected):
    assert kv_layout(small(**changes)).at(1000) == expected


def test_tp_divides_neither_a_latent_nor_the_last_kv_head():
    assert [kv_layout(small(), tp=tp).at(1) for tp in (1, 2, 8)] == [4 * KV, 2 * KV, 2 * KV]
    assert kv_layout(small(**MLA), tp=8) == kv_layout(small(**MLA))


def group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("scheme", "attention_bits", "mlp_bits"),
    [
        ({"quant_method": "fp8"}, 8, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 4.625, 4.625),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, 8),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn*"]}, 16, 4.5),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.0.self_attn.o_proj", "lm_head"]}, 8, 8),
        (group(num_bits=4, type="int", group_size=128) | {"ignore": ["re:visual.*self_attn.*"]}, 4.125, 4.125),
        (group(num_bits=4, type="float", group_size=32), 4.25, 4.25),
    ],
)
def test_quantised_weights_carry_their_scales_and_leave_the_embeddings(scheme, attention_bits, mlp_bits):
    expected = 4 * (ATTENTION * attention_bits + MLP * mlp_bits) / 8 + 2 * TABLE * 2
    assert weight_bytes(small(quantization_config=scheme)).total == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "does not generate text"),
        ({"block_configs": [{}]}, "block_configs"),
        ({"layer_types": ["conv"] * 4}, "conv"),
        ({"model_type": "new", "moe_routing_depth": 2}, "moe_routing_depth"),
        ({"model_type": "new", "hidden_act": "gelu"}, "two matrices or three"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "aqlm"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 10**7}, "num_hidden_layers"),
    ],
)
def test_what_cannot_be_described_is_refused(changes, cause):
    with pytest.raises(InputError, match=cause):
        small(**changes)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)
KEYS = [*SMALL, *MOE, *MLA, "layer_types", "quantization_config", "text_config", "vision_config", "rope_scaling"]


@given(st.dictionaries(st.sampled_from(KEYS), JSON, min_size=1, max_size=2))
def test_any_config_gives_a_model_or_one_line(changes):
    try:
        assert weight_bytes(small(**changes)).total > 0
    except InputError as error:
        assert "\n" not in str(error)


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


@pytest.mark.parametrize(
    ("name", "like", "dtype"),
    [
        ("llama 3.3 70b", "meta-llama/Llama-3.3-70B-Instruct", "bf16"),
        ("RedHatAI/Meta-Llama-3.1-70B-Instruct-quantized.w4a16", "meta-llama/Llama-3.1-70B", "int4"),
        ("someone/Qwen3-8B-GPTQ-Int8", "Qwen/Qwen3-8B", "int8"),
        ("unsloth/Qwen3-32B-GGUF:Q5_K_M", "Qwen/Qwen3-32B", "q5_k_m"),
        ("ggml-org/gpt-oss-20b-GGUF", "openai/gpt-oss-20b", "mxfp4_moe"),
        ("unsloth/DeepSeek-R1", "deepseek-ai/DeepSeek-R1", "fp8"),
    ],
)
def test_other_spellings_and_quantised_copies_work_offline(name, like, dtype):
    model = load_model(name, offline=True)
    assert (model.params, model.weight_dtype) == (shipped_models()[like].params, dtype)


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
    for gpu in shipped_accelerators().values():
        assert load_accelerator(gpu.name) == load_accelerator({"base": gpu.name} | asdict(gpu)) == gpu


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


def test_a_hub_that_hangs_is_given_up_on(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: released.wait(60))
    monkeypatch.setattr(models, "HUB_TIMEOUT_S", 0.05)
    with pytest.raises(InputError, match="cannot be reached"):
        load_model("acme/hangs")
    released.set()


@pytest.mark.parametrize(
    ("typed", "meant"),
    {
        "h100": "H100 SXM", "H100-SXM": "H100 SXM", "NVIDIA H100 80GB HBM3": "H100 SXM", "h100 pcie": "H100 PCIe",
        "A100": "A100 SXM 80GB", "NVIDIA A100-SXM4-40GB": "A100 SXM 40GB", "NVIDIA A100 80GB PCIe": "A100 PCIe 80GB",
        "NVIDIA GeForce RTX 4090": "RTX 4090", "rtx4090": "RTX 4090", "Tesla T4": "T4", "a10": "A10",
        "AMD Instinct MI300X": "MI300X", "NVIDIA RTX 6000 Ada Generation": "RTX 6000 Ada", "a100_40gb": "A100 SXM 40GB",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition": "RTX PRO 6000 Blackwell Server", "h100sxm5": "H100 SXM",
        "Apple M2 Ultra 64GB": "M2 Ultra 64GB", "NVIDIA GH200 480GB": "GH200 96GB",
        "Tesla V100-SXM2-32GB": "V100 SXM2 32GB",
    }.items(),
)  # fmt: skip
def test_forgiving_gpu_names(typed, meant):
    assert load_accelerator(typed).name == meant


@pytest.mark.parametrize(
    ("typed", "near"), [("h10", "H100"), ("RTX 3060 8GB", "RTX 3060 12GB"), ("4090 Ti", "RTX 4090")]
)
def test_a_near_miss_is_suggested_and_not_taken(typed, near):
    with pytest.raises(InputError, match=f"Did you mean .*{near}"):
        load_accelerator(typed)


def test_own_cards(tmp_path):
    path = tmp_path / "card.yaml"
    path.write_text("name: Mine\nmemory_gb: 48\nbandwidth_gb_s: 900\ntflops: 1.5e2\n")
    card = load_accelerator(path)
    assert (card.name, card.memory_bytes, card.tflops) == ("Mine", pytest.approx(48e9), 150)
    assert load_accelerator("4090,memory_gib=48").name == "RTX 4090"
    assert load_accelerator("4090,bandwidth_gb_s=500").name == "RTX 4090 (edited)"
    for bad in ("memory_gib=24,tflops=100", "4090,bandwidth_gb_s=nan", "4090,bandwidth_gb_s=-1"):
        with pytest.raises(InputError, match="bandwidth_gb_s"):
            load_accelerator(bad)


def test_prices_are_dated_and_can_be_overridden(tmp_path):
    assert all(price.as_of and price.source and "Vast" not in price.provider for price in load_prices().values())
    path = tmp_path / "prices.csv"
    path.write_text("Our quotes\nGPU;USD per GPU hour\nh100;2,5\nt4;0,2\n")
    own = load_prices(path)
    assert (own["H100 SXM"].usd_per_gpu_hour, own["T4"].usd_per_gpu_hour) == (2.5, 0.2)
    assert own["L4"] == load_prices()["L4"]
    path.write_text("gpu,usd_per_gpu_hour\nh1000,2\n")
    with pytest.raises(InputError, match="line 2"):
        load_prices(path)


def test_the_reference_figures_and_names(shared):
    def rows(name):
        return list(csv.DictReader((shared / "data" / name).read_text().splitlines()))

    for row in rows("models/expected.csv"):
        config = shared / "data" / "models" / f"{row['model'].replace('/', '--')}.json"
        for model in (load_model(row["model"]), load_model(config)):
            assert model.params / 1e9 == pytest.approx(float(row["computed_text_total_b"]), rel=0.001)
            assert model.active_params / 1e9 == pytest.approx(float(row["computed_text_active_b"]), rel=0.001)
            assert kv_layout(model).at(32768) == int(row["kv_bytes_per_seq_at_32768"])
    assert {row["name"] for row in rows("accelerators.csv")} <= shipped_accelerators().keys()
    for row in rows("public/sweeps.csv") + rows("public/kv_logs.csv"):
        assert row["model"] in shipped_models() and load_accelerator(row["gpu"])
