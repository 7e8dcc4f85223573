"""A CSV with a row for each point, and our column names."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa

from sweepfit.configs.tables import LARGEST, Row, split_table, to_rows
from sweepfit.results.schema import POINTS, Point

_FIRST = ["model", "concurrency", "output_tok_s", "req_s", "ttft_mean_ms", "tpot_mean_ms"]
_TYPES = {field.name: field.type for field in POINTS}
_SHARES = ("cache_hit", "cache_hit_measured", "success_rate", "pause_share", "kv_usage", "throttled_share")
_VERDICT = ("valid", "flags")


def read(path: Path, text: str) -> list[Point]:
    return [_point(row) for row in to_rows(path, *split_table(path, text, dict.fromkeys([*_FIRST, *_TYPES])))]


def _point(row: Row) -> Point:
    values = {name: _value(row, name) for name, cell in row.cells.items() if cell and name not in _VERDICT}
    return {name: value for name, value in values.items() if value is not None}


def _value(row: Row, name: str) -> Any:
    kind = _TYPES.get(name, pa.string())
    cell = row.text(name)
    if name == "request_rate" and (cell or "").lower() in ("inf", "infinity"):
        return None  # how vLLM's benchmark writes a closed loop
    if kind == pa.float64():
        signed = name.endswith(("_drift", "_lo"))
        return row.number(name, -LARGEST if signed else 0, 1 if name in _SHARES else LARGEST)
    if name == "seed" and (cell or "").isdecimal():
        return int(cell or 0) % 2**63
    if kind == pa.int64():
        return row.integer(name, minimum=name in ("concurrency", "tp", "gpu_count"))
    if kind == pa.bool_():
        return row.boolean(name)
    if cell is None or kind == pa.string():
        return cell
    try:
        return pa.scalar(json.loads(cell) if cell[0] == "[" else list(map(float, cell.split())), kind).as_py()
    except (ValueError, TypeError, OverflowError, RecursionError, pa.ArrowException):
        raise row.error(f"{name} is {cell[:40]!r}. Give a list, as `sweepfit check --format csv` writes it.") from None
