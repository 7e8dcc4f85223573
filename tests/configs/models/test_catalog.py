import pytest

from sweepfit.common.errors import InputError
from sweepfit.configs.models.catalog import shipped_models
from sweepfit.configs.models.lookup import load_model


@pytest.mark.parametrize(
    ("name", "like", "dtype"),
    [
        ("llama 3.3 70b", "meta-llama/Llama-3.3-70B-Instruct", "bf16"),
        ("RedHatAI/Meta-Llama-3.1-70B-Instruct-quantized.w4a16", "meta-llama/Llama-3.1-70B", "int4"),
        ("someone/Qwen3-8B-GPTQ-Int8", "Qwen/Qwen3-8B", "int8"),
        ("unsloth/Qwen3-32B-GGUF:Q5_K_M", "Qwen/Qwen3-32B", "q5_k_m"),
        ("ggml-org/gpt-oss-20b-GGUF", "openai/gpt-oss-20b", "mxfp4_moe"),
        ("unsloth/DeepSeek-R1", "deepseek-ai/DeepSeek-R1", "fp8"),
        ("llama3.1:8b-q4", "meta-llama/Llama-3.1-8B", "q4_k_m"),
        ("unsloth/Qwen3-32B-GGUF:UD-Q4_K_XL", "Qwen/Qwen3-32B", "q4_k_xl"),
        ("nemotron-3-nano-30b-a3b-fp8", "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "fp8"),
        ("qwen3-next-80b-fp8", "Qwen/Qwen3-Next-80B-A3B-Instruct", "fp8"),
    ],
)
def test_other_spellings_and_quantised_copies_work_offline(name, like, dtype):
    model = load_model(name, offline=True)
    assert (model.params, model.weight_dtype) == (shipped_models()[like].params, dtype)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("llama-4-scout", "meta-llama/Llama-4-Scout-17B-16E-Instruct"),
        ("Llama 4 Scout 17B", "meta-llama/Llama-4-Scout-17B-16E-Instruct"),
        ("llama-4-maverick", "meta-llama/Llama-4-Maverick-17B-128E-Instruct"),
        ("qwen3-next", "Qwen/Qwen3-Next-80B-A3B-Instruct"),
        ("qwen3:30b", "Qwen/Qwen3-30B-A3B"),
        ("qwen3-235b", "Qwen/Qwen3-235B-A22B"),
        ("mixtral-8x7b", "mistralai/Mixtral-8x7B-v0.1"),
    ],
)
def test_a_short_name_with_one_meaning_is_taken_and_noted(typed, meant):
    model = load_model(typed)
    assert model.name == meant and meant in model.note


@pytest.mark.parametrize(
    ("typed", "first"),
    [
        ("Llama 70B", "meta-llama/Llama-3.3-70B-Instruct"),
        ("gemma 27b", "google/gemma-3-27b-it"),
        ("qwen-27b", "Qwen/Qwen3.5-27B"),
        ("qwen3-next-70b", "Qwen/Qwen3-Next-80B"),
        ("gpt-oss", "openai/gpt-oss"),
        ("gemma-4", "google/gemma-4"),
        ("deepseek-v2", "deepseek-ai/DeepSeek-V2-Lite"),
    ],
)
def test_a_name_that_may_mean_another_model_gets_suggestions(typed, first):
    with pytest.raises(InputError, match=f"Did you mean {first}"):
        load_model(typed)


def test_every_shipped_model_has_a_context_limit():
    assert [name for name, model in shipped_models().items() if model.max_context < 2048] == []
    assert load_model("mistralai/Mistral-7B-v0.1").max_context == 32_768
