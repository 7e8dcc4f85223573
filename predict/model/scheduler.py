"""Percentiles, from a small seeded simulation of the scheduler on the step-time model."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from sweepfit.predict.calibration.coefficients import Coefficients
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import SPREADS, Load
from sweepfit.predict.model.serving import ENDLESS, chunk_tokens, kv_room, outside_ms, serve
from sweepfit.predict.model.step import Case, step

PERCENTILES = (50, 95, 99)
MAX_PERCENTILE = 99.9  # leaves six of _MAX_REQUESTS beyond it, as P99 does of _REQUESTS
_MIN_REQUESTS, _REQUESTS, _MAX_REQUESTS = 20, 600, 6000
_MAX_CHUNKS = 12_000  # of prompts, so that long ones do not make the simulation slow
_MAX_RUNNING = 1000


class Clock(NamedTuple):
    ms: float = 0.0
    steps: int = 0

    def after(self, steps: int, each_ms: float) -> "Clock":
        return Clock(self.ms + steps * each_ms, self.steps + steps)


class Running(NamedTuple):
    """In a heap, the one that ends first comes first."""

    last_step: int
    request: int = -1  # its place in the order of arrival; -1 if it was part-way at the start, and gives no sample
    sent_ms: float = 0.0
    first_token_ms: float = 0.0


class Finished(NamedTuple):
    ttft_ms: float
    decoding_ms: float
    steps: int


def tail_ratios(
    deployment: Deployment, load: Load, calibration: Calibration, percentiles: Sequence[float] = PERCENTILES
) -> dict[str, float]:
    """Each percentile over its mean, such as `ttft_p99`. The simulation gives the shape, and the fit the mean."""
    case, coef = calibration.case(deployment, load)
    effort = max(1, 1 / (100 - max(percentiles)))  # a tail that is rarer than P99's takes more requests
    ttft, decoding, steps = np.array(_simulate(case, coef, effort)).T
    samples = {"ttft": ttft, "tpot": (decoding + 1e-9) / np.maximum(steps, 1), "e2e": ttft + decoding}
    return {
        f"{name}_p{percentile}": float(np.percentile(times, percentile) / times.mean())
        for name, times in samples.items()
        for percentile in percentiles
    }


def _lengths(rng: np.random.Generator, spread: float, count: int) -> list[float]:
    """Multiples of the mean. A lognormal's mean is exp(mu + sigma^2 / 2), and its spread^2 is exp(sigma^2) - 1."""
    if spread <= 0.5:
        return list(rng.uniform(1 - spread, 1 + spread, count).tolist())
    return list(rng.lognormal(-math.log1p(spread**2) / 2, math.sqrt(math.log1p(spread**2)), count).tolist())


def _simulate(case: Case, coef: Coefficients, effort: float) -> list[Finished]:
    """Steps with no prompt in them are taken in one leap."""
    rng, endless, budget = np.random.default_rng(0), case.requests >= ENDLESS, chunk_tokens(case, coef)
    typical = serve(case, coef).batch.running
    slots = max(1, int(min(case.max_sequences, kv_room(case, coef), _MAX_RUNNING)))
    users = min(round(case.users), 4 * slots)
    count = max(effort * _REQUESTS, 3 * users) if endless else case.requests * users / case.users
    affordable = max(_MIN_REQUESTS, effort * _MAX_CHUNKS * budget / case.prefill_tokens)
    count = max(1, int(min(count, _MAX_REQUESTS, affordable)))
    # Without a common start, lengths vary at least as `sweepfit bench` varies them.
    spread = case.spread if case.together else max(case.spread, SPREADS["jitter"].output)
    steps = [round((case.output_tokens - 1) * x / case.accepted_tokens) for x in _lengths(rng, spread, count)]
    prompts = [max(1, round(case.prefill_tokens * x)) for x in _lengths(rng, case.spread, count)]
    outside = outside_ms(case, coef, typical)

    @cache
    def step_ms(sequences: int, prompt_tokens: int) -> float:
        attention = case.prefill_attention_ms / coef.attention_flops * prompt_tokens / case.prefill_tokens
        return float(step(case, coef, max(sequences / case.stages, 1), prompt_tokens).total + attention)

    # An endless load starts in equilibrium, with requests that are part-way.
    started = min(slots, round(typical - 1 if case.requests_per_ms else typical)) if endless else 0
    running = [Running(round(steps[0] * (i + rng.random()) / started)) for i in range(started)]
    if case.requests_per_ms:
        arrivals = deque(np.cumsum(rng.exponential(1 / case.requests_per_ms, count)).tolist())
    else:
        arrivals = deque([0.0] * (users - started))
    finished: list[Finished] = []
    clock, admitted, unread = Clock(), 0, prompts[0]
    while len(finished) < count:
        room, decoding = int(budget), len(running)
        prefilled: dict[int, float] = {}  # when each request was sent whose prompt ends in this step
        while room and arrivals and arrivals[0] <= clock.ms and admitted < count and decoding + len(prefilled) < slots:
            taken = min(room, unread)
            room, unread = room - taken, unread - taken
            if not unread:
                prefilled[admitted] = arrivals.popleft()
                admitted += 1
                unread = prompts[admitted % count]
        if room < int(budget):
            clock = clock.after(1, step_ms(decoding, int(budget) - room))
        elif running:
            each_ms, leap = step_ms(decoding, 0), running[0].last_step - clock.steps
            if arrivals and admitted < count and decoding < slots:
                leap = min(leap, math.ceil((arrivals[0] - clock.ms) / each_ms))
            clock = clock.after(leap, each_ms)
        else:
            clock = Clock(arrivals[0], clock.steps)
        for request, sent_ms in prefilled.items():
            heapq.heappush(running, Running(clock.steps + steps[request], request, sent_ms, clock.ms))
        while running and running[0].last_step <= clock.steps:
            ended = heapq.heappop(running)
            if ended.request >= 0:
                ttft_ms = ended.first_token_ms - ended.sent_ms + outside
                finished.append(Finished(ttft_ms, clock.ms - ended.first_token_ms, steps[ended.request]))
            if not case.requests_per_ms:
                arrivals.append(clock.ms + 1e-6)  # just too late for the step that is starting
    return finished
