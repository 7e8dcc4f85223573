"""From step times to the life of a request in a batch of a given size, and how large the batch can be.

Each formula is for the average request of one replica. What is called empirical has no derivation.
"""

from typing import Generic, NamedTuple

from sweepfit.predict.calibration.coefficients import Coefficients
from sweepfit.predict.model.number import Number, maximum, minimum, smoothmax
from sweepfit.predict.model.step import Case, kv_size, length_share, step

ENDLESS = 1e12  # the `requests` of a load that never ends
HORIZON_S = 600  # an endless load that cannot be kept up with has no mean wait, and counts as a run this long
TINY = 1e-9  # keeps 0 out of a divisor or a base

# Empirical shapes, which no fit moves.
_PREFILL_STEPS = 2  # of a request's life, in which it does not decode
_VERSION1_SCATTER_TOKENS = 4
_WAVE_ROUNDS = 3  # for which a wave stays whole
_STREAMING_SHARPNESS = 5  # of the smoothmax of the engine's pace and the API process's
_STREAMED_TOKENS = 50  # shorter answers load the API process in proportion
_FULL_PRESSURE = 0.2  # demand over the KV pool, as a share of it, at which preemption peaks
_PLANNED_AHEAD = 0.6  # of a new request's wait: the step that an overlapping engine has planned already
# These were set against the simulated scheduler, and apply where `case.current` is 1.
_UNUSED_ROOM = 0.65  # of a request's size, in a full cache
_REDONE = 1.6  # exponent: the cost of preemption, in prompts, as a request outgrows its prompt
_UNEVEN_RELIEF = 6.7  # how much a spread in answers cuts that cost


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
    miss_share: Number | float = 0.0  # of conversations' histories, what is computed again
    reload_share: Number | float = 0.0  # and what comes back from host memory


def served_per_ms(case: Case[Number], outcome: Outcome[Number]) -> Number:
    """Requests, by one replica."""
    return outcome.output_tok_s / (1000 * case.output_tokens * case.replicas)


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


def size_variance(case: Case[Number]) -> Number:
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
    # Replicas in lockstep all wait while any reads a prompt. If each does in a share p of the steps, some one of n
    # does in 1 - (1 - p)^n of them, and a prompt stalls a request that many times p as often.
    reading = first_wave + later_wave + running * maximum(1 / prompts_per_chunk, 1.0) / (steps + _PREFILL_STEPS)
    spared = 1 - minimum(reading + TINY, 1.0)
    felt = (1 - spared**case.lockstep) / (1 - spared)
    added_ms = (step(case, coef, decoding, chunk, expert_load=1 / felt).total - decode_ms) * case.prefill_tokens / chunk
    own_ms = (added_ms + case.prefill_attention_ms / coef.attention_flops) * length_share(case, coef)
    # The others feel less of it where stages overlap, and more where preempted prompts are read again.
    prompt_ms = own_ms * felt / case.stages**coef.pipelining * (1 + coef.preemption * pressure)
    decode_ms = decode_ms * (1 + case.draft_share)

    # Each other request's prompt delays this one once. Those `ahead` do so before its first token: usually in
    # proportion to the steps that it waits, out of all its steps.
    prefill_share = others * prompt_ms / (others * prompt_ms + (steps + 1) * decode_ms)
    overlapped = 1 - case.current * minimum(case.synchronous, 1.0) * _PLANNED_AHEAD
    base_wait_steps = coef.wait_steps * overlapped * others / (others + 1)
    wait_steps = base_wait_steps + coef.wait_steps_loaded * prefill_share
    ahead_usually = others * wait_steps / (wait_steps + steps + TINY)
    # At the start, half of the others are ahead, and the other half of its own chunk.
    chunk_mates = maximum(prompts_per_chunk - 1, 0.0)
    ahead_at_start = (others + minimum(others, chunk_mates)) / 2
    # In a later wave, a few chunks are. There are 1 / first_wave rounds, over which those shrink to one prompt each.
    whole = minimum(_WAVE_ROUNDS * first_wave + TINY, 1.0) ** coef.wave_decay
    in_chunk = (1 + chunk_mates * whole) * minimum(prompts_per_chunk, 1.0) ** case.current
    ahead_in_wave = minimum(others * coef.wave_share, coef.wave_chunks * in_chunk) * in_step
    ahead = first_wave * maximum(ahead_at_start, ahead_usually) + (1 - first_wave) * maximum(
        ahead_in_wave, ahead_usually
    )

    # Its prompt rides on one decode step for each chunk. The prompts that were not ahead spread over its own steps.
    first_ms = own_ms + ahead * prompt_ms + decode_ms * (maximum(1 / prompts_per_chunk, 1.0) + base_wait_steps)
    stall_ms = (others - ahead) * prompt_ms / maximum(steps * length_share(case, coef), 1.0)
    tpot_ms = streamed_tpot_ms(case, coef, running, decode_ms + stall_ms)
    return Batch(running, decode_ms, prompt_ms, first_ms, tpot_ms, first_ms + (case.output_tokens - 1) * tpot_ms)


def streamed_tpot_ms(case: Case[Number], coef: Coefficients[Number], running: Number, step_ms: Number) -> Number:
    """One API process streams every request's token in turn."""
    streaming_ms = running * coef.api_token_us / 1000 * (case.output_tokens > 1)
    return smoothmax(step_ms / case.accepted_tokens, streaming_ms, _STREAMING_SHARPNESS)


def outside_ms(case: Case[Number], coef: Coefficients[Number], running: Number) -> Number:
    """Time in the API process, where a new request waits behind the tokens that are being streamed."""
    streaming_ms = running * coef.api_token_us / 1000 * minimum(case.output_tokens / _STREAMED_TOKENS, 1.0)
    quickest_step_ms = case.dense_read_ms + case.head_read_ms + case.expert_read_ms + coef.host_ms
    # Empirical: rounds of streaming, times a chance of finding it busy that nears 1 once a round outlasts a step.
    backlog_ms: Number = coef.api_wait * streaming_ms**3 / (streaming_ms**2 + quickest_step_ms**2)
    return coef.request_ms + case.input_tokens * coef.tokenize_us / 1000 + backlog_ms


def cache_pressure(case: Case[Number], coef: Coefficients[Number], wanted: Number) -> Number:
    """vLLM admits by the prompt alone, and preempts as the answers grow: so by their share of the cache."""
    excess = minimum(wanted, case.max_sequences) / kv_room(case, coef) - 1
    ramp = minimum(maximum(excess / _FULL_PRESSURE, 0.0), 1.0)
    # What is read again is the answer too. Even answers fill the cache together, and are preempted in droves.
    redone: Number = (case.kv_growth**_REDONE / (1 + _UNEVEN_RELIEF * case.spread)) ** case.current
    return ramp * redone * case.output_tokens / (case.input_tokens + case.output_tokens)
