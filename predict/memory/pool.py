"""The KV cache that the predictor counts on, and whether to believe the one that a server reports."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.values import GIB
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import Load
from sweepfit.predict.memory.budget import (
    kv_pool_bytes,
    kv_pool_tokens,
    longest_context,
    max_pool_bytes,
    peak_sequence_bytes,
    stage_budgets,
    stage_memory,
    state_blocks,
    stated_pool_bytes,
    stored_layout,
    token_bytes,
)
from sweepfit.predict.memory.defaults import assumed_release, scheduler_limits
from sweepfit.predict.memory.placement import missing_bytes
from sweepfit.predict.memory.vllm import KvLayout, kv_layout

_MIN_MIXED_SHARE = 0.4  # of the counted pool. A miscount is by the number of groups of layers, which is 3 or more.
_RUNNING_TOLERANCE = 1.25  # throughput x TPOT counts preempted requests too


class KvCache(NamedTuple):
    """The KV cache of one rank."""

    read: KvLayout  # what attention reads
    stored: KvLayout  # what it takes up, in pages
    pool_bytes: float  # as vLLM would make it


@lru_cache(maxsize=4096)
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
        return KvCache(read, stored, pool)
    if 0 < (blocks := state_blocks(deployment) or 0) < (deployment.max_num_seqs or 0):
        raise InputError(
            f"max_num_seqs {deployment.max_num_seqs:,} does not fit: vLLM needs a block of recurrent state for each "
            f"sequence, and has about {blocks:,}. Lower it, or raise tp.",
            "max_num_seqs",
        )
    if missing := missing_bytes(stage_memory(deployment, 1, 1)):
        raise InputError(
            f"{model.name} does not fit: {deployment.tp * deployment.pp} x {gpu.name} lacks "
            f"{max(missing / GIB, 0.1):,.1f} GiB for the weights, the reserve and the activations of max_num_seqs "
            f"{scheduler_limits(deployment)[0]:,}. Raise tp or pp, lower max_num_seqs, or use a smaller weight_dtype.",
            "tp",
        )
    return KvCache(read, stored, pool)


@lru_cache(maxsize=1024)
def max_request_bytes(deployment: Deployment, tokens: float) -> float:
    """The most that one request may take. It takes a search, which is spared where so many tokens clearly fit."""
    _, stored, pool_bytes = kv_cache(deployment)
    if deployment.measured:
        return max(pool_bytes, max_pool_bytes(deployment))
    if peak_sequence_bytes(deployment, round(tokens)) < pool_bytes / 2:
        return pool_bytes
    return stored.at(_longest_context(replace(deployment, prefill_gpus=0)))


_longest_context = lru_cache(maxsize=4096)(longest_context)


class CheckedPool(NamedTuple):
    tokens: int | None  # in every attention layer, as `Deployment.kv_cache_tokens` is
    doubt: str | None = None  # why the reported figure is not believed


def check_reported_pool(deployment: Deployment, load: Load, max_model_len: int | None, running: float) -> CheckedPool:
    """What to believe of a server's `kv_cache_tokens`, given that `running` requests of `load` ran at once."""
    reported, layout, per_token = deployment.kv_cache_tokens, stored_layout(deployment), token_bytes(deployment)
    if not reported or not per_token:
        return CheckedPool(None)

    def doubted(why: str) -> CheckedPool:
        return CheckedPool(None, f"the reported KV cache of {reported:,} tokens is not believed: {why}")

    tokens, counted = reported, kv_pool_tokens(replace(deployment, kv_cache_tokens=None)) or 0
    if layout.state or layout.window_per_token:
        if assumed_release(deployment) >= (0, 21):
            # The figure is max_model_len times the requests of that length that fit.
            if not max_model_len:
                return doubted("for a model with windows or states it depends on max_model_len, which is not known")
            tokens = round(reported / max_model_len * peak_sequence_bytes(deployment, max_model_len) / per_token)
        if tokens < _MIN_MIXED_SHARE * counted:
            return doubted("it is far less than the card has room for, as when blocks of several kinds are miscounted")
    if not stated_pool_bytes(replace(deployment, kv_cache_tokens=tokens)):
        return doubted(f"it would take {tokens * per_token / GIB:,.0f} GiB of each {deployment.gpu.name}")
    held = running / deployment.dp * layout.at(load.input_tokens * (1 - load.cache_hit))
    if held > _RUNNING_TOLERANCE * tokens * per_token:
        return doubted(f"it could not hold the prompts of the {running:,.0f} requests that ran at once")
    return CheckedPool(tokens)
