"""Which levels to measure first, where a budget or `max_points` leaves no room for them all."""

import math
from contextlib import suppress
from statistics import fmean

from sweepfit.bench.campaign.levels import SweepLevel
from sweepfit.bench.search import nearest_the_cliff
from sweepfit.common.errors import InputError
from sweepfit.configs.labels import Labels
from sweepfit.configs.traces import trace_rate
from sweepfit.configs.workload import DEFAULT_LEVELS, DEFAULT_TOKENS
from sweepfit.predict.answer import Means, means
from sweepfit.predict.calibration.design import most_informative
from sweepfit.predict.calibration.file import load_calibration
from sweepfit.predict.deployment import deployment_of
from sweepfit.predict.load import Load
from sweepfit.predict.memory.pool import kv_cache
from sweepfit.results.sweeps import all_kv_tokens

# Past this many points, the next teaches little more than any other.
MAX_PICKS = 12
MAX_CANDIDATES = 200
# With less than this share of its users running, a level has a queue, which needs minutes to settle.
UNQUEUED_SHARE = 0.8


def best_levels(labels: Labels, levels: list[SweepLevel], count: int) -> list[SweepLevel]:
    """The `count` that would narrow the predictor's intervals most, best first. Failing that, the widest spread.

    Of conversations alone, those nearest the cache's cliff.
    """
    with suppress(InputError):
        if levels and all(sweep.workload.conversations and level.concurrency for sweep, level in levels):
            return _around_the_cliff(labels, levels)[:count]
    order, choosing = _spread_out(levels), count < len(levels)
    if choosing:
        order = [each for each in order if sum(_lengths(each)) <= (labels.max_model_len or math.inf)] or order
    with suppress(InputError):
        deployment, calibration = deployment_of(labels), load_calibration(None)
        loads = {each: load_at(each, labels.max_model_len) for each in order[:MAX_CANDIDATES] if not each.level.repeat}
        candidates = [
            each
            for each, load in loads.items()
            if not (choosing and has_queue(load, means(deployment, load, calibration)))
        ]
        picks = most_informative([(deployment, loads[each]) for each in candidates], calibration, min(count, MAX_PICKS))
        order = list(dict.fromkeys([*(candidates[index] for index in picks), *order]))
    return order[:count]


def has_queue(load: Load, mean: Means) -> bool:
    thinking = mean.req_s * load.conversations.think_s if load.conversations else 0
    return mean.running + thinking < UNQUEUED_SHARE * (load.concurrency or 0)


def load_at(target: SweepLevel, max_model_len: int | None = None) -> Load:
    """Raises InputError if not even a conversation's first turn fits."""
    sweep, level = target
    rate = None if level.concurrency else level.request_rate or trace_rate(sweep.recorded) or 1.0
    if talk := sweep.workload.conversations:
        talk = talk.within(max_model_len)
        return Load(talk.prompt_tokens, talk.output_tokens, level.concurrency, rate, conversations=talk)
    return Load(*_lengths(target), level.concurrency, rate, sweep.workload.cache_hit)


def _around_the_cliff(labels: Labels, levels: list[SweepLevel]) -> list[SweepLevel]:
    """By the cache that the server reports, or else the one predicted. Raises InputError if neither is known."""
    places: dict[object, int] = {}
    for sweep in {sweep for sweep, _ in levels}:
        assert sweep.workload.conversations
        talk, kv_tokens = sweep.workload.conversations.within(labels.max_model_len), all_kv_tokens(labels)
        if not kv_tokens:
            cache = kv_cache(deployment := deployment_of(labels))
            kv_tokens = int(deployment.dp * cache.pool_bytes / cache.stored.at(talk.prompt_tokens) * talk.prompt_tokens)
        order = nearest_the_cliff(sweep.workload.concurrency or DEFAULT_LEVELS, talk, kv_tokens)
        places |= {(sweep, users): place for place, users in enumerate(order)}
    return sorted(levels, key=lambda each: (each.level.repeat, places[each.sweep, int(each.level.load)]))


def _lengths(target: SweepLevel) -> tuple[float, float]:
    workload, requests = target.sweep.workload, target.sweep.recorded
    if talk := workload.conversations:  # of a first turn
        return talk.system_tokens + talk.turn_tokens, talk.output_tokens
    inputs = [request.input_tokens for request in requests if request.input_tokens]
    outputs = [request.output_tokens for request in requests if request.output_tokens]
    return (
        fmean(inputs or [workload.input_tokens or DEFAULT_TOKENS]),
        fmean(outputs or [workload.output_tokens or DEFAULT_TOKENS]),
    )


def _spread_out(levels: list[SweepLevel]) -> list[SweepLevel]:
    """Workloads take turns, each with the load furthest from those it has had. Repeats come last."""
    places: dict[tuple[str, float], int] = {}
    for sweep_id in {sweep.sweep_id for sweep, _ in levels}:
        loads = sorted({level.load for sweep, level in levels if sweep.sweep_id == sweep_id})
        distances = dict.fromkeys(range(len(loads)), math.inf)
        for place in range(len(loads)):
            del distances[chosen := max(distances, key=lambda index: distances[index])]
            distances = {index: min(distance, abs(index - chosen)) for index, distance in distances.items()}
            places[sweep_id, loads[chosen]] = place
    return sorted(levels, key=lambda each: (each.level.repeat, places[each.sweep.sweep_id, each.level.load]))
