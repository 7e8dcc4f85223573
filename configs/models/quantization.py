"""Reads a config's quantisation: the format of each module, found by matching its patterns against their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.values import shown
from sweepfit.configs.models.spec import BITS, DTYPE_ALIASES, ModelSpec


class Block(NamedTuple):
    """One part of one layer. Its projections in are taken to share a format, which the one out may differ from."""

    layer: int
    kind: str  # a key of _NAMES
    params: int
    out_params: int


class Format(NamedTuple):
    dtype: str
    bits: float


_PLAIN = Format("bf16", 16)
_PREFIXES = ("model", "model.language_model", "language_model.model", "backbone")
_MLP = "up_proj gate_up_proj w1", "down_proj w2"
# What checkpoints call each kind of block, its largest projection in, and its projection out.
_NAMES = {
    "attention": ("self_attn mixer", "q_proj q_b_proj qkv_proj", "o_proj"),
    "state": ("linear_attn mixer mamba", "in_proj in_proj_qkv in_proj_qkvz", "out_proj"),
    "mlp": ("mlp feed_forward mixer", *_MLP),
    "shared": ("mlp.shared_expert mlp.shared_experts feed_forward.shared_expert mixer.shared_experts", *_MLP),
    "latent": ("mixer", "fc1_latent_proj", "fc2_latent_proj"),
    "experts": ("mlp.experts.0 feed_forward.experts.0 block_sparse_moe.experts.0 mixer.experts.0", *_MLP),
    "experts_beside_mlp": ("experts.0 moe.experts.0", *_MLP),
}  # fmt: skip
_EXCLUSIONS = (
    "modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "exclude", "llm_int8_skip_modules",
)  # fmt: skip
_RUNAWAY = re.compile(r"\)[*+{]|(?:[*+{][^*+{]*){6}")  # a regular expression that may backtrack for hours


def with_quantization(model: ModelSpec, scheme: Mapping[str, Any], blocks: list[Block]) -> ModelSpec:
    """The checkpoint's format is that of most of its quantised weights. The others count by their mean bits."""
    default, rules = _rules(scheme)
    by_layer = defaultdict(list)  # a scheme may list every module of every layer
    for pattern, stated in rules:
        number = None if pattern.startswith("re:") else re.search(r"layers\.(\d+)\.", pattern)
        by_layer[int(number[1]) if number else None].append((pattern, stated))
    experts, dense = Counter[Format](), Counter[Format]()
    for block in blocks:
        parents, ins, outs = (names.split() for names in _NAMES[block.kind])
        for leaves, params in ((ins, block.params - block.out_params), (outs, block.out_params)):
            names = [f"{a}.layers.{block.layer}.{b}.{c}" for a, b, c in product(_PREFIXES, parents, leaves)]
            found = (stated for pattern, stated in by_layer[block.layer] + by_layer[None] if _matches(pattern, names))
            (experts if model.experts and "experts" in block.kind else dense)[next(found, default)] += params
    usual = max((f for f in experts + dense if f != _PLAIN), key=(experts + dense).__getitem__, default=_PLAIN)
    bits = round(_mean_bits(experts), 3) if experts else usual.bits
    model = replace(model, weight_dtype=usual.dtype, weight_bits=0.0 if bits == BITS[usual.dtype] else float(bits))
    if _is_mlx(scheme):
        model = replace(model, embedding_bits=default.bits)
    options = [replace(model, quantized=part) for part in ("all", "mlp", "experts")]
    mean = _mean_bits(dense)
    error, _, nearest = min((abs(m.mean_dense_bits / mean - 1), order, m) for order, m in enumerate(options))
    return nearest if error < 0.01 else replace(nearest, dense_bits=round(mean, 3))


def _mean_bits(params: Counter[Format]) -> float:
    return sum(stated.bits * count for stated, count in params.items()) / params.total()


def _matches(pattern: str, names: list[str]) -> bool:
    """A regular expression after `re:`. Otherwise whole parts of a name, with wildcards: `gate` is not `gate_proj`."""
    if pattern.startswith("re:"):
        try:
            return any(map(re.compile(pattern[3:]).match, names))
        except re.error:
            raise InputError(f"its quantisation's pattern {shown(pattern)} is no regular expression.") from None
    parts = f".{pattern.strip('.').removesuffix('.weight')}."
    if "*" in parts or "?" in parts:
        return any(fnmatchcase(f".{name}.", f"*{parts}*") for name in names)
    return any(parts in f".{name}." for name in names)


def _rules(scheme: Mapping[str, Any]) -> tuple[Format, list[tuple[str, Format]]]:
    """The format of a module that no pattern matches, and the patterns with theirs. The first match decides."""
    rules = [(name, _PLAIN) for key in _EXCLUSIONS for name in scheme.get(key) or ()]
    for name, changes in (scheme.get("dynamic") or {}).items():  # GPTQModel's
        stated = _PLAIN if name.startswith("-:") else _format({**scheme, **changes})
        rules.append((f"re:{name.removeprefix('-:').removeprefix('+:')}", stated))
    # MLX lists its exceptions beside its settings, and AutoRound apart.
    for name, changes in (scheme if _is_mlx(scheme) else scheme.get("extra_config") or {}).items():
        if changes is False or isinstance(changes, dict):
            stated = _format({**scheme, **changes}) if changes else _PLAIN
            rules.append((re.sub(r"switch_mlp|experts\.switch_glu", "experts.0", name), stated))
    default = _PLAIN
    if listed := scheme.get("quantized_layers"):  # ModelOpt's mixed precision
        rules += [(name, _format(stated)) for name, stated in listed.items()]
    elif groups := scheme.get("config_groups"):
        for group in groups.values():
            stated, targets = _group_format(group.get("weights")), group.get("targets") or ["Linear"]
            rules += [(name, stated) for name in targets if name != "Linear"]
            default = stated if "Linear" in targets else default
    else:
        default = _format(scheme)
    for pattern, _ in rules:
        if pattern.startswith("re:") and _RUNAWAY.search(pattern):
            raise InputError(f"its quantisation's pattern {shown(pattern)} has too many repeats to be matched.")
    return default, rules


def _is_mlx(scheme: Mapping[str, Any]) -> bool:
    return "bits" in scheme and "quant_method" not in scheme


def _format(scheme: Mapping[str, Any]) -> Format:
    method = str(scheme.get("quant_algo") or scheme.get("quant_method") or scheme.get("mode") or "").lower()
    if quark := (scheme.get("global_quant_config") or {}).get("weight"):
        method = {"fp4": "mxfp4"}.get(quark.get("dtype"), str(quark.get("dtype")))
    if named := re.search("fp8|nvfp4|mxfp4", DTYPE_ALIASES.get(method, method)):
        return Format(named[0], BITS[named[0]])
    if method == "bitsandbytes":
        double = scheme.get("bnb_4bit_use_double_quant")
        return Format("int4", 4.127 if double else 4.5) if scheme.get("load_in_4bit") else Format("int8", 8)
    if method not in ("awq", "gptq", "auto-round") and not _is_mlx(scheme):
        raise InputError(f"its quantisation, {shown(method)}, is unknown to sweepfit.")
    # A group has a 16-bit scale, and a zero point: as wide as a weight, or in MLX as the scale.
    bits = scheme.get("bits")
    return _integers(bits, scheme.get("group_size"), 16 if _is_mlx(scheme) else bits)


def _group_format(weights: Mapping[str, Any]) -> Format:
    bits, group = weights.get("num_bits"), weights.get("group_size")
    if weights.get("type") == "float":
        dtype = "fp8" if bits == 8 else "mxfp4" if group == 32 else "nvfp4"
        return Format(dtype, BITS[dtype])
    return _integers(bits, group, 0 if weights.get("symmetric", True) else bits)


def _integers(bits: Any, group: int | None, zero_point_bits: Any) -> Format:
    if bits == _PLAIN.bits:
        return _PLAIN
    if bits not in range(2, 9):
        raise InputError(f"it is quantised to {shown(bits)} bits, and sweepfit knows 2 to 8.")
    for_weight = (16 + zero_point_bits) / group if group and group > 0 else 0
    return Format("int8" if bits > 4 else "int4", round(bits + for_weight, 3))
