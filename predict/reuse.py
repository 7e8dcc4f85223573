"""For loads whose hit rate is a result, conversations and traces: their caches, and what was assumed."""

from dataclasses import replace

import numpy as np

from sweepfit.common.values import GIB
from sweepfit.configs.conversations import Conversations
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.calibration.intervals import belief_about
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import Load
from sweepfit.predict.memory.pool import kv_cache
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.conversations import cache_hit
from sweepfit.predict.model.histories import conversations_on
from sweepfit.predict.model.number import Array
from sweepfit.predict.model.serving import serve
from sweepfit.predict.model.step import Case, as_run
from sweepfit.predict.prediction import Estimate

_HIT_NOISE = 0.015  # the closed form is this near to the scheduler's hit rate four times in five
_CLIFF_DOUBT = 0.08  # the deviation of the log of where the cliff is, even in a cache of known size: a judgement


def hit_estimate(deployment: Deployment, load: Load, calibration: Calibration, hit: float) -> Estimate:
    coef = belief_about(deployment, calibration).drawn_coefficients
    doubt = np.random.default_rng(0).lognormal(0, _CLIFF_DOUBT, len(coef.idle_pool))
    coef = replace(coef, idle_pool=coef.idle_pool * doubt)
    case: Case[Array] = as_run(case_of(deployment, load), coef)  # type: ignore[arg-type]
    low, high = np.percentile(cache_hit(case, serve(case, coef)), (10, 90)).tolist()
    noise = _HIT_NOISE * bool(case.history_tokens)
    return Estimate(hit, max(min(low, hit - noise), 0), min(max(high, hit + noise), 1))


def ended_early(deployment: Deployment, talk: Conversations, above_share: float = 0) -> list[str]:
    ran = conversations_on(deployment, talk)
    if ran.ended_share <= above_share:
        return []
    stated = ran.max_context in (deployment.model.max_context, talk.max_context)
    return [
        f"{ran.ended_share:.0%} of conversations would outgrow the {ran.max_context:,} tokens of "
        f"{'the context' if stated else 'the KV cache'}, and are taken to end after turn {ran.max_turns}: the mean "
        f"prompt is {ran.prompt_tokens:,.0f} tokens, not {ran._replace(max_context=0).prompt_tokens:,.0f}."
    ]


def conversation_notes(deployment: Deployment, load: Load, case: Case) -> list[str]:
    assert load.conversations
    notes, model = ended_early(deployment, load.conversations), deployment.model
    if load.kv_offload_gib and case.offload_sequences <= case.kv_sequences:
        notes.append(
            f"The offload adds nothing: it keeps a copy of the GPUs' cache too, so it must be over "
            f"{kv_cache(deployment).pool_bytes * deployment.tp * deployment.pp / GIB:,.0f} GiB."
        )
    elif load.kv_offload_gib:
        notes.append("No measurement checks the offload, which is taken to run at 70% of PCIe's speed.")
    if model.state_layers or model.window_layers:
        notes.append("Windows and states are taken as cached as in vLLM 0.35. Older releases may find far less.")
    return notes


def replica_cache_tokens(deployment: Deployment, prompt_tokens: float, kv_offload_gib: float) -> float:
    """Of prompts of this length, each with its windows and state. The host's cache has the GPUs' in it too."""
    cache = kv_cache(deployment)
    held_bytes = max(cache.pool_bytes, kv_offload_gib * GIB / (deployment.tp * deployment.pp))
    return held_bytes / cache.stored.at(prompt_tokens) * prompt_tokens


def scattered_hit(hit: float, shared: float, replicas: int) -> float:
    """Under random routing: every replica has the share of a prompt that is common, and only one has the rest."""
    return min(shared, hit) + max(hit - shared, 0) / replicas
