"""Where each GPU's memory goes under vLLM: weights, activations, reserve, and the KV cache in what is left."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from sweepfit.common.values import GIB
from sweepfit.configs.engine import Engine
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.defaults import scheduler_limits
from sweepfit.predict.memory.placement import DeviceMemory, missing_bytes
from sweepfit.predict.memory.vllm import Weights, forward_bytes, kv_layout, weight_bytes

GRAPHS_GIB_PER_LAYER = 0.027  # with graphs captured for every batch size up to the next figure
LARGEST_GRAPH_BATCH = 512
MLA_ROTARY_DIM = 64
UNSTATED_RELEASE = (0, 26)  # from the range 0.21 to 0.34, whose 0.92 every later release accepts too


class Overheads(NamedTuple):
    """Fitted on real start-ups: benchmarks/memory.py prints these."""

    base_gib: float = 0.1
    sampler_bytes: float = 16.96  # for each logit of max_num_seqs sequences
    vision_gib: float = 2.4  # the image encoder's peak, about half of which TP divides
    link_gib: float = 1.93  # NCCL's buffers, where ranks share NVLink


FITTED_OVERHEADS = Overheads()


class Budget(NamedTuple):
    """Bytes on one GPU. They add up to its memory; `kv_pool` is negative where the rest does not fit."""

    weights: float
    activations: float
    reserve: float  # the driver, CUDA graphs, communication buffers, and what gpu_memory_utilization leaves
    kv_pool: float
    layers: range


def default_memory_utilization(engine: Engine) -> float:
    release = engine.release or UNSTATED_RELEASE
    return 0.9 if release < (0, 20) else 0.92 if release < (0, 35) else 1.0


@lru_cache(maxsize=1024)
def stage_budgets(deployment: Deployment, overheads: Overheads = FITTED_OVERHEADS) -> tuple[Budget, ...]:
    """A GPU of each pipeline stage. Experts are spread over max(tp, ep) ranks; a draft sits on the last stage."""
    model, gpu, tp, pp = deployment.model, deployment.gpu, deployment.tp, deployment.pp
    release = deployment.engine.release or UNSTATED_RELEASE
    seqs, batch = scheduler_limits(deployment)

    weights, draft_bytes = weight_bytes(model), deployment.draft.weights if deployment.draft else 0
    in_layers = (weights.dense + _repeated_kv_weights(model, weights, tp)) / tp
    in_layers += weights.experts / max(tp, deployment.ep)
    # Every rank keeps RoPE's sines and cosines, in 16 bits, for each position.
    positions = max(model.max_context, model.rope_positions)
    rotations = 2 * positions * (MLA_ROTARY_DIM if model.kv_latent else model.head_dim)

    # vLLM sets aside the peak of a trial run: a full batch through a layer, or the sampler on every sequence.
    forward = forward_bytes(model, batch, tp) + bool(weights.vision) * overheads.vision_gib * GIB * (1 + 1 / tp) / 2
    peak = max(forward, overheads.sampler_bytes * seqs * model.vocab)

    utilization = deployment.gpu_memory_utilization or default_memory_utilization(deployment.engine)
    unused = (gpu.memory_gib - gpu.reserve_gib) * GIB * (1 - utilization)
    if unused < GIB and release >= (0, 35):  # these keep a margin of their own
        unused = max(GIB, 0.75 * peak)
    link_gib = overheads.link_gib if tp > 1 and gpu.link_gb_s else 0
    reserve = gpu.reserve_gib * GIB + unused + (overheads.base_gib + link_gib) * GIB
    # CUDA graphs have come out of the pool since 0.21.
    graphs_share = min(1, seqs / LARGEST_GRAPH_BATCH) if release >= (0, 21) else 0

    budgets = []
    for layers in _stage_layers(model.layers, pp):
        first, last = layers.start == 0, layers.stop == model.layers
        held = rotations + in_layers * len(layers) / model.layers + last * (weights.head + draft_bytes) / tp
        held += first * (weights.vision + (weights.embedding or (pp > 1) * weights.head)) / tp
        graphs = GRAPHS_GIB_PER_LAYER * GIB * len(layers) * graphs_share
        activations = peak if last else forward
        left = gpu.memory_bytes - held - activations - reserve - graphs
        budgets.append(Budget(held, activations, reserve + graphs, left, layers))
    return tuple(budgets)


def kv_pool_bytes(budgets: Sequence[Budget]) -> float:
    """The pool to set against `KvLayout.at`, which counts every layer: the tightest stage decides it."""
    return min(budget.kv_pool * budgets[-1].layers.stop / len(budget.layers) for budget in budgets)


def kv_pool_tokens(deployment: Deployment) -> int | None:
    """The pool in tokens that every attention layer keeps, or None for a model that has no such layers."""
    models = [deployment.model, deployment.draft.model] if deployment.draft else [deployment.model]
    layouts = [kv_layout(model, deployment.kv_dtype, deployment.tp, paged=True) for model in models]
    per_token = sum(layout.full_per_token + layout.window_per_token for layout in layouts)
    return max(0, int(kv_pool_bytes(stage_budgets(deployment)) / per_token)) if per_token else None


def stage_memory(deployment: Deployment, context: int, sequences: int) -> list[DeviceMemory]:
    """One GPU of each pipeline stage, while it holds these sequences."""
    model, draft, kv_dtype, tp = deployment.model, deployment.draft, deployment.kv_dtype, deployment.tp
    layout = kv_layout(model, kv_dtype, tp, paged=True)
    # While a prompt is being read, its window layers hold a whole batch beyond the window.
    batch = scheduler_limits(deployment)[1]
    cache = (sequences - 1) * layout.at(context) + layout._replace(window=layout.window + batch).at(context)
    draft_cache = sequences * kv_layout(draft.model, kv_dtype, tp).at(context) if draft else 0
    stages = []
    for weights, activations, reserve, _, layers in stage_budgets(deployment):
        kv = cache * len(layers) / model.layers + (draft_cache if layers.stop == model.layers else 0)
        stages.append(DeviceMemory(deployment.gpu, layers, weights, kv, activations, reserve, copies=tp))
    return stages


def missing_for_one(deployment: Deployment, context: int) -> float:
    """The bytes that a replica lacks to hold one sequence."""
    return missing_bytes(stage_memory(deployment, context, 1))


def with_draft_counted(deployment: Deployment) -> Deployment:
    """With its draft, if it has one, in the predictor's terms: the cost of a pass, and a smaller KV pool."""
    draft, speculation = deployment.draft, deployment.speculation
    if not draft or not speculation:
        return deployment
    return replace(
        deployment,
        speculation=speculation._replace(draft_cost=draft.cost(deployment.model, deployment.gpu, deployment.tp)),
        kv_cache_tokens=deployment.kv_cache_tokens or kv_pool_tokens(deployment) or None,
    )


def with_pool_stated(deployment: Deployment) -> Deployment:
    """As the predictor must be asked about it, so that the speed is that of the memory which is counted here."""
    last = stage_budgets(deployment)[-1]
    # Where the pool is under a quarter of what the weights leave, the predictor assumes that it has been made larger.
    cramped = 3 * last.kv_pool < last.activations + last.reserve
    if cramped or deployment.gpu_memory_utilization:
        deployment = replace(deployment, kv_cache_tokens=kv_pool_tokens(deployment) or None)
    return with_draft_counted(deployment)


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
