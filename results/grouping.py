"""Finds the sweeps among points that came without a `sweep_id`, and keeps two runs of one sweep apart."""

import hashlib
import logging
from collections import Counter
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path

from sweepfit.results.headings import IRREGULAR
from sweepfit.results.point import Point
from sweepfit.results.sweeps import (
    DEPLOYMENT,
    SAME_LENGTH,
    figure,
    group,
    is_conversation,
    load_of,
    settings_of,
    setup_of,
)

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


def keep_runs_apart(points: list[Point], files: Mapping[int, Path]) -> None:
    """Labels the runs whose columns agree, unless they are known to be of one configuration. `files` is by `id`.

    Most of a server's flags cannot be seen from outside. So, given the same revealed settings, that is known only of
    one folder, one start of the server, or one label. A campaign that starts its engine stores the flags.
    """
    outside = [point for point in points if point.client_version and point.source == "sweepfit" and not _started(point)]
    for alike in group(outside, attrgetter(*DEPLOYMENT, "run_label")):
        parts = group(alike, lambda point: (files[id(point)], point.sweep_id))
        runs = _joined(parts, files)
        recurs = len(parts) > len({point.sweep_id for point in alike})
        if len(runs) > 1 and (recurs or any(point.server_id for point in alike)):
            _label(runs, [files[id(run[0])] for run in runs])
    # Runs that a flag has labelled since they were measured still share their sweep's id.
    for sweep in group(outside, attrgetter("sweep_id")):
        for point in sweep if len({point.run_label for point in sweep}) > 1 else ():
            point.sweep_id = hashlib.sha256(f"{point.sweep_id} {point.run_label}".encode()).hexdigest()[:12]


def _started(point: Point) -> bool:
    return bool(point.command) and not str(point.command).startswith("sweepfit bench")


def _joined(parts: list[list[Point]], files: Mapping[int, Path]) -> list[list[Point]]:
    runs: list[tuple[set[object], list[Point]]] = []
    for part in parts:
        last = part[-1]
        known = (last.run_label, (files[id(last)], last.server_url), *(point.server_id for point in part))
        ties: set[object] = {(last.engine_settings, tie) for tie in known if tie}
        same, runs = [run for run in runs if run[0] & ties], [run for run in runs if not run[0] & ties]
        runs.append((ties.union(*(run[0] for run in same)), [point for run in same for point in run[1]] + part))
    return [points for _, points in runs]


def _label(runs: list[list[Point]], files: list[Path]) -> None:
    """Each by its folder or, failing that, by what is known to differ."""
    shown = [settings_of(run[-1]) | {"url": run[-1].server_url or ""} for run in runs]
    differing = [name for name in sorted(set().union(*shown)) if len({one.get(name) for one in shown}) > 1]
    names = [run[0].run_label or file.absolute().parent.name for run, file in zip(runs, files, strict=True)]
    seen = Counter[str]()
    for run, name, settings in zip(runs, names, shown, strict=True):
        words = [f"{key} {settings[key]}" for key in differing if settings.get(key) and names.count(name) > 1]
        seen[label := " ".join([name, *words[:3]])] += 1
        for point in run:
            point.run_label = f"{label} {seen[label]}" if seen[label] > 1 else label
    why = "their servers' flags may differ. If they are repeats, give them one --label"
    if settings_differ := [name for name in differing if name != "url"]:
        why = f"they differ in {', '.join(settings_differ)}"
    listed = ", ".join(str(run[0].run_label) for run in runs[:10])
    logging.getLogger(__name__).warning(f"{len(runs)} runs are kept apart ({listed}), as {why}.")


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
