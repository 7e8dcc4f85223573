import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit.common.errors import InputError
from sweepfit.configs.accelerators import load_accelerator, shipped_accelerators
from sweepfit.configs.models.catalog import shipped_models
from sweepfit.configs.models.huggingface import parse_config
from sweepfit.configs.models.lookup import load_model
from sweepfit.predict.memory.draft import load_draft
from sweepfit.predict.memory.vllm import kv_layout, weight_bytes

FAULTS = Path(__file__).parents[2] / "samples" / "faults"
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
        (MAMBA, KV * 1000 + 64 * 8 * 4 + 3 * (64 + 2 * 16) * 2),  # vLLM keeps this state in 32 bits
        (GEMMA4 | {"global_head_dim": 256, "num_global_key_value_heads": 1}, 3 * KV * 100 + 2 * KV * 1000),
        (GEMMA4 | {"per_layer_config": {"3": {"head_dim": 256, "num_key_value_heads": 1}}}, 300 * KV + 2000 * KV),
    ],
)
def test_the_cache_goes_by_layer_type(changes, expected):
    assert kv_layout(small(**changes)).at(1000) == expected


def test_tp_divides_neither_a_latent_nor_the_last_kv_head():
    assert [kv_layout(small(), tp=tp).at(1) for tp in (1, 2, 8)] == [4 * KV, 2 * KV, 2 * KV]
    assert kv_layout(small(**MLA), tp=8) == kv_layout(small(**MLA))


@pytest.mark.parametrize(
    ("name", "kv_dtype", "expected"),
    [("deepseek-v32", "fp8", 43_188), ("deepseek-v32", "fp8_ds_mla", 48_068), ("glm-52", "auto", 92_628)],
)
def test_an_indexer_keeps_its_keys_in_8_bits_in_the_layers_that_have_one(name, kv_dtype, expected):
    assert kv_layout(load_model(FAULTS / f"{name}.json"), kv_dtype, tp=8).at(1) == pytest.approx(expected)


def test_an_mtp_layer_adds_one_layers_cache():
    assert kv_layout(load_draft(load_model("DeepSeek-V3.2"), "mtp").model).at(1) == 2 * 576 + 132


def test_indexers_are_counted_from_their_frequency_as_from_their_list():
    config = json.loads((FAULTS / "glm-52.json").read_text())
    assert parse_config(config | {"indexer_types": None}, "glm").index_layers == 21


def test_layers_that_share_a_cache_keep_none_and_per_layer_embeddings_are_not_read():
    kinds = GEMMA4 | {"layer_types": ["sliding_attention", "full_attention"] * 2}
    plain, sharing = small(**kinds), small(**kinds, num_kv_shared_layers=2, use_double_wide_mlp=True)
    assert kv_layout(sharing).at(1000) == KV * 1100
    assert sharing.params == plain.params + 2 * (MLP - 2 * 256 * 2 * 64)
    before, after = weight_bytes(plain), weight_bytes(small(**kinds, hidden_size_per_layer_input=16))
    assert (after.embedding, after.dense - before.dense) == (2 * 1000 * 4 * 16, 2 * 3 * 256 * 4 * 16)


def test_latent_experts_are_as_wide_as_their_latent():
    moe = MAMBA | MOE | {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*E"}
    wide, latent = small(**moe), small(**moe, moe_latent_size=64)
    assert latent.expert_params == pytest.approx(2 * 16 * 2 * 64 * 128)
    assert latent.dense_params - wide.dense_params == pytest.approx(2 * 2 * 256 * 64)


def test_qwen3_next_has_the_mtp_layer_that_its_config_leaves_out():
    assert small(**DELTA).mtp_layers == load_model("qwen3-next").mtp_layers == 1


def test_what_is_not_applied_is_named():
    scheme = {"quant_method": "fp8", "sparsity_config": {"format": "2:4"}, "kv_cache_scheme": {"num_bits": 8}}
    note = small(audio_config={"hidden_size": 8}, quantization_config=scheme).note
    assert "audio_config, sparsity_config" in note and "kv_dtype" in note and not small().note


def group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("scheme", "attention_bits", "mlp_bits"),
    [
        ({"quant_method": "fp8"}, 8, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 4.625, 4.625),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, 8),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn*"]}, 16, 4.5),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.0.self_attn.o_proj", "lm_head"]}, 8.8, 8),
        (group(num_bits=4, type="int", group_size=128) | {"ignore": ["re:visual.*self_attn.*"]}, 4.125, 4.125),
        (group(num_bits=4, type="float", group_size=32), 4.25, 4.25),
    ],
)
def test_quantised_weights_carry_their_scales_and_leave_the_embeddings(scheme, attention_bits, mlp_bits):
    expected = 4 * (ATTENTION * attention_bits + MLP * mlp_bits) / 8 + 2 * TABLE * 2
    assert weight_bytes(small(quantization_config=scheme)).total == pytest.approx(expected, rel=1e-4)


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


@pytest.mark.slow
@given(st.dictionaries(st.sampled_from(KEYS), JSON, min_size=1, max_size=2))
def test_any_config_gives_a_model_or_one_line(changes):
    try:
        assert weight_bytes(small(**changes)).total > 0
    except InputError as error:
        assert "\n" not in str(error)


@pytest.mark.slow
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
    for path in (shared / "data" / "models").glob("*.json"):
        assert load_model(path).params == shipped_models()[path.stem.replace("--", "/")].params
    for row in rows("public/sweeps-2026.csv"):
        name = row["predict_as"].removeprefix("models/").removesuffix(".json").replace("--", "/")
        assert load_accelerator(row["gpu"]) and (not name or name in shipped_models())
