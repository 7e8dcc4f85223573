"""The time that llama.cpp takes for some layers on one device."""

from collections.abc import Mapping
from typing import NamedTuple

from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.memory.placement import layer_columns
from sweepfit.predict.memory.vllm import kv_layout, weight_bytes

HOP_MS = 0.02  # to start one copy between devices; assumed, as the measurements have none
RAM_GB_S, CPU_TFLOPS = 80.0, 1.0  # a desktop with two channels of DDR5
STAGE_TIMES = ("memory_ms", "compute_ms", "overhead_ms", "transfer_ms", "total_ms", "elapsed_ms")


class Efficiency(NamedTuple):
    """Shares of the data sheet's bandwidth and compute, and fixed costs."""

    weights: float
    experts: float
    kv: float
    compute: float
    attention: float
    layer_us: float
    routing_us: float


# benchmarks/llama_cpp.py prints these, and the held-out errors that give the interval.
EFFICIENCIES = {
    "cuda": Efficiency(0.852, 1, 0.695, 0.273, 0.141, 55.4, 29.7),
    "metal": Efficiency(1, 0.602, 1, 0.281, 0.0946, 103, 24.8),
    "other": Efficiency(1, 0.551, 0.836, 0.393, 0.133, 182, 26.4),
    "cpu": Efficiency(0.764, 0.233, 0.834, 1, 0.146, 378, 26.4),
}
INTERVAL = (0.69, 1.23)  # in multiples of the speed


class Stage(NamedTuple):
    device: str
    layers: range
    memory_ms: float
    compute_ms: float
    overhead_ms: float
    transfer_ms: float = 0.0  # to the next stage
    passed_bytes: float = 0.0
    elapsed_ms: float = 0.0  # from the start of the token to the end of this stage

    @property
    def total_ms(self) -> float:
        return self.memory_ms + self.compute_ms + self.overhead_ms + self.transfer_ms

    def scaled(self, factor: float) -> "Stage":
        memory, compute, overhead, transfer = (time * factor for time in self[2:6])
        return Stage(self.device, self.layers, memory, compute, overhead, transfer, self.passed_bytes)

    def as_row(self) -> dict[str, object]:
        times = {name: getattr(self, name) for name in STAGE_TIMES}
        return {"device": self.device, **layer_columns(self.layers), **times, "passed_bytes": round(self.passed_bytes)}


def cpu_device(ram_gib: float, ram_gb_s: float | None, tflops: float | None) -> Accelerator:
    figures = ram_gib, ram_gb_s or RAM_GB_S, tflops or CPU_TFLOPS
    return Accelerator("CPU", *figures, reserve_gib=min(4, ram_gib / 4), unified=True, family="cpu")


def backend(device: Accelerator) -> str:
    if device.family == "cpu":
        return "cpu"
    return {"AMD": "other", "Intel": "other", "Apple": "metal"}.get(device.vendor, "cuda")


def layers_time(
    model: ModelSpec,
    device: Accelerator,
    layers: range,
    context: float,
    sequences: int = 1,
    tokens_each: int = 1,
    kv_dtype: str = "auto",
    efficiencies: Mapping[str, Efficiency] = EFFICIENCIES,
) -> Stage:
    """One step through these layers, and through the head if they are the last."""
    reached, weights = efficiencies[backend(device)], weight_bytes(model)
    part, last, tokens = len(layers) / model.layers, layers.stop == model.layers, sequences * tokens_each
    in_use = model.experts_per_token / model.experts if model.experts else 0
    read = (part * weights.dense + last * weights.head) / reached.weights
    # Each token picks its experts at random, so one goes unread with a chance of (1 - in_use) ** tokens.
    read += part * weights.experts * (1 - (1 - in_use) ** tokens) / reached.experts
    read += part * sequences * kv_layout(model, kv_dtype).at(context) / reached.kv
    multiplied = part * (model.dense_params + in_use * model.expert_params) + last * model.embedding_params
    attended = model.full_layers * context + model.window_layers * min(context, model.window)
    attention = part * attended * model.heads * 2 * (model.kv_latent or model.head_dim)
    flops = 2 * tokens * (multiplied / reached.compute + attention / reached.attention)
    overhead_us = len(layers) * (reached.layer_us + bool(model.experts) * reached.routing_us)
    return Stage(
        device.name, layers, read / device.bandwidth_gb_s / 1e6, flops / device.tflops / 1e9, overhead_us / 1e3
    )


def transfer_ms(passed_bytes: float, sender: Accelerator, receiver: Accelerator) -> float:
    """Through the host: up one card's PCIe link, and down the next one's."""
    return sum(HOP_MS + passed_bytes / end.pcie_gb_s / 1e6 for end in (sender, receiver) if not end.unified)
