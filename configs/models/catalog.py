"""The shipped models, and the other names that they go by."""

import json
import re
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

from sweepfit.common.values import suggestions
from sweepfit.configs.models.spec import BITS, DTYPE_ALIASES, ModelSpec, with_precision

_FORMAT_WORDS = "|".join(sorted((word.replace("_", "[-_]") for word in (*BITS, *DTYPE_ALIASES)), key=len, reverse=True))
_FORMAT = rf"[-_.: ]({_FORMAT_WORDS})(?![a-z0-9])"
# Words in a name that change nothing in the shape.
_SAME_SHAPE = r"^(meta|nvidia)-|[-_.: ](instruct|it|chat|base|hf|thinking|quantized|gguf|qat|dynamic|ud|kv)(?![a-z0-9])"
# A last word that people leave out: active parameters, experts, a revision, or the size of a model that has only one.
# No other size is implied, as a family may come in more sizes than are shipped: GLM-4.7 is not GLM-4.7-Flash.
_IMPLIED = re.compile(
    r"-(a[\d.]+b|\d+e|v0\.\d|\d{4}|preview)$"
    r"|((?<=scout)|(?<=maverick)|(?<=next)|(?<=-dev)|(?<=small-3\.1))-\d+b$"
)
_SIZE = re.compile(r"(?<=[-_: ])[\d.]+b\b")


@cache
def shipped_models() -> dict[str, ModelSpec]:
    entries = json.loads((Path(__file__).parents[1] / "data" / "models.json").read_bytes())["models"]
    return {e["name"]: ModelSpec(**{key: value for key, value in e.items() if key != "source"}) for e in entries}


def find_exact(name: str) -> ModelSpec | None:
    """In any letter case, with or without the organisation."""
    return _by_name().get(name.lower())


def find_variant(name: str) -> ModelSpec | None:
    """A shipped model under a shorter name, or another tuning or precision, such as RedHatAI/Qwen3-8B-FP8-dynamic."""
    key, dtype = _shape_key(name), named_format(name)
    base = _by_shape().get(key) or _by_short_name().get(key)
    # Keys have no dashes, yet qwen-27b is not Qwen2-7B.
    if base is None or not set(_SIZE.findall(_bare(name))) <= set(_words(base.name)):
        return None
    if "gguf" in name.lower() and dtype in (None, "mxfp4"):
        dtype = "mxfp4_moe" if dtype or base.weight_dtype == "mxfp4" else "q4_k_m"
    elif not dtype and "/" not in name and not named_format(base.name):
        return base if key in _by_shape() else replace(base, note=f"Read {name} as {base.name}. {base.note}".strip())
    model = with_precision(base, dtype or ("bf16" if named_format(base.name) else None))
    note = f"Read from its name as {base.name} in {model.weight_dtype}."
    if base.note and (model is base or not named_format(base.name)):  # else it may be about the other format
        note += f" {base.note}"
    return replace(model, name=name, note=note)


@lru_cache(maxsize=256)
def suggest_models(name: str) -> str:
    """The models that have all the name's words, the plainest and then the newest first; or else those spelt alike."""
    names = {key: model.name for key, model in _by_shape().items()}
    typed = set(_words(name))
    matches = [key for key in names if typed and typed <= set(_words(names[key]))]
    matches.sort(key=lambda key: (-len(_words(names[key])), _words(names[key])), reverse=True)
    return suggestions(_shape_key(name), names, matches)


def named_format(name: str) -> str | None:
    words = re.findall(_FORMAT, name.lower().rpartition("/")[2])
    # In "FP8-w8a8" the first word is the format, and in "AWQ-int8" or "GPTQ-int8" the last.
    return next((word for word in words if word not in ("awq", "gptq")), words[0] if words else None)


@cache
def _by_name() -> dict[str, ModelSpec]:
    models = shipped_models().values()
    return {key: model for model in models for key in (model.name.lower(), model.name.lower().rpartition("/")[2])}


@cache
def _by_shape() -> dict[str, ModelSpec]:
    # The shortest name of each shape comes last and stays: it is the unquantised one, where that is shipped.
    models = sorted(shipped_models().values(), key=lambda m: (bool(named_format(m.name)), len(m.name)), reverse=True)
    return {_shape_key(model.name): model for model in models}


@cache
def _by_short_name() -> dict[str, ModelSpec]:
    """Only the names that fit models of one size."""
    meanings: dict[str, list[ModelSpec]] = {}
    for model in _by_shape().values():
        name = _bare(model.name)
        while _IMPLIED.search(name):
            name = _IMPLIED.sub("", name)
            meanings.setdefault(_shape_key(name), []).append(model)
    unique = {key: models for key, models in meanings.items() if len({model.params for model in models}) == 1}
    return {key: min(models, key=lambda model: len(model.name)) for key, models in unique.items()}


def _bare(name: str) -> str:
    """Without the organisation, the format and the tuning."""
    return re.sub(_SAME_SHAPE, "", re.sub(_FORMAT, "", name.lower().rpartition("/")[2]))


def _shape_key(name: str) -> str:
    return re.sub(r"[^a-z0-9.]", "", _bare(name))


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d[\d.]*b?", _bare(name))
