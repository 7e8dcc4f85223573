"""The rules that compare the levels of a sweep. Each yields the point that it blames, and the flag."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

from sweepfit.results.audit.flags import flag, has_error
from sweepfit.results.audit.point_rules import think_s
from sweepfit.results.cliff import BROKEN_LOSS, caching_is_off, history_lost, past_cliff
from sweepfit.results.headings import IRREGULAR
from sweepfit.results.point import Flag, Point
from sweepfit.results.sweeps import (
    FLAT,
    describe_load,
    figure,
    growth,
    is_conversation,
    is_open,
    levels,
    load_of,
    throughput_column,
)

MAX_GAIN_OVER_USERS = 1.2
MIN_SHARE_OF_FORCED_LENGTH = 0.97
COLLAPSE_SHARE_OF_PEAK = 0.85
RECOVERY_GAIN = 1.25
E2E_FALL = 0.85
MAX_REPEAT_SPREAD = 1.10
MIN_TURNS_AFTER_PAUSES = 100  # random pauses move the throughput of so many by 10%

Finding = tuple[Point, Flag]
_UNITS = {"output_tok_s": "tokens/s", "req_s": "req/s"}


def _sound(sweep: Sequence[Point]) -> list[Point]:
    """A point that is known to be wrong is no yardstick for its neighbours, nor is one of a few random pauses."""
    return [point for point in sweep if not has_error(point.flags) and not _is_noisy(point)]


def _is_noisy(point: Point) -> bool:
    few = (point.num_requests or MIN_TURNS_AFTER_PAUSES) < MIN_TURNS_AFTER_PAUSES
    return few and bool(think_s(point) or (point.prompt_source == "trace" and IRREGULAR in point.extra))


def _best(level: Sequence[Point], column: str) -> Point:
    return max(level, key=lambda point: figure(point, column))


def _at(point: Point, column: str) -> str:
    value = figure(point, column)
    return f"{value:{',.0f' if value >= 100 else '.3g'}} {_UNITS[column]} at {describe_load(point)}"


def _bound(point: Point, column: str, end: str) -> float:
    """An end of the value's confidence interval, or the value where it has none."""
    bound: float | None = getattr(point, f"{column}_{end}", None)
    return figure(point, column) if bound is None else bound


def _proven(point: Point) -> bool:
    """Our own client checked every request."""
    return bool(point.client_version and point.outcomes) and not point.failed


def shrinking_outputs(sweep: Sequence[Point]) -> Iterator[Finding]:
    """Where the lowest levels have outputs of exactly one length, that length was forced at every level."""
    steps = levels((point for point in sweep if not _proven(point)), "output_tokens")
    lengths = {figure(point, "output_tokens") for level in steps[:2] for point in level}
    if len(lengths) == 1 and (forced := lengths.pop()) % 1 == 0:
        for point in (point for level in steps[2:] for point in level):
            if (length := figure(point, "output_tokens")) < MIN_SHARE_OF_FORCED_LENGTH * forced:
                evidence = f"outputs average {length:,.0f} tokens, and were {forced:,.0f} at lower loads"
                yield point, flag("missing_tokens", evidence)


def superlinear(sweep: Sequence[Point]) -> Iterator[Finding]:
    if is_open(sweep[0]):
        return  # random arrivals do not hold a short run to its rate
    sound = _sound(sweep)
    found = list(_jumps(sound, throughput_column(sound)))
    # Dropped work swells requests a second first. In a short window they are too few to judge.
    if not found and not any(point.load_mode == "steady" or _proven(point) for point in sound):
        found = list(_jumps(sound, "req_s"))
    yield from found


def _jumps(sound: Sequence[Point], column: str) -> Iterator[Finding]:
    steps = levels(sound, column)
    for index, (below, above) in enumerate(pairwise(steps)):
        low = _best(below, column)
        dipped = index > 0 and figure(low, column) < COLLAPSE_SHARE_OF_PEAK * figure(
            _best(steps[index - 1], column), column
        )
        for high in above:
            users, gain = load_of(high) / load_of(low), figure(high, column) / figure(low, column)
            if _bound(high, column, "lo") > MAX_GAIN_OVER_USERS * users * _bound(low, column, "hi"):
                evidence = f"{_at(low, column)}, then {_at(high, column)}: {gain:.2f}x for {users:.3g}x the users"
                if _proven(high) or dipped:
                    yield from ((point, flag("slow_level", evidence)) for point in below)
                    break
                yield high, flag("superlinear", evidence)


def collapse(sweep: Sequence[Point]) -> Iterator[Finding]:
    # A point that was too slow to be valid still shows what the server can do at least.
    inflated = {"superlinear", "beyond_hardware", "missing_tokens", "failures"}
    column, peak, fallen = throughput_column(sweep), None, past_cliff(sweep)
    for level in levels(sweep, column):
        for point in level:
            fell = peak and figure(point, column) < COLLAPSE_SHARE_OF_PEAK * figure(peak, column)
            if peak and fell and _bound(point, column, "hi") < figure(peak, column):
                evidence = f"throughput fell from {_at(peak, column)} to {_at(point, column)}"
                hits = peak.cache_hit_measured or 0, point.cache_hit_measured or 0
                if point in fallen and hits[1] < hits[0]:
                    evidence += f", as the hit rate fell from {hits[0]:.0%} to {hits[1]:.0%}"
                    yield point, flag("cache_cliff", evidence)
                elif not _is_noisy(peak) and _bound(point, column, "hi") < _bound(peak, column, "lo"):
                    yield point, flag("collapse", evidence)
        real = [point for point in level if not has_error(one for one in point.flags or () if one.code in inflated)]
        if real:
            peak = _best([*real, peak] if peak else real, column)


def history_misses(sweep: Sequence[Point]) -> Iterator[Finding]:
    """Conversations that missed the prefix cache for another reason than its being full."""
    full = bool(past_cliff(sweep))
    for point in sweep:
        if is_conversation(point) and caching_is_off(point):
            found = flag("cache_misses", "every turn read its whole history again")
            yield point, replace(found, cause="prefix caching is off", advice="serve with --enable-prefix-caching")
        elif not full and history_lost(point) > BROKEN_LOSS:
            found = flag("cache_misses", f"only {point.cache_hit_measured:.0%} of prompt tokens were cached")
            cause = "nothing shows a full cache: prefix caching is off, or a router sends turns to other replicas"
            yield point, replace(found, cause=cause, advice="serve with --enable-prefix-caching, and route by session")


def recovery(sweep: Sequence[Point]) -> Iterator[Finding]:
    sound = _sound(sweep)
    column = throughput_column(sound)
    curve = [_best(level, column) for level in levels(sound, column)]
    for first, flat, risen in zip(curve, curve[1:], curve[2:], strict=False):
        users, gain = (
            load_of(flat) / load_of(first),
            _bound(risen, column, "lo") / max(_bound(first, column, "hi"), _bound(flat, column, "hi")),
        )
        if (
            users >= 1.25
            and growth(users, figure(flat, column) / figure(first, column)) < FLAT / 2
            and gain > RECOVERY_GAIN
        ):
            evidence = f"throughput was flat up to {_at(flat, column)}, then rose to {_at(risen, column)}"
            yield risen, flag("recovery", evidence)


def latency_falls(sweep: Sequence[Point]) -> Iterator[Finding]:
    sound = _sound(sweep)
    column = "e2e_mean_ms" if any(point.e2e_mean_ms for point in sound) else "e2e_p50_ms"
    for below, above in pairwise(levels(sound, column)):
        before = min(figure(point, column) for point in below)
        for point in above:
            if (after := figure(point, column)) < E2E_FALL * before:
                evidence = f"E2E fell from {before:,.0f} ms at {describe_load(below[0])} to {after:,.0f} ms"
                yield point, flag("latency_falls", evidence)


def repeats_disagree(sweep: Sequence[Point]) -> Iterator[Finding]:
    sound = _sound(sweep)
    column = throughput_column(sound)
    for level in levels(sound, column):
        values = [figure(point, column) for point in level]
        highest_floor = max(_bound(point, column, "lo") for point in level)
        lowest_ceiling = min(_bound(point, column, "hi") for point in level)
        if max(values) > MAX_REPEAT_SPREAD * min(values) and highest_floor > lowest_ceiling:
            spread = (max(values) - min(values)) / median(values)
            evidence = f"{len(level)} runs span {spread:.0%}, up to {_at(_best(level, column), column)}"
            yield from ((point, flag("repeats_disagree", evidence)) for point in level)


# In this order: the later rules leave out what the first two have shown to be wrong.
SWEEP_RULES = (shrinking_outputs, superlinear, collapse, history_misses, recovery, latency_falls, repeats_disagree)
