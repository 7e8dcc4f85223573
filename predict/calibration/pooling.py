"""Which deployments share each fitted offset.

A coefficient's offset is a sum over the groups that a deployment belongs to: its GPU, its engine, its precision
and so on. The groups' names are keys of the calibration file.
"""

import numpy as np

from sweepfit.configs.labels import LAYOUT
from sweepfit.configs.models.spec import BITS, ModelSpec
from sweepfit.predict.calibration.coefficients import PRIORS
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.vllm import KV_BYTES
from sweepfit.predict.model.case import native_tflops

# For each level of grouping, the multiple of `spread` for each kind of coefficient. The last level is the finest.
_KINDS = ("matrix", "experts", "attention", "link", "host", "launch", "scheduler", "unrecorded", "form")
LEVELS = {
    "all":         (0.4, 0.5, 0.4, 0.5, 0.4, 0.4, 0.4, 0.1, 0.8),
    "engine":      (0.3, 0.4, 0.3, 0.4, 0.7, 0.7, 0.6, 0.0, 0.0),
    "era":         (0.2, 0.3, 0.2, 0.3, 0.7, 0.5, 0.8, 0.0, 0.0),
    "vendor":      (0.5, 0.5, 0.6, 0.5, 0.0, 0.8, 0.0, 0.0, 0.0),
    "format":      (0.4, 0.4, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0),
    "architecture":(0.3, 0.4, 0.6, 0.0, 0.0, 0.4, 0.0, 0.0, 0.0),
    "family":      (0.5, 0.4, 0.5, 0.5, 0.0, 0.0, 0.0, 0.0, 0.0),
    "gpu":         (0.3, 0.2, 0.3, 0.3, 0.0, 0.0, 0.0, 0.0, 0.0),
    "precision":   (0.5, 0.5, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0),
    "kernels":     (0.4, 0.6, 0.3, 0.0, 0.0, 0.3, 0.0, 0.0, 0.0),
    "model":       (0.2, 0.4, 0.4, 0.0, 0.0, 0.3, 0.0, 0.0, 0.0),
    "source":      (0.3, 0.0, 0.3, 0.4, 0.8, 0.6, 0.8, 0.6, 0.0),
    "release":     (0.2, 0.3, 0.0, 0.0, 0.4, 0.4, 0.4, 0.0, 0.0),
    "machine":     (0.3, 0.0, 0.3, 0.4, 0.5, 0.5, 0.0, 0.5, 0.0),
    "series":      (0.2, 0.3, 0.3, 0.0, 0.3, 0.3, 0.4, 0.5, 0.0),
    "deployment":  (0.3, 0.3, 0.4, 0.4, 0.4, 0.4, 0.4, 0.5, 0.3),
}  # fmt: skip
# The standard deviations of the offsets [level, coefficient].
SPREADS = np.array([[p.spread * row[_KINDS.index(p.kind)] for p in PRIORS.values()] for row in LEVELS.values()])
LATEST_ERA = "0.14 and later"


def shape_name(model: ModelSpec) -> str:
    """Fine-tunes, releases and quantised copies of a model are all one shape."""
    experts = f", {model.experts} experts" if model.experts else ""
    return f"{model.layers} layers of {model.hidden}, {model.heads}/{model.kv_heads} heads{experts}"


def architecture(model: ModelSpec) -> str:
    """The kind of attention, which decides the kernels. Fast ones for heads of over 128 values are scarce."""
    if model.state_layers:
        return "hybrid"
    return "latent" if model.kv_latent else "wide heads" if model.head_dim > 128 else "plain"


def hardware_name(deployment: Deployment) -> str:
    """The same for deployments that differ only in software and settings."""
    model = deployment.model
    size = f"{model.params / 1e9:.3g}B {model.weight_dtype.replace('fp16', 'bf16')}"
    layout = " ".join(f"{name}{n}" for name in ("tp", "pp", "ep", "dp") if (n := getattr(deployment, name)) > 1)
    apart = "".join(f" {name}={n:g}" for name in LAYOUT if (n := getattr(deployment, name)))
    if deployment.stands_in:  # dp is left out, so that one replica of several is known too
        ranks = f"tp{deployment.tp} pp{deployment.pp}{apart}"
        return f"{model.name}, {model.weight_dtype} | {deployment.gpu.name} {ranks}"
    return f"{shape_name(model)}, {size} | {deployment.gpu.name} {layout}".strip() + apart


def era(deployment: Deployment) -> str | None:
    """vLLM's engine was rewritten in 0.8, and overlaps scheduling with the GPU from 0.14."""
    if deployment.engine.name != "vllm":
        return None
    release = deployment.engine.release
    if release is None:
        return None if deployment.foreign else LATEST_ERA
    return "before 0.8" if release < (0, 8) else "0.8 to 0.13" if release < (0, 14) else LATEST_ERA


def groups(deployment: Deployment) -> tuple[str | None, ...]:
    """The deployment's group at each of LEVELS, or None where that is not known."""
    model, gpu, engine, source = deployment.model, deployment.gpu, deployment.engine.name, deployment.source
    shape, bits = shape_name(model), BITS[model.weight_dtype]
    native = native_tflops(model, gpu) > gpu.tflops
    width = f"{16 if bits >= 16 else 8 if bits >= 7 else 4} bits"
    precision = width if bits >= 16 else f"{width}, {'native' if native else 'unpacked'}"
    software = f"{engine} {deployment.engine.version or ''}".strip()
    kv = f"kv {deployment.kv_dtype}" if KV_BYTES[deployment.kv_dtype or "auto"] < 2 else None
    speculative = "speculative" if deployment.speculation else None
    settings = (hardware_name(deployment), software, kv, speculative, deployment.engine.flags, source)
    finest = " | ".join(filter(None, [*settings, deployment.engine.run_label]))
    if deployment.stands_in:  # its offsets belong to its own made-up peaks
        return *[None] * (len(LEVELS) - 1), f"{finest} | {gpu.bandwidth_gb_s:.3g} GB/s, {gpu.tflops:.3g} TFLOPS"
    return (
        "all",
        engine,
        era(deployment),
        gpu.vendor or None,
        width if deployment.model_version > 1 else None,
        architecture(model) if deployment.model_version > 1 else None,
        gpu.family or None,
        gpu.name,
        precision,
        f"{engine} | {gpu.family or gpu.name} | {precision}",
        shape,
        source,
        source and f"{source} | {software}",
        source and f"{source} | {gpu.name}",
        f"{shape} | {precision} | {gpu.name} | {engine}",
        finest,
    )
