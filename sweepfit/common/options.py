"""A command's options are one record. Its Python keywords, its flags and its form's fields are derived from that."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict

from sweepfit.common.validation import validated


@dataclass(frozen=True)
class Option:
    """Marks a field as a flag, which is named after it. A field with no mark is a Python keyword alone."""

    help: str
    flag: str | None = None  # where its name is not the field's
    repeats: bool = False  # each use adds to a list
    metavar: str | None = None  # what the help calls its value, where its type says too little


@dataclass(frozen=True)
class Argument:
    """Marks a field as positional."""

    help: str
    many: bool = False  # any number on the command line, and one or a list in Python
    starred: bool = False  # in Python, `*paths`


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @classmethod
    def of(cls, **given: Any) -> Self:
        """From values as people type them. None stands for the default."""
        return validated(cls, {name: value for name, value in given.items() if value is not None})

    @classmethod
    def marks(cls) -> dict[str, Option | Argument]:
        fields = cls.model_fields.items()
        return {name: mark for name, field in fields for mark in field.metadata if isinstance(mark, Option | Argument)}

    @classmethod
    def types(cls, name: str) -> set[object]:
        """Those that a field's annotation is made of."""
        return set(_parts(cls.model_fields[name].annotation))


def _parts(annotation: object) -> Iterator[object]:
    yield get_origin(annotation) or annotation
    for part in get_args(annotation):
        if isinstance(part, type) or get_origin(part):
            yield from _parts(part)


def command_line(name: str, given: Mapping[str, object], *paths: object) -> str:
    """The command that gives these flags."""
    words = ["sweepfit", name, *(f"./{path}" if str(path).startswith("-") else str(path) for path in paths)]
    for flag, value in given.items():
        for one in value if isinstance(value, list) else [value] * (value is not None):
            words += [f"--{flag.replace('_', '-')}", str(one)]
    return shlex.join(words)
