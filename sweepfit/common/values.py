"""Names that a user types, with their `name,field=value` edits, and how a message repeats or corrects them."""

import math
from collections.abc import Collection, Mapping, Sequence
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


# TRANSITION
def number(field: str, value: object, low: float, high: float, hint: str = "") -> float:
    """A number from `low` to `high`. Text may end in K, M, B or T."""
    result = _float(value)
    if not low <= result <= high:
        hint = hint or " (such as 2.5M or 1T, with no commas)" * ("," in shown(value))
        raise InputError(f"{field} takes a number from {low:g} to {high:g}{hint}, not {shown(value)}.", field)
    return result


# TRANSITION
def whole(field: str, value: object, low: int, high: int) -> int:
    result = _float(value)
    if not low <= result <= high or abs(result - round(result)) > 1e-3:
        raise InputError(f"{field} takes a whole number from {low:,} to {high:,}, not {shown(value)}.", field)
    return round(result)


# TRANSITION
def share(field: str, value: object, low: float = 0.0) -> float:
    result = _float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else _float(value)
    if not low <= result <= 1:
        raise InputError(f"{field} takes a number from {low:g} to 1 (0.7 is 70%), not {shown(value)}.", field)
    return result


# TRANSITION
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


# TRANSITION
def _float(value: object) -> float:
    """NaN for what is not a number, so that every range refuses it."""
    if isinstance(value, bool):
        return math.nan
    scale = 1.0
    if isinstance(value, str) and (suffix := value.strip()[-1:].lower()) in _SUFFIXES:
        value, scale = value.strip()[:-1], _SUFFIXES[suffix]
    try:
        return float(value) * scale  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return math.nan
