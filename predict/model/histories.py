"""What conversations leave in a deployment's cache, and look for there, as numbers of the step-time model."""

import math
from dataclasses import replace

import numpy as np

from sweepfit.common.values import GIB
from sweepfit.configs.conversations import Conversations
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import Load
from sweepfit.predict.memory.pool import kv_cache, max_request_bytes
from sweepfit.predict.model.attention import attention
from sweepfit.predict.model.block_pool import BLOCK_TOKENS
from sweepfit.predict.model.number import Array
from sweepfit.predict.model.step import Case

_RELOAD_SHARE = 0.7  # of PCIe's peak, at which an offloaded cache is copied back: a judgement, not a fit


def conversations_on(deployment: Deployment, conversations: Conversations) -> Conversations:
    """Ended at the model's context, or at the longest that the KV cache holds."""
    talk = conversations.within(deployment.model.max_context)
    held = kv_cache(deployment).stored.longest(max_request_bytes(deployment, talk.longest_tokens))
    return talk if held >= talk.longest_tokens else talk.within(max(int(held), 1))


def mean_turn(deployment: Deployment, load: Load, talk: Conversations) -> Load:
    """The turns as single requests, in a cache that forgets nothing."""
    history = float(np.average(_histories(deployment, talk, load.scattered_over), weights=talk.reach()))
    hit, rate = (talk.system_tokens + history) / talk.prompt_tokens, load.rate and load.rate * sum(talk.reach())
    single = replace(load, conversations=None, rate=rate, input_tokens=talk.prompt_tokens)
    return replace(single, cache_hit=hit, shared_tokens=talk.system_tokens)


def _histories(deployment: Deployment, talk: Conversations, scattered_over: int) -> Array:
    """The tokens of its own that a first turn finds in a cache that forgets nothing, and a second, and so on."""
    stored, model, earlier = kv_cache(deployment).stored, deployment.model, np.arange(talk.max_turns)
    # A replica that gets a share p of the turns last saw the one j back with chance p (1 - p)^(j - 1). Summed over j:
    elsewhere = 1 - 1 / scattered_over
    known = earlier - elsewhere * scattered_over * (1 - elsewhere**earlier)
    # Only whole blocks are found. Windows and states are kept as at the last prompt's end, so its answer is read again.
    block, answer = BLOCK_TOKENS, talk.output_tokens * bool(stored.state or stored.window_per_token)
    if stored.state and stored.full_per_token:  # a block is as large as a layer's state
        block = round(stored.state / model.state_layers / (stored.full_per_token / model.full_layers))
    histories: Array = np.maximum(known * talk.growth_tokens - answer - block / 2, 0)
    return histories


def with_conversations(case: Case, deployment: Deployment, load: Load, talk: Conversations) -> Case:
    """`case` is that of the mean turn."""
    stored, system, growth = kv_cache(deployment).stored, talk.system_tokens, talk.growth_tokens
    chances, earlier = np.array(talk.reach()) / sum(talk.reach()), np.arange(talk.max_turns)
    histories, owns = _histories(deployment, talk, load.scattered_over), earlier * growth + talk.turn_tokens

    def deviation(values: Array) -> float:
        return math.sqrt(chances @ (values - chances @ values) ** 2)

    # A turn looks for a window and a state as well as its history. It leaves those, and its own beside them.
    window = np.minimum(system + histories, stored.window) * (histories > 0)
    windows = np.minimum(system + owns, window + np.minimum(system * (window == 0) + owns - histories, stored.window))
    sought = chances @ (
        histories * stored.full_per_token + window * stored.window_per_token + stored.state * (histories > 0)
    )
    left = chances @ (
        (owns + talk.output_tokens) * stored.full_per_token
        + windows * stored.window_per_token
        + stored.state * (1 + (histories > 0))
    )
    running_bytes = max(stored.at(case.context_tokens) - system * stored.full_per_token, 1)
    offload_bytes = load.kv_offload_gib * GIB / (deployment.tp * deployment.pp) - system * stored.full_per_token

    # A turn that comes back after j finds (k - j) turns, so j weighs (1 - p)^(j - 1) x the sum over k of (k - j).
    away = (1 - 1 / load.scattered_over) ** earlier * np.append(chances[::-1].cumsum().cumsum()[-2::-1], 0)
    past = float(chances @ earlier) * growth
    uncached = attention(deployment, math.hypot(case.input_tokens, deviation(owns)), system, case.context_tokens)
    return case._replace(
        # What other replicas served varies by about its mean.
        input_spread=math.hypot(
            load.input_spread * talk.turn_tokens, (past - case.history_tokens) * (load.scattered_over > 1)
        )
        / case.prefill_tokens,
        think_ms=1000 * talk.think_s,
        history_spread=deviation(histories) / (case.history_tokens or 1),
        size_spread=deviation(owns) * stored.full_per_token / running_bytes,
        history_attention_ms=max(uncached.prefill_ms - case.prefill_attention_ms, 0)
        * case.history_tokens
        / (past or 1),
        reload_ms=float(sought) * 1e-6 / (_RELOAD_SHARE * deployment.gpu.pcie_gb_s),
        history_size=float(sought) / running_bytes,
        stale_size=max(float(left - sought), 1) / running_bytes,
        offload_sequences=max(offload_bytes, 0) / running_bytes,
        turns_away=float(away @ earlier / (away.sum() or 1)),
        checkpointed=float(bool(stored.state or stored.window_per_token)),
    )
