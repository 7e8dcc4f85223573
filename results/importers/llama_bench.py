"""llama-bench's JSON, CSV and Markdown, and llama-batched-bench's Markdown."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweepfit.common.tables import split_table, to_rows
from sweepfit.results.importers.fields import gpu_named_in, only
from sweepfit.results.importers.run import Run
from sweepfit.results.point import Point

_QUANT = re.compile(r"\b(I?Q\d\w*|TQ\d\w*|MXFP4|BF16|F16|F32)(?: - ([SML])\w+)?")
_SETTINGS = ("n_threads", "n_batch", "n_ubatch", "flash_attn", "n_cpu_moe")
_NUMBERS = ("model_size", "model_n_params", "n_gpu_layers", "n_prompt", "n_gen", "n_depth", "avg_ts")
_BILLIONS = {"B": 1, "M": 1e-3}
_GIB = {"GiB": 1, "MiB": 1 / 1024}


def read_json(path: Path, records: list[Any]) -> list[Run]:
    return [Run(_json_test(run)) for run in records]


def _json_test(run: dict[str, Any]) -> Point:
    gpu_layers = float(run["n_gpu_layers"] if run.get("gpu_info") else 0)
    return replace(
        _test(int(run["n_prompt"]), int(run["n_gen"]), int(run.get("n_depth") or 0), run["avg_ts"]),
        model=Path(run["model_filename"]).name.removesuffix(".gguf"),
        weight_dtype=_quant(run["model_type"]),
        kv_dtype=run.get("type_k"),
        gpu=run.get("gpu_info") or run.get("cpu_info"),
        engine_version=run.get("build_commit"),
        engine_flags=_flags({"ngl": run["n_gpu_layers"]} | {name: run.get(name) for name in _SETTINGS}),
        date=run.get("test_time"),
        extra={
            "weights_gib": run["model_size"] / 2**30,
            "params_b": run["model_n_params"] / 1e9,
            "gpu_layers": gpu_layers,
        },
    )


def read_csv(path: Path, text: str) -> list[Run]:
    rows = to_rows(path, *split_table(path, text, _NUMBERS))
    return read_json(path, [row.cells | {name: row.number(name, -1) for name in _NUMBERS} for row in rows])


def read_markdown(path: Path, text: str) -> list[Run]:
    runs, gpu = [], gpu_named_in(text)
    # A report has a heading for each model, with both tools' tables under it.
    for section in re.split(r"^#+ ", text, flags=re.MULTILINE):
        rows = list(_rows(section))
        model = only(r"^Model: https://huggingface\.co/(\S+)", section)
        labels = Point(model=model, gpu=gpu, engine_version=only(r"^build: (\w+)", section))
        tests = [_markdown_test(row) for row in rows if "test" in row and "t/s" in row]
        weights = Point()
        if len({test.model for test in tests}) == 1:
            sizes = {name: tests[0].extra[name] for name in ("weights_gib", "params_b")}
            weights = Point(model=tests[0].model, weight_dtype=tests[0].weight_dtype, extra=sizes)
        runs += [Run(test | labels) for test in tests]
        runs += [_batch(row, weights | labels) for row in rows if "S_TG t/s" in row]
    return runs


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
    point = _test(next(counts), next(counts), next(counts), float(row["t/s"].split()[0]))
    point.model, point.weight_dtype, point.kv_dtype = row["model"], _quant(row["model"]), row.get("type_k")
    point.engine_flags = _flags(settings)
    point.extra = {
        "weights_gib": float(size) * _GIB[size_unit],
        "params_b": float(params) * _BILLIONS[params_unit],
        "gpu_layers": float(row["ngl"]) if "ngl" in row else None,
    }
    return point


def _test(prompt: int, generated: int, depth: int, tokens_per_s: float) -> Point:
    """One sequence with `depth` tokens in its cache reads a prompt, or generates, or both."""
    point = Point(source="llama-bench", engine="llama.cpp", load_mode="closed", concurrency=1)
    point.input_tokens, point.output_tokens = prompt + depth, generated or 1
    point.cache_hit = depth / (prompt + depth) if depth else None
    total_ms = 1000 * (prompt + generated) / tokens_per_s
    if not prompt:
        return replace(point, output_tok_s=tokens_per_s, tpot_mean_ms=1000 / tokens_per_s)
    if not generated:
        return replace(point, ttft_mean_ms=total_ms)
    return replace(point, e2e_mean_ms=total_ms, output_tok_s=1000 * generated / total_ms)


def _batch(row: dict[str, str], labels: Point) -> Run:
    users, prompt, generated = int(row["B"]), int(row["PP"]), int(row["TG"])
    point = labels | Point(
        source="llama-batched-bench",
        engine="llama.cpp",
        load_mode="closed",
        concurrency=users,
        num_requests=users,
        input_tokens=prompt,
        output_tokens=generated,
        duration_s=float(row["T s"]),
        output_tok_s=users * generated / float(row["T s"]),
        ttft_mean_ms=1000 * float(row["T_PP s"]),
        tpot_mean_ms=1000 * users / float(row["S_TG t/s"]),
    )
    # With -pps the sequences share one prompt, which is read and cached once.
    shared = users > 1 and prompt > 0 and row.get("N_KV") == str(prompt + users * generated)
    return Run(point, cache_hit=1 - 1 / users if shared else None)


def _quant(model_type: str) -> str | None:
    found = _QUANT.search(model_type)
    return "_".join(filter(None, found.groups())) if found else None


def _flags(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
