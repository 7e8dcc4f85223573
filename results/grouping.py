"""Finds the sweeps among points that came without a `sweep_id`."""

import hashlib
from collections import Counter

from sweepfit.results.headings import IRREGULAR
from sweepfit.results.point import Point
from sweepfit.results.sweeps import SAME_LENGTH, figure, group, is_conversation, load_of, setup_of

# A sweep that we named is named again on each load, as it may have gained points.
FOUND = "found-"


def name_sweeps(points: list[Point]) -> list[Point]:
    unnamed = (point for point in points if (point.sweep_id or FOUND).startswith(FOUND))
    sizes = Counter(point.origin for point in points)

    def file_apart(point: Point) -> object:
        """Two files of several points each, that do not even name their model, need not be of one server."""
        return None if point.model or sizes[point.origin] == 1 else point.origin

    for alike in group(unnamed, lambda point: (setup_of(point), file_apart(point), IRREGULAR in point.extra)):
        # A conversation's settings fix its prompts, whose measured mean is noisy.
        for same_input in [alike] if is_conversation(alike[0]) else _by_length(alike, "input_tokens"):
            for same_lengths in _rejoined(_by_length(same_input, "output_tokens")):
                for sweep in _by_own_columns(same_lengths):
                    first = min(sweep, key=lambda point: (load_of(point), point.point_id))
                    digest = hashlib.sha256(repr((setup_of(first), first.point_id)).encode()).hexdigest()
                    for point in sweep:
                        point.sweep_id = FOUND + digest[:10]
    return points


def _by_length(points: list[Point], column: str) -> list[list[Point]]:
    clusters: list[list[Point]] = []
    for point in sorted(points, key=lambda point: figure(point, column)):
        if not clusters or figure(point, column) > SAME_LENGTH * figure(clusters[-1][0], column):
            clusters.append([])
        clusters[-1].append(point)
    return clusters


def _rejoined(clusters: list[list[Point]]) -> list[list[Point]]:
    """A level that dropped work stays in its sweep: its shorter outputs have a length that nobody asks for."""
    *shorter, longest = clusters
    top, kept = max(map(load_of, longest)), []
    for cluster in shorter:
        lengths = [point.output_tokens or 0 for point in cluster]
        unround = all(length % 10 and length % 8 and length > 8 for length in lengths)
        if unround and 0 < top < min(map(load_of, cluster)):
            longest += cluster
        else:
            kept.append(cluster)
    return [*kept, longest]


def _by_own_columns(points: list[Point]) -> list[list[Point]]:
    """Where loads recur, a column of the user's own, such as `variant`, may tell the sweeps apart."""
    loads = len(group(points, load_of))
    for name in sorted(points[0].extra.keys() - {"suspect"}):
        parts = group(points, lambda point: str(point.extra.get(name)))  # noqa: B023
        is_label = len(parts) <= len(points) / 2 and all(point.extra.get(name) is not None for point in points)
        if is_label and sum(len(group(part, load_of)) for part in parts) > loads:
            return [sweep for part in parts for sweep in _by_own_columns(part)]
    return [points]
