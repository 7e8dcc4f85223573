"""What a sweep comes to: the loads that matter, and what they cost."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from sweepfit.bench.search import MEETING_SHARE, meets_target
from sweepfit.common.errors import InputError
from sweepfit.common.options import Option, Options
from sweepfit.common.validation import AS_GIVEN, Number
from sweepfit.configs.accelerators import load_accelerator
from sweepfit.configs.prices import Price, load_prices
from sweepfit.results.point import Point
from sweepfit.results.sweeps import figure, group, load_of, summary, throughput_column

# Where neither the user nor the run has set a target: a reply starts within 2 s, and outruns a fast reader.
USUAL_TARGETS_MS = {"ttft": 2000.0, "tpot": 50.0}

Amount = Annotated[Number, Field(ge=0.001, le=1e9)]


@lru_cache(maxsize=1024)
def _card(gpu: str | None) -> str:
    """One name for each kind of GPU, however it is spelt."""
    try:
        return load_accelerator(gpu or "", files=False).name
    except InputError:
        return (gpu or "").strip().upper()


def _typed_prices(typed: object) -> dict[str | None, float]:
    """From `2.5`, which is filed under None, or from `H100=2.5,H200=3.2`."""
    parts = [part.rpartition("=") for part in str(typed).split(",")]
    with suppress(ValueError):
        prices = {_card(gpu) or None: float(usd.strip().removeprefix("$")) for gpu, _, usd in parts}
        # In H100=2,5 the comma was meant as a point.
        whole = len(prices) == len(parts) and (None not in prices or len(parts) == 1)
        if whole and all(0.001 <= usd <= 1e9 for usd in prices.values()):
            return prices
    raise ValueError("should be a price from 0.001 up, or one for each GPU, as in H100=2.5,H200=3.2")


class Terms(Options):
    """What the reader wants and pays."""

    ttft_target_ms: Annotated[Amount | None, Option("The longest TTFT. [the run's]")] = None
    tpot_target_ms: Annotated[Amount | None, Option("The longest TPOT. [the run's]")] = None
    usd_per_gpu_hour: Annotated[
        float | str | None,
        AS_GIVEN,
        AfterValidator(lambda typed: _typed_prices(typed) and typed),
        Option("Your price, or one for each GPU: H100=2.5,H200=3.2. [the run's, or a listed one]", metavar="USD"),
    ] = None
    prices: Annotated[Path | None, Option("Your prices: a CSV of gpu and usd_per_gpu_hour.")] = None

    @cached_property
    def typed_prices(self) -> dict[str | None, float]:
        return _typed_prices(self.usd_per_gpu_hour) if self.usd_per_gpu_hour else {}

    @cached_property
    def price_list(self) -> Mapping[str, Price]:
        return load_prices(self.prices)


class Verdict(NamedTuple):
    trusted: Point | None  # of the highest level that can be trusted
    knee: Point | None
    best: Point | None  # the most throughput within the target
    unmet: str  # why there is no best, in words, as are the target and the price
    target: str
    unjudged: tuple[str, ...]  # the latencies that the default target lets pass, as they were not measured
    price: str | None
    usd_per_hour: float | None  # for all the GPUs
    list_price: bool  # neither the reader nor the run gave it
    invalid: int
    warned: int


def verdict(sweep: Sequence[Point], terms: Terms) -> Verdict:
    about, column = summary(sweep), throughput_column(sweep)
    meets, target, absent, unjudged = _target(sweep, terms)
    levels = {load_of(level[0]): level for level in group(sweep, load_of)}

    def typical(load: float | None) -> Point | None:
        valid = [point for point in levels[load] if point.valid] if load is not None else []
        return sorted(valid, key=lambda point: figure(point, column))[(len(valid) - 1) // 2] if valid else None

    trusted = (load for load in levels if load <= (about.highest_trusted or 0))
    meeting = filter(None, (typical(load) for load in trusted if all(map(meets, levels[load]))))
    best = max(meeting, key=lambda point: figure(point, column), default=None)
    warned = sum(bool(point.valid and point.flags) for point in sweep)
    unmet = f"has no mean or P95 {' or '.join(absent)} to judge" if absent else "meets the target at no trusted level"
    unmet = "" if best else "has no valid level" if about.invalid == len(sweep) else unmet
    highest, knee, price = typical(about.highest_trusted), typical(about.knee), _price(sweep[0], terms)
    return Verdict(highest, knee, best, unmet, target, unjudged, *price, about.invalid, warned)


def _target(sweep: Sequence[Point], terms: Terms) -> tuple[Callable[[Point], bool], str, list[str], tuple[str, ...]]:
    """The test of a point, the same in words, and the unmeasured latencies: those that fail it, and those let pass."""
    stored = {name: sweep[0].workload_setting(f"{name}_target_ms") for name in USUAL_TARGETS_MS}
    own = {name: float(ms) for name, ms in stored.items() if isinstance(ms, int | float)}
    asked = own | {name: ms for name in USUAL_TARGETS_MS if (ms := getattr(terms, f"{name}_target_ms"))}
    valid = [point for point in sweep if point.valid]

    def seen_ms(point: Point, name: str) -> float | None:
        """A median says too little to pass a target that someone set, but enough for the default."""
        latency_ms = _latency_ms(point, name)
        return getattr(point, f"{name}_p50_ms") if latency_ms is None and not asked else latency_ms

    absent = [name for name in USUAL_TARGETS_MS if valid and all(seen_ms(point, name) is None for point in valid)]
    # A default is nobody's wish, so it holds only for what was measured.
    targets = asked or {name: ms for name, ms in USUAL_TARGETS_MS.items() if name not in absent}
    limits = " and ".join(f"{name.upper()} ≤ {ms:,.10g} ms" for name, ms in targets.items())
    if asked and asked == own and any(point.goodput_req_s is not None for point in sweep):
        return meets_target, f"{limits} for {MEETING_SHARE:.0%} of requests", [], ()

    def meets(point: Point) -> bool:
        within = all((ms := seen_ms(point, name)) is not None and ms <= limit for name, limit in targets.items())
        return bool(point.valid) and within and not point.flagged("overloaded")

    tails = [getattr(point, f"{name}_p95_ms") is not None for point in valid for name in targets]
    medians = any(seen_ms(point, name) != _latency_ms(point, name) for point in valid for name in targets)
    middle = "Mean or median" if medians else "Mean"
    statistic = middle if not any(tails) else "P95" if all(tails) else f"P95 (or else {middle.lower()})"
    default = "" if asked else f" (the default{''.join(f'; no {name.upper()} was measured' for name in absent)})"
    words = f"{statistic} {limits}{default}" if targets else "Any latency (no TTFT or TPOT was measured)"
    unjudged = () if asked else tuple(map(str.upper, absent))
    return meets, words, [name.upper() for name in absent if name in asked], unjudged


def _latency_ms(point: Point, name: str) -> float | None:
    """The worse of the mean and P95. A one-token answer has no TPOT to judge, and other figures may imply one."""
    seen_ms, tokens = max(figure(point, f"{name}_mean_ms"), figure(point, f"{name}_p95_ms")), point.output_tokens or 0
    if seen_ms or name != "tpot":
        return seen_ms or None
    if tokens > 1 and figure(point, "e2e_mean_ms") > figure(point, "ttft_mean_ms") > 0:
        return (figure(point, "e2e_mean_ms") - figure(point, "ttft_mean_ms")) / (tokens - 1)
    return 0 if tokens == 1 else None


def _gpus(point: Point) -> int:
    decoding = point.decode_gpus or (point.tp or 1) * (point.pp or 1) * (point.dp or 1)
    return (not point.decode_gpus and point.gpu_count) or decoding + (point.prefill_gpus or 0)


def hardware(point: Point) -> str | None:
    """None where the results name no GPU, and do not say that there were several."""
    several = _gpus(point) > 1
    return f"{_gpus(point)} \N{MULTIPLICATION SIGN} {point.gpu or 'GPU'}" if point.gpu or several else None


def _price(point: Point, terms: Terms) -> tuple[str | None, float | None, bool]:
    """What was typed, then the reader's list, then the run's own, then the shipped list."""
    card, source = _card(point.gpu), ""
    listed = terms.price_list.get(card)
    from_file = listed and listed.source == str(terms.prices)
    own = None if from_file else point.usd_per_gpu_hour
    if not (price := terms.typed_prices.get(card) or terms.typed_prices.get(None) or own):
        if not listed:
            return None, None, False
        price, source = listed.usd_per_gpu_hour, f" ({', '.join(filter(None, (listed.provider, listed.as_of)))})"
    gpus, each = _gpus(point), f"{price:,.2f}" if price >= 0.1 else f"{price:.2g}"
    words = f"{gpus} \N{MULTIPLICATION SIGN} {point.gpu or 'GPU'} at ${each} an hour{' each' * (gpus > 1)}{source}"
    return words, gpus * price, bool(source) and not from_file


def price_cautions(points: Sequence[Point], terms: Terms) -> Iterator[str]:
    """Of a point from each sweep."""
    cards, typed = {_card(point.gpu): point.gpu for point in points if point.gpu}, terms.typed_prices
    if None in typed and len(alike := list(cards.values())) > 1:
        yield (
            f"One price, ${typed[None]:,.2f} an hour, was used for different cards, so their costs do not compare. "
            f"Give each its own, as in {alike[0]}=2.5,{alike[1]}=3.2."
        )
    if unused := [card for card in typed if card and card not in cards]:
        yield f"No run is on {' or '.join(unused)}, so that price is not used."
