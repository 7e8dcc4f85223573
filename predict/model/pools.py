"""Separate prefill and decode: a request queues for one pool, its cache is moved, and it decodes in the other.

Rates and users are those of one decoding replica, which has its share of the prefill pool.
"""

from typing import Generic, NamedTuple

from sweepfit.predict.calibration.coefficients import Coefficients
from sweepfit.predict.model.batch import (
    ENDLESS,
    TINY,
    Batch,
    Outcome,
    chunk_tokens,
    kv_room,
    outside_ms,
    streamed_tpot_ms,
)
from sweepfit.predict.model.number import Number, maximum, minimum
from sweepfit.predict.model.step import POOL_FIELDS, Case, kv_size, length_share, step

_BISECTIONS = 12
_FEWEST = 1e-9  # requests that decode, on average


class Pools(NamedTuple, Generic[Number]):
    """What does not depend on the load. A group is the prefill replicas that step together."""

    alone_ms: Number  # a prompt, in an idle group
    full_ms: Number  # as many prompts as a group reads at once
    at_once: Number  # that many
    transfer_ms: Number  # of one prompt's cache
    slots: Number  # of a decoding replica
    # The most requests that each part takes.
    prefill_per_ms: Number
    transfer_per_ms: Number
    decode_per_ms: Number

    @property
    def feed_per_ms(self) -> Number:
        return minimum(self.prefill_per_ms, self.transfer_per_ms)

    @property
    def per_ms(self) -> Number:
        return minimum(self.feed_per_ms, self.decode_per_ms)


def prefill_case(case: Case[Number]) -> Case[Number]:
    """A replica of the prefill pool. Work that tp divides is scaled, as it has been through `as_run`."""
    divided = ("dense_read_ms", "head_read_ms", "dense_math_ms", "expert_math_ms", "prefill_attention_ms")
    own = {name: getattr(case, name) * case.pool_scale for name in divided}
    return case._replace(**own, **{name: getattr(case, f"pool_{name}") for name in POOL_FIELDS})


def decoding(case: Case[Number], coef: Coefficients[Number], running: Number) -> Batch[Number]:
    """No prompt stalls these steps. The first token that the user sees comes from one of them."""
    decode_ms = step(case, coef, running, 0.0).total * (1 + case.draft_share)
    tpot_ms = streamed_tpot_ms(case, coef, running, decode_ms)
    return Batch(running, decode_ms, 0 * decode_ms, decode_ms, tpot_ms, decode_ms + (case.output_tokens - 1) * tpot_ms)


def pools_of(case: Case[Number], coef: Coefficients[Number]) -> Pools[Number]:
    pool, budget, tokens = prefill_case(case), chunk_tokens(case, coef), case.prefill_tokens * length_share(case, coef)
    attention_ms = pool.prefill_attention_ms / coef.attention_flops * length_share(case, coef)
    chunks, each = maximum(tokens / budget, 1.0), minimum(maximum(budget / tokens, 1.0), case.max_sequences)
    # A lone prompt has the whole group's experts to itself.
    alone_ms = chunks * step(pool, coef, 0.0, tokens / chunks, expert_load=1 / pool.lockstep).total + attention_ms
    full_ms = chunks * step(pool, coef, 0.0, each * tokens / chunks).total + each * attention_ms
    # The pool with fewer ranks has fewer network cards: for one request, and for all of them.
    rank_ms = case.transfer_ms * kv_size(case, coef) / coef.link_bandwidth + TINY
    groups, slots = case.pool_replicas / pool.lockstep, minimum(case.max_sequences, kv_room(case, coef))
    return Pools(
        alone_ms,
        full_ms,
        at_once=each * pool.lockstep,
        transfer_ms=rank_ms * maximum(case.pool_scale, 1.0),
        slots=slots,
        prefill_per_ms=groups * each * pool.lockstep / full_ms,
        transfer_per_ms=minimum(case.pool_replicas / case.pool_scale, 1.0) / rank_ms,
        decode_per_ms=slots / decoding(case, coef, slots).life_ms,
    )


def _wait_ms(use: Number, gap_ms: Number, servers: Number | float, variance: Number, min_idle: Number) -> Number:
    """Sakasegawa's G/G/c: u^(sqrt(2c + 2) - 1) x half of the cv^2s x the gap between departures / (1 - u)."""
    crowded: Number = minimum(use, 1.0) ** ((2 * servers + 2) ** 0.5 - 1)
    return crowded * variance / 2 * gap_ms / maximum(1 - use, min_idle)


def _handed_over_ms(case: Case[Number], pools: Pools[Number], rate: Number, min_idle: Number) -> Number:
    """From a request's arrival until its cache is in the decode pool, where it meets others at `rate`."""
    use, gap_ms = rate / pools.prefill_per_ms, pools.full_ms / pools.at_once
    # A step reads this prompt and the r x T that came during the last one. With T = alone + slope x r x T:
    slope_ms = maximum(pools.full_ms - pools.alone_ms, 0.0) / maximum(pools.at_once - 1, 1.0)
    read_ms = minimum(pools.alone_ms / maximum(1 - slope_ms * use / gap_ms, TINY), pools.full_ms)
    # It finds a step half done, and at times more prompts than a step holds. Taking turns among groups evens the gaps.
    under_way_ms = minimum(use / gap_ms * read_ms, 1.0) * read_ms / 2 * (1 - 1 / pools.at_once)
    groups = maximum(case.pool_replicas * case.replicas / case.pool_lockstep, 1.0)
    queued_ms = _wait_ms(use, gap_ms, pools.at_once, case.gap_variance / groups + case.input_spread**2, min_idle)
    moving = _wait_ms(rate / pools.transfer_per_ms, pools.transfer_ms, 1, 1 + case.input_spread**2, min_idle)
    return under_way_ms + queued_ms + read_ms + moving + pools.transfer_ms


def serve_apart(case: Case[Number], coef: Coefficients[Number]) -> Outcome[Number]:
    """One form for every load: a closed loop offers an endless rate, and an open one has endless users."""
    pools, requests, is_open = pools_of(case, coef), case.requests, case.requests_per_ms > 0
    users = minimum(is_open * case.client_cap + (1 - is_open) * case.users, requests)
    offered = case.requests_per_ms + (1 - is_open) * ENDLESS
    most, everyone = minimum(offered, pools.per_ms), maximum(users * case.replicas, 1.0)
    # Of n users, each meets only the n - 1 others, so no queue is longer than they are.
    others, min_idle = 1 - 1 / everyone, maximum(1 / everyone, requests**-0.5)

    def around(running: Number) -> tuple[Batch[Number], Number, Number]:
        """A request's batch, the time until it joins it, and the rate, while `running` decode on average."""
        at = decoding(case, coef, minimum(1 + running * maximum(1 - 1 / users, 0.0), pools.slots))
        before_ms = _handed_over_ms(case, pools, minimum(running / at.life_ms, most) * others, min_idle)
        before_ms = before_ms + outside_ms(case, coef, at.running)
        return at, before_ms, minimum(most, users / (before_ms + at.life_ms))

    def excess(running: Number) -> Number:
        at, _, rate = around(running)
        return running - rate * at.life_ms

    # Little's law: running = rate x life. Bisection in logs, then one secant step.
    low, high = _FEWEST + 0 * most, minimum(pools.slots, users) + 0 * most
    below, above = -low, maximum(excess(high), 0.0)
    for _ in range(_BISECTIONS):
        error = excess(middle := (low * high) ** 0.5)
        under, over = error < 0, error >= 0
        low, below = under * middle + over * low, under * error + over * below
        high, above = over * middle + under * high, over * error + under * above
    at, before_ms, rate = around(low + (high - low) * below / (below - above))

    # Those who are neither being read nor decoding wait for the slower pool.
    surplus_ms = maximum(users / rate - before_ms - at.life_ms, 0.0)
    # Of a run that comes faster than a pool works, the nth waits for n differences, once the slots are full.
    run = is_open * requests + (1 - is_open) * users
    unread_ms = maximum(run - 1 / case.replicas, 0.0) / 2 * maximum(1 / pools.feed_per_ms - 1 / offered, 0.0)
    no_slot_ms = maximum(run - pools.slots, 0.0) ** 2 / (2 * run) * maximum(1 / pools.decode_per_ms - 1 / offered, 0.0)
    backlog_ms, first_wave = maximum(unread_ms, no_slot_ms), case.together * users / requests
    variance, use = case.gap_variance + case.spread**2, rate / pools.decode_per_ms
    slot_ms = _wait_ms(use, 1 / pools.decode_per_ms, pools.slots, variance, min_idle) * (run > pools.slots)
    open_ms = minimum(backlog_ms + slot_ms, maximum(surplus_ms, (users >= requests) * backlog_ms))
    closed_ms = first_wave * (backlog_ms + coef.cold_start_ms) + (1 - first_wave) * surplus_ms
    ttft_ms = before_ms + at.first_ms + is_open * open_ms + (1 - is_open) * closed_ms

    # A run ends with the life of its last request. A first wave also keeps the decode pool waiting.
    paced_ms = maximum(requests - 1 / case.replicas, 0.0) / minimum(offered, pools.feed_per_ms) + before_ms + at.life_ms
    run_ms = maximum(requests / rate + case.together * unread_ms * (1 - rate / pools.feed_per_ms), paced_ms)
    return Outcome(1000 * case.output_tokens * case.replicas * requests / run_ms, ttft_ms, at.tpot_ms, at)
