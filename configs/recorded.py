"""A request that a user's file spells out, and the JSON lines that prompt files and traces come in."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter

from sweepfit.common.errors import InputError
from sweepfit.common.validation import Model, Whole, validated

MAX_MB = 200
MAX_TOKENS = 10_000_000

Tokens = Annotated[Whole, Field(ge=1, le=MAX_TOKENS)]
_JSON = TypeAdapter[Any](Any)


class RecordedRequest(NamedTuple):
    """Its values, in this order, are part of a sweep's id."""

    at_s: float = 0.0  # from the trace's first request
    input_tokens: int = 0  # 0 in a prompt file, where only the server can count them
    output_tokens: int | None = None
    blocks: tuple[int, ...] = ()  # requests that begin with the same blocks share a prefix
    prompt: str | list[dict[str, Any]] | None = None  # text or chat messages; a trace has neither


def parse_json_lines(path: Path, text: str, model: type[Model]) -> Iterator[Model]:
    if not text.strip():
        raise InputError(f"{path} is empty. Give one JSON object to a line.")
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):
            try:
                yield validated(model, _JSON.validate_json(line))
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
            except ValueError:  # also for half a character, or nesting too deep to be sent
                raise InputError(f"{path}, line {number}: not a JSON object. Give one to a line.") from None
