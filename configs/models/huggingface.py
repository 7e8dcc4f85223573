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
from sweepfit.configs.models.quantization import Block, with_quantization
from sweepfit.configs.models.spec import ModelSpec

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
    **dict.fromkeys(("gpt_neox", "gptj", "phi", "nemotron", "apertus", "arcee"), _UNGATED),
    "nemotron_h": _UNGATED | {"mamba_ssm_cache_dtype": "float32"},
    **dict.fromkeys(("cohere", "smollm3", "ernie4_5", "ernie4_5_moe", "gemma4"), _TIED),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "afmoe"), _GATED_ATTENTION),
    "qwen3_next": _GATED_ATTENTION | {"full_attention_interval": 4, "num_nextn_predict_layers": 1},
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
_UNUSUAL = re.compile("expert|moe|mamba|ssm|linear_|conv|state_size|lru|rwkv|window|kv_channels|kv_shared|per_layer")
_USUAL = re.compile(
    "(num_(local_|shared_)?|n_(routed|shared)_)experts|num_experts_per_tok|(moe|shared_expert)_intermediate_size"
    "|moe_layer_freq|(use_)?sliding_window(_pattern)?|max_window_layers"
)
# Settings that change the cache or the weights in a way that the figures have no place for.
_UNKNOWN_PARTS = re.compile(
    "block_configs|cross_attention_layers|altup_num_inputs|is_encoder_decoder"
    "|attn_layer_(period|indices)|attn_type_list|mamba_d_ssm|(ffn|attn)_config|compress_rat(io|e)s"
    "|zero_expert_num|use_cla|hybrid_layer_pattern|layer_group_size|full_attn_idxs|attention_layers"
)
# Those that change them by less, or not in every engine. The first group is the model's, the second its quantisation's.
_NOT_APPLIED = ("audio_config", "dual_chunk_attention_config", "sparse_attention_config")
_NOT_APPLIED_IN_SCHEME = ("sparsity_config", "transform_config", "layer_quant_config", "lm_head")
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
_SHARED_WIDTH = ("shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size")
_EXPERTS_PER_TOKEN = (
    "num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk",
)  # fmt: skip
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
    scheme = config.get("quantization") or config.get("quantization_config") or config.get("compression_config") or {}
    notes += _not_applied(config, scheme)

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
        chunked="window" in kinds and not config.get("sliding_window"),
        kv_shared_layers=config.size("num_kv_shared_layers"),
        state_layers=kinds.count("state"),
        vision_params=_vision_params(_Config(whole_config.get("vision_config") or {})),
        mtp_layers=config.size("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"),
        note=" ".join(notes),
    )
    model, attention = _with_attention(model, config, kinds)
    model, mlps = _with_mlps(model, config, kinds, family)
    if width := len(kinds) * config.size("hidden_size_per_layer_input"):
        # Gemma 4's second table, with a projection from the first, and a gate and a projection in each layer.
        table = width * config.size("vocab_size_per_layer_input", default=vocab)
        params = table + 3 * hidden * width
        model = replace(_plus(model, params, params), layer_embedding_params=table)
    if scheme:
        return with_quantization(model, scheme, attention + mlps)
    # vLLM serves a float32 checkpoint in 16 bits, unless told otherwise.
    is_fp16 = "float16" in (config.get("dtype"), config.get("torch_dtype"))
    return replace(model, weight_dtype="fp16" if is_fp16 else "bf16")


def _not_applied(config: _Config, scheme: Mapping[str, Any]) -> list[str]:
    names = [*filter(config.get, _NOT_APPLIED), *filter(scheme.get, _NOT_APPLIED_IN_SCHEME)]
    notes = [f"Not counted in its size or speed: the config's {', '.join(names)}."] if names else []
    if scheme.get("kv_cache_scheme") or scheme.get("kv_cache_quant_algo"):
        notes.append("The checkpoint asks for a quantised KV cache, which is counted only if kv_dtype says so.")
    return notes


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
        if len(listed) > MAX_LAYERS:
            raise InputError(f"it lists over {MAX_LAYERS:,} layers.")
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


def _with_attention(model: ModelSpec, config: _Config, kinds: list[str]) -> tuple[ModelSpec, list[Block]]:
    hidden, heads = model.hidden, model.heads
    # Queries, the output and any gate project to every head; keys and values to the KV heads.
    query_sized = 3 if config.get("attn_output_gate") else 2
    in_full = in_window = hidden * model.head_dim * (query_sized * heads + 2 * model.kv_heads)
    out_window = hidden * heads * model.head_dim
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
    in_state, out_state, state_bytes = _state_layer(config, hidden) if model.state_layers else (0, 0, 0)
    out_full = hidden * heads * (config.size("v_head_dim") if model.kv_latent else model.head_dim)
    sizes = {
        "full": ("attention", in_full, out_full),
        "window": ("attention", in_window, out_window),
        "state": ("state", in_state, out_state),
    }
    blocks = [Block(layer, *sizes[kind]) for layer, kind in enumerate(kinds) if kind in sizes]
    for at in range(len(blocks))[len(blocks) - model.kv_shared_layers :]:  # these project no keys or values
        blocks[at] = blocks[at]._replace(params=query_sized * blocks[at].out_params)
    params = sum(block.params for block in blocks)
    if model.kv_latent and (topk := config.size("index_topk")):
        index_heads, dim = config.size("index_n_heads", default=None), config.size("index_head_dim", default=None)
        layers = _index_layers(config, model.full_layers)
        model = replace(model, index_layers=layers, index_heads=index_heads, index_dim=dim, index_topk=topk)
        params += layers * dim * (config.size("q_lora_rank") * index_heads + hidden)
    model = replace(model, attention_params=params, state_bytes=model.state_layers * state_bytes)
    return _plus(model, params, params), blocks


def _index_layers(config: _Config, layers: int) -> int:
    """The layers with an indexer. The others attend to the tokens that the last one picked."""
    if listed := config.get("indexer_types") or config.get("index_topk_pattern"):
        return sum(kind not in ("shared", "S") for kind in listed)
    every, offset = config.size("index_topk_freq", default=1), config.get("index_skip_topk_offset", 2)
    return sum(max(layer - offset + 1, 0) % every == 0 for layer in range(layers))


def _latent_attention(config: _Config, hidden: int, heads: int) -> tuple[int, int, int]:
    """An MLA layer's parameters, its query heads' size, and the values that it caches for a token."""
    names = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    rank, plain, rope, value = (config.size(name, default=None) for name in names)
    query_rank = config.size("q_lora_rank")
    query = query_rank * (hidden + heads * (plain + rope)) or hidden * heads * (plain + rope)
    # Down to the latent, up from it to each head's keys and values, and the output.
    params = query + hidden * (rank + rope) + rank * heads * (plain + value) + heads * value * hidden
    return params, plain + rope, rank + rope


def _state_layer(config: _Config, hidden: int) -> tuple[int, int, int]:
    """A gated delta net's or a Mamba-2 layer's parameters, those of its output alone, and the bytes of its state."""
    delta = _Config(config.get("linear_attn_config") or {})
    if heads := delta.size("num_heads") or config.size("linear_num_heads"):
        # Kimi's delta attention: low-rank gates, and a state that is always in 32 bits.
        size = delta.size("head_dim") or config.size("linear_head_dim", default=None)
        inner = heads * size
        return (4 * hidden + 2 * size) * inner + 2 * hidden * size, hidden * inner, inner * (4 * size + 18)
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
    state_bytes = inner * key_dim * value_bytes + mixed * (kernel - 1) * 2
    return hidden * (mixed + 2 * inner + 2 * heads), hidden * inner, state_bytes


def _with_mlps(model: ModelSpec, config: _Config, kinds: list[str], family: str) -> tuple[ModelSpec, list[Block]]:
    hidden, matrices = model.hidden, config.size("mlp_matrices", default=3)
    experts = config.size("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    moe_layers = _moe_layers(config, kinds) if experts else []
    beside = config.get("enable_moe_block")  # Gemma 4 keeps its dense MLP beside the experts
    blocks = []
    for layer, kind in enumerate(kinds):
        if kind == "mlp" if family == "nemotron_h" else beside or layer not in moe_layers:
            width = config.size("intermediate_size_mlp", "shared_intermediate_size")
            width = width or config.size(*_WIDTH, default=4 * hidden if matrices == 2 else None)
            if config.get("use_double_wide_mlp") and layer >= len(kinds) - model.kv_shared_layers:
                width *= 2
            blocks.append(Block(layer, "mlp", matrices * hidden * width, hidden * width))
    idle = 0
    if moe_layers:
        per_token = min(experts, config.size(*_EXPERTS_PER_TOKEN, default=None))
        width = config.size("moe_intermediate_size", "expert_intermediate_size", *_WIDTH, default=None)
        shared_experts = config.size("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
        shared = hidden * config.size(*_SHARED_WIDTH, default=width * shared_experts)
        latent = config.size("moe_latent_size")  # a narrower space that the routed experts work in
        routed = experts * width * (latent or hidden)
        for layer in moe_layers:
            blocks += [
                Block(layer, "experts_beside_mlp" if beside else "experts", matrices * routed, routed),
                Block(layer, "shared", matrices * shared, shared),
                Block(layer, "latent", 2 * hidden * latent, hidden * latent),
            ]
        if idle := len(moe_layers) * matrices * routed // experts * (experts - per_token):
            model = replace(model, experts=experts, experts_per_token=per_token)
    params = sum(block.params for block in blocks) + len(moe_layers) * hidden * experts  # with the routers
    return _plus(model, params, params - idle), blocks


def _moe_layers(config: _Config, kinds: list[str]) -> list[int]:
    if listed := (kinds if "moe" in kinds or "mlp" in kinds else config.get("mlp_layer_types")):
        return [layer for layer, kind in enumerate(listed) if kind in ("moe", "sparse")]
    first = config.size("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", default=1)
    dense = config.get("mlp_only_layers") or ()
    return [layer for layer in range(first, len(kinds)) if (layer + 1) % step == 0 and layer not in dense]


def _vision_params(vision: _Config) -> int:
    """The tower's transformer. Its projector is small, and left out."""
    hidden = vision.size("embed_dim", *_HIDDEN)
    matrices = 3 if vision.get("hidden_act") == "silu" else 2
    return vision.size(*_LAYERS) * hidden * (4 * hidden + matrices * vision.size(*_WIDTH, default=4 * hidden))
