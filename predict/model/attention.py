"""The work of attention for one request, at the speeds on the data sheet."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.vllm import index_bytes, kv_layout


class Attention(NamedTuple):
    read_ms: float  # the cache, for one decoded token
    shared_read_ms: float  # the part of that which is a common prefix
    decode_ms: float  # the arithmetic, for one decoded token
    prefill_ms: float  # and for the uncached part of the prompt


def attention(deployment: Deployment, prompt: float, cached: float, context: float) -> Attention:
    """On one rank. Lengths are in tokens, and `context` is that of a sequence while it decodes."""
    model, gpu, current = deployment.model, deployment.gpu, deployment.model_version > 1
    if not current and (model.index_topk or model.chunked):
        # Version 1 timed chunks as windows, and sparse attention as dense, with the indexer's key in the latent.
        latent = model.kv_latent + (model.index_dim // 2 + 2) * bool(model.index_topk)
        model = replace(model, kv_latent=latent, index_layers=0, index_topk=0, chunked=False)
    layout, index = kv_layout(model, deployment.kv_dtype, deployment.tp), index_bytes(model)
    window_pairs = _chunk_pairs if model.chunked else _window_pairs
    # The tokens that a decoded one attends to, in a full layer and in a window layer.
    picked = _mean_reach(_window_pairs, model.index_topk, prompt, context) if model.index_topk else context
    near = _mean_reach(window_pairs, model.window, prompt, context) if current else min(context, model.window)

    # A layer that shares another's cache reads it again. A linear layer's state is written back as well as read.
    readers = model.layers / (model.layers - model.kv_shared_layers)
    full_bytes, window_bytes = (layout.full_per_token - index) * readers, layout.window_per_token * readers
    read_bytes = index * context + full_bytes * picked + window_bytes * near + 2 * layout.state
    shared_bytes = index * cached + full_bytes * min(cached, picked)

    # A query-key pair takes 4 FLOPs in each head and dimension: 2 for its score, and 2 to add its value.
    pair_ms = 4 * model.heads / deployment.tp * 1e-9 / gpu.tflops
    full_ms = pair_ms * model.full_layers
    window_ms = pair_ms * model.window_layers * (model.window_head_dim or model.head_dim)
    # The indexer only scores, in 8 bits, but it scores every pair, and on every rank.
    index_ms = 2 * model.index_layers * model.index_heads * model.index_dim * 1e-9 / (gpu.tflops_fp8 or gpu.tflops)
    # MLA decodes in the latent space, and expands it for prefill. The first n tokens make n^2 / 2 causal pairs.
    latent_ms, pairs = full_ms * (model.kv_latent or model.head_dim), (prompt**2 - cached**2) / 2
    decode_ms = index_ms * context + latent_ms * picked + window_ms * near
    prefill_ms = full_ms * model.head_dim * pairs
    if topk := model.index_topk:
        # Sparse prefill stays in the latent space, which costs more for a pair: short prompts use the dense kernel.
        prefill_ms = min(prefill_ms, latent_ms * (_window_pairs(prompt, topk) - _window_pairs(cached, topk)))
    prefill_ms += index_ms * pairs
    prefill_ms += window_ms * (window_pairs(prompt, model.window) - window_pairs(cached, model.window))
    ms_per_byte = 1e-6 / gpu.bandwidth_gb_s
    return Attention(read_bytes * ms_per_byte, shared_bytes * ms_per_byte, decode_ms, prefill_ms)


def _window_pairs(tokens: float, window: int) -> float:
    """Query-key pairs among the first `tokens`, each of which looks back over at most `window`."""
    return min(tokens, window) ** 2 / 2 + max(tokens - window, 0) * window


def _chunk_pairs(tokens: float, chunk: int) -> float:
    """Likewise, where each looks back to the start of its chunk."""
    whole, rest = divmod(tokens, chunk or 1)
    return (whole * chunk**2 + rest**2) / 2


def _mean_reach(pairs: Callable[[float, int], float], limit: int, prompt: float, context: float) -> float:
    """The pairs that an answer adds, over its tokens. `context` is its midpoint."""
    output = max(2 * (context - prompt), 1)
    return (pairs(prompt + output, limit) - pairs(prompt, limit)) / output
