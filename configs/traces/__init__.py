"""A production trace: when each request came, how long its prompt and its answer were, and what prompts share."""

from collections.abc import Hashable
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from sweepfit.common.errors import InputError
from sweepfit.common.files import MB, read_text
from sweepfit.common.options import Option, Options
from sweepfit.common.validation import ANY_CASE, Whole
from sweepfit.common.values import is_file
from sweepfit.configs.recorded import RecordedRequest
from sweepfit.configs.traces.csv_formats import read_csv
from sweepfit.configs.traces.json_formats import read_json
from sweepfit.configs.traces.records import HOW_TO_CUT, MAX_MB, MAX_REQUESTS, Line, Reading, Trace, Turn, trace_rate
from sweepfit.configs.traces.units import ticks_per_s

__all__ = ["Trace", "TraceOptions", "Turn", "read_trace", "trace_rate"]

_KEPT_MB = 50
_JSON = (".json", ".jsonl")
TimeUnit = Annotated[Literal["s", "ms", "us", "ns"], ANY_CASE]
BlockTokens = Annotated[Whole, Field(ge=1, le=65_536)]


class TraceOptions(Options):
    trace: Annotated[Path | None, Option("Azure, BurstGPT, Mooncake, Bailian, WEKA, TraceLab or ShareGPT.")] = None
    trace_time_unit: Annotated[TimeUnit | None, Option("Of its timestamps: s, ms, us or ns. [inferred]")] = None
    trace_block_tokens: Annotated[BlockTokens | None, Option("Tokens in each of its hash_ids. [inferred]")] = None

    def read_trace(self) -> Trace | None:
        if self.trace:
            asked = self.trace, self.trace_time_unit, self.trace_block_tokens
            if is_file(self.trace) and self.trace.stat().st_size <= _KEPT_MB * MB:
                return _kept(*asked, read_text(self.trace, MAX_MB))
            return read_trace(*asked)
        if self.trace_time_unit or self.trace_block_tokens:
            raise InputError("trace_time_unit and trace_block_tokens describe a trace. Give one.", "trace")
        return None


def read_trace(path: Path, time_unit: str | None = None, block_tokens: int | None = None) -> Trace:
    """From a file, or a folder of JSON files. What is not given is inferred, and the notes say how."""
    reading = _read(path, block_tokens)
    lines = reading.lines
    if not lines:
        raise InputError(f"{path} has no request that was answered. Give a trace with at least one.", "trace")
    if time_unit and not reading.time_unit:
        raise InputError(f"{reading.format}'s format fixes its times. Leave out trace_time_unit.", "trace_time_unit")
    if block_tokens and not reading.block_tokens:
        raise InputError(f"{path} has no block ids. Leave out trace_block_tokens.", "trace_block_tokens")
    lines.sort(key=itemgetter(0))
    ticks = ticks_per_s(path, reading, time_unit)
    if not reading.block_tokens:
        reading.notes.append("It does not say what its prompts share, so they are taken to share nothing.")
    start_s = lines[0][0] / ticks
    requests = (RecordedRequest(line[0] / ticks - start_s, line[1] or 1, line[2] or 1, line[3]) for line in lines)
    return Trace(requests, _turns(lines, ticks) if any(line[4] is not None for line in lines) else [], reading)


@lru_cache(maxsize=1)
def _kept(path: Path, time_unit: str | None, block_tokens: int | None, text: str) -> Trace:
    """The calculator asks about one trace at each keystroke. `text` is there so that a changed file is read anew."""
    return read_trace(path, time_unit, block_tokens)


def _read(path: Path, block_tokens: int | None) -> Reading:
    folder = path.is_dir()
    files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in _JSON) if folder else [path]
    if not files:
        raise InputError(f"{path} holds no .json or .jsonl file. Give a trace, or a folder of WEKA's.", "trace")
    if sum(file.stat().st_size for file in files if file.is_file()) > MAX_MB * MB:
        raise InputError(f"{path} is over the limit of {MAX_MB:,} MB for a trace. {HOW_TO_CUT}", "trace")
    if folder:
        return read_json(((file, read_text(file, MAX_MB)) for file in files), block_tokens, folder)
    text = read_text(path, MAX_MB)
    is_json = path.suffix.lower() in _JSON or text[:1000].lstrip().startswith(("{", "["))
    if text.count('"timestamp"' if is_json else "\n") > MAX_REQUESTS + 1:
        raise InputError(f"{path} is over the limit of {MAX_REQUESTS:,} requests. {HOW_TO_CUT}", "trace")
    return read_json([(path, text)], block_tokens) if is_json else read_csv(path, text)


def _turns(lines: list[Line], ticks: float) -> list[Turn]:
    turns = []
    latest: dict[Hashable, tuple[int, int, float]] = {}  # a conversation's number, its turns so far, its answer's end
    conversations = 0
    for stamp, _, _, _, key, answer_s, pause_s in lines:
        at_s = stamp / ticks
        number, turn, ended_s = latest.get(key) or (conversations, 0, at_s)
        conversations += not turn
        turns.append(Turn(number, turn + 1, pause_s if turn and pause_s is not None else max(at_s - ended_s, 0.0)))
        if key is not None:
            latest[key] = number, turn + 1, at_s + answer_s
    return turns
