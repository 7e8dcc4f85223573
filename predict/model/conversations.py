"""Conversations in the closed form: how much of their history is still cached when they return, and what that costs.

Misses lengthen requests, longer requests crowd the cache, and a crowded cache misses. The steady state is found by
going round that loop. It is done for several totals of the users' histories at once, as that total wanders slowly.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sweepfit.predict.calibration.coefficients import NAMES, Coefficients
from sweepfit.predict.model.batch import (
    HORIZON_S,
    TINY,
    Batch,
    Outcome,
    batch,
    cache_pressure,
    decode_steps,
    kv_sequences,
    outside_ms,
    room,
    served_per_ms,
)
from sweepfit.predict.model.number import Array, Number, everywhere
from sweepfit.predict.model.step import Case, step

CLIFF_MISS = 0.1  # the share of the histories that is lost at the cliff's edge
# A rush can tip an open load over the cliff, and it never recovers. In simulated hours, none did up to this share
# of the capacity, and most did at 98%.
SAFE_SHARE = 0.75
_OWN_ROOM = 0.75  # set against the simulated scheduler. It would be a half if requests came evenly.
_ROUNDS = 8
_SCORES = np.linspace(-2.7, 2.7, 13)  # the totals, in standard deviations
_CHANCES = np.exp(-(_SCORES**2) / 2) / np.exp(-(_SCORES**2) / 2).sum()
_GRID = np.linspace(0, 1, 40)
FLAT = 0.1  # throughput has peaked where it grows as no more than users^this


class Limits(NamedTuple):
    """Of one replica."""

    peak_users: float  # more of them get no more throughput
    cliff_users: float  # infinite if throughput peaks long before the histories are lost


def converse(case: Case[Number], coef: Coefficients[Number]) -> Outcome[Number]:
    if not everywhere(case.requests_per_ms > 0):
        return for_users(case, coef, case.users)
    # By Little's law, an open load is a closed one with rate x cycle users: the fewest who send that much.
    users, per_ms = _curve(case, coef)
    spare = per_ms / case.requests_per_ms - 1
    crossing = np.maximum((spare > 0).argmax(axis=0), 1)
    pair, grid = np.array([crossing - 1, crossing]), np.broadcast_to(users, spare.shape)
    (low, high), (below, above) = np.take_along_axis(grid, pair, 0), np.take_along_axis(spare, pair, 0)
    found = np.maximum(low + (high - low) * below / np.minimum(below - above, -TINY), 1)
    kept_up = (spare > 0).any(axis=0)
    piled_up = np.maximum(users[-1], case.requests_per_ms * (case.think_ms + 500 * HORIZON_S))
    outcome = for_users(case, coef, np.where(kept_up, found, piled_up))
    offered = 1000 * case.requests_per_ms * case.output_tokens * case.replicas
    tok_s = np.where(kept_up, offered, outcome.output_tok_s)
    return outcome._replace(output_tok_s=tok_s if tok_s.ndim else tok_s.item())


def capacity_of(case: Case[Any], coef: Coefficients[Any]) -> Any:
    """The most requests a millisecond."""
    return _curve(case, coef)[1].max(axis=0).tolist()


def _curve(case: Case[Any], coef: Coefficients[Any]) -> tuple[Array, Array]:
    """Users, and the requests a millisecond that they get. Sizing asks for the same one at rate after rate."""
    if np.broadcast(case.users, coef.kv_pool).ndim:
        return _sweep(case, coef)
    return _kept_sweep(*_at_any_load(case, coef))


def _at_any_load(case: Case, coef: Coefficients) -> tuple[Case, tuple[float, ...]]:
    """As a cache's key."""
    values = tuple(getattr(coef, name) for name in NAMES)
    return case._replace(users=1, requests_per_ms=float(case.requests_per_ms > 0)), values


@lru_cache(maxsize=64)
def _kept_sweep(case: Case, values: tuple[float, ...]) -> tuple[Array, Array]:
    return _sweep(case, Coefficients(*values))


def _sweep(case: Case[Any], coef: Coefficients[Any]) -> tuple[Array, Array]:
    users = _most_users(case, coef) ** _on_new_axis(_GRID, case, coef)
    return users, served_per_ms(case, for_users(case, coef, users))


def limits(case: Case[Any], coef: Coefficients[Any]) -> Limits:
    return _limits(*_at_any_load(case, coef))


@lru_cache(maxsize=256)
def _limits(case: Case[Any], values: tuple[float, ...]) -> Limits:
    """Of one case. On a coarse grid of users, and then on a fine one around the peak and around the cliff."""
    coef = Coefficients(*values)

    def marks(users: Array) -> tuple[int, Array]:
        outcome = for_users(case, coef, users)
        return int((outcome.output_tok_s / users**FLAT).argmax()), np.maximum.accumulate(outcome.miss_share)

    peak, lost = marks(users := _most_users(case, coef) ** _GRID)
    near = [np.linspace(at - 1, at + 1, 21) for at in (peak, int(np.searchsorted(lost, CLIFF_MISS)))]
    peak, lost = marks(users := np.unique(np.interp(near, range(len(users)), users)))
    return Limits(float(users[peak]), float(np.interp(CLIFF_MISS, lost, users, right=np.inf)))


def with_misses(case: Case[Number], miss_share: Any) -> Case[Number]:
    return case._replace(
        prefill_tokens=case.prefill_tokens + miss_share * case.history_tokens,
        prefill_attention_ms=case.prefill_attention_ms + miss_share * case.history_attention_ms,
        history_tokens=(1 - miss_share) * case.history_tokens,
    )


def cache_hit(case: Case[Number], outcome: Outcome[Number]) -> Number:
    """The share of prompt tokens that are not computed."""
    hit: Number = 1 - with_misses(case, outcome.miss_share).prefill_tokens / case.input_tokens
    return hit


def _on_new_axis(values: Array, case: Case[Any], coef: Coefficients[Any]) -> Array:
    return values.reshape(-1, *[1] * np.broadcast(case.users, coef.kv_pool).ndim)


def _most_users(case: Case[Any], coef: Coefficients[Any]) -> Any:
    """Well past those who fill the batch, and the caches, if nothing is ever missed."""
    full = batch(case, coef, room(case, coef), 0.0, 0.0)
    return 4 * (full.running * (1 + case.think_ms / full.life_ms) + 1)


def for_users(case: Case[Any], coef: Coefficients[Any], users: Any) -> Outcome[Any]:
    """Where the case has a rate, `users` is their mean number, and a request finds that many others."""
    case = case._replace(users=users)
    others = users - 1 + (case.requests_per_ms > 0) * np.minimum(users - 1, 1)
    new_variance = (case.input_spread * case.prefill_tokens) ** 2
    chances, caches = _on_new_axis(_CHANCES, case, coef), _caches(case, coef)
    case = case._replace(input_spread=case.size_spread, kv_sequences=caches[0], kv_pool_is_guess=0)
    fixed_ms = 0.9 * decode_steps(case) * step(case, coef, 1.0, 0.0).total  # of a request's life, in any batch
    running = inside = np.ones(caches[0].shape)
    miss = reload = wait_ms = 0 * running
    for _ in range(_ROUNDS):
        # What a request takes, with these misses and in this batch.
        now = with_misses(case, miss)
        at, api_ms = batch(now, coef, running, 0.0, cache_pressure(now, coef, inside)), outside_ms(case, coef, running)
        # A missed history adds to a prompt's variance. Half a step damps the wait's swings.
        variance = new_variance + case.history_tokens**2 * miss * (1 + case.history_spread**2 - miss)
        wait_ms = (wait_ms + _wait_ms(coef, at, running, variance / now.prefill_tokens**2)) / 2
        reload_ms = reload * case.reload_ms
        reload_ms = np.maximum(reload_ms, running * reload_ms - at.life_ms)  # copies from the host share one link

        # The batch that this makes, and the queue where it is full.
        slots, rest_ms = room(now, coef), case.think_ms + api_ms + wait_ms
        each_ms = (at.life_ms + reload_ms - fixed_ms) / running
        running = np.clip(_running(others, fixed_ms, each_ms, rest_ms), 1, slots)
        life_ms = fixed_ms + each_ms * running
        cycle_ms = np.maximum(life_ms + rest_ms, (others + 1) * life_ms / slots)
        queued_ms, others_per_ms = cycle_ms - life_ms - rest_ms, others / cycle_ms
        inside = 1 + others_per_ms * (life_ms + queued_ms)

        # The misses that this makes. A checkpoint has been idle for a life longer, since its prompt was read. In that
        # time the others leave their stale parts, and the histories whose checkpoints they did not find.
        left_meanwhile = case.checkpointed * (case.stale_size + miss * case.history_size)
        free = caches * coef.idle_pool - others_per_ms * life_ms * (1 + left_meanwhile)
        away_ms = case.think_ms + api_ms + case.turns_away * cycle_ms
        off_gpu, miss = _evicted(case, free, others_per_ms, away_ms, wait_ms + queued_ms) * np.minimum(others, 1)
        reload = off_gpu - miss

    def mean(values: Any) -> Any:
        total = (chances * values).sum(axis=0)
        return total if total.ndim else float(total)

    tok_s = 1000 * case.output_tokens * case.replicas * users / mean(cycle_ms)
    ttft_ms = mean(api_ms + wait_ms + queued_ms + reload_ms + at.first_ms)
    return Outcome(tok_s, ttft_ms, mean(at.tpot_ms), Batch(*map(mean, at)), mean(miss), mean(reload))


def _caches(case: Case[Any], coef: Coefficients[Any]) -> Array:
    """The requests that the GPUs' cache holds, and that the host's does, at each total of the users' histories.

    The host's holds what the GPUs' does too, so only its excess helps. The total of n histories has a variance of
    n x spread^2, and n more where n itself is Poisson's.
    """
    gpu = kv_sequences(case, coef)
    host = np.maximum(gpu, case.offload_sequences)
    held = np.minimum(host, case.users * (1 + case.turns_away))
    deviation = ((case.size_spread**2 + (case.requests_per_ms > 0)) / held) ** 0.5
    total = np.maximum(1 + _on_new_axis(_SCORES, case, coef) * deviation, 0.1)
    return np.array([gpu / total, host / total])


def _wait_ms(coef: Coefficients[Any], at: Batch[Any], running: Any, variance: Any) -> Any:
    """Pollaczek and Khinchine's, behind other prompts, whose `variance` is over their mean squared."""
    busy = (running - 1) * at.prompt_ms / at.life_ms
    return coef.queueing * at.prompt_ms * (1 + variance) / 2 * busy / (1 - busy)


def _running(others: Any, fixed_ms: Any, each_ms: Any, rest_ms: Any) -> Any:
    """life = fixed + each x running, and running = 1 + others x life / (life + rest): a quadratic in life."""
    alone_ms = fixed_ms + each_ms
    half = (alone_ms + each_ms * others - rest_ms) / 2
    return (half + (half**2 + alone_ms * rest_ms) ** 0.5 - fixed_ms) / each_ms


def _evicted(case: Case[Any], free: Any, others_per_ms: Any, away_ms: Any, wait_ms: Any) -> Any:
    """The chance that a history is gone from an LRU cache, by Che's approximation: all go at the same age T.

    A history is idle for its wait and an exponential pause, so it is gone with chance exp(-t), t = (T - wait) / pause.
    What the others left in the last T fills the free room. Of each turn's, the stale part stays for all of T, and the
    history until its user returns: free = flow x (both x wait + history x pause x (1 - exp(-t)) + stale x pause x t).
    """
    # A history is evicted from its end, so it needs room for a part of itself: of E[L^2] / E[L], as long ones count
    # for more. But a checkpoint is the first to go, and takes all with it.
    own = case.history_size * (1 + case.history_spread**2) * np.maximum(_OWN_ROOM, case.checkpointed)
    left = np.maximum(free - own - others_per_ms * (case.history_size + case.stale_size) * wait_ms, 0)
    live, stale = others_per_ms * case.history_size * away_ms, others_per_ms * case.stale_size * away_ms + TINY
    age = np.maximum(left / (live + stale), (left - live) / stale)
    for _ in range(2):  # Newton's method, from below
        gone = np.exp(-age)
        age = age + (left - live * (1 - gone) - stale * age) / (live * gone + stale)
    return np.exp(-age) * (case.history_size > 0)  # single turns have nothing to lose
