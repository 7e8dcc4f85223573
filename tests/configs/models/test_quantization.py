import json

import pytest

from sweepfit.common.errors import InputError
from sweepfit.common.values import GIB
from sweepfit.configs.models.lookup import load_model
from sweepfit.predict.memory.vllm import weight_bytes
from tests.configs.models.test_huggingface import ATTENTION, DELTA, FAULTS, MLP, MOE, SMALL, small

FP8 = {"quant_method": "fp8"}
NVFP4 = {"num_bits": 4, "type": "float", "group_size": 16}
GPTQ = {"quant_method": "gptq", "bits": 8, "group_size": -1}


@pytest.mark.parametrize(
    ("scheme", "plain"),
    [
        (FP8 | {"modules_to_not_convert": ["gate", "lm_head", "model.layers.0.input_layernorm"]}, 0),
        (FP8 | {"ignore": ["vision_model.model.layers.0.self_attn.q_proj", "mtp.layers.0*", "re:.*mlp.gate$"]}, 0),
        (FP8 | {"modules_to_not_convert": ["self_attn"]}, 4 * ATTENTION),
        (FP8 | {"ignore": ["re:.*attn.*"]}, 4 * ATTENTION),
        (FP8 | {"ignore": [r"re:model\.layers\.[0-2]\.mlp"]}, 3 * MLP),
        (FP8 | {"exclude_modules": ["model.language_model.layers.1.*"]}, ATTENTION + MLP),
        (FP8 | {"modules_to_not_convert": ["model.layers.0."]}, ATTENTION + MLP),
        (FP8 | {"exclude": ["*down_proj"]}, 4 * MLP / 3),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}}}, 4 * ATTENTION),
        (GPTQ | {"quant_method": "auto-round", "extra_config": {"layers.3.mlp": {"bits": 16}}}, MLP),
    ],
)
def test_exclusions_are_matched_against_the_names_of_modules(scheme, plain):
    expected = 4 * (ATTENTION + MLP) + plain
    assert weight_bytes(small(quantization_config=scheme)).dense == pytest.approx(expected, rel=1e-4)


def test_linear_attention_can_be_left_out_alone():
    model = small(**DELTA, quantization_config=FP8 | {"ignore": ["re:.*linear_attn.*"]})
    linear = 3 * 256 * (128 + 2 * 64 + 2 * 4)
    assert weight_bytes(model).dense == pytest.approx(model.dense_params + linear, rel=1e-4)


@pytest.mark.parametrize(
    "scheme",
    [
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {
            f"model.layers.{layer}.{name}": {"quant_algo": algo}
            for layer in range(4) for name, algo in (("mlp.experts", "W4A16_NVFP4"), ("self_attn", "FP8"))
        }},
        {"quant_method": "compressed-tensors", "config_groups": {
            "a": {"targets": ["re:.*self_attn.*"], "weights": {"num_bits": 8, "type": "float"}},
            "b": {"targets": ["Linear"], "weights": NVFP4},
        }},
    ],
)  # fmt: skip
def test_mixed_precision_gives_each_module_its_own_format(scheme):
    model = small(**MOE, quantization_config=scheme)
    weights = weight_bytes(model)
    assert model.weight_dtype == "nvfp4"
    assert (weights.dense, weights.experts) == pytest.approx((model.dense_params, model.expert_params * 4.5 / 8))
    assert weight_bytes(load_model(model, weight_dtype="bf16")) == weight_bytes(small(**MOE))


def test_a_scheme_is_read_from_the_file_beside_the_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    scheme = {"quant_algo": "NVFP4", "exclude_modules": ["*self_attn*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    assert weight_bytes(load_model(tmp_path)).dense == 4 * (2 * ATTENTION + MLP * 4.5 / 8)


def test_mlx_quantises_the_embeddings_too_and_lists_its_exceptions():
    assert weight_bytes(load_model(FAULTS / "mlx-config.json")).total / GIB == pytest.approx(24.8, abs=0.05)
    wider = {f"model.layers.{layer}.mlp.switch_mlp": {"bits": 8, "group_size": 32} for layer in range(4)}
    model = small(**MOE, quantization={"bits": 4, "group_size": 64, **wider})
    weights = weight_bytes(model)
    assert (weights.dense, weights.experts) == pytest.approx(
        (model.dense_params * 4.5 / 8, model.expert_params * 9 / 8)
    )


def test_a_4_bit_copy_of_a_qwen_hybrid_reads_about_what_the_published_one_does():
    published, assumed = (
        load_model("nvidia/Qwen3.5-397B-A17B-NVFP4"),
        load_model("Qwen3.5-397B-A17B", weight_dtype="nvfp4"),
    )
    assert weight_bytes(assumed).dense == pytest.approx(weight_bytes(published).dense, rel=0.1)


@pytest.mark.parametrize("pattern", ["re:(", "re:(.*)*!"])
def test_a_pattern_that_cannot_be_matched_is_named(pattern):
    with pytest.raises(InputError, match="pattern"):
        small(quantization_config=FP8 | {"ignore": [pattern]})
