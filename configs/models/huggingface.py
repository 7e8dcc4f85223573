"""Reads a Hugging Face config.json into figures, and refuses an architecture that they cannot describe."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from sweepfit.common.errors import InputError
from sweepfit.common.validation import Whole
from sweepfit.common.values import shown
from sweepfit.configs.figures import check_model
from sweepfit.configs.models.spec import DTYPE_ALIASES, ModelSpec

# What a family's code knows and its config.json may leave out. `mlp_matrices` is 2 where the MLP has no gate.
_TIED = {"tie_word_embeddings": True}
_UNGATED = {"mlp_matrices": 2}
_GEMMA = _TIED | {"head_dim": 256, "vocab_size": 256_000, "max_position_embeddings": 8192}
_GEMMA3 = _GEMMA | {
    "vocab_size": 262_208, "max_position_embeddings": 131_072, "num_attention_heads": 8, "num_key_value_heads": 4,
    "sliding_window": 4096, "sliding_window_pattern": 6,
}  # fmt: skip
_GATED_ATTENTION = {"attn_output_gate": True}
FAMILIES: dict[str, Mapping[str, Any]] = {
    **dict.fromkeys(("gpt2", "gpt_bigcode", "bloom", "opt", "starcoder2", "falcon"), _TIED | _UNGATED),
    **dict.fromkeys(("gpt_neox", "gptj", "phi", "nemotron", "nemotron_h", "apertus", "arcee"), _UNGATED),
    **dict.fromkeys(("cohere", "smollm3", "ernie4_5", "ernie4_5_moe", "gemma4"), _TIED),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "afmoe"), _GATED_ATTENTION),
    "qwen3_next": _GATED_ATTENTION | {"full_attention_interval": 4},
    "qwen3": {"head_dim": 128},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3": _GEMMA3,
    "cohere2": _TIED | {"sliding_window_pattern": 4},
    "gpt_oss": {"sliding_window_pattern": 2},
    "llama4": {"n_shared_experts": 1, "sliding_window_pattern": 4},
    "hunyuan_v1_moe": {"n_shared_experts": 1},
}
_PLAIN_FAMILIES = re.compile(
    "llama|mistral|ministral3?|mixtral|qwen[23](_5_vl|_vl)?(_moe)?|phi3|phimoe|olmo[23e]?|granite(moe(shared|hybrid)?)?"
    "|deepseek_v(2|3|32)|kimi_(k2|linear)|(chat)?glm4?|glm4v?_moe(_lite)?|glm_moe_dsa|minimax_m2|internlm[23]|exaone4"
    "|seed_oss|dots1"
)
# In a family that has not been checked, any other sign of experts, state or a window may mean something else.
_UNUSUAL = re.compile("expert|moe|mamba|ssm|linear_|conv|state_size|lru|rwkv|window|kv_channels")
_USUAL = re.compile(
    "(num_(local_|shared_)?|n_(routed|shared)_)experts|num_experts_per_tok|(moe|shared_expert)_intermediate_size"
    "|moe_layer_freq|(use_)?sliding_window(_pattern)?|max_window_layers"
)
# Settings that change the cache or the weights in a way that the figures have no place for.
_UNKNOWN_PARTS = re.compile(
    "block_configs|cross_attention_layers|num_kv_shared_layers|hidden_size_per_layer_input|is_encoder_decoder"
    "|attn_layer_(period|indices)|attn_type_list|mamba_d_ssm|(ffn|attn)_config|compress_rat(io|e)s"
    "|zero_expert_num|moe_latent_size|use_cla|hybrid_layer_pattern|layer_group_size|full_attn_idxs|attention_layers"
)
_LAYER_KINDS = {
    "full_attention": "full", "attention": "full", "*": "full", "sliding_attention": "window",
    "chunked_attention": "window", "linear_attention": "state", "mamba": "state", "M": "state",
    "deepseek_sparse_attention": "full", "indexed_attention": "full", "mlp": "mlp", "-": "mlp", "moe": "moe",
    "E": "moe",
}  # fmt: skip
_TEXT_MODEL = ("text_config", "llm_config", "language_config")  # inside a multimodal config
_HIDDEN = ("hidden_size", "n_embd", "d_model", "n_embed", "embed_dim")
_LAYERS = ("num_hidden_layers", "n_layer", "num_layers", "depth")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
_WIDTH = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
_SIZE: TypeAdapter[int] = TypeAdapter(Annotated[Whole, Field(ge=1, le=10**8)])
MAX_LAYERS = 1000


class _Config(dict[str, Any]):
    def size(self, *names: str, default: int | None = 0) -> int:
        """The first of these settings that is set. With no default, one must be."""
        for name in filter(self.get, names):
            try:
                return _SIZE.validate_python(self[name])
            except ValidationError:
                raise InputError(f"its {name} is {shown(self[name])}, and no whole number from 1 to 10^8.") from None
        if default is None:
            raise InputError(f"it has no {names[0]}.")
        return default


def parse_config(config: object, name: str) -> ModelSpec:
    try:
        if not isinstance(config, dict):
            raise InputError("it is not a JSON object.")
        model = _model(config, name[:500])
        check_model(model)
    except (TypeError, AttributeError, ValueError, ArithmeticError) as error:
        reason = error if isinstance(error, InputError) else "a setting has the wrong type."
        raise InputError(
            f"cannot describe {name}: {reason} Give its figures instead, such as "
            "'params=8B,layers=32,kv_heads=8,head_dim=128'.",
            "model",
        ) from error
    return model


def _model(whole_config: dict[str, Any], name: str) -> ModelSpec:
    """Starts from the embeddings. Attention and the MLPs then add their parameters."""
    nested: dict[str, Any] = next((whole_config[key] for key in _TEXT_MODEL if whole_config.get(key)), {})
    given = whole_config | {key: value for key, value in nested.items() if value is not None}
    family = str(given.get("model_type") or "").strip().lower().removesuffix("_text")
    config = _Config({**FAMILIES.get(family, {}), **given})
    known = family in FAMILIES or bool(_PLAIN_FAMILIES.fullmatch(family))
    _refuse_unknown_parts(config, known)
    notes = [] if known else [f"The architecture {shown(family)} is new to sweepfit, and was read as Llama-like."]
    if config.get("index_topk"):
        notes.append("Sparse attention is timed as full attention, so long contexts will be faster than predicted.")

    hidden, vocab = config.size(*_HIDDEN, default=None), config.size("vocab_size", "padded_vocab_size", default=None)
    kinds = _layer_kinds(config)
    heads = config.size("num_attention_heads", "n_head", default=None)
    one_kv_head = config.get("multi_query") and not config.get("new_decoder_architecture")
    tied = bool(config.get("tie_word_embeddings"))
    embeddings = vocab * hidden * (1 if tied else 2)
    model = ModelSpec(
        name=name,
        params=embeddings,
        active_params=embeddings,
        layers=sum(kind in ("full", "window", "state") for kind in kinds),
        hidden=hidden,
        heads=heads,
        kv_heads=1 if one_kv_head else config.size(*_KV_HEADS, default=heads),
        head_dim=config.size("head_dim", "attention_head_dim", "kv_channels", default=hidden // heads),
        vocab=vocab,
        tied_embeddings=tied,
        max_context=_max_context(config),
        rope_positions=_rope_positions(config),
        window_layers=kinds.count("window"),
        window=config.size("sliding_window", "attention_chunk_size", default=None) if "window" in kinds else 0,
        state_layers=kinds.count("state"),
        vision_params=_vision_params(_Config(whole_config.get("vision_config") or {})),
        mtp_layers=config.size("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"),
        note=" ".join(notes),
    )
    model = _with_attention(model, config)
    model = _with_mlps(model, config, kinds, family)
    return _with_format(model, config, len(kinds))


def _plus(model: ModelSpec, params: int, active_params: int) -> ModelSpec:
    return replace(model, params=model.params + params, active_params=model.active_params + active_params)


def _refuse_unknown_parts(config: _Config, known: bool) -> None:
    classes = " ".join(config.get("architectures") or ["CausalLM"])
    if not known and not re.search("CausalLM|ConditionalGeneration|LMHead|ChatModel|ChatGLM", classes):
        raise InputError(f"{shown(classes)} does not generate text.")
    for key, value in config.items():
        unusual = not known and _UNUSUAL.search(key) and not _USUAL.fullmatch(key)
        uneven = key == "per_layer_config" and not str(config.get("model_type")).startswith("gemma4")
        if value and (_UNKNOWN_PARTS.fullmatch(key) or unusual or uneven):
            raise InputError(f"sweepfit does not know what {shown(key)} does to this architecture.")
    activation = config.get("hidden_act") or config.get("activation_function") or "silu"
    if not known and activation not in ("silu", "swish", "swiglu"):
        raise InputError(f"sweepfit cannot tell whether its {shown(activation)} MLP has two matrices or three.")


def _max_context(config: _Config) -> int:
    trained = config.size("max_position_embeddings", "n_positions", "seq_length", "model_max_length")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if "yarn" in (rope.get("rope_type"), rope.get("type")):
        return max(trained, int(rope.get("original_max_position_embeddings", trained) * (rope.get("factor") or 1)))
    return trained


def _rope_positions(config: _Config) -> int:
    """With linear scaling, vLLM tabulates the factor times the context: half a GiB for Gemma 3."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = rope.get("full_attention") or rope
    return int(_max_context(config) * rope.get("factor", 1)) if rope.get("rope_type") == "linear" else 0


def _layer_kinds(config: _Config) -> list[str]:
    """Each layer's kind: full, window or state. Nemotron-H also has layers that are only an mlp or a moe."""
    listed = config.get("hybrid_override_pattern") or config.get("layer_types") or config.get("layers_block_type")
    if listed:
        for kind in set(listed) - _LAYER_KINDS.keys():
            raise InputError(f"sweepfit does not know layers of type {shown(kind)}.")
        return [_LAYER_KINDS[kind] for kind in listed]
    layers = range(config.size(*_LAYERS, default=None))
    if len(layers) > MAX_LAYERS:
        raise InputError(f"its num_hidden_layers is over {MAX_LAYERS:,}.")
    if linear := config.get("linear_attn_config"):
        return ["full" if layer + 1 in linear.get("full_attn_layers") else "state" for layer in layers]
    if interval := config.size("full_attention_interval"):
        return ["state" if (layer + 1) % interval else "full" for layer in layers]
    window = config.size("sliding_window", "attention_chunk_size")
    if not window or config.get("use_sliding_window") is False or window >= (_max_context(config) or window + 1):
        return ["full" for _ in layers]
    if every := config.size("sliding_window_pattern", "_sliding_window_pattern"):
        return ["window" if (layer + 1) % every else "full" for layer in layers]
    return ["window" if layer >= config.size("max_window_layers") else "full" for layer in layers]


def _with_attention(model: ModelSpec, config: _Config) -> ModelSpec:
    hidden, heads = model.hidden, model.heads
    # Queries, the output and any gate project to every head; keys and values to the KV heads.
    query_sized = 3 if config.get("attn_output_gate") else 2
    in_full = in_window = hidden * model.head_dim * (query_sized * heads + 2 * model.kv_heads)
    of_full = _Config(next(iter((config.get("per_layer_config") or {}).values()), {}))
    if config.get("kv_lora_rank"):
        in_full, head_dim, kv_latent = _latent_attention(config, hidden, heads)
        model = replace(model, head_dim=head_dim, kv_latent=kv_latent)
    elif head_dim := config.size("global_head_dim", default=of_full.size("head_dim")):
        # Gemma 4's full layers have fewer and wider KV heads, whose keys may serve as values.
        keys_are_values = config.get("attention_k_eq_v")
        stated = config.size("num_global_key_value_heads") if keys_are_values else 0
        kv_heads = of_full.size("num_key_value_heads") or stated or model.kv_heads
        in_full = hidden * head_dim * (2 * heads + (1 if keys_are_values else 2) * kv_heads)
        model = replace(model, window_kv_heads=model.kv_heads, window_head_dim=model.head_dim)
        model = replace(model, kv_heads=kv_heads, head_dim=head_dim)
    in_state, state_bytes = _state_layer(config, hidden) if model.state_layers else (0, 0)
    params = model.full_layers * in_full + model.window_layers * in_window + model.state_layers * in_state
    return replace(_plus(model, params, params), attention_params=params, state_bytes=model.state_layers * state_bytes)


def _latent_attention(config: _Config, hidden: int, heads: int) -> tuple[int, int, int]:
    """An MLA layer's parameters, its query heads' size, and the values that it caches for a token."""
    names = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    rank, plain, rope, value = (config.size(name, default=None) for name in names)
    query_rank, index = config.size("q_lora_rank"), config.size("index_head_dim")
    query = query_rank * (hidden + heads * (plain + rope)) or hidden * heads * (plain + rope)
    # Down to the latent, up from it to each head's keys and values, and the output.
    params = query + hidden * (rank + rope) + rank * heads * (plain + value) + heads * value * hidden
    params += index * (query_rank * config.size("index_n_heads") + hidden)
    # Sparse attention's indexer caches its key in 8 bits, with a scale.
    return params, plain + rope, rank + rope + (index // 2 + 2 if index else 0)


def _state_layer(config: _Config, hidden: int) -> tuple[int, int]:
    """A gated delta net's or a Mamba-2 layer's parameters, and the bytes of its state."""
    delta = _Config(config.get("linear_attn_config") or {})
    if heads := delta.size("num_heads") or config.size("linear_num_heads"):
        # Kimi's delta attention: low-rank gates, and a state that is always in 32 bits.
        size = delta.size("head_dim") or config.size("linear_head_dim", default=None)
        return (4 * hidden + 2 * size) * heads * size + 2 * hidden * size, heads * size * (4 * size + 18)
    if config.get("linear_num_value_heads"):
        heads, key_dim = config.size("linear_num_value_heads"), config.size("linear_key_head_dim", default=None)
        inner = heads * config.size("linear_value_head_dim", default=None)
        mixed = inner + 2 * config.size("linear_num_key_heads", default=None) * key_dim
    else:
        heads = config.size("mamba_num_heads", "mamba_n_heads", default=None)
        key_dim = config.size("ssm_state_size", "mamba_d_state", default=None)
        inner = config.size("mamba_expand") * hidden or heads * config.size("mamba_head_dim", default=None)
        mixed = inner + 2 * config.size("n_groups", "mamba_n_groups", default=1) * key_dim
    kernel = config.size("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv", default=4)
    value_bytes = 4 if "float32" in (config.get("mamba_ssm_dtype"), config.get("mamba_ssm_cache_dtype")) else 2
    return hidden * (mixed + 2 * inner + 2 * heads), inner * key_dim * value_bytes + mixed * (kernel - 1) * 2


def _with_mlps(model: ModelSpec, config: _Config, kinds: list[str], family: str) -> ModelSpec:
    for_width = config.size("mlp_matrices", default=3) * model.hidden  # an MLP's parameters, over its width
    usual = 4 * model.hidden if config.get("mlp_matrices") == 2 else None
    experts = config.size("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    moe_layers = _moe_layers(config, kinds) if experts else 0
    dense_layers = kinds.count("mlp") if family == "nemotron_h" else len(kinds) - moe_layers
    if config.get("enable_moe_block"):
        dense_layers = len(kinds)  # Gemma 4 keeps its dense MLP beside the experts
    names = ("intermediate_size_mlp", "shared_intermediate_size")
    dense = dense_layers and dense_layers * for_width * (config.size(*names) or config.size(*_WIDTH, default=usual))
    if not moe_layers:
        return _plus(model, dense, dense)
    in_use = ("num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")
    per_token = min(experts, config.size(*in_use, default=None))
    width = config.size("moe_intermediate_size", "expert_intermediate_size", *_WIDTH, default=None)
    shared = config.size(
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        default=width * config.size("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
    )
    always = dense + moe_layers * (for_width * shared + model.hidden * experts)  # with shared experts and routers
    expert = moe_layers * for_width * width  # one in every MoE layer
    model = _plus(model, always + experts * expert, always + per_token * expert)
    return replace(model, experts=experts, experts_per_token=per_token) if per_token < experts else model


def _moe_layers(config: _Config, kinds: list[str]) -> int:
    if "moe" in kinds or "mlp" in kinds:
        return kinds.count("moe")
    if listed := config.get("mlp_layer_types"):
        return sum(kind == "sparse" for kind in listed)
    first = config.size("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", default=1)
    dense = config.get("mlp_only_layers") or ()
    return sum((layer + 1) % step == 0 and layer not in dense for layer in range(first, len(kinds)))


def _vision_params(vision: _Config) -> int:
    """The tower's transformer. Its projector is small, and left out."""
    hidden = vision.size("embed_dim", *_HIDDEN)
    matrices = 3 if vision.get("hidden_act") == "silu" else 2
    return vision.size(*_LAYERS) * hidden * (4 * hidden + matrices * vision.size(*_WIDTH, default=4 * hidden))


def _with_format(model: ModelSpec, config: _Config, layers: int) -> ModelSpec:
    scheme = config.get("quantization_config") or config.get("compression_config")
    if not scheme:
        # vLLM serves a float32 checkpoint in 16 bits, unless told otherwise.
        is_fp16 = "float16" in (config.get("dtype"), config.get("torch_dtype"))
        return replace(model, weight_dtype="fp16" if is_fp16 else "bf16")
    dtype, bits = _quantized_format(scheme)
    lists = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "exclude", "dynamic")
    skipped = [name for key in lists for name in scheme.get(key) or () if not re.search(r"vis(ion|ual)|^mtp|^\+", name)]

    def skips(part: str) -> bool:
        names = [name for name in skipped if re.search(part, name)]
        numbers = [re.search(r"layers\.(\d+)", name) for name in names]
        return None in numbers or 2 * len({match[1] for match in numbers if match}) > layers

    quantized = "all"
    if skips(r"(self_attn|linear_attn)(\W*$|\W+(o_proj|out_proj))"):
        dense_too = dtype == "mxfp4" and config.get("model_type") == "gpt_oss"
        only_experts = model.experts and (dense_too or skips(r"shared_experts?(\W*$|\W+\w+_proj)"))
        quantized = "experts" if only_experts else "mlp"
    return replace(model, weight_dtype=dtype, weight_bits=float(bits), quantized=quantized)


def _quantized_format(scheme: dict[str, Any]) -> tuple[str, float]:
    """The format, and its bits for a weight where the group size decides them."""
    method = str(scheme.get("quant_algo") or scheme.get("quant_method") or "").lower()
    formats = {_group_format(group.get("weights")) for group in (scheme.get("config_groups") or {}).values()}
    if quark := (scheme.get("global_quant_config") or {}).get("weight"):
        method = {"fp4": "mxfp4"}.get(quark.get("dtype"), str(quark.get("dtype")))
    if method in ("awq", "gptq", "auto-round"):
        weights = {"num_bits": scheme.get("bits"), "group_size": scheme.get("group_size"), "symmetric": False}
        return _group_format(weights)
    if method == "bitsandbytes":
        double = scheme.get("bnb_4bit_use_double_quant")
        return ("int4", 4.127 if double else 4.5) if scheme.get("load_in_4bit") else ("int8", 0)
    if (dtype := DTYPE_ALIASES.get(method, method).removeprefix("fbgemm_")) in ("fp8", "nvfp4", "mxfp4"):
        return dtype, 0
    if len(formats) == 1:
        return formats.pop()
    raise InputError(f"its quantisation, {shown(method)}, is mixed or unknown to sweepfit.")


def _group_format(weights: Mapping[str, Any]) -> tuple[str, float]:
    bits, group = _Config(weights).size("num_bits", default=None), max(0, weights.get("group_size") or 0)
    if not 2 <= bits <= 8:
        raise InputError(f"it is quantised to {bits} bits, and sweepfit knows 2 to 8.")
    if weights.get("type") == "float":
        return "fp8" if bits == 8 else "mxfp4" if group == 32 else "nvfp4", 0
    for_group = 16 + (0 if weights.get("symmetric", True) else bits)  # a scale, and perhaps a zero point
    return "int8" if bits > 4 else "int4", round(bits + (for_group / group if group else 0), 3)
