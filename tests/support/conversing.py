"""Conversations on real vLLM, whose KV cache of 16,384 tokens holds about 20 of them."""

import pytest

from sweepfit import api
from tests.support.vllm_engine import cpu_vllm

TALK = {"turns": 4, "system_tokens": 128, "turn_tokens": 240, "output_tokens": 16, "think_s": 0.3}
BELOW_CLIFF, PAST_CLIFF = 8, 44  # users


@pytest.fixture(scope="module")
def small_vllm(tmp_path_factory):
    with cpu_vllm(tmp_path_factory.mktemp("small"), "--kv-cache-memory-bytes 8388608") as running:
        yield running


def converse(server, out, **settings):
    """The points of short levels. `max_duration_s` also bounds the warm-up."""
    return api.bench(url=server.url, out=out, **TALK | {"duration_s": 4, "max_duration_s": 6} | settings)
