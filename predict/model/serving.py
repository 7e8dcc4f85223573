"""What users see: a fluid model of continuous batching under closed and open load.

Each formula is for the average request of one replica. What is called empirical has no derivation.
"""

from sweepfit.predict.calibration.coefficients import Coefficients
from sweepfit.predict.model.batch import (
    ENDLESS,
    TINY,
    Batch,
    Outcome,
    batch,
    cache_pressure,
    decode_steps,
    kv_room,
    outside_ms,
    prompt_room,
    room,
    size_variance,
)
from sweepfit.predict.model.conversations import capacity_of, converse
from sweepfit.predict.model.number import Number, everywhere, maximum, minimum, smoothmax
from sweepfit.predict.model.pools import pools_of, serve_apart
from sweepfit.predict.model.step import Case, step

_BISECTIONS = 7

# Empirical shapes, which no fit moves.
_LONGEST_GROWTH = 0.3  # exponent: how fast the longest of n answers nears its bound
_STRAGGLERS = 30  # one in so many of a batch runs on beside the longest answer
_RAGGED_GROWTH = 0.7  # rounds by which users drift apart, for each spread and root of a round
_ARRIVALS_SHARPNESS = 1.5  # of the cap on the batch by the requests that were sent
# These were set against the simulated scheduler, and apply where `case.current` is 1.
_WANDER = 1.25  # standard deviations of the cache's use, within which some requests queue
_LONG_TAIL = 0.27  # exponent, for each spread: how the longest of n lognormal answers grows with n
_READMITTED = 0.42  # of the requests that a full cache admits early, those that are waiting at any time
_PROMPTS_FIRST = 3  # once prompts take 1 / this of the time, uneven answers no longer end a first wait sooner
_UNEVEN_ADMISSION = 0.7  # how much variance in answers cuts early admission
_UNEVEN_LEFT = 2.35  # how much it adds to the work that is left in a batch
_WAVE_LOAD = 1.45  # prompts bunch once reading them takes 1 / this of the time
_SHORT_RUN = 3.8  # a run of n requests queues as if idle for this / sqrt(n) of the time
_COMPANY = 0.8  # more requests in the batch, for each unit of variance in arrivals beyond Poisson's
_SLOWING = 0.75  # exponent: a batch that slows as it grows swings more widely
_LAST_SAVING = 0.3  # of the part of a life that others cause, what the last request is spared
_LAST_STALLS = 0.7  # of the prompts that would stall the last batch, those that never come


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
    unfilled = (1 - ragged) * ((TINY - case.requests / case.users) % 1) + ragged * minimum(rounds - 1, 0.5)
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
    wander = case.current * _WANDER * (held * size_variance(case)) ** 0.5 + TINY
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
    at = batch(case, coef, running, first_wave, cache_pressure(case, coef, users))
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
    if everywhere(requests >= ENDLESS):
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
    if everywhere(case.stale_size > 0):
        most: Number = capacity_of(case, coef)
        return most
    if everywhere(case.pool_replicas > 0):
        return pools_of(case, coef).per_ms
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
    above = maximum(above, TINY)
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
    sizes = case.current * size_variance(case) * (slots / kv_room(case, coef)) ** 4  # only if the cache sets the slots
    variance = case.gap_variance + case.spread**2 + sizes
    return coef.queueing * prefill_ms, crowded * variance / 2 * gap_ms / maximum(1 - rate * gap_ms, min_idle)


def open_loop(case: Case[Number], coef: Coefficients[Number]) -> Outcome[Number]:
    """Past capacity, the wait grows with the number of requests, and so is absurd for an endless load."""
    rate, requests, cap = case.requests_per_ms, case.requests, case.client_cap
    full = full_batch(case, coef)
    slots, running = full.running, _open_running(case, coef, full)
    pressure = cache_pressure(case, coef, minimum(minimum(rate * full.life_ms, requests), cap))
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
    if everywhere(requests >= ENDLESS):
        request_ms = maximum(1 / rate, gap_ms)
    else:
        last_ms = at.life_ms - case.current * _LAST_SAVING * maximum(at.life_ms - fixed_ms, 0.0)
        paced_ms = (requests - 1) / rate + last_ms + _drain_ms(case, coef, running)
        request_ms = maximum(paced_ms, _run_ms(case, coef, full, slots, 1.0)) / requests
    return Outcome(1000 * case.output_tokens * case.replicas / request_ms, ttft_ms, tpot_ms, at)


def serve(case: Case[Number], coef: Coefficients[Number]) -> Outcome[Number]:
    """Stacked cases must be of one kind: closed or open, endless or finite, conversations or not, pools or not."""
    if everywhere(case.pool_replicas > 0):
        return serve_apart(case, coef)
    if everywhere(case.stale_size > 0):
        return converse(case, coef)
    return open_loop(case, coef) if everywhere(case.requests_per_ms > 0) else closed_loop(case, coef)
