"""A sweep is the points that differ only in load. This finds sweeps, and the knee of each."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import median
from typing import Any

from sweepfit.results.schema import POINTS, Point

# A sweep that we named is named again on each load, as it may have gained points.
FOUND = "found-"
DEPLOYMENT = (
    *("model", "gpu", "gpu_count", "tp", "pp", "ep", "dp", "weight_dtype", "kv_dtype", "spec_decode"),
    *("engine", "engine_version", "engine_flags", "max_num_seqs", "max_num_batched_tokens"),
)
WORKLOAD = ("load_mode", "endpoint", "prompt_source", "cache_hit")
# Measured mean lengths vary from level to level.
SAME_LENGTH = 1.15
# Throughput is flat where it grows more slowly than the load to this power: 15% for twice the users.
FLAT = 0.2
KNEE_SHARE_OF_PEAK = 0.9


def group(points: Iterable[Point], key: Callable[[Point], Hashable]) -> list[list[Point]]:
    groups = defaultdict(list)
    for point in points:
        groups[key(point)].append(point)
    return list(groups.values())


def is_open(point: Point) -> bool:
    return point.get("load_mode") == "open" or bool(point.get("request_rate") and not point.get("concurrency"))


def load_of(point: Point) -> float:
    """Requests a second in an open loop, and users in a closed one. 0 where it is not known."""
    return point.get("request_rate" if is_open(point) else "concurrency") or 0


def describe_load(point: Point) -> str:
    load = load_of(point)
    if not load:
        return "unstated load"
    return f"{load:g} req/s" if is_open(point) else f"{load:g} user{'s' * (load != 1)}"


def e2e_ms(point: Point) -> float | None:
    """Mean E2E, as measured or else from TTFT and TPOT."""
    ttft, tpot, tokens = (point.get(name) for name in ("ttft_mean_ms", "tpot_mean_ms", "output_tokens"))
    # TPOT is a mean over requests, in which short outputs weigh too much. The mean gap has no such bias.
    tpot = tpot and min(tpot, point.get("itl_mean_ms") or tpot)
    return point.get("e2e_mean_ms") or (ttft + tpot * (tokens - 1) if ttft and tpot and tokens else None)


def sweeps(points: Iterable[Point]) -> list[list[Point]]:
    return group(points, lambda point: (point.get("sweep_id") or _setup(point), is_open(point)))


def levels(sweep: Iterable[Point], column: str) -> list[list[Point]]:
    """The repeats at each load that have a value in `column`, by rising load."""
    known = (point for point in sweep if load_of(point) and point.get(column))
    return group(sorted(known, key=load_of), load_of)


def throughput_column(sweep: Sequence[Point]) -> str:
    return max(("output_tok_s", "req_s"), key=lambda column: sum(bool(point.get(column)) for point in sweep))


def growth(load_ratio: float, throughput_ratio: float) -> float:
    """1 where throughput follows the load, and 0 where it is flat."""
    return math.log(throughput_ratio) / math.log(load_ratio)


def name_sweeps(points: list[Point]) -> list[Point]:
    """Gives a `sweep_id` to the points that came without one."""
    unnamed = (point for point in points if (point.get("sweep_id") or FOUND).startswith(FOUND))
    sizes = Counter(point.get("origin") for point in points)

    def file_apart(point: Point) -> object:
        """Two files of several points each, that do not even name their model, need not be of one server."""
        return None if point.get("model") or sizes[point.get("origin")] == 1 else point.get("origin")

    for alike in group(unnamed, lambda point: (_setup(point), file_apart(point))):
        for same_input in _by_length(alike, "input_tokens"):
            for same_lengths in _rejoined(_by_length(same_input, "output_tokens")):
                for sweep in _by_own_columns(same_lengths):
                    first = min(sweep, key=lambda point: (load_of(point), point["point_id"]))
                    digest = hashlib.sha256(repr((_setup(first), first["point_id"])).encode()).hexdigest()
                    for point in sweep:
                        point["sweep_id"] = FOUND + digest[:10]
    return points


def _setup(point: Point) -> tuple[Any, ...]:
    return (
        *(point.get(name) or None for name in (*DEPLOYMENT, *WORKLOAD, "source", "workload")),
        is_open(point),
    )


def _by_length(points: list[Point], column: str) -> list[list[Point]]:
    clusters: list[list[Point]] = []
    for point in sorted(points, key=lambda point: point.get(column) or 0):
        if not clusters or (point.get(column) or 0) > SAME_LENGTH * (clusters[-1][0].get(column) or 0):
            clusters.append([])
        clusters[-1].append(point)
    return clusters


def _rejoined(clusters: list[list[Point]]) -> list[list[Point]]:
    """A level that dropped work stays in its sweep: its shorter outputs have a length that nobody asks for."""
    *shorter, longest = clusters
    top, kept = max(map(load_of, longest)), []
    for cluster in shorter:
        lengths = [point.get("output_tokens") or 0 for point in cluster]
        if (
            top
            and min(map(load_of, cluster)) > top
            and all(length % 10 and length % 8 and length > 8 for length in lengths)
        ):
            longest += cluster
        else:
            kept.append(cluster)
    return [*kept, longest]


def _by_own_columns(points: list[Point]) -> list[list[Point]]:
    """Where loads recur, a column of the user's own, such as `variant`, may tell the sweeps apart."""
    loads = len(group(points, load_of))
    for name in sorted(points[0].keys() - {*POINTS.names, "suspect"}):
        parts = group(points, lambda point: str(point.get(name)))  # noqa: B023
        is_label = len(parts) <= len(points) / 2 and all(point.get(name) is not None for point in points)
        if is_label and sum(len(group(part, load_of)) for part in parts) > loads:
            return [sweep for part in parts for sweep in _by_own_columns(part)]
    return [points]


def summarize(points: Iterable[Point]) -> list[dict[str, Any]]:
    """For each sweep of audited points: its title, its knee and the highest load that can be trusted."""
    return [summary(sweep) for sweep in sweeps(points)]


def summary(sweep: Sequence[Point]) -> dict[str, Any]:
    valid = [point for point in sweep if point.get("valid")]
    # A level is in doubt if any repeat of it failed, or if it does less work than a lower one.
    doubted = {
        load_of(point)
        for point in sweep
        if not point.get("valid")
        or any(flag["code"] in ("collapse", "overloaded") for flag in point.get("flags") or ())
    }
    return {
        "sweep_id": sweep[0].get("sweep_id"),
        "title": title(sweep),
        "load_unit": "req/s" if is_open(sweep[0]) else "users",
        "points": len(sweep),
        "invalid": len(sweep) - len(valid),
        "knee": _knee(valid),
        "highest_trusted": max({load_of(point) for point in valid} - doubted, default=None) or None,
    }


def _knee(valid: Sequence[Point]) -> float | None:
    """The lowest load that comes near the peak, if throughput is flat from there on."""
    column = throughput_column(valid)
    curve = {load_of(level[0]): median(point[column] for point in level) for level in levels(valid, column)}
    peak = max(curve.values(), default=0)
    for load, throughput in curve.items():
        if throughput >= KNEE_SHARE_OF_PEAK * peak and load < max(curve):
            later = max(value for other, value in curve.items() if other > load)
            if growth(max(curve) / load, later / throughput) < FLAT:
                return load
    return None


def title(sweep: Sequence[Point]) -> str:
    first = sweep[0]
    parts = [first.get("model") or first.get("origin"), first.get("gpu")]
    parts += [f"{name.upper()} {first[name]}" for name in ("tp", "pp", "dp") if (first.get(name) or 1) > 1]
    parts += [first.get(name) for name in ("weight_dtype", "engine", "engine_flags")]
    for column, word in (("input_tokens", "in"), ("output_tokens", "out")):
        if lengths := [point[column] for point in sweep if point.get(column)]:
            parts.append(f"{median(lengths):,.0f} {word}")
    parts += [first.get("cache_hit") and f"{first['cache_hit']:.0%} cached", first.get("load_mode")]
    return ", ".join(filter(None, parts)) or "unlabelled points"
