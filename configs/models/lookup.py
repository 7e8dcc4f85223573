"""Finds a model: a shipped one, a config.json, a Hugging Face id, bare parameter counts, or typed-in figures."""

import json
import math
import os
import re
from dataclasses import asdict, replace
from functools import cache, lru_cache
from pathlib import Path
from threading import Thread
from typing import Any

from sweepfit.common.errors import InputError
from sweepfit.common.files import read_text
from sweepfit.common.values import Description, is_file, shown, split_edits, suggestions
from sweepfit.configs.models.huggingface import parse_config
from sweepfit.configs.models.spec import (
    BITS,
    DTYPE_ALIASES,
    FIGURES,
    ModelSpec,
    checked_figure,
    checked_spec,
    weight_format,
)

__all__ = ["ModelSpec", "load_model", "read_config", "shipped_models", "with_precision"]

CONFIG_LIMIT_MB = 10
HUB_TIMEOUT_S = 8.0
_COUNTS = re.compile(r"(\d+(?:\.\d+)?[mbt])(?:[-_ ]?a(\d+(?:\.\d+)?[mbt]))?", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FORMAT_WORDS = "|".join(sorted((word.replace("_", "[-_]") for word in (*BITS, *DTYPE_ALIASES)), key=len, reverse=True))
_FORMAT = rf"[-_.: ]({_FORMAT_WORDS})(?![a-z0-9])"
# Words in a name that change nothing in the shape.
_SAME_SHAPE = r"^meta-|[-_. ](instruct|it|chat|base|hf|thinking|quantized|gguf|qat|dynamic|kv)(?![a-z0-9])"


def load_model(
    name: Description | ModelSpec, *, weight_dtype: str | None = None, offline: bool = False, files: bool = True
) -> ModelSpec:
    """`name` may carry edits: "Qwen3-8B,layers=40", or {"base": "Qwen3-8B", "layers": 40}."""
    if isinstance(name, ModelSpec):
        return with_precision(name, weight_dtype)
    base, edits = split_edits("model", name, FIGURES)
    model = _find(base, offline, files) if base or not edits else None
    if edits or model is None:
        model = _edited(model, edits)
    return with_precision(model, weight_dtype)


def with_precision(model: ModelSpec, weight_dtype: str | None) -> ModelSpec:
    if weight_dtype in (None, "", "auto"):
        return model
    dtype = weight_format(weight_dtype)
    if dtype == model.weight_dtype or (str(weight_dtype).lower() == "fp4" and model.weight_dtype == "mxfp4"):
        return model
    # Published 4-bit checkpoints of MLA models keep attention in 16 bits.
    quantized = "mlp" if model.kv_latent and dtype in ("nvfp4", "mxfp4") else "all"
    return replace(model, weight_dtype=dtype, weight_bits=0.0, quantized=quantized)


@cache
def shipped_models() -> dict[str, ModelSpec]:
    entries = json.loads((Path(__file__).parents[1] / "data" / "models.json").read_bytes())["models"]
    return {e["name"]: ModelSpec(**{key: value for key, value in e.items() if key != "source"}) for e in entries}


def read_config(path: Path, name: str) -> ModelSpec:
    config = _read_json(path)
    beside = path.with_name("hf_quant_config.json")  # where NVIDIA's older checkpoints state their format
    if isinstance(config, dict) and "quantization_config" not in config and beside.is_file():
        stated = _read_json(beside)
        config["quantization_config"] = stated.get("quantization") if isinstance(stated, dict) else stated
    return parse_config(config, name)


def _read_json(path: Path) -> object:
    try:
        return json.loads(read_text(path, CONFIG_LIMIT_MB))
    except InputError as error:
        raise InputError(str(error), "model") from error
    except (ValueError, RecursionError) as error:
        where = f"line {error.lineno}: {error.msg}" if isinstance(error, json.JSONDecodeError) else "too deep or long"
        raise InputError(f"{path} is not valid JSON ({where}). Give the model's config.json.", "model") from error


def _find(name: str, offline: bool, files: bool) -> ModelSpec:
    for path in (Path(name) / "config.json", Path(name)):
        if files and name and is_file(path):
            return read_config(path, name)
    if model := _by_name().get(name.lower()):
        return model
    if name.lower().endswith(".json") or name.startswith(("/", ".", "~")):
        raise InputError(f"model {shown(name)} is not a config.json, nor a folder with one. Check the path.", "model")
    if counts := _COUNTS.fullmatch(name):
        return _edited(None, {"name": name, "params": counts[1], "active_params": counts[2] or counts[1]})
    miss = "is not a shipped model"
    if _HUB_ID.fullmatch(name) and not offline:
        found = _from_hub(name)
        if isinstance(found, ModelSpec):
            return found
        miss += f", and {found}"
    if model := _variant(name):
        return model
    near = suggestions(_shape_key(name), {key: model.name for key, model in _by_shape().items()})
    raise InputError(
        f"model {shown(name)} {miss}.{near} It takes a Hugging Face id, the path of a config.json, "
        "or parameter counts such as 8B or 30B-A3B.",
        "model",
    )


@cache
def _by_name() -> dict[str, ModelSpec]:
    models = shipped_models().values()
    return {key: model for model in models for key in (model.name.lower(), model.name.lower().rpartition("/")[2])}


@cache
def _by_shape() -> dict[str, ModelSpec]:
    # The shortest name of each shape comes last and stays: it is the unquantised one, where that is shipped.
    models = sorted(shipped_models().values(), key=lambda m: (bool(_named_format(m.name)), len(m.name)), reverse=True)
    return {_shape_key(model.name): model for model in models}


def _shape_key(name: str) -> str:
    bare = re.sub(_FORMAT, "", name.lower().rpartition("/")[2])
    return re.sub(r"[^a-z0-9.]", "", re.sub(_SAME_SHAPE, "", bare))


def _named_format(name: str) -> str | None:
    words = re.findall(_FORMAT, name.lower().rpartition("/")[2])
    # In "FP8-w8a8" the first word is the format, and in "AWQ-int8" or "GPTQ-int8" the last.
    return next((word for word in words if word not in ("awq", "gptq")), words[0] if words else None)


def _variant(name: str) -> ModelSpec | None:
    """A shipped model under another spelling, tuning or precision, such as RedHatAI/Qwen3-8B-FP8-dynamic."""
    base, dtype = _by_shape().get(_shape_key(name)), _named_format(name)
    if base is None:
        return None
    if "gguf" in name.lower() and dtype in (None, "mxfp4"):
        dtype = "mxfp4_moe" if dtype or base.weight_dtype == "mxfp4" else "q4_k_m"
    elif not dtype and "/" not in name and not _named_format(base.name):
        return base
    model = with_precision(base, dtype or (None if not _named_format(base.name) else "bf16"))
    return replace(model, name=name, note=f"Read from its name as {base.name} in {model.weight_dtype}.")


@lru_cache(maxsize=256)
def _from_hub(name: str) -> ModelSpec | str:
    """The model, or why it could not be fetched."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    outcome: list[Path | Exception] = []

    def fetch() -> None:
        try:
            cached = try_to_load_from_cache(name, "config.json")
            outcome.append(Path(cached if isinstance(cached, str) else hf_hub_download(name, "config.json")))
        except Exception as error:  # the client's errors share no base, and change with its HTTP library
            outcome.append(error)

    # The client retries, and its timeouts yield to environment variables: only a thread bounds the wait.
    thread = Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(HUB_TIMEOUT_S)
    result = outcome[0] if outcome else None
    if isinstance(result, Path):
        model = read_config(result, name)
        return with_precision(model, _named_format(name)) if BITS[model.weight_dtype] == 16 else model
    if isinstance(result, errors.GatedRepoError):
        return "it is gated on Hugging Face (accept its terms, and set HF_TOKEN)"
    if isinstance(result, errors.HfHubHTTPError) and not isinstance(result, errors.LocalEntryNotFoundError):
        return "Hugging Face gave no config.json for it"
    return "Hugging Face cannot be reached (offline?)"


def _edited(base: ModelSpec | None, edits: dict[str, Any]) -> ModelSpec:
    edits = {key: checked_figure(key, value) for key, value in edits.items()}
    if base is None:
        figures = _typical(edits)
    else:
        if all(getattr(base, key) == value for key, value in edits.items() if key != "name"):
            return replace(base, **edits)
        figures = asdict(with_precision(base, edits.get("weight_dtype")))
        figures["name"] += " (edited)"
        if "params" in edits:
            scale = edits["params"] / base.params
            figures["attention_params"] = round(base.attention_params * scale)
            figures["active_params"] = round(base.active_params * scale) if base.experts else edits["params"]
    figures |= edits
    params, active = figures["params"], figures["active_params"]
    if active == params:
        figures |= {"experts": 0, "experts_per_token": 0}
    elif not figures.get("experts") and active < params:
        # Most MoE models spend about half of their active parameters in the routed experts.
        in_use = figures.get("experts_per_token") or 8
        figures |= {"experts": round(in_use * (params - active / 2) / (active / 2)), "experts_per_token": in_use}
    return checked_spec(figures)


def _typical(given: dict[str, Any]) -> dict[str, Any]:
    """A shape near those of Llama 3 and Qwen 3 at this size, for what was not given."""
    if "params" not in given:
        raise InputError("model needs a name or params, such as 'params=8B,layers=32,kv_heads=8'.", "params")
    params, active = given["params"], given.get("active_params", given["params"])
    hidden = given.get("hidden", 1024 * max(1, round(4 * (active / 8e9) ** (1 / 3))))
    heads = given.get("heads", math.lcm(8, given.get("kv_heads", 8)) * max(1, hidden // 1024))
    shape = {
        "layers": max(2, round(36 * (math.sqrt(params * active) / 8e9) ** 0.33)),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": math.gcd(heads, 8 if active == params else 4),
        "head_dim": 128,
        "vocab": max(1, min(128_000, active // (6 * hidden))),
    }
    assumed = ", ".join(f"{key}={value}" for key, value in shape.items() if key not in given)
    note = f"The shape is assumed from the size ({assumed}), so the KV cache is a rough guess." if assumed else ""
    return shape | {"name": "custom", "active_params": active, "note": note}
