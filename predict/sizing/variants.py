"""The ways to serve a model that can change its answers, or that rest on an assumed acceptance."""

from dataclasses import replace

from sweepfit.configs.models.catalog import shipped_models
from sweepfit.configs.models.spec import BITS, ModelSpec, with_precision
from sweepfit.predict.deployment import Deployment, Speculation
from sweepfit.predict.memory.draft import load_draft
from sweepfit.predict.memory.vllm import KV_BYTES

CHOICES = ("weight_dtype", "kv_dtype", "draft_model")


def variants(base: Deployment, choices: frozenset[str]) -> list[Deployment]:
    """Those that could be the cheapest. A smaller cache is never dearer, but a format or a draft may be."""
    models = weight_formats(base.model) if "weight_dtype" in choices else [base.model]
    found = [
        replace(base, model=m) for m in models if m is base.model or m.weight_dtype != "fp8" or base.gpu.tflops_fp8
    ]
    if "kv_dtype" in choices:
        found = list(map(with_fp8_cache, found))
    if "draft_model" in choices and base.model.mtp_layers:
        found += [with_mtp(one) for one in found if one.model.mtp_layers]
    return found


def with_fp8_cache(deployment: Deployment) -> Deployment:
    sparse = deployment.model.index_topk and deployment.gpu.family == "hopper"
    return replace(deployment, kv_dtype="fp8_ds_mla" if sparse else "fp8", kv_cache_tokens=None)


def with_mtp(deployment: Deployment) -> Deployment:
    return replace(deployment, speculation=Speculation(), draft=load_draft(deployment.model, "mtp"))


def has_fp8_cache(deployment: Deployment) -> bool:
    return KV_BYTES[deployment.kv_dtype or "auto"] < 2


def changes_answers(deployment: Deployment, checkpoint: ModelSpec) -> bool:
    return BITS[deployment.model.weight_dtype] < BITS[checkpoint.weight_dtype] or has_fp8_cache(deployment)


def weight_formats(checkpoint: ModelSpec) -> list[ModelSpec]:
    """The checkpoint's own; FP8, which vLLM makes as it loads; and 4-bit copies that are known to exist."""
    found = [checkpoint]
    if BITS[checkpoint.weight_dtype] == 16:
        found.append(with_precision(checkpoint, "fp8"))
    stem = checkpoint.name.rpartition("/")[2].lower()
    for other in shipped_models().values():
        suffix = other.name.rpartition("/")[2].lower().removeprefix("meta-").removeprefix(stem)
        if other.params == checkpoint.params and suffix in ("-awq", "-nvfp4", "-quantized.w4a16", "-fp4-v2"):
            found.append(replace(other, max_context=other.max_context or checkpoint.max_context))
    return found
