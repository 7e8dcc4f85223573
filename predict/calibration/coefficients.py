"""What a fit may change, between physical bounds, and which deployments share each change.

A coefficient is `low + (high - low) * sigmoid(z)`. A calibration adds an offset to z for each group that a
deployment belongs to: its GPU, its engine, its precision and so on. `spread` is how far those offsets tend to go.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from sweepfit.configs.models.spec import BITS, ModelSpec
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.vllm import KV_BYTES
from sweepfit.predict.model.case import native_tflops

Array = np.ndarray[Any, np.dtype[np.float64]]


class Coefficient(NamedTuple):
    low: float
    start: float
    high: float
    spread: float
    kind: str


COEFFICIENTS = {
    # Matrix kernels: shares of the data sheet's peaks, and how sharply reading gives way to computing.
    "dense_bandwidth": Coefficient(0.05, 0.9, 1, 0.8, "matrix"),
    "dense_flops": Coefficient(0.02, 0.72, 1, 0.7, "matrix"),
    "sharpness": Coefficient(1, 2.2, 6, 0.6, "matrix"),
    "layer_us": Coefficient(0, 35, 1000, 0.3, "matrix"),
    "quantized_layer_us": Coefficient(0, 18, 500, 0.5, "matrix"),
    "activation_passes": Coefficient(0, 16, 500, 0.3, "matrix"),
    "expert_bandwidth": Coefficient(0.03, 0.75, 1, 0.9, "experts"),
    "expert_flops": Coefficient(0.01, 0.4, 1, 0.8, "experts"),
    "routed_layer_us": Coefficient(0, 28, 1000, 0.6, "experts"),
    "dispatch_passes": Coefficient(0, 5, 100, 0.6, "experts"),
    "routing": Coefficient(0.4, 0.82, 1, 0.6, "experts"),
    "kv_bandwidth": Coefficient(0.03, 0.85, 1, 0.9, "attention"),
    "decode_flops": Coefficient(0.01, 0.35, 1, 0.7, "attention"),
    "attention_flops": Coefficient(0.02, 0.55, 1, 0.7, "attention"),
    "hop_us": Coefficient(0, 3.5, 300, 0.5, "link"),
    "hop_growth_us": Coefficient(0, 8, 300, 0.6, "link"),
    "link_bandwidth": Coefficient(0.02, 0.7, 1, 0.7, "link"),
    "pcie_hop_us": Coefficient(0, 18, 500, 0.6, "link"),
    "pcie_bandwidth": Coefficient(0.02, 0.25, 1, 0.9, "link"),
    # The engine's and the API server's own work.
    "step_ms": Coefficient(0, 0.4, 50, 0.9, "host"),
    "sequence_us": Coefficient(0, 10, 3000, 1.0, "host"),
    "host_ms": Coefficient(0, 1.5, 100, 0.7, "host"),
    "launch_us": Coefficient(0, 300, 10_000, 0.6, "launch"),
    "request_ms": Coefficient(0, 5, 2000, 0.9, "host"),
    "tokenize_us": Coefficient(0, 2, 300, 0.7, "host"),
    "api_token_us": Coefficient(0, 70, 5000, 0.3, "host"),
    "api_wait": Coefficient(0, 6, 100, 0.9, "host"),
    # The scheduler, and settings that results seldom record.
    "wait_steps": Coefficient(0.1, 1.3, 6, 0.5, "scheduler"),
    "wait_steps_loaded": Coefficient(0, 1.5, 12, 0.7, "scheduler"),
    "wave_share": Coefficient(0, 0.65, 1, 1.2, "scheduler"),
    "wave_chunks": Coefficient(0, 2.2, 8, 1.0, "scheduler"),
    "wave_decay": Coefficient(0, 0.7, 2, 0.7, "scheduler"),
    "chunk_scale": Coefficient(0.1, 1, 8, 0.6, "scheduler"),
    "preemption": Coefficient(0, 0.5, 20, 0.8, "scheduler"),
    "kv_pool": Coefficient(0.05, 0.97, 1.5, 0.5, "unrecorded"),
    "unstated_kv_saving": Coefficient(0, 0.15, 0.5, 2.5, "unrecorded"),
    "cold_start_ms": Coefficient(0, 15, 60_000, 2.0, "unrecorded"),
    "nominal_shortfall": Coefficient(0, 0.04, 0.2, 1.5, "unrecorded"),
    # Forms that are the same everywhere.
    "expert_sharpness": Coefficient(1, 1.8, 6, 0.7, "form"),
    "expert_imbalance": Coefficient(0, 0.15, 2, 0.7, "form"),
    "shared_prefix_saving": Coefficient(0, 0.15, 1, 1.0, "form"),
    "pipelining": Coefficient(0, 0.6, 1, 0.5, "form"),
    "queueing": Coefficient(0, 1, 4, 0.5, "form"),
    "eagerness": Coefficient(0, 0.7, 1, 0.7, "form"),
    "preempted_share": Coefficient(0, 0.6, 1, 0.7, "form"),
    "head_start": Coefficient(0, 0.8, 1.5, 0.7, "form"),
    "longest": Coefficient(0, 3, 10, 0.5, "form"),
    "thinning": Coefficient(0, 0.2, 0.5, 0.7, "form"),
    "short_answers": Coefficient(0, 1.5, 5, 0.7, "form"),
}
NAMES = tuple(COEFFICIENTS)

# For each level of grouping, the multiple of `spread` for each kind of coefficient. The last level is the finest.
_KINDS = ("matrix", "experts", "attention", "link", "host", "launch", "scheduler", "unrecorded", "form")
LEVELS = {
    "all":         (0.4, 0.5, 0.4, 0.5, 0.4, 0.4, 0.4, 0.1, 0.8),
    "engine":      (0.3, 0.4, 0.3, 0.4, 0.7, 0.7, 0.6, 0.0, 0.0),
    "era":         (0.2, 0.3, 0.2, 0.3, 0.7, 0.5, 0.8, 0.0, 0.0),
    "vendor":      (0.5, 0.5, 0.6, 0.5, 0.0, 0.8, 0.0, 0.0, 0.0),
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
SPREADS = np.array([[c.spread * row[_KINDS.index(c.kind)] for c in COEFFICIENTS.values()] for row in LEVELS.values()])

_LOW, _START, _HIGH = np.array([c[:3] for c in COEFFICIENTS.values()], float).T
_ODDS_AGAINST = (_HIGH - _START) / (_START - _LOW)
LATEST_ERA = "0.14 and later"


def values(offsets: Array) -> SimpleNamespace:
    """The coefficients, from offsets along the last axis."""
    table = _LOW + (_HIGH - _LOW) / (1 + _ODDS_AGAINST * np.exp(-np.clip(offsets, -30, 30)))
    columns = table.tolist() if table.ndim == 1 else np.ascontiguousarray(np.moveaxis(table, -1, 0))
    return SimpleNamespace(**dict(zip(NAMES, columns, strict=True)))


def shape_name(model: ModelSpec) -> str:
    """Fine-tunes, releases and quantised copies of a model are all one shape."""
    experts = f", {model.experts} experts" * bool(model.experts)
    return f"{model.layers} layers of {model.hidden}, {model.heads}/{model.kv_heads} heads{experts}"


def hardware_name(d: Deployment) -> str:
    """The same for deployments that differ only in software and settings."""
    size = f"{d.model.params / 1e9:.3g}B {d.model.weight_dtype.replace('fp16', 'bf16')}"
    layout = " ".join(f"{name}{n}" for name, n in (("tp", d.tp), ("pp", d.pp), ("ep", d.ep), ("dp", d.dp)) if n > 1)
    return f"{shape_name(d.model)}, {size} | {d.gpu.name} {layout}".strip()


def era(d: Deployment) -> str | None:
    """vLLM's engine was rewritten in 0.8, and overlaps scheduling with the GPU from 0.14."""
    if d.engine.name != "vllm":
        return None
    number = d.engine.release
    if number is None:
        return None if d.foreign else LATEST_ERA
    return "before 0.8" if number < (0, 8) else "0.8 to 0.13" if number < (0, 14) else LATEST_ERA


def groups(d: Deployment) -> tuple[str | None, ...]:
    """The deployment's group at each of LEVELS, or None where that is not known."""
    model, gpu, engine, shape = d.model, d.gpu, d.engine.name, shape_name(d.model)
    bits = BITS[model.weight_dtype]
    native = native_tflops(model, gpu) > gpu.tflops
    precision = "16 bits" if bits >= 16 else f"{8 if bits >= 7 else 4} bits, {'native' if native else 'unpacked'}"
    software = f"{engine} {d.engine.version or ''}".strip()
    kv = f"kv {d.kv_dtype}" if KV_BYTES[d.kv_dtype or "auto"] < 2 else None
    settings = (hardware_name(d), software, kv, d.speculation and "speculative", d.engine.flags, d.source)
    return (
        "all",
        engine,
        era(d),
        gpu.vendor or None,
        gpu.family or None,
        gpu.name,
        precision,
        f"{engine} | {gpu.family or gpu.name} | {precision}",
        shape,
        d.source,
        d.source and f"{d.source} | {software}",
        d.source and f"{d.source} | {gpu.name}",
        f"{shape} | {precision} | {gpu.name} | {engine}",
        " | ".join(filter(None, settings)),
    )
