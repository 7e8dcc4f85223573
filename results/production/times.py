"""Lengths of time and moments, as people type them."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

from pydantic import BeforeValidator, Field

_UNIT_S = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_PART = r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdw]|$)"


def _seconds(value: object) -> float:
    if not re.fullmatch(f"({_PART})+", text := str(value).strip()):
        raise ValueError("should be a length of time, such as 90s, 30m, 12h or 7d")
    return sum(float(number) * _UNIT_S[unit] for number, unit in re.findall(_PART, text))


def _unix_s(value: object) -> float:
    with suppress(ValueError):
        date = datetime.fromisoformat(str(value).strip())
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    if re.fullmatch(r"1[0-9]{9}(\.[0-9]*)?", str(value)):
        return float(str(value))
    with suppress(ValueError):
        if str(value).strip()[-1:].isalpha():
            return time.time() - _seconds(value)
    raise ValueError("should be a time ago, such as 12h or 7d, or a date such as 2026-12-01T09:00, in UTC")


Duration = Annotated[float, Field(ge=1, le=1e9), BeforeValidator(_seconds)]
WindowLength = Annotated[float, Field(ge=2, le=86_400), BeforeValidator(_seconds)]
Moment = Annotated[float, BeforeValidator(_unix_s)]
