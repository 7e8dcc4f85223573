"""Where each GPU's memory goes under vLLM: weights, activations, reserve, and the KV cache in what is left."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from sweepfit.common.values import GIB
from sweepfit.configs.models.spec import ModelSpec
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.defaults import (
    assumed_release,
    grows_its_pool,
    memory_utilization,
    scheduler_limits,
    stated_utilization,
)
from sweepfit.predict.memory.placement import DeviceMemory, max_that_fits, missing_bytes
from sweepfit.predict.memory.vllm import MAX_CONTEXT, KvLayout, Weights, forward_bytes, kv_layout, weight_bytes

GRAPHS_GIB_PER_LAYER = 0.027  # with graphs captured for every batch size up to the next figure
LARGEST_GRAPH_BATCH = 512
MLA_ROTARY_DIM = 64
# Whoever ran a model that barely fits has changed the settings, to get this share of what the weights leave.
MIN_POOL_SHARE = 0.25
POOL_TOLERANCE = 1.1  # of a stated pool over the most that we count room for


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


@lru_cache(maxsize=1024)
def stage_budgets(deployment: Deployment) -> tuple[Budget, ...]:
    """A GPU of each pipeline stage. A stated pool, or the fact that it ran, overrules the count."""
    budgets = counted_budgets(deployment)
    counted, pool = kv_pool_bytes(budgets), stated_pool_bytes(deployment)
    if not pool and deployment.measured and (counted <= 0 or not stated_utilization(deployment)):
        pool = max(counted, MIN_POOL_SHARE * max_pool_bytes(deployment))
    if pool <= 0 or pool == counted:
        return budgets
    resized = []
    for weights, activations, reserve, left, layers in budgets:
        kv_pool = pool * len(layers) / deployment.model.layers
        rest = activations + reserve + left - kv_pool
        activations = min(activations, max(rest, 0))
        resized.append(Budget(weights, activations, rest - activations, kv_pool, layers))
    return tuple(resized)


@lru_cache(maxsize=1024)
def counted_budgets(deployment: Deployment, overheads: Overheads = FITTED_OVERHEADS) -> tuple[Budget, ...]:
    """From the settings alone. Experts are spread over max(tp, ep) ranks; a draft sits on the last stage."""
    model, gpu, tp, pp = deployment.model, deployment.gpu, deployment.tp, deployment.pp
    seqs, batch = scheduler_limits(deployment)

    weights, draft_bytes = weight_bytes(model), deployment.draft.weights if deployment.draft else 0
    in_layers = (weights.dense + _repeated_kv_weights(model, weights, tp)) / tp
    in_layers += weights.experts / max(tp, deployment.ep)
    # Every rank keeps RoPE's sines and cosines, in 16 bits, for each position.
    positions = max(model.max_context, model.rope_positions)
    rotations = 2 * positions * (MLA_ROTARY_DIM if model.kv_latent else model.head_dim)

    # vLLM sets aside the peak of a trial run: a full batch through a layer, or the sampler on every sequence.
    forward = forward_bytes(model, batch, tp) + bool(weights.vision) * overheads.vision_gib * GIB * (1 + 1 / tp) / 2
    ranks = max(tp, deployment.ep) if deployment.model_version > 1 and model.experts else tp
    forward += (ranks / tp - 1) * batch * model.hidden * 2  # the tokens of the replicas that share its experts
    peak = max(forward, overheads.sampler_bytes * seqs * model.vocab)

    unused = (gpu.memory_gib - gpu.reserve_gib) * GIB * (1 - memory_utilization(deployment))
    if unused < GIB and grows_its_pool(deployment):
        unused = max(GIB, 0.75 * peak)
    link_gib = overheads.link_gib if ranks > 1 and gpu.link_gb_s and not _on_tpu(deployment) else 0
    reserve = gpu.reserve_gib * GIB + unused + (overheads.base_gib + link_gib) * GIB
    # CUDA graphs have come out of the pool since 0.21.
    graphs_share = min(1, seqs / LARGEST_GRAPH_BATCH) if assumed_release(deployment) >= (0, 21) else 0
    if deployment.model_version > 1 and deployment.engine.eager:
        graphs_share = 0
    if _on_tpu(deployment):  # its worker makes no trial run: the pool is all of the share that the weights leave
        forward = peak = graphs_share = 0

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


def max_pool_bytes(deployment: Deployment) -> float:
    """What the weights leave: no setting gives a larger pool."""
    gpu, weights = deployment.gpu, max(budget.weights for budget in counted_budgets(deployment))
    return (gpu.memory_bytes - gpu.reserve_gib * GIB - weights) * deployment.pp


def stated_pool_bytes(deployment: Deployment) -> float:
    """Of `kv_cache_tokens`; 0 where that is not given, or is more than the cards can hold."""
    stated = (deployment.kv_cache_tokens or 0) * token_bytes(deployment)
    # A cache whose format went unrecorded may have been in FP8.
    room = max_pool_bytes(deployment) * POOL_TOLERANCE * (2 if deployment.kv_dtype is None else 1)
    return stated if stated <= room else 0


@lru_cache(maxsize=1024)
def stored_layout(deployment: Deployment) -> KvLayout:
    """What a sequence takes up in one rank's pool."""
    model, kv_dtype, tp = deployment.model, deployment.kv_dtype, deployment.tp
    if not _on_tpu(deployment) or (model.window_head_dim or model.head_dim) == model.head_dim:
        return kv_layout(model, kv_dtype, tp, paged=True)
    # tpu-inference (runner/kv_cache_manager.py) has no windows where head sizes differ, as in Gemma 4.
    layout = kv_layout(model, kv_dtype, tp)
    return layout._replace(full_per_token=layout.full_per_token + layout.window_per_token, window_per_token=0)


def token_bytes(deployment: Deployment) -> float:
    """One token in every attention layer, a draft's too."""
    layouts = [stored_layout(deployment)]
    if deployment.draft:
        layouts.append(kv_layout(deployment.draft.model, deployment.kv_dtype, deployment.tp, paged=True))
    return sum(layout.full_per_token + layout.window_per_token for layout in layouts)


def kv_pool_tokens(deployment: Deployment) -> int | None:
    """The pool in tokens that every attention layer keeps, or None for a model that has no such layers."""
    per_token = token_bytes(deployment)
    return max(0, int(kv_pool_bytes(stage_budgets(deployment)) / per_token + 1e-6)) if per_token else None


def _state_block_bytes(deployment: Deployment) -> float:
    """0 unless vLLM wants a block for each of max_num_seqs, as it does to capture a hybrid model's CUDA graphs.

    A page is the size of one layer's state, and a block is a page in each layer of a group.
    """
    model, engine = deployment.model, deployment.engine
    if not model.state_layers or assumed_release(deployment) < (0, 20) or engine.eager or _on_tpu(deployment):
        return 0
    counts = [count for count in (model.full_layers, model.window_layers, model.state_layers) if count]
    group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    return stored_layout(deployment).state / model.state_layers * group


def state_blocks(deployment: Deployment) -> int | None:
    """The largest max_num_seqs with which vLLM starts a hybrid model. None where there is no such limit."""
    block = _state_block_bytes(deployment)
    return max(0, int(kv_pool_bytes(stage_budgets(deployment)) / block)) if block else None


def max_num_seqs_to_start(deployment: Deployment) -> int | None:
    """What to give vLLM where its default is, or may be, above the state blocks. A tenth is kept in hand."""
    blocks = state_blocks(deployment)
    if blocks is None or deployment.max_num_seqs or scheduler_limits(deployment)[0] <= 0.9 * blocks:
        return None
    return max(1, int(0.9 * blocks))


def peak_sequence_bytes(deployment: Deployment, context: int) -> float:
    """While a prompt is being read, window layers hold a batch beyond the window; from 0.26, every batch in flight."""
    layout, batch = stored_layout(deployment), scheduler_limits(deployment)[1]
    in_flight = batch * (deployment.pp + 1 if assumed_release(deployment) >= (0, 26) else 1)
    return layout._replace(window=layout.window + in_flight).at(context)


def stage_memory(deployment: Deployment, context: int, sequences: int) -> list[DeviceMemory]:
    """One GPU of each pipeline stage, while it holds these sequences."""
    model, draft, tp, layout = deployment.model, deployment.draft, deployment.tp, stored_layout(deployment)
    cache = (sequences - 1) * layout.at(context) + peak_sequence_bytes(deployment, context)
    if deployment.max_num_seqs and not deployment.measured:
        cache = max(cache, deployment.max_num_seqs * _state_block_bytes(deployment))
    draft_cache = sequences * kv_layout(draft.model, deployment.kv_dtype, tp).at(context) if draft else 0
    stages = []
    for weights, activations, reserve, _, layers in stage_budgets(deployment):
        kv = cache * len(layers) / model.layers + (draft_cache if layers.stop == model.layers else 0)
        stages.append(DeviceMemory(deployment.gpu, layers, weights, kv, activations, reserve, copies=tp))
    return stages


@lru_cache(maxsize=4096)
def missing_for_one(deployment: Deployment, context: int) -> float:
    """The bytes that a replica lacks to hold one sequence: with separate pools, one of each."""
    pools = filter(None, (deployment, deployment.prefill_pool))
    return sum(missing_bytes(stage_memory(pool, context, 1)) for pool in pools)


def longest_context(deployment: Deployment) -> int:
    """Of one sequence, by memory alone."""
    return max_that_fits(lambda length: not missing_for_one(deployment, length), MAX_CONTEXT)


def with_draft_counted(deployment: Deployment) -> Deployment:
    """With the cost of a pass of its draft, if it has one."""
    draft, speculation = deployment.draft, deployment.speculation
    if not draft or not speculation:
        return deployment
    cost = draft.cost(deployment.model, deployment.gpu, deployment.tp)
    return replace(deployment, speculation=speculation._replace(draft_cost=cost))


def _on_tpu(deployment: Deployment) -> bool:
    return deployment.gpu.family == "tpu" and deployment.model_version > 1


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
