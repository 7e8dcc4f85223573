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
    window_kv_heads: int = 0  # 0 is the same as the full layers'
    window_head_dim: int = 0
    kv_latent: int = 0  # MLA: the values cached for a token in a layer, in place of keys and values
    state_layers: int = 0  # linear attention and Mamba: a fixed state, whatever the context
    state_bytes: int = 0  # of one sequence, over all the state layers
    attention_params: int = 0  # the part of `params` in attention and state layers' projections
    vision_params: int = 0
    mtp_layers: int = 0
    weight_dtype: str = "bf16"
    weight_bits: float = 0.0  # 0 is the usual figure for weight_dtype
    quantized: str = "all"  # which layers' weights are in weight_dtype: all, mlp or experts
    note: str = ""  # what had to be assumed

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
        return self.params - self.expert_params - self.embedding_params * (2 - self.tied_embeddings)


FIGURES = {field.name: field for field in fields(ModelSpec)}
_FORMATS = {name.replace("_", ""): DTYPE_ALIASES.get(name, name) for name in (*BITS, *DTYPE_ALIASES)}


def weight_format(value: object) -> str:
    key = re.sub(r"[-_\s]", "", str(value).lower()).removeprefix("gguf")
    if key not in _FORMATS:
        raise InputError(f"weight_dtype takes one of {', '.join(BITS)}, not {shown(value)}.", "weight_dtype")
    return _FORMATS[key]


def with_precision(model: ModelSpec, weight_dtype: str | None) -> ModelSpec:
    if weight_dtype in (None, "", "auto"):
        return model
    dtype = weight_format(weight_dtype)
    if dtype == model.weight_dtype or (str(weight_dtype).lower() == "fp4" and model.weight_dtype == "mxfp4"):
        return model
    # Published 4-bit checkpoints of MLA models keep attention in 16 bits.
    quantized = "mlp" if model.kv_latent and dtype in ("nvfp4", "mxfp4") else "all"
    return replace(model, weight_dtype=dtype, weight_bits=0.0, quantized=quantized)
