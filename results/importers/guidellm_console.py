"""GuideLLM's console tables, in the old layout and the new. Its JSON has more digits, and each request."""

import re
from pathlib import Path

from sweepfit.common.tables import column_name
from sweepfit.results.importers.fields import only, set_latency
from sweepfit.results.importers.guidellm import add_data_settings, counted_run
from sweepfit.results.importers.run import Run

_STRATEGY = re.compile(r"(synchronous|throughput|concurrent|constant|poisson|trace)(?:@([\d.]+))?")
_OLD_ROW = re.compile(_STRATEGY.pattern + r"((?:\|[\d.:]+){16,18})")
_OLD_HEADING = "Benchmark|PerSecond|Concurrency|mean|mean|" + "|".join(["mean|median|p99"] * 4)


def read_old(path: Path, text: str) -> list[Run]:
    # The terminal wraps the rows at any space.
    info, _, stats = "".join(text.split()).partition("BenchmarksStats:")
    if _OLD_HEADING not in stats:
        raise KeyError("table of statistics in a known layout")
    runs = []
    for (strategy, level, counts), (*_, speeds) in zip(_OLD_ROW.findall(info), _OLD_ROW.findall(stats), strict=True):
        duration, done, unfinished, failed, prompt, _, _, output, *_ = map(float, counts.split("|")[3:])
        rate, in_flight, tokens, _, *times = map(float, speeds.split("|")[1:])
        run = counted_run(strategy, float(level or 0) or None, done, unfinished, failed)
        point = run.point
        point.model, point.input_tokens, point.output_tokens = only(r"backend_model='([^']+)'", info), prompt, output
        point.duration_s, point.mean_in_flight, point.req_s, point.output_tok_s = duration, in_flight, rate, tokens
        for index, (name, unit) in enumerate((("e2e", "s"), ("ttft", "ms"), ("tpot", "ms"))):
            if unit == "ms" or "ReqLatency(sec)" in stats:
                values = dict(zip(("mean", "median", "p99"), times[3 * index :], strict=False))
                set_latency(point, name, values, unit=unit)
        add_data_settings(run, info)
        runs.append(run)
    return runs


def read_new(path: Path, text: str) -> list[Run]:
    summary, times, speeds = (
        _table(text, title) for title in ("Run Summary Info", "Request Latency Statistics", "Server Throughput Stat")
    )
    runs = []
    for (name, totals), (_, time), (_, speed) in zip(summary, times, speeds, strict=True):
        strategy, level = _STRATEGY.findall(name)[0]
        done, unfinished, failed = (totals[f"requests_{kind}_tot"] for kind in ("comp", "inc", "err"))
        runs.append(counted_run(strategy, float(level or 0) or None, done, unfinished, failed))
        point = runs[-1].point
        # With one decimal, its requests a second and its E2E in seconds are too coarse to keep.
        point.duration_s, point.output_tok_s = totals["timings_dur_sec"], speed["output_tokens_per_sec_mean"]
        point.input_tokens = totals["input_tokens_comp_tot"] / (done or 1)
        point.output_tokens = totals["output_tokens_comp_tot"] / (done or 1)
        set_latency(point, "ttft", time, "ttft_ms_{}")
        set_latency(point, "tpot", time, "itl_ms_{}")
    return runs


def _table(text: str, title: str) -> list[tuple[str, dict[str, float]]]:
    """Each row's strategy, and its figures by their three headings. A heading spans as many columns as it has bars."""
    if title not in text:
        raise KeyError(title)
    lines = [line.strip() for line in text.partition(title)[2].partition("\n\n")[0].splitlines()]
    rows = [
        [cell.strip() for cell, bars in re.findall(r"([^|]+)(\|+)", line) for _ in bars]
        for line in lines
        if line.startswith("| ")
    ]
    names = [column_name(" ".join(parts)).replace("mdn", "p50") for parts in zip(*rows[:3], strict=True)]
    return [
        (
            row[0],
            {
                name: float(found[0])
                for name, cell in zip(names, row, strict=True)
                if (found := re.match(r"[\d.]+", cell))
            },
        )
        for row in rows[3:]
    ]
