"""Two runs side by side: which differences are real, and which are noise."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import NormalDist, mean, variance
from typing import Literal, NamedTuple

from scipy.special import stdtrit

from sweepfit.common.errors import InputError
from sweepfit.results.gate import (
    FALSE_ALARM,
    Z_95,
    TargetCheck,
    TargetVerdict,
    assumed_interval,
    interval,
    samples,
    too_few,
)
from sweepfit.results.point import Point
from sweepfit.results.sweeps import (
    DEPLOYMENT,
    LoadUnit,
    figure,
    group,
    load_of,
    load_unit,
    same_workload,
    sweeps,
    title,
)

# Throughput, then the latencies. Of each, the first column that both runs have is compared.
METRICS = (
    ("output_tok_s", "req_s"),
    ("ttft_mean_ms", "ttft_p50_ms"),
    ("tpot_mean_ms", "tpot_p50_ms", "e2e_mean_ms", "e2e_p50_ms"),
)
GOODPUT = "goodput_req_s"

Verdict = Literal["same", "better", "worse", "unmatched", "missing"] | TargetVerdict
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


def compare_points(
    baseline: Sequence[Point],
    candidate: Sequence[Point],
    threshold: float,
    required: Sequence[str] = (),
    all_levels: bool = False,
) -> list[Comparison]:
    """Of audited points. The columns in `required` are compared as well, and are "absent" where a run lacks them."""
    pairs = list(_pairs(baseline, candidate))
    tests = [(pair, metric) for pair in pairs for metric in _metrics(pair, required)]
    confidence = 1 - FALSE_ALARM / max(1, len(tests))
    pooled = defaultdict[tuple[str, str], Scatter](Scatter)
    for pair, metric in tests:
        pooled[pair.sweep, metric] = pooled[pair.sweep, metric].plus(_scatter(pair, metric))
    rows = []
    for pair in pairs:
        metrics = _metrics(pair, required)
        if all_levels and not pair.candidate:
            rows.append(_level(pair)._replace(verdict="missing"))
        elif not metrics:
            rows.append(_level(pair)._replace(verdict="invalid" if _invalid(pair) else "unmatched"))
        for metric in metrics:
            rows.append(
                _difference(pair, metric, pooled[pair.sweep, metric], confidence, threshold, metric in required)
            )
        if pair.baseline and pair.candidate and not _invalid(pair):
            rows += [_level(pair)._replace(metric=name, verdict="absent") for name in required if name not in metrics]
    return rows


def target_rows(checks: Sequence[TargetCheck], candidate: Sequence[Point]) -> list[Comparison]:
    """The target stands in the baseline's place."""
    titles = {id(point): name for sweep in sweeps(candidate) for name in [title(sweep)] for point in sweep}
    return [
        _level(Pair(f"Targets: {titles[id(level[0])]}", [], level))._replace(
            metric=metric,
            baseline=target,
            candidate=value,
            change=value and value / target - 1,
            noise=noise,
            verdict=verdict,
        )
        for level, metric, target, verdict, value, noise in checks
    ]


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
        seen |= {id(other): other for other in others[label] if same_workload(sweep[0], other[0])}
        ranked = sorted(seen.values(), key=likeness, reverse=True)
        if ranked and likeness(ranked[0])[0] > len(labels) - tried:
            break
    tied = len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1])
    return ranked[0] if ranked and not tied else None


def _invalid(pair: Pair) -> bool:
    """Any failure of the candidate counts. The baseline needs only one good repeat."""
    no_baseline = bool(pair.baseline) and not any(point.valid for point in pair.baseline)
    return no_baseline or not all(point.valid for point in pair.candidate)


def _valid(points: list[Point]) -> list[Point]:
    return [point for point in points if point.valid]


def _metrics(pair: Pair, required: Sequence[str]) -> list[str]:
    if not pair.baseline or not pair.candidate or _invalid(pair):
        return []
    points = _valid(pair.baseline + pair.candidate)
    shared = ([name for name in names if all(figure(point, name) for point in points)] for names in METRICS)
    if GOODPUT in required and len({*map(_targets, points)} - {None}) > 1:
        raise InputError(
            "the runs counted goodput under different targets. Measure both with the same ones.", "goodput"
        )
    asked = [name for name in required if all(_value(point, name) for point in points)]
    return list(dict.fromkeys([*(names[0] for names in shared if names), *asked]))


def _targets(point: Point) -> tuple[object, ...] | None:
    """Those that `bench` counted its goodput under."""
    with suppress(ValueError, KeyError, TypeError):
        settings = json.loads(point.workload or "")
        return None if point.goodput_req_s is None else (settings["ttft_target_ms"], settings["tpot_target_ms"])
    return None


def _value(point: Point, metric: str) -> float:
    """A goodput of nothing has no logarithm, so it is taken as half a request's."""
    if metric == GOODPUT and point.goodput_req_s == 0:
        return (point.req_s or 1e-3) / 2 / (samples(point, metric) or 100)
    return figure(point, metric)


def _logs(pair: Pair, metric: str) -> list[list[float]]:
    return [[math.log(_value(point, metric)) for point in _valid(side)] for side in (pair.baseline, pair.candidate)]


def _difference(
    pair: Pair, metric: str, pooled: Scatter, confidence: float, threshold: float, required: bool
) -> Comparison:
    before, after = map(mean, _logs(pair, metric))
    noise, basis = _noise(pair, metric, pooled, confidence, required)
    change = math.expm1(after - before)
    verdict: Verdict
    if abs(change) <= threshold:
        verdict = "same"
    elif abs(after - before) <= noise:
        verdict = "noise"
    else:
        verdict = "worse" if (change > 0) == metric.endswith("_ms") else "better"
    if required and verdict == "same" and too_few(_valid(pair.baseline + pair.candidate), metric):
        verdict = "few_samples"
    old, new = (
        math.exp(log) * any(figure(point, metric) for point in _valid(side))
        for log, side in ((before, pair.baseline), (after, pair.candidate))
    )
    row = _level(pair)._replace(metric=metric, baseline=old, candidate=new, change=change if new or not old else -1.0)
    return row._replace(noise=math.expm1(min(noise, 10)), noise_basis=basis, verdict=verdict)


def _noise(pair: Pair, metric: str, pooled: Scatter, confidence: float, required: bool) -> tuple[float, NoiseBasis]:
    """The largest log ratio that chance explains: by the scatter of repeats, or by each run's own interval."""
    sides = [_valid(pair.baseline), _valid(pair.candidate)]
    z = NormalDist().inv_cdf(confidence) / Z_95
    # A median that only stands in for the mean is treated as one.
    alike = sides[0] + sides[1] if required else []
    widths = [[interval(point, metric, alike) for point in side] for side in sides]
    squares, freedom = _scatter(pair, metric)

    def by_intervals(missing: float) -> float:
        return z * math.hypot(*((missing if w is None else w) / len(side) for side in widths for w in side))

    if not freedom:
        return by_intervals(assumed_interval(metric)), "assumed" if None in widths[0] + widths[1] else "intervals"
    # Two or three repeats say little of their own scatter, so the sweep's other levels lend theirs.
    if lent := min(8, others := pooled.freedom - freedom):
        squares, freedom = squares + lent * (pooled.squares - squares) / others, freedom + lent
    by_repeats = stdtrit(freedom, confidence) * math.sqrt(squares / freedom * sum(1 / len(side) for side in sides))
    return (float(by_repeats), "repeats") if by_repeats >= by_intervals(0) else (by_intervals(0), "intervals")


def _scatter(pair: Pair, metric: str) -> Scatter:
    sides = [side for side in _logs(pair, metric) if len(side) > 1]
    return Scatter(sum(variance(side) * (len(side) - 1) for side in sides), sum(len(side) - 1 for side in sides))
