"""A sweep is the points that differ only in load: its levels, its knee and its title."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import median
from typing import Literal, TypeVar

from sweepfit.configs.conversations import PRESETS, SETTINGS
from sweepfit.configs.labels import LAYOUT, Labels
from sweepfit.results.headings import IRREGULAR
from sweepfit.results.point import FlagCode, Point

Item = TypeVar("Item")
LoadUnit = Literal["users", "req/s", "conversations/s"]

DEPLOYMENT = (
    *("model", "gpu", "gpu_count", "tp", "pp", "ep", "dp", "weight_dtype", "kv_dtype", "spec_decode"),
    *("engine", "engine_version", "engine_flags", "max_num_seqs", "max_num_batched_tokens"),
)
WORKLOAD = ("load_mode", "endpoint", "prompt_source", "cache_hit")
_LATER = (*SETTINGS, "kv_offload_gib", "routing", *LAYOUT, "run_label")  # part of a set-up only where they are known
_setup_columns = attrgetter(*DEPLOYMENT, *WORKLOAD, "source", "workload")
# Measured mean lengths vary from level to level.
SAME_LENGTH = 1.15
# Throughput is flat where it grows more slowly than the load to this power: 15% for twice the users.
FLAT = 0.2
KNEE_SHARE_OF_PEAK = 0.9
_FALLS: tuple[FlagCode, ...] = ("collapse", "cache_cliff", "overloaded")


@dataclass(frozen=True)
class Summary:
    """Of one audited sweep. Its loads are in `load_unit`."""

    sweep_id: str | None
    title: str
    load_unit: LoadUnit
    points: int
    invalid: int
    knee: float | None  # the lowest load that comes near the peak, if throughput is flat from there on
    highest_trusted: float | None


def group(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def figure(point: Point, column: str) -> float:
    """The value in a column that is chosen at run time. 0 where it is not known."""
    return getattr(point, column) or 0


def all_kv_tokens(labels: Labels) -> int:
    """The KV caches of a server's data-parallel engines together; 0 if unknown."""
    return (labels.kv_cache_tokens or 0) * (labels.dp or 1)


def is_open(point: Labels) -> bool:
    return point.load_mode == "open" or bool(point.request_rate and not point.concurrency)


def is_conversation(point: Labels) -> bool:
    """Beside a prompt's length and no `turn_tokens` or `think_s`, a column such as `workload` is a user's label."""
    stated = any(getattr(point, name) is not None for name in SETTINGS) or point.workload in PRESETS
    return stated and not (point.turn_tokens is None and point.think_s is None and point.input_tokens)


def load_of(point: Labels) -> float:
    """Requests or conversations a second in an open loop, and users in a closed one. 0 where it is not known."""
    return (point.request_rate if is_open(point) else point.concurrency) or 0


def load_unit(point: Labels) -> LoadUnit:
    if not is_open(point):
        return "users"
    drawn_from_trace = point.prompt_source == "trace" and IRREGULAR in point.extra
    return "conversations/s" if is_conversation(point) or drawn_from_trace else "req/s"


def describe_load(point: Labels) -> str:
    return load_in_words(load_of(point), load_unit(point)) if load_of(point) else "unstated load"


def load_in_words(load: float, unit: LoadUnit) -> str:
    return "1 user" if (load, unit) == (1, "users") else f"{load:{'.0f' if load >= 1e6 else 'g'}} {unit}"


def e2e_ms(point: Point) -> float | None:
    """Mean E2E, as measured or else from TTFT and TPOT."""
    ttft, tpot, tokens = point.ttft_mean_ms, point.tpot_mean_ms, point.output_tokens
    # TPOT is a mean over requests, in which short outputs weigh too much. The mean gap has no such bias.
    tpot = tpot and min(tpot, point.itl_mean_ms or tpot)
    return point.e2e_mean_ms or (ttft + tpot * (tokens - 1) if ttft and tpot and tokens else None)


def sweeps(points: Iterable[Point]) -> list[list[Point]]:
    return group(points, lambda point: (point.sweep_id or setup_of(point), is_open(point)))


def levels(sweep: Iterable[Point], column: str) -> list[list[Point]]:
    """The repeats at each load that have a value in `column`, by rising load."""
    by_load = defaultdict(list)
    for point in sweep:
        if figure(point, column) and (load := load_of(point)):
            by_load[load].append(point)
    return [by_load[load] for load in sorted(by_load)]


def throughput_column(sweep: Sequence[Point]) -> str:
    """The one that more of the points have."""
    lead = sum(bool(point.output_tok_s) - bool(point.req_s) for point in sweep)
    return "output_tok_s" if lead >= 0 else "req_s"


def growth(load_ratio: float, throughput_ratio: float) -> float:
    """1 where throughput follows the load, and 0 where it is flat."""
    return math.log(throughput_ratio) / math.log(load_ratio)


def setup_of(point: Labels) -> tuple[object, ...]:
    """What the points of a sweep share, but for their lengths. Sweeps' ids are made of it."""
    later = [(name, value) for name in _LATER if (value := getattr(point, name))]
    return *[value or None for value in _setup_columns(point)], is_open(point), *later


def same_workload(one: Point, other: Point) -> bool:
    lengths = [(figure(one, name), figure(other, name)) for name in ("input_tokens", "output_tokens")]
    same_load = is_open(one) == is_open(other) and len({one.load_mode, other.load_mode} - {None}) < 2
    same_lengths = all(max(pair) <= SAME_LENGTH * min(pair) for pair in lengths if all(pair))
    return (
        same_load
        and same_lengths
        and all(figure(one, name) == figure(other, name) for name in ("cache_hit", *SETTINGS))
    )


def settings_of(point: Point) -> dict[str, str]:
    """Those that its server revealed."""
    try:
        return {name: str(value) for name, value in json.loads(point.engine_settings or "{}").items()}
    except (ValueError, AttributeError, RecursionError):
        return {}


def summary(sweep: Sequence[Point]) -> Summary:
    valid = [point for point in sweep if point.valid]
    # A level is not trusted if any repeat of it failed, or if it does less work than a lower one.
    untrusted = {load_of(point) for point in sweep if not point.valid or point.flagged(*_FALLS)}
    trusted, knee = max({load_of(point) for point in valid} - untrusted, default=0), _knee(valid)
    return Summary(
        sweep_id=sweep[0].sweep_id,
        title=title(sweep),
        load_unit=load_unit(sweep[0]),
        points=len(sweep),
        invalid=len(sweep) - len(valid),
        knee=knee and (min(knee, trusted) or None),  # an open loop peaks only once it is overloaded
        highest_trusted=trusted or None,
    )


def _knee(valid: Sequence[Point]) -> float | None:
    column = throughput_column(valid)
    curve = {load_of(level[0]): median(figure(point, column) for point in level) for level in levels(valid, column)}
    peak, highest_load = max(curve.values(), default=0), max(curve, default=0)
    knee, best_later = None, 0.0
    for load, throughput in reversed(curve.items()):
        near_peak = best_later and throughput >= KNEE_SHARE_OF_PEAK * peak
        if near_peak and growth(highest_load / load, best_later / throughput) < FLAT:
            knee = load
        best_later = max(best_later, throughput)
    return knee


def title(sweep: Sequence[Point], hardware: str | None = None) -> str:
    first = sweep[0]
    parts = [first.run_label, first.model or first.origin, hardware or first.gpu]
    parts += [f"{name.upper()} {figure(first, name)}" for name in ("tp", "pp", "dp") if figure(first, name) > 1]
    parts += [f"{figure(first, name):g} {name}" for name in LAYOUT if figure(first, name)]
    parts += [first.weight_dtype, first.engine, first.engine_flags, workload_title(sweep)]
    return ", ".join(filter(None, parts)) or "unlabelled points"


def workload_title(sweep: Sequence[Point]) -> str:
    first, parts = sweep[0], list[str | None]()
    words = {"turns": "turns", "think_s": "s pauses", "system_tokens": "shared", "turn_tokens": "new"}
    parts += [f"{figure(first, column):,.6g} {word}" for column, word in words.items() if figure(first, column)]
    for column, word in (("input_tokens", "in"), ("output_tokens", "out")):
        if lengths := [length for point in sweep if (length := figure(point, column))]:
            parts.append(f"{median(lengths):,.0f} {word}")
    parts += [f"{first.cache_hit:.0%} cached" if first.cache_hit else None, first.load_mode]
    return ", ".join(filter(None, parts))


def names(
    all_sweeps: Sequence[Sequence[Point]],
    titled: Callable[[Sequence[Point]], str] = title,
    last_resort: Callable[[Point], str] = lambda _: "",
) -> list[str]:
    """Titles, with whatever more it takes to tell sweeps apart."""
    found, seen = {}, Counter[str]()
    for alike in group(all_sweeps, titled):
        differing = [key for key in (*DEPLOYMENT, *WORKLOAD) if len({getattr(one[0], key) for one in alike}) > 1]
        twins = Counter(_labels(sweep[0], differing) for sweep in alike)
        for sweep in alike:
            own = _labels(sweep[0], differing)
            parts = titled(sweep), *own, last_resort(sweep[0]) * (twins[own] > 1)
            seen[name := ", ".join(dict.fromkeys(filter(None, parts)))] += 1
            found[id(sweep)] = f"{name} ({seen[name]})" if seen[name] > 1 else name
    return [found[id(sweep)] for sweep in all_sweeps]


def _labels(point: Point, keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{key} {value}" for key in keys if (value := getattr(point, key)))
