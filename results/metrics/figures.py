"""A point's figures, computed from its stored requests. docs/results.md gives the definitions."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sweepfit.configs.workload import Workload
from sweepfit.results.metrics import intervals
from sweepfit.results.metrics.chunks import HEARD_SLOT_S, ChunkTotals, Floats
from sweepfit.results.point import OutcomeCount, Point
from sweepfit.results.request import TIMEOUTS, Outcome
from sweepfit.results.schema import REQUESTS

Mask = NDArray[np.bool_]

PERCENTILES = (50, 95, 99)
CHUNK_COLUMNS = ["chunk_times_s", "chunk_tokens"]
FEWEST_WHOLE_REQUESTS = 3
ENOUGH_WHOLE_REQUESTS = 20
NARROWEST_HALF_WIDTH = 0.005  # a short window does not see every length of context
NARROWEST_BY_LITTLES_LAW = 0.1  # nor a queue that has yet to settle
SETTLED_AFTER_LIFETIMES = 10
# The worst errors in benchmarks/short_levels_simulated.py, rounded up.
FULL_CACHE_WIDENING = {
    "output_tok_s_lo": 0.97,
    "output_tok_s_hi": 1.03,
    "tpot_mean_ms_hi": 1.15,
    "ttft_mean_ms_lo": 0.7,
}
# A pause is a silence of the whole server longer than all three of these.
SHORTEST_PAUSE_S = 0.4
PAUSE_OVER_USUAL_GAP = 5
PAUSE_OVER_PROMPTS = 2
ATTENTION_DOUBLES_AT_TOKENS = 16_384


class Requests:
    """The rows of a point without their chunks, seen through its window. A null is NaN."""

    def __init__(self, file: pq.ParquetFile, start_s: float, duration_s: float) -> None:
        self.table = file.read([name for name in REQUESTS.names if name not in CHUNK_COLUMNS], use_threads=False)
        self.start_s, self.end_s, self.duration_s = start_s, start_s + duration_s, duration_s
        self.outcome = self.column("outcome")
        self.due_s, self.first_s, self.ended_s = map(self.column, ("scheduled_s", "first_token_s", "end_s"))
        self.answered_s = np.where(np.isnan(self.first_s), self.ended_s, self.first_s)
        self.part_way = self.column("part_way")
        self.ok = self.outcome == Outcome.OK
        self.good = self.ok | (self.outcome == Outcome.UNFINISHED)
        self.ordinary = self.good & ~self.part_way
        self.overlaps = (self.ended_s >= start_s) & (self.due_s < self.end_s)
        # A short window sees few requests begin, so failures in the warm-up may be all that shows of a fault.
        self.counted = self.due_s < self.end_s if (~self.good & (self.ended_s < start_s)).any() else self.overlaps

    def column(self, name: str) -> NDArray[Any]:
        return np.asarray(self.table[name].to_numpy())

    def inside(self, times_s: Floats) -> Mask:
        return (times_s >= self.start_s) & (times_s < self.end_s)

    def mean_open(self, until_s: Floats, which: Mask | slice = slice(None)) -> float:
        """The time-average of the number of requests between their due time and `until_s`."""
        spans_s = np.clip(until_s, self.start_s, self.end_s) - np.clip(self.due_s, self.start_s, self.end_s)
        return float(spans_s[which].sum() / self.duration_s)


def summarize(path: Path, point: Point, workload: Workload, prompt_token_s: float) -> Point:
    """`point` gives the window (`warmup_s`, `duration_s`) and the load. An idle server reads a prompt's token in
    `prompt_token_s`, which says how long a silence prompts can explain."""
    assert point.warmup_s is not None and point.duration_s
    with pq.ParquetFile(path) as file:
        rows = Requests(file, point.warmup_s, point.duration_s)
        groups = (file.read_row_group(n, CHUNK_COLUMNS, use_threads=False) for n in range(file.num_row_groups))
        batches = (batch for group in groups for batch in group.to_batches())
        chunks = ChunkTotals(batches, rows.good, rows.start_s, rows.duration_s)
    output_tokens, so_far = point.output_tokens, rows.column("output_tokens")
    if output_tokens:
        final = rows.column("asked_output_tokens")
    else:
        output_tokens = _natural_length(rows)
        final = np.maximum(so_far, output_tokens or np.nan)
    lengths = np.where(rows.part_way, output_tokens or np.nan, np.where(rows.ok, so_far, final))
    figures = Point(output_tokens=output_tokens) | _outcomes(rows) | _lengths(rows) | _speed(rows, chunks, lengths)
    if point.concurrency and figures.req_s and _queue_outlasts_level(rows):
        figures |= _waits_by_littles_law(rows, figures)
    else:
        figures |= _ttft(rows)
        figures |= _e2e(rows, figures)
    lifetime_s = (figures.tpot_mean_ms or 0) / 1e3 * (output_tokens or 0)
    if point.preemptions and rows.duration_s < SETTLED_AFTER_LIFETIMES * lifetime_s:
        _widen_for_a_full_cache(figures)
    bursts = chunks.first_burst[rows.good & rows.overlaps & (chunks.first_burst > 0)]
    figures.first_burst_chunks = float(np.median(bursts)) if len(bursts) else None
    figures.goodput_req_s = _goodput(rows, chunks, figures, workload)
    return figures | _pauses(rows, chunks, prompt_token_s, bool(point.turns or workload.trace))


def _mean(values: Floats) -> float | None:
    values = values[~np.isnan(values)]
    return float(values.mean()) if len(values) else None


def _natural_length(rows: Requests) -> float | None:
    """The mean output of a model that stops by itself. The long ones are the unfinished ones: this is Kaplan-Meier."""
    tokens, ended = rows.column("output_tokens")[rows.ordinary], rows.ok[rows.ordinary]
    if not ended.any():
        return None
    order = np.lexsort((~ended, tokens))
    running = np.cumprod(1 - ended[order] / np.arange(len(order), 0, -1))
    return float(np.diff(tokens[order], prepend=0) @ np.append(1, running[:-1]))


def _percentiles_ms(values_s: Floats) -> list[float | None]:
    return [1e3 * float(np.percentile(values_s, percentile)) if len(values_s) else None for percentile in PERCENTILES]


def _interval(mean: float | None, series: Floats) -> tuple[float | None, float | None]:
    half_width = intervals.relative_half_width(series)
    if mean is None or half_width is None:
        return None, None
    half_width = max(half_width, NARROWEST_HALF_WIDTH)
    return mean * max(0.0, 1 - half_width), mean * (1 + half_width)


def _widen_for_a_full_cache(figures: Point) -> None:
    """Preemptions build up over many requests' lifetimes, which no noise inside a short window reveals."""
    for column, factor in FULL_CACHE_WIDENING.items():
        if bound := getattr(figures, column):
            setattr(figures, column, bound * factor)


def _outcomes(rows: Requests) -> Point:
    outcomes, errors = rows.outcome[rows.counted], rows.column("error")[rows.counted]
    counts, examples = Counter(outcomes), dict(zip(outcomes[::-1], errors[::-1], strict=True))
    failed, timeouts = int((rows.counted & ~rows.good).sum()), sum(counts[name] for name in TIMEOUTS)
    return Point(
        num_requests=len(outcomes),
        succeeded=counts[Outcome.OK],
        unfinished=counts[Outcome.UNFINISHED],
        failed=failed,
        timeouts=timeouts,
        errors=failed - timeouts,
        success_rate=1 - failed / len(outcomes) if len(outcomes) else None,
        outcomes=[OutcomeCount(name, n, examples[name]) for name, n in counts.most_common()],
        reconnects=int(rows.column("reconnected")[rows.overlaps].sum()),
        mean_in_flight=rows.mean_open(rows.ended_s),
        client_output_tokens=int(rows.column("output_tokens").sum()),
        client_lag_ms=1e3 * (_mean((rows.column("sent_s") - rows.due_s)[rows.overlaps]) or 0.0),
    )


def _lengths(rows: Requests) -> Point:
    ordinary = rows.ordinary & rows.overlaps
    prompts, cached = rows.column("input_tokens")[ordinary], rows.column("cached_tokens")[ordinary]
    told = ~np.isnan(cached + prompts)
    hit = float(cached[told].sum() / total) if (total := prompts[told].sum()) else None
    return Point(input_tokens_measured=_mean(prompts), cache_hit_measured=hit)


def _speed(rows: Requests, chunks: ChunkTotals, lengths: Floats) -> Point:
    # Requests are counted by the share of their tokens that came inside the window: whole ones are too few.
    served = float(np.divide(chunks.tokens, lengths, where=chunks.tokens > 0, out=chunks.tokens * 0).sum())
    speed = Point(
        output_tok_s=float(chunks.tokens.sum() / rows.duration_s),
        req_s=None if np.isnan(served) else served / rows.duration_s,
        throughput_drift=intervals.drift(chunks.batch_tokens),
        tokens_each_s=chunks.tokens_each_s[:-1].tolist(),
    )
    speed.output_tok_s_lo, speed.output_tok_s_hi = _interval(speed.output_tok_s, chunks.batch_tokens)
    gaps_ms = [gap_s and 1e3 * gap_s for gap_s in (chunks.gap_mean_s(), *map(chunks.gap_percentile_s, PERCENTILES))]
    speed.itl_mean_ms, speed.itl_p50_ms, speed.itl_p95_ms, speed.itl_p99_ms = gaps_ms
    if (decoding := chunks.batch_decoded_tokens > 0).any():
        tpot_s = float(chunks.decode_s.sum() / chunks.decoded_tokens.sum())
        speed.tpot_mean_ms, speed.request_tok_s = 1e3 * tpot_s, 1 / tpot_s if tpot_s else None
        batch_tpots_s = chunks.batch_decode_s[decoding] / chunks.batch_decoded_tokens[decoding]
        speed.tpot_mean_ms_lo, speed.tpot_mean_ms_hi = _interval(speed.tpot_mean_ms, batch_tpots_s)
        # A few gaps of a request are no measure of its speed.
        enough = chunks.decoded_tokens >= np.median(chunks.decoded_tokens[chunks.decoded_tokens > 0]) / 2
        tpots_s = chunks.decode_s[enough] / chunks.decoded_tokens[enough]
        speed.tpot_p50_ms, speed.tpot_p95_ms, speed.tpot_p99_ms = _percentiles_ms(tpots_s)
    return speed


def _queue_outlasts_level(rows: Requests) -> bool:
    """If so, those who got through it were the lucky ones."""
    waiting = rows.good & (rows.due_s < rows.start_s) & (rows.answered_s > rows.start_s)
    return bool((waiting & (rows.part_way | (rows.answered_s > rows.end_s))).any())


def _ttft(rows: Requests) -> Point:
    answered = np.flatnonzero(rows.ordinary & rows.inside(rows.first_s))
    ttfts_s = (rows.first_s - rows.due_s)[answered[np.argsort(rows.first_s[answered])]]
    ttft = Point(ttft_mean_ms=_mean(1e3 * ttfts_s), ttft_samples=len(ttfts_s), ttft_drift=intervals.drift(ttfts_s))
    ttft.ttft_mean_ms_lo, ttft.ttft_mean_ms_hi = _interval(ttft.ttft_mean_ms, ttfts_s)
    ttft.ttft_p50_ms, ttft.ttft_p95_ms, ttft.ttft_p99_ms = _percentiles_ms(ttfts_s)
    return ttft


def _e2e(rows: Requests, figures: Point) -> Point:
    """Measured where the window holds enough whole requests. Otherwise E2E = TTFT + (tokens - 1) TPOT."""
    # Of those sent after the oldest unfinished request, only the short ones are done: leave them all out.
    sent_inside = rows.ordinary & rows.inside(rows.due_s)
    oldest_unfinished_s = rows.due_s[sent_inside & ~rows.ok].min(initial=np.inf)
    whole_s = (rows.ended_s - rows.due_s)[sent_inside & (rows.due_s < oldest_unfinished_s)]
    e2e = Point(e2e_samples=len(whole_s), latency_basis="derived")
    enough = np.clip(rows.mean_open(rows.ended_s), FEWEST_WHOLE_REQUESTS, ENOUGH_WHOLE_REQUESTS)
    later_tokens = (figures.output_tokens or np.nan) - 1
    if len(whole_s) >= enough or (len(whole_s) and len(whole_s) == (rows.good & rows.overlaps).sum()):
        e2e.latency_basis, e2e.e2e_mean_ms = "measured", _mean(1e3 * whole_s)
        e2e.e2e_p50_ms, e2e.e2e_p95_ms, e2e.e2e_p99_ms = _percentiles_ms(whole_s)
    elif figures.ttft_mean_ms is not None and later_tokens >= 0 and (figures.tpot_mean_ms or not later_tokens):
        e2e.e2e_mean_ms = figures.ttft_mean_ms + later_tokens * (figures.tpot_mean_ms or 0)
    return e2e


def _waits_by_littles_law(rows: Requests, figures: Point) -> Point:
    """A mean wait is the mean number waiting over the throughput, so it is at least as uncertain as that."""
    assert figures.req_s and figures.output_tok_s and figures.output_tok_s_hi
    waits = Point(latency_basis="little")
    half_width = max(figures.output_tok_s_hi / figures.output_tok_s - 1, NARROWEST_BY_LITTLES_LAW)
    if half_width < 1:
        waits.ttft_mean_ms = ttft_ms = 1e3 * rows.mean_open(rows.answered_s, rows.good) / figures.req_s
        waits.ttft_mean_ms_lo, waits.ttft_mean_ms_hi = ttft_ms / (1 + half_width), ttft_ms / (1 - half_width)
        waits.e2e_mean_ms = 1e3 * rows.mean_open(rows.ended_s, rows.good) / figures.req_s
    return waits


def _goodput(rows: Requests, chunks: ChunkTotals, figures: Point, workload: Workload) -> float | None:
    """Successful requests a second that met the targets."""
    if not workload.has_target or figures.req_s is None:
        return None
    ttft_target_s, tpot_target_s = ((ms or np.inf) / 1e3 for ms in (workload.ttft_target_ms, workload.tpot_target_ms))
    with np.errstate(invalid="ignore"):
        too_slow = chunks.decode_s / chunks.decoded_tokens > tpot_target_s
    if figures.latency_basis == "little":
        too_late, judged = (figures.ttft_mean_ms or np.inf) > 1e3 * ttft_target_s, chunks.tokens > 0
    else:
        too_late = ~rows.part_way & (rows.answered_s - rows.due_s > ttft_target_s)
        timed = ~rows.part_way & (rows.inside(rows.first_s) | (too_late & (rows.answered_s >= rows.end_s)))
        judged = rows.good & rows.overlaps & (timed if workload.ttft_target_ms else chunks.tokens > 0)
    if not judged.any():
        return None if figures.req_s else 0.0
    return float(figures.req_s * (~(too_late | too_slow))[judged].mean())


def _pauses(rows: Requests, chunks: ChunkTotals, prompt_token_s: float, may_be_cached: bool) -> Point:
    idle_ttft_s = np.nan_to_num(np.fmin.reduce((rows.first_s - rows.due_s)[rows.good], initial=np.nan))
    heard_s = np.concatenate([[rows.start_s], rows.start_s + np.flatnonzero(chunks.heard) * HEARD_SLOT_S, [rows.end_s]])
    usual_s = max(SHORTEST_PAUSE_S, PAUSE_OVER_USUAL_GAP * (chunks.gap_percentile_s(50) or 0))
    asked = rows.column("asked_input_tokens")
    prompts = np.where(asked > 0, asked, np.nan_to_num(rows.column("input_tokens")))
    prompts = np.where(prompts > 0, prompts, prompts.max(initial=0))
    # The server did read this many in the window, so a prompt cannot take longer than its share of it.
    read_tokens = np.nan_to_num(prompts - rows.column("cached_tokens")) if may_be_cached else prompts
    busy_token_s = min(prompt_token_s, rows.duration_s / max(1, read_tokens[rows.inside(rows.first_s)].sum()))
    pauses_s = []
    for silence in np.flatnonzero(np.diff(heard_s) > usual_s):
        until_s = heard_s[silence + 1]
        held = (rows.due_s < until_s) & (rows.ended_s >= until_s)
        length_s = until_s - max(heard_s[silence], rows.due_s[held].min(initial=until_s))
        # The step read the prompts that are answered as it ends, or a part of a long one that is not yet.
        unread = held & (rows.answered_s >= until_s)
        read = unread & (rows.first_s < until_s + usual_s / 2)
        longest = prompts[unread].max(initial=0)
        explained_s = busy_token_s * max(prompts[read].sum(), longest) * (1 + longest / ATTENTION_DOUBLES_AT_TOKENS)
        if not (held & ~unread).any():  # nothing was streaming, and even the quickest first token took this long
            explained_s = max(explained_s, idle_ttft_s)
        if length_s > max(usual_s, PAUSE_OVER_PROMPTS * explained_s):
            pauses_s.append(float(length_s))
    return Point(pause_share=sum(pauses_s) / rows.duration_s, longest_pause_ms=1e3 * max(pauses_s, default=0.0))
