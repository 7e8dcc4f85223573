"""llama-bench's JSON, CSV and Markdown, and llama-batched-bench's Markdown."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sweepfit.common.tables import split_table, to_rows
from sweepfit.results.importers.fields import gpu_named_in, only
from sweepfit.results.schema import Point

_RUN: Point = {"engine": "llama.cpp", "load_mode": "closed"}
_QUANT = re.compile(r"\b(I?Q\d\w*|TQ\d\w*|MXFP4|BF16|F16|F32)(?: - ([SML])\w+)?")
_SETTINGS = ("n_threads", "n_batch", "n_ubatch", "flash_attn", "n_cpu_moe")
_NUMBERS = ("model_size", "model_n_params", "n_gpu_layers", "n_prompt", "n_gen", "n_depth", "avg_ts")
_BILLIONS = {"B": 1, "M": 1e-3}
_GIB = {"GiB": 1, "MiB": 1 / 1024}


def read_json(path: Path, records: list[Any]) -> list[Point]:
    return [
        _test(int(run["n_prompt"]), int(run["n_gen"]), int(run.get("n_depth") or 0), run["avg_ts"])
        | {
            "model": Path(run["model_filename"]).name.removesuffix(".gguf"),
            "weight_dtype": _quant(run["model_type"]),
            "kv_dtype": run.get("type_k"),
            "gpu": run.get("gpu_info") or run.get("cpu_info"),
            "engine_version": run.get("build_commit"),
            "engine_flags": _flags({"ngl": run["n_gpu_layers"]} | {name: run.get(name) for name in _SETTINGS}),
            "date": run.get("test_time"),
            "weights_gib": run["model_size"] / 2**30,
            "params_b": run["model_n_params"] / 1e9,
            "gpu_layers": float(run["n_gpu_layers"] if run.get("gpu_info") else 0),
        }
        for run in records
    ]


def read_csv(path: Path, text: str) -> list[Point]:
    rows = to_rows(path, *split_table(path, text, _NUMBERS))
    return read_json(path, [row.cells | {name: row.number(name, -1) for name in _NUMBERS} for row in rows])


def read_markdown(path: Path, text: str) -> list[Point]:
    points, gpu = [], gpu_named_in(text)
    # A report has a heading for each model, with both tools' tables under it.
    for section in re.split(r"^#+ ", text, flags=re.MULTILINE):
        rows = list(_rows(section))
        labels = {"gpu": gpu, "engine_version": only(r"^build: (\w+)", section)}
        if model := only(r"^Model: https://huggingface\.co/(\S+)", section):
            labels["model"] = model
        tests = [_markdown_test(row) for row in rows if "test" in row and "t/s" in row]
        weights = ("model", "weight_dtype", "weights_gib", "params_b")
        shared = {name: tests[0][name] for name in weights} if len({test["model"] for test in tests}) == 1 else {}
        points += [point | labels for point in (*tests, *(shared | _batch(row) for row in rows if "S_TG t/s" in row))]
    return points


def _rows(text: str) -> Iterator[dict[str, str]]:
    header: list[str] = []
    for line in map(str.strip, text.splitlines()):
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if cells[-1].endswith("t/s"):
            header = cells
        elif header and line.startswith("|") and len(cells) == len(header) and cells[-1][:1].isdigit():
            yield dict(zip(header, cells, strict=True))


def _markdown_test(row: dict[str, str]) -> Point:
    counts = (int(only(rf"\b{kind} ?(\d+)", row["test"]) or 0) for kind in ("pp", "tg", "d"))
    (size, size_unit), (params, params_unit) = row["size"].split(), row["params"].split()
    settings = {name: value for name, value in row.items() if name not in ("model", "size", "params", "test", "t/s")}
    return _test(next(counts), next(counts), next(counts), float(row["t/s"].split()[0])) | {
        "model": row["model"],
        "weight_dtype": _quant(row["model"]),
        "kv_dtype": row.get("type_k"),
        "engine_flags": _flags(settings),
        "weights_gib": float(size) * _GIB[size_unit],
        "params_b": float(params) * _BILLIONS[params_unit],
        "gpu_layers": float(row["ngl"]) if "ngl" in row else None,
    }


def _test(prompt: int, generated: int, depth: int, tokens_per_s: float) -> Point:
    """One sequence with `depth` tokens in its cache reads a prompt, or generates, or both."""
    point = _RUN | {"source": "llama-bench", "concurrency": 1, "input_tokens": prompt + depth}
    point |= {"output_tokens": generated or 1, "cache_hit": depth / (prompt + depth) if depth else None}
    total_ms = 1000 * (prompt + generated) / tokens_per_s
    if not prompt:
        return point | {"output_tok_s": tokens_per_s, "tpot_mean_ms": 1000 / tokens_per_s}
    if not generated:
        return point | {"ttft_mean_ms": total_ms}
    return point | {"e2e_mean_ms": total_ms, "output_tok_s": 1000 * generated / total_ms}


def _batch(row: dict[str, str]) -> Point:
    users, generated = int(row["B"]), int(row["TG"])
    return _RUN | {
        "source": "llama-batched-bench",
        "concurrency": users,
        "num_requests": users,
        "input_tokens": int(row["PP"]),
        "output_tokens": generated,
        "duration_s": float(row["T s"]),
        "output_tok_s": users * generated / float(row["T s"]),
        "ttft_mean_ms": 1000 * float(row["T_PP s"]),
        "tpot_mean_ms": 1000 * users / float(row["S_TG t/s"]),
    }


def _quant(model_type: str) -> str | None:
    found = _QUANT.search(model_type)
    return "_".join(filter(None, found.groups())) if found else None


def _flags(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
