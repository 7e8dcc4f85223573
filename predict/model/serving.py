"""From step times to what users see: a fluid model of continuous batching under closed and open load.

Each formula is for the average request of one replica. What is called empirical has no derivation.
"""

from typing import Generic, NamedTuple

import numpy as np

from sweepfit.predict.calibration.coefficients import Coefficients
from sweepfit.predict.model.number import Number, maximum, minimum, smoothmax
from sweepfit.predict.model.step import Case, kv_size, length_share, step

ENDLESS = 1e12  # the `requests` of a load that never ends
_BISECTIONS = 7
_TINY = 1e-9  # keeps 0 out of a divisor or a base

# Empirical shapes, which no fit moves.
_PREFILL_STEPS = 2  # of a request's life, in which it does not decode
_SCATTER_TOKENS = 4  # answers that differ by this many tokens halve a wave
_WAVE_ROUNDS = 3  # for which a wave stays whole
_STREAMING_SHARPNESS = 5  # of the smoothmax of the engine's pace and the API process's
_STREAMED_TOKENS = 50  # shorter answers load the API process in proportion
_FULL_PRESSURE = 0.2  # demand over the KV pool, as a share of it, at which preemption peaks
_LONGEST_GROWTH = 0.3  # exponent: how fast the longest of n answers nears its bound
_STRAGGLERS = 30  # one in so many of a batch runs on beside the longest answer
_RAGGED_GROWTH = 0.7  # rounds by which users drift apart, for each spread and root of a round
_ARRIVALS_SHARPNESS = 1.5  # of the cap on the batch by the requests that were sent


class Batch(NamedTuple, Generic[Number]):
    """The life of a request, once admitted, among `running` in all."""

    running: Number
    decode_ms: Number  # a step with no prompt in it
    prompt_ms: Number  # what one prompt adds to the steps
    first_ms: Number  # from admission to the first token
    tpot_ms: Number
    life_ms: Number  # from admission to the last


class Outcome(NamedTuple, Generic[Number]):
    output_tok_s: Number  # of all replicas
    ttft_ms: Number
    tpot_ms: Number
    batch: Batch[Number]


def decode_steps(case: Case[Number]) -> Number:
    """Of one request. Its first token comes from the prefill."""
    return (case.output_tokens - 1) / case.accepted_tokens


def chunk_tokens(case: Case[Number], coef: Coefficients[Number]) -> Number:
    scale: Number = coef.chunk_scale**case.chunk_is_guess
    return case.chunk_tokens * scale


def kv_room(case: Case[Number], coef: Coefficients[Number]) -> Number:
    """Sequences that the KV cache holds."""
    scale: Number = (coef.kv_pool / kv_size(case, coef)) ** case.kv_pool_is_guess
    return maximum(case.kv_sequences * scale, 1.0)


def prompt_room(case: Case[Number], coef: Coefficients[Number]) -> Number:
    """A step admits only so many prompt tokens. By Little's law, the batch is prompts a step x steps in a life."""
    return 1 + (decode_steps(case) + coef.wait_steps) * chunk_tokens(case, coef) * case.stages / case.prefill_tokens


def room(case: Case[Number], coef: Coefficients[Number]) -> Number:
    """The most requests that run at once."""
    return minimum(minimum(case.max_sequences, kv_room(case, coef)), prompt_room(case, coef))


def batch(
    case: Case[Number],
    coef: Coefficients[Number],
    running: Number,
    first_wave: Number | float,
    pressure: Number | float,
) -> Batch[Number]:
    """`first_wave` is the share of requests sent at the very start, and `pressure` is 1 when the KV cache is full."""
    others, steps, budget = running - 1, decode_steps(case), chunk_tokens(case, coef)
    prompts_per_chunk = budget / case.prefill_tokens
    # The others decode for all of their life but its prefill, and a pipeline splits them among its stages.
    decoding = maximum((1 + others * steps / (steps + _PREFILL_STEPS)) / case.stages, 1.0)
    decode_ms = step(case, coef, decoding, 0.0).total

    # Users who start together and get equal answers send together again: a wave. Uneven lengths scatter it.
    in_step = case.together / (1 + case.spread * case.output_tokens / _SCATTER_TOKENS + case.lengths_are_nominal)
    # Prompts share a step, and so its reading of the weights: in the first wave, in a later one, or by chance.
    later_wave = in_step * (1 - first_wave) * coef.wave_share
    prompts = 1 + others * minimum(first_wave + later_wave + 1 / (steps + _PREFILL_STEPS), 1.0)
    chunk = minimum(prompts * case.prefill_tokens, budget)
    added_ms = (step(case, coef, decoding, chunk).total - decode_ms) * case.prefill_tokens / chunk
    own_ms = (added_ms + case.prefill_attention_ms / coef.attention_flops) * length_share(case, coef)
    # The others feel less of it where stages overlap, and more where preempted prompts are read again.
    prompt_ms = own_ms / case.stages**coef.pipelining * (1 + coef.preemption * pressure)
    decode_ms = decode_ms * (1 + case.draft_share)

    # Each other request's prompt delays this one once. Those `ahead` do so before its first token: usually in
    # proportion to the steps that it waits, out of all its steps.
    prefill_share = others * prompt_ms / (others * prompt_ms + (steps + 1) * decode_ms)
    base_wait_steps = coef.wait_steps * others / (others + 1)
    wait_steps = base_wait_steps + coef.wait_steps_loaded * prefill_share
    ahead_usually = others * wait_steps / (wait_steps + steps + _TINY)
    # At the start, half of the others are ahead, and the other half of its own chunk.
    chunk_mates = maximum(prompts_per_chunk - 1, 0.0)
    ahead_at_start = (others + minimum(others, chunk_mates)) / 2
    # In a later wave, a few chunks are. There are 1 / first_wave rounds, over which those shrink to one prompt each.
    whole = minimum(_WAVE_ROUNDS * first_wave + _TINY, 1.0) ** coef.wave_decay
    ahead_in_wave = minimum(others * coef.wave_share, coef.wave_chunks * (1 + chunk_mates * whole)) * in_step
    ahead = first_wave * maximum(ahead_at_start, ahead_usually) + (1 - first_wave) * maximum(
        ahead_in_wave, ahead_usually
    )

    # Its prompt rides on one decode step for each chunk. The prompts that were not ahead spread over its own steps.
    first_ms = own_ms + ahead * prompt_ms + decode_ms * (maximum(1 / prompts_per_chunk, 1.0) + base_wait_steps)
    stall_ms = (others - ahead) * prompt_ms / maximum(steps * length_share(case, coef), 1.0)
    # One API process streams every request's token in turn.
    streaming_ms = running * coef.api_token_us / 1000 * (steps > 0)
    tpot_ms = smoothmax((decode_ms + stall_ms) / case.accepted_tokens, streaming_ms, _STREAMING_SHARPNESS)
    return Batch(running, decode_ms, prompt_ms, first_ms, tpot_ms, first_ms + (case.output_tokens - 1) * tpot_ms)


def outside_ms(case: Case[Number], coef: Coefficients[Number], running: Number) -> Number:
    """Time in the API process, where a new request waits behind the tokens that are being streamed."""
    streaming_ms = running * coef.api_token_us / 1000 * minimum(case.output_tokens / _STREAMED_TOKENS, 1.0)
    quickest_step_ms = case.dense_read_ms + case.head_read_ms + case.expert_read_ms + coef.host_ms
    # Empirical: rounds of streaming, times a chance of finding it busy that nears 1 once a round outlasts a step.
    backlog_ms: Number = coef.api_wait * streaming_ms**3 / (streaming_ms**2 + quickest_step_ms**2)
    return coef.request_ms + case.input_tokens * coef.tokenize_us / 1000 + backlog_ms


def _pressure(case: Case[Number], coef: Coefficients[Number], wanted: Number) -> Number:
    """vLLM admits by the prompt alone, and preempts as the answers grow: so by their share of the cache."""
    excess = minimum(wanted, case.max_sequences) / kv_room(case, coef) - 1
    ramp = minimum(maximum(excess / _FULL_PRESSURE, 0.0), 1.0)
    return ramp * case.output_tokens / (case.input_tokens + case.output_tokens)


def _admitted(case: Case[Number], coef: Coefficients[Number], slots: Number) -> Number:
    """An empty cache takes in more prompts than it can see through. Those wait after their first token, not before."""
    by_cache: Number = kv_room(case, coef) * case.kv_growth**coef.eagerness
    by_scheduler = minimum(case.max_sequences, prompt_room(case, coef))
    return maximum(minimum(minimum(by_cache, by_scheduler), case.requests), slots)


def _drain_ms(case: Case[Number], coef: Coefficients[Number], running: Number) -> Number:
    """How much longer than the average one the longest answer of a batch runs, nearly alone."""
    excess: Number = case.spread * coef.longest * (1 - running**-_LONGEST_GROWTH)
    return excess * case.output_tokens / case.accepted_tokens * step(case, coef, 1 + running / _STRAGGLERS, 0.0).total


def _run_ms(
    case: Case[Number], coef: Coefficients[Number], at: Batch[Number], slots: Number, ragged: Number | float
) -> Number:
    """The time to serve every request through `slots`. `ragged` is 1 where the rounds have run into each other."""
    rounds = case.requests / slots
    # A step is about a + b x batch, so 2 x step(batch / 2) - step(batch) is a: what a round costs however empty.
    fixed_step_ms = 2 * step(case, coef, maximum(at.running / 2 / case.stages, 1.0), 0.0).total - at.decode_ms
    fixed_ms = minimum(maximum(fixed_step_ms, 0.0) * decode_steps(case), at.life_ms)
    # The last round pays that in full: for its empty part, or for half a round on average if it is ragged.
    unfilled = (1 - ragged) * (-rounds % 1) + ragged * minimum(rounds - 1, 0.5)
    variable_ms = case.requests * (at.life_ms - fixed_ms) / at.running
    return variable_ms + (rounds + unfilled) * fixed_ms + _drain_ms(case, coef, slots)


def _mean_tpot_ms(
    case: Case[Number], coef: Coefficients[Number], at: Batch[Number], first_wave: Number, preempted_ms: Number
) -> Number:
    """In a first wave of uneven answers the short ones see little but prompts, and the long ones a thinning batch."""
    decode_ms = at.decode_ms / case.accepted_tokens
    uneven = case.spread * first_wave * (1 - 1 / at.running)
    skew_ms = uneven * (maximum(at.tpot_ms - decode_ms, 0.0) * coef.short_answers - decode_ms * coef.thinning)
    return at.tpot_ms + skew_ms + coef.preempted_share * preempted_ms / maximum(case.output_tokens - 1, 1.0)


def closed_loop(case: Case[Number], coef: Coefficients[Number]) -> Outcome[Number]:
    users, requests = case.users, case.requests
    slots = minimum(users, room(case, coef))
    first_wave = case.together * slots / requests
    queued = users - slots
    # Rounds blur with any queue, or as the users' sums of lengths drift apart like a random walk.
    ragged = minimum(maximum(queued, _RAGGED_GROWTH * case.spread * (requests / slots - 1) ** 0.5), 1.0)
    # The batch that the average request sees: `last` of them run among `last`, and the rest among `slots`.
    last = requests % slots * case.together * (1 - ragged)
    running = maximum(slots - last * (slots - last) / requests, 1.0)
    at = batch(case, coef, running, first_wave, _pressure(case, coef, users))
    gap_ms = at.life_ms / slots  # between departures

    # Little's law: a request waits one gap for each that is queued. The first wave, and the drain, find fewer.
    waiting = queued * (1 - case.together * (users - slots * (1 - case.spread / 2)) / (2 * requests) - first_wave / 2)
    # Those admitted early do their waiting after the first token, but for the prompts that are ahead of theirs.
    early = minimum(_admitted(case, coef, slots), users) - slots
    early_prompts_ms = early * first_wave * at.prompt_ms * (slots + early) / (2 * slots)
    preempted_ms = maximum(minimum(early * first_wave, waiting) * gap_ms - early_prompts_ms, 0.0)
    api_ms = outside_ms(case, coef, running)
    ttft_ms = at.first_ms + maximum(api_ms, waiting * gap_ms - preempted_ms) + first_wave * coef.cold_start_ms

    # Requests leave at the pace of the users' cycle or of the slots, whichever is slower.
    cycle_ms = (at.life_ms + api_ms) / users
    if np.all(requests >= ENDLESS):
        request_ms = maximum(cycle_ms, gap_ms)
    else:
        run_ms = _run_ms(case, coef, at, slots, ragged) + coef.cold_start_ms * case.together
        request_ms = run_ms / requests + maximum(cycle_ms - gap_ms, 0.0)
    tok_s = 1000 * case.output_tokens * case.replicas / request_ms
    return Outcome(tok_s, ttft_ms, _mean_tpot_ms(case, coef, at, first_wave, preempted_ms), at)


def full_batch(case: Case[Number], coef: Coefficients[Number]) -> Batch[Number]:
    """The batch of an overloaded server. Its `running / life_ms` is the capacity."""
    slots = minimum(minimum(room(case, coef), case.requests), case.client_cap)
    return batch(case, coef, slots, 0.0, _pressure(case, coef, case.requests))


def _open_batch(case: Case[Number], coef: Coefficients[Number], full: Batch[Number]) -> Batch[Number]:
    """Solves running = 1 + rate x life(running): an arrival, and those that it finds by Little's law."""

    def excess(at: Batch[Number]) -> Number:
        found = case.requests_per_ms * at.life_ms  # but never more than were sent
        return at.running - 1 - found / smoothmax(found / case.requests, 1.0, _ARRIVALS_SHARPNESS)

    # Bisection in logs, then one secant step, which keeps the answer smooth for the Jacobian.
    low, high = 1.0 + 0 * full.running, full.running
    below, above = excess(batch(case, coef, low, 0.0, 0.0)), excess(full)
    overloaded = above <= 0
    above = maximum(above, _TINY)
    for _ in range(_BISECTIONS):
        middle = (low * high) ** 0.5
        error = excess(batch(case, coef, middle, 0.0, 0.0))
        over, under = error > 0, error <= 0
        low, below = under * middle + over * low, under * error + over * below
        high, above = over * middle + under * high, over * error + under * above
    running = maximum(low + (high - low) * below / (below - above), overloaded * full.running)
    return batch(case, coef, running, 0.0, overloaded * _pressure(case, coef, case.requests))


def _backlog_ms(case: Case[Number], coef: Coefficients[Number], gap_ms: Number, slots: Number) -> Number:
    """The mean wait in an overloaded server: a triangle, as it grows evenly from the moment that the slots are full."""
    growth_ms = maximum(gap_ms - 1 / case.requests_per_ms, 1e-12)  # from one request to the next
    last_wait_ms = maximum(case.requests * growth_ms - slots * gap_ms * coef.head_start, 0.0)
    return last_wait_ms * minimum(last_wait_ms / growth_ms, case.requests - slots) / (2 * case.requests)


def open_loop(case: Case[Number], coef: Coefficients[Number]) -> Outcome[Number]:
    """Past capacity, the wait grows with the number of requests, and so is absurd for an endless load."""
    rate, requests = case.requests_per_ms, case.requests
    full = full_batch(case, coef)
    at = _open_batch(case, coef, full)
    slots, gap_ms = full.running, full.life_ms / full.running

    # Waits grow as 1 / (1 - utilisation). In a run of n requests a queue has time to reach only about sqrt(n).
    min_idle = requests**-0.5
    # For prefill, M/D/1: service x u / 2(1 - u).
    prefilling = minimum(rate * at.prompt_ms, 1.0)
    wait_ms = coef.queueing * at.prompt_ms * prefilling / (2 * maximum(1 - prefilling, min_idle))
    # For one of c slots, Sakasegawa's M/G/c: u^(sqrt(2c + 2) - 1) x (1 + cv^2) / 2 x gap / (1 - u).
    busy = minimum(rate * at.life_ms / slots, 1.0)
    crowded = busy ** ((2 * slots + 2) ** 0.5 - 1) * (1 + case.spread**2) / 2
    admitted = _admitted(case, coef, slots)
    wait_ms = wait_ms + crowded * gap_ms / maximum(1 - rate * gap_ms, min_idle) * (1 - admitted / requests)
    # Either the slots or prefill may fall behind. What early admission takes off the backlog comes later.
    backlog_ms = maximum(_backlog_ms(case, coef, gap_ms, admitted), requests * (at.prompt_ms - 1 / rate) / 2)
    preempted_ms = maximum(_backlog_ms(case, coef, gap_ms, slots) - backlog_ms, 0.0) * (requests < ENDLESS)
    queued_ms = minimum(wait_ms + backlog_ms, (case.client_cap - slots) * gap_ms)  # the rest is in the client
    ttft_ms = outside_ms(case, coef, at.running) + at.first_ms + queued_ms
    preempted_ms = minimum(preempted_ms, queued_ms + ENDLESS * (case.client_cap >= ENDLESS))

    # Requests leave at the pace of their arrivals or of the slots, whichever is slower.
    if np.all(requests >= ENDLESS):
        request_ms = maximum(1 / rate, gap_ms)
    else:
        paced_ms = (requests - 1) / rate + at.life_ms + _drain_ms(case, coef, at.running)
        request_ms = maximum(paced_ms, _run_ms(case, coef, full, slots, 1.0)) / requests
    tok_s = 1000 * case.output_tokens * case.replicas / request_ms
    return Outcome(tok_s, ttft_ms, _mean_tpot_ms(case, coef, at, at.running / requests, preempted_ms), at)


def serve(case: Case[Number], coef: Coefficients[Number]) -> Outcome[Number]:
    """Cases that are stacked in arrays must be all closed or all open, and all endless or all finite."""
    return open_loop(case, coef) if np.all(case.requests_per_ms > 0) else closed_loop(case, coef)
