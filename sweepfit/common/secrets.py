"""What must never be stored or printed: a header's value, a key among flags, and whatever in a URL may be one."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping

from sweepfit.common.errors import InputError

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}|\$([A-Z_][A-Z\d_]*)$")
HEADER_NAME = r"[\w!#$%&'*+.^`|~-]{1,200}"
KEY_FLAG = r"--(?:api[-_]key|hf[-_]token)"
KEY_SUFFIX = r"(?:TOKEN|KEY|SECRET|PASSWORD)"  # of a variable's name
_PLAIN_SEGMENT = re.compile(r"|v\d{1,2}((alpha|beta)\d?)?|api|openai|proxy|inference|llm|chat|completions|models")
_KEY_IN_FLAGS = re.compile(rf"({KEY_FLAG}[= ]+|_{KEY_SUFFIX}=)(?!\[key]|[-$])\S+")
_SHORTEST_KEY = 6  # a shorter word would be found all over a message
_hidden: set[str] = set()


def shown_url(url: str) -> str:
    """Nothing tells a key from a name, so each unusual part of the path gives way to a few digits of its hash."""
    origin, *segments = re.split(r"(?<![:/])/", url)
    shown = (s if _PLAIN_SEGMENT.fullmatch(s) else f"[{hashlib.sha256(s.encode()).hexdigest()[:4]}]" for s in segments)
    return "/".join([origin, *shown])


def hide(url: str, values: Iterable[str]) -> None:
    """From now on, `masked` takes these out of any text, with the parts of the URL's path that are not shown."""
    words = [word for value in values for word in (value, *re.split(r"[\s;,=]+", value)) if word != "Bearer"]
    for segment in (segment for segment in url.split("/")[3:] if not _PLAIN_SEGMENT.fullmatch(segment)):
        words += [segment, *re.split(r"%..|[^\w-]", segment)]  # a server may quote it in another encoding
    _hidden.update(word for word in words if len(word) >= _SHORTEST_KEY)


def masked(text: str) -> str:
    for secret in sorted(_hidden, key=len, reverse=True):
        text = text.replace(secret, "[key]")
    return text


def without_keys(flags: str) -> str:
    return _KEY_IN_FLAGS.sub(r"\1[key]", flags)


def variables_in(headers: Mapping[str, str]) -> list[str]:
    return [found[1] or found[2] for value in headers.values() for found in VARIABLE.finditer(value)]


def header_values(headers: Mapping[str, str]) -> dict[str, str]:
    """With each `${NAME}`, or a `$NAME` at the end, read from the environment."""
    for name in (name for name in variables_in(headers) if not os.environ.get(name)):
        raise InputError(f"a header needs the variable {name}, which is not set. Export it.", "headers")
    values = {name: VARIABLE.sub(lambda m: os.environ[m[1] or m[2]], text).strip() for name, text in headers.items()}
    for name in (name for name, value in values.items() if not (value.isascii() and value.isprintable())):
        raise InputError(f"the header {name} has characters that a header cannot have. Set it again.", "headers")
    return values
