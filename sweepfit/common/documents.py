"""YAML and JSON files, read into pydantic models, with errors that name the line."""

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from sweepfit.common.errors import InputError
from sweepfit.common.files import read_text

MAX_DEPTH = 30
MAX_VALUES = 100_000  # with every alias written out

Model = TypeVar("Model", bound=BaseModel)
Location = Sequence[int | str]

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?")
_SURROGATES = re.compile(r"(?<!\\)\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})")
# What comes along when a file is copied from a web page or a chat.
_PASTED = {"```": "Remove the ``` lines", "\xa0": "Replace its non-breaking spaces with plain ones"}
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def load_document(path: str | Path, model: type[Model], limit_mb: float = 1) -> Model:
    document = Document(Path(path), limit_mb)
    return document.validate(model, document.data)


class Document:
    """A file's values, and the line of each."""

    def __init__(self, path: Path, limit_mb: float = 1) -> None:
        self.path = path
        self._lines: dict[tuple[int | str, ...], int] = {}
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = 0
        self.data = self._parse(read_text(path, limit_mb))

    def error(self, where: Location, problem: str) -> InputError:
        """An error at the value that these keys and indexes lead to, or as near to it as the file goes."""
        found: tuple[int | str, ...] = ()
        for step in where:
            if (*found, step) in self._lines:
                found = (*found, step)
        return self._error_at(self._lines.get(found, 1), problem)

    def validate(self, model: type[Model], data: Any, where: Location = ()) -> Model:
        try:
            return model.model_validate(data)
        except ValidationError as error:
            location, problem = explain(error, model)
            raise self.error([*where, *location], problem) from None

    def _error_at(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {problem.rstrip('.')}{'.' * (not problem.endswith('?'))}")

    def _parse(self, text: str) -> Any:
        if text.lstrip().startswith(("{", "[")):
            # JSON may be indented with tabs, and spells an emoji as two escapes. YAML allows neither.
            text = _SURROGATES.sub(lambda pair: json.loads(f'"{pair[0]}"'), text).replace("\t", " ")
        events = (
            event
            for event in yaml.parse(text, Loader=_PARSER)
            if isinstance(event, yaml.NodeEvent | yaml.CollectionEndEvent)
        )
        try:
            first = next(events, None)
            data = first and self._value(first, events, ())
            if (extra := next(events, None)) and getattr(extra, "value", True):
                raise self._error_at(_line(extra), "a second document starts here. Keep one to a file")
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            start = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
            usual = "Check the brackets, quotes and indentation (spaces, never tabs)"
            advice = next((advice for pasted, advice in _PASTED.items() if pasted in text), usual)
            raise self._error_at(line, f"{error.problem}{start}. {advice}") from None
        except yaml.YAMLError:
            raise InputError(f"{self.path} holds control characters. Save it as plain UTF-8 text.") from None
        if data is None:
            raise InputError(f"{self.path} is empty. Check the path, or fill it in.")
        return data

    def _value(self, event: yaml.Event, events: Iterator[yaml.Event], where: tuple[int | str, ...]) -> Any:
        line, before = self._lines.setdefault(where, _line(event)), self._count
        anchor = getattr(event, "anchor", None) or ""
        value: Any
        if len(where) > MAX_DEPTH:
            raise self._error_at(line, f"values are nested over {MAX_DEPTH} deep. Flatten them")
        if isinstance(event, yaml.AliasEvent):
            if anchor not in self._anchors:
                raise self._error_at(line, f"*{anchor} comes before the end of any &{anchor}. Define it first")
            value, size = self._anchors[anchor]
            self._count += size
        elif isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else _plain(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, events, (*where, index)) for index, item in enumerate(_inside(events))]
        else:
            value = self._mapping(events, where)
        self._count += 1
        if self._count > MAX_VALUES:
            raise self._error_at(line, f"the file is over the limit of {MAX_VALUES:,} values. Shorten it")
        if anchor:
            self._anchors[anchor] = value, self._count - before
        return value

    def _mapping(self, events: Iterator[yaml.Event], where: tuple[int | str, ...]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key in _inside(events):
            if not isinstance(key, yaml.ScalarEvent):
                raise self._error_at(_line(key), "a key must be a plain name. Quote text that starts with { or [")
            if key.value in values:
                raise self._error_at(_line(key), f"{key.value[:60]} is given twice. Keep one")
            self._lines[*where, key.value] = _line(key)
            values[key.value] = self._value(next(events), events, (*where, key.value))
        merged = values.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self.error([*where, "<<"], "<< takes a set of keys and values, such as *defaults")
            values = defaults | values
        return values


def explain(error: ValidationError, model: type[BaseModel]) -> tuple[Location, str]:
    """Where the first fault is, and what it is. It repeats no text of the user's but keys, as that may be a secret."""
    # A misspelt key is also a missing one, and the spelling is the cause.
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    name = next((step[:60] for step in reversed(fault["loc"]) if isinstance(step, str)), "")
    if fault["type"] == "extra_forbidden":
        schema = model.model_json_schema()
        parts = [schema] if len(fault["loc"]) == 1 else schema.get("$defs", {}).values()
        keys = sorted({key for part in parts for key in part.get("properties", ())})
        close = difflib.get_close_matches(name, keys, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(keys)}"
        return fault["loc"], f"unknown key {name!r}. {advice}"
    if fault["type"] == "missing":
        return fault["loc"], f"{name} is missing. Add it"
    problem = fault["msg"].removeprefix("Value error, ").replace("Input should", "should").replace("tuple", "list")
    if fault["type"] in ("model_type", "dict_type"):
        problem = "should be a set of keys and values, as in `key: value`"
    return fault["loc"], f"{name}: {problem}" if name else problem


def _plain(text: str) -> Any:
    """An unquoted value. It is a number only if nothing is lost, so 0.30, 010 and `no` stay text for the model."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _NUMBER.fullmatch(text) and repr(number := json.loads(text)) == text:
        return number
    return text


def _inside(events: Iterator[yaml.Event]) -> Iterator[yaml.Event]:
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        yield event


def _line(event: yaml.Event) -> int:
    return int(event.start_mark.line) + 1 if event.start_mark else 1
