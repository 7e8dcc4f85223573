"""What a sweep comes to: the loads that matter, and what they cost."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

from sweepfit.bench.search import MEETING_SHARE, meets_target
from sweepfit.common.errors import InputError
from sweepfit.common.options import Option, Options
from sweepfit.common.validation import Number
from sweepfit.configs.accelerators import load_accelerator
from sweepfit.configs.prices import load_prices
from sweepfit.results.point import Point
from sweepfit.results.sweeps import figure, group, load_of, summary, throughput_column

# Where neither the user nor the run has set a target: a reply starts within 2 s, and outruns a fast reader.
USUAL_TARGETS_MS = {"ttft": 2000.0, "tpot": 50.0}

Amount = Annotated[Number, Field(ge=0.001, le=1e9)]


class Terms(Options):
    """What the reader wants and pays."""

    ttft_target_ms: Annotated[Amount | None, Option("The longest TTFT. [the run's]")] = None
    tpot_target_ms: Annotated[Amount | None, Option("The longest TPOT. [the run's]")] = None
    usd_per_gpu_hour: Annotated[Amount | None, Option("Your price. [the run's, or a listed one]")] = None


class Verdict(NamedTuple):
    trusted: Point | None  # of the highest level that can be trusted
    knee: Point | None
    best: Point | None  # the most throughput within the target
    target: str  # in words, as is the price
    price: str | None
    usd_per_hour: float | None  # for all the GPUs
    invalid: int
    warned: int


def verdict(sweep: Sequence[Point], terms: Terms) -> Verdict:
    about, column = summary(sweep), throughput_column(sweep)
    meets, target = _target(sweep, terms)
    levels = {load_of(level[0]): level for level in group(sweep, load_of)}

    def typical(load: float | None) -> Point | None:
        valid = [point for point in levels[load] if point.valid] if load is not None else []
        return sorted(valid, key=lambda point: figure(point, column))[(len(valid) - 1) // 2] if valid else None

    trusted = (load for load in levels if load <= (about.highest_trusted or 0))
    meeting = filter(None, (typical(load) for load in trusted if all(map(meets, levels[load]))))
    best = max(meeting, key=lambda point: figure(point, column), default=None)
    warned = sum(bool(point.valid and point.flags) for point in sweep)
    price = _price(sweep[0], terms.usd_per_gpu_hour)
    return Verdict(typical(about.highest_trusted), typical(about.knee), best, target, *price, about.invalid, warned)


def _target(sweep: Sequence[Point], terms: Terms) -> tuple[Callable[[Point], bool], str]:
    """The test of a point, and the same in words."""
    stored = {name: sweep[0].workload_setting(f"{name}_target_ms") for name in USUAL_TARGETS_MS}
    own = {name: float(ms) for name, ms in stored.items() if isinstance(ms, int | float)}
    asked = own | {name: ms for name in USUAL_TARGETS_MS if (ms := getattr(terms, f"{name}_target_ms"))}
    targets = asked or USUAL_TARGETS_MS
    limits = " and ".join(f"{name.upper()} ≤ {ms:,.10g} ms" for name, ms in targets.items())
    if asked and asked == own and any(point.goodput_req_s is not None for point in sweep):
        return meets_target, f"{limits} for {MEETING_SHARE:.0%} of requests"
    tails = [getattr(point, f"{name}_p95_ms") is not None for point in sweep if point.valid for name in targets]
    statistic = "Mean" if not any(tails) else "P95" if all(tails) else "P95 (or else mean)"
    return lambda point: _meets(point, targets), f"{statistic} {limits}{'' if asked else ' (the default)'}"


def _meets(point: Point, targets: dict[str, float]) -> bool:
    """A latency that was not measured is not met. A one-token answer has no TPOT to judge."""
    if not point.valid or point.flagged("overloaded"):
        return False
    for name, target_ms in targets.items():
        seen_ms = max(figure(point, f"{name}_mean_ms"), figure(point, f"{name}_p95_ms"))
        if seen_ms > target_ms or not (seen_ms or (name == "tpot" and point.output_tokens == 1)):
            return False
    return True


def _price(point: Point, usd_per_gpu_hour: float | None) -> tuple[str | None, float | None]:
    price, source = usd_per_gpu_hour or point.usd_per_gpu_hour, ""
    if not price:
        try:
            listed = load_prices()[load_accelerator(point.gpu or "", files=False).name]
        except (InputError, KeyError):
            return None, None
        price, source = listed.usd_per_gpu_hour, f" ({listed.provider}, {listed.as_of})"
    decoding = point.decode_gpus or (point.tp or 1) * (point.pp or 1) * (point.dp or 1)
    gpus = (not point.decode_gpus and point.gpu_count) or decoding + (point.prefill_gpus or 0)
    return f"{gpus} \N{MULTIPLICATION SIGN} {point.gpu or 'GPU'} at ${price:,.2f} an hour{source}", gpus * price
