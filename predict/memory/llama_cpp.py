"""The time for one token under llama.cpp, stage by stage. One device works at a time, so the stages add up."""

import math
from collections.abc import Iterable, Mapping
from statistics import median
from typing import NamedTuple

from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.memory.placement import Desk, Share
from sweepfit.predict.memory.vllm import kv_layout, weight_bytes

HOP_MS = 0.02  # to start one copy between devices; assumed, as the measurements have none


class Efficiency(NamedTuple):
    """Shares of the data sheet's bandwidth and compute, and fixed costs."""

    weights: float
    experts: float
    kv: float
    compute: float
    attention: float
    layer_us: float
    routing_us: float


# benchmarks/desk.py prints these, and the held-out errors that give the interval.
EFFICIENCIES = {
    "cuda": Efficiency(0.852, 1, 0.695, 0.273, 0.141, 55.4, 29.7),
    "metal": Efficiency(1, 0.602, 1, 0.281, 0.0946, 103, 24.8),
    "other": Efficiency(1, 0.551, 0.836, 0.393, 0.133, 182, 26.4),
    "cpu": Efficiency(0.764, 0.233, 0.834, 1, 0.146, 378, 26.4),
}
INTERVAL = (0.69, 1.23)


class Stage(NamedTuple):
    device: str
    layers: range
    memory_ms: float
    compute_ms: float
    overhead_ms: float
    transfer_ms: float = 0.0  # to the next stage
    passed_bytes: float = 0.0

    @property
    def total_ms(self) -> float:
        return self.memory_ms + self.compute_ms + self.overhead_ms + self.transfer_ms

    def scaled(self, factor: float) -> "Stage":
        memory, compute, overhead, transfer = (time * factor for time in self[2:6])
        return Stage(self.device, self.layers, memory, compute, overhead, transfer, self.passed_bytes)


def backend(device: Accelerator) -> str:
    return (
        "cpu"
        if device.family == "cpu"
        else {"AMD": "other", "Intel": "other", "Apple": "metal"}.get(device.vendor, "cuda")
    )


def layers_time(
    model: ModelSpec,
    device: Accelerator,
    layers: range,
    context: float,
    sequences: int = 1,
    *,
    tokens_each: int = 1,
    kv_dtype: str = "auto",
    efficiencies: Mapping[str, Efficiency] = EFFICIENCIES,
) -> Stage:
    """One step through these layers, and through the head if they are the last."""
    k, weights = efficiencies[backend(device)], weight_bytes(model)
    part, last, tokens = len(layers) / model.layers, layers.stop == model.layers, sequences * tokens_each
    in_use = model.experts_per_token / model.experts if model.experts else 0
    read = (part * weights.dense + last * weights.head) / k.weights
    read += part * weights.experts * (1 - (1 - in_use) ** tokens) / k.experts
    read += part * sequences * kv_layout(model, kv_dtype).at(context) / k.kv
    multiplied = part * (model.dense_params + in_use * model.expert_params) + last * model.embedding_params
    attended = model.full_layers * context + model.window_layers * min(context, model.window)
    attention = part * attended * model.heads * 2 * (model.kv_latent or model.head_dim)
    flops = 2 * tokens * (multiplied / k.compute + attention / k.attention)
    overhead_us = len(layers) * (k.layer_us + bool(model.experts) * k.routing_us)
    return Stage(
        device.name, layers, read / device.bandwidth_gb_s / 1e6, flops / device.tflops / 1e9, overhead_us / 1e3
    )


def token_stages(
    desk: Desk, shares: list[Share], context: int, sequences: int, slowdowns: Mapping[str, float]
) -> list[Stage]:
    """`slowdowns` multiply the times of devices, by name. With a draft, a step's time is shared among its tokens."""
    model, draft = desk.model, desk.draft
    used = [share for share in shares if share.layers]
    tokens_each = 1 + (draft.tokens if draft else 0)
    passed = 4 * model.hidden * sequences * tokens_each
    stages = []
    for share, following in zip(used, [*used[1:], None], strict=True):
        device = share.device
        stage = layers_time(
            model, device, share.layers, context, sequences, tokens_each=tokens_each, kv_dtype=desk.kv_dtype
        )
        stage = stage.scaled(slowdowns.get(device.name, 1))
        if following:
            # Through the host: up one card's PCIe link, and down the next one's.
            links = [end.pcie_gb_s for end in (device, following.device) if not end.unified]
            transfer_ms = sum(HOP_MS + passed / link / 1e6 for link in links)
            stage = stage._replace(transfer_ms=transfer_ms, passed_bytes=passed)
        stages.append(stage)
    if draft is None:
        return stages
    host = used[-1].device
    proposing = layers_time(draft.model, host, range(draft.model.layers), context, sequences, kv_dtype=desk.kv_dtype)
    proposing = proposing._replace(device=f"{host.name} (draft)", layers=range(0))
    stages.append(proposing.scaled(draft.tokens * slowdowns.get(host.name, 1)))
    return [stage.scaled(1 / draft.tokens_per_step) for stage in stages]


def slowdown(ratios: Iterable[float]) -> float:
    """From measured over predicted times. A median, so that one bad run does no harm, shrunk while they are few."""
    logs = [math.log(ratio) for ratio in ratios]
    return math.exp(median(logs) * len(logs) / (len(logs) + 0.1))
