"""A CSV with a row for each point: our own column names, or headings that say what they hold and in what unit."""

import json
import re
from pathlib import Path
from typing import Any

import pyarrow as pa

from sweepfit.common.errors import InputError
from sweepfit.common.tables import LARGEST, NoHeader, Row, column_name, split_table, to_rows
from sweepfit.results.importers.fields import MS_PER, UnknownFormat
from sweepfit.results.schema import Point
from sweepfit.results.values import SHARES, SIGNED, SPEEDS, TYPES, VERDICT

_PER_SECOND = "(per_)?(s|sec|second)"
_ALIASES = {
    "model": "model_(id|name)",
    "gpu": "hardware|gpu_(name|type|model)|accelerator",
    "gpu_count": "gpus|num_gpus",
    "tp": "tp_size|tensor_parallel(ism|_size)?",
    "concurrency": "users|conc|max(imum)?_(request_)?concurrency|(concurrent|num)_users|concurrent_requests",
    "request_rate": "rate|request_rate_(rps|req_s)",
    "input_tokens": "isl|(input|prompt)_(len|length)|prompt_tokens",
    "output_tokens": "osl|output_(len|length)|completion_tokens",
    "num_requests": "num_prompts|total_requests",
    "succeeded": "completed|successful_requests",
    "failed": "failed_requests|failures",
    "success_rate": "success_rate_(median|mean)",
    "req_s": f"rps|request_throughput|(request_throughput_|throughput_)?(req|reqs|requests)_{_PER_SECOND}",
    "output_tok_s": f"output_throughput|(output_)?(token_)?(throughput_)?(tok|token|tokens)_{_PER_SECOND}",
}
_LATENCY_WORDS = {
    "ttft": "ttft|time_to_first_token",
    "tpot": "tpot|time_per_output_token",
    "itl": "itl|inter_token_latency",
    "e2e": "(e2el?|end_to_end|request)_latency|e2el?|latency",
}
_STAT_WORDS = {
    "p50": "p50",
    "p95": "p95",
    "p99": "p99",
    "median": "p50",
    "mean": "mean",
    "avg": "mean",
    "average": "mean",
}


class _Headings(dict[str, None]):
    """The names by which `split_table` knows a header. The first few are its examples."""

    def __contains__(self, heading: object) -> bool:
        return _meaning(str(heading)) is not None


def read(path: Path, text: str, time_unit: str | None) -> list[Point]:
    try:
        records = split_table(path, text, _Headings.fromkeys(("model", "concurrency", "output_tok_s", "ttft_mean_ms")))
    except NoHeader as error:
        raise UnknownFormat(f"{error} Or give a benchmark tool's own output.") from error
    if not any((_meaning(column_name(heading)) or ("",))[0] in SPEEDS for heading in records[0][0][1]):
        raise UnknownFormat(
            f"{path} has no throughput or latency with a unit. Name one output_tok_s, req_s or ttft_mean_ms."
        )
    rows = to_rows(path, *records)
    columns = _columns(rows, time_unit)
    return [{name: _value(row, heading, name, scale) for name, (heading, scale) in columns.items()} for row in rows]


def _meaning(heading: str) -> tuple[str, str] | None:
    """Our name for the column, and its unit of time: "ms" also where there is nothing to convert, "" if unstated."""
    if heading in TYPES:
        return heading, "ms"
    for name, pattern in _ALIASES.items():
        if re.fullmatch(pattern, heading):
            return name, "ms"
    for name, pattern in _LATENCY_WORDS.items():
        if found := re.search(rf"(^|_)({pattern})(_|$)", heading):
            words = {*heading[: found.start()].split("_"), *heading[found.end() :].split("_")} - {"", "in"}
            if words <= {*_STAT_WORDS, *MS_PER}:
                stat = next((stat for word, stat in _STAT_WORDS.items() if word in words), "mean")
                return f"{name}_{stat}_ms", min(words & MS_PER.keys(), default="")
    return None


def _columns(rows: list[Row], time_unit: str | None) -> dict[str, tuple[str, float]]:
    """For each of a point's columns, its heading and its scale. Our own names win over their synonyms."""
    columns: dict[str, tuple[str, float]] = {}
    for heading in sorted(rows[0].cells, key=lambda heading: heading not in TYPES):
        name, unit = _meaning(heading) or (heading, "ms")
        if name in columns:
            name, unit = heading, "ms"
        if not (unit := unit or time_unit or "") and any(row.text(heading) for row in rows):
            raise InputError(
                f"{rows[0].path}: the column {heading} has no unit. "
                "End its name in _ms or _s, or give --time-unit ms or --time-unit s to `import` or `check`."
            )
        if name not in VERDICT:
            columns[name] = heading, MS_PER.get(unit, 1)
    return columns


def _value(row: Row, heading: str, name: str, scale: float) -> Any:
    kind, cell = TYPES.get(name, pa.string()), row.text(heading)
    if cell is None or kind == pa.string():
        return cell
    if name == "request_rate" and cell.lower() in ("inf", "infinity"):
        return None  # how vLLM's benchmark writes a closed loop
    if kind == pa.float64():
        return scale * (row.number(heading, -LARGEST if name in SIGNED else 0, 1 if name in SHARES else LARGEST) or 0)
    if name == "seed" and cell.isascii() and cell.isdigit() and len(cell) < 20:
        return int(cell)  # too long for a float
    if kind == pa.int64():
        return row.integer(heading, minimum=name in ("concurrency", "tp", "gpu_count"))
    if kind == pa.bool_():
        return row.boolean(heading)
    try:
        return json.loads(cell) if cell[0] == "[" else [float(word) for word in cell.split()]
    except ValueError:
        raise row.error(f"{heading} is {cell[:40]!r}. Give a list, as `check --format csv` writes it.") from None
