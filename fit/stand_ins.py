"""A small step model for each deployment that has no description, where its points can carry one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from sweepfit.common.errors import InputError
from sweepfit.configs.labels import Labels
from sweepfit.fit.observations import Observation, logs_of, running_of
from sweepfit.predict.calibration.stand_in import StandIn
from sweepfit.predict.deployment import OWN_SOURCE
from sweepfit.predict.load import load_of
from sweepfit.predict.model.case import case_of
from sweepfit.results.point import Point
from sweepfit.results.sweeps import e2e_ms

MIN_LOADS = 3
_QUEUED = 0.8  # if a smaller share of the users ran at once, the batch was full
_USUAL_SEQS, _USUAL_BUDGET = 128, 2048  # the lowest of vLLM's defaults
_NOTE = (
    "This is a small step model, fitted to your points alone: it says nothing of other hardware, "
    "and only guesses at which part of this one is the limit."
)


def with_stand_in(points: Sequence[Point]) -> list[Observation]:
    """The points of one deployment, or none if they cannot carry a step model."""
    first = points[0]
    # Points that name no model may be of different ones.
    if not first.model or first.engine == "llama.cpp":
        return []
    with suppress(InputError):
        loads = [load_of(point) for point in points]
        timed = [(point, load) for point, load in zip(points, loads, strict=True) if point.tpot_mean_ms]
        if len({load.place for _, load in timed}) < MIN_LOADS:
            return []
        rows = [(p.tpot_mean_ms, running_of(p), one.input_tokens, one.output_tokens, one.cache_hit) for p, one in timed]
        tpot, running, prompt, output, hit = np.array(rows).T
        # TPOT is about a + b x running. Until the fit says otherwise, decoding, prompts and the cache share b equally.
        fixed, slope = nnls(np.array([1 / tpot, running / tpot]).T, np.ones(len(tpot)))[0]
        third = max(slope, 0.1 * tpot.min() / max(running.max(), 1)) / 3
        prompts_each, context = np.median([np.maximum(prompt * (1 - hit), 1) / output, prompt + output / 2], axis=1)
        costs = max(fixed, tpot.min() / 4), third, third / prompts_each, third / context
        settings, guesses = _settings(points, float((running * (prompt + output)).max()))
        longest = max(point.max_model_len or 0 for point in points)
        # Light traffic cannot show that a cost levels off, and to assume so would flatter the capacity.
        swept = not all(point.from_production for point in points)
        step_ms, decode_ms, prompt_ms, cached_ms = (float(f"{cost:.3g}") for cost in costs)
        stand_in = StandIn(step_ms, decode_ms, prompt_ms, cached_ms, swept, longest, " ".join([_NOTE, *guesses]))
        found = []
        for point, load in zip(points, loads, strict=True):
            deployment = stand_in.deployment(replace(point, source=point.source or OWN_SOURCE) | settings)
            found.append(Observation(point, deployment, load, case_of(deployment, load), logs_of(point), stand_in))
        return found
    return []


def _sending_users(point: Point) -> float:
    """Those who are not thinking, by Little's law."""
    busy_s = (e2e_ms(point) or 0) / 1000
    return (point.concurrency or 0) * (busy_s / (busy_s + point.think_s) if point.think_s else 1)


def _settings(points: Sequence[Point], held_tokens: float) -> tuple[Labels, list[str]]:
    """As reported, or else as the points show, with a sentence for each guess. No data sheet can stand in for them."""
    seqs, budget, pool = (
        max(getattr(point, name) or 0 for point in points)
        for name in ("max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens")
    )
    most = max(map(running_of, points))
    users = list(map(_sending_users, points))
    full = most < _QUEUED * max(users)
    guesses = []
    if not seqs:
        seqs = max(round((most if full else max(most, *users)) / (points[0].dp or 1)), 1 if full else _USUAL_SEQS)
        guesses.append(f"max_num_seqs was not recorded, and is taken as {seqs:,}.")
    if pool < held_tokens / 4:
        pool = round(2 * held_tokens) + 1
        guesses.append(f"The KV cache's size is not known, and is taken as {pool:,} tokens: twice what was in use.")
    return Labels(max_num_seqs=seqs, max_num_batched_tokens=budget or _USUAL_BUDGET, kv_cache_tokens=pool), guesses
