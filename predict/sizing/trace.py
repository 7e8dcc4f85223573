"""The demand that a trace of requests amounts to."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, pstdev
from typing import TYPE_CHECKING

from sweepfit.predict.load import Spread
from sweepfit.predict.sizing.demand import Demand

if TYPE_CHECKING:  # reading a trace takes pydantic, which the predictor does without
    from sweepfit.configs.recorded import RecordedRequest


def trace_demand(
    lines: "Sequence[RecordedRequest]", rate: float, block_tokens: int, hit_is_given: bool
) -> tuple[Demand, list[str]]:
    """With notes on what was found."""
    times, outputs = [line.at_s for line in lines], [line.output_tokens or 1 for line in lines]
    prompt, output = fmean(line.input_tokens for line in lines), fmean(outputs)
    seen: set[int] = set()
    cached = 0
    for line in lines:
        known = next((count for count, block in enumerate(line.blocks) if block not in seen), len(line.blocks))
        cached += min(known * block_tokens, line.input_tokens)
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
    spread = min(1, pstdev(outputs) / output)
    input_spread = min(1, pstdev(line.input_tokens for line in lines) / prompt)
    longest = max(line.input_tokens + tokens for line, tokens in zip(lines, outputs, strict=True))
    demand = Demand("rate", rate, prompt, output, cache_hit=round(hit, 3), longest_tokens=longest)
    return replace(demand, spread=Spread(input_spread, spread)), notes
