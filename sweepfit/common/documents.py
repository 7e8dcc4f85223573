"""YAML and JSON files, read into pydantic models, with errors that name the line."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from yaml.composer import Composer

from sweepfit.common.errors import InputError
from sweepfit.common.files import read_text
from sweepfit.common.validation import Model, first_fault, refuse_grouped_digits, sentence

MAX_MB = 1
MAX_DEPTH = 30
MAX_VALUES = 100_000  # with every alias written out

Location = Sequence[int | str]  # the keys and indexes that lead to a value

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?")
_SURROGATES = re.compile(r"(?<!\\)\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})")
# What comes along when a file is copied from a web page or a chat.
_PASTED = {"```": "Remove the ``` lines", "\xa0": "Replace its non-breaking spaces with plain ones"}
_TOO_DEEP = f"values are nested over {MAX_DEPTH} deep, or an alias holds itself. Flatten them"
_PARSER: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class _Loader(_PARSER, Composer):  # type: ignore[misc]
    """libyaml's parser, which allows tabs between values. Its composer would overflow the C stack on a deep file."""

    check_node, get_node = Composer.check_node, Composer.get_node

    def __init__(self, text: str) -> None:
        _PARSER.__init__(self, text)
        Composer.__init__(self)

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if not self.check_event(yaml.AliasEvent):
            self.anchors.pop(self.peek_event().anchor, None)  # YAML lets an anchor be defined again
        return super().compose_node(parent, index)


class Document:
    """A file's values, and the line of each."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[tuple[int | str, ...], int] = {}
        root = self._compose(read_text(path, MAX_MB))
        self.data: Any = root and self._value(root, ())
        if self.data is None:
            raise InputError(f"{path} is empty. Check the path, or fill it in.")

    def error(self, where: Location, problem: str) -> InputError:
        """An error at this value, or as near to it as the file goes."""
        found: tuple[int | str, ...] = ()
        for step in where:
            if (*found, step) in self._lines:
                found = (*found, step)
        return self._error_at(self._lines[found], problem)

    def validate(self, model: type[Model], data: object, where: Location = ()) -> Model:
        try:
            return model.model_validate(data)
        except ValidationError as error:
            location, problem = first_fault(error, model)
            raise self.error([*where, *location], problem) from None

    def _error_at(self, line_index: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line_index + 1}: {sentence(problem)}")

    def _compose(self, text: str) -> yaml.Node | None:
        if text.lstrip().startswith(("{", "[")):
            # JSON may be indented with tabs, and spells an emoji as two escapes. YAML allows neither.
            text = _SURROGATES.sub(lambda pair: json.loads(f'"{pair[0]}"'), text).replace("\t", " ")
        try:
            roots = list(yaml.compose_all(text, _Loader))
        except yaml.MarkedYAMLError as error:
            start = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
            usual = "Check the brackets, quotes and indentation (spaces, never tabs)"
            advice = next((advice for pasted, advice in _PASTED.items() if pasted in text), usual)
            line_index = error.problem_mark.line if error.problem_mark else 0
            raise self._error_at(line_index, f"{error.problem}{start}. {advice}") from None
        except yaml.YAMLError:
            raise InputError(f"{self.path} holds control characters. Save it as plain UTF-8 text.") from None
        except RecursionError:
            raise InputError(f"{self.path}: {_TOO_DEEP}.") from None
        for extra in (root for root in roots[1:] if root.value != ""):
            raise self._error_at(extra.start_mark.line, "a second document starts here. Keep one to a file")
        return roots[0] if roots else None

    def _value(self, node: yaml.Node, where: tuple[int | str, ...]) -> object:
        self._lines.setdefault(where, node.start_mark.line)
        if len(where) > MAX_DEPTH:
            raise self.error(where, _TOO_DEEP)
        if len(self._lines) > MAX_VALUES:
            raise self.error(where, f"the file is over the limit of {MAX_VALUES:,} values. Shorten it")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _plain(node.value)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, where)
        try:
            refuse_grouped_digits(_as_typed(node))
        except ValueError as error:
            raise self.error(where, f"this list {error}") from None
        return [self._value(item, (*where, index)) for index, item in enumerate(node.value)]

    def _mapping(self, node: yaml.MappingNode, where: tuple[int | str, ...]) -> dict[str, object]:
        values: dict[str, object] = {}
        for key, value in node.value:
            line_index = key.start_mark.line
            if not isinstance(key, yaml.ScalarNode):
                raise self._error_at(line_index, "a key must be a plain name. Quote text that starts with { or [")
            if key.value in values:
                raise self._error_at(line_index, f"{key.value[:60]} is given twice. Keep one")
            if node.flow_style and key.value.isdigit() and not key.style and value.value == "":  # as in {tokens: 1,024}
                raise self._error_at(line_index, "a comma ends a value. Write 1024 for 1,024, and a list in [brackets]")
            self._lines[*where, key.value] = line_index
            values[key.value] = self._value(value, (*where, key.value))
        merged = values.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self.error([*where, "<<"], "<< takes a set of keys and values, such as *defaults")
            values = defaults | values
        return values


def _plain(text: str) -> object:
    """An unquoted value. It is a number only if nothing is lost, so 0.30, 010 and `no` stay text for the model."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _NUMBER.fullmatch(text) and repr(number := json.loads(text)) == text:
        return number
    return text


def _as_typed(sequence: Any) -> str:
    """A bracketed list of numbers with its spacing, which alone tells [8,192, 16,384] from four items."""
    items = sequence.value
    if not (items and sequence.flow_style and all(item.id == "scalar" and item.value[:1].isdigit() for item in items)):
        return ""
    text: str = items[0].value
    for before, item in pairwise(items):
        spaced = item.start_mark.column > before.end_mark.column + 1
        text += (", " if spaced else ",") + item.value
    return text
