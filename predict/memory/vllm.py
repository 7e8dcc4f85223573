"""Where a GPU's memory goes under vLLM: weights, activations, reserve, and the KV cache in what is left."""

import math
from typing import NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.values import GIB, choice
from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.engine import Engine
from sweepfit.configs.models.spec import BITS, GGUF_BITS, ModelSpec

# Bytes for a cached value. q8_0 and q4_0 are llama.cpp's.
KV_BYTES = {
    "auto": 2, "bf16": 2, "fp16": 2, "bfloat16": 2, "float16": 2, "f16": 2, "fp32": 4, "fp8": 1, "fp8_e4m3": 1,
    "fp8_e5m2": 1, "int8": 1, "q8_0": 1.0625, "q4_0": 0.5625,
}  # fmt: skip


class Weights(NamedTuple):
    """Bytes of the whole model, over all ranks."""

    dense: float  # in the layers, and read at every step
    experts: float  # all the routed experts
    head: float  # the output matrix, read at every step
    embedding: float  # only looked up; 0 where the head serves as it
    vision: float

    @property
    def total(self) -> float:
        return sum(self)


class KvLayout(NamedTuple):
    """One rank's bytes of cache for one sequence, over all the layers."""

    full_per_token: float
    window_per_token: float
    window: int
    state: float

    def at(self, context: float) -> float:
        return self.full_per_token * context + self.window_per_token * min(context, self.window) + self.state

    def longest(self, room: float) -> float:
        """The longest context whose cache fits in `room` bytes."""
        if room < self.at(self.window):
            return max(0, room - self.state) / (self.full_per_token + self.window_per_token or math.inf)
        return self.window + (room - self.at(self.window)) / self.full_per_token if self.full_per_token else math.inf


class Overheads(NamedTuple):
    """Fitted on real start-ups: benchmarks/memory.py prints these."""

    base_gib: float = 0.1
    sampler_bytes: float = 16.96  # for each logit of max_num_seqs sequences
    vision_gib: float = 2.4  # the image encoder's peak, about half of which TP divides
    link_gib: float = 1.93  # NCCL's buffers, where ranks share NVLink


class Budget(NamedTuple):
    """Bytes on one GPU. They add up to its memory; `kv_pool` is negative where the rest does not fit."""

    weights: float
    activations: float
    reserve: float  # the driver, CUDA graphs, communication buffers, and what gpu_memory_utilization leaves
    kv_pool: float
    layers: range


def weight_bytes(model: ModelSpec) -> Weights:
    dtype = model.weight_dtype
    bits = model.weight_bits or BITS[dtype]
    plain = head = table = 32.0 if dtype == "fp32" else 16.0
    quantized = model.quantized
    if dtype == "mxfp4_moe":
        plain, head, table, quantized = 8.5, 8.5, 8.5, "experts"
    elif dtype in GGUF_BITS:
        plain, head, table = bits, max(bits, GGUF_BITS["q6_k"]), bits
    attention = min(model.attention_params, model.dense_params)
    unquantized = {"all": 0, "mlp": attention, "experts": model.dense_params}[quantized]
    return Weights(
        dense=(unquantized * plain + (model.dense_params - unquantized) * bits) / 8,
        experts=model.expert_params * bits / 8,
        head=model.embedding_params * head / 8,
        embedding=0 if model.tied_embeddings else model.embedding_params * table / 8,
        vision=0 if dtype in GGUF_BITS else model.vision_params * plain / 8,
    )


def kv_layout(model: ModelSpec, kv_dtype: str | None = "auto", tp: int = 1, *, paged: bool = False) -> KvLayout:
    """`paged` gives the room taken in vLLM's pool, which pads layers of two kinds to groups of equal size."""
    kind = choice("kv_dtype", kv_dtype or "auto", KV_BYTES)
    value = 4 if kind == "auto" and model.weight_dtype == "fp32" else KV_BYTES[kind]
    # Every rank keeps the whole latent of MLA, and at least one KV head otherwise.
    full = model.kv_latent or 2 * math.ceil(model.kv_heads / tp) * model.head_dim
    window = 2 * math.ceil((model.window_kv_heads or model.kv_heads) / tp) * (model.window_head_dim or model.head_dim)
    counts = [model.full_layers, model.window_layers]
    if paged and min(counts):
        group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
        counts = [math.ceil(count / group) * group for count in counts]
    return KvLayout(counts[0] * full * value, counts[1] * window * value, model.window, model.state_bytes / tp)


def check_parallel(model: ModelSpec, tp: int, pp: int = 1) -> None:
    if tp not in (sizes := tp_sizes(model)):
        raise InputError(
            f"tp must divide the {model.heads} attention heads of {model.name} and suit its {model.kv_heads} KV heads: "
            f"it takes {', '.join(map(str, sizes))}, not {tp}.",
            "tp",
        )
    if not 1 <= pp <= model.layers:
        raise InputError(f"pp takes 1 to {model.layers}, the layers of {model.name}, not {pp}.", "pp")


def tp_sizes(model: ModelSpec) -> list[int]:
    sizes = (tp for tp in range(1, model.heads + 1) if model.heads % tp == 0)
    return [tp for tp in sizes if model.kv_heads % tp == 0 or tp % model.kv_heads == 0]


def scheduler_defaults(gpu: Accelerator) -> tuple[int, int]:
    """vLLM's max_num_seqs and max_num_batched_tokens on this device."""
    if gpu.memory_gib >= 160:
        return 1024, 16384
    return (1024, 8192) if gpu.memory_gib >= 70 and "a100" not in gpu.name.lower() else (256, 2048)


def default_memory_utilization(engine: Engine) -> float:
    release = _release(engine)
    return 0.9 if release < (0, 20) else 0.92 if release < (0, 35) else 1.0


def stage_budgets(
    model: ModelSpec,
    gpu: Accelerator,
    *,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    max_num_seqs: int | None = None,
    max_num_batched_tokens: int | None = None,
    gpu_memory_utilization: float | None = None,
    engine: Engine = Engine(),  # noqa: B008
    draft_bytes: float = 0,
    overheads: Overheads = Overheads(),  # noqa: B008
) -> list[Budget]:
    """A GPU of each pipeline stage. Experts are spread over max(tp, ep) ranks; a draft sits on the last stage."""
    defaults = scheduler_defaults(gpu)
    seqs, batch = max_num_seqs or defaults[0], max_num_batched_tokens or defaults[1]
    weights, usable = weight_bytes(model), (gpu.memory_gib - gpu.reserve_gib) * GIB
    in_layers = (weights.dense + _repeated_kv_weights(model, weights, tp)) / tp + weights.experts / max(tp, ep)
    rotations = 2 * max(model.max_context, model.rope_positions) * (64 if model.kv_latent else model.head_dim)
    forward = forward_bytes(model, batch, tp) + bool(weights.vision) * overheads.vision_gib * GIB * (1 + 1 / tp) / 2
    peak = max(forward, overheads.sampler_bytes * seqs * model.vocab)
    unused = usable * (1 - (gpu_memory_utilization or default_memory_utilization(engine)))
    if unused < GIB and _release(engine) >= (0, 35):
        unused = max(GIB, 0.75 * peak)
    reserve = (
        gpu.reserve_gib * GIB
        + unused
        + (overheads.base_gib + overheads.link_gib * (tp > 1 and gpu.link_gb_s > 0)) * GIB
    )
    budgets = []
    for layers in _stage_layers(model.layers, pp):
        first, last = layers.start == 0, layers.stop == model.layers
        held = rotations + in_layers * len(layers) / model.layers + last * (weights.head + draft_bytes) / tp
        held += first * (weights.vision + (weights.embedding or (pp > 1) * weights.head)) / tp
        # CUDA graphs have come out of the pool since 0.21.
        graphs = 0.027 * GIB * len(layers) * min(1, seqs / 512) if _release(engine) >= (0, 21) else 0
        activations = peak if last else forward
        left = gpu.memory_bytes - held - activations - reserve - graphs
        budgets.append(Budget(held, activations, reserve + graphs, left, layers))
    return budgets


def kv_pool_bytes(budgets: list[Budget]) -> float:
    """The pool to set against `KvLayout.at`, which counts every layer: the tightest stage decides it."""
    return min(budget.kv_pool * budgets[-1].layers.stop / len(budget.layers) for budget in budgets)


def forward_bytes(model: ModelSpec, tokens: float, tp: int = 1) -> float:
    """The 16-bit tensors alive in one layer while it works on this many tokens."""
    in_use = model.active_params - model.embedding_params * (2 - model.tied_embeddings)
    mlp = max(in_use - model.attention_params, in_use / 2) / (model.layers * model.hidden)
    return 2 * tokens * (mlp / tp + 4 * model.hidden)


def _repeated_kv_weights(model: ModelSpec, weights: Weights, tp: int) -> float:
    """Ranks beyond the KV heads hold copies of the key and value projections."""
    if model.kv_latent or tp <= model.kv_heads:
        return 0
    copies = 2 * (tp - model.kv_heads) * model.head_dim * model.hidden * (model.layers - model.state_layers)
    return copies * weights.dense / model.dense_params


def _stage_layers(layers: int, pp: int) -> list[range]:
    """As vLLM splits them: the odd layers go to the stages before the last."""
    counts = [layers // pp + (pp - 1 - layers % pp <= stage < pp - 1) for stage in range(pp)]
    return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(pp)]


def _release(engine: Engine) -> tuple[int, int]:
    """With no version, one from the range 0.21 to 0.34, whose 0.92 every later release accepts too."""
    return engine.release or (0, 26)
