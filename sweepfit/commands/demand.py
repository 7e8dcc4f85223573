"""The demand that `size` is asked about: checked as it was typed, or summed up from a trace."""

from bisect import bisect_left
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from sweepfit.common.errors import InputError
from sweepfit.common.values import choice, number, share, whole
from sweepfit.configs.traces import TRACE_BLOCK_TOKENS, read_trace, trace_rate
from sweepfit.predict.sizing.demand import PERIOD_S, Demand

KINDS = ("rate", "concurrency", "tokens_per_day", "tokens_per_month", "trace")
_RANGES = {
    "rate": (1e-6, 1e9),
    "tokens_per_day": (1, 1e18),
    "tokens_per_month": (1, 1e18),
    "input_tokens": (1, 1e7),
    "output_tokens": (1, 1e7),
    "ttft_target_ms": (0.01, 1e9),
    "tpot_target_ms": (0.01, 1e9),
    "peak_to_mean": (1, 1000),
    "tokens_per_gpu_s": (1e-3, 1e9),
}


def read_demand(arguments: Mapping[str, Any]) -> tuple[Demand, list[str]]:
    """From the arguments of `size`, with notes on what was assumed."""
    given = {name: value for name, value in arguments.items() if value is not None}
    kinds = [kind for kind in KINDS if kind in given]
    if len(kinds) != 1:
        raise InputError(f"give exactly one demand: {', '.join(KINDS)}.", kinds[-1] if kinds else "rate")
    kind = kinds[0]
    notes: list[str] = []
    fields: dict[str, Any] = {name: number(name, given[name], *ends) for name, ends in _RANGES.items() if name in given}
    fields["tokens"] = choice("tokens", given.get("tokens", "total"), ("total", "output"))
    fields["utilization"] = share("utilization", given.get("utilization", 1), 0.001)
    fields["spares"] = whole("spares", given.get("spares", 0), 0, 1_000_000)
    if "cache_hit" in given:
        fields["cache_hit"] = share("cache_hit", given["cache_hit"])
    if "percentile" in given:
        fields["percentile"] = int(
            choice("percentile", str(given["percentile"]).removesuffix(".0"), ("50", "95", "99"))
        )
    if kind == "concurrency":
        fields[kind] = whole(kind, given[kind], 1, 10**9)
    if kind == "trace":
        traced, notes = _summarize(Path(given[kind]), "cache_hit" in fields)
        if fields.keys() & {"input_tokens", "output_tokens"}:
            del traced["longest_tokens"]
        kind, fields = "rate", traced | fields
    if kind not in PERIOD_S or fields.keys() & {"input_tokens", "output_tokens"} or fields.get("cache_hit"):
        for name in (name for name in ("input_tokens", "output_tokens") if name not in fields):
            raise InputError(f"{name} is needed too: a request's mean length, from 1 to 10,000,000.", name)
    if kind == "concurrency" and "tokens_per_gpu_s" in fields and "tpot_target_ms" not in fields:
        raise InputError(
            "tpot_target_ms is needed: arithmetic on users must know how fast each is served.", "tpot_target_ms"
        )
    return Demand(kind, fields.pop(kind), **fields), notes


def _summarize(path: Path, hit_is_given: bool) -> tuple[dict[str, float], list[str]]:
    lines = read_trace(path)
    times = [line.at_s for line in lines]
    if not (rate := trace_rate(lines)):
        raise InputError(f"{path} spans no time, so it has no rate. Give requests with different timestamps.", "trace")
    outputs = [line.output_tokens or 1 for line in lines]
    prompt, output = fmean(line.input_tokens for line in lines), fmean(outputs)
    seen: set[int] = set()
    cached = 0
    for line in lines:
        known = next((count for count, block in enumerate(line.blocks) if block not in seen), len(line.blocks))
        cached += min(known * TRACE_BLOCK_TOKENS, line.input_tokens)
        seen.update(line.blocks)
    hit = cached / (prompt * len(lines))
    busiest = max(bisect_left(times, start + 60) - index for index, start in enumerate(times)) / 60 / rate
    notes = [f"The trace has {len(lines):,} requests, {rate:.3g} a second, of {prompt:,.0f} in and {output:,.0f} out."]
    if busiest > 1.05:
        notes.append(f"Its busiest minute is {busiest:.2f} times the mean. Give that as peak_to_mean to size for it.")
    if hit and not hit_is_given:
        notes.append(
            f"Its hit rate, {hit:.0%}, is that of a cache that forgets nothing. Give cache_hit for a real one."
        )
    lengths = {"input_tokens": prompt, "output_tokens": output, "spread": min(1, pstdev(outputs) / output)}
    longest = max(line.input_tokens + tokens for line, tokens in zip(lines, outputs, strict=True))
    return lengths | {"longest_tokens": longest, "rate": rate, "cache_hit": round(hit, 3)}, notes
