"""A command's options are one record. Its Python keywords, its flags and its form's fields are derived from that."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from sweepfit.common.validation import validated


@dataclass(frozen=True)
class Option:
    """Marks a field as a flag, which is named after it. A field with no mark is a Python keyword alone."""

    help: str
    flag: str | None = None  # where its name is not the field's
    repeats: bool = False  # each use adds to a list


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
