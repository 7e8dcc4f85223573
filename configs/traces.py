"""A production trace: when each request came, and how long its prompt and its answer were."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field

from sweepfit.common.files import read_text
from sweepfit.common.tables import Row, read_rows
from sweepfit.configs.recorded import MAX_MB, MAX_TOKENS, RecordedRequest, Tokens, parse_json_lines

TRACE_BLOCK_TOKENS = 512  # what one of Mooncake's hash_ids stands for
_AZURE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")


class _MooncakeLine(BaseModel):
    timestamp: float = Field(ge=0, lt=1e15, strict=True, allow_inf_nan=False)  # ms
    input_length: Tokens
    output_length: Tokens
    hash_ids: Annotated[list[Annotated[int, Field(ge=0, strict=True)]], BeforeValidator(lambda ids: ids or [])] = []


def read_trace(path: Path) -> list[RecordedRequest]:
    """Azure's CSV or Mooncake's JSON lines, in order of time, from 0."""
    text = read_text(path, MAX_MB)
    if path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith("{"):
        trace = [_mooncake_request(line) for line in parse_json_lines(path, text, _MooncakeLine)]
    else:
        trace = [_azure_request(row) for row in read_rows(path, _AZURE_COLUMNS)]
    trace.sort(key=lambda request: request.at_s)
    return [request._replace(at_s=request.at_s - trace[0].at_s) for request in trace]


def trace_rate(trace: list[RecordedRequest]) -> float:
    """Requests a second, or 0 if all come at once."""
    return (len(trace) - 1) / trace[-1].at_s if trace[-1].at_s else 0.0


def _azure_request(row: Row) -> RecordedRequest:
    prompt, output = (row.integer(name, 0, MAX_TOKENS) for name in _AZURE_COLUMNS[1:])
    if prompt is None or output is None:
        raise row.error("a trace needs TIMESTAMP, ContextTokens and GeneratedTokens in every row.")
    stamp = row.text("timestamp") or ""
    try:
        # Digits alone would pass for a date.
        at = datetime.fromisoformat(stamp if "-" in stamp else "")
    except ValueError:
        raise row.error(f"TIMESTAMP is {stamp[:40]!r}. Write it as 2023-11-16 18:17:03.979.") from None
    return RecordedRequest(at.replace(tzinfo=at.tzinfo or UTC).timestamp(), max(prompt, 1), max(output, 1))


def _mooncake_request(line: _MooncakeLine) -> RecordedRequest:
    blocks = line.hash_ids[: line.input_length // TRACE_BLOCK_TOKENS + 1]
    return RecordedRequest(line.timestamp / 1e3, line.input_length, line.output_length, tuple(blocks))
