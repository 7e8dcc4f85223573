"""Saved copies of `/metrics`, which say neither when they were taken nor of which replica."""

import re
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

import numpy as np

from sweepfit.common.errors import InputError
from sweepfit.common.files import MB, read_text
from sweepfit.results.point import Point
from sweepfit.results.production.history import histories, over_time, usable
from sweepfit.results.production.series import NAMES, Sample, parse_page, pattern
from sweepfit.results.production.windows import window_length_s, windows

MAX_FILES, MAX_MB = 20_000, 50
MARK = rf"(?m)^({pattern(['running'])})[{{ ]"
_BOMS = b"\xef\xbb\xbf\xff\xfe"
_DATE = r"(20\d\d)-?(\d\d)-?(\d\d)[T_ -]?(\d\d)[:._-]?(\d\d)(?:[:._-]?(\d\d)(?:\.\d+)?)?Z?"
_UNIX = r"(?<!\d)(1\d{9})(?:\.?(\d{3})\d*)?(?!\d)"


def dumps_in(source: object) -> list[Path]:
    """The file, if it is a dump; or a folder's dumps, if most of its files are. A stray one beside results is not."""
    if not isinstance(source, Path):
        return []
    files = [source]
    with suppress(OSError):
        if source.is_dir():
            files = [file for file in islice(source.rglob("[!.]*"), 2 * MAX_FILES) if file.is_file()]
    dumps = sorted(filter(_is_dump, files))
    if len(dumps) > MAX_FILES:
        raise InputError(f"{source} holds over {MAX_FILES:,} dumps. Import them in parts.")
    return dumps if len(dumps) > len(files) / 2 else []


def _is_dump(file: Path) -> bool:
    with suppress(OSError):
        if file.is_file():  # reading a pipe would use it up
            with file.open("rb") as opened:
                return bool(re.search(MARK.encode(), opened.read(MB).replace(b"\0", b"").lstrip(_BOMS)))
    return False


def dump_windows(files: list[Path], window_s: float | None) -> list[Point]:
    samples = [sample for file in dict.fromkeys(files) for sample in _samples(file)]
    found = usable(histories(over_time(samples)), "the dumps")
    if lone := next((one for one in found if len(one.due_s) < 2 or np.median(np.diff(one.due_s)) < 1), None):
        advice = "Save them a minute or so apart, with a folder for each replica and the time in each name"
        raise InputError(f"a window takes two dumps at different times, which {lone.replica} lacks. {advice}.", "paths")
    start_s, end_s = min(one.due_s[0] for one in found), max(one.due_s[-1] for one in found)
    window_s = window_length_s(end_s - start_s, len(found), window_s)
    # Half a spacing's grace, so that a dump that is a moment late still ends its window.
    late_s = min(window_s, *(float(np.median(np.diff(one.due_s))) for one in found)) / 2
    return [point for one in found for point in windows(one, window_s, start_s + late_s)]


def _samples(file: Path) -> list[Sample]:
    text = read_text(file, MAX_MB)
    samples = parse_page(text)
    if not any(one.name in NAMES["running"] for one in samples):
        raise InputError(f"{file} is not in Prometheus's text format. Save /metrics again, or move it away.")
    if max(Counter((one.name, one.at_s, *one.labels.items()) for one in samples).values()) > 1:
        raise InputError(f"{file} holds several dumps, with no times. Save each in a file of its own.")
    at_s, rest = _time_in(file.stem if file.suffix[1:].isalpha() else file.name)
    replica = {"instance": "/".join(filter(None, [file.resolve().parent.name, rest.strip("-_. ")]))}
    at_s = at_s or file.stat().st_mtime
    return [Sample(one.name, replica | one.labels, one.value, float(one.at_s or at_s)) for one in samples]


def _time_in(name: str) -> tuple[float | None, str]:
    """And the rest of a name that has one."""
    if date := re.search(_DATE, name):
        with suppress(ValueError):
            parts = "{}-{}-{}T{}:{}:{}".format(*date.groups("00"))
            return datetime.fromisoformat(parts).replace(tzinfo=UTC).timestamp(), name.replace(date[0], "")
    unix = re.search(_UNIX, name)
    return (float(f"{unix[1]}.{unix[2] or 0}"), name.replace(unix[0], "")) if unix else (None, "")
