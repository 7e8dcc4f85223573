"""Finds a model: a shipped one, a config.json, a Hugging Face id, bare parameter counts, or typed-in figures."""

import json
import math
import os
import re
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from threading import Thread
from typing import Any

from sweepfit.common.errors import InputError
from sweepfit.common.files import read_text
from sweepfit.common.values import Description, is_file, shown, split_edits
from sweepfit.configs.models.catalog import find_exact, find_variant, named_format, suggest_models
from sweepfit.configs.models.spec import BITS, FIGURES, ModelSpec, with_precision

CONFIG_LIMIT_MB = 10
HUB_TIMEOUT_S = 8.0
_COUNTS = re.compile(r"(\d+(?:\.\d+)?[mbt])(?:[-_ ]?a(\d+(?:\.\d+)?[mbt]))?", re.IGNORECASE)
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load_model(
    name: Description | ModelSpec, *, weight_dtype: str | None = None, offline: bool = False, files: bool = True
) -> ModelSpec:
    """`name` may carry edits: "Qwen3-8B,layers=40", or {"base": "Qwen3-8B", "layers": 40}."""
    if isinstance(name, ModelSpec):
        return with_precision(name, weight_dtype)
    base, edits = split_edits("model", name, FIGURES)
    model = _find(base, offline, files) if base or not edits else None
    if "weight_bits" in edits and weight_dtype not in (None, "", "auto"):  # or the format would undo them
        edits["weight_dtype"] = weight_dtype
    if edits or model is None:
        model = edited(model, edits)
    return with_precision(model, weight_dtype)


def read_config(path: Path, name: str) -> ModelSpec:
    from sweepfit.configs.models.huggingface import parse_config

    config = _read_json(path)
    beside = path.with_name("hf_quant_config.json")  # where NVIDIA's older checkpoints state their format
    if isinstance(config, dict) and "quantization_config" not in config and beside.is_file():
        stated = _read_json(beside)
        config["quantization_config"] = stated.get("quantization") if isinstance(stated, dict) else stated
    return parse_config(config, name)


def read_hub_config(path: Path, hub_id: str) -> ModelSpec:
    """Some checkpoints state their format only in their name."""
    model = read_config(path, hub_id)
    return with_precision(model, named_format(hub_id)) if BITS[model.weight_dtype] == 16 else model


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
    if model := find_exact(name):
        return model
    if name.lower().endswith(".json") or name.startswith(("/", ".", "~")):
        raise InputError(f"model {shown(name)} is not a config.json, nor a folder with one. Check the path.", "model")
    if counts := _COUNTS.fullmatch(name):
        return edited(None, {"name": name, "params": counts[1], "active_params": counts[2] or counts[1]})
    miss = "is not a shipped model"
    if HUB_ID.fullmatch(name) and not offline:
        found = _from_hub(name)
        if isinstance(found, ModelSpec):
            return found
        miss += f", and {found}"
    if model := find_variant(name):
        return model
    raise InputError(
        f"model {shown(name)} {miss}.{suggest_models(name)} It takes a Hugging Face id, the path of a config.json, "
        "or parameter counts such as 8B or 30B-A3B.",
        "model",
    )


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
        return read_hub_config(result, name)
    if isinstance(result, errors.GatedRepoError):
        return "it is gated on Hugging Face (accept its terms, and set HF_TOKEN)"
    if isinstance(result, errors.HfHubHTTPError) and not isinstance(result, errors.LocalEntryNotFoundError):
        return "Hugging Face gave no config.json for it"
    return "Hugging Face cannot be reached (offline?)"


def edited(base: ModelSpec | None, edits: dict[str, Any]) -> ModelSpec:
    from sweepfit.configs.figures import ModelFigures, check_model, checked_edits

    edits = checked_edits(ModelFigures, edits)
    if base is None:
        figures = _typical(edits)
    else:
        if all(getattr(base, key) == value for key, value in edits.items() if key != "name"):
            return replace(base, **edits)
        figures = asdict(with_precision(base, edits.get("weight_dtype")))
        figures["name"] += " (edited)"
        if "quantized" in edits:
            figures["dense_bits"] = 0.0
        if "params" in edits:
            scale = edits["params"] / base.params
            figures |= {key: round(figures[key] * scale) for key in ("attention_params", "layer_embedding_params")}
            figures["active_params"] = round(base.active_params * scale) if base.experts else edits["params"]
    figures |= edits
    params, active = figures["params"], figures["active_params"]
    if active == params:
        figures |= {"experts": 0, "experts_per_token": 0}
    elif not figures.get("experts") and active < params:
        # Most MoE models spend about half of their active parameters in the routed experts.
        in_use = figures.get("experts_per_token") or 8
        figures |= {"experts": round(in_use * (params - active / 2) / (active / 2)), "experts_per_token": in_use}
    model = ModelSpec(**figures)
    check_model(model)
    return model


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
