import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit.bench.engine.vllm_log import failure_cause, logged_settings, read_log
from sweepfit.configs.labels import Labels


def test_the_replicas_of_a_dense_model_are_counted():
    found = logged_settings(
        "non-default args: {'model': 'm', 'tensor_parallel_size': 2, 'data_parallel_size': 4}\n"
        "LLM engine (v0.35.0) with config: tensor_parallel_size=2, pipeline_parallel_size=1, data_parallel_size=1"
    )
    assert (found.tp, found.dp, found.gpu_count) == (2, 4, 8)


@pytest.mark.parametrize(
    ("config", "dtypes"),
    [
        ("quantization=None, kv_cache_dtype=auto", ("bf16", "bf16")),
        ("quantization=None, kv_cache_dtype=fp8_e4m3", ("bf16", "fp8")),
        ("quantization=awq_marlin, kv_cache_dtype=auto", ("int4", None)),
        ("quantization=compressed-tensors, kv_cache_dtype=auto", (None, None)),
    ],
)
def test_a_precision_is_given_only_where_the_log_settles_it(config, dtypes):
    found = logged_settings(f"LLM engine (v0.35.0) with config: dtype=torch.bfloat16, {config}")
    assert (found.weight_dtype, found.kv_dtype) == dtypes


@pytest.mark.parametrize(
    ("line", "backend"),
    [
        ("[utils.py:415]   attention |    30 | FLASH_ATTN [v=3] | model.layers.[0-29].self_attn.attn", "FLASH_ATTN"),
        ("Using FLASHINFER attention backend out of potential backends: ['FLASHINFER'].", "FLASHINFER"),
        ("Using Flash Attention backend on V1 engine.", "Flash Attention"),
        ("Using Transformers modeling backend. Using FlashInfer for top-p & top-k sampling.", None),
        ("Using FlashInfer KDA prefill backend.", None),
    ],
)
def test_the_attention_backend_is_read(line, backend):
    assert logged_settings(line).attention_backend == backend


@pytest.mark.slow
@given(st.text(), st.sampled_from(["", "KV cache size: ", "LLM engine (v1) with config: ", "ValueError: "]))
def test_any_log_can_be_read_and_explained(text, start):
    assert isinstance(logged_settings(start + text), Labels) and failure_cause(start + text, 1)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 896.00 MiB", "ran out of GPU memory"),
        ("ValueError: No available memory for the cache blocks. Try increasing", "ran out of GPU memory"),
        ("ValueError: Free memory on device cuda:0 (3.1/79.2 GiB) on startup is less than desired", "something else"),
        ("(16.0 GiB KV cache is needed, which is larger than the available KV cache memory", "--max-model-len"),
        ("OSError: You are trying to access a gated repo.", "HF_TOKEN"),
        ("OSError: a/b is not a local folder and is not a valid model identifier listed on", "not found"),
        ("vllm: error: unrecognized arguments: --max-seqs 4", "unrecognized arguments: --max-seqs 4"),
        ("OSError: [Errno 98] Address already in use", "port is in use"),
        (
            "WARNING This can cause fd limit errors like `OSError: [Errno 24] Too many open files`\n"
            "ERROR EngineDeadError: EngineCore encountered an issue. See stack trace (above) for the root cause.",
            "died with no error of its own",
        ),
        (
            "KeyError: 'rope'\nRuntimeError: Engine core initialization failed. See root cause above.",
            "KeyError: 'rope'",
        ),
    ],
)
def test_a_failed_start_is_explained(line, cause):
    assert cause in failure_cause(f"ModuleNotFoundError: No module named 'torchcodec'\n{line}\n", 1)


@pytest.mark.vllm
def test_the_true_settings_are_read_from_a_real_log(vllm):
    text = read_log(vllm.log)
    found = logged_settings(text).known()
    settings = json.loads(found.pop("engine_settings"))
    assert settings.items() >= {"enable_prefix_caching": "True", "cudagraph_mode": "NONE"}.items()
    assert found == {
        "attention_backend": "CPU_ATTN",
        "engine_version": "0.35.0",
        "kv_cache_tokens": 2**27 // (2 * 2 * 32 * 4),  # the pool over layers x (K, V) x head size x bytes
        "max_model_len": 2048,
        "max_num_seqs": 512,
        "max_num_batched_tokens": 2048,
        **dict.fromkeys(["tp", "pp", "dp", "gpu_count"], 1),
        **dict.fromkeys(["weight_dtype", "kv_dtype"], "fp32"),
        "random_weights": True,
    }
    start_up = text.partition("Application startup complete")[0]
    assert failure_cause(start_up, None) == "it stopped generating, and logged no error"
