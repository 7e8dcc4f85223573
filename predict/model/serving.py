"""From step times to what users see: a fluid model of continuous batching under closed and open load."""

from typing import NamedTuple

import numpy as np

from sweepfit.predict.model.step import Case, Coefficients, Number, kv_size, least, length_share, most, smoothmax, step

# The `requests` of a load that never ends.
ENDLESS = 1e12
_BISECTIONS = 7


class Batch(NamedTuple):
    """The life of a request, once admitted, among `running` in all."""

    running: Number
    decode_ms: Number  # a step with no prompt in it
    prompt_ms: Number  # what one prompt adds to the steps
    first_ms: Number
    tpot_ms: Number
    life_ms: Number


class Outcome(NamedTuple):
    output_tok_s: Number
    ttft_ms: Number
    tpot_ms: Number
    batch: Batch


def chunk_tokens(case: Case, k: Coefficients) -> Number:
    return case.chunk_tokens * k.chunk_scale**case.chunk_is_guess


def kv_room(case: Case, k: Coefficients) -> Number:
    """Sequences that the KV cache holds."""
    return most(case.kv_sequences * (k.kv_pool / kv_size(case, k)) ** case.kv_pool_is_guess, 1.0)


def prompt_room(case: Case, k: Coefficients) -> Number:
    """A step admits only so many prompt tokens, so short answers leave before the batch can grow past this."""
    steps = (case.output_tokens - 1) / case.accepted_tokens + k.wait_steps
    return 1 + steps * chunk_tokens(case, k) * case.stages / case.prefill_tokens


def room(case: Case, k: Coefficients) -> Number:
    """The most requests that run at once."""
    return least(least(case.max_sequences, kv_room(case, k)), prompt_room(case, k))


def _in_step(case: Case) -> Number:
    """1 where requests that start together also end together, falling to 0 as their lengths differ."""
    return case.together / (1 + case.spread * case.output_tokens / 4 + case.lengths_are_nominal)


def batch(case: Case, k: Coefficients, running: Number, first_wave: Number, pressure: Number) -> Batch:
    """`first_wave` is the share of requests sent at the very start, and `pressure` is 1 when the KV cache is full."""
    others = running - 1
    steps = (case.output_tokens - 1) / case.accepted_tokens
    budget = chunk_tokens(case, k)
    per_chunk = budget / case.prefill_tokens
    decoding = most((1 + others * steps / (steps + 2)) / case.stages, 1.0)
    decode = step(case, k, decoding, 0.0).total

    # Prompts that share a step share its reading of the weights.
    waves = _in_step(case) * (1 - first_wave) * k.wave_share
    group = 1 + others * least(first_wave + waves + 1 / (steps + 2), 1.0)
    chunk = least(group * case.prefill_tokens, budget)
    added = (step(case, k, decoding, chunk).total - decode) * case.prefill_tokens / chunk
    own = (added + case.prefill_attention_ms / k.attention_flops) * length_share(case, k)
    prompt = own / case.stages**k.pipelining * (1 + k.preemption * pressure)
    decode = decode * (1 + case.draft_share)

    # Each other request's prompt delays this one once, either before its first token or after.
    load = others * prompt / (others * prompt + (steps + 1) * decode)
    wait_steps = k.wait_steps * others / (others + 1) + k.wait_steps_loaded * load
    usual = others * wait_steps / (wait_steps + steps + 1e-9)
    # Round after round, a wave breaks up into smaller steps.
    together = 1 + most(per_chunk - 1, 0.0) * least(3 * first_wave + 1e-9, 1.0) ** k.wave_decay
    in_wave = least(others * k.wave_share, k.wave_chunks * together) * _in_step(case)
    at_start = (others + least(others, most(per_chunk - 1, 0.0))) / 2
    ahead = first_wave * most(at_start, usual) + (1 - first_wave) * most(in_wave, usual)
    first = own + ahead * prompt + decode * (most(1 / per_chunk, 1.0) + k.wait_steps * others / (others + 1))
    tpot = (decode + (others - ahead) * prompt / most(steps * length_share(case, k), 1.0)) / case.accepted_tokens
    tpot = smoothmax(tpot, running * k.api_token_us / 1000 * (steps > 0), 5)
    return Batch(running, decode, prompt, first, tpot, first + (case.output_tokens - 1) * tpot)


def outside_ms(case: Case, k: Coefficients, running: Number) -> Number:
    """Time in the API process, where a new request waits behind the tokens that are being streamed."""
    streaming = running * k.api_token_us / 1000 * least(case.output_tokens / 50, 1.0)
    quickest = case.dense_read_ms + case.head_read_ms + case.expert_read_ms + k.host_ms
    backlog = k.api_wait * streaming**3 / (streaming**2 + quickest**2)
    return k.request_ms + case.input_tokens * k.tokenize_us / 1000 + backlog


def _pressure(case: Case, k: Coefficients, wanted: Number) -> Number:
    """vLLM admits by the prompt alone, and preempts as the answers grow."""
    over = least(wanted, case.max_sequences) / kv_room(case, k) - 1
    return least(most(over * 5, 0.0), 1.0) * case.output_tokens / (case.input_tokens + case.output_tokens)


def _admitted(case: Case, k: Coefficients, slots: Number) -> Number:
    """An empty cache takes in more prompts than it can see through. Those wait after their first token, not before."""
    by_prompts = least(kv_room(case, k) * case.kv_growth**k.eagerness, least(case.max_sequences, prompt_room(case, k)))
    return most(least(by_prompts, case.requests), slots)


def _drain_ms(case: Case, k: Coefficients, running: Number) -> Number:
    """How much longer than the average one the longest answer of a batch runs, nearly alone."""
    longer = case.spread * k.longest * (1 - running**-0.3) * case.output_tokens / case.accepted_tokens
    return longer * step(case, k, 1 + running / 30, 0.0).total


def _run_ms(case: Case, k: Coefficients, at: Batch, slots: Number, ragged: Number) -> Number:
    """The time to serve every request through `slots`. A last round that is part full is nearly as slow as any."""
    rounds = case.requests / slots
    fixed = 2 * step(case, k, most(at.running / 2 / case.stages, 1.0), 0.0).total - at.decode_ms
    fixed = least(most(fixed, 0.0) * (case.output_tokens - 1) / case.accepted_tokens, at.life_ms)
    unfilled = (1 - ragged) * (-rounds % 1) + ragged * least(rounds - 1, 0.5)
    return case.requests * (at.life_ms - fixed) / at.running + (rounds + unfilled) * fixed + _drain_ms(case, k, slots)


def _mean_tpot_ms(case: Case, k: Coefficients, at: Batch, first_wave: Number, preempted_ms: Number) -> Number:
    """In a first wave of uneven answers the short ones see little but prompts, and the long ones a thinning batch."""
    decode = at.decode_ms / case.accepted_tokens
    uneven = case.spread * first_wave * (1 - 1 / at.running)
    skew = uneven * (most(at.tpot_ms - decode, 0.0) * k.short_answers - decode * k.thinning)
    return at.tpot_ms + skew + k.preempted_share * preempted_ms / most(case.output_tokens - 1, 1.0)


def closed_loop(case: Case, k: Coefficients) -> Outcome:
    users, requests = case.users, case.requests
    slots = least(users, room(case, k))
    first_wave = case.together * slots / requests
    queued = users - slots
    ragged = least(most(queued, 0.7 * case.spread * (requests / slots - 1) ** 0.5), 1.0)
    last = requests % slots * case.together * (1 - ragged)
    running = most(slots - last * (slots - last) / requests, 1.0)
    at = batch(case, k, running, first_wave, _pressure(case, k, users))

    # Little's law, over a queue that is full until the last request has been sent.
    outside = outside_ms(case, k, running)
    waiting = queued * (1 - case.together * (users - slots * (1 - case.spread / 2)) / (2 * requests) - first_wave / 2)
    early = least(_admitted(case, k, slots), users) - slots
    later = least(early * first_wave, waiting) * at.life_ms / slots
    first_prompts = early * first_wave * at.prompt_ms * (slots + early) / (2 * slots)
    later = most(later - first_prompts, 0.0)
    ttft = at.first_ms + most(outside, waiting * at.life_ms / slots - later) + first_wave * k.cold_start_ms
    cycle = (at.life_ms + outside) / users
    if np.all(requests >= ENDLESS):
        per_request = most(cycle, at.life_ms / slots)
    else:
        run = _run_ms(case, k, at, slots, ragged) + k.cold_start_ms * case.together
        per_request = run / requests + most(cycle - at.life_ms / slots, 0.0)
    tok_s = 1000 * case.output_tokens * case.replicas / per_request
    return Outcome(tok_s, ttft, _mean_tpot_ms(case, k, at, first_wave, later), at)


def full_batch(case: Case, k: Coefficients) -> Batch:
    """The batch of an overloaded server. Its `running / life_ms` is the capacity."""
    slots = least(room(case, k), case.requests)
    return batch(case, k, slots, 0.0, _pressure(case, k, case.requests))


def _open_batch(case: Case, k: Coefficients, full: Batch) -> Batch:
    """Solves for the batch that an arrival finds: by Little's law, and never more than were sent."""

    def excess(at: Batch) -> Number:
        found = case.requests_per_ms * at.life_ms
        return at.running - 1 - found / smoothmax(1.0, found / case.requests, 1.5)

    low, high = 1.0 + 0 * full.running, full.running
    below, above = excess(batch(case, k, low, 0.0, 0.0)), excess(full)
    overloaded = above <= 0
    above = most(above, 1e-9)
    for _ in range(_BISECTIONS):
        middle = (low * high) ** 0.5
        error = excess(batch(case, k, middle, 0.0, 0.0))
        over, under = error > 0, error <= 0
        low, below = under * middle + over * low, under * error + over * below
        high, above = over * middle + under * high, over * error + under * above
    running = most(low + (high - low) * below / (below - above), overloaded * full.running)
    return batch(case, k, running, 0.0, overloaded * _pressure(case, k, case.requests))


def _backlog_ms(case: Case, k: Coefficients, gap_ms: Number, slots: Number) -> Number:
    """The mean wait in an overloaded server, where it grows evenly from the moment that the slots are full."""
    growth = most(gap_ms - 1 / case.requests_per_ms, 1e-12)
    last_wait = most(case.requests * growth - slots * gap_ms * k.head_start, 0.0)
    return last_wait * least(last_wait / growth, case.requests - slots) / (2 * case.requests)


def open_loop(case: Case, k: Coefficients) -> Outcome:
    """Past capacity, the wait grows with the number of requests, and so is absurd for an endless load."""
    rate, requests = case.requests_per_ms, case.requests
    full = full_batch(case, k)
    at = _open_batch(case, k, full)
    slots, gap = full.running, full.life_ms / full.running

    # Random arrivals queue for prefill (M/D/1) and for a slot (Sakasegawa). A short run has no time to build much.
    headroom = requests**-0.5
    prefill = least(rate * at.prompt_ms, 1.0)
    wait = k.queueing * at.prompt_ms * prefill / (2 * most(1 - prefill, headroom))
    busy = least(rate * at.life_ms / slots, 1.0)
    crowded = busy ** ((2 * slots + 2) ** 0.5 - 1) * (1 + case.spread**2) / 2
    admitted = _admitted(case, k, slots)
    wait = wait + crowded * gap / most(1 - rate * gap, headroom) * (1 - admitted / requests)
    backlog = most(_backlog_ms(case, k, gap, admitted), requests * (at.prompt_ms - 1 / rate) / 2)
    later = most(_backlog_ms(case, k, gap, slots) - backlog, 0.0) * (requests < ENDLESS)

    ttft = outside_ms(case, k, at.running) + at.first_ms + wait + backlog
    if np.all(requests >= ENDLESS):
        per_request = most(1 / rate, gap)
    else:
        sent = (requests - 1) / rate + at.life_ms + _drain_ms(case, k, at.running)
        per_request = most(sent, _run_ms(case, k, full, slots, 1.0)) / requests
    tok_s = 1000 * case.output_tokens * case.replicas / per_request
    return Outcome(tok_s, ttft, _mean_tpot_ms(case, k, at, at.running / requests, later), at)


def serve(case: Case, k: Coefficients) -> Outcome:
    """Cases that are stacked in arrays must be all closed or all open."""
    return open_loop(case, k) if np.all(case.requests_per_ms > 0) else closed_loop(case, k)
