"""When two points are one measurement: in two copies of a file, in two of a tool's formats, or imported again."""

import hashlib
import re
from dataclasses import replace
from operator import attrgetter

from sweepfit.configs.labels import LAYOUT
from sweepfit.results.headings import IRREGULAR
from sweepfit.results.point import COLUMNS, SPEEDS, Point
from sweepfit.results.sweeps import DEPLOYMENT, group, load_of

_IDENTITY = (*DEPLOYMENT, *LAYOUT, "run_label", "concurrency", "request_rate", "repeat", "failed")
_CONTENT = COLUMNS.keys() - {"origin", "sweep_id", "format_version", "run_label", *LAYOUT}
_speeds = attrgetter(*SPEEDS)


def digest(point: Point) -> str:
    """Stored ids are made of this, so it must never change."""
    known = {name: value for name, value in vars(point).items() if value is not None and name in _CONTENT}
    for name in known.keys() & {"flags", "outcomes"}:
        known[name] = [vars(record) for record in known[name]]
    return hashlib.sha256(repr(sorted(known.items())).encode()).hexdigest()[:12]


def imported_id(content: str, occurrence: int, labelled: Point) -> str:
    """The first part is the same whatever the labels, so that a second import can correct them."""
    return f"{content}x{occurrence}-{digest(labelled)[:6]}"


def _measurement(point: Point) -> str:
    """The point's id, without the part that an import made of its labels."""
    return re.sub(r"^([0-9a-f]{12}x\d+)-.*", r"\1", point.point_id or "")


def _conflict(one: Point, other: Point) -> bool:
    return any(len({getattr(one, name), getattr(other, name)} - {None}) > 1 for name in _IDENTITY)


def distinct(points: list[Point]) -> list[Point]:
    """Each measurement once, from the file that says most of it."""
    unique = [copies[0] for copies in group(points, lambda point: (point.point_id, _speeds(point)))]
    dropped = set()
    for alike in (alike for alike in group(unique, _fingerprint) if len(alike) > 1):
        fullest, *others = sorted(alike, key=lambda point: -len(point.known()))
        dropped |= {id(other) for other in others if _same_run(other, fullest)}
    return [point for point in unique if id(point) not in dropped]


def _fingerprint(point: Point) -> object:
    """Two runs never agree on both means to the two decimals that tools print, and on their throughput too."""
    known = point.ttft_mean_ms and point.tpot_mean_ms and point.source and point.output_tok_s and not point.replica
    return (point.source, f"{point.ttft_mean_ms:.2f} {point.tpot_mean_ms:.2f}") if known else id(point)


def _same_run(other: Point, fullest: Point) -> bool:
    """The fuller file may have shown failures that the other hides, and so have less throughput."""
    if other.origin == fullest.origin:
        return False
    if fullest.outcomes and not other.outcomes and other.num_requests == fullest.num_requests:
        return not _conflict(replace(other, failed=None), fullest)
    return abs((other.output_tok_s or 0) - (fullest.output_tok_s or 0)) < 0.01 and not _conflict(other, fullest)


def merged(stored: list[Point], incoming: list[Point]) -> list[Point]:
    """A point that was imported before takes the new labels, and keeps those that were not given again."""
    points = {point.point_id: point for point in stored}
    earlier = {_measurement(alike[0]): [point.point_id for point in alike] for alike in group(stored, _measurement)}
    for new in incoming:
        same = (points[point_id] for point_id in earlier.get(_measurement(new), ()))
        if old := next((old for old in same if _is_update(old, new)), None):
            points[old.point_id] = _updated(old, new)
            continue
        if new.point_id in points:  # another run of the same level
            new.point_id = f"{new.point_id}-{digest(new)[:6]}"
        points[new.point_id] = new
    return distinct(list(points.values()))


def _is_update(old: Point, new: Point) -> bool:
    if _measurement(new) == new.point_id:  # the id names a level, which may have been run twice
        return _speeds(old) == _speeds(new) and not _conflict(old, new)
    return old.origin == new.origin or not _conflict(old, new)


def _updated(old: Point, new: Point) -> Point:
    point = old | new
    point.point_id, point.origin = old.point_id, old.origin
    if IRREGULAR in new.extra and not load_of(new):
        if not new.load_mode and load_of(old) and old.concurrency != old.num_requests:
            point.extra = old.extra  # a flag gave the load last time
        else:
            point.load_mode, point.concurrency, point.request_rate = new.load_mode, None, None  # 0.1 misread it
    elif IRREGULAR not in new.extra and new.origin == old.origin:
        point.extra.pop(IRREGULAR, None)  # a flag gives it now
    return point
