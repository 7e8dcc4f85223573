"""Two runs side by side: which differences are real, and which are noise."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import NormalDist, mean, variance
from typing import Literal, NamedTuple

from scipy.special import stdtrit

from sweepfit.configs.conversations import SETTINGS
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
Sweep = list[Point]
Label = tuple[str, object]  # a column and its value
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


class Scatter(NamedTuple):
    """The sum of squares within repeats, and its degrees of freedom."""

    squares: float = 0.0
    freedom: int = 0

    def plus(self, other: "Scatter") -> "Scatter":
        return Scatter(self.squares + other.squares, self.freedom + other.freedom)


def compare_points(baseline: Sequence[Point], candidate: Sequence[Point], threshold: float) -> list[Comparison]:
    """Of audited points."""
    pairs = list(_pairs(baseline, candidate))
    tests = [(pair, metric) for pair in pairs for metric in _metrics(pair)]
    confidence = 1 - FALSE_ALARM / max(1, len(tests))
    pooled = defaultdict[tuple[str, str], Scatter](Scatter)
    for pair, metric in tests:
        pooled[pair.sweep, metric] = pooled[pair.sweep, metric].plus(_scatter(pair, metric))
    rows = []
    for pair in pairs:
        if not (metrics := _metrics(pair)):
            rows.append(_level(pair)._replace(verdict="invalid" if _invalid(pair) else "unmatched"))
        rows += [_difference(pair, metric, pooled[pair.sweep, metric], confidence, threshold) for metric in metrics]
    return rows


def _level(pair: Pair) -> Comparison:
    point = (pair.baseline or pair.candidate)[0]
    return Comparison(pair.sweep, load_of(point) or None, load_unit(point))


def _pairs(baseline: Sequence[Point], candidate: Sequence[Point]) -> Iterator[Pair]:
    before, after = sweeps(baseline), sweeps(candidate)
    in_before, in_after = _by_label(before), _by_label(after)
    matched = [(old, new) for old in before if (new := _closest(old, in_after)) and _closest(new, in_before) is old]
    taken = {id(sweep) for match in matched for sweep in match}
    matched += [(old, []) for old in before if id(old) not in taken]
    matched += [([], new) for new in after if id(new) not in taken]
    for old, new in matched:
        name = " -> ".join(dict.fromkeys(title(sweep) for sweep in (old, new) if sweep))
        old_levels, new_levels = ({load_of(level[0]): level for level in group(s, load_of)} for s in (old, new))
        for load in sorted(old_levels | new_levels):
            yield Pair(name, old_levels.get(load, []), new_levels.get(load, []))


def _labels(sweep: Sweep) -> list[Label]:
    """They end with one that every sweep has."""
    values = ((name, getattr(sweep[0], name)) for name in (*DEPLOYMENT, "sweep_id"))
    return [*((name, value) for name, value in values if value is not None), ("any", True)]


def _by_label(all_sweeps: list[Sweep]) -> defaultdict[Label, list[Sweep]]:
    index = defaultdict(list)
    for sweep in all_sweeps:
        for label in _labels(sweep):
            index[label].append(sweep)
    return index


def _closest(sweep: Sweep, others: defaultdict[Label, list[Sweep]]) -> Sweep | None:
    """The one sweep of the same workload whose deployment is most alike. What differs is what is being compared."""
    labels, ours = set(_labels(sweep)), sweep[0].known()

    def likeness(other: Sweep) -> tuple[int, int]:
        same_text = sum(type(value) is str and ours.get(name) == value for name, value in other[0].known().items())
        return len(labels.intersection(_labels(other))), same_text

    # The rarest labels first: a sweep that has none of those tried so far can share only the rest.
    seen: dict[int, Sweep] = {}
    ranked: list[Sweep] = []
    for tried, label in enumerate(sorted(labels, key=lambda label: len(others[label])), 1):
        seen |= {id(other): other for other in others[label] if _same_workload(sweep[0], other[0])}
        ranked = sorted(seen.values(), key=likeness, reverse=True)
        if ranked and likeness(ranked[0])[0] > len(labels) - tried:
            break
    tied = len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1])
    return ranked[0] if ranked and not tied else None


def _same_workload(one: Point, other: Point) -> bool:
    lengths = [(figure(one, name), figure(other, name)) for name in ("input_tokens", "output_tokens")]
    same_load = is_open(one) == is_open(other) and len({one.load_mode, other.load_mode} - {None}) < 2
    same_lengths = all(max(pair) <= SAME_LENGTH * min(pair) for pair in lengths if all(pair))
    return (
        same_load
        and same_lengths
        and all(figure(one, name) == figure(other, name) for name in ("cache_hit", *SETTINGS))
    )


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


def _difference(pair: Pair, metric: str, pooled: Scatter, confidence: float, threshold: float) -> Comparison:
    before, after = map(mean, _logs(pair, metric))
    noise, basis = _noise(pair, metric, pooled, confidence)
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


def _noise(pair: Pair, metric: str, pooled: Scatter, confidence: float) -> tuple[float, NoiseBasis]:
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
    if lent := min(8, others := pooled.freedom - freedom):
        squares, freedom = squares + lent * (pooled.squares - squares) / others, freedom + lent
    by_repeats = stdtrit(freedom, confidence) * math.sqrt(squares / freedom * sum(1 / len(side) for side in sides))
    return (float(by_repeats), "repeats") if by_repeats >= by_intervals(0) else (by_intervals(0), "intervals")


def _interval(point: Point, metric: str) -> float | None:
    low, high = (getattr(point, f"{metric}_{end}", None) for end in ("lo", "hi"))
    return None if low is None or high is None else (high - low) / 2 / figure(point, metric)


def _scatter(pair: Pair, metric: str) -> Scatter:
    sides = [side for side in _logs(pair, metric) if len(side) > 1]
    return Scatter(sum(variance(side) * (len(side) - 1) for side in sides), sum(len(side) - 1 for side in sides))
