"""`sweepfit predict`: throughput and latency of a deployment under a load, with intervals."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sweepfit.common import tables
from sweepfit.common.errors import InputError
from sweepfit.common.values import Description, number, share, whole
from sweepfit.configs.accelerators import Accelerator
from sweepfit.configs.models.lookup import ModelSpec
from sweepfit.predict.calibration.file import SETTINGS, Calibration, load_calibration
from sweepfit.predict.deployment import MAX_GPUS, MAX_TOKENS, MAX_USERS
from sweepfit.predict.rows import LABELS, WORKLOAD, completed, find_curve, predict_rows

DEFAULT_TOKENS = 1000
MAX_LOADS = 1000
_COUNTS = ("gpu_count", "tp", "pp", "ep", "dp", "concurrency", "num_requests", *SETTINGS)
_NUMBERS = (*WORKLOAD, "request_rate", "rate", "nominal_input", "nominal_output", "cache_hit_measured")
_ANSWERS = ("error", "field", "stable", "limit", "basis", "basis_note", "assumed", "capacity_req_s")


def predict(
    *,
    model: Description | ModelSpec | None = None,
    gpu: Description | Accelerator | None = None,
    concurrency: int | str | Sequence[int] | None = None,
    rate: float | str | Sequence[float] | None = None,
    input_tokens: float | None = None,
    output_tokens: float | None = None,
    cache_hit: float | None = None,
    load_mode: str | None = None,
    num_requests: int | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    dp: int | None = None,
    weight_dtype: str | None = None,
    kv_dtype: str | None = None,
    max_num_seqs: int | None = None,
    max_num_batched_tokens: int | None = None,
    spec_decode: str | None = None,
    engine: str | None = None,
    engine_version: str | None = None,
    calibration: str | Path | Calibration | None = None,
    points: str | Path | None = None,
    tails: bool | None = None,
) -> list[dict[str, Any]]:
    """A row for each load asked, or for each row of `points`, whose blanks the other arguments fill.

    A row of `points` that cannot be answered gets `error`. Percentiles come by default only without `points`.
    """
    asked: dict[str, Any] = {"model": model, "gpu": gpu, "weight_dtype": weight_dtype, "kv_dtype": kv_dtype}
    asked |= {"tp": tp, "pp": pp, "ep": ep, "dp": dp, "spec_decode": spec_decode}
    asked |= {"max_num_seqs": max_num_seqs, "max_num_batched_tokens": max_num_batched_tokens}
    asked |= {"engine": engine, "engine_version": engine_version, "load_mode": load_mode, "num_requests": num_requests}
    asked |= {"input_tokens": input_tokens, "output_tokens": output_tokens, "cache_hit": cache_hit}
    stated = {name: _checked(name, value) for name, value in asked.items() if value is not None}
    loads, fitted = _loads(concurrency, rate), load_calibration(calibration)
    if points is not None:
        if loads:
            raise InputError("points has its own loads: leave out concurrency and rate.", "points")
        return _for_points(Path(points), stated, fitted, bool(tails))
    if not loads:
        raise InputError("give a load: --concurrency (users), --rate (requests a second) or --points.", "concurrency")
    common = completed(stated | loads[0], fitted)
    if not find_curve(common, fitted):
        common |= {name: common.get(name, DEFAULT_TOKENS) for name in ("input_tokens", "output_tokens")}
        common.setdefault("kv_dtype", "auto")
        common.setdefault("lengths", "fixed")
    rows = [common | load for load in loads]
    found = predict_rows(rows, fitted, offline=False, tails=tails is not False)
    for answer in found:
        if "error" in answer:
            raise InputError(answer["error"], answer["field"])
    return [_echo(row) | answer for row, answer in zip(rows, found, strict=True)]


def _checked(name: str, value: Any) -> Any:
    if name in ("tp", "pp", "ep", "dp"):
        return whole(name, value, 1, MAX_GPUS)
    if name in ("input_tokens", "output_tokens"):
        return number(name, value, 1, MAX_TOKENS)
    return share(name, value) if name == "cache_hit" else value


def _loads(concurrency: Any, rate: Any) -> list[dict[str, Any]]:
    if concurrency is not None and rate is not None:
        raise InputError("give concurrency (users) or rate (requests a second), not both.", "rate")
    given = rate if concurrency is None else concurrency
    if given is None:
        return []
    values = given.split(",") if isinstance(given, str) else given if isinstance(given, Sequence) else [given]
    if len(values) > MAX_LOADS:
        raise InputError(f"give at most {MAX_LOADS:,} loads, or use points.", "concurrency")
    if rate is None:
        return [{"concurrency": whole("concurrency", value, 1, MAX_USERS)} for value in values]
    return [{"request_rate": number("rate", value, 1e-6, 1e6)} for value in values]


def _echo(row: dict[str, Any]) -> dict[str, Any]:
    named = {name: value.name if isinstance(value, ModelSpec | Accelerator) else value for name, value in row.items()}
    return {name: value for name, value in named.items() if name not in ("lengths", "sweep_id", "source")}


def _for_points(path: Path, stated: dict[str, Any], calibration: Calibration, tails: bool) -> list[dict[str, Any]]:
    if path.suffix == ".parquet" or path.is_dir():
        from sweepfit.results.load import load_points

        rows = [{n: v for n, v in p.as_row().items() if v is not None} for p in load_points(path)]
    else:
        rows = [_read(row) for row in tables.read_rows(path, (*LABELS, "concurrency", *_NUMBERS))]
    rows = [row | {name: value for name, value in stated.items() if row.get(name) is None} for row in rows]
    found = iter(predict_rows((row for row in rows if "error" not in row), calibration, offline=False, tails=tails))
    for row in rows:
        row |= _echo({name: row[name] for name in stated}) | ({} if "error" in row else next(found))
        row.pop("field", None)
    return rows


def _read(row: tables.Row) -> dict[str, Any]:
    """The row's cells, without any earlier answer. A bad number in a column that matters is this row's `error`."""
    cells: dict[str, Any] = {n: row.text(n) for n in row.cells if n not in _ANSWERS and not n.startswith("pred_")}
    for name, text in list(cells.items()):
        if name == "request_rate" and str(text).lower() in ("inf", "infinity"):
            cells[name] = None  # how vLLM's benchmark writes a closed loop
        elif name in _COUNTS or name in _NUMBERS:
            try:
                high = 1 if name.startswith("cache_hit") else tables.LARGEST
                cells[name] = row.integer(name) if name in _COUNTS else row.number(name, 0, high)
            except InputError as error:
                cells.setdefault("error", str(error))
        elif name.endswith(("_ms", "_s", "_w")):
            with suppress(InputError):
                cells[name] = row.number(name)
    return cells
