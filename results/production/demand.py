"""What a fleet was asked for, from all of its windows: the invalid ones are traffic too."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.configs.labels import Labels
from sweepfit.predict.deployment import IDENTITY, SETTINGS, deployment_of
from sweepfit.predict.load import Spread, load_of
from sweepfit.predict.memory.pool import check_reported_pool
from sweepfit.predict.model.number import Array
from sweepfit.predict.sizing.demand import Demand
from sweepfit.results.point import Point
from sweepfit.results.sweeps import group

MAX_SLOTS = 100_000


@dataclass(frozen=True)
class ProductionDemand:
    """Rates are the whole fleet's, and dates are in UTC."""

    labels: Labels  # of one replica, in the deployment that served the most in the last hour
    mean_req_s: float  # over the time that is covered
    peak_req_s: float  # the mean over the busiest `window_s`
    peak_at: str
    window_s: float
    hourly_req_s: list[float | None]  # the mean at each hour of the day; None where that hour was never seen
    input_tokens: float  # this and the next four are over all requests
    output_tokens: float
    input_spread: float | None
    output_spread: float | None
    cache_hit: float
    replicas_at_peak: int
    replicas_now: int  # in the last window
    start: str
    end: str
    covered_s: float
    gaps: list[tuple[str, str]]  # from and to: no replica was seen, so the traffic is not known

    def as_demand(self) -> Demand:
        """What is cached in production is mostly each user's own history."""
        known = self.input_spread is not None and self.output_spread is not None
        return Demand(
            *("rate", self.mean_req_s, self.input_tokens, self.output_tokens),
            cache_hit=round(self.cache_hit, 3),
            shared_tokens=0,
            spread=Spread(min(self.input_spread or 0, 1), min(self.output_spread or 0, 1)) if known else None,
            peak_to_mean=max(self.peak_req_s / self.mean_req_s, 1),
            hourly_to_mean=tuple(None if req_s is None else req_s / self.mean_req_s for req_s in self.hourly_req_s),
        )


@dataclass(frozen=True)
class Traffic:
    """The fleet over time, in slots as long as a window. A slot that is mostly unseen holds NaN."""

    edges_s: Array
    req_s: Array
    replicas: Array


def iso(unix_s: float) -> str:
    return f"{datetime.fromtimestamp(round(unix_s), UTC):%Y-%m-%dT%H:%M:%SZ}"


def start_s(window: Point) -> float:
    try:
        date = datetime.fromisoformat(window.date or "")
    except ValueError:
        raise InputError(f"a window's date is {str(window.date)[:40]!r}. Give its start, in ISO 8601.") from None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def end_s(window: Point) -> float:
    return start_s(window) + (window.duration_s or 0)


def requests_in(window: Point) -> float:
    return (window.request_rate or 0) * (window.duration_s or 0)


def traffic(windows: Sequence[Point]) -> Traffic:
    starts, durations = np.array([(start_s(one), one.duration_s or 0) for one in windows]).T
    ends = starts + durations
    slot_s = max(1, round(float(np.median(durations))), int(ends.max() - starts.min()) // MAX_SLOTS)
    edges = np.arange(starts.min() // slot_s * slot_s, ends.max() + slot_s, slot_s)
    times, order = np.sort(np.r_[starts, ends]), np.argsort(np.r_[starts, ends])

    def level(values: Array) -> Array:
        """Their sum over the windows that are open, from each of `times` to the next."""
        return np.concatenate([values, -values])[order].cumsum()[:-1].clip(0)

    def integral(levels: Array) -> Array:
        return np.diff(np.interp(edges, times, np.r_[0, (levels * np.diff(times)).cumsum()]))

    in_service = level(np.ones(len(windows)))
    seen_s = integral(in_service.clip(max=1))
    seen_s[seen_s < seen_s.max() / 2] = np.nan
    rates = np.array([one.request_rate or 0 for one in windows])
    return Traffic(edges, integral(level(rates)) / seen_s, integral(in_service) / seen_s)


def production_demand(points: Iterable[Point], model: str | None = None) -> ProductionDemand:
    """`model` chooses among several, by its label or its served name. A single one is taken whatever its name."""
    windows = _of_one_model([point for point in points if point.from_production and point.duration_s], model)
    busy = [one for one in windows if one.request_rate and one.input_tokens]
    if not busy:
        raise InputError("these windows hold no requests. Import a time when the fleet was in use.", "demand")
    fleet, requests = traffic(windows), np.array([requests_in(one) for one in busy])
    seen, peak = np.isfinite(fleet.req_s), np.nanargmax(fleet.req_s)
    hours = (fleet.edges_s[:-1] + fleet.edges_s[1:]) / 2 // 3600 % 24
    spans = sorted((start_s(one), end_s(one)) for one in windows)
    starts, reached = np.array(spans)[:, 0], np.maximum.accumulate(np.array(spans)[:, 1])
    gaps = [(begin, end) for begin, end in zip(reached, starts[1:], strict=False) if end - begin > 1]
    covered_s = float(reached[-1] - starts[0] - sum(end - begin for begin, end in gaps))
    prompt_tokens = requests * [one.input_tokens for one in busy]
    # An answer may run on into a window in which no request starts.
    output_tokens = sum((one.output_tok_s or 0) * (one.duration_s or 0) for one in windows)
    return ProductionDemand(
        labels=_current_deployment(busy),
        mean_req_s=float(sum(map(requests_in, windows)) / covered_s),
        peak_req_s=float(fleet.req_s[peak]),
        peak_at=iso(max(fleet.edges_s[peak], starts[0])),
        window_s=float(fleet.edges_s[1] - fleet.edges_s[0]),
        hourly_req_s=[float(r.mean()) if len(r := fleet.req_s[seen & (hours == hour)]) else None for hour in range(24)],
        input_tokens=float(prompt_tokens.sum() / requests.sum()),
        output_tokens=max(1.0, float(output_tokens / requests.sum())),
        input_spread=_spread([one.input_spread for one in busy], requests),
        output_spread=_spread([one.output_spread for one in busy], requests),
        cache_hit=float(np.average([one.cache_hit_measured or 0 for one in busy], weights=prompt_tokens)),
        replicas_at_peak=max(1, round(fleet.replicas[peak])),
        replicas_now=max(1, round(fleet.replicas[seen][-1])),
        start=iso(starts[0]),
        end=iso(reached[-1]),
        covered_s=covered_s,
        gaps=[(iso(begin), iso(end)) for begin, end in gaps],
    )


def _of_one_model(windows: list[Point], model: str | None) -> list[Point]:
    if not windows:
        raise InputError("these results hold no production windows. Make some with `import` or `watch`.", "demand")
    if len(models := sorted({str(one.model) for one in windows})) == 1:
        return windows
    if chosen := [one for one in windows if model and model in (one.model, one.served_name)]:
        return chosen
    raise InputError(f"the windows are of several models. Give --model one of: {', '.join(models[:20])}.", "model")


def _current_deployment(busy: Sequence[Point]) -> Labels:
    since_s = max(map(start_s, busy)) - 3600
    recent = group((one for one in busy if start_s(one) >= since_s), lambda one: (one.sweep_id, one.gpu, one.tp))
    last = max(max(recent, key=lambda alike: sum(map(requests_in, alike))), key=start_s)
    labels = Labels(**{name: getattr(last, name) for name in (*IDENTITY, *SETTINGS, "max_model_len")})
    labels.kv_cache_tokens = pool_tokens(last)
    return labels


def pool_tokens(window: Point) -> int | None:
    """As `fit` counts them. For a model with windows or states, the server's own figure is several times off."""
    with suppress(InputError):
        return check_reported_pool(deployment_of(window), load_of(window), window.max_model_len, 0).tokens
    return window.kv_cache_tokens


def _spread(spreads: Sequence[float | None], requests: Array) -> float | None:
    """Among the requests that are served together, which is what queues and batches feel."""
    known = np.array([spread is not None for spread in spreads])
    squares = np.array([spread or 0 for spread in spreads]) ** 2
    return float(np.average(squares[known], weights=requests[known]) ** 0.5) if known.any() else None
