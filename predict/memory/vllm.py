"""The bytes of a model's weights, cache and activations, and the ways in which vLLM can divide them."""

import math
from typing import NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.values import choice
from sweepfit.configs.models.spec import GGUF_BITS, ModelSpec

MAX_CONTEXT = 100_000_000
# Bytes for a cached value. q8_0 and q4_0 are llama.cpp's. fp8_ds_mla keeps a latent of 576 values in 656 bytes.
KV_BYTES = {
    "auto": 2, "bf16": 2, "fp16": 2, "bfloat16": 2, "float16": 2, "f16": 2, "fp32": 4, "fp8": 1, "fp8_e4m3": 1,
    "fp8_e5m2": 1, "int8": 1, "q8_0": 1.0625, "q4_0": 0.5625, "fp8_ds_mla": 656 / 576,
}  # fmt: skip


class Weights(NamedTuple):
    """Bytes of the whole model, over all ranks."""

    dense: float  # in the layers, and read at every step
    experts: float  # all the routed experts
    head: float  # the output matrix, read at every step
    embedding: float  # only looked up; 0 where the head serves as it
    vision: float

    @property
    def total(self) -> float:
        return sum(self)


class KvLayout(NamedTuple):
    """One rank's bytes of cache for one sequence, over all the layers."""

    full_per_token: float
    window_per_token: float
    window: int
    state: float

    def at(self, context: float) -> float:
        return self.full_per_token * context + self.window_per_token * min(context, self.window) + self.state

    def longest(self, room: float) -> float:
        """The longest context whose cache fits in `room` bytes."""
        if room < self.at(self.window):
            return max(0, room - self.state) / (self.full_per_token + self.window_per_token or math.inf)
        return self.window + (room - self.at(self.window)) / self.full_per_token if self.full_per_token else math.inf


def weight_bytes(model: ModelSpec) -> Weights:
    dtype, bits, unquantized = model.weight_dtype, model.bits, model.plain_params
    plain = 32.0 if dtype == "fp32" else 16.0
    head = table = model.embedding_bits or plain
    if dtype == "mxfp4_moe":
        plain, head, table, unquantized = 8.5, 8.5, 8.5, model.dense_params
    elif dtype in GGUF_BITS:
        plain, head, table = bits, max(bits, GGUF_BITS["q6_k"]), bits
    return Weights(
        dense=(unquantized * plain + (model.dense_params - unquantized) * bits) / 8,
        experts=model.expert_params * bits / 8,
        head=model.embedding_params * head / 8,
        embedding=(model.embedding_params * (not model.tied_embeddings) + model.layer_embedding_params) * table / 8,
        vision=0 if dtype in GGUF_BITS else model.vision_params * plain / 8,
    )


def kv_layout(model: ModelSpec, kv_dtype: str | None = "auto", tp: int = 1, *, paged: bool = False) -> KvLayout:
    """`paged` gives the room taken in vLLM's pool, which pads layers of two kinds to groups of equal size."""
    kind = choice("kv_dtype", kv_dtype or "auto", KV_BYTES)
    value = 4 if kind == "auto" and model.weight_dtype == "fp32" else KV_BYTES[kind]
    # Every rank keeps the whole latent of MLA, and at least one KV head otherwise.
    full = model.kv_latent or 2 * math.ceil(model.kv_heads / tp) * model.head_dim
    window = 2 * math.ceil((model.window_kv_heads or model.kv_heads) / tp) * (model.window_head_dim or model.head_dim)
    # Layers that share a cache are taken to be of each kind in proportion, as Gemma 4's are.
    owners = model.layers - model.kv_shared_layers
    counts = [math.ceil(count * owners / model.layers) for count in (model.full_layers, model.window_layers)]
    if paged and min(counts):
        group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
        counts = [math.ceil(count / group) * group for count in counts]
    full_per_token = counts[0] * full * value + index_bytes(model)
    return KvLayout(full_per_token, counts[1] * window * value, model.window, model.state_bytes / tp)


def index_bytes(model: ModelSpec) -> int:
    """Sparse attention's keys for a token: on every rank, in 8 bits whatever kv_dtype, with a 4-byte scale."""
    return min(model.index_layers, model.full_layers) * (model.index_dim + 4)


def check_parallel(model: ModelSpec, tp: int, pp: int = 1) -> None:
    if tp not in (sizes := tp_sizes(model)):
        raise InputError(
            f"tp must divide the {model.heads} attention heads of {model.name} and suit its {model.kv_heads} KV heads: "
            f"it takes {', '.join(map(str, sizes))}, not {tp}.",
            "tp",
        )
    if not 1 <= pp <= model.layers:
        raise InputError(f"pp takes 1 to {model.layers}, the layers of {model.name}, not {pp}.", "pp")


def tp_sizes(model: ModelSpec) -> list[int]:
    sizes = (tp for tp in range(1, model.heads + 1) if model.heads % tp == 0)
    return [tp for tp in sizes if model.kv_heads % tp == 0 or tp % model.kv_heads == 0]


def forward_bytes(model: ModelSpec, tokens: float, tp: int = 1) -> float:
    """The 16-bit tensors alive in one layer while it works on this many tokens."""
    in_use = model.dense_params + model.expert_params * model.experts_per_token / (model.experts or 1)
    mlp = max(in_use - model.attention_params, in_use / 2) / (model.layers * model.hidden)
    return 2 * tokens * (mlp / tp + 4 * model.hidden)
