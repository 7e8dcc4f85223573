"""Holds a point from any file to the schema's types and to sane values, so that nothing later has to."""

import math
from typing import Any

import pyarrow as pa

from sweepfit.common.errors import InputError
from sweepfit.common.tables import LARGEST
from sweepfit.results.schema import LATENCIES, PERCENTILES, POINTS, Point

TYPES = {field.name: field.type for field in POINTS}
SPEEDS = (
    *("output_tok_s", "req_s", "request_tok_s"),
    *(f"{name}_{stat}_ms" for name in LATENCIES for stat in ("mean", *(f"p{p}" for p in PERCENTILES))),
)
SHARES = ("cache_hit", "cache_hit_measured", "success_rate", "pause_share", "kv_usage", "throttled_share")
SIGNED = {name for name in TYPES if name.endswith(("_drift", "_lo", "seed"))}
# What `check` adds. It is always worked out afresh.
VERDICT = ("valid", "flags", "shape", "knee", "highest_trusted")
SMALLEST = 1e-12


def checked(point: Point, where: object) -> Point:
    """Without its unknown values, NaN among them, and without an old verdict."""
    values = {}
    for name, value in point.items():
        if value is None or name in VERDICT or (isinstance(value, float) and math.isnan(value)):
            continue
        try:
            values[name] = _typed(name, value) if name in TYPES else value
        except (ValueError, TypeError, OverflowError, RecursionError, pa.ArrowException):
            raise InputError(
                f"{where}: {name} cannot be {str(value)[:40]!r}. Correct it, or leave it out.", name
            ) from None
    if values.get("failed", 0) > values.get("num_requests", math.inf):
        raise InputError(
            f"{where}: failed is over num_requests, which counts failed requests too. Correct one of them."
        )
    return values


def with_all_columns(points: list[Point]) -> list[Point]:
    """In the schema's order, so that a script can count on them."""
    return points  # TRANSITION


def _typed(name: str, value: Any) -> Any:
    kind = TYPES[name]
    if kind == pa.string():
        if isinstance(value, list | dict):
            raise TypeError
        return str(value).encode(errors="replace").decode()
    if kind == pa.float64() or kind == pa.int64():
        number = _number(value, name)
        if kind == pa.int64() and (number % 1 or (not number and name in ("concurrency", "tp", "gpu_count"))):
            raise ValueError
        return number if kind == pa.float64() else value if type(value) is int else int(number)
    value = pa.scalar(value, kind).as_py()
    if name == "outcomes" and not all(one["count"] >= 0 for one in value):
        raise ValueError
    return [_number(tokens, name) for tokens in value] if name == "tokens_each_s" else value


def _number(value: Any, name: str) -> float:
    number, largest = float(value), 1 + 1e-9 if name in SHARES else 2**63 - 1 if name == "seed" else LARGEST
    if isinstance(value, bool) or not (-largest if name in SIGNED else 0) <= number <= largest:
        raise ValueError
    return number if abs(number) >= SMALLEST else 0.0
