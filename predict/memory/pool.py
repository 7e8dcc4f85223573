"""The KV cache that the predictor counts on."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.values import GIB
from sweepfit.configs.engine import Engine
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.memory.budget import kv_pool_bytes, stage_budgets
from sweepfit.predict.memory.vllm import KvLayout, kv_layout

_UNSTATED_VERSION = Engine(version="0.11")  # of others' results
# Whoever serves a model that barely fits has raised gpu_memory_utilization, to get this share of what is free.
_MIN_POOL_SHARE = 0.25


class KvCache(NamedTuple):
    """The KV cache of one rank."""

    read: KvLayout  # what attention reads
    stored: KvLayout  # what it takes up, in pages
    pool_bytes: float  # as vLLM would make it
    max_bytes: float  # the most that any setting could give


@lru_cache(maxsize=1024)
def kv_cache(deployment: Deployment) -> KvCache:
    model, gpu = deployment.model, deployment.gpu
    read, stored = (kv_layout(model, deployment.kv_dtype, deployment.tp, paged=paged) for paged in (False, True))
    unstated = deployment.foreign and not deployment.engine.version
    budgets = stage_budgets(replace(deployment, engine=_UNSTATED_VERSION) if unstated else deployment)
    weights = max(budget.weights for budget in budgets)
    free = (gpu.memory_bytes - gpu.reserve_gib * GIB - weights) * deployment.pp
    if stated := (deployment.kv_cache_tokens or 0) * (stored.full_per_token + stored.window_per_token):
        return KvCache(read, stored, stated, max(free, stated))
    if free <= 0:
        raise InputError(
            f"{model.name} does not fit: its weights take {weights / GIB:,.1f} GiB of each {gpu.name}, which has "
            f"{gpu.memory_gib:,.1f}. Raise tp or pp, or use a smaller weight_dtype.",
            "tp",
        )
    return KvCache(read, stored, max(kv_pool_bytes(budgets), free * _MIN_POOL_SHARE), free)
