"""Requests that a user's file spells out: their own prompts, or a production trace."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from sweepfit.common.errors import InputError
from sweepfit.common.files import read_text
from sweepfit.common.tables import Row, read_rows

MAX_MB = 200
MAX_TOKENS = 10_000_000
MAX_NESTING = 32
TRACE_BLOCK_TOKENS = 512  # what one of Mooncake's hash_ids stands for
_AZURE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")


class Line(NamedTuple):
    at_s: float = 0.0
    input_tokens: int = 0
    output_tokens: int | None = None
    blocks: tuple[int, ...] = ()  # requests that begin with the same blocks share a prefix
    prompt: str | list[dict[str, Any]] | None = None


def read_prompts(path: Path) -> list[Line]:
    """JSON lines, each with a `prompt` or `messages`, and perhaps `output_tokens`."""
    lines = []
    for where, record in _json_lines(path, read_text(path, MAX_MB)):
        prompt = record.get("prompt") or record.get("messages")
        is_chat = isinstance(prompt, list) and all(isinstance(turn, dict) and "role" in turn for turn in prompt)
        if not prompt or not (isinstance(prompt, str) or is_chat):
            raise InputError(f'{where}: no prompt. Give {{"prompt": "text"}} or {{"messages": [{{"role": ...}}]}}.')
        length = next((name for name in ("output_tokens", "max_tokens") if record.get(name) is not None), None)
        lines.append(Line(prompt=prompt, output_tokens=_tokens(where, record, length) if length else None))
    return lines


def read_trace(path: Path) -> list[Line]:
    """Azure's CSV or Mooncake's JSON lines, in order of time, from 0."""
    text = read_text(path, MAX_MB)
    if path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith("{"):
        lines = [_mooncake_line(where, record) for where, record in _json_lines(path, text)]
    else:
        lines = [_azure_line(row) for row in read_rows(path, _AZURE_COLUMNS)]
    lines.sort(key=lambda line: line.at_s)
    return [line._replace(at_s=line.at_s - lines[0].at_s) for line in lines]


def trace_rate(trace: list[Line]) -> float:
    """Requests a second, or 0 if all come at once."""
    return (len(trace) - 1) / trace[-1].at_s if trace[-1].at_s else 0.0


def _azure_line(row: Row) -> Line:
    prompt, output = (row.integer(name, 0, MAX_TOKENS) for name in _AZURE_COLUMNS[1:])
    if prompt is None or output is None:
        raise row.error("a trace needs TIMESTAMP, ContextTokens and GeneratedTokens in every row.")
    stamp = row.text("timestamp") or ""
    try:
        # Digits alone would pass for a date.
        at = datetime.fromisoformat(stamp if "-" in stamp else "")
    except ValueError:
        raise row.error(f"TIMESTAMP is {stamp[:40]!r}. Write it as 2023-11-16 18:17:03.979.") from None
    return Line(at.replace(tzinfo=at.tzinfo or UTC).timestamp(), max(prompt, 1), max(output, 1))


def _mooncake_line(where: str, record: dict[str, Any]) -> Line:
    at_ms, blocks = record.get("timestamp"), record.get("hash_ids") or []
    if isinstance(at_ms, bool) or not isinstance(at_ms, int | float) or not 0 <= at_ms < 1e15:
        raise InputError(f"{where}: timestamp must be a number of milliseconds.")
    if not isinstance(blocks, list) or not all(type(block) is int and block >= 0 for block in blocks):
        raise InputError(f"{where}: hash_ids must be a list of whole numbers, none negative.")
    prompt, output = (_tokens(where, record, name) for name in ("input_length", "output_length"))
    return Line(at_ms / 1e3, prompt, output, tuple(blocks[: prompt // TRACE_BLOCK_TOKENS + 1]))


def _tokens(where: str, record: dict[str, Any], name: str) -> int:
    value = record.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value <= MAX_TOKENS or value % 1:
        raise InputError(f"{where}: {name} must be a whole number from 1 to {MAX_TOKENS:,}.")
    return int(value)


def _json_lines(path: Path, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if not text.strip():
        raise InputError(f"{path} is empty. Give one JSON object to a line.")
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):
            where = f"{path}, line {number}"
            try:
                record = json.loads(line)
                json.dumps(record, ensure_ascii=False).encode()  # half a character cannot be sent
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict) or _is_deeper(record, MAX_NESTING):
                raise InputError(f"{where}: not a JSON object of at most {MAX_NESTING} levels. Give one to a line.")
            yield where, record


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)
