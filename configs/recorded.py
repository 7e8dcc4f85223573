"""A request that a user's file spells out, and the JSON lines that prompt files and traces come in."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, cast

from pydantic import Field
from pydantic_core import from_json

from sweepfit.common.errors import InputError
from sweepfit.common.validation import Model, Whole, validated
from sweepfit.configs.conversations import MAX_TOKENS

MAX_MB = 200

Tokens = Annotated[Whole, Field(ge=1, le=MAX_TOKENS)]


class RecordedRequest(NamedTuple):
    """Its values, in this order, are part of a sweep's id."""

    at_s: float = 0.0  # from the trace's first request
    input_tokens: int = 0  # 0 in a prompt file, where only the server can count them
    output_tokens: int | None = None
    blocks: tuple[int, ...] = ()  # requests that begin with the same blocks share a prefix
    prompt: str | list[dict[str, Any]] | None = None  # text or chat messages; a trace has neither
    fields: dict[str, Any] | None = None  # the rest of a prompt file's line. Part of the id only where there are any.


class Record(NamedTuple):
    where: str  # the file, and the line or the item
    value: object


def parse_record(record: Record, model: type[Model]) -> Model:
    try:
        return validated(model, cast(Any, record.value))
    except InputError as error:
        raise InputError(f"{record.where}: {error}") from None


def parse_json_lines(path: Path, text: str, model: type[Model]) -> Iterator[Model]:
    return (parse_record(record, model) for record in _json_lines(path, text))


def json_records(path: Path, text: str) -> Iterator[Record]:
    """JSON lines, one object over many lines, or an array's items."""
    if not re.match(r"\s*(\[|\{\s*\n|\{[^\n]*[,\[]\s*\n)", text):
        return _json_lines(path, text)
    try:
        document = json.loads(text)  # which allows half a character, as scraped chats have
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. Give one document, or one object to a line.") from None
    if not document:
        raise InputError(f"{path} is empty. Give at least one request.")
    if isinstance(document, list):
        return (Record(f"{path}, item {number}", item) for number, item in enumerate(document, 1))
    return iter([Record(str(path), document)])


def _json_lines(path: Path, text: str) -> Iterator[Record]:
    if not re.search(r"[^\s\ufeff]", text):
        raise InputError(f"{path} is empty. Give one JSON object to a line.")
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):
            try:
                yield Record(f"{path}, line {number}", from_json(line))
            except ValueError:  # also for half a character, or nesting too deep to be sent
                raise InputError(f"{path}, line {number}: not a JSON object. Give one to a line.") from None
