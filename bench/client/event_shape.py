"""A pattern for events that differ from a known one only in their text and counts, which need no JSON parse."""

import re
from functools import lru_cache

MAX_BYTES = 2000
ECHO = b'"prompt_token_ids":['  # asked for an answer's ids, vLLM first sends those of the whole prompt
_TEXT = rb'"[^"\\\x00-\x1f]*+(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})[^"\\\x00-\x1f]*+)*+"'
_NUMBER = rb"(?:[1-9]\d{0,18}+|0)"
_IDS = rb"\[[\d, ]+\]"
_TEXT_FIELD = re.compile(rb'("(?:id|text|content|reasoning|reasoning_content|arguments)": ?)' + _TEXT)
_COUNT_FIELD = re.compile(rb'("(?:created|\w+_tokens)": ?)\d+')
_RUNNING_COUNT = re.compile(rb'("completion_tokens": ?)\d+')


def shape_of(event: bytes, said_in: str | None = None) -> re.Pattern[bytes] | None:
    """Matches a whole event like this JSON. It captures `completion_tokens`, and the inside of the field `said_in`."""
    if ECHO in event:
        return None
    # Valid JSON has no control bytes, so they can mark the places.
    skeleton, counts = _RUNNING_COUNT.subn(b"\\1\x01", event)
    if said_in:
        value, mark = (_IDS, b"\\1[\x04]") if said_in == "token_ids" else (_TEXT, b"\\1\x05")
        skeleton, places = re.subn(b'("%s": ?)%s' % (said_in.encode(), value), mark, skeleton)
        counts *= places
    return _compile(_TEXT_FIELD.sub(b"\\1\x03", _COUNT_FIELD.sub(b"\\1\x02", skeleton))) if counts == 1 else None


@lru_cache(maxsize=64)
def _compile(skeleton: bytes) -> re.Pattern[bytes]:
    pattern = re.escape(skeleton).replace(b"\x01", rb"(?P<tokens>[1-9]\d{0,8}+)")
    pattern = pattern.replace(b"\x02", _NUMBER).replace(b"\x04", b"(?P<said>%s(?:, ?%s)*+)" % (_NUMBER, _NUMBER))
    pattern = pattern.replace(b"\x05", b'"(?P<said>%s)"' % _TEXT[1:-1])
    return re.compile(b"data: " + pattern.replace(b"\x03", _TEXT) + b"\n\n")
