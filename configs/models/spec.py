"""The figures of a model that decide its memory and speed, and the formats that its weights come in."""

import re
from dataclasses import dataclass, fields, replace

from sweepfit.common.errors import InputError
from sweepfit.common.values import shown

# Bits for each quantised weight, scales and zero points included.
WEIGHT_BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "int4": 4.156, "nvfp4": 4.5, "mxfp4": 4.25}
# llama.cpp's formats mix tensor types, so these are means over a model's layers.
GGUF_BITS = {
    "q8_0": 8.5, "q6_k": 6.5625, "q5_k_m": 5.66, "q5_k_s": 5.5, "q5_1": 6, "q5_0": 5.5, "q4_k_m": 4.8, "q4_k_s": 4.54,
    "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5, "iq4_xs": 4.28, "q3_k_l": 4.2, "q3_k_m": 3.85, "q3_k_s": 3.44,
    "iq3_m": 3.58, "q2_k": 2.95, "iq2_m": 2.7, "mxfp4_moe": 4.25,
    # Unsloth's dynamic formats, whose names begin with UD
    "q8_k_xl": 9.65, "q6_k_xl": 7.1, "q5_k_xl": 5.7, "q4_k_xl": 4.85, "q3_k_xl": 3.95, "q2_k_xl": 3.05,
    "iq3_xxs": 3.1, "iq2_xxs": 2.15, "iq1_m": 1.9, "iq1_s": 1.8,
}  # fmt: skip
BITS: dict[str, float] = {**WEIGHT_BITS, **GGUF_BITS}
DTYPE_ALIASES = {
    "float32": "fp32", "f32": "fp32", "bfloat16": "bf16", "float16": "fp16", "f16": "fp16", "half": "fp16",
    "fp8_e4m3": "fp8", "fp8_dynamic": "fp8", "fp8_block": "fp8", "w8a8": "int8", "w8a16": "int8", "gptq_int8": "int8",
    "awq": "int4", "awq_int4": "int4", "awq_marlin": "int4", "gptq": "int4", "gptq_int4": "int4",
    "gptq_marlin": "int4", "w4a16": "int4", "fp4": "nvfp4", "modelopt_fp4": "nvfp4", "float8": "fp8", "e4m3": "fp8",
    # llama.cpp's usual format for each width
    "q2": "q2_k", "q3": "q3_k_m", "q3_k": "q3_k_m", "q4": "q4_k_m", "q4_k": "q4_k_m", "q5": "q5_k_m", "q5_k": "q5_k_m",
    "q6": "q6_k", "q8": "q8_0",
}  # fmt: skip


@dataclass(frozen=True)
class ModelSpec:
    """A decoder-only language model. Layers that are neither window nor state layers attend to the full context."""

    name: str
    params: int  # stored, for text alone: no vision tower, no MTP layers
    active_params: int  # used by one token, embeddings included
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied_embeddings: bool = False
    max_context: int = 0  # 0 is unknown
    rope_positions: int = 0  # in the table of rotations, where that is more than max_context
    experts: int = 0
    experts_per_token: int = 0
    window_layers: int = 0  # sliding or chunked attention
    window: int = 0
    chunked: bool = False  # a window layer sees back to the start of its chunk, and not a whole window
    window_kv_heads: int = 0  # 0 is the same as the full layers'
    window_head_dim: int = 0
    kv_latent: int = 0  # MLA: the values cached for a token in a layer, in place of keys and values
    kv_shared_layers: int = 0  # the last ones, which read an earlier layer's cache and keep none
    index_layers: int = 0  # sparse attention: those with an indexer, which picks the tokens to attend to
    index_heads: int = 0
    index_dim: int = 0
    index_topk: int = 0  # the tokens that it picks
    state_layers: int = 0  # linear attention and Mamba: a fixed state, whatever the context
    state_bytes: int = 0  # of one sequence, over all the state layers
    attention_params: int = 0  # the part of `params` in attention and state layers' projections
    layer_embedding_params: int = 0  # the part of `params` in per-layer embeddings, which are only looked up
    vision_params: int = 0
    mtp_layers: int = 0
    weight_dtype: str = "bf16"
    weight_bits: float = 0.0  # 0 is the usual figure for weight_dtype
    quantized: str = "all"  # which layers' weights are in weight_dtype: all, mlp or experts
    dense_bits: float = 0.0  # the mean outside the routed experts, where `quantized` is too coarse to give it
    embedding_bits: float = 0.0  # of the embeddings and the head; 0 is usual for weight_dtype
    note: str = ""  # what had to be assumed

    def __hash__(self) -> int:
        return hash((self.name, self.params, self.weight_dtype))  # all the fields would slow a search

    @property
    def full_layers(self) -> int:
        return self.layers - self.window_layers - self.state_layers

    @property
    def embedding_params(self) -> int:
        """Of one table. The output head is a second one, unless they are tied."""
        return self.vocab * self.hidden

    @property
    def expert_params(self) -> float:
        """In the routed experts, all of them."""
        return (self.params - self.active_params) / (1 - self.experts_per_token / self.experts) if self.experts else 0

    @property
    def dense_params(self) -> float:
        """In the layers, and used by every token: attention, dense MLPs, shared experts and routers."""
        tables = self.embedding_params * (2 - self.tied_embeddings) + self.layer_embedding_params
        return self.params - self.expert_params - tables

    @property
    def bits(self) -> float:
        """For a quantised weight."""
        return self.weight_bits or BITS[self.weight_dtype]

    @property
    def plain_params(self) -> float:
        """Of the dense parameters, those that stay in 16 bits. Mixed precision counts as a blend of 16 and `bits`."""
        if self.dense_bits and self.bits < 16:
            return self.dense_params * (self.dense_bits - self.bits) / (16 - self.bits)
        attention = min(self.attention_params, self.dense_params)
        return {"all": 0, "mlp": attention, "experts": self.dense_params}[self.quantized]

    @property
    def mean_dense_bits(self) -> float:
        return self.bits + max(16 - self.bits, 0) * self.plain_params / self.dense_params


FIGURES = {field.name: field for field in fields(ModelSpec)}
_FORMATS = {name.replace("_", ""): DTYPE_ALIASES.get(name, name) for name in (*BITS, *DTYPE_ALIASES)}


def weight_format(value: object) -> str:
    key = re.sub(r"[-_\s]", "", str(value).lower()).removeprefix("gguf").removeprefix("ud")
    if key not in _FORMATS:
        raise InputError(f"weight_dtype takes one of {', '.join(BITS)}, not {shown(value)}.", "weight_dtype")
    return _FORMATS[key]


def with_precision(model: ModelSpec, weight_dtype: str | None) -> ModelSpec:
    if weight_dtype in (None, "", "auto"):
        return model
    dtype = weight_format(weight_dtype)
    if dtype == model.weight_dtype or (str(weight_dtype).lower() == "fp4" and model.weight_dtype == "mxfp4"):
        return model
    model = replace(model, weight_dtype=dtype, weight_bits=0.0, quantized="all", dense_bits=0.0, embedding_bits=0.0)
    # Published 4-bit checkpoints of MLA models, and of Qwen's hybrids, keep attention in 16 bits.
    but_attention = replace(model, quantized="mlp")
    if model.kv_latent and dtype in ("nvfp4", "mxfp4"):
        return but_attention
    if model.state_layers and "qwen" in model.name.lower() and dtype in ("nvfp4", "mxfp4", "int4"):
        return replace(model, dense_bits=round(but_attention.mean_dense_bits, 3))
    return model
