from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfit.configs.accelerators import load_accelerator
from sweepfit.configs.models.lookup import load_model
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.model.attention import attention

H200 = load_accelerator("H200")
DENSE, SPARSE, CHUNKED, SHARING = (
    Deployment(load_model(name), H200) for name in ("DeepSeek-V3", "DeepSeek-V3.2", "llama-4-scout", "gemma-4-E4B-it")
)
# The bytes read for one token at a context of n, layer by layer.
READS = [
    (SPARSE, lambda n: 61 * (132 * n + 1152 * min(n, 2048))),
    (CHUNKED, lambda n: 4096 * (12 * n + 36 * (n % 8192))),
    (SHARING, lambda n: 7 * 4096 * n + 35 * 2048 * min(n, 512)),
]


@pytest.mark.slow
@given(st.sampled_from(READS), st.integers(1, 40_000), st.integers(1, 3000))
def test_the_bytes_read_are_the_mean_over_an_answers_tokens(reads, prompt, output):
    deployment, at = reads
    expected = sum(at(prompt + token + 0.5) for token in range(output)) / output
    work = attention(deployment, prompt, prompt - 1, prompt + output / 2)
    assert work.read_ms * 1e6 * H200.bandwidth_gb_s == pytest.approx(expected)
    assert work.shared_read_ms <= work.read_ms


def test_sparse_attention_pays_only_for_long_contexts():
    def ratios(tokens):
        sparse, dense = (attention(deployment, tokens, 0, tokens + 50) for deployment in (SPARSE, DENSE))
        return sparse.read_ms / dense.read_ms, sparse.decode_ms / dense.decode_ms, sparse.prefill_ms / dense.prefill_ms

    assert all(1 < ratio < 1.15 for ratio in ratios(1000))
    assert all(ratio < 0.2 for ratio in ratios(128_000))


def test_a_chunk_of_a_prompt_does_not_attend_to_the_one_before():
    local = replace(CHUNKED, model=replace(CHUNKED.model, window_layers=48))
    assert attention(local, 3 * 8192, 0, 25_000).prefill_ms == pytest.approx(
        3 * attention(local, 8192, 0, 9000).prefill_ms
    )


def test_version_1_calibrations_keep_dense_attention_and_whole_windows():
    for deployment, expected in ((SPARSE, 61 * 1284 * 20_000), (CHUNKED, 4096 * (12 * 20_000 + 36 * 8192))):
        work = attention(replace(deployment, model_version=1), 19_000, 0, 20_000)
        assert work.read_ms * 1e6 * H200.bandwidth_gb_s == pytest.approx(expected)
