"""What the importers share."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sweepfit.common.errors import InputError
from sweepfit.common.files import read_text
from sweepfit.results.headings import MS_PER, STATISTICS
from sweepfit.results.point import Point

MAX_MB = 500
_SPACE = re.compile(r"\s*")


class UnknownFormat(InputError):
    """The file holds no results that we can recognise. In a folder, it is passed over."""


def read_records(text: str) -> list[Any]:
    """The records of a JSON document, of a list, or of JSON Lines."""
    records, end, decoder = [], 0, json.JSONDecoder()
    while (start := _SPACE.match(text, end).end()) < len(text) or not end:  # type: ignore[union-attr]
        value, end = decoder.raw_decode(text, start)
        records += value if isinstance(value, list) else [value]
    return records


def records_beside(path: Path, name: str) -> list[Any]:
    """The records of another file of the same run, if it is there."""
    other = path.with_name(name)
    try:
        return read_records(read_text(other, MAX_MB)) if other.is_file() and other != path else []
    except json.JSONDecodeError as error:
        raise InputError(f"{other}, line {error.lineno}: the JSON is cut short or broken. Copy it again.") from error


def set_latency(point: Point, name: str, values: Mapping[str, Any] | None, key: str = "{}", unit: str = "ms") -> None:
    """The columns of one latency. `key` says how the tool names a statistic, as in "{}_ttft_ms"."""
    for statistic, words in STATISTICS.items():
        for word in words:
            if (value := (values or {}).get(key.format(word))) is not None:
                setattr(point, f"{name}_{statistic}_ms", value * MS_PER[unit])


def find(tree: Any, *keys: str) -> Any:
    """The shallowest value under one of `keys`: tools move their settings from version to version."""
    level = [tree]
    while level:
        for node in level:
            if isinstance(node, dict) and (values := [node[key] for key in keys if node.get(key) is not None]):
                return values[0]
        level = [
            child
            for node in level
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
        ]
    return None


def only(pattern: str, text: str) -> str | None:
    """What the pattern captures, if the text is of one mind about it."""
    found = set(re.findall(pattern, text, re.MULTILINE))
    return found.pop() if len(found) == 1 else None


def gpu_named_in(text: str) -> str | None:
    """From a recipe, llama.cpp's start-up or nvidia-smi's table."""
    patterns = (
        r"^gpu_name: *(\S.*?) *$",
        r"Device \d+: ([^,\n]+), compute",
        r"^\| +\d+ +(NVIDIA [\w -]+?) +O[nf]+ +\|",
    )
    return next(filter(None, (only(pattern, text) for pattern in patterns)), None)
