"""Percentiles, from a small seeded simulation of the scheduler on the step-time model."""

import heapq
import math
from collections import deque
from functools import cache

import numpy as np

from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Deployment, Load
from sweepfit.predict.model.case import case_of
from sweepfit.predict.model.serving import ENDLESS, chunk_tokens, kv_room, outside_ms, serve
from sweepfit.predict.model.step import Case, Coefficients, step

PERCENTILES = (50, 95, 99)
_SAMPLES, _MOST_REQUESTS, _MOST_CHUNKS = 600, 6000, 12_000


def tail_ratios(deployment: Deployment, load: Load, calibration: Calibration) -> dict[str, float]:
    """Each percentile over its mean, such as `ttft_p99`. The simulation gives the shape, and the fit the mean."""
    d, k = calibration.settle(deployment)
    ttft, decoding, steps = np.array(_simulate(case_of(d, load), k)).T
    samples = {"ttft": ttft, "tpot": (decoding + 1e-9) / np.maximum(steps, 1), "e2e": ttft + decoding}
    return {
        f"{name}_p{p}": float(np.interp(p, np.linspace(0, 100, len(times)), np.sort(times)) / times.mean())
        for name, times in samples.items()
        for p in PERCENTILES
    }


def _lengths(rng: np.random.Generator, spread: float, count: int) -> list[float]:
    """Multiples of the mean."""
    if spread <= 0.5:
        return list(rng.uniform(1 - spread, 1 + spread, count).tolist())
    return list(rng.lognormal(-math.log1p(spread**2) / 2, math.sqrt(math.log1p(spread**2)), count).tolist())


def _simulate(case: Case, k: Coefficients) -> list[tuple[float, float, int]]:
    """Each request's TTFT, decoding time and steps. Steps with no prompt in them are taken in one leap."""
    rng, endless, budget = np.random.default_rng(0), case.requests >= ENDLESS, chunk_tokens(case, k)
    typical = serve(case, k).batch.running
    slots = max(1, int(min(case.max_sequences, kv_room(case, k), _MOST_REQUESTS // 6)))
    users = min(round(case.users), 4 * slots)
    count = max(_SAMPLES, 3 * users) if endless else case.requests * users / case.users
    count = max(1, int(min(count, _MOST_REQUESTS, max(20, _MOST_CHUNKS * budget / case.prefill_tokens))))
    # Without a common start, lengths vary at least as `sweepfit bench` varies them.
    spread = case.spread if case.together else max(case.spread, 0.1)
    steps = [round((case.output_tokens - 1) * x / case.accepted_tokens) for x in _lengths(rng, spread, count)]
    prompts = [max(1, round(case.prefill_tokens * x)) for x in _lengths(rng, case.spread, count)]
    outside = outside_ms(case, k, typical)

    @cache
    def step_ms(sequences: int, prompt_tokens: int) -> float:
        attention = case.prefill_attention_ms / k.attention_flops * prompt_tokens / case.prefill_tokens
        return float(step(case, k, max(sequences / case.stages, 1), prompt_tokens).total + attention)

    # An endless load starts in equilibrium: requests that are part-way, which give no samples.
    started = min(slots, round(typical - 1 if case.requests_per_ms else typical)) if endless else 0
    running = [(round(steps[0] * (i + rng.random()) / started), -1, 0.0, 0.0) for i in range(started)]
    if case.requests_per_ms:
        arrivals = deque(np.cumsum(rng.exponential(1 / case.requests_per_ms, count)).tolist())
    else:
        arrivals = deque([0.0] * (users - started))
    done: list[tuple[float, float, int]] = []
    now, clock, admitted, left = 0.0, 0, 0, prompts[0]
    while len(done) < count:
        room, decoding = int(budget), len(running)
        read: list[tuple[int, float]] = []
        while room and arrivals and arrivals[0] <= now and admitted < count and decoding + len(read) < slots:
            taken = min(room, left)
            room, left = room - taken, left - taken
            if not left:
                read.append((admitted, arrivals.popleft()))
                admitted += 1
                left = prompts[admitted % count]
        waiting = bool(arrivals) and admitted < count and decoding < slots
        if room < int(budget):
            now, clock = now + step_ms(decoding, int(budget) - room), clock + 1
        elif running:
            one = step_ms(decoding, 0)
            leap = min(running[0][0] - clock, math.ceil((arrivals[0] - now) / one) if waiting else math.inf)
            now, clock = now + leap * one, clock + int(leap)
        else:
            now = arrivals[0]
        for request, sent in read:
            heapq.heappush(running, (clock + steps[request], request, sent, now))
        while running and running[0][0] <= clock:
            _, request, sent, first = heapq.heappop(running)
            if request >= 0:
                done.append((first - sent + outside, now - first, steps[request]))
            if not case.requests_per_ms:
                arrivals.append(now + 1e-6)  # just too late for the step that is starting
    return done
