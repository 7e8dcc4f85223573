"""Checks the figures that a user gives for a model or an accelerator.

It needs pydantic, which a prediction for shipped names does without, so it is imported only where there are figures.
"""

from collections.abc import Mapping
from dataclasses import MISSING, asdict
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from sweepfit.common.errors import InputError
from sweepfit.common.validation import ANY_CASE, Number, Whole, validated
from sweepfit.configs.models.spec import FIGURES, ModelSpec, weight_format


def _between(kind: Any, low: float, high: float) -> Any:
    return Annotated[kind, Field(ge=low, le=high)]


def _text(length: int) -> Any:
    return Annotated[str, BeforeValidator(lambda value: str(value)[:length])]


def _count(name: str) -> Any:
    limits = {"layers": 1000, "heads": 4096, "kv_heads": 4096, "experts": 100_000, "mtp_layers": 16, "hidden": 10**6}
    high = 10**14 if name.endswith(("params", "bytes")) else limits.get(name, 10**8)
    return _between(Whole, 1 if FIGURES[name].default is MISSING else 0, high)


def _all_optional(**kinds: Any) -> type[BaseModel]:
    config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)
    fields: dict[str, Any] = {name: (kind, None) for name, kind in kinds.items()}
    return create_model("Figures", __config__=config, **fields)


ModelFigures = _all_optional(
    **{name: _count(name) for name, field in FIGURES.items() if field.type is int},
    **dict.fromkeys(("name", "note"), _text(500)),
    **dict.fromkeys(("tied_embeddings", "chunked"), Annotated[bool, ANY_CASE]),
    weight_dtype=Annotated[str, BeforeValidator(weight_format)],
    **dict.fromkeys(("weight_bits", "dense_bits", "embedding_bits"), _between(Number, 0, 32)),
    quantized=Annotated[Literal["all", "mlp", "experts"], ANY_CASE],
)
AcceleratorFigures = _all_optional(
    **dict.fromkeys(("name", "vendor", "family"), _text(100)),
    **dict.fromkeys(("memory_gib", "memory_gb", "bandwidth_gb_s", "tflops"), _between(Number, 0.01, 1e6)),
    **dict.fromkeys(("tflops_fp8", "tflops_fp4", "tops_int8", "link_gb_s", "pcie_gb_s"), _between(Number, 0, 1e6)),
    **dict.fromkeys(("tdp_w", "reserve_gib"), _between(Number, 0, 1e6)),
    node_gpus=_between(Whole, 1, 128),
    unified=Annotated[bool, ANY_CASE],
)


def checked_edits(figures: type[BaseModel], edits: Mapping[str, object]) -> dict[str, Any]:
    return validated(figures, edits).model_dump(exclude_unset=True)


def check_model(model: ModelSpec) -> None:
    """Its figures must each be in range, and agree with each other."""
    validated(ModelFigures, asdict(model))
    sparse = model.active_params < model.params
    rules = (
        (model.active_params <= model.params, "active_params", "cannot be more than params"),
        (model.heads % model.kv_heads == 0, "kv_heads", f"must divide heads ({model.heads})"),
        (model.full_layers >= 0, "window_layers", f"and state_layers cannot add up to over {model.layers} layers"),
        (model.window or not model.window_layers, "window", "must be given with window_layers"),
        (model.state_bytes or not model.state_layers, "state_bytes", "must be given with state_layers"),
        (model.kv_shared_layers < model.layers, "kv_shared_layers", f"must be fewer than layers ({model.layers})"),
        (sparse == bool(model.experts), "experts", "must be 0 exactly when active_params equals params"),
        (not sparse or 0 < model.experts_per_token < model.experts, "experts_per_token", "must be 1 to experts - 1"),
    )
    for holds, field, rule in rules:
        if not holds:
            raise InputError(f"{field} {rule}.", field)
    if model.dense_params <= 0:
        field = "active_params" if sparse else "params"
        raise InputError(f"{field} is too few for the embeddings (vocab x hidden) and the experts in use.", field)
