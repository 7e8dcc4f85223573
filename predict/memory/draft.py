"""Speculative decoding: what a draft model or a model's own MTP layers add in memory and in time."""

from dataclasses import replace
from typing import NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.values import Description
from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.models.lookup import load_model
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.memory.vllm import weight_bytes

MTP = "MTP"  # the name of a draft that is made of a model's own layers
LAYER_S = 25e-6  # to launch one layer's kernels: most of a small draft's time


class Draft(NamedTuple):
    model: ModelSpec
    weights: float  # bytes that it adds

    def cost(self, target: ModelSpec, gpu: Accelerator, tp: int) -> float:
        """One pass of the draft, as a share of one of the target."""

        def seconds(model: ModelSpec) -> float:
            weights = weight_bytes(model)
            read = weights.dense + weights.head + weights.experts * model.experts_per_token / (model.experts or 1)
            return read / tp / (gpu.bandwidth_gb_s * 1e9) + model.layers * LAYER_S

        return min(1, seconds(self.model) / seconds(target))


def load_draft(target: ModelSpec, name: Description | ModelSpec | None) -> Draft | None:
    if not name:
        return None
    if isinstance(name, str) and name.lower() == "mtp":
        return _mtp_draft(target)
    try:
        model = load_model(name)
    except InputError as error:
        raise InputError(f"draft_model: {error}", "draft_model") from error
    return Draft(model, weight_bytes(model).total)


def _mtp_draft(target: ModelSpec) -> Draft:
    """Layers like the target's own, with full attention, that share its embeddings and head."""
    if not target.mtp_layers:
        raise InputError(
            f"draft_model cannot be mtp: {target.name} has no MTP layers. Name a small model as the draft.",
            "draft_model",
        )
    part, tables = target.mtp_layers / target.layers, target.embedding_params * (2 - target.tied_embeddings)
    layers = replace(
        target,
        name=MTP,
        layers=target.mtp_layers,
        params=round((target.params - tables) * part) + target.embedding_params,
        active_params=round((target.active_params - tables) * part) + target.embedding_params,
        attention_params=round(target.attention_params * part),
        tied_embeddings=True,
        window_layers=0,
        state_layers=0,
        state_bytes=0,
        vision_params=0,
    )
    weights = weight_bytes(layers)
    return Draft(layers, weights.dense + weights.experts)
