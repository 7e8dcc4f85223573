"""The work of attention for one request, at the speeds on the data sheet."""

from typing import NamedTuple

from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.vllm import kv_layout


class Attention(NamedTuple):
    read_ms: float  # the cache, for one decoded token
    shared_read_ms: float  # the part of that which is a common prefix
    decode_ms: float  # the arithmetic, for one decoded token
    prefill_ms: float  # and for the uncached part of the prompt


def attention(deployment: Deployment, prompt: float, cached: float, context: float) -> Attention:
    """On one rank. Lengths are in tokens, and `context` is that of a sequence while it decodes."""
    model, layout = deployment.model, kv_layout(deployment.model, deployment.kv_dtype, deployment.tp)
    ms_per_byte, ms_per_flop = 1e-6 / deployment.gpu.bandwidth_gb_s, 1e-9 / deployment.gpu.tflops
    # A query-key pair takes 4 FLOPs in each head and dimension: 2 for its score, and 2 to add its value.
    pair_ms = 4 * model.heads / deployment.tp * ms_per_flop
    full_ms = pair_ms * model.full_layers
    window_ms = pair_ms * model.window_layers * (model.window_head_dim or model.head_dim)
    # MLA decodes in the latent space, and expands it for prefill. The first n tokens make n^2 / 2 causal pairs.
    decode_ms = full_ms * (model.kv_latent or model.head_dim) * context + window_ms * min(context, model.window)
    prefill_ms = full_ms * model.head_dim * (prompt**2 - cached**2) / 2
    prefill_ms += window_ms * (_window_pairs(prompt, model.window) - _window_pairs(cached, model.window))
    read_bytes = layout.at(context) + layout.state  # a linear layer's state is written back as well as read
    return Attention(read_bytes * ms_per_byte, cached * layout.full_per_token * ms_per_byte, decode_ms, prefill_ms)


def _window_pairs(tokens: float, window: int) -> float:
    """Query-key pairs among the first `tokens`, each of which looks back over at most `window`."""
    return min(tokens, window) ** 2 / 2 + max(tokens - window, 0) * window
