"""Values that a user types: numbers such as 8K or 70%, and names with `name,field=value` edits.

validation.py makes pydantic types of these parsers. The checks here serve the predictor, which runs without pydantic.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from sweepfit.common.errors import InputError

GB = 10**9
GIB = 2**30
MAX_TEXT = 2000
_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}

# A name or a path, with any edits after commas; or the edits as a mapping, with the name under "base".
Description = str | Path | Mapping[str, Any]


def shown(value: object) -> str:
    """A user's value, short enough for a one-line message."""
    text = "a huge number" if isinstance(value, int) and abs(value) > 10**30 else repr(value)
    return text if len(text) <= 90 else f"{text[:87]}..."


def parse_number(value: object) -> object:
    """Text may end in K, M, B or T. What is no number is left for the caller to refuse."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if "," in text:
        raise ValueError(f"should have no comma, as in 1024, 2.5 or 2.5M, not {shown(value)}")
    with suppress(ValueError):
        if text[-1:] in _SUFFIXES:
            return round(float(text[:-1]) * _SUFFIXES[text[-1]], 6)
        return text if text.isascii() and text.isdigit() else float(text)  # a float would round a long seed
    return value


def parse_whole(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.000", value.strip()):
        raise ValueError(f"should have no point, as {value.strip()} could be ones or thousands")
    number = parse_number(value)
    # 8.2 * 1e9 falls just short of a whole number.
    if isinstance(number, float) and math.isfinite(number) and abs(number - round(number)) <= 1e-3:
        return round(number)
    return number


def parse_share(value: object) -> object:
    with suppress(ValueError):
        if isinstance(value, str) and value.strip().endswith("%"):
            return float(value.strip()[:-1]) / 100
    return parse_number(value)


def number(field: str, value: object, low: float, high: float, hint: str = "") -> float:
    result = _as_float(value, parse_number)
    if not low <= result <= high:
        raise InputError(f"{field} takes a number from {low:g} to {high:g}{hint}, not {shown(value)}.", field)
    return result


def whole(field: str, value: object, low: int, high: int) -> int:
    result = _as_float(value, parse_whole)
    if not (low <= result <= high and result.is_integer()):
        raise InputError(f"{field} takes a whole number from {low:,} to {high:,}, not {shown(value)}.", field)
    return int(result)


def share(field: str, value: object) -> float:
    result = _as_float(value, parse_share)
    if not 0 <= result <= 1:
        raise InputError(f"{field} takes a number from 0 to 1 (0.7 is 70%), not {shown(value)}.", field)
    return result


def choice(field: str, value: object, accepted: Collection[str]) -> str:
    text = str(value).strip().lower()
    if text not in accepted:
        raise InputError(f"{field} takes one of {', '.join(accepted)}, not {shown(value)}.", field)
    return text


def split_edits(field: str, description: Description, accepted: Collection[str]) -> tuple[str, dict[str, Any]]:
    """The name to start from, which may be empty, and the fields to change."""
    if isinstance(description, Path):
        return str(description), {}
    if isinstance(description, Mapping):
        edits = {key: value for key, value in description.items() if value is not None and value != ""}
        base = str(edits.pop("base", ""))
    elif isinstance(description, str) and len(description) <= MAX_TEXT and description.isprintable():
        parts = description.split(",")
        base = ",".join(part for part in parts if "=" not in part)
        edits = {key.strip(): value.strip() for key, _, value in (p.partition("=") for p in parts if "=" in p)}
        if any("/" in key for key in edits):
            return description, {}  # a path with = in it
    else:
        raise InputError(f"{field} takes a name, a path or a mapping of figures, not {shown(description)}.", field)
    for key in edits.keys() - set(accepted):
        raise InputError(f"{field} has no figure {shown(key)}. It takes {', '.join(accepted)}.", field)
    return base.strip(), edits


def is_file(path: Path) -> bool:
    """`Path.is_file` raises on a name that is too long."""
    try:
        return path.is_file()
    except (OSError, ValueError):
        return False


def suggestions(key: str, names: Mapping[str, str], likeliest: Sequence[str] = ()) -> str:
    """A sentence with the names whose keys are nearest to `key`, or nothing."""
    near = [known for known in names if len(key) > 2 and key in known] + get_close_matches(key, names, 6, 0.55)
    found = list(dict.fromkeys(names[known] for known in likeliest or near))[:3]
    return f" Did you mean {' or '.join(found)}?" if found else ""


def _as_float(value: object, parse: Callable[[object], Any]) -> float:
    """NaN for what is not a number, so that every range refuses it."""
    try:
        return float(parse(value))
    except (TypeError, ValueError, OverflowError):
        return math.nan
