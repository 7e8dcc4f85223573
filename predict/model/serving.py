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
_VERSION1_SCATTER_TOKENS = 4
_WAVE_ROUNDS = 3  # for which a wave stays whole
_STREAMING_SHARPNESS = 5  # of the smoothmax of the engine's pace and the API process's
_STREAMED_TOKENS = 50  # shorter answers load the API process in proportion
_FULL_PRESSURE = 0.2  # demand over the KV pool, as a share of it, at which preemption peaks
_LONGEST_GROWTH = 0.3  # exponent: how fast the longest of n answers nears its bound
_STRAGGLERS = 30  # one in so many of a batch runs on beside the longest answer
_RAGGED_GROWTH = 0.7  # rounds by which users drift apart, for each spread and root of a round
_ARRIVALS_SHARPNESS = 1.5  # of the cap on the batch by the requests that were sent
_PLANNED_AHEAD = 0.6  # of a new request's wait: the step that an overlapping engine has planned already
# These were set against the simulated scheduler, and apply where `case.current` is 1.
_UNUSED_ROOM = 0.65  # of a request's size, in a full cache
_WANDER = 1.25  # standard deviations of the cache's use, within which some requests queue
_LONG_TAIL = 0.27  # exponent, for each spread: how the longest of n lognormal answers grows with n
_READMITTED = 0.42  # of the requests that a full cache admits early, those that are waiting at any time
_PROMPTS_FIRST = 3  # once prompts take 1 / this of the time, uneven answers no longer end a first wait sooner
_REDONE = 1.6  # exponent: the cost of preemption, in prompts, as a request outgrows its prompt
_UNEVEN_RELIEF = 6.7  # how much a spread in answers cuts that cost
_UNEVEN_ADMISSION = 0.7  # how much variance in answers cuts early admission
_UNEVEN_LEFT = 2.35  # how much it adds to the work that is left in a batch
_WAVE_LOAD = 1.45  # prompts bunch once reading them takes 1 / this of the time
_SHORT_RUN = 3.8  # a run of n requests queues as if idle for this / sqrt(n) of the time
_COMPANY = 0.8  # more requests in the batch, for each unit of variance in arrivals beyond Poisson's
_SLOWING = 0.75  # exponent: a batch that slows as it grows swings more widely
_LAST_SAVING = 0.3  # of the part of a life that others cause, what the last request is spared
_LAST_STALLS = 0.7  # of the prompts that would stall the last batch, those that never come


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


def kv_sequences(case: Case[Number], coef: Coefficients[Number]) -> Number:
    """The KV cache, in running requests of the mean size."""
    scale: Number = (coef.kv_pool / kv_size(case, coef)) ** case.kv_pool_is_guess
    return maximum(case.kv_sequences * scale, 1.0)


def _size_variance(case: Case[Number]) -> Number:
    """Of a running request's cache, over its mean squared. An even answer is anywhere between its start and end."""
    answer = 1 - 1 / case.kv_growth
    return (case.input_spread / case.kv_growth) ** 2 + answer**2 * (1 / 3 + case.spread**2)


def kv_room(case: Case[Number], coef: Coefficients[Number]) -> Number:
    """Requests that a full cache runs. It leaves room unused while the first in the queue does not fit."""
    return maximum(kv_sequences(case, coef) - case.current * _UNUSED_ROOM * (1 + case.input_spread**2), 1.0)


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
    scatter_tokens = _VERSION1_SCATTER_TOKENS ** (1 - case.current)  # answers that differ by one token halve it
    in_step = case.together / (1 + case.spread * case.output_tokens / scatter_tokens + case.lengths_are_nominal)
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
    overlapped = 1 - case.current * minimum(case.synchronous, 1.0) * _PLANNED_AHEAD
    base_wait_steps = coef.wait_steps * overlapped * others / (others + 1)
    wait_steps = base_wait_steps + coef.wait_steps_loaded * prefill_share
    ahead_usually = others * wait_steps / (wait_steps + steps + _TINY)
    # At the start, half of the others are ahead, and the other half of its own chunk.
    chunk_mates = maximum(prompts_per_chunk - 1, 0.0)
    ahead_at_start = (others + minimum(others, chunk_mates)) / 2
    # In a later wave, a few chunks are. There are 1 / first_wave rounds, over which those shrink to one prompt each.
    whole = minimum(_WAVE_ROUNDS * first_wave + _TINY, 1.0) ** coef.wave_decay
    in_chunk = (1 + chunk_mates * whole) * minimum(prompts_per_chunk, 1.0) ** case.current
    ahead_in_wave = minimum(others * coef.wave_share, coef.wave_chunks * in_chunk) * in_step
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
    # What is read again is the answer too. Even answers fill the cache together, and are preempted in droves.
    redone: Number = (case.kv_growth**_REDONE / (1 + _UNEVEN_RELIEF * case.spread)) ** case.current
    return ramp * redone * case.output_tokens / (case.input_tokens + case.output_tokens)


def _admitted(case: Case[Number], coef: Coefficients[Number], slots: Number, eagerness: Number | float) -> Number:
    """A cache takes in more prompts than it can see through. Those wait after their first token, not before."""
    by_cache: Number = kv_room(case, coef) * case.kv_growth**eagerness
    by_scheduler = minimum(case.max_sequences, prompt_room(case, coef))
    return maximum(minimum(minimum(by_cache, by_scheduler), case.requests), slots)


def _eagerness(case: Case[Number], coef: Coefficients[Number]) -> Number:
    """It is 1 for an empty cache. A full one has room for a prompt only as others leave."""
    eagerness: Number = coef.eagerness / (1 + case.current * _UNEVEN_ADMISSION * case.spread**2)
    return eagerness


def _drain_ms(case: Case[Number], coef: Coefficients[Number], running: Number) -> Number:
    """How much longer than the average one the longest answer of a batch runs, nearly alone."""
    tail = running ** (case.current * _LONG_TAIL * case.spread)  # wide spreads are lognormal, which has no bound
    tail = tail * coef.data_set_tail**case.from_data_set
    excess: Number = case.spread * coef.longest * (1 - running**-_LONGEST_GROWTH) * tail
    return excess * case.output_tokens / case.accepted_tokens * step(case, coef, 1 + running / _STRAGGLERS, 0.0).total


def _fixed_ms(case: Case[Number], coef: Coefficients[Number], at: Batch[Number]) -> Number:
    """The part of a life that does not grow with the batch. A step is about a + b x batch: this is a for each."""
    fixed_step_ms = 2 * step(case, coef, maximum(at.running / 2 / case.stages, 1.0), 0.0).total - at.decode_ms
    return minimum(maximum(fixed_step_ms, 0.0) * decode_steps(case), at.life_ms)


def _run_ms(
    case: Case[Number], coef: Coefficients[Number], at: Batch[Number], slots: Number, ragged: Number | float
) -> Number:
    """The time to serve every request through `slots`. `ragged` is 1 where the rounds have run into each other."""
    rounds, fixed_ms = case.requests / slots, _fixed_ms(case, coef, at)
    # The last round pays that in full: for its empty part, or for half a round on average if it is ragged.
    unfilled = (1 - ragged) * ((_TINY - case.requests / case.users) % 1) + ragged * minimum(rounds - 1, 0.5)
    variable_ms = case.requests * (at.life_ms - fixed_ms) / at.running
    return variable_ms + (rounds + unfilled) * fixed_ms + _drain_ms(case, coef, slots)


def _mean_tpot_ms(
    case: Case[Number], coef: Coefficients[Number], at: Batch[Number], first_wave: Number, preempted_ms: Number
) -> Number:
    """In a first wave of uneven answers the short ones see little but prompts, and the long ones a thinning batch."""
    decode_ms = at.decode_ms / case.accepted_tokens
    uneven = case.spread * first_wave * (1 - 1 / at.running)
    skew_ms = uneven * (maximum(at.tpot_ms - decode_ms, 0.0) * coef.short_answers - decode_ms * coef.thinning)
    endless = case.current * (case.requests >= ENDLESS)  # by Little's law, it shows all of a late wait
    shown: Number = coef.preempted_share ** (1 - endless)
    return at.tpot_ms + skew_ms + shown * preempted_ms / maximum(case.output_tokens - 1, 1.0)


def _slots(case: Case[Number], coef: Coefficients[Number]) -> Number:
    """The users that run. The sum of their sizes wanders, so a cache that is nearly full on average is often full."""
    held = kv_room(case, coef)
    wander = case.current * _WANDER * (held * _size_variance(case)) ** 0.5 + _TINY
    rounded_corner = maximum(wander - abs(case.users - held), 0.0) ** 2 / (4 * wander)
    by_cache: Number = minimum(case.users, held) - rounded_corner
    slots: Number = minimum(room(case, coef), maximum(by_cache, 1.0))
    return slots


def closed_loop(case: Case[Number], coef: Coefficients[Number]) -> Outcome[Number]:
    users, requests = case.users, case.requests
    slots = _slots(case, coef)
    first_wave = case.together * slots / requests
    queued = users - slots
    # Rounds blur with any queue, or as the users' sums of lengths drift apart like a random walk.
    ragged = minimum(maximum(queued, _RAGGED_GROWTH * case.spread * (requests / slots - 1) ** 0.5), 1.0)
    # The batch that the average request sees: `last` of them run among `last`, and the rest among `slots`.
    last = requests % users * case.together * (1 - ragged)
    running = maximum(slots - last * (users - last) / requests, 1.0)
    at = batch(case, coef, running, first_wave, _pressure(case, coef, users))
    gap_ms = at.life_ms / slots  # between departures

    # Little's law: a request waits one gap for each that is queued. The first wave, and the drain, find fewer.
    # Short answers end the first wait sooner, unless the prompts of the first wave take long.
    sooner = case.spread / 2 * (1 - case.current * _PROMPTS_FIRST * at.prompt_ms / gap_ms)
    waiting = queued * (1 - case.together * (users - slots * (1 - sooner)) / (2 * requests) - first_wave / 2)
    # Those admitted early wait after their first token: some in every round, and in the first a triangle of them.
    early, at_once = (minimum(_admitted(case, coef, slots, one), users) - slots for one in (_eagerness(case, coef), 1))
    preempted = case.current * (_READMITTED * early + case.together * at_once**2 / (2 * requests))
    version1 = (1 - case.current) * early * first_wave  # only the first wave, less the prompts that are ahead
    prompts_ms = version1 * at.prompt_ms * (slots + early) / (2 * slots)
    preempted_ms = maximum(minimum(preempted + version1, waiting) * gap_ms - prompts_ms, 0.0)
    api_ms = outside_ms(case, coef, running)
    preempted_ms = minimum(preempted_ms, maximum(waiting * gap_ms - case.current * api_ms, 0.0))
    ttft_ms = at.first_ms + maximum(api_ms, waiting * gap_ms - preempted_ms) + first_wave * coef.cold_start_ms

    # Requests leave at the pace of the users' cycle or of the slots, whichever is slower.
    cycle_ms = (at.life_ms + api_ms) / users
    if np.all(requests >= ENDLESS):
        request_ms = maximum(cycle_ms, gap_ms)
    else:
        run_ms = _run_ms(case, coef, at, slots, ragged) + coef.cold_start_ms * case.together
        request_ms = run_ms / requests + maximum(cycle_ms - gap_ms, 0.0)
        request_ms = maximum(request_ms, case.current / capacity_per_ms(case, coef))
    tok_s = 1000 * case.output_tokens * case.replicas / request_ms
    return Outcome(tok_s, ttft_ms, _mean_tpot_ms(case, coef, at, first_wave, preempted_ms), at)


def full_batch(case: Case[Number], coef: Coefficients[Number]) -> Batch[Number]:
    """The largest batch, before preemption costs anything."""
    slots = minimum(minimum(room(case, coef), case.requests), case.client_cap)
    return batch(case, coef, slots, 0.0, 0.0)


def capacity_per_ms(case: Case[Number], coef: Coefficients[Number]) -> Number:
    """The most requests that one replica serves, whatever the load."""
    endless: Number = ENDLESS + 0 * case.requests
    full = full_batch(case._replace(requests=endless, client_cap=endless, together=0 * endless), coef)
    return full.running / full.life_ms


def _open_running(case: Case[Number], coef: Coefficients[Number], full: Batch[Number]) -> Number:
    """Solves running = 1 + rate x life(running): an arrival, and those that it finds by Little's law."""

    def excess(at: Batch[Number]) -> Number:
        found = case.requests_per_ms * at.life_ms
        # Bursts, and the queues behind long prompts, bring a request more company than Poisson's. Even gaps bring less.
        variance = case.gap_variance + 2 * case.input_spread**2 * minimum(case.requests_per_ms * at.prompt_ms, 1.0)
        found = found + _COMPANY * (variance - 1) * found / (found + _COMPANY)
        # But never more than were sent.
        return at.running - 1 - found / smoothmax(found / case.requests, 1.0, _ARRIVALS_SHARPNESS)

    # Bisection in logs, then one secant step, which keeps the answer smooth.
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
    return maximum(low + (high - low) * below / (below - above), overloaded * full.running)


def _backlog_ms(
    case: Case[Number], coef: Coefficients[Number], full: Batch[Number], fixed_ms: Number, slots: Number
) -> Number:
    """The mean wait in an overloaded server: a triangle, as it grows evenly from the moment that the slots are full."""
    gap_ms = full.life_ms / full.running
    growth_ms = maximum(gap_ms - 1 / case.requests_per_ms, 1e-12)  # from one request to the next
    # A request waits for the work that has piled up, less the decoding that is left in the slots.
    uneven = 1 + case.current * _UNEVEN_LEFT * case.spread**2
    left_ms = slots * (gap_ms - case.current * full.prompt_ms) * coef.head_start * uneven
    # While they filled, the steps' fixed cost was shared by half as many.
    wasted_ms = case.current * fixed_ms / (2 * case.requests_per_ms * gap_ms)
    last_wait_ms = maximum(case.requests * growth_ms - maximum(left_ms - wasted_ms, 0.0), 0.0)
    return last_wait_ms * minimum(last_wait_ms / growth_ms, case.requests - slots) / (2 * case.requests)


def _chance_waits_ms(
    case: Case[Number], coef: Coefficients[Number], at: Batch[Number], full: Batch[Number], fixed_ms: Number
) -> tuple[Number, Number]:
    """For prefill and for a slot, because arrivals bunch. Both grow as 1 / (1 - utilisation)."""
    rate, slots, gap_ms = case.requests_per_ms, full.running, full.life_ms / full.running
    min_idle = _SHORT_RUN**case.current * case.requests**-0.5
    # Kingman's G/D/1: service x u / (1 - u) x half of the gaps' cv^2. A client's cap takes the bunches out.
    prefilling, uncapped = minimum(rate * at.prompt_ms, 1.0), 1 - at.running / case.client_cap
    prefill_ms = at.prompt_ms * prefilling / maximum(1 - prefilling, min_idle) * case.gap_variance / 2 * uncapped
    # Sakasegawa's G/G/c: u^(sqrt(2c + 2) - 1) x half of the cv^2s x gap / (1 - u). Wider swings act as fewer slots.
    swing = (1 + case.gap_variance) / 2 * (full.life_ms / (fixed_ms + gap_ms)) ** (case.current * _SLOWING)
    crowded = minimum(rate * at.life_ms / slots, 1.0) ** ((2 * slots / swing + 2) ** 0.5 - 1)
    sizes = case.current * _size_variance(case) * (slots / kv_room(case, coef)) ** 4  # only if the cache sets the slots
    variance = case.gap_variance + case.spread**2 + sizes
    return coef.queueing * prefill_ms, crowded * variance / 2 * gap_ms / maximum(1 - rate * gap_ms, min_idle)


def open_loop(case: Case[Number], coef: Coefficients[Number]) -> Outcome[Number]:
    """Past capacity, the wait grows with the number of requests, and so is absurd for an endless load."""
    rate, requests, cap = case.requests_per_ms, case.requests, case.client_cap
    full = full_batch(case, coef)
    slots, running = full.running, _open_running(case, coef, full)
    pressure = _pressure(case, coef, minimum(minimum(rate * full.life_ms, requests), cap))
    full = batch(case, coef, slots, 0.0, pressure)
    gap_ms, fixed_ms = full.life_ms / slots, _fixed_ms(case, coef, full)
    # Requests that come faster than their prompts are read start as a wave. Only a client's cap repeats it.
    bunched = case.current * maximum(1 - 1 / (rate * full.prompt_ms * _WAVE_LOAD), 0.0)
    one_batch = running / requests
    at = batch(case._replace(together=bunched * slots / cap), coef, running, bunched * one_batch, pressure)

    prefill_ms, slot_ms = _chance_waits_ms(case, coef, at, full, fixed_ms)
    admitted = _admitted(case, coef, slots, _eagerness(case, coef))
    # Either the slots or prefill may fall behind. What early admission takes off the backlog comes later.
    unread_ms = requests * (1 - case.current * one_batch**2) * (at.prompt_ms - 1 / rate) / 2
    backlog_ms = maximum(_backlog_ms(case, coef, full, fixed_ms, admitted), unread_ms)
    preempted_ms = maximum(_backlog_ms(case, coef, full, fixed_ms, slots) - backlog_ms, 0.0) * (requests < ENDLESS)
    # Any wait beyond that of a closed loop is spent in the client.
    longest_ms = (cap - slots) * gap_ms * (1 - (cap < ENDLESS) * cap / (2 * requests + cap))
    queued_ms = minimum(slot_ms * (1 - admitted / requests) + backlog_ms, longest_ms)
    ttft_ms = outside_ms(case, coef, running) + at.first_ms + prefill_ms + queued_ms

    # Nothing arrives behind the last batch, to stall it.
    stall_ms = maximum(at.tpot_ms - at.decode_ms / case.accepted_tokens, 0.0)
    spared_ms = case.current * _LAST_STALLS * one_batch * (1 - bunched) * stall_ms
    tpot_ms = _mean_tpot_ms(case, coef, at, one_batch, minimum(preempted_ms, longest_ms)) - spared_ms

    # Requests leave at the pace of their arrivals or of the slots, whichever is slower.
    if np.all(requests >= ENDLESS):
        request_ms = maximum(1 / rate, gap_ms)
    else:
        last_ms = at.life_ms - case.current * _LAST_SAVING * maximum(at.life_ms - fixed_ms, 0.0)
        paced_ms = (requests - 1) / rate + last_ms + _drain_ms(case, coef, running)
        request_ms = maximum(paced_ms, _run_ms(case, coef, full, slots, 1.0)) / requests
    return Outcome(1000 * case.output_tokens * case.replicas / request_ms, ttft_ms, tpot_ms, at)


def serve(case: Case[Number], coef: Coefficients[Number]) -> Outcome[Number]:
    """Cases that are stacked in arrays must be all closed or all open, and all endless or all finite."""
    return open_loop(case, coef) if np.all(case.requests_per_ms > 0) else closed_loop(case, coef)
