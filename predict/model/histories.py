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
    hit, rate = (talk.system_tokens + history) / talk.prompt_tokens, load.rate and load.rate * talk.mean_turns
    single = replace(load, conversations=None, rate=rate, input_tokens=talk.prompt_tokens)
    return replace(single, cache_hit=hit, shared_tokens=talk.system_tokens)


def _turns(talk: Conversations) -> Array:
    """As floats: in a browser numpy's integers have 32 bits, which a history's bytes overflow."""
    return np.arange(talk.max_turns, dtype=float)


def _histories(deployment: Deployment, talk: Conversations, scattered_over: int) -> Array:
    """The tokens of its own that a first turn finds in a cache that forgets nothing, and a second, and so on."""
    stored, model, earlier = kv_cache(deployment).stored, deployment.model, _turns(talk)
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
    """`case` is that of the mean turn. Arrays have a value for a first turn, a second, and so on."""
    stored, system, scattered = kv_cache(deployment).stored, talk.system_tokens, load.scattered_over
    chances, earlier = np.array(talk.reach()) / talk.mean_turns, _turns(talk)
    histories, owns = _histories(deployment, talk, scattered), earlier * talk.growth_tokens + talk.turn_tokens
    history_deviation, own_deviation = (math.sqrt(chances @ (one - chances @ one) ** 2) for one in (histories, owns))
    sought_bytes, left_bytes = (float(chances @ one) for one in _bytes(deployment, talk, histories, owns))

    # Sizes are in running requests. Each cache holds the system prompt once.
    system_bytes = system * stored.full_per_token
    running_bytes = max(stored.at(case.context_tokens) - system_bytes, 1)
    offload_bytes = max(load.kv_offload_gib * GIB / (deployment.tp * deployment.pp) - system_bytes, 0)

    past_tokens = float(chances @ earlier) * talk.growth_tokens
    elsewhere_tokens = (past_tokens - case.history_tokens) * (scattered > 1)  # which vary by about their mean
    uncached = attention(deployment, math.hypot(case.input_tokens, own_deviation), system, case.context_tokens)
    past_attention_ms = max(uncached.prefill_ms - case.prefill_attention_ms, 0)
    return case._replace(
        input_spread=math.hypot(load.input_spread * talk.turn_tokens, elsewhere_tokens) / case.prefill_tokens,
        think_ms=1000 * talk.think_s,
        history_spread=history_deviation / (case.history_tokens or 1),
        size_spread=own_deviation * stored.full_per_token / running_bytes,
        history_attention_ms=past_attention_ms * case.history_tokens / (past_tokens or 1),
        reload_ms=sought_bytes * 1e-6 / (_RELOAD_SHARE * deployment.gpu.pcie_gb_s),
        history_size=sought_bytes / running_bytes,
        stale_size=max(left_bytes - sought_bytes, 1) / running_bytes,
        offload_sequences=offload_bytes / running_bytes,
        turns_away=_turns_away(chances, scattered),
        checkpointed=float(bool(stored.state or stored.window_per_token)),
    )


def _bytes(deployment: Deployment, talk: Conversations, histories: Array, owns: Array) -> tuple[Array, Array]:
    """What each turn looks for: its history, a window and a state. And what it leaves: those, and its own too."""
    stored, system, returns = kv_cache(deployment).stored, talk.system_tokens, histories > 0
    old_window = np.minimum(system + histories, stored.window) * returns
    new_window = np.minimum(system * ~returns + owns - histories, stored.window)
    windows = np.minimum(old_window + new_window, system + owns)
    sought = histories * stored.full_per_token + old_window * stored.window_per_token + stored.state * returns
    left = (owns + talk.output_tokens) * stored.full_per_token + windows * stored.window_per_token
    return sought, left + stored.state * (1 + returns)


def _turns_away(chances: Array, scattered_over: int) -> float:
    """Turn k, back after j turns elsewhere, finds k - j: so j weighs (1 - p)^(j - 1) x the sum over k of (k - j)."""
    away = np.arange(len(chances))
    weights = (1 - 1 / scattered_over) ** away * np.append(chances[::-1].cumsum().cumsum()[-2::-1], 0)
    return float(weights @ away / (weights.sum() or 1))
