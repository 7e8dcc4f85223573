"""A load, run through the scheduler on the step-time model. Seeded, so that the same question gets the same answer."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from sweepfit.predict.calibration.coefficients import Coefficients
from sweepfit.predict.calibration.file import Calibration
from sweepfit.predict.deployment import Deployment
from sweepfit.predict.load import SPREADS, WIDEST_UNIFORM, Load
from sweepfit.predict.model.batch import ENDLESS, Outcome, chunk_tokens, kv_sequences, outside_ms, room, served_per_ms
from sweepfit.predict.model.block_pool import BlockPool, Piece
from sweepfit.predict.model.number import Array
from sweepfit.predict.model.pools import pools_of, prefill_case
from sweepfit.predict.model.scheduler import Request, Scheduler, Work, run
from sweepfit.predict.model.serving import full_batch, serve
from sweepfit.predict.model.step import Case, step

PERCENTILES = (50, 95, 99)
MAX_PERCENTILE = 99.9  # leaves six of _MAX_REQUESTS beyond it
_MIN_REQUESTS, _MAX_REQUESTS = 300, 6000
# Requests that are slower than the highest percentile. An open load's come together, in a few rushes.
_BEYOND, _BEYOND_IF_OPEN = 10, 16
_STRETCHES = 30
# What bounds the time of a simulation.
_PLANS_FOR_EACH = 4  # request. Only a cache that preempts again and again takes more.
_MAX_RUNNING, _MAX_RUNNING_IF_FULL = 700, 160
_MAX_QUEUE = 3  # times the running batch: a longer one changes the mean wait, but hardly the shape
_MAX_THINKING = 200  # users: more of them, with longer pauses, arrive no differently
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread most evenly over 0 to 1


def tail_ratios(
    deployment: Deployment,
    load: Load,
    calibration: Calibration,
    percentiles: Sequence[float] = PERCENTILES,
    effort: float = 1,
) -> dict[str, float]:
    """Each percentile over its mean, such as `ttft_p99`. The simulation gives the shape, and the fit the mean."""
    return tails_of(*calibration.case(deployment, load), percentiles, effort)


def tails_of(
    case: Case, coef: Coefficients, percentiles: Sequence[float] = PERCENTILES, effort: float = 1
) -> dict[str, float]:
    beyond = effort * (_BEYOND_IF_OPEN if case.requests_per_ms else _BEYOND)
    count = min(max(round(beyond / (1 - max(percentiles) / 100)), _MIN_REQUESTS), _MAX_REQUESTS)
    outcome = serve(case, coef)
    if case.stale_size:
        samples = latencies_ms(_conversing(case, coef, outcome, 2 * count))
    elif case.pool_replicas:
        samples = _apart(case, coef, outcome, count)
    else:
        samples = _samples(case, coef, outcome.batch.running, count)
    return {
        f"{name}_p{percentile}": float(value / times.mean())
        for name, times in samples.items()
        for percentile, value in zip(percentiles, np.percentile(times, percentiles), strict=True)
    }


def _apart(case: Case, coef: Coefficients, outcome: Outcome, count: int) -> dict[str, Array]:
    """Each pool alone, at the load that reaches it. What else the mean waits is a backlog."""
    pools, pool, rng = pools_of(case, coef), prefill_case(case), np.random.default_rng(0)
    per_ms = min(served_per_ms(case, outcome), 0.98 * pools.per_ms)
    steady = {"requests": ENDLESS, "client_cap": ENDLESS, "together": 0, "pool_replicas": 0, "lockstep": 1}
    reader = pool._replace(**steady, output_tokens=1, context_tokens=case.input_tokens, kv_growth=1)
    # A few users cannot bunch as an open load does.
    met = 1 if case.requests_per_ms else max(1 - 1 / (case.users * case.replicas), 1e-3)
    reader = reader._replace(requests_per_ms=per_ms * met / case.pool_replicas, kv_sequences=_MAX_RUNNING)
    own_tokens = case.history_tokens + case.prefill_tokens
    decoder = case._replace(**steady, prefill_tokens=1, history_tokens=own_tokens - 1, prefill_attention_ms=0)
    decoder = decoder._replace(users=outcome.batch.running, requests_per_ms=per_ms * bool(case.requests_per_ms))
    decoded = _samples(decoder, coef if case.eager else replace(coef, launch_us=0), outcome.batch.running, count)
    read = latencies_ms(simulate(reader, coef, count))["ttft"]
    ttft = decoded["ttft"] + rng.choice(read, len(decoded["ttft"])) + pools.transfer_ms
    # An endless queue holds everyone alike. That of a run, or of its first wave, grows evenly from nothing.
    share = case.users / case.requests if case.together else 1
    places = np.maximum(rng.permutation(len(ttft)) + 1 - (1 - share) * len(ttft), 0) ** (case.requests < ENDLESS)
    ttft = ttft + max(outcome.ttft_ms - ttft.mean(), 0) * places / places.mean()
    return {"ttft": ttft, "tpot": decoded["tpot"], "e2e": ttft + decoded["e2e"] - decoded["ttft"]}


def _conversing(case: Case, coef: Coefficients, outcome: Outcome, count: int) -> list[Request]:
    """Turns that lose their history as often as the closed form says. A real cache would need a far longer run."""
    rng, per_ms = np.random.default_rng(0), served_per_ms(case, outcome)
    inside = per_ms * (outcome.ttft_ms + (case.output_tokens - 1) * outcome.tpot_ms)
    thinking = _MAX_THINKING if case.requests_per_ms else min(per_ms * case.think_ms, _MAX_THINKING)
    users = max(round(min(inside, room(case, coef) * (1 + _MAX_QUEUE)) + thinking), 1)
    total, shared = 3 * users + count, round(_shared(case))
    prompts, answers, _ = _draws(case._replace(spread=max(case.spread, SPREADS["jitter"].output)), rng, total)
    # Histories follow Beta(1, b), whose spread^2 is b / (b + 2): a triangle, or even if the context cuts it off.
    histories = rng.beta(1, 2 / (1 / min(max(case.history_spread, 0.1), 0.99) ** 2 - 1), total)
    histories = (histories / histories.mean() * case.history_tokens).round()
    # Misses are spread evenly over the sizes, so that few of them still make a fair sample.
    luck = np.empty(total)
    luck[histories.argsort(kind="stable")] = (np.arange(total) * _GOLDEN + 0.5) % 1  # the same on every CPU
    found, copied = luck >= outcome.miss_share, luck >= 1 - outcome.reload_share
    lengths = np.maximum([prompts * case.prefill_tokens, answers * case.output_tokens], 1).round().astype(int).tolist()
    pauses_ms, prefix = rng.exponential(thinking / per_ms, total).tolist(), (Piece("common", shared),)
    sent = [
        Request(shared + own + new, answer, pause_ms=pause_ms, prefix=prefix, computed=shared + own * hit)
        for own, hit, new, answer, pause_ms in zip(histories.tolist(), found.tolist(), *lengths, pauses_ms, strict=True)
    ]
    outside = outside_ms(case, coef, outcome.batch.running)
    list(run(scheduler_of(case, coef), [iter(sent)] * users, timer(case, coef), outside))
    for request, share in zip(sent, (copied * histories / (case.history_tokens or 1)).tolist(), strict=True):
        request.sent_ms -= share * case.reload_ms
    return sent[2 * users : -users]


def _samples(case: Case, coef: Coefficients, running: float, count: int) -> dict[str, Array]:
    slots = room(case, coef)
    weight = max(running / (_MAX_RUNNING_IF_FULL if running > 0.9 * slots else _MAX_RUNNING), 1)
    shorter = case._replace(users=min(case.users, slots * (1 + _MAX_QUEUE)))
    if case.requests < ENDLESS:  # a run's shape depends on its rounds, so it is kept whole for longer
        most = weight * min(3 * count, _MAX_REQUESTS)
        users = min(case.users, most)
        shorter = case._replace(users=users, requests=min(case.requests * users / case.users, max(most, 2 * users)))
    samples = latencies_ms(simulate(shorter, coef, count, weight=weight, max_plans=_PLANS_FOR_EACH * max(count, 1500)))
    if not case.spread:  # `simulate` may vary the answers, to keep the users out of step
        samples["e2e"] = samples["ttft"] + (case.output_tokens - 1) * samples["tpot"]
    return samples


def latencies_ms(ended: Sequence[Request]) -> dict[str, Array]:
    rows = [(one.sent_ms, one.first_token_ms, one.last_token_ms, one.output_tokens) for one in ended]
    sent, first, last, tokens = np.array(rows).T
    return {"ttft": first - sent, "tpot": (last - first + 1e-9) / np.maximum(tokens - 1, 1), "e2e": last - sent}


def simulate(
    case: Case, coef: Coefficients, count: int, seed: int = 0, weight: float = 1, max_plans: float = math.inf
) -> list[Request]:
    """Every request of a finite load, or `count` of an endless one. Each stands for `weight` that are alike."""
    rng, running, step_ms = np.random.default_rng(seed), serve(case, coef).batch.running, timer(case, coef, weight)
    outside, endless = outside_ms(case, coef, running), case.requests >= ENDLESS
    sizes = ("users", "requests", "requests_per_ms", "client_cap", "max_sequences", "chunk_tokens", "kv_sequences")
    small = case._replace(**{name: getattr(case, name) / weight for name in sizes})
    if endless:
        # Without a common start, lengths vary at least as `sweepfit bench` varies them.
        small = small._replace(spread=max(case.spread, SPREADS["jitter"].output))
        started = _part_way(small, rng, round((running - 1 if case.requests_per_ms else running) / weight))
        first = len(started) if case.requests_per_ms else round(small.users)
        draws = _draws(small, rng, (first + count) * (_STRETCHES if case.requests_per_ms else 1))
        sent = [*started, *_requests(small, _typical_stretch(case, coef, draws) if case.requests_per_ms else draws)]
    else:
        first, count = 0, max(round(small.requests), 1)
        sent = list(requests_of(small, rng, count))
    users = min(round(small.client_cap if case.requests_per_ms else small.users), len(sent))
    scheduler, warm_up, ended = scheduler_of(small, coef), set(sent[:first]), []
    for request in run(scheduler, [iter(sent)] * users, step_ms, outside):
        if request not in warm_up:
            ended.append(request)
        if len(ended) >= (count if scheduler.plans < max_plans else _MIN_REQUESTS / 3):
            break
    return ended


def scheduler_of(case: Case, coef: Coefficients) -> Scheduler:
    state = _state_tokens(case)
    pool_tokens = kv_sequences(case, coef) * (state + case.context_tokens - _shared(case)) + _shared(case)
    budget = max(round(chunk_tokens(case, coef) * case.stages), 1)
    return Scheduler(BlockPool(pool_tokens, state), case.max_sequences, budget, case.accepted_tokens)


def timer(case: Case, coef: Coefficients, weight: float = 1) -> Callable[[Work], float]:
    """The time of a step. Attention is scaled from that of the case's mean request."""
    state = _state_tokens(case)
    usual_tokens = state + case.input_tokens + _answered(case)
    pairs = (case.input_tokens**2 - _cached(case) ** 2 + (case.input_spread * case.prefill_tokens) ** 2) / 2
    pair_ms = weight * case.prefill_attention_ms / coef.attention_flops / pairs
    overlap: float = case.stages**coef.pipelining

    @cache
    def usual_ms(sequences: int, prompt_tokens: float = 0, context: float = 1) -> float:
        return step(case, coef, max(weight * sequences / case.stages, 1), weight * prompt_tokens, context).total

    def step_ms(work: Work) -> float:
        sequences, context_tokens, prompt_tokens, prompt_pairs = work
        context = (state + context_tokens / sequences) / usual_tokens if sequences else 0
        decode_ms = usual_ms(sequences)
        prompts_ms = usual_ms(sequences, prompt_tokens) - decode_ms + prompt_pairs * pair_ms if prompt_tokens else 0
        decode_ms += (context - 1) * (decode_ms - usual_ms(sequences, 0, 0))
        return decode_ms * (1 + case.draft_share) + prompts_ms / overlap

    return step_ms


def requests_of(case: Case, rng: np.random.Generator, count: int) -> Iterator[Request]:
    return _requests(case, _draws(case, rng, count))


def _draws(case: Case, rng: np.random.Generator, count: int) -> Array:
    """Prompts, answers and the gaps between arrivals, as multiples of their means."""

    def lengths(spread: float) -> Array:
        if spread <= WIDEST_UNIFORM:
            return 1 + spread / WIDEST_UNIFORM * rng.uniform(-1, 1, count)
        return rng.lognormal(0, math.log1p(spread**2) ** 0.5, count)  # its spread^2 is exp(sigma^2) - 1

    draws = [lengths(case.input_spread), lengths(case.spread)]
    draws += [rng.gamma(1 / case.gap_variance, 1, count) + 1e-9 if case.gap_variance > 1e-9 else np.ones(count)]
    return np.array([one / one.mean() for one in draws])


def _typical_stretch(case: Case, coef: Coefficients, draws: Array) -> Array:
    """Of a long open load, the stretch that has as bad a rush as the whole. One taken at random often has none."""
    prompts, answers, gaps = draws
    full = full_batch(case, coef)
    prefill = min(full.prompt_ms * full.running / full.life_ms, 1)  # as a share of the work
    decode = answers * (prompts + (case.kv_growth - 1) * answers)  # steps x cache
    work = (prefill * prompts + (1 - prefill) * decode / decode.mean()) * full.life_ms / full.running
    # Lindley's recursion: the work that has piled up is a running sum, less its lowest value so far.
    piled = (work * min(case.requests_per_ms, 0.99 / work.mean()) - gaps).cumsum()
    piled -= np.minimum.accumulate(piled)
    stretches = piled.reshape(_STRETCHES, -1)
    misses = abs(np.percentile(stretches, (90, 99), axis=1).T - np.percentile(piled, (90, 99))).sum(axis=1)
    return draws.reshape(3, _STRETCHES, -1)[:, misses.argmin()]


def _requests(case: Case, draws: Array) -> Iterator[Request]:
    shared, gaps, own = round(_shared(case)), draws[2], case.prefill_tokens + case.history_tokens
    prompts, answers = np.maximum(draws[:2] * [[own], [case.output_tokens]], 1).round().astype(int)
    sent_ms = (gaps.cumsum() - gaps[0]) / (case.requests_per_ms or math.inf)
    prefix = (Piece("common", shared),) if shared else ()
    for prompt, answer, at_ms in zip(prompts.tolist(), answers.tolist(), sent_ms.tolist(), strict=True):
        cached = shared + int(prompt * case.history_tokens / own)
        yield Request(shared + prompt, answer, at_ms, prefix=prefix, computed=cached)


def _part_way(case: Case, rng: np.random.Generator, count: int) -> list[Request]:
    """A batch in equilibrium, the oldest first. Long requests are likelier to be caught running."""
    drawn = list(requests_of(case._replace(requests_per_ms=0), rng, 2 * count + 1))
    weights = np.cumsum([one.output_tokens for one in drawn])
    caught = np.searchsorted(weights, (np.arange(count) + 0.5) / max(count, 1) * weights[-1]).tolist()
    batch = []
    for index, share in zip(caught, ((rng.permutation(count) + 0.5) / max(count, 1)).tolist(), strict=True):
        one, done = drawn[index], int(drawn[index].output_tokens * share)
        known = one.input_tokens + done
        batch.append((done, Request(known, one.output_tokens - done, prefix=one.prefix, computed=known - 1)))
    return [request for _, request in sorted(batch, key=lambda pair: -pair[0])]


def _cached(case: Case) -> float:
    return case.input_tokens - case.prefill_tokens


def _shared(case: Case) -> float:
    return _cached(case) - case.history_tokens


def _answered(case: Case) -> float:
    """By a running request, on average."""
    return case.context_tokens - case.input_tokens


def _state_tokens(case: Case) -> float:
    """A request's cache is taken as a + b x tokens, through its sizes at the prompt and mid-answer. This is a / b."""
    return max(_answered(case) / max(case.kv_growth - 1, 1e-6) - case.prefill_tokens - case.history_tokens, 0)
