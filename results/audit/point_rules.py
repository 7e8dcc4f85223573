"""The rules that look at one point. Each yields its flags, and nothing where its columns are missing."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import mean, quantiles, stdev

from sweepfit.common.errors import InputError
from sweepfit.configs.conversations import Conversations
from sweepfit.predict.load import conversations_in
from sweepfit.results.audit.flags import OUTCOME_ADVICE, flag, has_error
from sweepfit.results.headings import IRREGULAR
from sweepfit.results.point import SPEEDS, Flag, Point, Severity
from sweepfit.results.request import FAILURES
from sweepfit.results.sweeps import e2e_ms, is_conversation, is_open

MAX_FAILED_SHARE = 0.01
MAX_PAUSE_SHARE = 0.10
MAX_LAG_SHARE = 0.10
TIMER_NOISE_MS = 5
MIN_IN_FLIGHT_SHARE = 0.85
MIN_OUTPUT_SHARE = 0.85
LITTLE_TOLERANCE = 0.2
MAX_THROUGHPUT_DRIFT, MAX_TTFT_DRIFT = 0.10, 0.25
BUSY_CORE = 0.9
MAX_HELD_MS = 300
SMALL_BURST, LARGE_BURST = 3, 8  # chunks
ASSUMED_REQUESTS_PER_USER = 10
MIN_TURNS = 10
# Of the users, the share that stands idle on average while each one's last request ends.
IDLE_IN_LAST_ROUND = 0.65
_FAILURES = FAILURES | {"tool_error": "the tool that measured this reported an error"}


def failed_share(point: Point) -> float:
    failed = point.failed or (point.timeouts or 0) + (point.errors or 0)
    total = point.num_requests or (failed + point.succeeded if point.succeeded is not None else 0)
    if failed and total:
        return min(1, failed / total)
    return 0.0 if point.success_rate is None else 1 - point.success_rate


def nothing_measured(point: Point) -> Iterator[Flag]:
    throughputs = [rate for rate in (point.output_tok_s, point.req_s) if rate is not None]
    if failed_share(point) == 1:
        return  # `failures` says why
    if (throughputs and not throughputs[0]) or point.num_requests == 0:
        yield flag("nothing_measured", "no tokens arrived")
    elif not any(getattr(point, name) for name in SPEEDS):
        yield flag("nothing_measured", "the point has neither a throughput nor a latency")


def failures(point: Point) -> Iterator[Flag]:
    share, count, total = failed_share(point), point.failed, point.num_requests
    if not share and not count:
        return
    evidence = f"{share:.1%} of requests failed" if share else f"{count:,} requests failed, of an unstated number"
    if count and total:
        evidence = f"{count:,} of {total:,} requests failed ({share:.1%})"
    found = flag("failures", evidence, "error" if round(share, 9) > MAX_FAILED_SHARE else "warning")
    seen = [one for one in point.outcomes or () if one.outcome in _FAILURES and one.count]
    if seen := sorted(seen, key=lambda one: -one.count):
        evidence += ": " + ", ".join(f"{one.count:,} {one.outcome}" for one in seen)
        evidence += f" (such as: {seen[0].example[:200]})" if seen[0].example else ""
        cause = "; ".join(_FAILURES[one.outcome] for one in seen[:3])
        advice = OUTCOME_ADVICE.get(seen[0].outcome, "read the server's log")
        found = replace(found, evidence=evidence, cause=cause, advice=advice)
    yield found


def missing_tokens(point: Point) -> Iterator[Flag]:
    tokens, requests, asked = point.output_tok_s, point.req_s, point.output_tokens
    # A window cuts requests at both ends, so there its two rates need not agree. Our own client proves each length.
    whole = not (_windowed(point) or (point.client_version and point.outcomes))
    if tokens and requests and asked and whole and tokens / requests < MIN_OUTPUT_SHARE * asked:
        yield flag("missing_tokens", f"a request brought {tokens / requests:,.0f} tokens on average, of {asked:,.0f}")


def conversations(point: Point) -> Conversations | None:
    try:
        return (talk := conversations_in(point)) and talk.within(point.max_model_len)
    except InputError:  # a file's own column may be named `workload`
        return None


def think_s(point: Point) -> float:
    return talk.think_s if (talk := conversations(point)) else point.think_s or 0


def _thinking(point: Point) -> tuple[float, float]:
    """The users who were thinking, on average, and by how many chance may move that.

    By Little's law they are n Z / D, for n pauses of a mean Z in a window D. The count n has a variance of about n,
    and n is at most users x D / Z, so the standard deviation is at most the root of users x Z / D.
    """
    rate, pause_s, users = request_rate(point), think_s(point), point.concurrency or 0
    if not rate:
        return 0, users * bool(pause_s)
    window_s = point.duration_s or (point.num_requests or ASSUMED_REQUESTS_PER_USER * users) / rate
    return rate * pause_s, 3 * math.sqrt(users * pause_s / window_s)


def few_turns(point: Point) -> Iterator[Flag]:
    if think_s(point) and point.num_requests is not None and point.num_requests < MIN_TURNS:
        yield flag("few_turns", f"the window held {point.num_requests} of the {MIN_TURNS} turns that a rate needs")


def littles_law(point: Point) -> Iterator[Flag]:
    """Requests a second times mean E2E is the mean number in flight: a closed loop's users, less those who think."""
    users, in_flight = point.concurrency, point.mean_in_flight
    # Users who fail rest or give up, and `failures` has the cause. Another client may have stalled as well.
    if not users or is_open(point) or failed_share(point) > (MAX_FAILED_SHARE if point.client_version else 0.5):
        return
    thinking, doubt = _thinking(point)
    floor = users * (MIN_IN_FLIGHT_SHARE - drain_share(point)) - thinking - doubt
    expected = f"{users:,} less about {thinking:,.1f} who were thinking" if thinking else f"{users:,}"
    if (sent := point.num_requests) and not doubt and sent < MIN_IN_FLIGHT_SHARE * users:
        yield flag("concurrency_not_reached", f"only {sent:,} requests were sent, for {users:,} users")
        return
    if in_flight is not None and in_flight < floor * (1 - failed_share(point)):  # a user rests after a failure
        yield flag("concurrency_not_reached", f"{in_flight:,.1f} requests were in flight on average, of {expected}")
        return
    rate, latency = request_rate(point), e2e_ms(point) or point.e2e_p50_ms
    if not rate or not latency or point.latency_basis in ("derived", "little"):
        return
    implied, slack = rate * latency / 1000, 1 + _sampling_slack(point)
    evidence = f"{rate:.3g} req/s at {latency / 1000:.3g} s each is {implied:,.1f} requests in flight, not {expected}"
    if implied > users * (1 + LITTLE_TOLERANCE) * slack - thinking + doubt:
        yield flag("littles_law", evidence)
    # Failed requests hold their users too, and are in neither figure.
    elif implied * slack < floor * (1 - failed_share(point)) and (in_flight is None or not failed_share(point)):
        yield flag("concurrency_not_reached" if in_flight is None else "littles_law", evidence)


def _windowed(point: Point) -> bool:
    return point.load_mode == "steady" or bool(
        point.unfinished or (point.load_mode == "closed" and point.client_version)
    )


def request_rate(point: Point) -> float | None:
    tokens, length = point.output_tok_s, point.output_tokens
    by_tokens = tokens / length if tokens and length else None
    return (by_tokens or point.req_s) if _windowed(point) else (point.req_s or by_tokens)


def drain_share(point: Point) -> float:
    """The share of users that may stand idle, on average, because the last requests of a run end one by one."""
    if point.load_mode == "steady" or point.client_version:
        return 0
    users = point.concurrency or 1
    return IDLE_IN_LAST_ROUND * min(1, users / (point.num_requests or ASSUMED_REQUESTS_PER_USER * users))


def _sampling_slack(point: Point) -> float:
    if not e2e_ms(point):
        return 1  # only a median, which can be far from the mean
    if not point.e2e_mean_ms:
        return 0 if _windowed(point) else LITTLE_TOLERANCE  # mean TPOT times mean length is rough where lengths vary
    if not _windowed(point):
        return 0
    # The requests that fit in a short window are few, and are the quicker ones.
    noise = 1 / math.sqrt(point.e2e_samples) if point.e2e_samples else 0
    return noise + point.e2e_mean_ms / 1000 / (point.duration_s or math.inf)


def overloaded(point: Point) -> Iterator[Flag]:
    offered, served, seconds = point.request_rate, request_rate(point), point.duration_s
    if not (is_open(point) and offered and served) or point.prompt_source == "trace":
        return
    # Turns come in conversations, so their count is that much noisier.
    turns = talk.mean_turns if (talk := conversations(point)) else 1
    offered *= turns
    noise = 2 * math.sqrt(turns / (point.num_requests or offered * (seconds or math.inf)))
    # A run's duration includes the wait for its last request.
    service_s = ((e2e_ms(point) or 0) - (point.ttft_mean_ms or 0)) / 1000
    tail = 0 if _windowed(point) else min(0.3, max(0, service_s) / (seconds or math.inf))
    if served * (1 + noise) < offered * (0.9 - tail) * (1 - failed_share(point)):
        yield flag("overloaded", f"{served:.3g} req/s were served, of {offered:.3g} offered")


def buffered(point: Point) -> Iterator[Flag]:
    """An engine sends the first token alone, as the step that reads the prompt ends."""
    burst, tokens = point.first_burst_chunks or 0, point.output_tokens or 0
    # A client that is behind reads several chunks at once too.
    late = (point.client_lag_ms or 0) > MAX_LAG_SHARE * (point.ttft_mean_ms or math.inf)
    if tokens > 1 and 0 in (point.tpot_mean_ms, point.tpot_p50_ms) and point.output_tok_s != 0:
        yield flag("buffered", "TPOT is 0, as if each answer came in one piece")
    elif burst >= SMALL_BURST and not late:
        evidence = f"a request's first {burst:,.0f} chunks came in one piece"
        yield flag("buffered", evidence, "error" if burst >= min(LARGE_BURST, tokens or math.inf) else "warning")
    elif burst and tokens >= LARGE_BURST and point.succeeded and point.itl_mean_ms is None:
        yield flag("buffered", "each answer came as one chunk, so TTFT is its E2E", "warning")


def drift(point: Point) -> Iterator[Flag]:
    throughput = _drift_by_seconds(point) if point.throughput_drift is None else point.throughput_drift
    throughput *= not is_conversation(point)  # conversations come, grow and go, which moves it for minutes at a time
    # Random arrivals move it too: of n, the log of one half's count over the other's has a deviation of 2 / sqrt(n).
    if is_open(point) and point.num_requests and throughput > -1:
        throughput *= abs(math.log1p(throughput)) > 3 * 2 / math.sqrt(point.num_requests)
    changes = (("throughput", throughput, MAX_THROUGHPUT_DRIFT), ("TTFT", point.ttft_drift or 0, MAX_TTFT_DRIFT))
    moved = [f"{name} moved {change:+.0%}" for name, change, limit in changes if abs(change) > limit]
    if moved:
        yield flag("drift", f"{' and '.join(moved)} from the first half of the window to the second")


def _drift_by_seconds(point: Point) -> float:
    seconds = point.tokens_each_s or []
    if len(seconds) < 6 or point.load_mode != "steady":
        return 0
    first, second = seconds[: len(seconds) // 2], seconds[len(seconds) // 2 :]
    noise = math.hypot(stdev(first), stdev(second)) / math.sqrt(len(first))
    return mean(second) / mean(first) - 1 if mean(first) and abs(mean(second) - mean(first)) > 3 * noise else 0


def prompts(point: Point) -> Iterator[Flag]:
    if point.prompt_source in ("file", "trace"):
        return  # real prompts have the lengths and the hits that they have
    asked, counted = point.input_tokens, point.input_tokens_measured
    lengths_vary = point.workload_setting("lengths") in ("uniform", "lognormal")
    noise = 2 / math.sqrt(point.ttft_samples or 1) if lengths_vary else 0
    if talk := conversations(point):  # a window sees few conversations, each at its own length
        noise = 2 * math.sqrt(talk.turns / (point.ttft_samples or 1))
    if asked and counted and abs(counted - asked) > max(2, (0.05 + noise) * asked):
        yield flag("prompt_length", f"the server counted {counted:,.0f} prompt tokens, and {asked:,.0f} were asked")
    wanted, hits = point.cache_hit or 0, None if is_conversation(point) else point.cache_hit_measured
    # The cache works in blocks, and a chat template's opening always hits.
    if hits is not None and abs(hits - wanted) > max(0.05, min(0.25, 32 / (asked or math.inf))):
        evidence = f"{hits:.0%} of prompt tokens came from the prefix cache, and {wanted:.0%} were meant to"
        yield flag("cache_hits" if hits > wanted else "cache_misses", evidence)


def server_counters(point: Point) -> Iterator[Flag]:
    if count := point.preemptions:
        yield flag("preemption", f"the server preempted requests {count:,} times")
    if (share := point.throttled_share or 0) > 0.1:
        yield flag("throttled", f"the GPU was throttled for {share:.0%} of the window")
    ours, theirs = point.client_output_tokens, point.server_output_tokens
    if point.server_restarted:
        yield flag("server_counter", "the server's counters went back to zero during the level")
    elif ours is not None and theirs is not None:
        evidence = f"the server counted {theirs:,} output tokens, and the client {ours:,}"
        # A cancelled stream runs on for a few tokens.
        if theirs > 1.03 * ours + 8 * (point.unfinished or point.concurrency or 1):
            if not failed_share(point):
                yield flag("other_traffic", evidence)
        elif theirs < 0.97 * ours:
            yield flag("server_counter", evidence)


def client(point: Point) -> Iterator[Flag]:
    lag, latency = point.client_lag_ms or 0, e2e_ms(point) or point.e2e_p50_ms
    if latency and lag > max(TIMER_NOISE_MS, MAX_LAG_SHARE * latency):
        yield flag("client_lag", f"the client ran {lag:,.0f} ms late, {lag / latency:.0%} of a request's E2E")
    elif (share := point.client_cpu_share or 0) > BUSY_CORE:
        yield flag("client_busy", f"a client process used {share:.0%} of a core")
    elif (ttft := point.ttft_mean_ms) and lag > max(TIMER_NOISE_MS, MAX_LAG_SHARE * ttft):
        yield flag("client_busy", f"the client ran {lag:,.0f} ms late, {lag / ttft:.0%} of the mean TTFT")


def outside_engine(point: Point) -> Iterator[Flag]:
    if (share := point.api_cpu_share or 0) > BUSY_CORE:
        yield flag("outside_engine", f"the server's API process used {share:.0%} of a core")
        return
    in_flight = point.mean_in_flight or (point.load_mode == "steady" and not think_s(point) and point.concurrency)
    running, rate, tpot = point.engine_running, request_rate(point), point.tpot_mean_ms
    if not (in_flight and running and rate and tpot):
        return
    outside = in_flight - running - (point.engine_waiting or 0)
    held_ms = 1000 * outside / rate
    # The engine's gauges run a step or two behind, and no request is held for longer than its whole wait.
    held_long = min(held_ms, point.ttft_mean_ms or held_ms) > max(MAX_HELD_MS, 5 * tpot)
    if held_long and outside > max(2, 0.01 * in_flight):
        evidence = f"{outside:,.0f} of {in_flight:,.0f} requests were outside the engine, for {held_ms:,.0f} ms each"
        yield flag("outside_engine", evidence)


def pauses(point: Point, prompt_ms: float) -> Iterator[Flag]:
    """`prompt_ms` bounds the time to read one prompt, which is an honest reason for silence."""
    share, seconds = point.pause_share, point.tokens_each_s or []
    if share is not None:
        if share > MAX_PAUSE_SHARE / 5:
            longest_ms, window_ms = point.longest_pause_ms or 0, 1000 * (point.duration_s or 0)
            evidence = f"every stream was silent for {share:.0%} of the window"
            evidence += f", for up to {longest_ms:,.0f} ms" if longest_ms else ""
            # A client that froze hears nothing either. Its lag is the sum of its squared hold-ups, over the window.
            ours = 0 < longest_ms**2 < 2 * (point.client_lag_ms or 0) * window_ms
            severity: Severity = "error" if share > MAX_PAUSE_SHARE else "warning"
            yield flag("client_lag" if ours else "server_pauses", evidence, severity)
    # Users who start together move in waves, which look like pauses when counted by the second.
    elif point.load_mode == "steady" and len(seconds) >= 3 and prompt_ms < 250 and not think_s(point):
        usual = quantiles(seconds, method="inclusive")[2]
        quiet = sum(tokens < usual / 5 for tokens in seconds)
        if usual >= 50 and quiet > MAX_PAUSE_SHARE * len(seconds):
            evidence = f"{quiet} of {len(seconds)} seconds had under a fifth of the usual {usual:,.0f} tokens"
            yield flag("server_pauses", evidence)


def point_flags(point: Point, prompt_ms: float) -> list[Flag]:
    causes = list(buffered(point))
    causes += () if has_error(causes) else pauses(point, prompt_ms)
    if why := point.extra.get(IRREGULAR):
        causes.append(flag("irregular_load", str(why)))
    # A buffer, a freeze or an uneven load also upsets these, which would name the wrong cause, or the same one twice.
    symptoms = () if has_error(causes) else (client,) if why else (client, littles_law, outside_engine, drift)
    rules = (nothing_measured, failures, few_turns, missing_tokens, *symptoms, overloaded, server_counters, prompts)
    return causes + [one for rule in rules for one in rule(point)]
