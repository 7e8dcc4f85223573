"""The KV cache that the predictor counts on, and whether to believe the one that a server reports."""

from functools import lru_cache
from typing import NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.values import GIB
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.budget import (
    kv_pool_bytes,
    longest_context,
    max_pool_bytes,
    missing_for_one,
    stage_budgets,
    state_blocks,
    stated_pool_bytes,
    stored_layout,
    token_bytes,
)
from sweepfit.predict.memory.defaults import scheduler_limits
from sweepfit.predict.memory.vllm import KvLayout, kv_layout


class KvCache(NamedTuple):
    """The KV cache of one rank."""

    read: KvLayout  # what attention reads
    stored: KvLayout  # what it takes up, in pages
    pool_bytes: float  # as vLLM would make it
    max_bytes: float  # the most that one request may take


@lru_cache(maxsize=1024)
def kv_cache(deployment: Deployment) -> KvCache:
    """Raises InputError for what `memory` and `size` would find no room for."""
    model, gpu, stored = deployment.model, deployment.gpu, stored_layout(deployment)
    budgets, most = stage_budgets(deployment), max_pool_bytes(deployment)
    if most <= 0 and not stated_pool_bytes(deployment):
        raise InputError(
            f"{model.name} does not fit: its weights take {max(budget.weights for budget in budgets) / GIB:,.1f} GiB "
            f"of each {gpu.name}, which has {gpu.memory_gib:,.1f}. Raise tp or pp, or use a smaller weight_dtype.",
            "tp",
        )
    # A draft keeps its own cache of every token in the same pool.
    own_share = (stored.full_per_token + stored.window_per_token) / token_bytes(deployment) if deployment.draft else 1
    pool = kv_pool_bytes(budgets) * own_share
    read = kv_layout(model, deployment.kv_dtype, deployment.tp)
    if deployment.measured:
        return KvCache(read, stored, pool, max(pool, most))
    if 0 < (blocks := state_blocks(deployment) or 0) < (deployment.max_num_seqs or 0):
        raise InputError(
            f"max_num_seqs {deployment.max_num_seqs:,} does not fit: vLLM needs a block of recurrent state for each "
            f"sequence, and has about {blocks:,}. Lower it, or raise tp.",
            "max_num_seqs",
        )
    if missing := missing_for_one(deployment, 1):
        raise InputError(
            f"{model.name} does not fit: {deployment.tp * deployment.pp} x {gpu.name} lacks {missing / GIB:,.1f} GiB "
            f"for the weights, the reserve and the activations of max_num_seqs {scheduler_limits(deployment)[0]:,}. "
            "Raise tp or pp, lower max_num_seqs, or use a smaller weight_dtype.",
            "tp",
        )
    return KvCache(read, stored, pool, stored.at(longest_context(deployment)))
