"""Measured levels against latency targets, allowing for how few requests a figure rests on."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, geometric_mean
from typing import Literal, NamedTuple

from sweepfit.results.point import Point
from sweepfit.results.sweeps import figure, group, load_of, sweeps

# The chance that noise alone fails a whole run.
FALSE_ALARM = 0.05
# The 95% interval taken for a lone run that has none of its own.
ASSUMED_INTERVAL, ASSUMED_TTFT_INTERVAL = 0.03, 0.15
ASSUMED_SIGMA = 0.5  # of a latency's logarithm, where the run has no median
PERCENTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
_NORMAL = NormalDist()
Z_95 = _NORMAL.inv_cdf(0.975)

TargetVerdict = Literal["met", "few_samples", "noise", "missed", "absent", "invalid"]


class TargetCheck(NamedTuple):
    level: list[Point]  # the repeats of one load
    metric: str
    target_ms: float
    verdict: TargetVerdict
    value_ms: float | None = None
    noise: float | None = None  # the largest excess that chance explains, as a share of the target


def check_targets(
    points: Sequence[Point], ttft_target_ms: float | None, tpot_target_ms: float | None, percentile: int | None = None
) -> list[TargetCheck]:
    """Each level of audited points against each target given: at percentile 50, 95 or 99, or else the mean."""
    statistic = f"p{percentile}" if percentile else "mean"
    targets = {f"ttft_{statistic}_ms": ttft_target_ms, f"tpot_{statistic}_ms": tpot_target_ms}
    levels = [level for sweep in sweeps(points) for level in group(sorted(sweep, key=load_of), load_of)]
    tests = [(level, metric, target) for level in levels for metric, target in targets.items() if target]
    z = _NORMAL.inv_cdf(1 - FALSE_ALARM / max(1, len(tests))) / Z_95
    return [_check(*test, z) for test in tests]


def _check(level: list[Point], metric: str, target_ms: float, z: float) -> TargetCheck:
    if not all(point.valid for point in level):
        return TargetCheck(level, metric, target_ms, "invalid")
    if not all(figure(point, metric) for point in level):
        return TargetCheck(level, metric, target_ms, "absent")

    def measured(column: str) -> tuple[float, float]:
        widths = (interval(point, column, [point]) or assumed_interval(column) for point in level)
        noise = math.expm1(min(z * math.hypot(*widths) / len(level), 10))
        return geometric_mean(figure(point, column) for point in level), noise

    value_ms, noise = measured(metric)
    # A tail that is too uncertain to judge has still missed if a lower percentile has.
    lower = [_sibling(metric, name) for name, share in PERCENTILES.items() if share < _share(metric)]
    known = [column for column in (metric, *lower) if all(figure(point, column) for point in level)]
    verdict: TargetVerdict = "noise" if value_ms > target_ms else "few_samples" if too_few(level, metric) else "met"
    if any(value > target_ms * (1 + margin) for value, margin in map(measured, known)):
        verdict = "missed"
    return TargetCheck(level, metric, target_ms, verdict, value_ms, noise)


def assumed_interval(metric: str) -> float:
    """Twice as wide for a tail as for a mean."""
    return (ASSUMED_TTFT_INTERVAL if metric.startswith("ttft") else ASSUMED_INTERVAL) * (
        2 if _share(metric) > 0.5 else 1
    )


def interval(point: Point, metric: str, alike: Sequence[Point]) -> float | None:
    """Half a figure's 95% interval, as a share of it. The points in `alike` give a percentile's distribution."""
    count = samples(point, metric)
    if metric == "goodput_req_s" and count and all(other.req_s for other in alike):
        # It is the throughput times the share s that met the targets, whose relative variance is (1 - s) / (s n).
        met = min(max(fmean(figure(other, metric) / figure(other, "req_s") for other in alike), 0.5 / count), 1)
        speed = _own_interval(point, "output_tok_s") or ASSUMED_INTERVAL
        return math.hypot(speed, Z_95 * math.sqrt((1 - met) / (met * count)))
    if (share := _share(metric)) and count and alike:
        # A quantile's standard error is sqrt(p (1 - p) / n) over the density there, here that of a lognormal. The
        # mean's interval adds what the count does not show: neighbouring requests are slow together.
        sigma = fmean(_sigma(other, metric) for other in alike)
        error = sigma * math.sqrt(share * (1 - share) / count) / _NORMAL.pdf(_NORMAL.inv_cdf(share))
        return math.hypot(Z_95 * error, _own_interval(point, _sibling(metric, "mean")) or ASSUMED_INTERVAL)
    return _own_interval(point, metric)


def samples(point: Point, metric: str) -> int | None:
    own = getattr(point, f"{metric.split('_')[0]}_samples", None)
    return own or ((point.succeeded or 0) + (point.unfinished or 0)) or point.num_requests


def too_few(points: Sequence[Point], metric: str) -> bool:
    """No request is expected beyond the percentile, so the figure is only the slowest one seen."""
    share = _share(metric)
    return share > 0 and any(round((samples(point, metric) or 1e9) * (1 - share), 6) < 1 for point in points)


def thin_percentiles(point: Point) -> list[str]:
    """The columns to mark where they are shown. A request has many gaps, so ITL's are never among them."""
    columns = (f"{name}_{statistic}_ms" for name in ("ttft", "tpot", "e2e") for statistic in PERCENTILES)
    return [column for column in columns if figure(point, column) and too_few([point], column)]


def _share(metric: str) -> float:
    """0 for what is no percentile."""
    return PERCENTILES.get(metric.split("_")[1], 0)


def _sibling(metric: str, statistic: str) -> str:
    return f"{metric.split('_')[0]}_{statistic}_ms"


def _sigma(point: Point, metric: str) -> float:
    tail = metric if _share(metric) > 0.5 else _sibling(metric, "p95")
    median_ms, tail_ms = figure(point, _sibling(metric, "p50")), figure(point, tail)
    return math.log(tail_ms / median_ms) / _NORMAL.inv_cdf(_share(tail)) if 0 < median_ms <= tail_ms else ASSUMED_SIGMA


def _own_interval(point: Point, metric: str) -> float | None:
    low, high = (getattr(point, f"{metric}_{end}", None) for end in ("lo", "hi"))
    return (
        None if low is None or high is None or not figure(point, metric) else (high - low) / 2 / figure(point, metric)
    )
