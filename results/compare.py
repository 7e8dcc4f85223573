"""Two runs side by side: which differences are real, and which are noise."""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist, mean, variance
from typing import Literal, NamedTuple

from scipy.special import stdtrit

from sweepfit.results.point import Point
from sweepfit.results.sweeps import (
    DEPLOYMENT,
    SAME_LENGTH,
    LoadUnit,
    figure,
    group,
    is_open,
    load_of,
    load_unit,
    sweeps,
    title,
)

# The chance that noise alone gives a whole comparison one false regression.
FALSE_ALARM = 0.05
# Throughput, then the latencies. Of each, the first column that both runs have is compared.
METRICS = (
    ("output_tok_s", "req_s"),
    ("ttft_mean_ms", "ttft_p50_ms"),
    ("tpot_mean_ms", "tpot_p50_ms", "e2e_mean_ms", "e2e_p50_ms"),
)
# The 95% interval taken for a lone run that has none of its own.
ASSUMED_INTERVAL, ASSUMED_TTFT_INTERVAL = 0.03, 0.15

Verdict = Literal["same", "noise", "better", "worse", "invalid", "unmatched"]
NoiseBasis = Literal["repeats", "intervals", "assumed"]


class Comparison(NamedTuple):
    """One metric at one level. A level that cannot be compared has one, with no metric."""

    sweep: str
    load: float | None
    load_unit: LoadUnit
    metric: str | None = None
    baseline: float | None = None
    candidate: float | None = None
    change: float | None = None  # as a share of the baseline
    noise: float | None = None  # the largest change that chance explains
    noise_basis: NoiseBasis | None = None
    verdict: Verdict = "unmatched"


class Pair(NamedTuple):
    """The repeats of one level, in each run."""

    sweep: str
    baseline: list[Point]
    candidate: list[Point]


def compare_points(baseline: Sequence[Point], candidate: Sequence[Point], threshold: float) -> list[Comparison]:
    """Of audited points."""
    pairs = list(_pairs(baseline, candidate))
    tests = [(pair, metric) for pair in pairs for metric in _metrics(pair)]
    confidence = 1 - FALSE_ALARM / max(1, len(tests))
    alike: dict[tuple[str, str], list[Pair]] = {}
    for pair, metric in tests:
        alike.setdefault((pair.sweep, metric), []).append(pair)
    rows = []
    for pair in pairs:
        if not (metrics := _metrics(pair)):
            rows.append(_level(pair)._replace(verdict="invalid" if _invalid(pair) else "unmatched"))
        rows += [_difference(pair, metric, alike[pair.sweep, metric], confidence, threshold) for metric in metrics]
    return rows


def _level(pair: Pair) -> Comparison:
    point = (pair.baseline or pair.candidate)[0]
    return Comparison(pair.sweep, load_of(point) or None, load_unit(point))


def _pairs(baseline: Sequence[Point], candidate: Sequence[Point]) -> Iterator[Pair]:
    before, after = sweeps(baseline), sweeps(candidate)
    matched = [(old, new) for old in before if (new := _closest(old, after)) and _closest(new, before) is old]
    taken = {id(sweep) for match in matched for sweep in match}
    matched += [(old, []) for old in before if id(old) not in taken]
    matched += [([], new) for new in after if id(new) not in taken]
    for old, new in matched:
        name = " -> ".join(dict.fromkeys(title(sweep) for sweep in (old, new) if sweep))
        old_levels, new_levels = ({load_of(level[0]): level for level in group(s, load_of)} for s in (old, new))
        for load in sorted(old_levels | new_levels):
            yield Pair(name, old_levels.get(load, []), new_levels.get(load, []))


def _closest(sweep: list[Point], others: list[list[Point]]) -> list[Point] | None:
    """The one sweep of the same workload whose deployment is most alike. What differs is what is being compared."""

    ours = sweep[0].known()

    def likeness(other: list[Point]) -> tuple[int, int]:
        same = [name for name, value in other[0].known().items() if ours.get(name) == value]
        return sum(name in (*DEPLOYMENT, "sweep_id") for name in same), sum(type(ours[name]) is str for name in same)

    ranked = sorted((other for other in others if _same_workload(sweep[0], other[0])), key=likeness, reverse=True)
    tied = len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1])
    return ranked[0] if ranked and not tied else None


def _same_workload(one: Point, other: Point) -> bool:
    lengths = [(figure(one, name), figure(other, name)) for name in ("input_tokens", "output_tokens")]
    same_load = is_open(one) == is_open(other) and len({one.load_mode, other.load_mode} - {None}) < 2
    same_lengths = all(max(pair) <= SAME_LENGTH * min(pair) for pair in lengths if all(pair))
    return same_load and same_lengths and (one.cache_hit or 0) == (other.cache_hit or 0)


def _invalid(pair: Pair) -> bool:
    """Any failure of the candidate counts. The baseline needs only one good repeat."""
    no_baseline = bool(pair.baseline) and not any(point.valid for point in pair.baseline)
    return no_baseline or not all(point.valid for point in pair.candidate)


def _valid(points: list[Point]) -> list[Point]:
    return [point for point in points if point.valid]


def _metrics(pair: Pair) -> list[str]:
    if not pair.baseline or not pair.candidate or _invalid(pair):
        return []
    points = _valid(pair.baseline + pair.candidate)
    shared = ([name for name in names if all(figure(point, name) for point in points)] for names in METRICS)
    return [names[0] for names in shared if names]


def _logs(pair: Pair, metric: str) -> list[list[float]]:
    return [[math.log(figure(point, metric)) for point in _valid(side)] for side in (pair.baseline, pair.candidate)]


def _difference(pair: Pair, metric: str, levels: list[Pair], confidence: float, threshold: float) -> Comparison:
    before, after = map(mean, _logs(pair, metric))
    noise, basis = _noise(pair, metric, levels, confidence)
    change = math.expm1(after - before)
    verdict: Verdict
    if abs(change) <= threshold:
        verdict = "same"
    elif abs(after - before) <= noise:
        verdict = "noise"
    else:
        verdict = "worse" if (change > 0) == metric.endswith("_ms") else "better"
    row = _level(pair)._replace(metric=metric, baseline=math.exp(before), candidate=math.exp(after), change=change)
    return row._replace(noise=math.expm1(min(noise, 10)), noise_basis=basis, verdict=verdict)


def _noise(pair: Pair, metric: str, levels: list[Pair], confidence: float) -> tuple[float, NoiseBasis]:
    """The largest log ratio that chance explains: by the scatter of repeats, or by each run's own interval."""
    sides = [_valid(pair.baseline), _valid(pair.candidate)]
    z = NormalDist().inv_cdf(confidence) / NormalDist().inv_cdf(0.975)
    widths = [[_interval(point, metric) for point in side] for side in sides]
    assumed = ASSUMED_TTFT_INTERVAL if metric.startswith("ttft") else ASSUMED_INTERVAL
    squares, freedom = _scatter(pair, metric)

    def by_intervals(missing: float) -> float:
        return z * math.hypot(*((missing if w is None else w) / len(side) for side in widths for w in side))

    if not freedom:
        return by_intervals(assumed), "assumed" if any(None in side for side in widths) else "intervals"
    # Two or three repeats say little of their own scatter, so the sweep's other levels lend theirs.
    others = [_scatter(level, metric) for level in levels if level is not pair]
    if lent := min(8, total := sum(count for _, count in others)):
        squares, freedom = squares + lent * sum(sum_ for sum_, _ in others) / total, freedom + lent
    by_repeats = stdtrit(freedom, confidence) * math.sqrt(squares / freedom * sum(1 / len(side) for side in sides))
    return (float(by_repeats), "repeats") if by_repeats >= by_intervals(0) else (by_intervals(0), "intervals")


def _interval(point: Point, metric: str) -> float | None:
    low, high = (getattr(point, f"{metric}_{end}", None) for end in ("lo", "hi"))
    return None if low is None or high is None else (high - low) / 2 / figure(point, metric)


def _scatter(pair: Pair, metric: str) -> tuple[float, int]:
    """The sum of squares within each run's repeats, and its degrees of freedom."""
    sides = [side for side in _logs(pair, metric) if len(side) > 1]
    return sum(variance(side) * (len(side) - 1) for side in sides), sum(len(side) - 1 for side in sides)
