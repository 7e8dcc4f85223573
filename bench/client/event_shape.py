"""A pattern for events that differ from a known one only in their text and counts, which need no JSON parse."""

import re
from functools import lru_cache

MAX_BYTES = 2000
_TEXT = rb'"[^"\\\x00-\x1f]*+(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})[^"\\\x00-\x1f]*+)*+"'
_TEXT_FIELD = re.compile(rb'("(?:id|text|content|reasoning|reasoning_content)": ?)' + _TEXT)
_COUNT_FIELD = re.compile(rb'("(?:created|\w+_tokens)": ?)\d+')
_RUNNING_COUNT = re.compile(rb'("completion_tokens": ?)\d+')


def shape_of(event: bytes) -> re.Pattern[bytes] | None:
    """Matches a whole event like this JSON, and captures its `completion_tokens`."""
    if len(event) > MAX_BYTES:
        return None
    # Valid JSON has no control bytes, so they can mark the places.
    skeleton, counts = _RUNNING_COUNT.subn(b"\\1\x01", event)
    return _compile(_TEXT_FIELD.sub(b"\\1\x03", _COUNT_FIELD.sub(b"\\1\x02", skeleton))) if counts == 1 else None


@lru_cache(maxsize=64)
def _compile(skeleton: bytes) -> re.Pattern[bytes]:
    pattern = re.escape(skeleton).replace(b"\x01", rb"([1-9]\d{0,8}+)").replace(b"\x02", rb"(?:[1-9]\d{0,18}+|0)")
    return re.compile(b"data: " + pattern.replace(b"\x03", _TEXT) + b"\n\n")
