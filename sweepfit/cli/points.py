"""Audited points for people: a table for each sweep, its flags, and its verdict."""

from collections import defaultdict
from collections.abc import Sequence

from sweepfit.cli.output import SOME_POINTS_INVALID, Format, print_data, print_line, print_table
from sweepfit.cli.production import print_overview
from sweepfit.results.cliff import past_cliff
from sweepfit.results.gate import thin_percentiles
from sweepfit.results.point import Point
from sweepfit.results.production.overview import faulty, overviews
from sweepfit.results.sweeps import Summary, describe_load, is_conversation, load_in_words, load_of, summary, sweeps

# A heading, and the column. One that no point of the sweep has is left out.
_COLUMNS = {
    "tok/s": "output_tok_s",
    "+/- %": "margin",
    "tok/s/request": "request_tok_s",
    "req/s": "req_s",
    "goodput": "goodput_req_s",
    "cached %": "cached",
    "TTFT ms": "ttft_mean_ms",
    "TTFT P50": "ttft_p50_ms",
    "TTFT P99": "ttft_p99_ms",
    "TPOT ms": "tpot_mean_ms",
    "TPOT P50": "tpot_p50_ms",
    "E2E ms": "e2e_mean_ms",
    "E2E P50": "e2e_p50_ms",
    "failed": "failed",
}
_BASES = {
    "derived": "E2E is derived from TTFT and TPOT, as too few whole requests fit the window",
    "little": "TTFT and E2E come from Little's law, as the queue outlasts the window",
}
_EXAMPLES = 3
_MOST_TABLES = 20  # with more sweeps, each gets a line


class _Marked(float):
    """A figure that is printed with a star."""

    def __format__(self, spec: str) -> str:
        return f"*{super().__format__(spec)}"


def print_points(points: Sequence[Point], format: Format) -> None:
    if print_data(points, format):
        return
    for overview in overviews(points):
        print_overview(overview)
    points = [point for point in points if not point.from_production]
    found, explained = sweeps(points), set[object]()
    if len(found) > _MOST_TABLES:
        _print_sweeps(found)
        found = [sweep for sweep in found if not all(point.valid for point in sweep)]
    for sweep in found:
        sweep.sort(key=load_of)
        about = summary(sweep)
        print_line(about.title)
        _print_levels(sweep, about)
        _print_flags(sweep, explained)
        for line in filter(None, [_outgrown(sweep), _cliff(sweep), _verdict(about)]):
            print_line(line)
        print_line()
    if points:
        print_line(f"{sum(bool(point.valid) for point in points):,} of {len(points):,} points are valid.")


def exit_status(points: Sequence[Point]) -> int:
    invalid = any(not (point.valid or point.from_production) for point in points)
    return SOME_POINTS_INVALID if invalid or faulty([point for point in points if point.from_production]) else 0


def _print_sweeps(found: Sequence[Sequence[Point]]) -> None:
    rows = []
    for sweep in found:
        about, codes = summary(sweep), sorted({flag.code for point in sweep for flag in point.flags or ()})
        trusted = about.highest_trusted and load_in_words(about.highest_trusted, about.load_unit)
        rows.append([about.title, about.points, about.invalid, about.knee, trusted, ", ".join(codes)])
    print_table(["sweep", "points", "invalid", "knee", "highest trusted", "flags"], rows)
    print_line("Only sweeps with an invalid point are shown in full. --format csv has every point and flag.\n")


def _print_levels(sweep: Sequence[Point], about: Summary) -> None:
    cells = [point.known() | {"margin": _margin_percent(point), "cached": _hit_percent(point)} for point in sweep]
    known = {column for row in cells for column, value in row.items() if value is not None}
    thin = [(row, name) for point, row in zip(sweep, cells, strict=True) for name in thin_percentiles(point)]
    # A median stands in where there is no mean.
    shown = {
        heading: column
        for heading, column in _COLUMNS.items()
        if column in known and not ("_p50_" in column and column.replace("_p50_", "_mean_") in known)
    }
    marked = [(row, column) for row, column in thin if column in shown.values()]
    for row, column in marked:
        row[column] = _Marked(row[column] or 0)
    rows = [
        [load_of(point) or None, *map(row.get, shown.values()), _status(point)]
        for point, row in zip(sweep, cells, strict=True)
    ]
    print_table(["users" if about.load_unit == "users" else "rate", *shown, "audit"], rows)
    if marked:
        print_line("* Too few requests to reach this percentile: it is about the slowest one seen.")
    for basis, words in _BASES.items():
        if loads := [describe_load(p) for p in sweep if p.latency_basis == basis and p.e2e_mean_ms]:
            print_line(f"At {', '.join(dict.fromkeys(loads))}: {words}.")


def _margin_percent(point: Point) -> int | None:
    """Half the 95% interval of the throughput."""
    mean, high = point.output_tok_s, point.output_tok_s_hi
    return max(1, round(100 * (high / mean - 1))) if mean and high else None


def _hit_percent(point: Point) -> int | None:
    """Where it is a result, and not a setting."""
    hit = point.cache_hit_measured
    return round(100 * hit) if hit is not None and (is_conversation(point) or point.prompt_source == "trace") else None


def _outgrown(sweep: Sequence[Point]) -> str | None:
    counts = [f"{point.outgrew_context:,} at {describe_load(point)}" for point in sweep if point.outgrew_context]
    limit = f" of {sweep[0].max_model_len:,} tokens" if sweep[0].max_model_len else ""
    return f"Conversations ended before they outgrew the context{limit}: {', '.join(counts)}." if counts else None


def _cliff(sweep: Sequence[Point]) -> str | None:
    """Of points in order of load."""
    if not (fallen := past_cliff(sweep)):
        return None
    known = [point for point in sweep if point.cache_hit_measured is not None and load_of(point) < load_of(fallen[0])]
    ends = [f"{describe_load(point)} ({_hit_percent(point)}% cached)" for point in [*known[-1:], fallen[0]]]
    where = f"between {' and '.join(ends)}" if known else f"below {ends[0]}"
    return f"The cache's cliff lies {where}: past it, over a tenth of the histories is evicted and read again."


def _status(point: Point) -> str:
    codes = ", ".join(flag.code for flag in point.flags or ())
    return ("ok" if point.valid else "INVALID") + (f": {codes}" if codes else "")


def _print_flags(sweep: Sequence[Point], explained: set[object]) -> None:
    """Each cause once, under the first evidence for it."""
    seen = defaultdict(list)
    for point in sweep:
        for flag in point.flags or ():
            key = flag.severity, flag.code, flag.cause, flag.advice
            seen[key].append(f"at {describe_load(point)}: {flag.evidence}")
    for (severity, code, cause, advice), evidence in sorted(seen.items()):
        shown = evidence if severity == "error" else evidence[:_EXAMPLES]
        more = f" (and {len(evidence) - len(shown)} more)" if len(shown) < len(evidence) else ""
        print_line("\n".join(f"{severity} {code} {' '.join(line.split())}" for line in shown) + more)
        if (cause, advice) not in explained:
            print_line(f"  likely cause: {cause}\n  try: {advice}")
        explained.add((cause, advice))


def _verdict(about: Summary) -> str:
    knee = ""
    if about.knee:
        knee = f"Throughput reaches a plateau: the knee is at {load_in_words(about.knee, about.load_unit)}. "
    if about.highest_trusted:
        return f"{knee}Highest trusted level: {load_in_words(about.highest_trusted, about.load_unit)}."
    return knee + ("No level can be trusted." if about.invalid else "No point is invalid.")
