"""What a trace's numbers leave unsaid: the unit of its times, and the tokens that a block id stands for."""

from pathlib import Path

from sweepfit.common.errors import InputError
from sweepfit.configs.traces.records import Reading

TICKS_PER_S = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_EPOCH_S = (1e9, 4e9)  # the years 2001 to 2096
# Requests a second past which a file in Mooncake's format is as likely to be in seconds. Its own times are whole.
_DOUBTFUL_RATE, _DOUBTFUL_RATE_IF_WHOLE = 100, 500
_FEW_REQUESTS = 20  # can be a burst


def ticks_per_s(path: Path, reading: Reading, given: str | None) -> float:
    """Of lines that are in order. Adds a note of what was taken."""
    lines, usual = reading.lines, reading.time_unit
    if not usual:
        return 1.0
    first, last = lines[0][0], lines[-1][0]
    dated = next((unit for unit, ticks in TICKS_PER_S.items() if _EPOCH_S[0] <= first / ticks < _EPOCH_S[1]), None)
    unit = given or dated or usual
    rate = (len(lines) - 1) * TICKS_PER_S[unit] / (last - first) if last > first else 0
    if not (given or dated) and unit == "ms":
        whole = all(line[0] % 1 == 0 for line in lines)
        if (rate >= _DOUBTFUL_RATE_IF_WHOLE and len(lines) > _FEW_REQUESTS) if whole else rate >= _DOUBTFUL_RATE:
            raise InputError(
                f"{path} has {rate:,.0f} requests a second if its timestamps are in ms, as Mooncake's are, and "
                f"{rate / 1e3:.3g} if they are in seconds. Give --trace-time-unit ms or --trace-time-unit s.",
                "trace_time_unit",
            )
    why = "as given" if given else "since 1970, by their size" if dated else f"as {reading.format}'s are"
    reading.notes.insert(
        0,
        f"Timestamps are read in {unit}, {why}"
        + (f": {rate:,.4g} requests a second." if rate else ".")
        + ("" if given else " If not, give --trace-time-unit."),
    )
    return TICKS_PER_S[unit]


def infer_block_tokens(sizes: list[tuple[int, int]], usual: int) -> tuple[int, str]:
    """From each prompt's tokens and its count of ids, with a note. A prompt's last, partial block may have no id."""
    sizes = sizes[:: len(sizes) // 2000 + 1]

    def fits(block: int) -> bool:
        return sum(abs(tokens / block - ids) < 1 for tokens, ids in sizes) >= 0.9 * len(sizes)

    tokens, ids = max(sizes)
    fitting = [*filter(fits, (2**power for power in range(14)))] or [*filter(fits, [max(round(tokens / ids), 1)])]
    if len({ids for _, ids in sizes}) == 1:  # the same few ids on every prompt may stand for its start alone
        fitting = [block for block in fitting if block <= usual]
    block = min(fitting, key=lambda block: abs(block - usual), default=usual)
    if len(fitting) == 1:
        return block, f"Each hash id is {block} tokens, by their count against the lengths."
    doubt = f"sizes from {fitting[0]} to {fitting[-1]} fit" if fitting else "their count does not match"
    return (
        block,
        f"Each hash id is taken as {block} tokens, but {doubt} the lengths. Give --trace-block-tokens.",
    )
